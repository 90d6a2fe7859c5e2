"""`vllm.LLM`: the same engines, with no HTTP server."""

import atexit
import time
from types import SimpleNamespace

from vllm.arguments import Arguments
from vllm.group import Group
from vllm.layout import Layout, require
from vllm.logger import Failure


class SamplingParams(SimpleNamespace):
    def __init__(self, max_tokens=16, seed=None, **others):
        super().__init__(max_tokens=max_tokens, seed=seed, **others)


class LLM:
    def __init__(self, model, **options):
        args = Arguments(model=model, **options)
        require(args["data_parallel_size"] == 1, "LLM(data_parallel_size>1) is not supported")
        self.group = Group(Layout(args))
        atexit.register(self.group.stop)
        self.group.start()
        self.group.wait_until_ready()

    def pause(self, seconds):
        time.sleep(seconds)
        if not self.group.events.empty():
            raise Failure("EngineDeadError: EngineCore encountered an issue.")

    def generate(self, prompts, sampling_params=None, **_):
        params = sampling_params or SamplingParams()
        results = []
        for prompt in [prompts] if isinstance(prompts, str) else prompts:
            tokens = []
            for position in range(params.max_tokens):
                tokens.append(self.group.token(0, [prompt, position], params.seed, self.pause))
                self.pause(tokens[-1]["delay"])
            output = SimpleNamespace(text="".join(token["text"] for token in tokens))
            origin = tokens[-1]["standin"]
            results.append(SimpleNamespace(prompt=prompt, outputs=[output], standin=origin))
        return results
