"""A service with a range of instances: its cluster, its extra jobs, and clients that load it."""

import http.client
import itertools
import json
import threading
from collections.abc import Callable
from typing import Any, Self

from .clients import MODEL
from .cluster import Cluster
from .job import Job
from .sandbox import Nodes
from .serving import serve
from .waiting import TIMEOUT, wait_until

# n1 has no GPU, and is where a home with no instance runs.
NODES = (Nodes(1, gpus=0, cpus=4, partitions="cpu"), Nodes(3, gpus=1, cpus=4))
ON_GPUS = "--vllm-extra-jobs=-p gpu"
URL = "http://n1:8000/v1"


def start(cluster: Cluster, instances: str, *options: str, **more: Any) -> Job:
    """A service named chat on `NODES`, with its home on n1."""
    words = (f"--vllm-instances={instances}", "--vllm-name=chat", "-pcpu", ON_GPUS, *options)
    return serve(cluster, *words, **{"model": MODEL, **more})


def status(cluster: Cluster, name: str = "chat") -> Any:
    return json.loads(cluster.run("slurm-vllm", "status", "--json", name).stdout)["services"][0]


def extra_jobs(cluster: Cluster, state: str, name: str = "chat") -> list[Any]:
    return [job for job in status(cluster, name)["scaling"]["jobs"] if job["state"] == state]


def wait_for_jobs(cluster: Cluster, state: str, number: int, timeout: float = TIMEOUT) -> list[Any]:
    found: list[Any] = []

    def are_there() -> bool:
        found[:] = extra_jobs(cluster, state)
        return len(found) == number

    wait_until(are_there, f"{number} extra jobs to be {state}", timeout)
    return found


def queued(cluster: Cluster, states: str = "PD,R,CG") -> list[int]:
    """The extra jobs that Slurm has. The sweeper is none of them."""
    lines = cluster.slurm("squeue", "--noheader", f"--states={states}", "--format=%A %j")
    jobs = (line.split() for line in lines.splitlines())
    return sorted(int(job) for job, name in jobs if "+" in name and not name.endswith("+end"))


def fill(cluster: Cluster, nodes: str) -> Job:
    """Another user's job, which takes these nodes' GPUs."""
    words = ("-pgpu", f"--nodelist={nodes}", f"-N{nodes.count(',') + 1}", "--gres=gpu:1")
    job = cluster.submit("exec sleep infinity", *words, user="bob")
    job.wait_for_state("RUNNING")
    return job


class Clients:
    """Each sends one request after another, and never tries one again."""

    def __init__(
        self, cluster: Cluster, number: int, tokens: int = 5, streams: bool = False, url: str = URL
    ) -> None:
        self.cluster, self.url = cluster, url
        self.body = {"model": MODEL, "max_tokens": tokens, "stream": streams}
        self.answered = 0
        self.lost: list[str] = []
        self.servers: set[tuple[str, int]] = set()  # the host and the seed of each that answered
        self._prompts = itertools.count()
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=self._ask, daemon=True) for _ in range(number)]
        for thread in self._threads:
            thread.start()

    def _ask(self) -> None:
        while not self._closed.is_set():
            body = {**self.body, "prompt": f"{next(self._prompts)} " * 9}
            try:
                answer = self.cluster.http(f"{self.url}/completions", body, timeout=3 * TIMEOUT)
            except (OSError, http.client.HTTPException) as error:
                self.lost.append(repr(error))
                self._closed.wait(0.2)
                continue
            if answer.status != 200 or (body["stream"] and "data: [DONE]" not in answer.text):
                self.lost.append(f"{answer.status} {answer.text[-200:]}")
                self._closed.wait(0.2)
                continue
            origin = json.loads(answer.text.removeprefix("data: ").split("\n")[0])["standin"]
            self.servers.add((origin["hosts"][0], origin["seed"]))
            self.answered += 1

    def wait_until(
        self, condition: Callable[[], object], what: str, timeout: float = TIMEOUT
    ) -> None:
        """Fails as soon as a request is lost."""
        wait_until(lambda: self.lost or condition(), what, timeout)
        assert not self.lost

    def wait_for_servers(self, number: int, timeout: float = TIMEOUT) -> None:
        self.wait_until(lambda: len(self.servers) >= number, f"{number} servers to answer", timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._closed.set()
        for thread in self._threads if error is None else []:
            thread.join()
