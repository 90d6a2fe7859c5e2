"""A stand-in for vLLM."""

import importlib

from vllm.version import __version__ as __version__

LAZY = {
    "LLM": "entrypoints.llm",
    "EngineArgs": "engine_args",
    "ModelRegistry": "model_executor.models.registry",
    "LoRARequest": "params",
    "PoolingParams": "params",
    "SamplingParams": "params",
}


def __getattr__(name):
    if name in LAZY:
        return getattr(importlib.import_module(f"vllm.{LAZY[name]}"), name)
    raise AttributeError(f"module 'vllm' has no attribute {name!r}")
