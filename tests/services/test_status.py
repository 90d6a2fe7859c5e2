"""`status`, `url`, `logs` and `stop` from the login node; idle services; the closing summary."""

import json
import re

import pytest

from harness import wait_until
from harness.serving import (
    DP,
    complete,
    finish,
    serve,
    services,
    submit,
    wait_for_ranks,
)


def tool(cluster, *words, **more):
    return cluster.run("slurm-vllm", *map(str, words), **more)


def test_status_shows_each_rank_and_a_way_in(cluster):
    job = cluster.submit("sleep 600", *DP, "--vllm-model=org/model", "--vllm-log-dir=elsewhere")
    url = tool(cluster, "url", "--wait", job.id).stdout.strip()
    text = tool(cluster, "status", job.id).stdout
    assert re.search(r"^1 +n2 +0 +serving +0 +0 +0\.0$", text, re.M)
    port = re.search(r":(\d+)/v1", url)[1]
    assert f"tunnel: ssh -N -L {port}:10.77.0.1:{port} alice@login" in text
    curl = re.search("^try: +(.*)", text, re.M)[1]
    assert '"id":"org/model"' in cluster.run("bash", "-c", curl).stdout
    # With no job, and from another folder.
    assert url in cluster.run("sh", "-c", "cd /; slurm-vllm status").stdout
    assert "no running service" in tool(cluster, "status", user="bob").stdout

    watching = cluster.start("slurm-vllm", "status", "--watch", "--json", str(job.id))
    assert json.loads(watching.stdout.readline())["services"][0]["state"] == "serving"
    assert tool(cluster, "stop", job.id).stdout == "stopped model\n"
    assert job.wait() == 0
    assert json.loads(watching.stdout.readlines()[-1])["services"][0]["state"] == "stopped"
    assert watching.wait() == 0


def test_requests_and_tokens_are_counted_and_summed_up(cluster):
    job = serve(cluster, "--vllm-instances=4")
    for _ in range(3):
        complete(cluster, job, 1)
    wait_for_ranks(cluster, job, "requests", [0, 3, 0, 0])
    cluster.set_faults("token-delay=0.05")
    body = '{"model": "org/model", "prompt": "a", "max_tokens": 100}'
    long = cluster.start(
        "curl", "-s", "-H", "X-data-parallel-rank: 1", "--json", body, "n1:8000/v1/completions"
    )
    wait_until(lambda: services(cluster, job)[0]["ranks"][1]["tokens_per_second"] > 0, "a rate")
    long.wait()
    finish(job)
    assert "instance 1 on n1: 4 requests, 4 prompt and 106 generated tokens" in job.output()
    assert "3 of 4 instances sat idle" in job.output()
    assert re.search(r"model was ready after [\d.]+ s", job.output())


def test_logs_by_rank_and_node_and_followed(cluster):
    job = serve(cluster, *DP)
    for choice in (("--rank", 1), ("--node", "n2")):
        text = tool(cluster, "logs", job.id, *choice).stdout
        assert "EngineCore_DP1" in text
        assert "EngineCore_DP0" not in text
    assert "[n2 headless] " in tool(cluster, "logs", job.id).stdout
    assert "no log matches" in tool(cluster, "logs", job.id, "--rank", 9, check=False).stderr
    following = cluster.start("slurm-vllm", "logs", "-f", "--json", str(job.id))
    assert json.loads(following.stdout.readline())["node"] == "n1"
    finish(job)
    assert "Shutting down" in following.stdout.read()
    assert following.wait() == 0


def test_waiting_for_a_url_ends_with_the_failure(cluster):
    cluster.set_faults("oom@n2")
    job = submit(cluster, *DP)
    done = tool(cluster, "url", "--wait", job.id, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "CUDA out of memory" in done.stderr
    job.wait()
    assert services(cluster, job)[0]["state"] == "failed"


def test_a_killed_supervisor_is_not_shown_as_serving(cluster):
    job = serve(cluster, *DP)
    job.signal("slurm-vllm catch", 9)
    job.wait()
    assert services(cluster, job)[0]["state"] == "lost"


def test_wrong_jobs_get_a_reason(cluster):
    held = cluster.submit("true", "--hold")
    for job, expected in [
        (held.id, "still in the queue"),
        (99999, "found no service"),
        ("x", "not a job id"),
    ]:
        assert expected in tool(cluster, "status", job, check=False).stderr
    held.cancel()


@pytest.mark.parametrize("layout", ["dp", "replicas"])
def test_an_idle_service_ends_and_a_used_one_does_not(cluster, layout):
    cluster.set_faults("token-delay=0.1")
    script = """
        vllm serve org/model &
        until curl -sf localhost:8000/health; do sleep 0.1; done
        curl -sf localhost:8000/v1/completions --json '{"prompt": "a", "max_tokens": 70}' &&
          echo answered
        while curl -sf localhost:8000/health; do sleep 0.1; done
        wait $!
    """
    job = cluster.submit(script, *DP, f"--vllm-layout={layout}", "--vllm-idle-timeout=3s")
    assert job.wait() == 0
    assert job.output().index("answered") < job.output().index("no request for 3.0 s; stopping")


def test_our_own_probes_are_no_use_of_a_service(cluster):
    job = submit(cluster, *DP, "--vllm-timeout=3s", "--vllm-idle-timeout=9s")
    assert job.wait() == 0
    assert job.output().count("POST /v1/completions") > 2
    assert "served 0 requests" in job.output()
