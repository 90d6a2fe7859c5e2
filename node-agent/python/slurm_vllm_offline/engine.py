"""Stands in `llm.llm_engine`'s place, and spreads its requests over all instances.

Every method of `LLM` ends in `add_request` and `step`. So vLLM's own code renders the prompts,
numbers them, draws the bar and orders the outputs, whichever instance has made them.
"""

from __future__ import annotations

import collections
import copy
import functools
import os
import pickle
import queue
import weakref
from typing import Any, Callable

import cloudpickle

from . import frames, gauges, patches
from .adapters import Adapters, Unshared
from .session import GONE, Session, say, say_first_only

# What scripts and `LLM` only read. Any other attribute may lead to a change of one engine.
READ = {
    "cache_config", "do_log_stats", "get_metrics", "get_model_config", "get_supported_tasks",
    "get_tokenizer", "get_tokenizer_group", "get_weight_version", "input_processor", "io_processor",
    "is_sleeping", "list_loras", "log_stats", "logger_manager", "model_config",
    "observability_config", "processor", "renderer", "tokenizer", "vllm_config",
}  # fmt: skip
SPREAD = {
    "abort_request", "add_request", "collective_rpc", "get_num_unfinished_requests",
    "has_unfinished_requests", "step",
}  # fmt: skip
RESTING = ("sleep", "release_kv_cache_memory", "wake_up")
# A worker that starts later has to repeat these.
LASTING = (*RESTING, "add_lora", "pin_lora", "set_weight_version")
MIRRORED = frozenset(
    [*LASTING, "remove_lora", "start_profile", "stop_profile"]
    + [f"reset_{name}_cache" for name in ("prefix", "mm", "encoder")]
)
# For each place in a batch, so many tasks are with the supervisor.
AHEAD = 3
# After so many calls in a row with one prompt each, the user is told what that means.
MANY_SINGLES = 20


class _Nothing:
    def add_request(self, *_: Any, **__: Any) -> None:
        pass


class _Rehearsal:
    """An engine that checks a request and then drops it, so that a bad one is refused at once."""

    engine_core = output_processor = _Nothing()

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class _Task:
    __slots__ = ("number", "id", "given_id", "payload", "sequences", "lora", "place")

    def __init__(self, number: int, request_id: str, payload: bytes, sequences: int, lora: Any):
        self.number, self.id, self.payload = number, request_id, payload
        self.sequences, self.lora = sequences, lora
        # The internal id that newer releases return, by which the script may abort it.
        self.given_id: str | None = None
        # "held" here, "sent" to the supervisor, "own" in the script's engine, or "answered".
        self.place = "held"


def _settings(engine: Any) -> dict[str, Any]:
    """What a script can change through the attributes that it may read."""
    plain = (bool, int, float, str, type(None))
    found = {f"model_config.{name}": it for name, it in vars(engine.model_config).items()}
    tokenizer = getattr(getattr(engine, "renderer", None), "tokenizer", None)
    found["the tokenizer's eos_token"] = getattr(tokenizer, "eos_token_id", None)
    found["the tokenizer's tokens"] = len(getattr(tokenizer, "added_tokens_decoder", ()))
    return {name: it for name, it in found.items() if type(it) in plain and "._" not in name}


