"""What the tests of offline work share."""

import json
import textwrap
from collections.abc import Iterable
from typing import Any

from harness import Cluster, Job, wait_until

# One instance on each of two nodes.
TWO = ("-N2", "--gres=gpu:1", "--vllm-instances=2")
PRELUDE = """
import json, os, sys, time
from vllm import LLM, LoRARequest, SamplingParams

def everywhere(llm):
    "A sleep returns once every instance has loaded."
    llm.sleep(); llm.wake_up()
    return llm

def tell(name, value):
    print(f"\\n{name}: {json.dumps(value)}", flush=True)

def hosts(outputs):
    return sorted({host for each in outputs for host in each.standin["hosts"]})

def found(outputs, field):
    return sorted({f"{each.standin['hosts'][0]} {each.standin[field]}" for each in outputs})

def texts(outputs):
    return [each.outputs[0].text for each in outputs]

def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.02)

MANY = [f"prompt {number}" for number in range(200)]
"""


def python(cluster: Cluster, code: str, *options: str, run: str = "python gen.py") -> Job:
    cluster.write("gen.py", PRELUDE + textwrap.dedent(code))
    return cluster.submit(run, *options)


def told(job: Job, name: str) -> Any:
    return json.loads(job.wait_for_output(f"^{name}: (.*)\n")[1])


def request(number: int, content: str | None = None, **body: Any) -> str:
    messages = [{"role": "user", "content": content or f"row {number}"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 2, **body}
    line = {
        "custom_id": f"r{number}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body,
    }
    return json.dumps(line)


def write_input(cluster: Cluster, lines: Iterable[str], name: str = "in.jsonl") -> None:
    cluster.write(name, "".join(f"{line}\n" for line in lines))


def rows(cluster: Cluster, name: str = "out.jsonl") -> list[Any]:
    return [json.loads(line) for line in (cluster.work / name).read_text().splitlines()]


def gist(found: list[Any]) -> list[Any]:
    """Without what differs from run to run."""
    return [
        (
            row["custom_id"],
            row["response"]["status_code"],
            (row["response"]["body"] or {}).get("choices"),
            row["error"],
        )
        for row in found
    ]


def origins(found: list[Any], field: str) -> list[Any]:
    return [row["response"]["body"]["standin"][field] for row in found]


def journalled(cluster: Cluster) -> list[Any]:
    lines = [
        line
        for file in cluster.work.glob(".*.slurm-vllm/*.journal")
        for line in file.read_text().split("\n")[:-1]
    ]
    return [json.loads(line.split(" ", 3)[3]) for line in lines if " ok {" in line]


def wait_for_answers(cluster: Cluster, least: int, hosts: int = 1) -> None:
    def has_them() -> bool:
        found = journalled(cluster)
        assert not cluster.jobs[-1].has_ended()
        return len(found) >= least and len({*sum(origins(found, "hosts"), [])}) >= hosts

    wait_until(has_them, f"{least} answers from {hosts} nodes in the journal")
