"""Our part inside a container, where nothing of ours can run but Python.

As the *stub*, it hands a server's call to the supervisor outside, and stays behind as that server's
process. In a *copy* of the container, on each node, it is the first process. Both run commands for
whoever is outside. `node-agent/src/invocation/container/` has the other side of each message.
"""

import array
import contextlib
import json
import os
import select
import signal
import socket
import struct
import sys
import time
import zlib

# `typing` would add milliseconds to each server's start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any, NoReturn

# The job's warnings are for its script.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
# For what is left when a command has exited.
SHORT_GRACE = 1.0
# A process may fork between a look at its parent's children and the signal.
KILL_AGAIN = 0.1
SET_CHILD_SUBREAPER = 36
# Only a command with one of these is worth a call outside.
VERBS = (b"serve", b"run-batch", b"llm")
MODULES = (b"api_server", b"api_server.py", b"run_batch")


def text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def raw(word: str) -> bytes:
    return word.encode("utf-8", "surrogateescape")


class Link:
    """Lines of JSON over a socket, in which bytes that are not UTF-8 travel as they are."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors = array.array("i")

    def send(self, message: object, descriptors: "Sequence[int]" = ()) -> None:
        line = raw(json.dumps(message, ensure_ascii=False)) + b"\n"
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(line[self.socket.sendmsg([line], rights[: len(descriptors)]) :])

    def receive(self) -> "Any":
        """None once the other side is gone. It reads no further than one line."""
        line = b""
        while not line.endswith(b"\n"):
            try:
                ahead = self.socket.recv(1 << 16, socket.MSG_PEEK)
            except ConnectionError:
                return None
            if not ahead:
                return None
            size = ahead.find(b"\n") + 1 or len(ahead)
            part, rights, _, _ = self.socket.recvmsg(size, 256, socket.MSG_CMSG_CLOEXEC)
            line += part
            for _, _, descriptors in rights:
                self.descriptors.frombytes(descriptors)
        return json.loads(text(line))


def hear(numbers: "Iterable[int]") -> int:
    """Gives a pipe that gets each of these signals as a byte."""
    reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return reader


def in_child(work: "Callable[[], None]") -> int:
    pid = os.fork()
    if pid == 0:
        try:
            work()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    return pid


def ending(status: int) -> "dict[str, int]":
    if os.WIFSIGNALED(status):
        return {"Signal": os.WTERMSIG(status)}
    return {"Status": os.WEXITSTATUS(status)}


# Running a command


def become(order: "Any", output: "Sequence[int]") -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    for own, given in enumerate([os.open(os.devnull, os.O_RDONLY), *output]):
        os.dup2(given, own)
    words = [raw(word) for word in order["words"]]
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, order["cpus"])
    # As outside a container, a node that lacks the script's directory gets another.
    with contextlib.suppress(OSError):
        os.chdir(raw(order["cwd"]))
    try:
        os.execvpe(words[0], words, {raw(name): raw(it) for name, it in order["env"].items()})
    except OSError as error:
        os.write(2, b"cannot run %s in the container: %s\n" % (words[0], raw(str(error.strerror))))
        os._exit(127)


def signal_descendants(number: int) -> None:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rsplit(b") ", 1)[1].split()[1]), []).append(
                int(name)
            )
    found = children.get(os.getpid(), [])
    for pid in found:
        found += children.get(pid, [])
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def hold(link: Link, token: str) -> None:
    """Runs one command, adopts what it orphans, and ends all of that with it or with the link."""
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    exits = hear([signal.SIGCHLD])
    order = link.receive()
    if not order or order["token"] != token:
        return
    with contextlib.suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # With this message the kernel tells the other side our id in its own namespace.
    link.send("Started")
    main = in_child(lambda: become(order, link.descriptors))
    watched, end = [exits, link.socket.fileno()], None
    deadline: float | None = None
    while True:
        wait = None if deadline is None else max(0.0, deadline - time.monotonic())
        ready = select.select(watched, [], [], wait)[0]
        if exits in ready:
            os.read(exits, 4096)
        try:
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == main:
                    end, deadline = ending(status), deadline or time.monotonic() + SHORT_GRACE
                    signal_descendants(signal.SIGTERM)
        except ChildProcessError:
            return link.send(end)
        if link.socket.fileno() in ready:
            number = link.receive()
            if number is None:
                watched, deadline = [exits], time.monotonic()
            elif end is None:
                os.kill(main, number)
        if deadline is not None and time.monotonic() >= deadline:
            signal_descendants(signal.SIGKILL)
            deadline = time.monotonic() + KILL_AGAIN


def serve(link: Link, token: str, signals: int) -> "Any":
    """Runs commands and passes signals on, until the link says how to end, or closes."""
    door = socket.socket(fileno=link.descriptors[0])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for number in WARNINGS:
        signal.signal(number, signal.SIG_IGN)
    last = signal.SIGKILL.value

    def answer(connection: socket.socket) -> None:
        link.socket.close()
        door.close()
        hold(Link(connection), token)

    while True:
        ready = select.select([link.socket.fileno(), door.fileno(), signals], [], [])[0]
        if signals in ready:
            for last in os.read(signals, 4096):
                link.send(last)
        if link.socket.fileno() in ready:
            return link.receive() or {"Signal": last}
        if door.fileno() in ready:
            with door.accept()[0] as connection:
                in_child(lambda: answer(connection))


# What a copy must have too


def digest(folder: str) -> str:
    """Changes when a source file in the folder does."""
    total = 0
    for place, _, names in os.walk(folder):
        for path in (os.path.join(place, name) for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError):
                file = os.stat(path)
                total += zlib.crc32(raw(f"{path} {file.st_size} {int(file.st_mtime)}"))
    return str(total)


def installed() -> "dict[str, str]":
    """This Python's packages by their paths. vLLM has a digest, as scripts patch it in place."""
    found = {sys.executable: ""}
    for folder in filter(os.path.isabs, sys.path):
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                path = os.path.join(folder, name)
                if name.endswith((".dist-info", ".egg-info", ".egg-link", ".pth")):
                    found[path] = ""
                elif name == "vllm" and os.path.isdir(path):
                    is_in_image = os.stat(path).st_dev == os.stat("/").st_dev
                    found[path] = digest(path) if is_in_image else ""
    return found


