"""The README's first command."""

import pytest

from .engines import ask_each, used_files
from .runs import finish, serve


@pytest.mark.short
def test_eight_instances_serve_from_every_gpu_of_two_nodes(confined):
    job = serve(confined, "vllm serve m", ["--vllm-tp=2", "--vllm-instances=8"])
    used = [(each.host, used_files(confined, each)) for each in ask_each(confined, 8)]
    assert sorted(used) == [(node, [i, i + 1]) for node in ("n1", "n2") for i in (0, 2, 4, 6)]
    finish(job)
