"""Requests to a job's service that a test sends now and reads later, with no thread for each."""

import http.client
import itertools
import json
import select
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

from .cluster import Cluster, Response
from .waiting import TIMEOUT

MODEL = "m"
_numbers = itertools.count()


class Call:
    """A request to port 8000 of the first node: a POST of `body`, or a GET."""

    def __init__(self, cluster: Cluster, path: str, body: object = None) -> None:
        self.connection = http.client.HTTPConnection(cluster.address("n1"), 8000, timeout=TIMEOUT)
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        with cluster.network("login"):
            self.connection.request(method, path, text, {"Content-Type": "application/json"})

    def read(self) -> Response:
        """The answer. The connection stays open, as it would in a client's pool."""
        answer = self.connection.getresponse()
        headers = {name.lower(): value for name, value in answer.getheaders()}
        return Response(answer.status, headers, answer.read().decode())

    def answer(self) -> Response:
        return answers([self])[0]


def answers(calls: Iterable[Call]) -> list[Response]:
    with ExitStack() as stack:
        calls = list(calls)
        for call in calls:
            stack.enter_context(closing(call.connection))
        return [call.read() for call in calls]


def first_answered(calls: Iterable[Call], seconds: float = TIMEOUT) -> Call | None:
    waiting = {call.connection.sock.fileno(): call for call in calls}
    poller = select.poll()
    for descriptor in waiting:
        poller.register(descriptor, select.POLLIN)
    return next((waiting[descriptor] for descriptor, _ in poller.poll(seconds * 1000)), None)


def succeed(cluster: Cluster, path: str, body: object = None) -> Response:
    answer = Call(cluster, path, body).answer()
    assert answer.status == 200, answer.text
    return answer


def burst(cluster: Cluster, count: int, tokens: int = 2, model: str = MODEL) -> list[Call]:
    """Sends completions all at once. No two prompts start alike."""
    bodies = (
        {"model": model, "prompt": f"{next(_numbers)} " * 9, "max_tokens": tokens}
        for _ in range(count)
    )
    return [Call(cluster, "/v1/completions", body) for body in bodies]


def origins(calls: Iterable[Call]) -> list[Any]:
    """Where the stand-in made each completion. Every one must succeed."""
    found = answers(calls)
    failed = [(each.status, each.text) for each in found if each.status != 200]
    assert not failed, f"{len(failed)} of {len(found)} failed, as {failed[0]}"
    return [each.json()["standin"] for each in found]
