"""One process's share of an instance: its network settings, its GPUs and the model's load."""

import os
import socket
import sys
import time

from standin.controls import faults, first_time, hold_while, hostname

from standin import network
from vllm import logger
from vllm.logger import Failure, info
from vllm.release import since

SHARDS = 10
MESH_FAILED = "RuntimeError: Gloo connectFullMesh failed with"
NCCL_FAILED = (
    "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"
)
LOAD_FAULTS = {
    "nccl": NCCL_FAILED,
    "gloo": f"{MESH_FAILED} [gloo/transport/tcp/pair.cc:144] Connection closed by peer",
    "oom": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB. GPU 0 has "
    "a total capacity of 79.19 GiB of which 212.06 MiB is free.",
    "kv-cache": "ValueError: To serve at least one request with the models's max seq len "
    "(131072), (16.00 GiB KV cache is needed, which is larger than the available KV cache "
    "memory (3.52 GiB). Try increasing `gpu_memory_utilization` or decreasing `max_model_len` "
    "when initializing the engine.",
}
# Sockets that stand for resources: they stay open until the process ends.
held = []


def host_ip(peer=""):
    if given := os.environ.get("VLLM_HOST_IP"):
        return given
    return "127.0.0.1" if network.is_loopback(peer) else network.default_address()


def listen_on_host_ip(peer=""):
    address = host_ip(peer)
    if not network.is_local(address):
        raise Failure(
            f"zmq.error.ZMQError: Cannot assign requested address (addr='tcp://{address}:0')"
        )
    return network.listen(address)


def check_network():
    if "VLLM_HOST_IP" in os.environ:
        listen_on_host_ip().close()
    present = network.interfaces()
    for name in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in present:
            raise Failure(
                "RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:84] ifa != nullptr. "
                f"Unable to find address for: {name}"
            )
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    prefixes = tuple(wanted.lstrip("=").split(","))
    if not wanted.startswith("^") and not any(name.startswith(prefixes) for name in present):
        raise Failure(f"NCCL WARN Bootstrap : no socket interface found\n{NCCL_FAILED}")
    if port := os.environ.get("VLLM_PORT"):
        # The real processes race for this port. Here the second one always loses.
        try:
            held.append(network.listen("127.0.0.1", int(port)))
        except OSError:
            raise Failure(port_in_use(port)) from None


def port_in_use(port):
    return (
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local "
        f"network address. port: {port}, useIpv6: false, code: -98, name: EADDRINUSE, "
        "message: address already in use"
    )


def offer_callback(peer):
    """An address at which `peer` must be able to reach this process."""
    if os.environ.get("GLOO_SOCKET_IFNAME") == "lo" and not network.is_loopback(peer):
        raise Failure(f"{MESH_FAILED} Connection refused, remote=[127.0.0.1]")
    held.append(listen_on_host_ip(peer))
    return held[-1].getsockname()[:2]


def call_back(address):
    try:
        network.connect(address).close()
    except TimeoutError as error:
        raise Failure(f"{MESH_FAILED} remote={error}") from None


def take_gpus(job):
    gpus = job["gpus"]
    if len(gpus) < job["gpus_needed"]:
        raise Failure(
            f"AssertionError: DP adjusted local rank {len(gpus)} is out of bounds: DP rank "
            f"{job['dp_rank']} needs {job['gpus_needed']} GPUs and sees {gpus}."
        )
    in_job = os.environ.keys() & {"SLURM_JOB_GPUS", "SLURM_STEP_GPUS"}
    pool = os.environ.get("STANDIN_GPU_POOL", "slurm" if in_job else "")
    for gpu in gpus:
        if not gpu.isdigit() and not since("0.24"):
            raise Failure(f"ValueError: invalid literal for int() with base 10: {gpu!r}")
        if pool and job["memory_share"] > 0.5:
            held.append(socket.socket(socket.AF_UNIX))
            try:
                held[-1].bind(f"\0standin-gpu-{pool}-{hostname()}-{gpu}")
            except OSError:
                raise Failure(
                    f"ValueError: Free memory on device cuda:{gpu} (7.12/79.19 GiB) on startup "
                    f"is less than desired GPU memory utilization ({job['memory_share']}, "
                    "71.27 GiB)."
                ) from None


def read_quietly(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with open(sys.executable, "rb", buffering=0) as file:
            file.read(4 << 20)
        time.sleep(0.05)


def load(job, weights):
    started = time.monotonic()
    hold_while("hang-at-start")
    while "waiting-at-start" in faults():
        info("Waiting for 1 local, 0 remote core engine proc(s) to start.", "utils.py")
        time.sleep(0.2)
    while "retry-at-start" in faults():
        logger.log("WARNING", "Connection to the metadata store failed, retrying in 0.2 s.")
        time.sleep(0.2)
    if "port-race-once" in faults() and first_time("port-race-once"):
        address = network.join_address(host_ip(), 43517)
        raise Failure(f"zmq.error.ZMQError: Address already in use (addr='tcp://{address}')")
    info(f"Starting to load model {job['model']}...", "gpu_model_runner.py")
    weights.reload_weights()
    active = faults()
    read_quietly(float(active.get("quiet-load", 0)))
    pause = float(active.get("slow-load", 0)) / SHARDS
    for shard in range(SHARDS + 1):
        if shard and pause:
            time.sleep(pause)
        logger.plain(
            f"Loading safetensors checkpoint shards: {100 * shard // SHARDS:3}% Completed | "
            f"{shard}/{SHARDS} [00:00<00:00,  1.00it/s]"
        )
    for name in faults().keys() & LOAD_FAULTS.keys():
        raise Failure(LOAD_FAULTS[name])
    info(f"Loading weights took {time.monotonic() - started:.2f} seconds", "default_loader.py")
    hold_while("hang-after-load")
    info(f"torch.compile {'took' if since('0.18') else 'takes'} 0.00 s in total", "monitor.py")
    info("Graph capturing finished in 0 secs, took 0.50 GiB", "gpu_model_runner.py")
    info("init engine (profile, create kv cache, warmup model) took 0.00 seconds")
