"""The head's side of the engines: it starts its own, waits for the rest and asks for tokens."""

import contextlib
import itertools
import os
import queue
import socket
import time

from standin.controls import faults
from standin.process import fork, in_thread, kill_and_reap

from standin import network
from vllm import engine, span, worker
from vllm.logger import Failure


def fork_engine(job, link=None, close=()):
    return fork(engine.TITLE, engine.Engine(job, link).run, close)


class Group:
    def __init__(self, layout):
        self.layout = layout
        self.children = []
        self.own_links = {}
        self.links = {}
        self.lost = set()
        self.events = queue.SimpleQueue()
        self.replies = {}
        self.request_ids = itertools.count()
        self.own_ranks = range(layout.first_rank, layout.first_rank + layout.local)
        self.ranks = self.own_ranks if layout.own_balancer else range(layout.dp)

    def start(self, close=()):
        layout = self.layout
        time.sleep(float(faults().get("late-head", 0)))
        if layout.ray_dp:
            from vllm import ray_backend

            listener = ray_backend.start_engines(layout, self.actor_died)
            in_thread(self.accept, listener)
            return
        for job in layout.local_jobs():
            if layout.own_balancer and layout.first_rank:
                worker.held.append(engine.greet_head(job, address=layout.rpc_address))
                job["lockstep"] = False
            ours, theirs = map(network.Link, socket.socketpair())
            self.own_links[ours] = job["dp_rank"]
            self.children.append(fork_engine(job, theirs, [*close, *self.own_links]))
            theirs.close()
        if layout.local < layout.dp and not (layout.own_balancer and layout.first_rank):
            try:
                in_thread(self.accept, network.listen(*layout.rpc_address))
            except OSError as error:
                address = network.join_address(*layout.rpc_address)
                reason = os.strerror(error.errno) if error.errno > 0 else "No such device"
                raise Failure(f"zmq.error.ZMQError: {reason} (addr='tcp://{address}')") from None
        for link in self.own_links:
            in_thread(self.read, link)

    def accept(self, listener):
        while True:
            in_thread(self.read, network.Link(listener.accept()[0]))

    def read(self, link):
        while message := link.receive():
            if message["status"] != "REPLY":
                self.events.put((link, message))
            elif waiting := self.replies.get(message["id"]):
                waiting.put(message)
        if link in self.own_links:
            self.events.put((link, {"status": "EXITED", "rank": self.own_links[link]}))
        else:
            self.lost.add(link)

    def actor_died(self, rank):
        self.events.put((None, {"status": "EXITED", "rank": rank}))

    def admit(self, link, hello):
        layout, rank = self.layout, hello["rank"]
        remote = link not in self.own_links and not layout.ray_dp
        problem = None
        if not 0 <= rank < layout.dp:
            problem = f"Message from engine with unexpected data parallel rank: {rank}"
        elif remote and rank in self.own_ranks:
            problem = f"HELLO message from remote engine {rank}, expected it to be local"
        elif remote and hello["headless"] and layout.own_balancer:
            problem = (
                f"Remote engine {rank} must not use --headless in external or hybrid dp lb mode"
            )
        elif remote and not hello["headless"] and not layout.own_balancer:
            problem = (
                f"Remote engine {rank} must use --headless unless in external or hybrid dp lb mode"
            )
        elif rank in self.links:
            problem = f"Unexpected HELLO message for remote engine {rank} in CONNECTED state."
        if problem:
            raise Failure(f"RuntimeError: {problem}")
        span.check_same_config(layout.job(rank)["shared"], hello["shared"], rank)
        if hello["callback"]:
            worker.call_back(hello["callback"])
        self.links[rank] = link
        link.send(status="INIT")

    def release_barrier(self):
        if self.layout.lockstep and not (self.layout.own_balancer and self.layout.first_rank):
            for rank in self.ranks:
                self.links[rank].send(status="GO")

    def next_event(self, deadline=None):
        while not deadline or time.monotonic() < deadline:
            # Short waits: a signal that lands on another thread does not wake this one.
            with contextlib.suppress(queue.Empty):
                return self.events.get(timeout=0.05)
        raise Failure(
            "TimeoutError: Timed out waiting for engine core processes to start. This is often "
            "caused by slow weight loading for large models."
        )

    def wait_until_ready(self, patience=None):
        deadline = patience and time.monotonic() + patience
        peer = self.layout.own_balancer and self.layout.first_rank
        expected, ready = self.layout.local if peer else self.layout.dp, 0
        while len(self.links) < expected or ready < len(self.ranks):
            link, message = self.next_event(deadline)
            if message["status"] == "HELLO":
                self.admit(link, message)
                if len(self.links) == expected:
                    self.release_barrier()
            elif message["status"] == "READY":
                ready += 1
            else:
                raise Failure(
                    "RuntimeError: Engine core initialization failed. See root cause above. "
                    f"Failed core proc(s): {{'EngineCore_DP{message.get('rank', 0)}': 1}}"
                )
        self.release_barrier()

    def wait_for_death(self):
        """Returns once an engine raised or a watched one ended: True if one is this head's own."""
        while True:
            link, message = self.next_event()
            if message["status"] in ("DEAD", "EXITED"):
                return link is None or link in self.own_links

    @contextlib.contextmanager
    def inbox(self):
        request_id = next(self.request_ids)
        self.replies[request_id] = queue.SimpleQueue()
        try:
            yield request_id
        finally:
            del self.replies[request_id]

    def next_reply(self, request_id, pause):
        while True:
            try:
                return self.replies[request_id].get(timeout=0.1)
            except queue.Empty:
                pause(0)

    def token(self, rank, context, seed, pause, adapter=None, poison=False):
        """One token from `rank`. `pause(seconds)` waits, and raises to abandon the request."""
        with self.inbox() as request_id:
            while True:
                self.links[rank].send(
                    id=request_id, context=context, seed=seed, adapter=adapter, poison=poison
                )
                reply = self.next_reply(request_id, pause)
                peer_lost = self.layout.lockstep and self.lost.intersection(self.links.values())
                if not reply["stalled"] and not peer_lost:
                    return reply
                pause(0.1)

    def call(self, call, pause):
        """Calls a method of every rank's weights at once, and returns the first error."""
        with self.inbox() as request_id:
            for rank in self.ranks:
                self.links[rank].send(id=request_id, call=call)
            errors = [self.next_reply(request_id, pause)["error"] for _ in self.ranks]
        return next(filter(None, errors), None)

    def stop(self):
        children, self.children = self.children, []
        kill_and_reap(children)
