"""One request to an engine: its place in the batch, its tokens and its answer."""

import contextlib
import json
import os
import signal
import time

from standin.controls import faults

from vllm.refusal import Refusal, read_json

DEFAULT_MAX_TOKENS = 16
# Tokens keep to a timetable, so that a busy machine does not add to each one's delay.
CATCH_UP_SECONDS = 0.25
POISON = "STANDIN_POISON"


class Generation:
    def __init__(self, api, exchange, field):
        self.api, self.exchange, self.is_chat = api, exchange, field == "messages"
        self.body = body = read_json(exchange, field)
        self.model = body.get("model") or api.names[0]
        path = api.state.adapters.get(self.model)
        self.adapter = [self.model, path] if path else None
        if self.model not in api.names and not self.adapter:
            raise Refusal(404, f"The model `{self.model}` does not exist.")
        limits = [body.get("max_completion_tokens"), body.get("max_tokens"), DEFAULT_MAX_TOKENS]
        self.length = next(limit for limit in limits if limit is not None)
        if not isinstance(self.length, int) or self.length < 1:
            raise Refusal(400, f"max_tokens must be at least 1, got {self.length}.")
        self.prompt = json.dumps(body[field])
        self.prompt_tokens = len(self.prompt.split())
        self.rank = api.choose_rank(exchange)
        self.id = ("chatcmpl-" if self.is_chat else "cmpl-") + os.urandom(16).hex()
        self.origin = self.due = None
        self.made, self.finish_reason = 0, None
        self.aborts = api.state.aborts
        if "fail-fast" in faults():
            raise Refusal(500, "CUDA error: an illegal memory access was encountered")

    def pause(self, seconds):
        self.exchange.wait(seconds)
        self.api.require_engine()

    def next_token(self):
        """The next token's text, or None once a sleep or a pause has aborted the request."""
        state = self.api.state
        while (state.asleep or state.paused) and state.aborts == self.aborts:
            self.pause(0.05)
        if state.aborts != self.aborts:
            return None
        token = self.api.group.token(
            self.rank,
            [self.prompt[-256:], self.made],
            0 if self.body.get("temperature") == 0 else self.body.get("seed"),
            self.pause,
            adapter=self.adapter,
            poison=POISON in self.prompt,
        )
        self.due = max(self.due, time.monotonic() - CATCH_UP_SECONDS) + token["delay"]
        self.pause(max(self.due - time.monotonic(), 0))
        self.origin = token["standin"]
        return token["text"]

    def tokens(self):
        api, add = self.api, self.api.metrics.add
        if api.needs_peer and "_addr_" not in self.exchange.headers.get("x-request-id", ""):
            # The connector reads its peer's address from the id, and raises in the worker.
            os.kill(api.group.children[0], signal.SIGKILL)
        with api.batches[self.rank].place(lambda: self.pause(0)):
            self.due = time.monotonic()
            while not self.finish_reason:
                if text := self.next_token():
                    self.made += 1
                    api.batches[self.rank].count_token()
                    if self.made == 1:
                        add("prompt_tokens_total", self.rank, self.prompt_tokens)
                if not text or self.made == self.length:
                    self.finish_reason = "length" if text else "abort"
                    add("request_success_total", self.rank, reason=self.finish_reason)
                yield text or ""

    def while_running(self, work):
        self.api.count_unanswered(1)
        try:
            work()
        except Refusal as refusal:
            self.exchange.reply(refusal.body, refusal.status)
        except OSError:
            self.api.metrics.add("request_success_total", self.rank, reason="abort")
            raise
        finally:
            self.api.count_unanswered(-1)

    def usage(self):
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.made,
            "total_tokens": self.prompt_tokens + self.made,
        }

    def envelope(self, text, streamed):
        choice = {"index": 0, "logprobs": None, "finish_reason": self.finish_reason}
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

    def events(self, tokens):
        try:
            for text in tokens:
                yield self.envelope(text, streamed=True)
            if (self.body.get("stream_options") or {}).get("include_usage"):
                yield self.envelope("", True) | {"choices": [], "usage": self.usage()}
        except Refusal as refusal:
            yield refusal.body
        yield "[DONE]"

    def answer(self):
        def whole():
            self.exchange.reply(self.envelope("".join(self.tokens()), streamed=False))

        def streamed():
            with contextlib.closing(self.tokens()) as tokens:
                self.exchange.stream(self.events(tokens))

        self.while_running(streamed if self.body.get("stream") else whole)

    def answer_with_embedding(self):
        def embed():
            self.length = 1
            vector = [byte / 256 for byte in "".join(self.tokens()).ljust(8).encode()]
            data = [{"index": 0, "object": "embedding", "embedding": vector}]
            about = {"model": self.model, "usage": self.usage(), "standin": self.origin}
            self.exchange.reply({"object": "list", "data": data, **about})

        self.while_running(embed)
