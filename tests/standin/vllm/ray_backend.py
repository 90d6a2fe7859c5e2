"""The Ray executor and the Ray DP backend: engines and workers as actors on Ray's nodes."""

import json
import os
import sys
import time

from ray import client
from standin.controls import scaled
from standin.process import in_thread, write

from standin import devices, network
from vllm import logger, ray_placement, span, worker
from vllm.logger import Failure
from vllm.release import since

PLACEMENT_SECONDS = 1800
PER_NODE = {"VLLM_HOST_IP", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}


def connect():
    try:
        cluster = client.connect(None)
    except (ConnectionError, client.AuthenticationError) as error:
        raise Failure(f"{type(error).__name__}: {error}") from None
    worker.held.append(cluster)
    return cluster


def carried_over(to_engine):
    """The driver's variables that overwrite those that an actor has from `ray start`."""
    root = os.environ.get("VLLM_CONFIG_ROOT") or os.path.expanduser("~/.config/vllm")
    try:
        with open(os.path.join(root, "ray_non_carry_over_env_vars.json")) as file:
            exempt = set(json.load(file))
    except OSError:
        exempt = set()
    if not (to_engine and since("0.10") and not since("0.22")):
        exempt |= PER_NODE
    if not to_engine and since("0.21"):
        return {}
    prefixes = ("VLLM_", "CUDA_VISIBLE_DEVICES", *(("NCCL_", "HF_") if since("0.20") else ()))
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) and name not in exempt
    }


def reserve(cluster, place, cpus):
    """Waits until `place(nodes)` fits, and returns a {node, gpus} for each of its parts."""
    deadline = time.monotonic() + scaled(PLACEMENT_SECONDS)
    next_notice = time.monotonic() + scaled(10)
    while time.monotonic() < deadline:
        if placement := place(cluster.live_nodes()):
            wanted = [
                {"node": node["id"], "gpus": count, "cpus": 0 if index else cpus}
                for index, (node, count) in enumerate(placement)
            ]
            if granted := cluster.ask("reserve", wanted=wanted):
                return granted
        if time.monotonic() > next_notice:
            next_notice += scaled(10)
            logger.info("Waiting for creating a placement group of specs.", "ray_utils.py")
        time.sleep(0.05)
    raise Failure(
        f"ValueError: Cannot provide a placement group within {PLACEMENT_SECONDS} seconds. See "
        "`ray status` and `ray list nodes` to make sure the cluster has enough resources."
    )


def start_actor(part, job, on_death):
    job = {**job, "gpus": part["gpus"], "gpus_needed": len(part["gpus"])}
    job.update(node_ip=part["node"]["ip"], ray_executor=False, span=1)
    env = carried_over(to_engine=not job["part"])
    link = client.start_actor(part["node"], "vllm.engine", job, env)

    def relay():
        while message := link.receive():
            write(1, message["line"])
        on_death()

    in_thread(relay)


def check_actor(job):
    """Exits if the actor's variables describe some other node."""
    problem = None
    if worker.host_ip(job["node_ip"]) != job["node_ip"]:
        problem = (
            f"RuntimeError: Every node should have a unique IP address. Ray's node is "
            f"{job['node_ip']} and vLLM's is {worker.host_ip(job['node_ip'])}. If you set "
            "`VLLM_HOST_IP` environment variable, make sure it is unique for each node."
        )
    elif not set(job["gpus"]) <= set(devices.visible()):
        problem = f"RuntimeError: CUDA error: invalid device ordinal: {job['gpus']}"
    if problem:
        logger.log("ERROR", Failure(problem).traceback())
        sys.exit(1)


def worker_died():
    logger.log("ERROR", "ray.exceptions.ActorDiedError: The actor died unexpectedly.")
    os._exit(1)


def start_workers(job):
    """Starts an engine's workers on Ray's nodes, and returns the links to them."""
    parts = job.get("ray_parts")
    if parts is None:
        cluster = connect()
        driver_ip = worker.host_ip(cluster.host)
        parts = reserve(
            cluster, lambda nodes: ray_placement.place_instance(nodes, driver_ip, job["world"]), 0
        )
        job.update(gpus=[], gpus_needed=0)
    if not parts:
        return []
    listener = worker.listen_on_host_ip(parts[0]["node"]["ip"])
    for index, part in enumerate(parts, 1):
        follower = {**job, "part": index, "master": listener.getsockname()[:2]}
        start_actor(part, follower, worker_died)
    return span.gather_own(job, listener, range(1, len(parts) + 1))


def start_engines(layout, on_death):
    """Starts every DP rank on Ray's nodes, and returns the listener that they will greet."""
    cluster = connect()
    master_ip = layout.args["data_parallel_address"] or worker.host_ip(cluster.host)
    placements = ray_placement.place_data_parallel(cluster.live_nodes(), master_ip, layout)
    opted_in = os.environ.get("VLLM_USE_RAY_V2_EXECUTOR_BACKEND") == "1"
    if opted_in and layout.dp > 1 and since("0.20") and not since("0.21"):
        raise Failure(
            "ray.exceptions.ActorAlreadyExistsError: The name vllm_Worker_TP0 is already taken."
        )
    listener = network.listen(master_ip)
    for rank, placement in enumerate(placements):
        first, *others = reserve(cluster, lambda _, fixed=placement: fixed, cpus=1)
        job = layout.job(rank, head_address=listener.getsockname()[:2], ray_parts=others)
        start_actor(first, job, lambda rank=rank: on_death(rank))
    return listener
