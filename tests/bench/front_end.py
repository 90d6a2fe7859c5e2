"""`slurm-vllm sbatch` beside sbatch itself, and beside the plugin."""

import statistics
from functools import partial

from clusters import cluster_of, standin
from overhead import HEADINGS, Timer, compare
from report import Settings, in_turn, table, verdict
from startup import SERVE, seconds_to_first_token

from harness import Cluster, Nodes, Spec

HELD = ["sbatch", "--hold", "--output=/dev/null"]
HEADLINE = ["--vllm-tp=2", "--vllm-instances=8"]


def as_an_alias(settings: Settings) -> None:
    with cluster_of(Spec([Nodes(1)], plugin=False)) as cluster:
        timer = Timer(cluster)
        script = cluster.write("job.sh", f"#!/bin/bash\n#SBATCH --gres=gpu:1\n{SERVE}\n")
        plain = partial(timer.milliseconds, [*HELD, str(script)])
        ours = partial(timer.milliseconds, ["slurm-vllm", *HELD, str(script)])
        table(HEADINGS, [compare("`sbatch job.sh`", settings.rounds or 400, 3, ours, plain)])


def phases(cluster: Cluster) -> tuple[float, float]:
    """Seconds to submit a job, and from its start to its first token. The queue is left out."""
    script = cluster.write("held.sh", f"#!/bin/bash\n{SERVE}\n")
    command = ["slurm-vllm"] * cluster.aliased + [*HELD, *HEADLINE, str(script)]
    # A new one each time, since the end of a job clears out all of the user's processes.
    submitting = Timer(cluster).milliseconds(command) / 1000
    cluster.slurm("scancel", "--user=alice")
    return submitting, seconds_to_first_token(cluster, SERVE, HEADLINE, from_task_start=True)


def first_token(settings: Settings) -> None:
    with (
        standin() as venv,
        cluster_of(Spec([Nodes(2)]), venv) as loaded,
        cluster_of(Spec([Nodes(2)], plugin=False), venv) as plain,
    ):
        plain.aliased = True
        clusters = {"`slurm-vllm sbatch`": plain, "Plugin": loaded}
        measures = {name: partial(phases, each) for name, each in clusters.items()}
        samples = in_turn(settings.rounds or 61, measures)
    rows = {
        name: [statistics.median(column) for column in (*zip(*runs, strict=True), map(sum, runs))]
        for name, runs in samples.items()
    }
    table(
        ["Front end", "Submitting", "From the job's start", "Both"],
        ([name, *(f"{each * 1000:.0f} ms" for each in row)] for name, row in rows.items()),
    )
    ours, plugin = (row[-1] for row in rows.values())
    print(f"Ratio: {ours / plugin:.2f}×; at most 1.05×: {verdict(ours / plugin <= 1.05)}")
