"""A worker's two ways of telling the service how it is."""

import os
import socket
import sys
import traceback
from typing import NoReturn


def listen(path: str) -> socket.socket:
    """Only this user can enter the folder. Other nodes come through the agent's tunnel."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    print("slurm-vllm: this instance takes work", flush=True)
    return listener


def fail(error: BaseException) -> NoReturn:
    """Ends at once, as vLLM's own clean-up may wait for a dead engine."""
    traceback.print_exception(type(error), error, error.__traceback__)
    sys.stderr.flush()
    os._exit(1)
