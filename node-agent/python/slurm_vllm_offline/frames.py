"""What the supervisor, the workers and a script's `LLM` say to each other.

A frame is a kind, an id and a payload. The supervisor reads no payload that is a pickle.
"""

from __future__ import annotations

import json
import struct
from typing import IO, Any, Iterator, Tuple

HEADER = struct.Struct("<cQI")
MAX_PAYLOAD = 1 << 30

# From a script: its workers' job. To it: how to start its own engine.
START = b"S"
# An engine has loaded; or it cannot be like the script's, for the reason given.
READY, UNFIT = b"Y", b"U"
# A prompt or a row. A script's own come back to it without their payload.
TASK, CANCEL = b"T", b"X"
# What became of a task: its output, a row with vLLM's error, or no output at all.
ANSWER, FAILURE, REFUSAL = b"A", b"F", b"R"
# After each step of an engine.
GAUGES = b"G"
# A change of state for every worker, and all the changes that a new worker has to make.
CALL, STATE = b"C", b"J"
# From a script: an adapter's path, for the nodes that cannot see it.
SHARE = b"H"
# The answer to a call, or to that.
DONE = b"D"

Frame = Tuple[bytes, int, bytes]


def encode(kind: bytes, number: int = 0, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, number, len(payload)) + payload


def read(stream: IO[bytes]) -> Iterator[Frame]:
    """Until the other side is gone."""
    try:
        while True:
            kind, number, length = HEADER.unpack(stream.read(HEADER.size))
            payload = stream.read(length)
            if len(payload) < length:
                return
            yield kind, number, payload
    except (OSError, struct.error):
        return


def ready(engine: Any, call: int = 0, most: int | None = None) -> bytes:
    """`call` is the last change of state that the engine has made."""
    config = engine.vllm_config
    batch = config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
    commit = getattr(config.model_config.hf_config, "_commit_hash", None)
    said = {"batch": min(batch, most or batch), "commit": commit, "call": call}
    return encode(READY, 0, json.dumps(said).encode())
