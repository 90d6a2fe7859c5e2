"""Where vLLM's Ray backends put ranks. A placement is a list of (node, number of GPUs)."""

from vllm.layout import require
from vllm.logger import Failure
from vllm.release import since


def ensure(condition, text):
    if not condition:
        raise Failure(f"AssertionError: {text}")


def place_instance(nodes, driver_ip, world):
    """Packs one instance, from the driver's node on. None if it does not fit yet."""
    nodes = sorted(nodes, key=lambda node: node["ip"] != driver_ip)
    if not nodes or nodes[0]["ip"] != driver_ip or not nodes[0]["free_gpus"]:
        return None
    placement = []
    for node in nodes:
        if taken := min(len(node["free_gpus"]), world):
            placement.append((node, taken))
            world -= taken
    return None if world else placement


def place_spanning(nodes, layout):
    world, counts = layout.world, [len(node["free_gpus"]) for node in nodes]
    most = max(counts)
    ensure(
        world > most,
        f"World size {world} is smaller than the maximum number of devices per node {most}.",
    )
    ensure(set(counts) == {most}, f"Nodes are not homogeneous, {counts}")
    ensure(
        world % most == 0,
        f"For multi-node data parallel groups, world_size ({world}) must be a multiple of "
        f"number of devices per node ({most}).",
    )
    ensure(sum(counts) >= world * layout.dp, f"Not enough total available nodes ({len(nodes)})")
    ensure(
        layout.local == 1,
        f"data-parallel-size-local {layout.local} should be set as the default (1) for "
        "VLLM_RAY_DP_PACK_STRATEGY=span.",
    )
    width = world // most
    starts = range(0, len(nodes) - width + 1, width)
    return [[(node, most) for node in nodes[start : start + width]] for start in starts]


def place_whole(nodes, layout, strategy):
    placements = []
    for node in nodes:
        room = len(node["free_gpus"]) // layout.world
        if node is nodes[0] or strategy == "strict":
            room = layout.local if room >= layout.local else 0
        for _ in range(room):
            placements.append([(node, layout.world)])
            if len(placements) == layout.dp:
                break
    return placements


def place_data_parallel(nodes, master_ip, layout):
    """One placement for each DP rank."""
    nodes = sorted(nodes, key=lambda node: node["ip"] != master_ip)
    ensure(nodes[0]["ip"] == master_ip, f"The DP master node (ip: {master_ip}) is missing or dead")
    ensure(len(nodes) == 1 or nodes[1]["ip"] != master_ip, "There can only be one head node")
    ensure(any(node["free_gpus"] for node in nodes), "No GPU found in Ray cluster.")
    strategy = layout.pack_strategy() if since("0.11.1") else "fill"
    require(strategy in ("strict", "fill", "span"), f"{strategy} is not supported.")
    deepep = (layout.args["all2all_backend"] or "").startswith("deepep_")
    require(
        not (deepep and strategy == "fill"),
        "DeepEP kernels require EP ranks [0,7] (same for [8,15], ...) to be on the same node, "
        "but VLLM_RAY_DP_PACK_STRATEGY=fill does not guarantee that.",
    )
    head_gpus = len(nodes[0]["free_gpus"])
    head_room = min(head_gpus, 1) if strategy == "span" else head_gpus // layout.world
    if strategy == "span":
        placements = place_spanning([node for node in nodes if node["free_gpus"]], layout)
    else:
        placements = place_whole(nodes, layout, strategy)
    require(
        head_room >= layout.local,
        f"Not enough resources to allocate {layout.local} DP ranks on DP master node "
        f"{master_ip}, possible to fit {head_room} DP ranks.",
    )
    require(
        len(placements) >= layout.dp,
        f"Not enough resources to allocate {layout.dp} placement groups, only created "
        f"{len(placements)} placement groups.",
    )
    # These releases go on to the next node after the last rank.
    ensure(
        len(placements) == layout.dp or since("0.23") or not since("0.11.1"),
        f"Created {len(placements)} DP placement groups, expected {layout.dp}",
    )
    return placements[: layout.dp]
