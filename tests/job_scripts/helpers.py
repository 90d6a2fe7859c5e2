"""What the tests of job scripts share: a two-node service, and a client that proves it."""

import re
from collections.abc import Mapping

from harness import Cluster, Job

# One instance on each of two nodes.
TWO_NODES = ("--vllm-tp=8", "--vllm-instances=2")
# One instance across two nodes, joined by Ray.
OVER_RAY = ("--vllm-tp=8", "--vllm-pp=2", "--vllm-backend=ray")

ASK = r"""
#!/bin/sh
# ask [MODEL [CURL_OPTION]...]: waits for the server, then names the hosts that answer for $RANK.
PATH=/usr/bin:/bin
url=${URL:-http://localhost:8000} model=${1:-m}
[ $# = 0 ] || shift
until curl -sf "$@" "$url/health"; do sleep 0.1; done
answer=$(curl -s "$@" "$url/v1/completions" -H "X-data-parallel-rank: ${RANK:-1}" \
  -H 'Content-Type: application/json' -d "{\"model\": \"$model\", \"prompt\": \"a\"}" |
  sed -E 's/.*"hosts": *\[([^]]*)\].*/answered by \1/; s/", ?"/ /g; s/"//g')
echo "$answer"
"""
# The end of a script whose server is in the background.
ASK_AND_STOP = "server=$!; $ASK; kill $server; wait $server"
# One rank of an instance that a script starts on two nodes by itself, with `srun`.
OWN_RANK = r"""
[ $SLURM_NODEID = 0 ] || headless=--headless
exec vllm serve m -tp 8 -pp 2 --nnodes 2 --node-rank $SLURM_NODEID \
  --master-addr $HEAD_NODE_IP $headless
"""


def prepare(cluster: Cluster) -> None:
    cluster.env["ASK"] = str(cluster.write("ask", ASK))


def submit(
    cluster: Cluster,
    script: str,
    options: tuple[str, ...] = TWO_NODES,
    env: Mapping[str, str] | None = None,
) -> Job:
    """Submits a script that can call `$ASK`."""
    if "ASK" not in cluster.env:
        prepare(cluster)
    return cluster.submit(script, *options, env=env)


def answers(output: str) -> list[str]:
    return re.findall(r"^answered by (.*)$", output, re.M)


def assert_taken_over(job: Job, times: int = 1) -> None:
    """The script ends well, its second node has answered it, and nothing was warned about."""
    assert job.wait() == 0
    assert answers(job.output()) == [job.nodes[1]] * times
    assert "WARNING: " not in job.output()


def ask_from_outside(job: Job, model: str = "m") -> None:
    """For a server in the foreground: checks that the second node answers, and stops it."""
    job.wait_for_output("slurm-vllm: ready")
    first, second = job.nodes
    request, rank = {"model": model, "prompt": "a"}, {"X-data-parallel-rank": "1"}
    answer = job.cluster.http(f"http://{first}:8000/v1/completions", request, headers=rank)
    assert answer.json()["standin"]["hosts"] == [second]
    job.cluster.run("slurm-vllm", "stop", str(job.id))
