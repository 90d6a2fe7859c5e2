"""A server that a script starts in an Apptainer image, beside one srun of the same containers."""

import statistics
from collections import Counter
from functools import partial

from clusters import cluster_of
from report import Settings, in_turn, table, verdict
from startup import SERVE, bare_srun, one_engine_a_node, seconds_to_first_token, whole_nodes

from harness import Cluster, Nodes, Spec, engines

BOUND = 1.3
# Seconds in which an engine only waits, as a real one does for its weights, and the nodes.
CASES = ((0, 4), (0, 16), (2, 4))


def most_starts(cluster: Cluster, run: str, options: list[str]) -> int:
    """How often one node starts the image, which runs a script of ours each time."""
    cluster.write("count.sh", f"hostname >>{cluster.work}/starts")
    counting = run.replace("exec", "exec -B count.sh:/.singularity.d/env/95-count.sh", 1)
    seconds_to_first_token(cluster, f"{counting} ./serve.sh", options)
    return max(Counter((cluster.work / "starts").read_text().split()).values())


def first_token(settings: Settings) -> None:
    apptainer = engines.find_apptainer()
    if not apptainer:
        raise RuntimeError("Apptainer is not installed; run `scripts/setup containers`")
    rows = []
    for loading, nodes in CASES:
        with cluster_of(Spec([Nodes(nodes)], ["SlurmdTimeout=300"]), apptainer.prefix) as cluster:
            cluster.env["STANDIN_FAULT"] = f"slow-load={loading}" if loading else ""
            run = f"apptainer exec -B {cluster.work} {apptainer.image}"
            cluster.write("serve.sh", f"#!/bin/sh\nexec {SERVE}")
            by_hand = bare_srun(cluster, 8, ["--tp=8", f"--instances={nodes}"], SERVE)
            by_hand = by_hand.replace("./rank.sh", f"{run} ./rank.sh")
            measure, options = partial(seconds_to_first_token, cluster), one_engine_a_node(nodes)
            measures = {
                "ours": partial(measure, f"{run} ./serve.sh", options),
                "bare": partial(measure, by_hand, whole_nodes(nodes, 8)),
            }
            ours, bare = map(statistics.median, in_turn(settings.rounds or 11, measures).values())
            starts = most_starts(cluster, run, options)
        figures = [f"{ours:.2f} s", f"{bare:.2f} s", f"{ours / bare:.2f}×", str(starts)]
        is_within = verdict(ours / bare <= BOUND and starts <= 2)
        rows.append([str(nodes), f"{loading} s", *figures, is_within])
    headings = ["Nodes", "Loading", "slurm-vllm", "Bare `srun`", "Ratio", "Most starts on a node"]
    table([*headings, f"At most {BOUND}× and 2"], rows)
