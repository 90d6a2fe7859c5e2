"""A range of instances follows the load, from none to all that the cluster has."""

import re

from harness import Job, Nodes, wait_until
from harness.clients import MODEL, burst, origins
from harness.scaling import URL, Clients, extra_jobs, fill, queued, start, status, wait_for_jobs
from harness.serving import finish, serve
from offline.helpers import gist, python, request, rows, told, write_input
from offline.helpers import origins as origins_of_rows

SOON = "--vllm-scale-down-after=2s"


def test_at_zero_only_a_request_with_the_key_wakes_it_and_it_goes_back_to_zero(cluster):
    job = start(cluster, "0-2", SOON, flags="--api-key k3y")
    assert status(cluster)["state"] == "standby" and job.nodes == ["n1"]
    key, body = {"Authorization": "Bearer k3y"}, {"model": MODEL, "prompt": "a", "max_tokens": 1}
    assert cluster.http(f"{URL}/models", headers=key).json()["data"][0]["id"] == MODEL
    assert cluster.http("http://n1:8000/health").status == 200
    assert cluster.http(f"{URL}/completions", body).status == 401
    assert "extra job" not in job.output()

    for seed in (0, 1):
        assert (
            cluster.http(f"{URL}/completions", body, headers=key).json()["standin"]["seed"] == seed
        )
        ended = wait_for_jobs(cluster, "ended", seed + 1)[-1]
        assert Job(cluster, ended["job"]).wait() == 0
        assert ended["reason"] == "the service needs 0 replicas"
    assert "Application startup complete" in cluster.run("slurm-vllm", "logs", "chat").stdout
    finish(job)
    assert "GPU-hours, and 2 extra jobs" in job.output() and "warning" not in job.output()


def test_on_a_full_cluster_it_opens_at_once_and_grows_as_nodes_come_free(make_cluster):
    cluster = make_cluster(Nodes(4, gpus=1, cpus=4))
    other = fill(cluster, "n2,n3,n4")
    cluster.set_faults("token-delay=0.05")
    job = serve(
        cluster,
        "--vllm-instances=1-3",
        "--vllm-name=chat",
        SOON,
        model=MODEL,
        flags="--max-num-seqs 2",
    )
    assert job.nodes == ["n1"]
    with Clients(cluster, 16) as clients:
        wait_for_jobs(cluster, "pending", 2)
        wait_until(lambda: all(it["reason"] for it in extra_jobs(cluster, "pending")), "reasons")
        shown = cluster.run("slurm-vllm", "status", "chat").stdout
        assert re.search(r"^\d+ +pending +- +- +- +(Resources|Priority)$", shown, re.M), shown
        assert "range:  1-3 instances; it wants 3" in shown and "last:   submitted" in shown
        assert "GPU-hours" in shown and clients.answered
        other.cancel()
        clients.wait_for_servers(3)
    assert not clients.lost and {seed for _, seed in clients.servers} == {0, 1, 2}
    wait_for_jobs(cluster, "ended", 2)
    assert job.output().count("submitted extra job") == 2
    assert {each["hosts"][0] for each in origins(burst(cluster, 2))} == {"n1"}
    finish(job)


def test_a_request_waits_for_its_time_and_the_job_keeps_its_place(cluster):
    other = fill(cluster, "n2,n3,n4")
    job = start(cluster, "0-1", "--vllm-wake-timeout=3s", "--vllm-scale-down-after=1s")
    answer = burst(cluster, 1)[0].answer()
    assert (answer.status, answer.headers["retry-after"]) == (503, "10")
    (pending,) = queued(cluster)
    assert burst(cluster, 1)[0].answer().status == 503
    other.cancel()
    job.wait_for_output(f"extra job {pending} serves on")
    finish(job)


def test_a_replica_spans_the_nodes_of_its_job_and_a_large_job_holds_several(make_cluster):
    cluster = make_cluster(Nodes(1, gpus=0, partitions="cpu"), Nodes(2, gpus=2))
    job = start(cluster, "0-1", "--vllm-tp=4")
    assert origins(burst(cluster, 1))[0]["hosts"] == ["n2", "n3"]
    finish(job)
    job = start(cluster, "0-3", "--vllm-extra-jobs=-p gpu --gres=gpu:2")
    cluster.run("slurm-vllm", "scale", "chat", "3")
    cluster.run("slurm-vllm", "url", "--wait", "--all", "chat")
    assert len(extra_jobs(cluster, "serving")) == 2 and len(status(cluster)["ranks"]) == 3
    finish(job)


def test_a_batch_takes_every_gpu_that_it_can_use(cluster):
    cluster.set_faults("token-delay=0.02")
    write_input(cluster, (request(number) for number in range(600)))
    run = "vllm run-batch --model m -i in.jsonl --max-num-seqs {} -o {}"
    job = cluster.submit(
        run.format(1, "out.jsonl"), "-pcpu", "--vllm-instances=0-3", "--vllm-extra-jobs=-pgpu"
    )
    assert job.wait() == 0
    assert {hosts[0] for hosts in origins_of_rows(rows(cluster), "hosts")} == {"n2", "n3", "n4"}
    assert cluster.submit(run.format(256, "control.jsonl"), "-pgpu", "--gres=gpu:1").wait() == 0
    assert gist(rows(cluster)) == gist(rows(cluster, "control.jsonl"))


def test_an_llm_is_joined_by_extra_jobs_and_outlives_one(cluster):
    cluster.set_faults("token-delay=0.02")
    code = """
        llm, greedy = LLM("m", max_num_seqs=2), SamplingParams(2, temperature=0)
        first = llm.generate(MANY, greedy)
        while len(hosts(outputs := llm.generate(MANY, greedy))) < 3:
            pass
        tell("all", True)
        while not os.path.exists("done"):
            assert texts(llm.generate(MANY, greedy)) == texts(first)
        """
    job = python(cluster, code, "-pgpu", "--vllm-instances=1-3", "--vllm-name=chat")
    assert told(job, "all")
    Job(cluster, queued(cluster)[0]).cancel()
    wait_until(lambda: job.output().count(" serves on ") == 3, "a replacement")
    cluster.write("done", "")
    assert job.wait() == 0
