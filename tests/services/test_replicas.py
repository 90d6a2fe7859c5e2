"""Independent replicas behind the gateway."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until
from harness.serving import (
    ONE_GPU_EACH,
    REPLICAS,
    complete,
    finish,
    kill_server,
    serve,
    submit,
    wait_for_ranks,
)

ALL_UP = "replicas are serving"


def by_seed(cluster, job, requests=12, **more):
    answers = [complete(cluster, job, prompt=f"{at} " * 9, **more) for at in range(requests)]
    return {answer["seed"]: answer["gpus"] for answer in answers}


@pytest.mark.parametrize("backend", ["ray", "mp"])
def test_two_instances_that_each_span_two_nodes(cluster, backend):
    options = ("--vllm-tp=8", "--vllm-pp=2", "--vllm-instances=2", f"--vllm-backend={backend}")
    job = serve(cluster, *options, flags="--seed 40", until=ALL_UP)
    every = list("01234567")
    assert by_seed(cluster, job) == {40: {"n1": every, "n2": every}, 41: {"n3": every, "n4": every}}
    assert "seeds 40 to 41" in job.output()
    assert len(job.logs()) == (6 if backend == "ray" else 4)
    finish(job)


def test_several_on_a_node_share_nothing(cluster):
    options = ("--vllm-tp=2", "--vllm-instances=4", "--vllm-layout=replicas")
    job = serve(cluster, *options, until=ALL_UP)
    found = by_seed(cluster, job, 24)
    assert found == {seed: {"n1": [str(2 * seed), str(2 * seed + 1)]} for seed in range(4)}
    records = cluster.records()
    assert len({record["env"]["VLLM_CACHE_ROOT"] for record in records}) == 4
    assert len({record["args"]["uds"] for record in records}) == 4
    metrics = cluster.http("http://localhost:8000/metrics", host="n1").text
    assert all(f'replica="{index}"' in metrics for index in range(4))
    finish(job)


def test_the_oldest_vllm_gets_replicas_across_nodes(cluster, standin):
    cluster.activate(standin("0.8.5.post1"))
    job = serve(cluster, *ONE_GPU_EACH, "--vllm-instances=2", until=ALL_UP)
    assert "no data parallel across nodes" in job.output()
    assert by_seed(cluster, job) == {0: {"n1": ["0"]}, 1: {"n2": ["0"]}}
    assert {record["args"]["host"] for record in cluster.records()} == {"127.0.0.1"}
    finish(job)


def test_the_endpoint_opens_with_the_first_ready_replica(cluster):
    cluster.set_faults("no-tokens")
    job = submit(cluster, *REPLICAS)
    wait_until(lambda: sum("startup complete" in log for log in job.logs().values()) == 2, "both")
    with pytest.raises(ConnectionRefusedError):
        cluster.http("http://n1:8000/health")
    assert "startup complete" not in job.output()
    cluster.set_faults("no-tokens@n1")
    job.wait_for_output("Application startup complete")
    assert list(by_seed(cluster, job)) == [1]
    finish(job)


def test_a_killed_replica_loses_no_request_and_comes_back(cluster):
    job = serve(cluster, *REPLICAS, until=ALL_UP)
    cluster.set_faults("token-delay=0.05")
    enough, answered = threading.Event(), []

    def client(number):
        body = {"model": "org/model", "prompt": f"{number} " * 9, "max_tokens": 4}
        while not enough.is_set():
            answered.append(cluster.http("http://n1:8000/v1/completions", body).status)

    with ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(client, number) for number in range(32)]
        try:
            wait_until(lambda: len(answered) > 32, "requests to flow")
            kill_server(job, "n2")
            job.wait_for_output("replica 1 is serving again")
        finally:
            enough.set()
        for each in clients:
            each.result()
    assert set(answered) == {200}
    assert "restarting replica 1 (1 of 3)" in job.output()
    assert len(job.processes("^VLLM::EngineCore", "n2")) == 1
    assert set(by_seed(cluster, job)) == {0, 1}
    finish(job)


def test_a_restarted_replica_has_the_state_of_the_others(cluster):
    job = serve(
        cluster,
        *REPLICAS,
        flags="--enable-lora",
        env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
        until=ALL_UP,
    )
    adapter = {"lora_name": "tuned", "lora_path": str(cluster.work)}
    assert cluster.http("http://n1:8000/v1/load_lora_adapter", adapter).status == 200
    kill_server(job, "n2")
    job.wait_for_output("replica 1 is serving again")
    assert set(by_seed(cluster, job, model="tuned")) == {0, 1}
    finish(job)


def test_restarts_are_bounded_and_the_last_death_fails_the_service(cluster):
    job = serve(cluster, *REPLICAS, "--vllm-restarts=0", until=ALL_UP)
    kill_server(job, "n1")
    job.wait_for_output("going on with 1 of 2 replicas")
    assert list(by_seed(cluster, job)) == [1]
    kill_server(job, "n2")
    assert job.wait() == 1


def test_a_replica_with_no_tokens_is_restarted_and_a_busy_one_is_not(cluster):
    job = serve(cluster, *REPLICAS, "--vllm-timeout=4s", until=ALL_UP)
    cluster.set_faults("token-delay=0.2")
    job.signal("^VLLM::EngineCore", signal.SIGSTOP, "n2")
    # Each takes longer than the limit, on whichever replica it ends up.
    bodies = [{"model": "org/model", "prompt": f"{at} " * 9, "max_tokens": 30} for at in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda body: cluster.http("http://n1:8000/v1/completions", body), bodies)
        assert [answer.status for answer in answers] == [200] * 4
    wait_for_ranks(cluster, job, "restarts", [0, 1])
    finish(job)


def test_the_job_outlives_a_lost_node(cluster):
    job = serve(cluster, *REPLICAS, until=ALL_UP)
    cluster.cut("n2")
    cluster.allow_in_tmp("slurm-*")  # Slurm kills the agent of a node that is down outright.
    assert list(by_seed(cluster, job)) == [0]
    job.wait_for_output("replica 1 on n2 was lost")
    # As Slurm does by itself after SlurmdTimeout.
    cluster.slurm("scontrol", "update", "nodename=n2", "state=down", "reason=Not responding")
    assert job.state == "RUNNING"
    assert list(by_seed(cluster, job)) == [0]
    finish(job)


def test_the_scripts_key_and_certificate_apply_at_the_gateway(cluster):
    subject = ("-subj", "/CN=n1", "-addext", "subjectAltName=DNS:n1")
    new_key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    cluster.run("openssl", "req", "-x509", *new_key, *subject, "-keyout", "k.pem", "-out", "c.pem")
    flags = "--api-key sesame-123 --ssl-certfile c.pem --ssl-keyfile k.pem"
    for layout in ("replicas", "dp"):
        job = serve(cluster, *REPLICAS, f"--vllm-layout={layout}", flags=flags)
        curl = ("curl", "-s", "-o/dev/null", "-w%{http_code}", "--cacert", "c.pem")
        url = "https://n1:8000/v1/models"
        assert cluster.run(*curl, url).stdout == "401"
        assert cluster.run(*curl, "-H", "Authorization: Bearer sesame-123", url).stdout == "200"
        finish(job)
