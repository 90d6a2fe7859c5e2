"""Keeps a server that has started beside its Ray cluster from importing Ray until all nodes joined.

The gate is a named pipe that the agent holds open until then.
"""

import os
import sys

if False:  # only for the type checker
    from typing import Any  # noqa: F401


class _Gate:
    """Finds nothing. It waits at Ray's first submodule, as libraries look for `ray` earlier."""

    path = os.environ.get("SLURM_VLLM_RAY_GATE")

    def find_spec(self, name, path, target=None):  # type: (str, Any, Any) -> None
        if self.path and name.startswith("ray."):
            if os.path.exists(self.path):
                # A plain open would wait for a writer, which has gone once the gate is open.
                pipe = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
                os.set_blocking(pipe, True)
                os.read(pipe, 1)
                os.close(pipe)
            self.path = None


if _Gate.path and sys.version_info[0] > 2:
    sys.meta_path.insert(0, _Gate())
