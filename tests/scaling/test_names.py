"""A name outlasts its job, and commands take it on any host."""

import json
from pathlib import Path

from harness import wait_until
from harness.clients import MODEL, burst, first_answered, origins
from harness.job import QUICK_REQUEUE
from harness.scaling import NODES, ON_GPUS, queued, start, status, wait_for_jobs
from harness.serving import serve

MANAGED = ("--vllm-model=m", "--vllm-name=chat", "--vllm-instances=0-2", "-pcpu", ON_GPUS)


def ask(cluster, found):
    key = {"Authorization": f"Bearer {Path(found['key_file']).read_text()}"}
    return cluster.http(f"{found['url']}/completions", {"model": MODEL, "prompt": "a"}, headers=key)


def find(cluster):
    return json.loads(cluster.run("slurm-vllm", "url", "--wait", "--json", "chat").stdout)


def test_the_key_and_the_port_outlast_a_requeue_and_the_job(make_cluster):
    cluster = make_cluster(*NODES, conf=[QUICK_REQUEUE])
    job = cluster.submit("sleep infinity", *MANAGED, "--requeue", "--open-mode=append")
    first = find(cluster)
    key = Path(first["key_file"]).read_text()
    cluster.run("slurm-vllm", "scale", "chat", "1-2")
    (old,) = wait_for_jobs(cluster, "serving", 1)

    job.requeue(lambda: job.output().count("starting chat") == 2)
    assert find(cluster) == first and ask(cluster, first).status == 200
    assert status(cluster)["scaling"]["range"] == {"min": 1, "max": 2}
    assert old["job"] not in queued(cluster)
    job.cancel(), job.wait()

    later = cluster.submit("sleep infinity", *MANAGED)
    found = find(cluster)
    assert (found["job"], found["url"]) == (later.id, first["url"])
    assert Path(found["key_file"]).read_text() == key
    assert status(cluster)["scaling"]["range"] == {"min": 0, "max": 2}
    later.cancel()


def test_another_job_can_use_the_name_and_stop_lets_requests_finish(cluster):
    job = start(cluster, "0-2")
    script = (
        "set -e; slurm-vllm scale chat 1; slurm-vllm url --wait --all chat; slurm-vllm logs chat"
    )
    user = cluster.submit(script, "-pgpu", "-wn4")
    assert user.wait() == 0 and f"{cluster.address('n1')}:8000/v1" in user.output()
    cluster.set_faults("token-delay=0.2")
    calls = burst(cluster, 2, tokens=40)
    wait_until(lambda: status(cluster)["ranks"][0]["tokens_per_second"], "the requests to run")
    stopper = cluster.submit("slurm-vllm stop chat", "-pgpu", "-wn4")
    assert len(origins(calls)) == 2
    assert (stopper.wait(), job.wait()) == (0, 0) and "stopped chat" in stopper.output()
    assert status(cluster)["state"] == "stopped"


def test_a_named_server_with_no_gateway_drains_too_and_cannot_be_scaled(make_cluster):
    cluster = make_cluster()
    cluster.set_faults("token-delay=0.2")
    job = serve(cluster, "--vllm-name=chat", "--gres=gpu:1", model=MODEL)
    for words, cause in [
        (("scale", "chat", "4"), "has a fixed number of instances; start it with a range"),
        (("scale", "chat", "4-2"), "write the range as 2-4"),
        (("url", "chta"), "no service of yours has started with that name"),
    ]:
        done = cluster.run("slurm-vllm", *words, check=False)
        assert done.returncode == 1 and cause in done.stderr
    assert cluster.run("slurm-vllm", "stop", "chat", user="bob", check=False).returncode == 1
    calls = burst(cluster, 1, tokens=40)
    wait_until(lambda: status(cluster)["ranks"][0]["tokens_per_second"], "the request to run")
    assert not first_answered(calls, 0)
    cluster.run("slurm-vllm", "stop", "chat")
    assert len(origins(calls)) == 1 and job.wait() == 0


def test_a_home_outside_any_job(cluster):
    words = ("--name=chat", "--model=m", "--instances=0-1", "--extra-jobs=-p gpu")
    home = cluster.start("slurm-vllm", "serve", *words)
    assert ask(cluster, find(cluster)).status == 200
    assert "host login, service chat: " in cluster.run("slurm-vllm", "status").stdout
    assert cluster.run("slurm-vllm", "stop", "chat", host="n4").stdout == "stopped chat\n"
    _, said = home.communicate(timeout=30)
    assert home.returncode == 0, said
    assert "no running service" in cluster.run("slurm-vllm", "status").stdout
