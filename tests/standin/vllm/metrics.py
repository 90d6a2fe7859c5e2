"""Counts for each DP rank, under the names of vLLM's Prometheus metrics."""

import collections
import threading

METRICS = {
    "num_requests_running": ("gauge", "Number of requests in model execution batches."),
    "num_requests_waiting": ("gauge", "Number of requests waiting to be processed."),
    "kv_cache_usage_perc": ("gauge", "KV-cache usage. 1 means 100 percent usage."),
    "prompt_tokens_total": ("counter", "Number of prefill tokens processed."),
    "generation_tokens_total": ("counter", "Number of generation tokens processed."),
    "iteration_tokens_total_count": ("counter", "Number of engine steps."),
    "request_success_total": ("counter", "Count of successfully processed requests."),
}
FINISH_REASONS = ("stop", "length", "abort")


class Metrics:
    def __init__(self, model, ranks):
        self.model = model.replace("\\", "\\\\").replace('"', '\\"')
        self.ranks = ranks
        self.values = collections.Counter()
        self.changed = threading.Condition()

    def add(self, name, rank, amount=1, reason=None):
        with self.changed:
            self.values[name, rank, reason] += amount

    def set(self, name, rank, value):
        self.values[name, rank, None] = value

    def load(self, rank):
        return sum(self.values[f"num_requests_{n}", rank, None] for n in ("running", "waiting"))

    def text(self):
        lines = []
        with self.changed:
            values = self.values.copy()
        for name, (kind, meaning) in METRICS.items():
            lines += [f"# HELP vllm:{name} {meaning}", f"# TYPE vllm:{name} {kind}"]
            for rank in self.ranks:
                for reason in FINISH_REASONS if name == "request_success_total" else [None]:
                    finished = f'finished_reason="{reason}",' if reason else ""
                    labels = f'engine="{rank}",{finished}model_name="{self.model}"'
                    lines.append(f"vllm:{name}{{{labels}}} {float(values[name, rank, reason])}")
        return "\n".join(lines) + "\n"
