"""A script's link to the supervisor of one `LLM`, which is its child and ends with the link."""

from __future__ import annotations

import contextlib
import glob
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import weakref
from typing import Any, Iterator

from . import frames

# As the hook found them, whatever the script does to its environment afterwards.
PROGRAM, INSIDE = os.environ.get("SLURM_VLLM_PROGRAM"), os.environ.get("SLURM_VLLM_INSIDE")
# For the workers to end, so that their GPUs are free when `del llm` returns.
CLOSING_TIME = 30
GONE: frames.Frame = (b"", 0, b"")

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"slurm-vllm: {line}\n"))


def say_first_only(why: str) -> None:
    say(f"warning: LLM() uses only its first instance, as {why}; the others' GPUs sit idle")


def _children() -> set[int]:
    found: set[int] = set()
    for path in glob.glob("/proc/self/task/*/children"):
        with contextlib.suppress(OSError), open(path) as file:
            found.update(map(int, file.read().split()))
    return found


def _kill_engines(pids: set[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as title:
            if title.read().startswith(b"VLLM::"):
                os.kill(pid, signal.SIGKILL)


class Session:
    def __init__(self, flags: list[str], job: bytes, env: dict[str, str]) -> None:
        call = [sys.executable, "-m", str(__package__), "llm", *flags]
        if INSIDE:
            command = [sys.executable, os.path.join(INSIDE, "inside.py"), "--call", *call]
        else:
            command = [str(PROGRAM), "catch", os.readlink("/proc/self/exe"), *call]
        self._link, theirs = socket.socketpair()
        self._link.settimeout(None)
        with theirs:
            # In a session of its own, since an interactive script outlives a Ctrl-C.
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=env, start_new_session=True
            )
        self._owner = os.getpid()
        self.inbox: queue.SimpleQueue[frames.Frame] = queue.SimpleQueue()
        # The script's children from before its engine, and those that are the engine's.
        self._others: set[int] | None = None
        self._engines: set[int] | None = None
        self._is_closed = False
        _sessions.add(self)
        threading.Thread(target=self._listen, name="slurm-vllm", daemon=True).start()
        self.send(frames.encode(frames.START, 0, job))

    def _listen(self) -> None:
        with open(self._link.fileno(), "rb", closefd=False) as stream:
            for frame in frames.read(stream):
                self.inbox.put(frame)
        self.inbox.put(GONE)
        # It would wait for its ranks on other nodes for ever. This way, vLLM raises its own error.
        if self._others is not None and not self._is_closed:
            _kill_engines(self._engines or _children() - self._others)

    @contextlib.contextmanager
    def tying_engine(self) -> Iterator[None]:
        """The engine that starts in here has ranks that go with the supervisor."""
        self._others = _children()
        yield
        self._engines = _children() - self._others

    def send(self, frame: bytes) -> None:
        """The listener reports a supervisor that is gone."""
        with contextlib.suppress(OSError):
            self._link.sendall(frame, socket.MSG_NOSIGNAL)

    def is_own(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._owner

    def close(self) -> int | None:
        """Returns the supervisor's status."""
        if not self.is_own():
            return None
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_TIME)
        return self._process.returncode

    def __del__(self) -> None:
        self._link.close()


def _leave_links_to_parent(*_: Any) -> None:
    """A forked engine can outlive a killed script, and must not keep its workers alive."""
    for session in list(_sessions):
        session._link.close()


os.register_at_fork(after_in_child=_leave_links_to_parent)
