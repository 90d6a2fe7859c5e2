"""Runs cases side by side, each worker with a sandbox of its own."""

import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue
from pathlib import Path

from harness import Cluster, Sandbox, engines

from .cells import Case
from .service import SPEC
from .trial import NOT_STRUCK, Result, Trial, Violation


@contextmanager
def standin() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="slurm-sandbox-envs-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        yield engines.standin_venv(Path(folder))


def _work(cases: "SimpleQueue[Case | None]", results: "SimpleQueue[Result]", venv: Path) -> None:
    # Linux shares CPU time by session, and a starved worker would strike too late.
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    parent, sandbox = os.getppid(), None
    try:
        while os.getppid() == parent and (case := cases.get()):
            is_reusable = False
            try:
                sandbox = sandbox or Sandbox(SPEC)
                cluster = Cluster(sandbox)
                cluster.activate(venv)
                result = Trial(cluster, case).run()
                is_reusable = not (result.violation or cluster.disturbed)
                if is_reusable:
                    cluster.wipe()
            except Exception as error:
                violation = Violation(NOT_STRUCK, f"the harness failed: {error!r}")
                result = Result(case, violation=violation, report=traceback.format_exc())
                is_reusable = False
            if sandbox and not is_reusable:
                sandbox.down()
                sandbox = None
            results.put(result)
    finally:
        if sandbox:
            sandbox.down()


def run(cases: Sequence[Case], at_once: int) -> Iterator[Result]:
    """Results come as runs end."""
    context = multiprocessing.get_context("spawn")
    pending: SimpleQueue[Case | None] = context.SimpleQueue()
    results: SimpleQueue[Result] = context.SimpleQueue()
    with standin() as venv:
        workers = [
            context.Process(target=_work, args=(pending, results, venv), daemon=True)
            for _ in cases[:at_once]
        ]
        upcoming = iter(cases)
        for worker in workers:
            worker.start()
            pending.put(next(upcoming))
        for _ in cases:
            yield results.get()
            pending.put(next(upcoming, None))
        for worker in workers:
            worker.join()
