"""Hooks `LLM`'s constructor: the script's engine becomes a supervisor's first instance."""

from __future__ import annotations

import base64
import contextlib
import functools
import inspect
import json
import os
import sys
from typing import Any, Callable, Iterator

from . import arguments, frames
from .session import INSIDE, PROGRAM, Session, say, say_first_only

ENGINE_METHODS = ("abort_request", "add_request", "has_unfinished_requests", "step")
UNKNOWN = "this vLLM's LLM is not one that slurm-vllm knows"
# Where releases decide how images are cached: a module, and the path to the function's owner in it.
CACHE_CHOICES = (
    ("vllm.multimodal.cache.factories", None),
    ("vllm.multimodal.registry", "MultiModalRegistry"),
)
# An open copy of this file tells the wrapper that the script's engine has not escaped.
_marks: list[int] = []


def _run_alone(why: str) -> None:
    say(f"warning: LLM() runs as written, on one engine, as {why}; the job's other GPUs sit idle")


def _places_itself(given: dict[str, Any]) -> bool:
    """Whether the script has already split its work, or has given its engine a cluster."""
    variables = ("VLLM_DP_SIZE", "VLLM_DP_RANK", "RAY_RAYLET_PID", "SLURM_VLLM_DRIVER_IP")
    counts = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    process = getattr(sys.modules.get("multiprocessing"), "current_process", object)()
    return (
        any(name in os.environ for name in variables)
        or any(os.environ.get(name, "1") not in ("", "1") for name in counts)
        or given.get("distributed_executor_backend") == "external_launcher"
        or any(given.get(name) not in (None, 1) for name in ("data_parallel_size", "nnodes"))
        # A spawned process that runs a script with no guard again, which Python is about to refuse.
        or getattr(process, "_inheriting", False)
    )


def _has_known_engine() -> bool:
    with contextlib.suppress(ImportError):
        from vllm.v1.engine.llm_engine import LLMEngine

        is_v0 = os.environ.get("VLLM_USE_V1") == "0"
        return not is_v0 and all(hasattr(LLMEngine, name) for name in ENGINE_METHODS)
    return False


@contextlib.contextmanager
def _variables(changes: dict[str, str | None]) -> Iterator[None]:
    def apply(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def _images_in_full(planned: dict[str, Any]) -> Iterator[None]:
    """vLLM sends an image only once, as if there were one engine to remember it."""
    with contextlib.ExitStack() as stack:
        modules = [(sys.modules.get(module), name) for module, name in CACHE_CHOICES]
        found: list[Any] = [
            getattr(module, name, None) if name else module for module, name in modules
        ]
        owners = [owner for owner in found if hasattr(owner, "_get_cache_type")]
        for owner in owners:
            choose = owner._get_cache_type
            stack.callback(setattr, owner, "_get_cache_type", choose)
            owner._get_cache_type = lambda *it, choose=choose: choose(*it) and "processor_only"
        if not owners and hasattr(sys.modules["vllm"].EngineArgs, "mm_processor_cache_gb"):
            planned["mm_processor_cache_gb"] = 0
        yield


def _start_session(given: dict[str, Any], flags: list[str], slots: dict[str, str]) -> Session:
    import cloudpickle

    job = {
        "path": [os.path.abspath(entry) for entry in sys.path],
        "flags": flags,
        "slots": slots,
        "arguments": base64.b64encode(cloudpickle.dumps(given)).decode(),
    }
    token = given.get("hf_token")
    env = {**os.environ, **({"HF_TOKEN": token} if isinstance(token, str) else {})}
    return Session(flags, json.dumps(job).encode(), env)


def _construct(llm: Any, given: dict[str, Any], initialise: Callable[..., None]) -> None:
    from . import patches
    from .engine import Engine, Spread

    patch, slots = patches.survey()
    flags = arguments.as_flags(given)
    try:
        session = _start_session(given, flags, slots)
    except Exception as error:
        _run_alone(f"its arguments cannot be sent to another process ({error})")
        return initialise(llm, **given)
    with contextlib.ExitStack() as unless_kept:
        unless_kept.callback(session.close)
        kind, _, payload = session.inbox.get()
        if kind != frames.START:
            # With status 0, no option was meant for it.
            if session.close() != 0:
                _run_alone("its other instances cannot be started")
            return initialise(llm, **given)
        start = json.loads(payload.decode("utf-8", "surrogateescape"))
        if patch and start["spans_nodes"]:
            raise RuntimeError(
                f"slurm-vllm: {patch}, and an instance's ranks on other nodes would lack that;"
                " make it a vLLM plugin, or choose a size that fits one node"
            )
        planned = arguments.as_planned(given, flags, start["words"])
        with contextlib.ExitStack() as starting:
            starting.enter_context(_variables(start["env"]))
            if start["instances"] > 1:
                starting.enter_context(_images_in_full(planned))
            if start["spans_nodes"]:
                starting.enter_context(session.tying_engine())
            if patch and start["instances"] > 1:
                say_first_only(patch)
                session.close()
            initialise(llm, **planned)
        if not hasattr(getattr(llm.llm_engine, "output_processor", None), "request_states"):
            return _run_alone(UNKNOWN)
        if not patch:
            spread = Spread(llm.llm_engine, session, start["instances"], start["spans_nodes"])
            llm.llm_engine = Engine(spread)
            unless_kept.pop_all()


def hook(module: Any) -> None:
    """`module` is `vllm.entrypoints.llm`, which has just been imported."""
    if not (PROGRAM or INSIDE) or not hasattr(module, "LLM"):
        return
    initialise = module.LLM.__init__
    tile = getattr(module.LLM, "_run_tiling_engine", None)
    if tile:
        from .engine import with_all_batches

        module.LLM._run_tiling_engine = with_all_batches(tile)

    @functools.wraps(initialise)
    def __init__(llm: Any, *positional: Any, **named: Any) -> None:
        names = list(inspect.signature(initialise).parameters.values())[1 : len(positional) + 1]
        given = {
            it.name: value
            for it, value in zip(names, positional)
            if it.kind == it.POSITIONAL_OR_KEYWORD
        }
        # vLLM reports a wrong call in its own words.
        is_whole = len(given) == len(positional) and not given.keys() & named.keys()
        given.update(named)
        with contextlib.suppress(OSError):
            _marks[:] = _marks or [os.open(__file__, os.O_RDONLY)]
        if is_whole and "model" in given and not _places_itself(given):
            if _has_known_engine():
                return _construct(llm, given, initialise)
            _run_alone(UNKNOWN)
        initialise(llm, *positional, **named)

    module.LLM.__init__ = __init__
