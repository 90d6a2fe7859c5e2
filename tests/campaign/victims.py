"""Finds a fault's target among a sandbox's processes, and strikes it by its id."""

import os
import re
import signal
from contextlib import suppress

from harness import Cluster, Process

# A routing table whose gateway is nobody: packets leave, and neither side is told of their loss.
NOWHERE = """
neighbour replace 10.77.0.254 lladdr 02:00:00:00:00:fe dev eth0
route replace default via 10.77.0.254 table 9
"""


def find(cluster: Cluster, target: str, host: str) -> list[Process]:
    """The processes of one kind on a host. A fork that is about to exec is none of them."""
    here = {each.pid: each for each in cluster.processes(host=host)}

    def under(parent: str, child: str) -> list[Process]:
        return [
            each
            for each in here.values()
            if re.search(child, each.command)
            and re.search(parent, here[each.parent].command if each.parent in here else "")
        ]

    def parents(children: list[Process]) -> list[Process]:
        return [here[each.parent] for each in children]

    keeper, srun = r"^slurm-keeper ", r"^\S*srun .*--job-name=engines"
    ranks, rays = under(keeper, r"vllm serve "), under(keeper, r"ray start ")
    sruns = under(r"^(?!\S*srun ).", srun)
    return {
        "rank": ranks,
        "engine": under("", r"^(VLLM::EngineCore|ray::)"),
        "ray": rays,
        "raylet": under(r"ray start ", r"^raylet"),
        "keeper": parents(ranks + rays),
        "agent": under("^$", r"^slurm-agent "),
        "anchor": under("^$", r"^slurm-anchor "),
        "srun": sruns,
        "supervisor": parents(sruns),
        "script": under(r"^slurm-job ", r"^\S*bash \S*slurm_script"),
    }[target]


def ports(process: Process) -> set[int]:
    """The local ports of its TCP sockets."""
    files, found = set(), set()
    with suppress(FileNotFoundError, ProcessLookupError):
        for descriptor in (process.folder / "fd").iterdir():
            with suppress(FileNotFoundError):
                files.add(os.readlink(descriptor))
        for table in process.folder.glob("net/tcp*"):
            for row in map(str.split, table.read_text().splitlines()[1:]):
                if f"socket:[{row[9]}]" in files:
                    found.add(int(row[1].rpartition(":")[2], 16))
    return found


def cut_ports(cluster: Cluster, host: str, numbers: set[int]) -> None:
    """Loses the packets between these ports and other hosts. Traffic inside the node goes on."""
    for each in cluster.sandbox.hosts:
        match = "sport" if each == host else f"to {cluster.address(host)} dport"
        rules = "".join(f"rule add ipproto 6 {match} {port} table 9\n" for port in numbers)
        cluster.run("ip", "-batch", "-", host=each, user="root", input=NOWHERE + rules)


def heal_ports(cluster: Cluster) -> None:
    for host in cluster.sandbox.hosts:
        cluster.run("ip", "rule", "flush", "table", "9", host=host, user="root")


def slurmd(cluster: Cluster, host: str) -> Process:
    daemons = [each for each in cluster.sandbox.processes() if each.host == host]
    return next(each for each in daemons if re.match(r"\S*slurmd( |$)", each.command))


def signal_node(cluster: Cluster, host: str, number: signal.Signals) -> None:
    """Slurm's daemons too. The node's kernel goes on answering."""
    cluster.disturbed = True
    # What holds the host's namespaces stands for its kernel.
    told = {int((cluster.sandbox.folder / "hosts" / host / "pid").read_text())}
    while rest := [
        each for each in cluster.sandbox.processes() if each.host == host and each.pid not in told
    ]:
        for each in rest:
            each.signal(number)
            told.add(each.pid)
