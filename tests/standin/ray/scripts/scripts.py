"""`ray start`, `ray status` and `ray stop`."""

import argparse
import json
import os
import signal
import socket
import sys
import time

from standin.controls import Record, faults, hold_while
from standin.process import hang, kill_and_reap, write

import ray
from ray import client, raylet
from standin import network

LONGEST_TEMP_DIR = 43
SMALLEST_OBJECT_STORE = 75 * 2**20
# Ray refuses any overlap among these, whether given or default.
PORTS = {
    "port": 6379,
    "object_manager_port": None,
    "node_manager_port": None,
    "ray_client_server_port": 10001,
    "dashboard_port": 8265,
    "dashboard_agent_grpc_port": None,
    "dashboard_agent_listen_port": 52365,
    "runtime_env_agent_port": None,
    "metrics_export_port": None,
}
NUMBERS = """min-worker-port max-worker-port memory object-store-memory num-cpus num-gpus
    system-reserved-memory"""
SWITCHES = """head block no-redirect-output enable-object-reconstruction no-monitor verbose
    ray-debugger-external disable-usage-stats enable-resource-isolation"""
TEXTS = """address node-ip-address node-name redis-username redis-password redis-shard-ports
    worker-port-list resources dashboard-host plasma-directory object-spilling-directory
    autoscaling-config temp-dir system-config tracing-startup-hook labels labels-file
    system-reserved-cpu cgroup-path proxy-server-url log-style log-color"""


def boolean(text):
    if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def parse_start(words):
    parser = argparse.ArgumentParser("ray start", "ray start [OPTIONS]", allow_abbrev=False)
    group = parser.add_argument_group("Ray")
    for name in [*NUMBERS.split(), *(name.replace("_", "-") for name in PORTS)]:
        group.add_argument(f"--{name}", type=int)
    for name in SWITCHES.split():
        group.add_argument(f"--{name}", action="store_true")
    for name in TEXTS.split():
        group.add_argument(f"--{name}")
    for name in ("include-dashboard", "include-log-monitor"):
        group.add_argument(f"--{name}", type=boolean)
    return parser.parse_args(words)


def check_ports(args):
    low = 10002 if args.min_worker_port is None else args.min_worker_port
    high = 19999 if args.max_worker_port is None else args.max_worker_port
    for name, port in (("min_worker_port", low), ("max_worker_port", high)):
        if port and not 1024 <= port <= 65535:
            raise ValueError(f"{name} must be 0 or an integer between 1024 and 65535.")
    if high and high <= low:
        raise ValueError("max_worker_port must be higher than min_worker_port.")
    if args.ray_client_server_port is not None and args.ray_client_server_port < 1024:
        raise ValueError("ray_client_server_port must be an integer between 1024 and 65535.")
    used = set(range(low, high + 1))
    if args.worker_port_list:
        used = set(map(int, args.worker_port_list.split(",")))
    for name, default in PORTS.items():
        port = default if getattr(args, name) is None else getattr(args, name)
        if port and (args.head or name != "port"):
            if port in used:
                raise ValueError(
                    f"Ray component {name} is trying to use a port number {port} that is used "
                    "by other components."
                )
            used.add(port)


def check(args):
    if not args.head:
        if not args.address:
            raise ValueError("`--address` is a required flag unless starting a head node.")
        for name in ("port", "redis_shard_ports", "include_dashboard"):
            if getattr(args, name) is not None:
                flag = name.replace("_", "-")
                raise ValueError(f"`--{flag}` should only be specified when starting head node.")
    if (args.object_store_memory or SMALLEST_OBJECT_STORE) < SMALLEST_OBJECT_STORE:
        raise ValueError(
            f"Attempting to cap object store memory usage at {args.object_store_memory} bytes, "
            f"but the minimum allowed is {SMALLEST_OBJECT_STORE} bytes."
        )
    check_ports(args)
    client.token()


def make_temp_dir(args):
    base = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    path = args.temp_dir or os.path.join(base, "ray")
    if not os.path.isabs(path):
        raise ValueError("temp_dir must be absolute path or None.")
    if len(os.fsencode(path)) > LONGEST_TEMP_DIR:
        raise OSError(f"AF_UNIX path length cannot exceed 107 bytes: {path}/session_…")
    os.makedirs(path, exist_ok=True)
    return path


def start(words):
    record = Record("ray")
    args = parse_start(words)
    record.update(args=vars(args))
    if "ray-exit-at-start" in (active := faults()):
        return int(active["ray-exit-at-start"] or 1)
    hold_while("ray-hang-at-start")
    check(args)
    log_path = os.path.join(make_temp_dir(args), f"raylet-{os.getpid()}.out")
    head = None if args.head else network.split_address(args.address)
    ip = args.node_ip_address
    if not ip:
        ip = "127.0.0.1" if head and network.is_loopback(head[0]) else network.default_address()
    if ":" not in ip:
        ip = socket.gethostbyname(ip)
    if not network.is_local(ip):
        raise OSError(f"Cannot assign requested address: --node-ip-address {ip}")
    ports = {name: getattr(args, name) for name in PORTS if getattr(args, name)}
    ports.setdefault("node_manager_port", 0)
    if args.head:
        ports["port"] = PORTS["port"] if args.port is None else args.port
    else:
        ports.pop("ray_client_server_port", None)
    if not args.head or args.include_dashboard is False:
        ports.pop("dashboard_port", None)
    listeners = {name: network.listen_everywhere(ip, port) for name, port in ports.items()}
    manager = listeners["node_manager_port"]
    custom = json.loads(args.resources or "{}")
    node = raylet.describe_node(ip, manager.getsockname()[1], args.num_cpus, args.num_gpus, custom)
    daemon = raylet.Raylet(node, manager, listeners.get("port"), head and client.Cluster(head))
    pid, lifeline = daemon.start(log_path, tied=args.block, beacon=raylet.open_beacon())
    for listener in listeners.values():
        listener.close()
    record.children([pid])
    if args.block:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    write(1, f"Local node IP: {ip}\n\n{'-' * 20}\nRay runtime started.\n{'-' * 20}")
    return block(pid, lifeline) if args.block else 0


def block(pid, lifeline):
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if ended.si_status in (0, signal.SIGTERM):
            hang()
        time.sleep(float(faults().get("ray-late-exit") or 0))
        write(2, f"Some Ray subprocesses exited unexpectedly:\n  raylet [{ended.si_status}]")
        return 1
    finally:
        lifeline.close()
        kill_and_reap([pid])


def status(words):
    parser = argparse.ArgumentParser("ray status")
    parser.add_argument("--address", default="auto")
    ray.init(parser.parse_args(words).address)
    print("Active:")
    for node in ray.nodes():
        if node["Alive"]:
            print(f" 1 node_{node['NodeID']}")
    total, free = ray.cluster_resources(), ray.available_resources()
    print("Total Usage:")
    for name in sorted(total.keys() & {"CPU", "GPU"}):
        print(f" {total[name] - free.get(name, 0)}/{total[name]} {name}")


def stop(_):
    """Like the real one, stops all of this user's raylets on the host, whoever started them."""
    for link, _ in client.local_raylets():
        link.send(stop=True)
        link.receive()
    print("Stopped all Ray processes.")


def main():
    command, *words = sys.argv[1:] or [""]
    if command == "--version":
        print(f"ray, version {ray.__version__}")
        return 0
    if action := {"start": start, "status": status, "stop": stop}.get(command):
        return action(words)
    write(2, f"Error: No such command {command!r}.")
    return 2


if __name__ == "__main__":
    sys.exit(main())
