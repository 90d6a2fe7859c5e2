"""Waiting for a condition, with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

from .guest import SLOWDOWN

T = TypeVar("T")
# Only a failing test waits this long, so it allows for a busy machine.
TIMEOUT = 60.0 * SLOWDOWN


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = TIMEOUT) -> T:
    """Returns the first true value of `condition`, or raises TimeoutError naming `what`."""
    deadline = time.monotonic() + timeout
    pause = 0.01 * SLOWDOWN**2
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2 * SLOWDOWN)
    return value
