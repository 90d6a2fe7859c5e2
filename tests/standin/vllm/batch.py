"""One DP rank's bounded batch, and the first-in first-out queue before it."""

import collections
import contextlib
import math
import os
import threading

DEFAULT_MAX_NUM_SEQS = 256


class Batch:
    def __init__(self, args, metrics, rank):
        self.metrics, self.rank = metrics, rank
        most = args["max_num_seqs"] or DEFAULT_MAX_NUM_SEQS
        self.cache_size = int(os.environ.get("STANDIN_KV_SEQS") or 2 * most)
        self.size = min(most, self.cache_size)
        self.running = self.steps = 0
        self.waiting = collections.deque()

    def admit(self):
        while self.waiting and self.running < self.size:
            self.running += 1
            self.waiting.popleft().set()
        self.metrics.set("num_requests_running", self.rank, self.running)
        self.metrics.set("num_requests_waiting", self.rank, len(self.waiting))
        self.metrics.set("kv_cache_usage_perc", self.rank, self.running / self.cache_size)

    def count_token(self):
        """A step makes one token for each request in the batch."""
        with self.metrics.changed:
            self.steps += 1 / self.running
            self.metrics.add("generation_tokens_total", self.rank)
            self.metrics.set("iteration_tokens_total_count", self.rank, math.ceil(self.steps))

    @contextlib.contextmanager
    def place(self, check):
        """Waits for a place and holds it. `check()` raises to leave the queue."""
        turn = threading.Event()
        with self.metrics.changed:
            self.waiting.append(turn)
            self.admit()
        try:
            while not turn.wait(0.25):
                check()
            yield
        finally:
            with self.metrics.changed:
                if turn.is_set():
                    self.running -= 1
                else:
                    self.waiting.remove(turn)
                self.admit()
