"""Has vLLM's own `run-batch` code answer one row, so that routes and rows are the release's own."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import logging
from typing import Any, Awaitable, Callable

# A line of the input, to the row's object.
Answerer = Callable[[str], Awaitable[Any]]


class _NoProgress:
    def __getattr__(self, _: str) -> Any:
        return contextlib.nullcontext


def _once(make: Any) -> Any:
    """The same object for every call."""
    made: list[Any] = []

    @functools.wraps(make, updated=())
    def first(*arguments: Any, **named: Any) -> Any:
        made[:] = made or [make(*arguments, **named)]
        return made[0]

    async def first_awaited(*arguments: Any, **named: Any) -> Any:
        made[:] = made or [await make(*arguments, **named)]
        return made[0]

    return first_awaited if inspect.iscoroutinefunction(make) else first


async def _as_batches_of_one(module: Any, run_batch: Callable[[], Awaitable[None]]) -> Answerer:
    """Up to 0.32, `run_batch` builds its handlers, reads one file and writes another."""
    row: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("row")

    async def read_file(*_: Any) -> Any:
        return row.get()[0]

    async def write_file(_: Any, outputs: list[Any], *__: Any) -> None:
        row.get().extend(outputs)

    async def answer(line: str) -> Any:
        row.set([line])
        await run_batch()
        return row.get()[-1]

    module.read_file, module.write_file, module.BatchProgressTracker = (
        read_file,
        write_file,
        _NoProgress,
    )
    logger = logging.getLogger(module.__name__)
    logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
    builders = ("build_endpoint_registry", "OpenAIServing", "Serving", "RequestLogger")
    for name in [name for name in vars(module) if name.startswith(builders)]:
        setattr(module, name, _once(getattr(module, name)))
    # With no row, it only builds the handlers.
    await answer("")
    return answer


async def answerer(module: Any, run_batch: Any, arguments: tuple[Any, ...]) -> Answerer:
    """`run_batch` is the module's own, which was about to be called with `arguments`."""
    if not hasattr(module, "run_one_request"):
        return await _as_batches_of_one(module, lambda: run_batch(*arguments))
    registry = await module.build_endpoint_registry(*arguments[:2])
    return lambda line: module.run_one_request(line, registry)


def as_line(row: Any) -> bytes:
    """Newer releases keep some bodies apart from the model's fields."""
    line: str = row.to_json_line() if hasattr(row, "to_json_line") else row.model_dump_json()
    return line.encode()
