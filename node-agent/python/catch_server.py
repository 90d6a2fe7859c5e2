"""Hands a vLLM server to slurm-vllm before vLLM is imported.

Every Python of the job runs this, however old, so it keeps to Python 2.7's syntax.
"""

import os


def _names_vllm(word):  # type: (bytes) -> bool
    module = word[2:] if word.startswith(b"-m") else word
    return (
        os.path.basename(word) == b"vllm"
        or module.startswith(b"vllm.entrypoints.")
        or word.endswith(b"openai/api_server.py")
    )


def _may_start_a_server(words):  # type: (list[bytes]) -> bool
    """A cheap filter. It may pass too much, since slurm-vllm decides, but never drops a server."""
    return any(map(_names_vllm, words[1:]))


def _hand_out(folder, words):  # type: (str, list[bytes]) -> None
    """In a container, where slurm-vllm cannot run."""
    path = os.path.join(folder, "inside.py")
    with open(path, "rb") as source:
        stub = {"__name__": "stub", "__file__": path, "words": words, "folder": folder}
        exec(compile(source.read() + b"hand_over(words, folder)", path, "exec"), stub)


def _catch():  # type: () -> None
    program, inside = os.environ.get("SLURM_VLLM_PROGRAM"), os.environ.get("SLURM_VLLM_INSIDE")
    with open("/proc/self/cmdline", "rb") as command_line:
        words = command_line.read().split(b"\0")[:-1]
    passed = os.environ.get("SLURM_VLLM_PASS") == str(os.getpid()) + ":" + str(len(words))
    if inside:
        if _may_start_a_server(words):
            _hand_out(inside, words)
    elif program and not passed and _may_start_a_server(words):
        executable = os.readlink(b"/proc/self/exe")
        os.execv(program, (program, "catch", executable) + tuple(words))


try:  # noqa: SIM105 (importing contextlib would slow every Python down)
    _catch()
except OSError:
    # The server then runs as it would have, and the wrapper reports it.
    pass
