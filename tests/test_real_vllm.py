"""Real vLLM (the third-party CPU build) and real Ray, on two nodes."""

import pytest

from harness.engines import CHAT_MODEL, SMALL_FLAGS, TP2_MODEL

START_TIMEOUT = 600


def serve(cluster, model, *options):
    job = cluster.submit(
        f"""
        vllm serve {model} --port 8000 {SMALL_FLAGS} &
        server=$!
        trap 'kill $server; wait $server; exit 0' USR1
        wait $server
        """,
        *options,
    )
    job.wait_for_output("slurm-vllm: ready", START_TIMEOUT)
    assert job.nodes == ["n1", "n2"]
    return job


def stop(job):
    job.cancel("--batch", "--signal=USR1")
    assert job.wait() == 0


def complete(cluster, model, prompt, headers=None):
    request = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    answer = cluster.http("http://localhost:8000/v1/completions", request, "n1", headers)
    assert answer.status == 200, answer.text
    return answer.json()["choices"][0]["text"]


def test_data_parallel_on_two_nodes(real_cluster):
    one_node = ("--nodes=1", "--ntasks=1", "--gres=gpu:1")
    job = serve(real_cluster, CHAT_MODEL, *one_node, "--vllm-tp=1", "--vllm-instances=2")
    assert {each.host for each in job.processes("VLLM::EngineCore")} == {"n1", "n2"}
    for rank in "01":
        headers = {"X-data-parallel-rank": rank}
        assert "Paris" in complete(real_cluster, CHAT_MODEL, "The capital of France is", headers)
    stop(job)


@pytest.mark.parametrize(("backend", "worker"), [("ray", "ray::Ray"), ("mp", "VLLM::Worker")])
def test_tensor_parallel_on_two_nodes(real_cluster, backend, worker):
    options = ("-N2", "--gres=gpu:1", "--vllm-tp=2", f"--vllm-backend={backend}")
    job = serve(real_cluster, TP2_MODEL, *options)
    assert {each.host for each in job.processes(worker)} == {"n1", "n2"}
    # Half of the weights on each node: a wrong join gives noise, not the next numbers.
    assert complete(real_cluster, TP2_MODEL, "1, 2, 3, 4, 5, 6,").startswith(" 7, 8")
    stop(job)
