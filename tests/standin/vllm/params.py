"""What a request to `LLM` is made of."""

import enum
from dataclasses import dataclass

RequestOutputKind = enum.Enum("RequestOutputKind", "CUMULATIVE FINAL_ONLY", module=__name__)


@dataclass
class SamplingParams:
    max_tokens: int = 16
    temperature: float = 1.0
    seed: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    extra_args: object = None


class PoolingParams:
    pass


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str
