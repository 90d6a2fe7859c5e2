"""The routes of the OpenAI-compatible server."""

import itertools
import os

from standin.controls import faults

from vllm.batch import Batch
from vllm.generation import Generation
from vllm.metrics import Metrics
from vllm.refusal import Refusal, read_json
from vllm.release import since
from vllm.state import State
from vllm.version import __version__


def enabled(variable):
    return os.environ.get(variable, "").lower() in ("1", "true")


def listed(value):
    return [value] if isinstance(value, str) else value or []


class Api:
    def __init__(self, args, group):
        self.group = group
        self.model = args["model"]
        self.names = listed(args["served_model_name"]) or [self.model]
        self.keys = listed(args["api_key"] or os.environ.get("VLLM_API_KEY") or None)
        self.guarded = ("/v1", "/v2", "/inference", "/cohere") if since("0.22") else ("/v1",)
        self.pooling = "pooling" in (*faults(), args["runner"]) or args["task"] == "embed"
        self.metrics = Metrics(self.names[0], group.ranks)
        self.unanswered = 0
        self.turns = itertools.count()
        self.has_metrics = not args["disable_log_stats"]
        self.needs_peer = "P2pNcclConnector" in (args["kv_transfer_config"] or "")
        self.engine_dead = False
        self.batches = {rank: Batch(args, self.metrics, rank) for rank in group.ranks}
        self.state = State(args, self)
        self.routes = self.make_routes()

    def make_routes(self):
        routes = {
            ("GET", "/health"): self.health,
            ("GET", "/ping"): self.health,
            ("GET", "/version"): lambda to: to.reply({"version": __version__}),
            ("GET", "/load"): lambda to: to.reply({"server_load": self.unanswered}),
            ("GET", "/metrics"): lambda to: to.reply(self.metrics.text() * self.has_metrics),
            ("GET", "/v1/models"): self.models,
            ("POST", "/invocations"): self.invoke,
        }
        for path, handler, pooling in (
            ("/v1/completions", self.complete, False),
            ("/v1/chat/completions", self.chat, False),
            ("/v1/embeddings", self.embed, True),
        ):
            if pooling == self.pooling:
                routes["POST", path] = handler
            elif not since("0.12"):
                routes["POST", path] = self.wrong_task
        if enabled("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            routes |= self.state.adapter_routes()
        if enabled("VLLM_SERVER_DEV_MODE"):
            routes |= self.state.dev_routes()
        return routes

    def handle(self, exchange):
        scheme, _, key = exchange.headers.get("authorization", "").partition(" ")
        authorised = not self.keys or (scheme.lower() == "bearer" and key in self.keys)
        if exchange.path.startswith(self.guarded) and not authorised:
            exchange.reply({"error": "Unauthorized"}, 401)
        elif handler := self.routes.get((exchange.method, exchange.path)):
            try:
                handler(exchange)
            except Refusal as refusal:
                exchange.reply(refusal.body, refusal.status)
        elif any(path == exchange.path for _, path in self.routes):
            exchange.reply({"detail": "Method Not Allowed"}, 405)
        else:
            exchange.reply({"detail": "Not Found"}, 404)

    def drain(self, seconds):
        with self.metrics.changed:
            self.metrics.changed.wait_for(lambda: not self.unanswered, seconds)

    def count_unanswered(self, change):
        with self.metrics.changed:
            self.unanswered += change
            self.metrics.changed.notify_all()

    def require_engine(self):
        if self.engine_dead:
            raise Refusal(500, "EngineCore encountered an issue. See stack trace (above).")

    def health(self, exchange):
        exchange.reply(status=503 if self.engine_dead and since("0.9") else 200)

    def models(self, exchange):
        roots = dict.fromkeys(self.names, self.model) | self.state.adapters
        cards = [
            {"id": name, "object": "model", "created": 0, "owned_by": "vllm", "root": root}
            for name, root in roots.items()
        ]
        for card in cards:
            card["parent"] = None if card["id"] in self.names else self.names[0]
        exchange.reply({"object": "list", "data": cards})

    def wrong_task(self, exchange):
        raise Refusal(400, f"The model does not support {exchange.path}", status=200)

    def invoke(self, exchange):
        if self.pooling:
            self.embed(exchange)
        elif "messages" in read_json(exchange):
            self.chat(exchange)
        else:
            self.complete(exchange)

    def complete(self, exchange):
        Generation(self, exchange, "prompt").answer()

    def chat(self, exchange):
        Generation(self, exchange, "messages").answer()

    def embed(self, exchange):
        Generation(self, exchange, "input").answer_with_embedding()

    def choose_rank(self, exchange):
        ranks = self.group.ranks
        asked = exchange.headers.get("x-data-parallel-rank", "")
        if since("0.11.1") and asked.removeprefix("-").isdigit():
            if int(asked) not in ranks:
                raise Refusal(400, f"data_parallel_rank {asked} is out of range [0, {len(ranks)}).")
            return int(asked)
        turn = next(self.turns)
        return min(ranks, key=lambda rank: (self.metrics.load(rank), (rank - turn) % len(ranks)))
