"""`LLM()` and `vllm run-batch` inside a container."""

import pytest

from containers import runtimes
from offline.helpers import python, request, rows, told, write_input

pytestmark = pytest.mark.containers


@pytest.mark.parametrize(
    ("runtime", "option"),
    [
        *[(runtime, "--vllm-instances=2") for runtime in ("apptainer", "podman", "pyxis")],
        # The script's own engine has ranks in another container.
        *[(runtime, "--vllm-pp=2") for runtime in ("charliecloud", "pyxis")],
    ],
)
def test_both_kinds_use_both_nodes(make_cluster, runtime, option):
    cluster = getattr(runtimes, runtime)(make_cluster)
    write_input(cluster, map(request, range(20)))
    inside = """
        #!/bin/bash -e
        cd /mnt
        PYTHONPATH=/own python3 gen.py
        vllm run-batch --model m -i <(cat in.jsonl) -o out.jsonl
        """
    cluster.write("inside.sh", inside)
    code = 'tell("hosts", hosts(everywhere(LLM("m")).generate(MANY)))'
    job = python(cluster, code, "--vllm-tp=8", option, run="$RUN /mnt/inside.sh")
    assert job.wait() == 0
    assert told(job, "hosts") == job.nodes and len(job.nodes) == 2
    assert len(rows(cluster)) == 20
    assert "warning" not in job.output().lower()
