"""A node that is cut off comes back, and a slow one holds up only its own replicas."""

import signal
import time
from contextlib import contextmanager

import pytest

from campaign.victims import slurmd
from harness import Nodes, wait_until
from harness.clients import MODEL, Call, burst, origins
from harness.serving import DP, REPLICAS, complete, finish, model_folder, serve, slow, submit

ALL_UP = "all 2 replicas are serving"
ENGINE = "^VLLM::EngineCore"
# Requests must leave a silent node within this many seconds.
NOTICED = 15
# A cut that lasts well beyond that.
LONG = 22


@pytest.fixture
def patient(make_cluster):
    """Two nodes, which Slurm keeps up through any cut that a test makes."""
    return make_cluster(Nodes(2), conf=["SlurmdTimeout=300"])


def served(cluster, field="pid"):
    """Each node that answers, with each value of `field` that it gives. No request may fail."""
    return {(each["hosts"][0], each[field]) for each in origins(burst(cluster, 12))}


def engines(job):
    return {(each.host, each.pid) for each in job.processes(ENGINE)}


def cut(cluster):
    cluster.cut("n2")
    return time.monotonic()


def keep_checking(check, until):
    """The length of a cut is the test's input, so only the clock can end it."""

    def is_over():
        assert check()
        return time.monotonic() > until

    wait_until(is_over, "the cut to have lasted")


def wait_until_cleared(job):
    """The agent outlives the engine until its last question to Slurm has timed out."""
    wait_until(lambda: not job.processes(ENGINE, "n2"), "the engine on n2 to end")
    wait_until(lambda: not job.processes(host="n2"), "the agent on n2 to end")


@contextmanager
def late_agent(cluster):
    """Slurm starts no task on n2 meanwhile."""
    daemon = slurmd(cluster, "n2")
    daemon.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.signal(signal.SIGCONT)


def test_a_replica_that_was_cut_off_serves_again_without_loading_anew(patient):
    job = serve(patient, *REPLICAS, model=MODEL, until=ALL_UP)
    both, running = served(patient), engines(job)
    first = {each for each in both if each[0] == "n1"}
    assert len(both) == 2
    began = cut(patient)
    assert served(patient) == first
    assert time.monotonic() - began < NOTICED
    keep_checking(lambda: served(patient) == first, until=began + LONG)
    patient.heal("n2")
    wait_until(lambda: served(patient) == both, "the same engine on n2 to answer")
    assert engines(job) == running
    finish(job)


def test_a_data_parallel_group_outlives_a_cut(patient):
    job = serve(patient, *DP, model=MODEL)
    both, running = served(patient), engines(job)
    assert len(both) == 2
    began = cut(patient)
    waiting = burst(patient, 12)
    keep_checking(lambda: engines(job) == running, until=began + LONG)
    patient.heal("n2")
    assert {(each["hosts"][0], each["pid"]) for each in origins(waiting)} <= both
    assert ("n2", complete(patient, job, 1, model=MODEL)["pid"]) in both
    finish(job)


def start_with_silence_timeout(cluster, options, until, seconds):
    site = cluster.write("site.toml", f'format = 1\nsilence_timeout = "{seconds}s"')
    env = {"SLURM_VLLM_CONFIG": str(site)}
    return serve(cluster, *options, "--no-requeue", model=MODEL, until=until, env=env)


@slow
def test_a_cut_beyond_the_sites_limit_loses_the_node_for_good(patient):
    job = start_with_silence_timeout(patient, REPLICAS, ALL_UP, LONG)
    began = cut(patient)
    keep_checking(lambda: job.processes(ENGINE, "n2"), until=began + NOTICED)
    job.wait_for_output("replica 1 on n2 was lost")
    wait_until_cleared(job)
    patient.heal("n2")
    assert {host for host, _ in served(patient)} == {"n1"}
    finish(job)


@slow
def test_a_group_fails_with_a_cut_beyond_the_sites_limit(patient):
    job = start_with_silence_timeout(patient, DP, "slurm-vllm: ready", NOTICED)
    cut(patient)
    job.wait_for_output("error: .*n2")
    wait_until_cleared(job)
    patient.heal("n2")
    assert job.wait() == 1


def test_the_limit_is_slurms_own_by_default(make_cluster):
    cluster = make_cluster(Nodes(2), conf=[f"SlurmdTimeout={LONG}"])
    job = serve(cluster, *REPLICAS, model=MODEL, until=ALL_UP)
    cluster.cut("n2")
    job.wait_for_output("replica 1 on n2 was lost")
    # Nothing of Slurm's can reach the node to end its processes.
    wait_until_cleared(job)
    finish(job)


@pytest.mark.parametrize("is_noticed", [False, True], ids=["at_once", "once_noticed"])
def test_a_replica_that_missed_a_reload_never_answers_from_the_old_weights(patient, is_noticed):
    model_folder(patient, "policy", b"old")
    flags, env = f"--served-model-name {MODEL}", {"VLLM_SERVER_DEV_MODE": "1"}
    job = serve(patient, *REPLICAS, model="./policy", flags=flags, env=env, until=ALL_UP)
    assert served(patient, "weights") == {("n1", "old"), ("n2", "old")}
    began = cut(patient)
    if is_noticed:
        assert served(patient, "weights") == {("n1", "old")}
    model_folder(patient, "policy", b"new")
    reloaded = Call(patient, "/collective_rpc", {"method": "reload_weights"}).answer()
    assert reloaded.status == 200, reloaded.text
    keep_checking(lambda: served(patient, "weights") == {("n1", "new")}, until=began + LONG)
    patient.heal("n2")

    def both_answer():
        found = served(patient, "weights")
        assert {mark for _, mark in found} == {"new"}
        return len(found) == 2

    wait_until(both_answer, "n2 to answer again")
    finish(job)


def test_a_replica_serves_while_another_nodes_agent_is_late(patient):
    with late_agent(patient):
        job = serve(patient, *REPLICAS, model=MODEL)
        assert {host for host, _ in served(patient)} == {"n1"}
        assert not job.processes(host="n2")
    job.wait_for_output(ALL_UP)
    assert {host for host, _ in served(patient)} == {"n1", "n2"}
    finish(job)


def test_a_hung_nvidia_smi_holds_up_no_replica(patient):
    script = """
        #!/bin/sh
        [ "$(hostname)" != n2 ] || { : >"$WORK/hung"; exec sleep infinity; }
        case $1 in --query-gpu=*) echo '0, GPU-a, 81559' ;; esac
    """
    script = script.replace("$WORK", str(patient.work))
    patient.activate(patient.write("tool/bin/nvidia-smi", script).parents[1])
    job = submit(patient, *REPLICAS, model=MODEL)
    job.wait_for_output(ALL_UP)
    assert (patient.work / "hung").exists()
    assert {host for host, _ in served(patient)} == {"n1", "n2"}
    finish(job)
