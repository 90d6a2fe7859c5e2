"""More requests than the replicas can start, and replicas that are late, sick or killed by one."""

import re
import resource
import signal
from collections import Counter

import pytest

from harness import wait_until
from harness.clients import MODEL, Call, answers, burst, first_answered, origins, succeed
from harness.serving import finish, serve, wait_for_ranks

POISON = {"model": MODEL, "prompt": "STANDIN_POISON"}


def start(cluster, replicas, *options, **more):
    """One replica on each node."""
    shape = (f"-N{replicas}", "--gres=gpu:1", f"--vllm-instances={replicas}")
    more.setdefault("until", f"all {replicas} replicas are serving")
    return serve(cluster, *shape, "--vllm-layout=replicas", *options, model=MODEL, **more)


def shares(calls):
    return Counter(each["hosts"][0] for each in origins(calls))


def running(cluster):
    found = re.findall(
        r"^vllm:num_requests_running{.*} (.*)", succeed(cluster, "/metrics").text, re.M
    )
    return [float(value) for value in found]


@pytest.mark.parametrize(
    "bound",
    [{"flags": "--max-num-seqs 8"}, {"env": {"STANDIN_KV_SEQS": "8"}}],
    ids=["max-num-seqs", "kv-cache"],
)
def test_late_replicas_take_their_share_of_a_burst(cluster, bound):
    cluster.set_faults(*(f"hang-at-start@n{node}" for node in (2, 3, 4)))
    job = start(cluster, 4, until="slurm-vllm: ready", **bound)
    cluster.set_faults("token-delay=0.5", *(f"hang-at-start@n{node}" for node in (2, 3, 4)))
    calls = burst(cluster, 320)
    wait_until(lambda: running(cluster) == [8], "the first replica to have a full batch")
    cluster.set_faults("token-delay=0.5")
    found = shares(calls)
    assert min(found[node] for node in job.nodes) >= 320 / 8, found
    finish(job)


def test_a_batch_that_no_flag_bounds_is_never_starved(cluster):
    job = start(cluster, 2)
    cluster.set_faults("token-delay=1")
    calls = burst(cluster, 400, tokens=1000)
    wait_until(lambda: sum(running(cluster)) == 400, "every request to be running")
    for call in calls:
        call.connection.close()
    wait_until(lambda: running(cluster) == [0, 0], "every request to be aborted")
    finish(job)


def test_a_request_that_kills_its_server_is_refused_after_two(cluster):
    job = start(cluster, 4)
    tries = [Call(cluster, "/v1/completions", POISON).answer() for _ in range(3)]
    assert all(each.status >= 400 for each in tries)
    assert origins(burst(cluster, 12))
    wait_until(lambda: job.output().count("is serving again") >= 2, "two restarts")
    assert sum("device-side assert" in log for log in job.logs().values()) == 2
    assert len(cluster.records()) == 4 + 2
    assert set(shares(burst(cluster, 24))) == set(job.nodes)
    finish(job)


def test_a_replica_that_fails_fast_loses_no_request_and_is_restarted(cluster):
    job = start(cluster, 3)
    cluster.set_faults("token-delay=0.02", "fail-fast@n2")

    def is_restarted():
        assert set(shares(burst(cluster, 12))) == {"n1", "n3"}
        return "restarting replica 1" in job.output()

    wait_until(is_restarted, "the sick replica's restart")
    cluster.set_faults()
    job.wait_for_output("replica 1 is serving again")
    assert set(shares(burst(cluster, 12))) == set(job.nodes)
    finish(job)


def test_an_error_that_every_replica_gives_is_passed_on_and_restarts_none(cluster):
    job = start(cluster, 3)
    cluster.set_faults("fail-fast")
    found = answers(burst(cluster, 60))
    assert {(each.status, "illegal memory access" in each.text) for each in found} == {(500, True)}
    cluster.set_faults()
    wait_until(lambda: set(shares(burst(cluster, 12))) == set(job.nodes), "all to take requests")
    wait_for_ranks(cluster, job, "restarts", [0, 0, 0])
    finish(job)


@pytest.mark.parametrize("process", ["^VLLM::EngineCore", r"^\S*python\S* \S*vllm serve"])
def test_requests_leave_a_frozen_replica_long_before_it_is_given_up(cluster, process):
    job = start(cluster, 2, "--vllm-stall-timeout=off")
    frozen = job.signal(process, signal.SIGSTOP, "n2")
    assert shares(burst(cluster, 12)) == {"n1": 12}
    for each in frozen:
        each.signal(signal.SIGCONT)
    wait_until(lambda: "n2" in shares(burst(cluster, 12)), "the replica to take requests again")
    wait_for_ranks(cluster, job, "restarts", [0, 0])
    finish(job)


def test_a_frozen_replica_does_not_hold_up_an_adapter(cluster):
    job = start(cluster, 2, flags="--enable-lora", env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"})
    folder = cluster.write("tuned/adapter_model.bin", "v1").parent
    frozen = job.signal("^VLLM::EngineCore", signal.SIGSTOP, "n2")
    succeed(cluster, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(folder)})
    assert shares(burst(cluster, 12, model="a")) == {"n1": 12}
    job.wait_for_output("^slurm-vllm: .*replica 1")
    for each in frozen:
        each.signal(signal.SIGCONT)
    wait_until(lambda: "n2" in shares(burst(cluster, 12, model="a")), "the replica to have it too")
    finish(job)


def test_a_long_queue_with_no_statistics_is_not_a_stall(cluster):
    flags = "--disable-log-stats --max-num-seqs 1"
    job = start(cluster, 2, "--vllm-stall-timeout=4s", flags=flags)
    cluster.set_faults("token-delay=0.35")
    # A new request follows each answer at once, so the number in flight stands still.
    calls = burst(cluster, 20)
    for _ in range(30):
        done = first_answered(calls)
        assert done
        calls.remove(done)
        calls += burst(cluster, 1)
        assert origins([done])
    cluster.set_faults()
    assert origins(calls)
    assert len(cluster.records()) == 2
    finish(job)


@pytest.fixture
def many_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_more_requests_than_open_files_allow_wait(cluster, many_files):
    job = start(cluster, 2, before="ulimit -n 4096", flags="--max-num-seqs 32")
    cluster.set_faults("no-tokens")
    calls = burst(cluster, 2000, tokens=1)
    cluster.set_faults()
    assert shares(calls).total() == 2000
    finish(job)
