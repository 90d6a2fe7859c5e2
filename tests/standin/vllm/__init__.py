"""A stand-in for vLLM."""

from vllm.version import __version__ as __version__


def __getattr__(name):
    if name in ("LLM", "SamplingParams"):
        from vllm import offline

        return getattr(offline, name)
    raise AttributeError(f"module 'vllm' has no attribute {name!r}")
