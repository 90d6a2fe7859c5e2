"""The connections between the supervisor and its agents, on a network that really fails."""

import signal

import pytest

from harness import Nodes, wait_until
from harness.serving import REPLICAS, complete, finish, serve

PATIENT = (*REPLICAS, "--vllm-silence-timeout=off")
ALL_UP = "replicas are serving"


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(Nodes(2, gpus=1), conf=["SlurmdTimeout=300"])


def agent_sockets(cluster, state):
    """The peers of the TCP sockets that the agent on n2 has in this state."""
    listed = cluster.run("ss", "-Htnp", "state", state, host="n2", user="root").stdout
    return {line.split()[3] for line in listed.splitlines() if '"slurm-agent"' in line}


def cut_until_noticed(cluster):
    cluster.cut("n2")
    wait_until(lambda: agent_sockets(cluster, "syn-sent"), "the agent to try a new connection")


def test_an_agent_keeps_its_engine_through_a_cut_and_obeys_afterwards(cluster):
    job = serve(cluster, *PATIENT, until=ALL_UP)
    engines = [each.pid for each in job.processes("^VLLM::EngineCore", "n2")]
    cut_until_noticed(cluster)
    cluster.heal("n2")
    wait_until(lambda: not agent_sockets(cluster, "syn-sent"), "the agent to connect")

    def hosts():
        answers = [complete(cluster, job, prompt=f"{at} " * 9) for at in range(12)]
        return {host for answer in answers for host in answer["gpus"]}

    wait_until(lambda: hosts() == {"n1", "n2"}, "both replicas to answer")
    assert engines
    assert [each.pid for each in job.processes("^VLLM::EngineCore", "n2")] == engines
    finish(job)
    assert "lost" not in job.output()


def test_an_agent_whose_supervisor_died_during_a_cut_ends_after_it(cluster):
    script = """
        vllm serve org/model &
        trap "kill -9 $!" USR1
        wait
        wait
        echo the supervisor is dead
        exec sleep 600
    """
    job = cluster.submit(script, *PATIENT)
    job.wait_for_output(ALL_UP)
    cut_until_noticed(cluster)
    job.signal(r"^\S*bash \S*slurm_script", signal.SIGUSR1, "n1")
    job.wait_for_output("the supervisor is dead")
    cluster.heal("n2")
    wait_until(lambda: not job.processes("^VLLM::", "n2"), "the engine on n2 to end")
    assert job.state == "RUNNING"
    job.cancel()


def test_an_agent_that_would_wait_for_ever_still_ends_a_job_whose_script_is_lost(cluster):
    job = serve(cluster, *PATIENT, "--no-requeue", until=ALL_UP)
    cluster.allow_in_tmp("slurm-*")  # Nothing clears up on a node that has lost its power.
    cluster.kill("n1")
    # As Slurm does by itself after SlurmdTimeout.
    cluster.slurm("scontrol", "update", "nodename=n1", "state=down", "reason=Not responding")
    wait_until(lambda: not job.processes(host="n2"), "the job's processes on n2 to end")
    assert "the script was lost with its node n1, so the job is cancelled" in job.output()