def first_lacking(expected: "dict[str, str]") -> "str | None":
    for path, stamp in expected.items():
        if not os.path.exists(path) or (stamp and stamp != digest(path)):
            return path
    return None


# The stub


def own_python() -> "list[str]":
    """The words that start this Python where the script has set nothing up."""
    with open("/proc/self/maps") as maps:
        libraries = {line.split()[-1] for line in maps if "/libpython" in line}
    search = os.environ.get("LD_LIBRARY_PATH", "")
    folders = {os.path.realpath(folder) for folder in search.split(":") if folder}
    needs_search = any(os.path.dirname(library) in folders for library in libraries)
    return ["env", f"LD_LIBRARY_PATH={search}"] * needs_search + [os.readlink("/proc/self/exe")]


def refuse(why: str) -> "NoReturn":
    os.write(2, raw(f"slurm-vllm: error: the server in this container cannot be scaled: {why}\n"))
    os._exit(1)


def call_relay(relay: str) -> socket.socket:
    """In a step: has the relay beside its srun start a supervisor here, which then connects."""
    token, port, *hosts = relay.split()
    listener, name = socket.socket(socket.AF_UNIX), "slurm-stub-" + os.urandom(8).hex()
    listener.bind("\0" + name)
    listener.listen()
    hosts.sort(key=lambda host: host != os.environ.get("SLURM_LAUNCH_NODE_IPADDR"))
    for host in hosts:
        with contextlib.suppress(OSError):
            link = Link(socket.create_connection((host, int(port)), 5))
            break
    else:
        refuse(
            f"it cannot reach port {port} on the host of its srun. If the container has a private"
            " network, drop `net` from --container-unshare; if a firewall is in between, ask an"
            " administrator to name open `ports` in the site settings"
        )
    job, node = int(os.environ["SLURM_JOB_ID"]), os.environ["SLURMD_NODENAME"]
    link.socket.settimeout(None)
    link.send({"token": token, "job": job, "node": node, "socket": name})
    while listener in select.select([listener, link.socket], [], [])[0]:
        connection = listener.accept()[0]
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        if struct.unpack("iII", peer)[1] == os.getuid():
            return connection
    refuse(link.receive() or "the srun of its step has ended")


