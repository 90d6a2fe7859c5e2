"""A server that a script starts in an Apptainer image, beside one srun of the same containers."""

import statistics
from collections import Counter
from functools import partial

import real_vllm
from clusters import cluster_of
from report import Settings, in_turn, table, verdict
from startup import SERVE, bare_srun, one_engine_a_node, seconds_to_first_token, whole_nodes

from harness import Cluster, Nodes, Spec, engines
from harness.paths import CACHE

BOUND = 1.3
# Seconds in which an engine only waits, as a real one does for its weights, and the nodes.
CASES = ((0, 4), (0, 16), (2, 4))


def find_apptainer() -> engines.Apptainer:
    if not (found := engines.find_apptainer()):
        raise RuntimeError("Apptainer is not installed; run `scripts/setup containers`")
    return found


def most_starts(cluster: Cluster, run: str, options: list[str]) -> int:
    """How often one node starts the image, which runs a script of ours each time."""
    cluster.write("count.sh", f"hostname >>{cluster.work}/starts")
    counting = run.replace("exec", "exec -B count.sh:/.singularity.d/env/95-count.sh", 1)
    seconds_to_first_token(cluster, f"{counting} ./serve.sh", options)
    return max(Counter((cluster.work / "starts").read_text().split()).values())


def first_token(settings: Settings) -> None:
    apptainer, rows = find_apptainer(), []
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


def real_first_token(settings: Settings) -> None:
    """The image is given the machine's libraries and its vLLM."""
    apptainer = find_apptainer()
    with real_vllm.real_cluster(lambda: engines.REAL_VLLM) as cluster:
        cluster.activate(apptainer.prefix)
        binds = f"/usr:/usr:ro,/etc/alternatives,{CACHE},{cluster.work}"
        path = f"PREPEND_PATH={engines.REAL_VLLM}/bin"
        run = f"apptainer exec -B {binds} --env {path} {apptainer.image}"
        serve, nodes = real_vllm.serve(engines.CHAT_MODEL), real_vllm.NODES
        cluster.write("serve.sh", f"#!/bin/sh\nexec {serve}")
        by_hand = bare_srun(cluster, 1, real_vllm.DP, serve).replace("./", f"{run} ./")

        def measure(script: str, *options: str) -> float:
            start = (cluster, script, [*nodes, *options], engines.CHAT_MODEL, real_vllm.PATIENCE)
            return real_vllm.as_new_user(cluster, partial(seconds_to_first_token, *start))

        measures = {
            "ours": partial(measure, f"{run} ./serve.sh", "--vllm-tp=1", "--vllm-instances=2"),
            "bare": partial(measure, by_hand),
        }
        samples = in_turn(settings.rounds or 1, measures)
    table(real_vllm.HEADINGS, [real_vllm.row("DP 2 in an image", samples, BOUND)])
