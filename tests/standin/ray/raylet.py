"""A node's daemon: it runs actors and, on the head, the GCS."""

import json
import os
import signal
import socket
import sys
import time

from standin.controls import hostname, scaled
from standin.process import fork, hang, in_thread, write

from ray import client
from ray.gcs import Gcs
from standin import devices, network

HEAD_LOST_SECONDS = 60
# An actor ends when its raylet does, however that ends: its standard input closes.
ACTOR = """\
import os, runpy, select, sys, threading
def watch():
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    os._exit(1)
threading.Thread(target=watch, daemon=True).start()
runpy.run_module(sys.argv[1], run_name="__main__")
"""


def describe_node(ip, port, num_cpus, num_gpus, custom):
    names = os.environ.keys()
    rocr_alone = "ROCR_VISIBLE_DEVICES" in names and "HIP_VISIBLE_DEVICES" not in names
    if devices.vendor() == "amd" and rocr_alone:
        raise RuntimeError("Please use HIP_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES")
    gpus = devices.visible()
    if num_gpus is not None and num_gpus > len(gpus):
        raise ValueError(
            f"Attempting to start raylet with {num_gpus} GPU, but CUDA_VISIBLE_DEVICES "
            f"contains {gpus}."
        )
    return {
        "id": os.urandom(28).hex(),
        "ip": ip,
        "port": port,
        "host": hostname(),
        "cpus": os.cpu_count() if num_cpus is None else num_cpus,
        "gpus": gpus[:num_gpus],
        "custom": custom,
    }


def serve(listener, converse):
    secret = client.token()

    def authenticate(link):
        if greeting := link.receive():
            accepted = greeting.get("token") == secret
            link.send(accepted=accepted)
            if accepted:
                converse(link)
        link.close()

    while True:
        in_thread(authenticate, network.Link(listener.accept()[0]))


def run_actor(link):
    import subprocess

    if not (order := link.receive()):
        return
    actor = subprocess.Popen(
        [sys.executable, "-P", "-c", ACTOR, order["module"]],
        env=os.environ | order["env"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    )

    def end_with_owner():
        link.receive()
        actor.kill()

    in_thread(end_with_owner)
    actor.stdin.write(json.dumps(order["job"]).encode() + b"\n")
    with open(actor.stdout.fileno(), errors="replace", closefd=False) as output:
        for line in output:
            link.send(line=line.rstrip("\n"))
    actor.wait()
    try:
        link.sock.shutdown(socket.SHUT_RDWR)
    except OSError:
        return


def open_beacon():
    beacon = socket.socket(socket.AF_UNIX)
    for name in client.beacon_names():
        try:
            beacon.bind(name)
        except OSError:
            continue
        beacon.listen()
        return beacon
    raise RuntimeError(f"the stand-in runs at most {client.RAYLETS_A_HOST} raylets on a host")


def answer_beacon(beacon, cluster_address):
    while True:
        link = network.Link(beacon.accept()[0])
        link.send(cluster=cluster_address)
        if link.receive():
            os.kill(os.getpid(), signal.SIGTERM)
            hang()
        link.close()


def exit_after(link, grace=0):
    link.receive()
    time.sleep(grace)
    write(2, "raylet: lost the GCS or the process that started it, exiting")
    os._exit(1)


class Raylet:
    """Give `gcs_listener` on the head and `cluster` on any other node."""

    def __init__(self, node, listener, gcs_listener=None, cluster=None):
        self.node, self.listener = node, listener
        self.gcs_listener, self.cluster = gcs_listener, cluster
        self.address = cluster.address if cluster else (node["ip"], gcs_listener.getsockname()[1])

    def start(self, log_path, tied, beacon=None):
        """Returns its pid, and a link whose closing ends it if it is `tied`."""
        ours, theirs = map(network.Link, socket.socketpair())
        pid = fork("raylet", lambda: self.run(log_path, theirs, tied, beacon), [ours])
        for inherited in (theirs, beacon, self.listener, self.gcs_listener, self.cluster):
            if inherited:
                inherited.close()
        if not ours.receive():
            raise RuntimeError(f"The raylet failed to start: see {log_path}")
        return pid, ours

    def run(self, log_path, parent, tied, beacon):
        with open(os.devnull) as nothing, open(log_path, "a") as log:
            for source, target in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(source.fileno(), target)
        if self.cluster:
            self.cluster.ask("join", node=self.node)
            in_thread(exit_after, self.cluster.link, scaled(HEAD_LOST_SECONDS))
        else:
            gcs = Gcs()
            gcs.add(self.node)
            in_thread(serve, self.gcs_listener, gcs.converse)
        if beacon:
            in_thread(answer_beacon, beacon, self.address)
        if tied:
            in_thread(exit_after, parent)
        parent.send(started=True)
        serve(self.listener, run_actor)


def start_private_cluster(num_cpus, num_gpus):
    """The one-node cluster that a driver makes when it finds none: (address, lifeline)."""
    ip = os.environ.get("VLLM_HOST_IP", "127.0.0.1")
    listener = network.listen(ip)
    node = describe_node(ip, listener.getsockname()[1], num_cpus, num_gpus, {})
    raylet = Raylet(node, listener, gcs_listener=network.listen(ip))
    _, lifeline = raylet.start(os.devnull, tied=True)
    write(2, "INFO worker.py:1 -- Started a local Ray instance.")
    return raylet.address, lifeline
