"""Every line that we print is true, and says whose it is."""

import json
import re
import signal

import pytest

from harness import wait_until
from harness.serving import DP, complete, finish, our_lines, serve, submit

REPLICAS = "--vllm-layout=replicas"
# Python runs it in every process; in the head it prints 40 MB when it is sent a signal.
TALKER = """
    import os, signal
    def talk(*_):
        for _ in range(800):
            os.write(1, b"x" * 49_999 + b"\\n")
    signal.signal(signal.SIGRTMAX, talk)
"""


@pytest.mark.parametrize("has_served", [False, True])
def test_the_rank_that_makes_no_tokens_is_blamed(cluster, has_served):
    start = serve if has_served else submit
    cluster.set_faults(*["no-tokens@n2"] * (not has_served))
    job = start(cluster, *DP, "--vllm-stall-timeout=3s")
    cluster.set_faults("no-tokens@n2")
    assert job.wait() == 1
    assert "error: rank 1 on n2 does not serve" in job.output()
    assert job.output().endswith(f"{job.id}.model.n2.headless.log\n")


@pytest.mark.parametrize("layout", ["dp", "replicas"])
@pytest.mark.parametrize("engines_end_first", [False, True])
def test_a_cancelled_job_gives_the_true_count_or_none(cluster, layout, engines_end_first):
    until = "replicas are serving" if layout == "replicas" else "slurm-vllm: ready"
    job = serve(cluster, *DP, f"--vllm-layout={layout}", until=until)
    for at in range(40):
        complete(cluster, job, at % 2 if layout == "dp" else None, prompt=f"{at} " * 9)
    if engines_end_first:
        job.signal(r"^\S*python\S* \S*vllm serve", signal.SIGKILL)
    job.cancel()
    job.wait_for_output("was ready after")
    wait_until(lambda: not job.processes(), "the job's end")
    counts = re.findall(r"(?:served|sent on) (\d+) requests", job.output())
    assert counts == ["40"] or (layout == "dp" and not counts)
    assert "sat idle" not in job.output()


def test_a_replica_that_never_starts_is_not_counted_as_ready(cluster):
    cluster.set_faults("oom@n4")
    job = serve(cluster, "-N4", "--gres=gpu:1", "--vllm-instances=4", REPLICAS)
    job.wait_for_output("3 of 4 replicas are serving")
    assert re.search("ready at .* with 1 of 4 instances", job.output())
    finish(job)
    assert "instance 3 on n4: never served" in job.output()


def test_a_lost_node_takes_three_lines(cluster):
    options = ("-N2", "--gres=gpu:4", "--vllm-instances=8", REPLICAS)
    job = serve(cluster, *options, until="all 8 replicas")
    before = len(our_lines(job))
    cluster.allow_in_tmp("slurm-*")
    job.signal("^slurm-agent", signal.SIGKILL, "n2")
    job.wait_for_output("going on with 4 of 8 replicas")
    complete(cluster, job)
    lines = our_lines(job)[before:]
    assert len(lines) == 3
    assert "replicas 4-7 on n2 were lost" in lines[0]
    assert "layout" not in lines[1]
    finish(job)


def test_the_lines_of_two_services_name_them(cluster):
    script = """
        slurm-vllm serve --name policy -- vllm serve a &
        slurm-vllm url --wait
        slurm-vllm serve --name judge -- vllm serve b --port 8001 --no-such-flag
        kill $!; wait
    """
    job = cluster.submit(script, "--gres=gpu:2")
    job.wait()
    for pattern in ("starting policy: ", "ready at .*: policy, ", r"error: .*\(service judge\)$"):
        assert re.search(f"^slurm-vllm: {pattern}", job.output(), re.M)


def test_a_managed_servers_output_stays_in_its_log(cluster):
    ask = (
        'curl -sf -o/dev/null "$OPENAI_BASE_URL/models" -H "Authorization: Bearer $OPENAI_API_KEY"'
    )
    job = cluster.submit(f"{ask} && echo done", *DP, "--vllm-model=org/model")
    assert job.wait() == 0
    assert [line for line in job.output().splitlines() if line not in our_lines(job)] == ["done"]
    assert "GET /v1/models" in job.logs()[f"{job.id}.model.n1.head.log"]


@pytest.mark.parametrize("mode", ["600", "644"])
def test_another_user_on_the_scripts_node_sees_it_serving(cluster, mode):
    job = serve(cluster, *DP, f"--vllm-log-mode={mode}")

    def state():
        done = cluster.run("slurm-vllm", "status", "--json", str(job.id), user="bob", host="n1")
        return json.loads(done.stdout)["services"][0]["state"]

    wait_until(lambda: state() == "serving", "bob to see it serving")
    finish(job)


@pytest.mark.parametrize("is_read_at_last", [True, False])
def test_output_that_a_blocked_pipe_loses_is_owned_up_to(cluster, is_read_at_last):
    cluster.env["PYTHONPATH"] = str(cluster.write("talk/sitecustomize.py", TALKER).parent)
    reader = "(until [ -e read ]; do sleep 0.1; done; exec cat >copy) <pipe &"
    job = submit(
        cluster, "--gres=gpu:1", "--vllm-tp=1", flags=">pipe", before=f"mkfifo pipe; {reader}"
    )
    job.wait_for_output("slurm-vllm: ready")
    job.signal(r"^\S*python\S* \S*vllm serve", signal.SIGRTMAX)
    (log,) = job.log_dir.glob("*.log")
    wait_until(lambda: log.stat().st_size > 40e6, "the server to have talked", 240)
    complete(cluster, job)
    if is_read_at_last:
        cluster.write("read", "")
    finish(job)
    lost = sum(map(int, re.findall(r"(\d+) bytes of the server's output", job.output())))
    read = (cluster.work / "copy").stat().st_size if is_read_at_last else 0
    assert 39.9e6 < lost + read < 40.1e6
