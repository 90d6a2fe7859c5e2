"""`vllm.LLM`, made as the real one is: its methods end in the engine's `add_request` and `step`."""

import itertools

from vllm.engine_args import EngineArgs
from vllm.layout import require
from vllm.params import PoolingParams, RequestOutputKind, SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine


class LLM:
    def __init__(self, model, **options):
        args = EngineArgs(model=model, **options)
        require(args["data_parallel_size"] == 1, "LLM(data_parallel_size>1) is not supported")
        self.llm_engine, self.request_counter = LLMEngine(args), itertools.count()

    def enqueue(self, prompts, sampling_params=None, lora_request=None):
        prompts, added = [prompts] if isinstance(prompts, str) else prompts, []
        each = [
            it if isinstance(it, list) else [it] * len(prompts)
            for it in (sampling_params or SamplingParams(), lora_request)
        ]
        try:
            for prompt, params, lora in zip(prompts, *each, strict=True):
                if isinstance(params, SamplingParams):
                    params.output_kind = RequestOutputKind.FINAL_ONLY
                request_id = str(next(self.request_counter))
                added.append(
                    self.llm_engine.add_request(request_id, prompt, params, lora_request=lora)
                )
        except Exception:
            self.llm_engine.abort_request(added, internal=True)
            raise

    def wait_for_completion(self, use_tqdm=None):
        """`use_tqdm` may be a function, which is told the number of requests."""
        if callable(use_tqdm):
            use_tqdm(total=self.llm_engine.get_num_unfinished_requests())
        outputs = []
        while self.llm_engine.has_unfinished_requests():
            outputs += self.llm_engine.step()
        return sorted(outputs, key=lambda output: int(output.request_id))

    def generate(self, prompts, sampling_params=None, lora_request=None, use_tqdm=None):
        self.enqueue(prompts, sampling_params, lora_request)
        return self.wait_for_completion(use_tqdm)

    def embed(self, prompts):
        return self._run_tiling_engine(list(prompts))

    def _run_tiling_engine(self, prompts):
        most, outputs = 2 * self.llm_engine.vllm_config.scheduler_config.max_num_seqs, []
        total, self.most_in_core = len(prompts), most
        while len(outputs) < total:
            room = most - (total - len(prompts) - len(outputs))
            self.enqueue(prompts[:room], PoolingParams())
            del prompts[:room]
            outputs += self.llm_engine.step()
        return sorted(outputs, key=lambda output: int(output.request_id))

    def sleep(self, level=1):
        self.llm_engine.sleep(level=level)

    def wake_up(self, tags=None):
        self.llm_engine.wake_up(tags)

    def reset_prefix_cache(self):
        return self.llm_engine.reset_prefix_cache()

    def update_weight_version(self, version):
        self.llm_engine.set_weight_version(version)

    def collective_rpc(self, method):
        return self.llm_engine.collective_rpc(method)
