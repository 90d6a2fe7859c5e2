"""The sandbox's processes, read from its own /proc, which shows nothing else on the machine."""

import os
import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int  # as the sandbox's own processes see it
    parent: int
    uid: int
    host: str | None
    job: int | None
    command: str
    environment: Mapping[str, str] = field(repr=False, compare=False)
    folder: Path = field(repr=False)

    def signal(self, number: int = signal.SIGTERM) -> None:
        """Does nothing if the process has already gone."""
        with suppress(FileNotFoundError, ProcessLookupError):
            handle = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                signal.pidfd_send_signal(handle, number)
            finally:
                os.close(handle)


def _words(file: Path) -> list[str]:
    return [word for word in os.fsdecode(file.read_bytes()).split("\0") if word]


def _read(folder: Path, hosts: Mapping[str, str]) -> Process:
    status = dict(
        re.findall(r"^(\w+):\s*(\S*)", os.fsdecode((folder / "status").read_bytes()), re.M)
    )
    command = " ".join(_words(folder / "cmdline"))
    environment = dict(word.split("=", 1) for word in _words(folder / "environ") if "=" in word)
    step = re.match(r"slurmstepd: \[(\d+)\.", command)
    job = step[1] if step else environment.get("SLURM_JOB_ID", "")
    return Process(
        pid=int(folder.name),
        parent=int(status["PPid"]),
        uid=int(status["Uid"]),
        host=hosts.get(os.readlink(folder / "ns/net")),
        job=int(job) if job.isdigit() else None,
        command=command,
        environment=environment,
        folder=folder,
    )


def scan(proc: Path, holders: Mapping[str, int]) -> list[Process]:
    """Every live process. `holders` has, for each host, the id of one process on it."""
    hosts = {os.readlink(proc / str(pid) / "ns/net"): host for host, pid in holders.items()}
    found: dict[int, Process] = {}
    for folder in proc.glob("[0-9]*"):
        # A process that has ended, a zombie too, has no namespaces to read.
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            found[int(folder.name)] = _read(folder, hosts)

    # One that rewrote its title or cleared its environment still has its ancestors.
    def job_of(process: Process) -> int | None:
        parent = found.get(process.parent)
        return process.job or (job_of(parent) if parent else None)

    return [replace(found[pid], job=job_of(found[pid])) for pid in sorted(found)]
