"""Sees to it that every instance loads the same LoRA adapter for a request."""

from __future__ import annotations

import os
from typing import Any, Callable


class Unshared(Exception):
    """Other instances might answer from other weights, for the reason given."""


def _stamp(path: str) -> Any:
    with os.scandir(path) as entries:
        files = [(it.name, it.stat()) for it in entries if it.name.startswith("adapter_")]
    return sorted((name, file.st_size, file.st_mtime_ns) for name, file in files)


class Adapters:
    def __init__(self) -> None:
        # By an adapter's id: its path, its files, and the path for workers.
        self._known: dict[int, tuple[str, Any, str]] = {}
        self._checked: set[tuple[int, str]] = set()

    def look_again(self) -> None:
        self._checked.clear()

    def forget(self, number: int) -> None:
        self._known.pop(number, None)
        self.look_again()

    def for_workers(self, request: Any, share: Callable[[str], str]) -> str:
        """`share` gives the nodes a folder, and returns its path there."""
        number, given = request.lora_int_id, request.lora_path
        if (number, given) not in self._checked:
            # Otherwise it is a name on the hub.
            path = os.path.expanduser(given)
            path, stamp = (
                (os.path.abspath(path), _stamp(path)) if os.path.isdir(path) else (given, None)
            )
            known = self._known.get(number)
            if not known or known[:2] != (path, stamp):
                # An engine that has loaded this id keeps what it has, and a new one would not.
                if known and not getattr(request, "load_inplace", False):
                    raise Unshared(f"adapter {number} now has other files; give each its own id")
                self._known[number] = path, stamp, given if stamp is None else share(path)
            self._checked.add((number, given))
        return self._known[number][2]
