"""One running sandbox: a thin layer over tests/sandbox/cluster."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from . import processes
from .paths import BUILD, ROOT

SCRIPT = ROOT / "tests/sandbox/cluster"
PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


@dataclass(frozen=True)
class Nodes:
    """Some nodes of one shape. Nodes are named n1, n2, … in the order given."""

    count: int = 1
    gpus: int = 8
    type: str = ""
    cpus: int = 16
    mem: int = 64000
    features: str = ""
    partitions: str = "gpu"  # separated by commas; the first one named is the default
    gres: str = ""  # beside the GPUs, as "shard:16,nic:2"


@dataclass(frozen=True)
class Spec:
    nodes: Sequence[Nodes] = (Nodes(4),)
    conf: Sequence[str] = ()  # slurm.conf lines
    product: bool = True  # whether the built files are there; slurm-vllm is then on PATH
    plugin: bool = True
    plugstack: str = ""  # instead of the usual line; {bin} is the folder of the built files
    shared_tmp: bool = False
    noexec_tmp: bool = False
    second_net: bool = False
    cgroups: bool = False  # only in the guest

    def arguments(self, folder: Path) -> list[str]:
        words = ["--build", str(BUILD)] if self.product else []
        for nodes in self.nodes:
            words += ["--node", " ".join(f"{key}={value}" for key, value in vars(nodes).items())]
        for line in self.conf:
            words += ["--conf", line]
        words += ["--no-plugin"] * (not self.plugin)
        words += ["--shared-tmp"] * self.shared_tmp + ["--second-net"] * self.second_net
        words += ["--noexec-tmp"] * self.noexec_tmp + ["--cgroups"] * self.cgroups
        return [*words, "", "", self.plugstack.replace("{bin}", str(folder / "bin"))]


def _enter_network(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class Sandbox:
    """Starts a cluster in a folder of its own. Its processes never outlive this one."""

    def __init__(self, spec: Spec) -> None:
        if os.geteuid() != 0:
            raise RuntimeError("the sandbox cluster needs root: use scripts/pytest")
        self.spec = spec
        # No "vllm" in any path, or `pkill -f vllm` would match more than it does on a cluster.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-sandbox-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.bin = self.folder / "bin"
        self.env = {"SANDBOX": str(self.folder), "PATH": PATH, "LANG": "C.UTF-8"}
        self.nodes = [f"n{i + 1}" for i in range(sum(nodes.count for nodes in spec.nodes))]
        self.hosts = ["login", *self.nodes]
        reader, self._lifeline = os.pipe()
        try:
            self.control("up", "--until-eof", *spec.arguments(self.folder), stdin=reader)
        except BaseException as error:
            error.add_note(self.logs())
            self.down()
            raise
        finally:
            os.close(reader)
        self._proc = Path(f"/proc/{int((self.folder / 'init.pid').read_text())}/root/proc")
        self._holders = {
            host: int((self.folder / "hosts" / host / "pid").read_text()) for host in self.hosts
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def control(self, *arguments: str, stdin: int = subprocess.DEVNULL) -> None:
        """Runs one verb of the `cluster` script."""
        done = subprocess.run(
            [SCRIPT, *arguments], env=self.env, stdin=stdin, stderr=subprocess.PIPE, text=True
        )
        if done.returncode != 0:
            raise RuntimeError(f"`cluster {arguments[0]}` failed: {done.stderr}")

    def down(self) -> None:
        self.control("down")
        os.close(self._lifeline)

    def processes(self) -> list[processes.Process]:
        return processes.scan(self._proc, self._holders)

    @contextmanager
    def network(self, host: str) -> Iterator[None]:
        """Puts this thread, and those that it starts, on a host's network."""
        theirs = self._proc / str(self._holders[host]) / "ns/net"
        with open("/proc/thread-self/ns/net") as before, open(theirs) as inside:
            _enter_network(inside.fileno())
            try:
                yield
            finally:
                _enter_network(before.fileno())

    def logs(self, lines: int = 12) -> str:
        """The ends of the daemons' logs."""
        return "\n".join(tail(log, lines) for log in sorted(self.folder.glob("log/*.log")))


def tail(file: Path, lines: int) -> str:
    text = file.read_text(errors="replace")
    return "\n".join([f"==> {file} <==", *text.splitlines()[-lines:]])
