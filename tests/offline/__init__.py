"""`LLM()` and `vllm run-batch`, with the stand-in."""
