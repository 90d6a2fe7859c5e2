"""A stand-in for Ray: clusters and their resources, with no tasks or objects."""

from ray import client
from ray.version import __version__ as __version__

_cluster = None


def init(address=None, *, num_cpus=None, num_gpus=None, ignore_reinit_error=False, **_):
    global _cluster
    if _cluster and not ignore_reinit_error:
        raise RuntimeError("Maybe you called ray.init twice by accident?")
    _cluster = _cluster or client.connect(address, num_cpus, num_gpus)


def is_initialized():
    return _cluster is not None


def shutdown():
    global _cluster
    if _cluster:
        _cluster.close()
    _cluster = None


def _nodes():
    if not _cluster:
        raise RuntimeError("Ray has not been started yet. You can start Ray with 'ray.init()'.")
    return _cluster.ask("nodes")


def _resources(node, cpus, gpus):
    amounts = {"CPU": cpus, "GPU": len(gpus), f"node:{node['ip']}": 1, **node["custom"]}
    return {name: float(amount) for name, amount in amounts.items() if amount and node["alive"]}


def _total(cpus, gpus):
    total = {}
    for node in _nodes():
        for name, amount in _resources(node, node[cpus], node[gpus]).items():
            total[name] = total.get(name, 0) + amount
    return total


def nodes():
    return [
        {
            "NodeID": node["id"],
            "Alive": node["alive"],
            "NodeManagerAddress": node["ip"],
            "NodeManagerHostname": node["host"],
            "NodeManagerPort": node["port"],
            "Resources": _resources(node, node["cpus"], node["gpus"]),
        }
        for node in _nodes()
    ]


def cluster_resources():
    return _total("cpus", "gpus")


def available_resources():
    return _total("free_cpus", "free_gpus")
