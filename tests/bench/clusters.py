"""Sandbox clusters for the parts, outside pytest."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Cluster, Job, Sandbox, Spec, wait_until
from harness.engines import standin_venv


@contextmanager
def readable_folder() -> Iterator[Path]:
    """A temporary folder that the sandbox's hosts and users can see."""
    with tempfile.TemporaryDirectory(prefix="slurm-sandbox-bench-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@contextmanager
def standin() -> Iterator[Path]:
    with readable_folder() as folder:
        yield standin_venv(folder)


@contextmanager
def cluster_of(spec: Spec, venv: Path | None = None) -> Iterator[Cluster]:
    with Sandbox(spec) as sandbox:
        cluster = Cluster(sandbox)
        # Records cost the stand-in time, and no part reads them.
        del cluster.env["STANDIN_RECORD"]
        if venv:
            cluster.activate(venv)
        try:
            yield cluster
        except Exception as error:
            error.add_note(cluster.report())
            raise
        finally:
            cluster.close()


def end(job: Job) -> None:
    """Cancels a job and waits until nothing of it can disturb the next measurement."""
    job.cancel()
    job.wait()

    def is_quiet() -> bool:
        # Without cgroups Slurm loses the orphans of a launch by hand.
        left = job.cluster.processes()
        for process in left:
            process.signal(9)
        return not left

    wait_until(lambda: not job.cluster.slurm("squeue", "--noheader"), "an empty queue")
    wait_until(is_quiet, "the job's processes to end")
