"""A further instance of a script's `LLM`: the same arguments, and its engine stepped by hand."""

from __future__ import annotations

import base64
import contextlib
import pickle
import queue
import socket
import threading
from typing import Any

from . import arguments, frames, gauges, patches
from .link import listen

CONNECTED = b"+"


def check_patches(job: dict[str, Any], path: str | None) -> None:
    """Returns only if this vLLM is like the script's."""
    patch = patches.missing_here(job["slots"])
    if patch and not path:
        raise RuntimeError(f"{patch}, and this node's ranks would lack that; make it a vLLM plugin")
    if patch and path:
        listener, told = listen(path), []
        while True:
            told.append(listener.accept()[0])
            told[-1].sendall(frames.encode(frames.UNFIT, 1, patch.encode()))


class Worker:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.inbox: queue.SimpleQueue[tuple[socket.socket, frames.Frame]] = queue.SimpleQueue()
        self.link: socket.socket | None = None
        self.outbox: list[bytes] = []
        # The tasks' numbers by their requests' ids, and the other way round.
        self.numbers: dict[str, int] = {}
        self.ids: dict[int, str] = {}
        self.last_call = 0
        gauges.report(engine, self.outbox.append)

    def accept(self, listener: socket.socket) -> None:
        while True:
            link = listener.accept()[0]
            self.inbox.put((link, (CONNECTED, 0, b"")))
            threading.Thread(target=self.read, args=[link], daemon=True).start()

    def read(self, link: socket.socket) -> None:
        with link.makefile("rb") as stream:
            for frame in frames.read(stream):
                self.inbox.put((link, frame))

    def cancel(self, numbers: list[int]) -> None:
        ids = [self.ids.pop(number) for number in numbers if number in self.ids]
        for request_id in ids:
            del self.numbers[request_id]
        self.engine.abort_request(ids)

    def add(self, number: int, payload: bytes) -> None:
        try:
            positional, named, adapter = pickle.loads(payload)
            if adapter:
                named["lora_request"].lora_path = adapter
            self.engine.add_request(*positional, **named)
        except Exception as error:
            if type(error).__name__ == "EngineDeadError":
                raise
            # The script's own engine gets it, and raises whatever is to be raised.
            print(f"slurm-vllm: a request goes back to the script: {type(error).__name__}")
            self.outbox.append(frames.encode(frames.REFUSAL, number))
        else:
            self.numbers[positional[0]], self.ids[number] = number, positional[0]

    def hear(self, link: socket.socket, frame: frames.Frame) -> None:
        kind, number, payload = frame
        if kind == CONNECTED:
            # What an earlier link has brought has gone to other instances.
            self.cancel(list(self.ids))
            self.link, self.outbox[:] = link, [frames.ready(self.engine, self.last_call)]
        elif link is not self.link:
            return
        elif kind == frames.TASK:
            self.add(number, payload)
        elif kind == frames.CANCEL:
            self.cancel([number])
        elif kind == frames.CALL:
            for name, positional, named in pickle.loads(payload):
                getattr(self.engine, name)(*positional, **named)
            self.last_call = number
            self.outbox.append(frames.encode(frames.DONE, number))

    def step(self) -> None:
        for output in self.engine.step():
            if output.finished and output.request_id in self.numbers:
                number = self.numbers.pop(output.request_id)
                del self.ids[number]
                payload = pickle.dumps(output)
                is_sent = len(payload) <= frames.MAX_PAYLOAD
                self.outbox.append(
                    frames.encode(frames.ANSWER, number, payload)
                    if is_sent
                    else frames.encode(frames.REFUSAL, number)
                )

    def work(self) -> None:
        while True:
            if not self.ids:
                self.hear(*self.inbox.get())
            for _ in range(self.inbox.qsize()):
                self.hear(*self.inbox.get())
            if self.ids:
                self.step()
            if self.link and self.outbox:
                with contextlib.suppress(OSError):
                    self.link.sendall(b"".join(self.outbox))
            self.outbox.clear()


def run(job: dict[str, Any], plan: list[str], path: str) -> None:
    from vllm import LLM

    given = pickle.loads(base64.b64decode(job["arguments"]))
    llm = LLM(**arguments.as_planned(given, job["flags"], plan))
    worker = Worker(llm.llm_engine)
    threading.Thread(target=worker.accept, args=[listen(path)], daemon=True).start()
    worker.work()
