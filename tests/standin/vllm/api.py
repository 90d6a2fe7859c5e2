"""The routes of the OpenAI-compatible server."""

import itertools
import json
import os
import signal
import time

from standin.controls import faults

from vllm.metrics import Metrics
from vllm.release import since
from vllm.version import __version__

DEFAULT_MAX_TOKENS = 16


class Refusal(Exception):
    def __init__(self, code, message, status=None):
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(code, "InternalServerError")
        self.status = status or code
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


def enabled(variable):
    return os.environ.get(variable, "").lower() in ("1", "true")


def read_json(exchange, *required):
    try:
        body = json.loads(exchange.body)
    except ValueError:
        raise Refusal(400, "JSON decode error") from None
    if "application/json" not in exchange.headers.get("content-type", "application/json"):
        raise Refusal(400, "Unsupported Media Type: Only 'application/json' is allowed")
    if not isinstance(body, dict) or not all(name in body for name in required):
        raise Refusal(400, f"Field required: {', '.join(required)}")
    return body


def listed(value):
    return [value] if isinstance(value, str) else value or []


class Api:
    def __init__(self, args, group):
        self.group = group
        self.model = args["model"]
        self.names = listed(args["served_model_name"]) or [self.model]
        self.adapters = dict(each.partition("=")[::2] for each in args["lora_modules"] or [])
        self.keys = listed(args["api_key"] or os.environ.get("VLLM_API_KEY") or None)
        self.guarded = ("/v1", "/v2", "/inference", "/cohere") if since("0.22") else ("/v1",)
        self.pooling = "pooling" in (*faults(), args["runner"]) or args["task"] == "embed"
        self.metrics = Metrics(self.names[0], group.ranks)
        self.turns = itertools.count()
        self.has_metrics = not args["disable_log_stats"]
        self.needs_peer = "P2pNcclConnector" in (args["kv_transfer_config"] or "")
        self.sleeping = self.paused = False
        self.engine_dead = False
        self.routes = self.make_routes()

    def make_routes(self):
        routes = {
            ("GET", "/health"): self.health,
            ("GET", "/ping"): self.health,
            ("GET", "/version"): lambda to: to.reply({"version": __version__}),
            ("GET", "/load"): lambda to: to.reply({"server_load": self.metrics.running()}),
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
            routes["POST", "/v1/load_lora_adapter"] = self.load_adapter
            routes["POST", "/v1/unload_lora_adapter"] = self.unload_adapter
        if enabled("VLLM_SERVER_DEV_MODE"):
            routes["POST", "/sleep"] = routes["POST", "/wake_up"] = self.sleep_or_wake
            routes["GET", "/is_sleeping"] = lambda to: to.reply({"is_sleeping": self.sleeping})
            routes["POST", "/reset_prefix_cache"] = lambda to: to.reply()
            if since("0.12"):
                routes["POST", "/pause"] = routes["POST", "/resume"] = self.pause_or_resume
                routes["GET", "/is_paused"] = lambda to: to.reply({"is_paused": self.paused})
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
            self.metrics.changed.wait_for(lambda: not self.metrics.running(), seconds)

    def health(self, exchange):
        exchange.reply(status=503 if self.engine_dead and since("0.9") else 200)

    def models(self, exchange):
        roots = dict.fromkeys(self.names, self.model) | self.adapters
        cards = [
            {"id": name, "object": "model", "created": 0, "owned_by": "vllm", "root": root}
            for name, root in roots.items()
        ]
        exchange.reply({"object": "list", "data": cards})

    def wrong_task(self, exchange):
        raise Refusal(400, f"The model does not support {exchange.path}", status=200)

    def load_adapter(self, exchange):
        body = read_json(exchange, "lora_name", "lora_path")
        name = body["lora_name"]
        if name in self.adapters and not body.get("load_inplace"):
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        self.adapters[name] = body["lora_path"]
        exchange.reply(f"Success: LoRA adapter '{name}' added successfully.")

    def unload_adapter(self, exchange):
        name = read_json(exchange, "lora_name")["lora_name"]
        if self.adapters.pop(name, None) is None:
            raise Refusal(404, f"The lora adapter '{name}' cannot be found.")
        exchange.reply(f"Success: LoRA adapter '{name}' removed successfully.")

    def sleep_or_wake(self, exchange):
        self.sleeping = exchange.path == "/sleep"
        exchange.reply()

    def pause_or_resume(self, exchange):
        self.paused = exchange.path == "/pause"
        exchange.reply()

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
        return min(ranks, key=lambda rank: (self.metrics.running(rank), (rank - turn) % len(ranks)))


class Generation:
    """One request to an engine."""

    def __init__(self, api, exchange, field):
        self.api, self.exchange, self.is_chat = api, exchange, field == "messages"
        self.body = body = read_json(exchange, field)
        self.model = body.get("model") or api.names[0]
        if self.model not in [*api.names, *api.adapters]:
            raise Refusal(404, f"The model `{self.model}` does not exist.")
        limits = [body.get("max_completion_tokens"), body.get("max_tokens"), DEFAULT_MAX_TOKENS]
        self.length = next(limit for limit in limits if limit is not None)
        if not isinstance(self.length, int) or self.length < 1:
            raise Refusal(400, f"max_tokens must be at least 1, got {self.length}.")
        self.prompt = json.dumps(body[field])
        self.prompt_tokens = len(self.prompt.split())
        self.rank = api.choose_rank(exchange)
        self.id = ("chatcmpl-" if self.is_chat else "cmpl-") + os.urandom(16).hex()
        self.origin = None

    def pause(self, seconds):
        self.exchange.wait(seconds)
        if self.api.engine_dead:
            raise Refusal(500, "EngineCore encountered an issue. See stack trace (above).")

    def tokens(self):
        api, add = self.api, self.api.metrics.add
        seed = 0 if self.body.get("temperature") == 0 else self.body.get("seed")
        if api.needs_peer and "_addr_" not in self.exchange.headers.get("x-request-id", ""):
            # The connector reads its peer's address from the id, and raises in the worker.
            os.kill(api.group.children[0], signal.SIGKILL)
        for position in range(self.length):
            while api.sleeping or api.paused:
                self.pause(0.05)
            token = api.group.token(self.rank, [self.prompt[-256:], position], seed, self.pause)
            self.origin = token["standin"]
            add("generation_tokens_total", self.rank)
            if position == 0:
                add("prompt_tokens_total", self.rank, self.prompt_tokens)
            if position == self.length - 1:
                add("request_success_total", self.rank, reason="length")
            yield token["text"]

    def while_running(self, work):
        metrics = self.api.metrics
        metrics.add("num_requests_running", self.rank)
        try:
            work()
        except Refusal as refusal:
            self.exchange.reply(refusal.body, refusal.status)
        except OSError:
            metrics.add("request_success_total", self.rank, reason="abort")
            raise
        finally:
            metrics.add("num_requests_running", self.rank, -1)

    def usage(self):
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.length,
            "total_tokens": self.prompt_tokens + self.length,
        }

    def envelope(self, text, finished, streamed):
        choice = {"index": 0, "logprobs": None, "finish_reason": "length" if finished else None}
        kind = "text_completion"
        if self.is_chat:
            choice["delta" if streamed else "message"] = {"role": "assistant", "content": text}
            kind = "chat.completion.chunk" if streamed else "chat.completion"
        else:
            choice["text"] = text
        return {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
            "choices": [choice],
            "usage": None if streamed else self.usage(),
            "standin": self.origin,
        }

    def events(self):
        try:
            for count, text in enumerate(self.tokens(), 1):
                yield self.envelope(text, count == self.length, streamed=True)
            if (self.body.get("stream_options") or {}).get("include_usage"):
                yield self.envelope("", True, True) | {"choices": [], "usage": self.usage()}
        except Refusal as refusal:
            yield refusal.body
        yield "[DONE]"

    def answer(self):
        def whole():
            self.exchange.reply(self.envelope("".join(self.tokens()), True, streamed=False))

        def streamed():
            self.exchange.stream(self.events())

        self.while_running(streamed if self.body.get("stream") else whole)

    def answer_with_embedding(self):
        def embed():
            self.length = 1
            vector = [byte / 256 for byte in next(self.tokens()).ljust(8).encode()]
            data = [{"index": 0, "object": "embedding", "embedding": vector}]
            about = {"model": self.model, "usage": self.usage(), "standin": self.origin}
            self.exchange.reply({"object": "list", "data": data, **about})

        self.while_running(embed)
