"""The engine that answers a request, and the GPU files that the kernel lets it open."""

import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

from harness import Cluster, Process, wait_until

# No driver is behind the files, so an open that the cgroup allows fails with ENXIO, not EPERM.
TRY_EACH_FILE = 'echo $$ >"$1/cgroup.procs" && for i in 0 1 2 3 4 5 6 7; do true <"$2/gpu$i"; done'
IS_ALLOWED = {"No such device or address": True, "Operation not permitted": False}


@dataclass(frozen=True, order=True)
class Engine:
    host: str
    numbers: tuple[int, ...]  # as in its CUDA_VISIBLE_DEVICES
    pid: int


def ask(cluster: Cluster, port: int = 8000) -> Engine:
    """Asks the service on n1 for a completion. A new prompt may go to any engine."""
    body = {"model": "m", "prompt": str(uuid.uuid4()), "max_tokens": 1}
    answer = cluster.http(f"http://localhost:{port}/v1/completions", body, "n1")
    assert answer.status == 200, answer.text
    made = answer.json()["standin"]
    [(host, numbers)] = made["gpus"].items()
    return Engine(host, tuple(map(int, numbers)), made["pid"])


def ask_each(cluster: Cluster, count: int) -> list[Engine]:
    """Each engine of a service in either layout. Replicas may still be starting."""
    found: set[Engine] = set()

    def has_all() -> bool:
        found.update(ask(cluster) for _ in range(count))
        return len(found) >= count

    wait_until(has_all, f"answers from {count} engines")
    return sorted(found)


def process_of(cluster: Cluster, engine: Engine) -> Process:
    [process] = [each for each in cluster.processes() if each.pid == engine.pid]
    return process


def allowed_files(cluster: Cluster, engine: Engine) -> list[int]:
    """Tries the node's GPU files from the engine's own cgroup."""
    folder = process_of(cluster, engine).folder
    cgroup = Path("/sys/fs/cgroup", (folder / "cgroup").read_text().strip().removeprefix("0::/"))
    command: list[str | Path] = ["bash", "-c", TRY_EACH_FILE, "-", cgroup, folder / "root/run/gpu"]
    errors = subprocess.run(command, stderr=subprocess.PIPE, text=True).stderr.splitlines()
    assert len(errors) == 8, errors
    return [file for file, line in enumerate(errors) if IS_ALLOWED[line.rpartition(": ")[2]]]


def used_files(cluster: Cluster, engine: Engine) -> list[int]:
    """As CUDA has it: number N is the Nth of the files that the process can open."""
    allowed = allowed_files(cluster, engine)
    assert max(engine.numbers) < len(allowed), f"{engine} can open only {allowed}"
    return [allowed[number] for number in engine.numbers]