def hand_over(words: "list[bytes]", folder: str) -> None:
    """Returns only if the command is to run as it is written."""
    if not any(word in VERBS or word.endswith(MODULES) for word in words):
        return
    relay = os.environ.get("SLURM_VLLM_RELAY")
    # Python has already taken a closed standard input for none.
    source = 0 if sys.stdin else os.open(os.devnull, os.O_RDONLY)
    try:
        link = Link(call_relay(relay) if relay else socket.socket(socket.AF_UNIX))
        if not relay:
            link.socket.connect(os.path.join(folder, "calls"))
    except OSError as error:
        refuse(f"slurm-vllm outside does not answer ({error}); start the container in this job")
    hello = {
        "container": os.environ.get("SLURM_VLLM_CONTAINER", ""),
        "words": [text(word) for word in words],
        "env": {text(name): text(value) for name, value in os.environb.items()},
        "cwd": text(os.getcwdb()),
        "python": own_python(),
        "installed": installed(),
    }
    # With a socket of the container's network, on which a published port can be served.
    with link.socket, socket.socket() as own:
        link.send(hello, [source, 1, 2, own.fileno()])
        own.close()
        answer = link.receive() or os._exit(1)
        if "Pass" in answer:
            return os.environ.update(answer["Pass"])
        stand_in(link, answer["Serve"]["token"])


def stand_in(link: Link, token: str) -> "NoReturn":
    # An open copy of this file tells the wrapper a stub from a server that it has missed.
    os.open(__file__, os.O_RDONLY)
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("vllm")
    # As vLLM: deaf to HUP under nohup, but not to the INT that a shell ignores for `&`.
    hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    end = serve(link, token, hear([signal.SIGTERM, signal.SIGINT, *hangup]))
    # The supervisor's port and its copies of our output close with the link.
    link.receive()
    if "Signal" in end:
        with contextlib.suppress(OSError):
            signal.signal(end["Signal"], signal.SIG_DFL)
        os.kill(os.getpid(), end["Signal"])
    # A container's first process cannot die of its own signal.
    os._exit(end.get("Status", 128 + end.get("Signal", 0)))


# A copy


def run_copy(agent: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *WARNINGS):
        signal.signal(number, signal.SIG_IGN)
    has_ended, running = os.pipe()

    def work() -> None:
        os.chdir(os.path.dirname(agent))
        link = Link(socket.socket(socket.AF_UNIX))
        link.socket.connect(agent)
        answer = link.receive()["Serve"]
        link.send(first_lacking(answer["expected"]))
        serve(link, answer["token"], hear([]))

    def detach() -> None:
        in_child(work)

    # Slurm may signal all of a step's descendants, and its warnings are not for engines.
    os.waitpid(in_child(detach), 0)
    os.close(running)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.read(has_ended, 1)


if __name__ == "__main__":
    if sys.argv[1] == "--call":
        # For a script's `LLM`, which has no command of its own to be caught.
        hand_over([os.fsencode(word) for word in sys.argv[2:]], os.path.dirname(__file__))
    else:
        run_copy(sys.argv[1])
