"""Bytes that a service takes from a mock model hub, with the real hub client."""

import os
import shutil
import threading
from pathlib import Path

import needs
from clusters import cluster_of, readable_folder, standin
from report import Settings, table, verdict
from startup import bare_srun, one_engine_a_node, seconds_to_first_token, whole_nodes

from harness import Cluster, Nodes, Spec
from harness.mock_hub import MockHub

MODEL = "acme/tiny"
NODES = 8
SERVE = f"vllm serve {MODEL} --port 8000"
# The stand-in fetches nothing. Every real rank asks the hub client for its model.
FETCH = f"import huggingface_hub; huggingface_hub.snapshot_download('{MODEL}')"


def fetch_like_vllm(venv: Path) -> None:
    needs.pip_install(venv, "huggingface_hub")
    shebang, rest = (venv / "bin/vllm").read_text().split("\n", 1)
    (venv / "bin/vllm").write_text(f"{shebang}\n{FETCH}\n{rest}")


def publish(repository: Path) -> None:
    repository.mkdir(parents=True)
    (repository / "config.json").write_text("{}")
    (repository / "tokenizer.json").write_text('{"version": "1.0"}')
    for shard in range(1, 5):
        (repository / f"model-{shard:05}-of-00004.safetensors").write_bytes(os.urandom(8_000_000))


def fetched(cluster: Cluster, hub: MockHub, script: str, options: list[str]) -> tuple[int, int]:
    before = hub.counts()
    seconds_to_first_token(cluster, script, options, MODEL)
    shutil.rmtree(cluster.env["HF_HOME"])
    return hub.counts()["bytes"] - before["bytes"], hub.counts()["requests"] - before["requests"]


def bytes_fetched(settings: Settings) -> None:
    with readable_folder() as folder, standin() as venv:
        fetch_like_vllm(venv)
        publish(folder / MODEL)
        with cluster_of(Spec([Nodes(NODES)]), venv) as cluster:
            with cluster.network("login"):
                hub = MockHub(folder, cluster.address("login"))
            threading.Thread(target=hub.serve_forever, daemon=True).start()
            by_hand = bare_srun(cluster, 8, ["--tp=8", f"--instances={NODES}"], SERVE)
            cluster.env.update(HF_ENDPOINT=hub.url, HF_HOME=str(cluster.work / "hub"))
            jobs = {
                "slurm-vllm, 1 node": (SERVE, one_engine_a_node(1)),
                f"slurm-vllm, {NODES} nodes": (SERVE, one_engine_a_node(NODES)),
                f"bare srun, {NODES} nodes": (by_hand, whole_nodes(NODES, 8)),
            }
            with hub:
                counts = {title: fetched(cluster, hub, *job) for title, job in jobs.items()}
                hub.shutdown()
    (one, _), (many, _), _ = counts.values()
    table(
        ["Launch", "Bytes", "To one node", "Requests"],
        (
            [title, f"{size:,}", f"{size / one:.2f}×", asked]
            for title, (size, asked) in counts.items()
        ),
    )
    print(f"Target 1×: {verdict(many <= one)}")
