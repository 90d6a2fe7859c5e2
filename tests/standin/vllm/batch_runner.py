"""What both makes of `run-batch` share: its flags, its engine and its rows."""

import argparse
import asyncio
import itertools
import json
import os

from vllm import arguments
from vllm.engine_args import EngineArgs
from vllm.params import SamplingParams
from vllm.v1.engine.llm_engine import EngineDeadError, LLMEngine


class AsyncEngine:
    def __init__(self, args):
        self.engine, self.ids, self.waiters = LLMEngine(args), itertools.count(), {}
        self.vllm_config, self.output_processor = (
            self.engine.vllm_config,
            self.engine.output_processor,
        )
        self.dead_error = self.stepping = None

    @property
    def errored(self):
        return self.dead_error is not None

    async def step(self):
        try:
            while self.engine.has_unfinished_requests():
                for output in self.engine.step():
                    self.waiters[output.request_id].set_result(output)
                # As many turns as a row needs to get from a socket to the engine.
                for _ in range(4):
                    await asyncio.sleep(0)
        except EngineDeadError as error:
            self.dead_error = error
            for waiter in self.waiters.values():
                waiter.done() or waiter.set_exception(error)
        self.stepping = None

    async def generate(self, prompt, params):
        request_id = str(next(self.ids))
        self.engine.add_request(request_id, prompt, params)
        self.waiters[request_id] = asyncio.get_running_loop().create_future()
        self.stepping = self.stepping or asyncio.ensure_future(self.step())
        try:
            return await asyncio.shield(self.waiters[request_id])
        finally:
            self.engine.abort_request([request_id])
            del self.waiters[request_id]


class Row:
    def __init__(self, custom_id, status, body=None, error=None):
        response = {
            "status_code": status,
            "request_id": f"vllm-batch-{os.urandom(8).hex()}",
            "body": body,
        }
        self.fields = {
            "id": f"vllm-{os.urandom(8).hex()}",
            "custom_id": custom_id,
            "response": response,
            "error": error,
        }
        self.error = error

    def model_dump_json(self):
        return json.dumps(self.fields, separators=(",", ":"))


async def answer(engine, line):
    request = json.loads(line)
    custom_id, body = request["custom_id"], request["body"]
    if request["url"] != "/v1/chat/completions":
        return Row(custom_id, 400, error=f"URL {request['url']} was used.")
    length = body.get("max_tokens", 16)
    if not isinstance(length, int):
        raise ValueError("1 validation error for BatchRequestInput\nbody.max_tokens")
    params = SamplingParams(length, body.get("temperature", 1.0), body.get("seed"))
    try:
        output = await engine.generate(body["messages"][-1]["content"], params)
    except (ValueError, EngineDeadError) as error:
        status = 400 if isinstance(error, ValueError) else 500
        return Row(custom_id, status, error={"error": {"message": str(error), "code": status}})
    choices = [{"index": 0, "message": {"role": "assistant", "content": output.outputs[0].text}}]
    return Row(custom_id, 200, {"choices": choices, "standin": output.standin})


def parse(words):
    own = argparse.ArgumentParser(prog="vllm run-batch", allow_abbrev=False)
    own.add_argument("-i", "--input-file", required=True)
    own.add_argument("-o", "--output-file", required=True)
    own.add_argument("--output-tmp-dir")
    own.add_argument("--enable-metrics", action="store_true")
    files, others = own.parse_known_args(words)
    return EngineArgs(**vars(files), **vars(arguments.parse(others, subcommand=False)))
