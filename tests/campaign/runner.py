"""Runs seeds side by side, each worker with its own sandbox; the differential test's too."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import TypeVar

from harness import Cluster, Sandbox, Spec, engines

R = TypeVar("R")


@contextmanager
def standin() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="slurm-sandbox-envs-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        yield engines.standin_venv(Path(folder))


class Bench:
    """One sandbox at a time, kept for the next run if that is safe."""

    def __init__(self, venv: Path) -> None:
        self._venv = venv
        self._sandbox: Sandbox | None = None

    @contextmanager
    def cluster(self, spec: Spec) -> Iterator[Cluster]:
        """A run that may have left anything behind must set `disturbed`."""
        if self._sandbox and self._sandbox.spec != spec:
            self.close()
        self._sandbox = self._sandbox or Sandbox(spec)
        is_reusable = False
        try:
            cluster = Cluster(self._sandbox)
            cluster.activate(self._venv)
            yield cluster
            if not cluster.disturbed:
                cluster.wipe()
                is_reusable = True
        finally:
            if not is_reusable:
                self.close()

    def close(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.down()


def _work(
    attempt: Callable[[Bench, int], R],
    seeds: "SimpleQueue[int | None]",
    results: "SimpleQueue[R]",
    venv: Path,
) -> None:
    # Linux shares CPU time by session, and a starved worker would strike too late.
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    parent, bench = os.getppid(), Bench(venv)
    try:
        while os.getppid() == parent and (seed := seeds.get()) is not None:
            results.put(attempt(bench, seed))
    finally:
        bench.close()


def run(attempt: Callable[[Bench, int], R], seeds: Sequence[int], at_once: int) -> Iterator[R]:
    """Results come as runs end. `attempt` reports its own errors in its result."""
    context = multiprocessing.get_context("spawn")
    pending: SimpleQueue[int | None] = context.SimpleQueue()
    results: SimpleQueue[R] = context.SimpleQueue()
    with standin() as venv:
        workers = [
            context.Process(target=_work, args=(attempt, pending, results, venv), daemon=True)
            for _ in seeds[:at_once]
        ]
        upcoming = iter(seeds)
        for worker in workers:
            worker.start()
            pending.put(next(upcoming))
        for _ in seeds:
            yield results.get()
            pending.put(next(upcoming, None))
        for worker in workers:
            worker.join()
