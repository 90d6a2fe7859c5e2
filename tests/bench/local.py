"""Processes on this machine's own loopback, outside any cluster."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import wait_until

CLONE_NEWNET = 0x40000000
IP = "/bin/ip"


@contextmanager
def private_network() -> Iterator[None]:
    """Gives this thread, and what it starts, a loopback with every port free and no route out."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot make a network namespace; this needs root")
        try:
            subprocess.run([IP, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            if libc.setns(before.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "cannot leave the network namespace")


def on_cpu(position: int, command: Sequence[object]) -> list[str]:
    """The command, kept to one of the CPUs that this process may use."""
    cpu = sorted(os.sched_getaffinity(0))[position]
    return ["taskset", "--cpu-list", str(cpu), *map(str, command)]


@contextmanager
def server(command: Sequence[str], port: int, quiet: bool = False) -> Iterator[int]:
    """Runs a command until the block ends. Gives its process id once it listens on `port`."""
    tied = ["setpriv", "--pdeathsig", "KILL", *command]
    errors = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(
        tied, stdout=subprocess.DEVNULL, stderr=errors, process_group=0
    ) as process:

        def listens() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{command} exited with {process.returncode}")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listens, f"{command} to listen")
            yield process.pid
        finally:
            # The whole group, since an engine outlives its server.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def cpu_seconds(pid: int) -> float:
    """User and system time of all the process's threads, to the nanosecond."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"process {pid} has no CPU clock")
    return time.clock_gettime(clock.value)


def megabytes(file: Path, field: str) -> float:
    """A size from a process's `status` or `smaps_rollup`."""
    (kibibytes,) = re.findall(rf"^{field}:\s*(\d+) kB", file.read_text(), re.M)
    return int(kibibytes) * 1024 / 1e6
