"""From arguments to a configuration, which here is a `Layout`."""

import os
from types import SimpleNamespace

from vllm.arguments import Arguments
from vllm.batch import DEFAULT_MAX_NUM_SEQS
from vllm.layout import Layout


class EngineArgs(Arguments):
    seed = 0

    def create_engine_config(self, usage_context=None, headless=False):
        layout = Layout(self, headless)
        hf_config = SimpleNamespace(_commit_hash=os.environ.get("STANDIN_COMMIT"))
        length = self["max_model_len"] or 4096
        layout.model_config = SimpleNamespace(
            model=self["model"], hf_config=hf_config, max_model_len=length
        )
        batch = self["max_num_seqs"] or DEFAULT_MAX_NUM_SEQS
        layout.scheduler_config = SimpleNamespace(max_num_seqs=batch)
        layout.parallel_config = SimpleNamespace(data_parallel_size=layout.dp)
        return layout
