"""The routes that change a server: adapters, sleep, pauses, reloads and weight transfers."""

import time

from vllm import model
from vllm.logger import Failure
from vllm.refusal import Refusal, read_json
from vllm.release import since

MEMORY = {"weights", "kv_cache"}


class State:
    def __init__(self, args, api):
        self.api = api
        self.adapters = {}
        self.asleep = set()
        self.paused = False
        # Requests that began under an earlier count are aborted.
        self.aborts = 0
        for name, path in model.adapters(args):
            try:
                self.add_adapter(name, path)
            except Refusal as refusal:
                raise Failure(f"ValueError: {refusal}") from None

    def adapter_routes(self):
        return {
            ("POST", "/v1/load_lora_adapter"): self.load_adapter,
            ("POST", "/v1/unload_lora_adapter"): self.unload_adapter,
        }

    def dev_routes(self):
        routes = {
            ("POST", "/sleep"): self.sleep,
            ("POST", "/wake_up"): self.wake_up,
            ("GET", "/is_sleeping"): lambda to: to.reply({"is_sleeping": bool(self.asleep)}),
            ("POST", "/reset_prefix_cache"): lambda to: to.reply(),
            ("POST", "/collective_rpc"): self.collective_rpc,
        }
        if since("0.12"):
            routes["POST", "/pause"] = self.pause
            routes["POST", "/resume"] = self.resume
            routes["GET", "/is_paused"] = lambda to: to.reply({"is_paused": self.paused})
        if since("0.16"):
            routes["GET", "/get_world_size"] = self.world_size
            for method, message, *fields in (
                ("init_weight_transfer_engine", "Weight transfer initialized", "init_info"),
                ("start_weight_update", "Weight update started"),
                ("update_weights", "Weights updated", "update_info"),
                ("finish_weight_update", "Weight update finished"),
            ):
                routes["POST", f"/{method}"] = self.transfer_route(method, message, fields)
        return routes

    def call(self, method, *args, **kwargs):
        """Runs on every rank. As in vLLM, it goes on if the client hangs up."""

        def pause(seconds):
            time.sleep(seconds)
            self.api.require_engine()

        if error := self.api.group.call([method, args, kwargs], pause):
            if "No adapter found" in error:
                raise Refusal(404, error)
            raise Refusal(500, f"Call to {method} method failed: {error}")

    def add_adapter(self, name, path):
        self.call("add_lora", name, path)
        self.adapters[name] = path

    def load_adapter(self, exchange):
        body = read_json(exchange, "lora_name", "lora_path")
        name, path = body["lora_name"], body["lora_path"]
        if not name or not path:
            raise Refusal(400, "Both 'lora_name' and 'lora_path' must be provided.")
        if name in self.api.names:
            raise Refusal(400, f"The lora adapter '{name}' conflicts with a served base model.")
        if name in self.adapters and not body.get("load_inplace"):
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        self.add_adapter(name, path)
        exchange.reply(f"Success: LoRA adapter '{name}' added successfully.")

    def unload_adapter(self, exchange):
        name = read_json(exchange, "lora_name")["lora_name"]
        if self.adapters.pop(name, None) is None:
            raise Refusal(404, f"The lora adapter '{name}' cannot be found.")
        exchange.reply(f"Success: LoRA adapter '{name}' removed successfully.")

    def settle_requests(self, exchange):
        mode = exchange.parameter("mode", "abort")
        if mode == "abort":
            self.aborts += 1
        elif mode == "wait":
            self.api.drain(None)

    def sleep(self, exchange):
        level = exchange.parameter("level", "1")
        if level not in ("0", "1", "2"):
            raise Refusal(400, "level must be 0, 1 or 2")
        self.settle_requests(exchange)
        if "weights" not in self.asleep:
            self.call("sleep", int(level))
            self.asleep |= {"scheduling"} if level == "0" else MEMORY
        exchange.reply({"status": "sleeping", "level": int(level)})

    def wake_up(self, exchange):
        tags = exchange.query.get("tags")
        memory = set(tags or self.asleep) - {"scheduling"}
        # vLLM ignores the whole call if one of its tags is awake.
        if memory <= self.asleep:
            self.asleep = self.asleep - memory - {"scheduling"}
        self.paused = self.paused and bool(self.asleep)
        exchange.reply({"status": "sleeping" if self.asleep else "awake", "tags": tags})

    def pause(self, exchange):
        self.settle_requests(exchange)
        self.paused = True
        exchange.reply({"status": "paused"})

    def resume(self, exchange):
        self.paused = False
        exchange.reply({"status": "resumed"})

    def collective_rpc(self, exchange):
        body = read_json(exchange, "method")
        self.call(body["method"], *body.get("args", []), **body.get("kwargs", {}))
        exchange.reply({"results": [None] * self.api.group.layout.world})

    def world_size(self, exchange):
        layout = self.api.group.layout
        alone = exchange.parameter("include_dp", "true").lower() in ("false", "0", "no", "off")
        exchange.reply({"world_size": layout.world * (1 if alone else layout.dp)})

    def transfer_route(self, method, message, fields):
        def route(exchange):
            body = read_json(exchange, *fields) if fields else {}
            self.call(method, *(body[field] for field in fields))
            exchange.reply({"message": message})

        return route
