"""What the tests of running services share."""

import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

import pytest

from .cluster import Cluster
from .job import Job
from .waiting import wait_until

# Serves until the test sends USR1, and exits with the server's status.
SERVER = """
{before}
vllm serve {model} {flags} &
server=$!
trap 'kill $server; wait $server; exit $?' USR1
wait $server
"""
# Minutes each on two cores, so they are left out of `make test`.
slow = pytest.mark.skipif(not os.environ.get("SLURM_VLLM_SLOW"), reason="set SLURM_VLLM_SLOW=1")
ONE_GPU_EACH = ("-N2", "--gres=gpu:1")
DP = (*ONE_GPU_EACH, "--vllm-instances=2")
REPLICAS = (*DP, "--vllm-layout=replicas")
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "num_hidden_layers": 4,
    "vocab_size": 1000,
    "torch_dtype": "bfloat16",
}


def submit(
    cluster: Cluster,
    *options: str,
    flags: str = "",
    model: object = "org/model",
    before: str = "",
    **more: Any,
) -> Job:
    return cluster.submit(SERVER.format(model=model, flags=flags, before=before), *options, **more)


def serve(cluster: Cluster, *options: str, until: str = "slurm-vllm: ready", **more: Any) -> Job:
    job = submit(cluster, *options, **more)
    job.wait_for_output(until)
    return job


def finish(job: Job) -> None:
    job.cancel("--batch", "--signal=USR1")
    assert job.wait() == 0


def complete(
    cluster: Cluster,
    job: Job,
    rank: int | None = None,
    port: int = 8000,
    model: str = "org/model",
    prompt: str = "a",
    **headers: str,
) -> Any:
    """Where the stand-in made a completion, asked for on the script's node."""
    if rank is not None:
        headers["X-data-parallel-rank"] = str(rank)
    body = {"model": model, "prompt": prompt, "max_tokens": 2}
    url = f"http://localhost:{port}/v1/completions"
    answer = cluster.http(url, body, job.nodes[0], headers)
    assert answer.status == 200, answer.text
    return answer.json()["standin"]


def services(cluster: Cluster, job: Job) -> Any:
    done = cluster.run("slurm-vllm", "status", "--json", str(job.id), check=False)
    return json.loads(done.stdout)["services"] if done.returncode == 0 else []


def wait_for_ranks(cluster: Cluster, job: Job, field: str, expected: list[int]) -> None:
    def matches() -> bool:
        ranks = [rank for service in services(cluster, job) for rank in service["ranks"]]
        return [rank[field] for rank in ranks] == expected

    wait_until(matches, f"each rank's {field} to be {expected}")


def kill_server(job: Job, host: str, number: int = signal.SIGKILL) -> None:
    """Signals the `vllm serve` that an agent started, and not the supervisor in its name."""
    job.signal(r"^\S*python\S* \S*vllm serve", number, host)


def model_folder(cluster: Cluster, name: str = "model", weights: bytes = b"") -> Path:
    cluster.write(f"{name}/config.json", json.dumps(LLAMA))
    header = b'{"__metadata__":{}}'
    file = cluster.work / name / "model.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + weights)
    return file.parent


def start_mock_hub(cluster: Cluster) -> tuple[subprocess.Popen[str], str]:
    """Serves the work folder's `hub` from the login host. Gives the process and its URL."""
    mock = cluster.write("mock_hub.py", Path(__file__).with_name("mock_hub.py").read_text())
    address = cluster.address("login")
    hub = cluster.start("python3", mock, "hub", "--host", address, "--port", "8900")
    assert hub.stdout
    return hub, hub.stdout.readline().strip()


def our_lines(job: Job) -> list[str]:
    return [line for line in job.output().splitlines() if line.startswith("slurm-vllm: ")]


# A line for a script whose server is to ask Slurm itself, as one that starts late does.
AS_IF_LATE = "rm $SLURM_VLLM_HOOKS/briefing.json"
