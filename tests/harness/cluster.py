"""One test's use of a sandbox: a work folder, commands, jobs, and the check for leftovers."""

import http.client
import json
import re
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .guest import SLOWDOWN
from .job import Job, Refused
from .processes import Process
from .sandbox import SCRIPT, Sandbox, tail
from .waiting import TIMEOUT, wait_until

Word = str | Path
NETWORKS = {"eth0": "10.77.0", "ib0": "10.78.0"}


class Leftovers(AssertionError):
    """A test left a job, a process or a file behind, or drained a node."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]  # names in lower case
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


class Cluster:
    def __init__(self, sandbox: Sandbox, aliased: bool = False) -> None:
        self.sandbox = sandbox
        # Whether a test's own sbatch, srun and salloc stand for slurm-vllm's. A job's never do.
        self.aliased = aliased
        # How a job that has none of our options gives some to a step.
        self.srun = "slurm-vllm srun" if aliased else "srun"
        self.nodes = sandbox.nodes
        self.bin = sandbox.bin  # holds slurm-vllm and spank_vllm.so
        self.work = Path(tempfile.mkdtemp(prefix="", dir=sandbox.folder / "work"))
        self.work.chmod(0o1777)
        self._records = self.work / ".records"
        self._records.mkdir()
        self._records.chmod(0o1777)
        self._faults = self.work / ".faults"
        self.env = {  # given to every command
            "PATH": sandbox.env["PATH"],
            "STANDIN_RECORD": str(self._records),
            "STANDIN_FAULT_FILE": str(self._faults),
        }
        self.jobs: list[Job] = []
        self.disturbed = False  # whether a host or the controller had a fault
        self.patience = 20.0 * SLOWDOWN  # seconds for leftovers to go at the end
        self._cut: set[str] = set()
        self._killed: set[str] = set()
        self._mend_controller: Callable[[], None] | None = None
        self._allowed_in_tmp: list[str] = []
        self._started: list[subprocess.Popen[str]] = []

    # Files and environment

    def write(self, name: str, text: str) -> Path:
        """Writes an executable file in the work folder, with the text's indentation removed."""
        file = self.work / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).lstrip("\n"))
        file.chmod(0o755)
        return file

    def activate(self, prefix: Path) -> None:
        """Puts PREFIX/bin first on the PATH of later commands."""
        self.env["PATH"] = f"{prefix}/bin:{self.env['PATH']}"

    def tmp(self, host: str) -> Path:
        """A host's /tmp, as seen from the test."""
        return self.sandbox.folder / "hosts" / host / "tmp"

    def allow_in_tmp(self, *patterns: str) -> None:
        """Names in /tmp that this test may leave, as shell patterns."""
        self._allowed_in_tmp += patterns

    # The stand-in engine

    def records(self, kind: str = "vllm") -> list[dict[str, Any]]:
        """What each `vllm` (or `ray`) process was started with, by host and then by time."""
        found = [json.loads(file.read_text()) for file in self._records.glob("*.json")]
        found.sort(key=lambda each: (self.sandbox.hosts.index(each["host"]), each["time"]))
        return [each for each in found if each["kind"] == kind]

    def set_faults(self, *faults: str) -> None:
        """Replaces the faults in force, for running processes too. Each is NAME[=VALUE][@HOST]."""
        draft = self._faults.with_suffix(".new")
        draft.write_text("\n".join(faults))
        draft.replace(self._faults)

    # Commands

    def start(
        self,
        *command: Word,
        host: str = "login",
        user: str = "alice",
        env: Mapping[str, str] | None = None,
    ) -> subprocess.Popen[str]:
        """Starts a command in the work folder, with pipes for its input and outputs.

        The process returned is a go-between: `kill()` ends the command too, but other signals
        must be sent through `processes()`.
        """
        if self.aliased and command[0] in ("sbatch", "srun", "salloc"):
            command = ("slurm-vllm", *command)
        variables = {**self.env, **(env or {})}
        # Set last, since the scripts on the way need a PATH of their own.
        path = f"PATH={self.bin}:{variables.pop('PATH')}"
        process = subprocess.Popen(
            [SCRIPT, "as", user, host, "env", path, *command],
            env={**self.sandbox.env, **variables, "WORK": str(self.work)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self._started.append(process)
        return process

    def run(
        self,
        *command: Word,
        host: str = "login",
        user: str = "alice",
        env: Mapping[str, str] | None = None,
        input: str = "",
        check: bool = True,
        timeout: float = TIMEOUT,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end, and unless `check` is off, fails if it does."""
        process = self.start(*command, host=host, user=user, env=env)
        try:
            stdout, stderr = process.communicate(input, timeout)
        except subprocess.TimeoutExpired as expired:
            raise TimeoutError(
                f"{command} still runs after {timeout:g} s: {expired.stdout!r} {expired.stderr!r}"
            ) from None
        self._started.remove(process)
        if check and process.returncode != 0:
            raise AssertionError(f"{command} exited with {process.returncode}:\n{stdout}{stderr}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def slurm(self, *command: str) -> str:
        """The output of a command run as the administrator."""
        return self.run(*command, user="root", env={"PATH": self.sandbox.env["PATH"]}).stdout

    def sbatch(
        self,
        *arguments: Word,
        user: str = "alice",
        env: Mapping[str, str] | None = None,
        input: str = "",
    ) -> Job:
        """Runs sbatch with exactly these arguments. Raises Refused if it submits nothing."""
        done = self.run("sbatch", *arguments, user=user, env=env, input=input, check=False)
        submitted = re.search(r"^(?:Submitted batch job )?(\d+)$", done.stdout, re.M)
        if not submitted:
            raise Refused(done.returncode, done.stderr)
        self.jobs.append(Job(self, int(submitted[1]), done.stderr))
        return self.jobs[-1]

    def submit(
        self,
        script: str,
        *options: Word,
        args: tuple[str, ...] = (),
        user: str = "alice",
        env: Mapping[str, str] | None = None,
    ) -> Job:
        """Submits a script's text, as a bash script unless it says otherwise."""
        text = textwrap.dedent(script).lstrip("\n")
        text = text if text.startswith("#!") else f"#!/bin/bash\n{text}"
        file = self.write(f"job{len(self.jobs) + 1}.sh", f"{text}\n")
        return self.sbatch(*options, file.name, *args, user=user, env=env)

    def processes(self, pattern: str = "", host: str | None = None) -> list[Process]:
        """The processes of alice and bob whose command lines match."""
        return [
            each
            for each in self.sandbox.processes()
            if each.uid != 0 and host in (None, each.host) and re.search(pattern, each.command)
        ]

    # Network

    def address(self, host: str, device: str = "eth0") -> str:
        number = 250 if host == "login" else self.nodes.index(host) + 1
        return f"{NETWORKS[device]}.{number}"

    def network(self, host: str) -> AbstractContextManager[None]:
        """Connections opened in this block come from the host. Use addresses, not names."""
        return self.sandbox.network(host)

    def http(
        self,
        url: str,
        body: object = None,
        host: str = "login",
        headers: Mapping[str, str] | None = None,
        method: str | None = None,
        timeout: float = TIMEOUT,
    ) -> Response:
        """A GET from `host`, or a POST of `body` as JSON. Raises OSError if nothing listens."""
        parts = urlsplit(url)
        name = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
        address = self.address(name) if name in self.sandbox.hosts else name
        connection = http.client.HTTPConnection(address, parts.port, timeout=timeout)
        with self.network(host), closing(connection):
            connection.request(
                method or ("GET" if body is None else "POST"),
                f"{parts.path}?{parts.query}" if parts.query else parts.path,
                None if body is None else json.dumps(body),
                {"Content-Type": "application/json", **(headers or {})},
            )
            answer = connection.getresponse()
            names = {key.lower(): value for key, value in answer.getheaders()}
            return Response(answer.status, names, answer.read().decode(errors="replace"))

    # Faults of whole hosts

    def cut(self, host: str) -> None:
        """Drops all of the host's packets, silently."""
        self.disturbed = True
        self.sandbox.control("cut", host)
        self._cut.add(host)

    def heal(self, host: str) -> None:
        self.sandbox.control("heal", host)
        self._cut.discard(host)

    def kill(self, node: str) -> None:
        """A power failure. Slurm notices after SlurmdTimeout, or at `revive`."""
        self.disturbed = True
        self.sandbox.control("kill", node)
        self._killed.add(node)

    def revive(self, node: str) -> None:
        self.sandbox.control("revive", node)
        self._killed.discard(node)

    # Faults of the controller. Meanwhile, whatever asks Slurm fails, and most of `Job` does.

    def pause_controller(self) -> None:
        """An overloaded slurmctld: it accepts connections, and commands time out."""
        self.disturbed = True
        self.sandbox.control("controller", "pause")
        self._mend_controller = self.resume_controller

    def resume_controller(self) -> None:
        self.sandbox.control("controller", "resume")
        self._mend_controller = None

    def stop_controller(self) -> None:
        """An absent slurmctld: it saves its state and ends, and connections are refused."""
        self.disturbed = True
        self.sandbox.control("controller", "stop")
        self._mend_controller = self.start_controller

    def start_controller(self) -> None:
        self.sandbox.control("controller", "start")
        self._mend_controller = None

    # The end of a test

    def leftovers(self) -> list[str]:
        found = self.slurm("squeue", "--noheader", "--all", "--format=job %i is %T").splitlines()
        found += [f"process on {each.host}: {each.command}" for each in self.processes()]
        found += [
            f"file on {host}: /tmp/{file.name}"
            for host in self.sandbox.hosts
            for file in self.tmp(host).iterdir()
            if not any(fnmatch(file.name, pattern) for pattern in self._allowed_in_tmp)
        ]
        states = self.slurm("sinfo", "--noheader", "--Node", "--all", "--format=%N is %T: %E")
        unwell = r"\S+ is (drain|fail|inval)" if self.disturbed else r"\S+ is (?!idle:)"
        return found + [line for line in states.splitlines() if re.match(unwell, line)]

    def assert_clean(self) -> None:
        """Brings lost hosts back, then waits for the cluster to be as the test found it."""
        if self._mend_controller:
            self._mend_controller()
        for host in sorted(self._cut):
            self.heal(host)
        for node in sorted(self._killed):
            self.revive(node)
        try:
            wait_until(lambda: not self.leftovers(), "a clean cluster", self.patience)
        except TimeoutError:
            raise Leftovers("\n  ".join(["left behind:", *self.leftovers()])) from None

    def report(self) -> str:
        """What helps to understand a failure."""
        parts = [f"sbatch of job {job.id} said: {job.stderr}" for job in self.jobs if job.stderr]
        with suppress(AssertionError, TimeoutError, RuntimeError):
            if self._mend_controller:
                self._mend_controller()
            parts.append(self.slurm("squeue", "--all"))
        parts += [f"{each.host} {each.pid}: {each.command}" for each in self.processes()]
        for pattern, lines in (("*.out", 100), ("*.err", 100), ("*.log", 40)):
            files = sorted(file for file in self.work.rglob(pattern) if file.is_file())
            parts += [tail(file, lines) for file in files]
        return "\n".join([*parts, self.sandbox.logs(lines=6)])

    def close(self) -> None:
        """Ends the commands that the test started and did not wait for."""
        for process in self._started:
            with suppress(BrokenPipeError), process:
                process.kill()

    def wipe(self) -> None:
        """Removes the test's files, so that the next test finds none."""
        shutil.rmtree(self.work)
        for pattern in ("home/*/*", "hosts/*/tmp/*"):
            for path in self.sandbox.folder.glob(pattern):
                _remove(path)
