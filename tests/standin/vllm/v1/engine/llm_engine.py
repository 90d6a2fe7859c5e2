"""The engine behind `LLM` and `run-batch`: a batch that makes one token for each request a step."""

import collections
import os
import random
import time
import weakref
import zlib
from types import SimpleNamespace

from standin.controls import Record, faults

from vllm.engine import WORDS
from vllm.generation import CATCH_UP_SECONDS, POISON
from vllm.group import Group


class EngineDeadError(Exception):
    pass


class OutputProcessor:
    def __init__(self):
        self.request_states = {}

    def add_request(self, request_id, state):
        self.request_states[request_id] = state

    def process_outputs(self, outputs):
        finished = []
        for output in outputs:
            state = self.request_states[output.request_id]
            state.is_prefilling = False
            state.tokens += output.new_token_ids
            if len(state.tokens) == state.length or output.finish_reason:
                del self.request_states[output.request_id]
                text = "".join(" " + WORDS[token] for token in state.tokens)
                made = SimpleNamespace(text=text, token_ids=state.tokens)
                about = {
                    "prompt": state.prompt,
                    "lora_request": state.lora,
                    "standin": state.origin,
                }
                finished.append(
                    SimpleNamespace(
                        request_id=output.request_id, finished=True, outputs=[made], **about
                    )
                )
        return finished


class EngineCore:
    def __init__(self, layout):
        self.group = Group(layout)
        self.shutdown = weakref.finalize(self, stop_own, self.group, os.getpid())
        self.group.start()
        self.group.wait_until_ready()
        self.waiting, self.running = collections.OrderedDict(), {}
        most = layout.scheduler_config.max_num_seqs * layout.dp
        self.size = min(most, int(os.environ.get("STANDIN_KV_SEQS") or most))
        trace = os.environ.get("STANDIN_TRACE")
        self.trace = trace and open(trace, "a", buffering=1)  # noqa: SIM115
        self.draws, self.due, self.steps = random.Random(layout.args["seed"]), 0, 0

    def add_request(self, request_id, state):
        self.waiting[request_id] = state

    def pause(self, seconds):
        time.sleep(seconds)
        if not self.group.events.empty():
            raise EngineDeadError("EngineCore encountered an issue.")

    def forward(self, **options):
        self.steps += 1
        try:
            rank = self.group.ranks[self.steps % len(self.group.ranks)]
            return self.group.token(rank, "", 0, self.pause, **options)
        except OSError:
            raise EngineDeadError("EngineCore encountered an issue.") from None

    def get_output(self, calls):
        while self.waiting and len(self.running) < self.size:
            request_id, state = self.waiting.popitem(last=False)
            self.running[request_id] = state
            if self.trace:
                print(state.prompt, file=self.trace)
        step = self.forward(poison=any(POISON in it.prompt for it in self.running.values()))
        self.due = (
            max(self.due, time.monotonic() - CATCH_UP_SECONDS * bool(self.steps > 1))
            + step["delay"]
        )
        self.pause(max(self.due - time.monotonic(), 0))
        outputs, reason = [], SimpleNamespace(name="ABORT") if "abort" in faults() else None
        for request_id, state in list(self.running.items()):
            made = len(state.tokens)
            if made + 1 == state.length or reason:
                del self.running[request_id]
                lora = state.lora and [str(state.lora.lora_int_id), state.lora.lora_path]
                origin = self.forward(adapter=lora) if lora else step
                state.origin = {**origin["standin"], "calls": list(calls)}
            if state.seed is None:
                draw = self.draws.getrandbits(32)
            else:
                draw = zlib.crc32(f"{state.seed} {made} {state.prompt}".encode())
            outputs.append(
                SimpleNamespace(
                    request_id=request_id, new_token_ids=[draw % len(WORDS)], finish_reason=reason
                )
            )
        return outputs


def stop_own(group, owner):
    if os.getpid() == owner:
        group.stop()


class LLMEngine:
    def __init__(self, engine_args):
        record = Record("offline")
        self.vllm_config = engine_args.create_engine_config()
        self.model_config = self.vllm_config.model_config
        self.output_processor, self.engine_core = OutputProcessor(), EngineCore(self.vllm_config)
        record.update(args={name: str(value) for name, value in vars(engine_args).items()})
        # The changes of state so far, which each output shows.
        self.calls = []

    def add_request(self, request_id, prompt, params, lora_request=None, priority=0):
        if len(prompt.split()) > self.model_config.max_model_len:
            raise ValueError("The decoder prompt is longer than the maximum model length")
        generates = hasattr(params, "max_tokens")
        state = SimpleNamespace(
            prompt=prompt,
            prompt_len=len(prompt.split()),
            length=params.max_tokens if generates else 1,
            seed=params.seed if generates and params.temperature else "greedy",
            detokenizer=generates or None,
            lora=lora_request,
            tokens=[],
            is_prefilling=True,
        )
        self.output_processor.add_request(request_id, state)
        self.engine_core.add_request(request_id, state)
        return request_id

    def abort_request(self, request_ids, internal=False):
        core = self.engine_core
        for request_id in request_ids:
            for table in (self.output_processor.request_states, core.waiting, core.running):
                table.pop(request_id, None)

    def get_num_unfinished_requests(self):
        return len(self.output_processor.request_states)

    def has_unfinished_requests(self):
        return bool(self.output_processor.request_states)

    def step(self):
        return self.output_processor.process_outputs(self.engine_core.get_output(self.calls))

    def is_sleeping(self):
        return [each for each in self.calls if each in ("sleep", "wake_up")][-1:] == ["sleep"]

    def sleep(self, level=1):
        self.calls.append("sleep")

    def wake_up(self, tags=None):
        self.calls.append("wake_up")

    def reset_prefix_cache(self):
        self.calls.append("reset_prefix_cache")
        return True

    def set_weight_version(self, version):
        self.calls.append(f"version {version}")

    def collective_rpc(self, method):
        self.calls.append(method)
        return [None]
