"""Time limits and pre-emption lose no request, and no extra job outlives its home."""

import re
import signal

import pytest

from harness import Job, Nodes, wait_until
from harness.clients import burst, origins
from harness.scaling import NODES, Clients, fill, queued, start, wait_for_jobs
from harness.serving import finish


def test_a_successor_takes_over_before_the_time_limit(cluster):
    cluster.set_faults("token-delay=0.1")
    job = start(cluster, "0-1", "--vllm-extra-jobs=-p gpu -t 1")
    with Clients(cluster, 4, streams=True) as clients:
        (first,) = wait_for_jobs(cluster, "serving", 1)
        assert cluster.run("slurm-vllm", "status", "chat").stdout.count(" serving ") == 2
        clients.wait_for_servers(2, timeout=90)
        assert Job(cluster, first["job"]).wait() == 0
    assert not clients.lost and Job(cluster, first["job"]).state == "COMPLETED"
    assert f"ending extra job {first['job']}, as others have taken over" in job.output()
    finish(job)


def test_jobs_that_are_preempted_cancelled_or_killed_lose_no_request(make_cluster):
    conf = [
        "PreemptType=preempt/partition_prio",
        "PreemptMode=CANCEL",
        "PartitionName=urgent PriorityTier=9",
    ]
    cluster = make_cluster(NODES[0], Nodes(2, gpus=1, partitions="gpu,urgent"), conf=conf)
    cluster.set_faults("token-delay=0.1")
    job = start(cluster, "0-1")

    def preempt(extra):
        cluster.submit("true", "-purgent", "--gres=gpu:1", "-w", extra.nodes[0], user="bob")

    with Clients(cluster, 4) as clients:
        for number, strike in enumerate((preempt, Job.cancel, Job.kill), 1):
            clients.wait_for_servers(number)
            extra = Job(cluster, queued(cluster, "R")[-1])
            strike(extra)
            extra.wait()
        clients.wait_for_servers(4)
    assert not clients.lost
    # Slurm had no part in the last one's end, so its node may be at fault.
    assert re.findall(r"job (\d+) has failed", job.output()) == [str(extra.id)]
    assert job.output().count("failed") == job.output().count("keeping extra jobs off") == 1
    finish(job)


@pytest.mark.parametrize("victim", ["job", "all processes", "supervisor"])
def test_running_and_pending_jobs_go_with_their_home(cluster, victim):
    other = fill(cluster, "n3,n4")
    job = start(cluster, "0-3", before="trap 'sleep 600' EXIT" * (victim == "supervisor"))
    cluster.run("slurm-vllm", "scale", "chat", "3")
    wait_for_jobs(cluster, "serving", 1), wait_for_jobs(cluster, "pending", 2)
    if victim == "job":
        job.cancel()
    elif victim == "supervisor":
        job.signal("vllm serve", signal.SIGKILL)
    else:
        # So no running job of the service can cancel the others.
        Job(cluster, queued(cluster, "R")[0]).signal("^slurm-job", signal.SIGSTOP)
        job.kill()
    wait_until(lambda: not queued(cluster), "the extra jobs to go")
    job.cancel(), other.cancel()


def test_slurm_is_given_no_secret_and_a_stranger_cannot_join(cluster):
    job = start(cluster, "0-1", flags="--api-key $MY_KEY", env={"MY_KEY": "k3y-of-mine"})
    cluster.run("slurm-vllm", "scale", "chat", "1")
    extra = Job(cluster, wait_for_jobs(cluster, "serving", 1)[0]["job"])
    (agent,) = extra.processes("^slurm-agent")
    secret = dict(
        it.split("=", 1) for it in (agent.folder / "environ").read_text().split("\0") if it
    )["SLURM_VLLM_SECRET"]
    # What Slurm keeps of every job, and may copy to its accounts.
    stored = cluster.slurm("sh", "-c", f"cat /run/slurm/state/hash.*/job.{extra.id}/*")
    shown = cluster.slurm("scontrol", "-d", "show", "job") + cluster.slurm(
        "scontrol", "show", "step"
    )
    commands = "".join(each.command for each in cluster.processes())
    assert "SLURM_VLLM_TICKET=" in stored and len(secret) == 64
    assert secret not in stored + shown + commands
    assert "k3y-of-mine" not in stored + shown

    given = dict(it.split("=", 1) for it in stored.split("\0") if it.startswith("SLURM_VLLM_"))
    stranger = cluster.submit("slurm-vllm extra", "-pgpu", "--gres=gpu:1", user="bob", env=given)
    job.wait_for_output(f"cannot use job {stranger.id}: it is not this service's")
    assert not stranger.processes("^slurm-agent")
    finish(job)
    stranger.wait()


def test_a_lost_node_costs_its_job_alone(cluster):
    job = start(cluster, "0-2", "--vllm-silence-timeout=13s")
    cluster.run("slurm-vllm", "scale", "chat", "2")
    node = wait_for_jobs(cluster, "serving", 2)[0]["nodes"][0]
    cluster.kill(node)
    assert node not in {each["hosts"][0] for each in origins(burst(cluster, 4))}
    wait_until(lambda: job.output().count(" serves on ") == 3, "a replacement")
    cluster.allow_in_tmp("slurm-*")
    finish(job)
