"""What an engine runs and has made, after each of its steps.

`LLM` turns vLLM's own statistics off, so this counts in the output processor.
"""

from __future__ import annotations

import struct
import weakref
from typing import Any, Callable

from . import frames
from .link import fail

NUMBERS = struct.Struct("<4Q")


def report(engine: Any, send: Callable[[bytes], None], is_worker: bool = True) -> None:
    # The V0 engine of old releases has none, and is kept at the room that it starts with.
    if not hasattr(engine, "output_processor"):
        return
    # Weakly, or the engine's parts would outlive `del llm` until the next collection.
    processor = weakref.proxy(engine.output_processor)
    process = weakref.WeakMethod(engine.output_processor.process_outputs)
    prompt_tokens = generated_tokens = 0

    def process_outputs(outputs: Any, *arguments: Any, **named: Any) -> Any:
        nonlocal prompt_tokens, generated_tokens
        states = processor.request_states
        for output in outputs:
            state = states.get(output.request_id)
            if state is not None:
                # An engine that is being shut down ends its requests, with what they have so far.
                if is_worker and getattr(output.finish_reason, "name", None) == "ABORT":
                    fail(RuntimeError("the engine has cut its requests short"))
                generated_tokens += 0 if state.detokenizer is None else len(output.new_token_ids)
                prompt_tokens += state.prompt_len if state.is_prefilling else 0
        original: Any = process()
        processed = original(outputs, *arguments, **named)
        waiting = sum(state.is_prefilling for state in states.values())
        numbers = NUMBERS.pack(len(states) - waiting, waiting, prompt_tokens, generated_tokens)
        send(frames.encode(frames.GAUGES, 0, numbers))
        return processed

    engine.output_processor.process_outputs = process_outputs
