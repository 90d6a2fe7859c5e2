"""Runs each script of examples/ as its comment says, on the stand-in. `make demo` runs demo.sh."""

import re
import shlex
import shutil

import pytest

from containers import runtimes
from harness import Nodes, scaling, wait_until
from harness.paths import EXAMPLES
from offline.helpers import request, rows, write_input


def command_of(cluster, name):
    """Copies an example to the work folder, and returns the command that its comment gives."""
    shutil.copy(EXAMPLES / name, cluster.work)
    line = re.search(r"^#   .*\b((?:sbatch|srun) .*)$", (EXAMPLES / name).read_text(), re.M)
    return shlex.split(line[1])


def hosts_that_answer(cluster, url, model, headers):
    answer = cluster.http(f"{url}/completions", {"model": model, "prompt": "a"}, headers=headers)
    assert answer.status == 200, answer.text
    return answer.json()["standin"]["hosts"]


def ask_and_stop(job, model, headers=None):
    cluster = job.cluster
    job.wait_for_output("slurm-vllm: ready")
    url = cluster.run("slurm-vllm", "url", "--wait", str(job.id)).stdout.strip()
    hosts = hosts_that_answer(cluster, url, model, headers)
    cluster.run("slurm-vllm", "stop", str(job.id))
    assert job.wait() == 0
    return hosts


def test_evaluate(cluster):
    questions = [f"What is {number} + 1?" for number in range(8)]
    cluster.write("questions.txt", "\n".join(questions))
    job = cluster.sbatch(*command_of(cluster, "evaluate.sh")[1:])
    assert job.wait() == 0
    answers = rows(cluster, "answers.jsonl")
    assert [row["question"] for row in answers if row["answer"]] == questions
    assert [each["args"]["data_parallel_size_local"] for each in cluster.records()] == [4, 4]


def test_server(cluster):
    job = cluster.sbatch(*command_of(cluster, "server.sh")[1:], env={"VLLM_API_KEY": "k3y"})
    headers = {"Authorization": "Bearer k3y", "X-data-parallel-rank": "3"}
    assert ask_and_stop(job, "meta-llama/Llama-3.3-70B-Instruct", headers) == job.nodes[1:]


def test_week(make_cluster):
    cluster = make_cluster(*scaling.NODES)
    job = cluster.sbatch(*command_of(cluster, "week.sh")[1:], env={"VLLM_API_KEY": "k3y"})
    assert ask_and_stop(job, "Qwen/Qwen3-8B", {"Authorization": "Bearer k3y"}) == ["n2"]


@pytest.mark.containers
@pytest.mark.parametrize(("runtime", "image"), [("apptainer", "vllm.sif"), ("pyxis", "vllm.sqsh")])
def test_containers(make_cluster, runtime, image):
    cluster = getattr(runtimes, runtime)(make_cluster)
    del cluster.env["STANDIN_RECORD"]
    (cluster.work / image).symlink_to(cluster.env["IMAGE"])
    cluster.write("model/config.json", "{}")
    cluster.write("model/model.bin", "weights")
    job = cluster.sbatch(*command_of(cluster, f"{runtime}.sh")[1:-1], cluster.work / "model")
    assert ask_and_stop(job, "model", {"X-data-parallel-rank": "1"}) == job.nodes[1:]


def test_offline_ray(cluster):
    job = cluster.sbatch(*command_of(cluster, "offline-ray.sh")[1:])
    assert job.wait() == 0
    assert re.search(r"^'2 \+ 2 =' -> '.+'$", job.output(), re.M)
    assert [each["host"] for each in cluster.records("ray")] == job.nodes


def test_generate(cluster):
    prompts = [f"prompt {number}" for number in range(20)]
    cluster.write("prompts.txt", "\n".join(prompts))
    job = cluster.sbatch(*command_of(cluster, "generate.sh")[1:])
    assert job.wait() == 0
    assert [row["prompt"] for row in rows(cluster, "texts.jsonl")] == prompts
    assert "starting Qwen3-8B: 8 instances" in job.output()


def test_run_batch(cluster):
    write_input(cluster, map(request, range(20)), "requests.jsonl")
    job = cluster.sbatch(*command_of(cluster, "run-batch.sh")[1:])
    assert (job.wait(), len(job.nodes), len(rows(cluster, "answers.jsonl"))) == (0, 2, 20)


def test_variables(cluster):
    cluster.start(*command_of(cluster, "variables.sh"))
    wait_until(lambda: len(cluster.records()) == 2, "a server on each node")
    head, other = (each["host"] for each in cluster.records())

    def last_rank():
        try:
            rank = {"X-data-parallel-rank": "7"}
            return hosts_that_answer(cluster, f"http://{head}:8000/v1", "Qwen/Qwen3-32B", rank)
        except OSError:
            return None

    assert wait_until(last_rank, "an answer") == [other]
    cluster.slurm("scancel", cluster.records()[0]["env"]["SLURM_JOB_ID"])


def test_llama_405b(make_cluster, standin):
    cluster = make_cluster(Nodes(2, gpus=8, type="h100"), engine=False)
    activate = f"conda() {{ PATH={standin('0.8.5.post1')}/bin:$PATH; }}"
    cluster.write("miniconda/bin/conda", f"#!/bin/sh\necho '{activate}'")
    cluster.activate(cluster.work / "miniconda")
    job = cluster.sbatch(*command_of(cluster, "llama-405b.sh")[1:])
    assert ask_and_stop(job, "meta-llama/Llama-3.1-405B-Instruct") == ["n1", "n2"]
    assert [each["host"] for each in cluster.records("ray")] == ["n1", "n2"]
    (server,) = (each["args"] for each in cluster.records())
    assert (server["tensor_parallel_size"], server["pipeline_parallel_size"]) == (8, 2)
