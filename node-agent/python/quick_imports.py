"""Pauses the garbage collector while a module of vLLM is being imported.

Each of vLLM's processes imports some 6,000 modules, one process after the other, and the collector
only walks over them again and again. Nothing here runs outside an import. Whatever Python an engine
starts runs this too, so it keeps to Python 2.7's syntax. SLURM_VLLM_PAUSE_GC=0 turns it off.
"""

import gc
import os
import sys

if False:  # only for the type checker: importing typing would slow every Python down
    from typing import Any  # noqa: F401

# So many new objects are a large import's, which are there to stay.
_MANY = 100000
_FROZEN_AT_START = getattr(gc, "get_freeze_count", int)()


def _resume_collector():  # type: () -> None
    # This makes them old without a pass over them. It must not undo vLLM's own, later freeze.
    if gc.get_count()[0] > _MANY and gc.get_freeze_count() <= _FROZEN_AT_START:
        gc.freeze()
        gc.unfreeze()
    gc.enable()


def _pause_collector_in(loader):  # type: (Any) -> None
    def exec_module(module):  # type: (Any) -> None
        del loader.exec_module
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            loader.exec_module(module)
        finally:
            if was_enabled:
                _resume_collector()

    loader.exec_module = exec_module


class _Finder:
    """Finds what the other finders would. Python holds its import lock around each call."""

    is_asking = False

    def find_spec(self, name, path, target=None):  # type: (str, Any, Any) -> Any
        if self.is_asking or not gc.isenabled() or name.partition(".")[0] != "vllm":
            return None
        self.is_asking = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self.is_asking = False
        # Other kinds of loader may serve several modules.
        if spec and type(spec.loader).__name__ == "SourceFileLoader":
            _pause_collector_in(spec.loader)
        return spec


def _remove_own_bytecode():  # type: () -> None
    """This file has a new path in each service, which would litter a lasting bytecode cache."""
    cached = globals().get("__cached__")
    if cached and getattr(sys, "pycache_prefix", None):
        try:
            os.remove(cached)
            os.removedirs(os.path.dirname(cached))
        except OSError:
            pass


if hasattr(gc, "freeze"):
    if os.environ.get("SLURM_VLLM_PAUSE_GC") != "0":
        sys.meta_path.insert(0, _Finder())
    _remove_own_bytecode()
