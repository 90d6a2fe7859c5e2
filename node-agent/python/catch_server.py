"""Hands a vLLM server to slurm-vllm before vLLM is imported, and waits for an import of `LLM`.

Every Python of the job runs this, however old, so it keeps to Python 2.7's syntax.
"""

import os
import sys

if False:  # only for the type checker: importing typing would slow every Python down
    from typing import Any  # noqa: F401

_LLM_MODULE = "vllm.entrypoints.llm"
_PACKAGE = "slurm_vllm_offline"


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


def _hook_llm(module, folder):  # type: (Any, str) -> None
    from importlib import import_module, util

    source = os.path.join(folder, _PACKAGE, "__init__.py")
    spec = util.spec_from_file_location(_PACKAGE, source)
    if spec and os.path.exists(source):
        sys.modules.setdefault(_PACKAGE, util.module_from_spec(spec))
        import_module(_PACKAGE + ".llm").hook(module)


class _LlmFinder:
    """Finds what the other finders would, and has `LLM` hooked once its module has run."""

    folder = os.path.dirname(globals().get("__file__", ""))

    def find_spec(self, name, path, target=None):  # type: (str, Any, Any) -> Any
        if name == "vllm":
            self.mark()
        if name != _LLM_MODULE:
            return None
        finders = [
            each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        # Other kinds of loader may serve several modules.
        if spec and type(spec.loader).__name__ == "SourceFileLoader":
            self.follow(spec.loader)
        return spec

    def find_module(self, name, path=None):  # type: (str, Any) -> None
        """What Python 2 asks."""

    def mark(self):  # type: () -> None
        """An open copy of this file tells the wrapper that an `LLM` may be on its way."""
        path = os.path.join(self.folder, _PACKAGE, "__init__.py")
        if os.access(path, os.R_OK):
            os.open(path, os.O_RDONLY)

    def follow(self, loader):  # type: (Any) -> None
        def exec_module(module):  # type: (Any) -> None
            del loader.exec_module
            loader.exec_module(module)
            _hook_llm(module, self.folder)

        loader.exec_module = exec_module


def _return_lent_path():  # type: () -> None
    """The library has put this file on PYTHONPATH, which the script had set for itself."""
    lent = os.environ.pop("SLURM_VLLM_LENT", None)
    first, _, own = os.environ.get("PYTHONPATH", "").partition(":")
    if first == lent:
        del os.environ["PYTHONPATH"]
        os.environ.update({"PYTHONPATH": own} if own else {})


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


_return_lent_path()
sys.meta_path.insert(0, _LlmFinder())
try:  # noqa: SIM105 (importing contextlib would slow every Python down)
    _catch()
except OSError:
    # The server then runs as it would have, and the wrapper reports it.
    pass
