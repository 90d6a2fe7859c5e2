"""An instance of `vllm run-batch`: vLLM's own command, which takes its rows from the supervisor."""

from __future__ import annotations

import asyncio
import importlib
import os
import sys
from typing import Any

from . import batch_rows, frames, gauges
from .link import fail, listen

MODULES = ("vllm.entrypoints.launchers.run_batch", "vllm.entrypoints.openai.run_batch")


class Worker:
    def __init__(self, engine: Any, answer: batch_rows.Answerer, most: int | None) -> None:
        self.engine, self.answer, self.most = engine, answer, most
        self.writer: asyncio.StreamWriter | None = None
        self.tasks: set[asyncio.Task[None]] = set()
        gauges.report(engine, self.send)

    def send(self, frame: bytes) -> None:
        if self.writer and not self.writer.is_closing():
            self.writer.write(frame)

    async def do(self, number: int, line: bytes) -> None:
        try:
            row = await self.answer(line.decode())
            kind = frames.ANSWER if row.error is None else frames.FAILURE
            payload = batch_rows.as_line(row)
        except Exception as error:
            kind, payload = frames.REFUSAL, str(error).encode(errors="replace")
        # vLLM would blame the row.
        if kind != frames.ANSWER and self.engine.errored:
            fail(self.engine.dead_error)
        self.send(frames.encode(kind, number, payload))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # What an earlier link has brought has gone to other instances.
        for task in self.tasks:
            task.cancel()
        self.writer = writer
        self.send(frames.ready(self.engine, most=self.most))
        try:
            while True:
                _, number, length = frames.HEADER.unpack(
                    await reader.readexactly(frames.HEADER.size)
                )
                line = await reader.readexactly(length)
                if self.writer is writer:
                    task = asyncio.ensure_future(self.do(number, line))
                    self.tasks.add(task)
                    task.add_done_callback(self.tasks.discard)
        except (OSError, asyncio.IncompleteReadError):
            writer.close()


def run(flags: list[str], path: str, spare_file: str) -> None:
    """vLLM checks that it could write `spare_file`, and never does."""
    from vllm.entrypoints.cli.main import main

    try:
        module: Any = importlib.import_module(MODULES[0])
    except ModuleNotFoundError:
        module = importlib.import_module(MODULES[1])
    own = module.run_batch

    async def run_batch(*arguments: Any) -> None:
        answer = await batch_rows.answerer(module, own, arguments)
        # We hold up to two batches.
        limit = getattr(arguments[1], "max_inflight", None)
        worker = Worker(arguments[0], answer, limit and max(limit // 2, 1))
        await (await asyncio.start_unix_server(worker.serve, sock=listen(path))).serve_forever()

    module.run_batch = run_batch
    # A plan puts the model first, as `vllm serve` takes it.
    model = ["--model"] * (bool(flags) and not flags[0].startswith("-"))
    sys.argv[:] = ["vllm", "run-batch", *model, *flags, "-i", os.devnull, "-o", spare_file]
    main()
