"""A service with the stand-in engine: how soon it answers, and what its agents hold when idle."""

import http.client
import json
import re
import shlex
import statistics
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import plot
from clusters import cluster_of, end, standin
from local import megabytes
from report import Settings, in_turn, table, verdict

from harness import Cluster, Nodes, Spec

# For each number of nodes, the most that a start may take, as a multiple of bare srun's.
BOUNDS = {4: 1.3, 16: 1.3, 64: 1.1}
SIZES = tuple(BOUNDS)
SERVE = "vllm serve M --port 8000"
# Of the time so far, so that the client's knocks neither hide a delay nor slow a long start.
KNOCK_SHARE = 0.005


def seconds_to_first_token(
    cluster: Cluster,
    script: str,
    options: Sequence[str],
    model: str = "M",
    patience: float = 120,
    from_task_start: bool = False,
) -> float:
    """From the script's first line to the first completion on n1's port 8000.

    `from_task_start` adds what comes before that line: from Slurm's opening of the job's output.
    """
    # Files, since asking Slurm would take CPU time from the start that is being timed.
    mark, ended = cluster.work / "began", cluster.work / "ended"
    mark.unlink(missing_ok=True)
    ended.unlink(missing_ok=True)
    job = cluster.submit(f"trap ': >ended' EXIT; echo $EPOCHREALTIME >began\n{script}", *options)
    deadline = time.time() + patience
    request = json.dumps({"model": model, "prompt": "Hello", "max_tokens": 1})
    while not (mark.exists() and mark.read_text()):
        if time.time() > deadline:
            raise TimeoutError(f"job {job.id} did not start")
        time.sleep(0.005)
    began = float(mark.read_text())
    with cluster.network("n1"):
        while not has_token(request, patience):
            if ended.exists() or time.time() > deadline:
                raise RuntimeError(f"job {job.id} made no token")
            time.sleep(max(0.002, (time.time() - began) * KNOCK_SHARE))
    seconds = time.time() - began
    if from_task_start:
        output = cluster.work / f"slurm-{job.id}.out"
        seconds += began - float(subprocess.check_output(["stat", "--format=%.6W", output]))
    end(job)
    return seconds


def has_token(request: str, timeout: float) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", 8000, timeout=timeout)
    with closing(connection), suppress(ConnectionError):
        connection.request("POST", "/v1/completions", request, {"Content-Type": "application/json"})
        answer = connection.getresponse()
        return answer.status == 200 and json.load(answer)["usage"]["completion_tokens"] > 0
    return False


def shell_line(cluster: Cluster, launch: dict[str, Any]) -> str:
    """A launch of `slurm-vllm plan --json`, with the sandbox's addresses for its examples."""
    variables = [f"{name}={value}" for name, value in launch["env"].items() if value is not None]
    line = shlex.join(["env", *variables, *launch["argv"]])
    return re.sub(r"\b10\.0\.0\.(\d+)", lambda found: cluster.address(f"n{found[1]}"), line)


def bare_srun(cluster: Cluster, gpus: int, options: Sequence[str], serve: str) -> str:
    """A script that starts the very commands that the product would, with one srun."""
    size = ["--cluster", f"{len(cluster.nodes)}x{gpus}", *options]
    plan = cluster.run("slurm-vllm", "plan", "--json", *size, "--", *serve.split())
    (group,) = json.loads(plan.stdout)["groups"]
    cases = (
        f"{launch['node'].removeprefix('node')}) exec {shell_line(cluster, launch)} ;;"
        for launch in group["launches"]
    )
    cluster.write("rank.sh", "\n".join(["#!/bin/sh", "case $SLURM_NODEID in", *cases, "esac\n"]))
    return "srun --ntasks-per-node=1 ./rank.sh"


def whole_nodes(nodes: int, gpus: int) -> list[str]:
    return [f"--nodes={nodes}", f"--gres=gpu:{gpus}", "--exclusive", "--mem=0"]


def one_engine_a_node(nodes: int) -> list[str]:
    return [*whole_nodes(nodes, 8), "--vllm-tp=8", f"--vllm-instances={nodes}"]


def time_to_first_token(settings: Settings) -> None:
    times: dict[str, list[float]] = {"slurm-vllm": [], "bare srun": []}
    with standin() as venv:
        for nodes in SIZES:
            with cluster_of(Spec([Nodes(nodes)], ["SlurmdTimeout=300"]), venv) as cluster:
                by_hand = bare_srun(cluster, 8, ["--tp=8", f"--instances={nodes}"], SERVE)
                measure = partial(seconds_to_first_token, cluster)
                measures = {
                    "slurm-vllm": partial(measure, SERVE, one_engine_a_node(nodes)),
                    "bare srun": partial(measure, by_hand, whole_nodes(nodes, 8)),
                }
                for name, samples in in_turn(settings.rounds or 7, measures).items():
                    times[name].append(statistics.median(samples))
    table(
        ["Nodes", *times, "Ratio", "At most"],
        (
            [
                nodes,
                f"{a:.2f} s",
                f"{b:.2f} s",
                f"{a / b:.2f}×",
                f"{most}× {verdict(a / b <= most)}",
            ]
            for (nodes, most), a, b in zip(BOUNDS.items(), *times.values(), strict=True)
        ),
    )
    ours, bare = (each[-1] / each[0] for each in times.values())
    print(f"Growth: {ours:.1f}×, beside {bare:.1f}× for srun: {verdict(ours <= bare)}")
    if settings.plot:
        title = "Seconds from vllm serve to the first token (stand-in engine)"
        settings.plot.write_text(plot.lines(title, "nodes", SIZES, times))


def idle_memory(_: Settings) -> None:
    with standin() as venv, cluster_of(Spec(), venv) as cluster:
        job = cluster.submit(SERVE, *one_engine_a_node(4))
        job.wait_for_output("slurm-vllm: ready")
        found = {
            "Agent": job.processes(r"^\S+ agent$"),
            "Its keeper": job.processes("^slurm-keeper"),
        }
        if any(len(processes) != 4 for processes in found.values()):
            raise RuntimeError(f"four nodes have these processes: {found}")
        sizes = {
            name: [
                max(megabytes(each.folder / "status", field) for each in processes)
                for field in ("VmRSS", "RssAnon")
            ]
            for name, processes in found.items()
        }
        end(job)
    sizes["Both"] = [sum(column) for column in zip(*sizes.values(), strict=True)]
    table(
        ["Largest of 4 nodes", "Resident (under 15 MB)", "Of that, not mapped files"],
        (
            [name, f"{resident:.1f} MB {verdict(resident < 15)}", f"{own:.1f} MB"]
            for name, (resident, own) in sizes.items()
        ),
    )