class Spread:
    """The work of an `Engine`, which has no attribute of its own for a script to stumble on."""

    def __init__(self, engine: Any, session: Session, instances: int, spans_nodes: bool) -> None:
        self.engine, self.session, self.spans_nodes = engine, session, spans_nodes
        self.instances, self.is_alone = instances, instances == 1
        self.window = AHEAD * instances * (engine.vllm_config.scheduler_config.max_num_seqs + 1)
        self.tasks: dict[int, _Task] = {}
        self.by_id: dict[str, _Task] = {}
        self.held: collections.deque[_Task] = collections.deque()
        self.answered: list[_Task] = []
        self.numbered = self.sent = self.singles = 0
        self.is_checked = self.is_asleep = False
        self.state: list[Any] = []
        self.adapters, self.watch, self.settings = Adapters(), patches.Watch(), _settings(engine)
        gauges.report(engine, session.send, is_worker=False)
        session.send(frames.ready(engine))

    def go_alone(self, why: str) -> None:
        if self.is_alone:
            return
        self.is_alone = True
        say_first_only(why)
        self._bring_home()
        if not self.spans_nodes:
            self.session.close()

    # Requests

    def add_request(
        self, request_id: Any, prompt: Any, params: Any, *more: Any, **named: Any
    ) -> Any:
        arguments = (request_id, prompt, params, *more)
        if not self.tasks:
            self.is_checked = False
            self.adapters.look_again()
        lora = named.get("lora_request")
        kind = getattr(getattr(params, "output_kind", None), "name", None)
        # Whoever steps the engine by hand may want each token as it comes.
        is_whole = kind == "FINAL_ONLY" or not hasattr(params, "max_tokens")
        payload = b""
        if is_whole and not (more or self.is_alone or request_id in self.by_id):
            try:
                path = lora and self.adapters.for_workers(lora, self._share)
                payload = cloudpickle.dumps((arguments, named, path))
            except Unshared as why:
                self.go_alone(str(why))
            except Exception as error:
                self.go_alone(f"a request cannot be sent to another process ({error})")
        if self.is_alone or not 0 < len(payload) <= frames.MAX_PAYLOAD:
            return self.engine.add_request(*arguments, **named)
        self.numbered += 1
        task = _Task(self.numbered, request_id, payload, getattr(params, "n", 1), lora)
        # Old releases would process its images here, and then take them to be cached.
        if not (isinstance(prompt, dict) and "multi_modal_data" in prompt):
            task.given_id = type(self.engine).add_request(
                _Rehearsal(self.engine), *arguments, **named
            )
        self.tasks[task.number] = self.by_id[request_id] = task
        self.held.append(task)
        if len(self.tasks) > 1:
            self.singles = min(self.singles, 0)
            self._send_held()
            self._hear_all(wait=False)
        return task.given_id

    def _send_held(self) -> None:
        if self.is_asleep or not self.held:
            return
        if not self.is_checked:
            self.is_checked, now = True, _settings(self.engine)
            changed = (name for name, old in self.settings.items() if now.get(name) != old)
            why = next((f"the script has changed {name}" for name in changed), None)
            why = why or self.watch.new_patch()
            if why:
                return self.go_alone(why)
        sending = []
        while self.held and self.sent < self.window:
            task = self.held.popleft()
            if task.place == "held" and task.number in self.tasks:
                task.place, self.sent = "sent", self.sent + 1
                sending.append(frames.encode(frames.TASK, task.number, task.payload))
        if sending:
            self.session.send(b"".join(sending))

    def _move(self, task: _Task, place: str) -> None:
        self.sent -= task.place == "sent"
        task.place = place

    def _drop(self, task: _Task) -> None:
        del self.tasks[task.number], self.by_id[task.id]
        self._move(task, "gone")

    def _run_here(self, task: _Task) -> None:
        arguments, named, _ = pickle.loads(task.payload)
        named.update({"lora_request": task.lora} if task.lora else {})
        try:
            self.engine.add_request(*arguments, **named)
        except Exception:
            # As in vLLM, one bad prompt ends the call.
            self.abort_request([each.id for each in self.tasks.values()])
            raise
        self._move(task, "own")
        task.payload = b""

    def _bring_home(self) -> None:
        self.held.clear()
        for task in [each for each in self.tasks.values() if each.place in ("held", "sent")]:
            if task.place == "sent":
                self.session.send(frames.encode(frames.CANCEL, task.number))
            self._run_here(task)

    def _hear(self, frame: frames.Frame) -> None:
        kind, number, payload = frame
        task = self.tasks.get(number)
        if frame is GONE:
            self.go_alone("their service has ended")
        elif kind == frames.UNFIT:
            self.go_alone(payload.decode(errors="replace"))
        elif not task or task.place != "sent":
            return
        elif kind == frames.ANSWER:
            self._move(task, "answered")
            task.payload = payload
            self.answered.append(task)
        elif kind in (frames.TASK, frames.REFUSAL):
            self._run_here(task)

    def _hear_all(self, wait: bool) -> None:
        try:
            self._hear(self.session.inbox.get(wait))
            while True:
                self._hear(self.session.inbox.get_nowait())
        except queue.Empty:
            pass

    def step(self) -> list[Any]:
        is_single = len(self.tasks) == 1 and bool(self.held) and not self.is_checked
        if is_single or self.is_asleep:
            self._bring_home()
        if is_single and self.singles >= 0:
            self.singles += 1
            if self.singles == MANY_SINGLES:
                self.singles = -1
                say(
                    "warning: LLM() gets one prompt in each call, so all instances but one sit"
                    " idle; pass a list of many (in lm-eval: --batch_size auto)"
                )
        self._send_held()
        is_idle = not self.answered and not self.engine.has_unfinished_requests()
        self._hear_all(wait=is_idle and self.sent > 0)
        outputs = self.engine.step() if self.engine.has_unfinished_requests() else []
        for output in outputs:
            own = self.by_id.get(output.request_id)
            if own and own.place == "own" and output.finished:
                self._drop(own)
                self.session.send(frames.encode(frames.ANSWER, own.number))
        answered, self.answered = self.answered, []
        for task in answered:
            if task.place == "answered":
                self._drop(task)
                outputs.append(pickle.loads(task.payload))
                if getattr(outputs[-1], "lora_request", None):
                    outputs[-1].lora_request = task.lora
        return outputs

    def has_unfinished_requests(self) -> bool:
        return bool(self.tasks) or bool(self.engine.has_unfinished_requests())

    def get_num_unfinished_requests(self) -> int:
        away = sum(task.sequences for task in self.tasks.values() if task.place != "own")
        return away + int(self.engine.get_num_unfinished_requests())

    def abort_request(self, request_ids: Any, *more: Any, **named: Any) -> None:
        by_given_id = {task.given_id: task for task in self.tasks.values()}
        others = []
        for request_id in request_ids:
            task = self.by_id.get(request_id) or by_given_id.get(request_id)
            if not task:
                others.append(request_id)
            elif task.number in self.tasks:
                if task.place == "own":
                    self.engine.abort_request([task.id])
                self.session.send(frames.encode(frames.CANCEL, task.number))
                self._drop(task)
        if others:
            self.engine.abort_request(others, *more, **named)

    # State

    def _ask(self, frame: bytes) -> bytes | None:
        """The answer, unless the script has had to go on alone."""
        self.session.send(frame)
        while not self.is_alone:
            answer = self.session.inbox.get()
            if answer[0] == frames.DONE:
                return answer[2]
            self._hear(answer)
        return None

    def _share(self, path: str) -> str:
        return os.fsdecode(self._ask(frames.encode(frames.SHARE, 0, os.fsencode(path))) or b"")

    def mirror(self, name: str, *arguments: Any, **named: Any) -> Any:
        # What was enqueued fares as it would in one engine. One that sleeps has not begun it.
        if not self.is_asleep:
            self._bring_home()
        result = getattr(self.engine, name)(*arguments, **named)
        if name in RESTING:
            self.is_asleep = self.engine.is_sleeping()
        subject: Any = next(iter([*arguments, *named.values()]), None)
        if name == "add_lora" and not self.is_alone:
            self.adapters.look_again()
            subject = copy.copy(subject)
            try:
                subject.lora_path = self.adapters.for_workers(subject, self._share)
            except Unshared as why:
                self.go_alone(str(why))
            arguments, named = (subject,), {}
        if not self.is_alone:
            self._remember((name, arguments, named), subject)
            self.session.send(frames.encode(frames.STATE, 0, cloudpickle.dumps(self.state)))
            # A script sleeps to have the GPUs' memory, which a worker that still loads would take.
            call = cloudpickle.dumps([(name, arguments, named)])
            self._ask(frames.encode(frames.CALL, name == "sleep", call))
        return result

    def _remember(self, call: Any, subject: Any) -> None:
        def outlasts(earlier: Any) -> bool:
            name, arguments, named = earlier
            first = next(iter([*arguments, *named.values()]), None)
            if call[0] == "remove_lora" and name.endswith("_lora"):
                return bool(getattr(first, "lora_int_id", first) != subject)
            return name != call[0] if name == "set_weight_version" else True

        self.state = [*filter(outlasts, self.state), *[call] * (call[0] in LASTING)]
        if call[0] == "remove_lora":
            self.adapters.forget(subject)
        # Sleeping and waking cancel out, unless the sleep has discarded the weights.
        sleeps = [(*it[1], it[2].get("level"))[0] for it in self.state if it[0] == "sleep"]
        if not self.is_asleep and 2 not in sleeps:
            self.state = [each for each in self.state if each[0] not in RESTING]

    def collective_rpc(self, method: Any, *arguments: Any, **named: Any) -> Any:
        # `repr(llm)` asks for this.
        if method != "get_model_inspection":
            self.go_alone("the script has called collective_rpc, whose effect cannot be known")
        return self.engine.collective_rpc(method, *arguments, **named)

    def close(self) -> None:
        # Its ranks on other nodes must not go first.
        if self.spans_nodes and self.session.is_own():
            self.engine.engine_core.shutdown()
        self.session.close()


