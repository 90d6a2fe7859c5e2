"""The clusters that the twins run on."""

from dataclasses import replace

from harness import Cluster, Nodes, Spec

GPUS_A_NODE = 4
OUR_NODES = ("n1", "n2")
CONTROL_NODE = "n3"
TRACKERS = ("linuxproc", "pgid")
TASK_PROLOG = "task-prolog"  # in each node's /tmp, so that every sandbox has the same settings
SITES = {
    "plain": Spec(),
    "PrivateData": Spec(conf=["PrivateData=nodes,partitions,jobs"]),
    "TaskProlog": Spec(conf=[f"TaskProlog=/tmp/{TASK_PROLOG}"]),
    "shared /tmp": Spec(shared_tmp=True),
    "noexec /tmp": Spec(noexec_tmp=True),
}


def spec(site: str, tracker: str) -> Spec:
    # A cancelled script must reach its end before Slurm's KILL, on a busy machine too.
    conf = [*SITES[site].conf, f"ProctrackType=proctrack/{tracker}", "KillWait=60"]
    return replace(SITES[site], nodes=(Nodes(3, gpus=GPUS_A_NODE),), conf=conf)


def prepare(cluster: Cluster, site: str) -> None:
    for node in cluster.nodes if site == "TaskProlog" else ():
        prolog = cluster.tmp(node) / TASK_PROLOG
        prolog.write_text("#!/bin/sh\necho export SITE_SETTING=prolog\n")
        prolog.chmod(0o755)