class Engine:
    """To `isinstance`, and in all that it has, this is the script's own engine."""

    _spread: Spread
    # While set, the configuration shows the batch of all instances together.
    _is_tiling = False

    def __init__(self, spread: Spread) -> None:
        vars(self)["_spread"] = spread
        weakref.finalize(self, spread.close)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._spread.engine)

    def __getattr__(self, name: str) -> Any:
        spread = self._spread
        value = getattr(spread.engine, name)
        if name in SPREAD:
            return getattr(spread, name)
        if name in MIRRORED:
            return functools.partial(spread.mirror, name)
        if name == "vllm_config" and self._is_tiling and not spread.is_alone:
            value = copy.copy(value)
            value.scheduler_config = copy.copy(value.scheduler_config)
            value.scheduler_config.max_num_seqs *= spread.instances
        elif name not in READ and not name.startswith("__"):
            spread.go_alone(
                f"the script has used llm_engine.{name}, which may change that one alone"
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._spread.go_alone(f"the script has set llm_engine.{name}")
        setattr(self._spread.engine, name, value)

    def __delattr__(self, name: str) -> None:
        self._spread.go_alone(f"the script has deleted llm_engine.{name}")
        delattr(self._spread.engine, name)


def with_all_batches(tile: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM's pooling methods keep only two batches of one engine under way."""

    @functools.wraps(tile)
    def run(llm: Any, *arguments: Any, **named: Any) -> Any:
        own = vars(llm.llm_engine) if type(llm.llm_engine) is Engine else {}
        own["_is_tiling"] = True
        try:
            return tile(llm, *arguments, **named)
        finally:
            own["_is_tiling"] = False

    return run
