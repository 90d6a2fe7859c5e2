"""Finding a cluster, proving the token and asking it things."""

import os
import socket

from standin.controls import hostname, scaled

from standin import network

CONNECT_SECONDS = 60
RAYLETS_A_HOST = 16


class AuthenticationError(Exception):
    pass


def token():
    """The token of this process, or None where authentication is off."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() != "token":
        return None
    if given := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return given
    path = os.environ.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token")
    try:
        with open(path) as file:
            given = file.read().strip()
    except OSError:
        given = ""
    if not given:
        raise AuthenticationError(
            f"Token authentication is enabled but no authentication token was found in {path}."
        )
    return given


def open_link(address, patience):
    secret = token()
    try:
        link = network.connect(address, patience)
        link.send(token=secret)
        answer = link.receive(max(patience, 5))
    except TimeoutError:
        answer = None
    if not answer:
        raise ConnectionError(
            f"Unable to connect to GCS (ray head) at {network.join_address(*address)}."
        )
    if not answer["accepted"]:
        raise AuthenticationError("Authentication failed: the token is missing or incorrect.")
    return link


class Cluster:
    def __init__(self, address, lifeline=None):
        self.host, _ = self.address = address
        self.link = open_link(address, scaled(CONNECT_SECONDS))
        self.lifeline = lifeline

    def ask(self, request, **details):
        self.link.send(request=request, **details)
        if not (reply := self.link.receive()):
            raise ConnectionError("Lost the connection to GCS (ray head).")
        return reply["result"]

    def live_nodes(self):
        return [node for node in self.ask("nodes") if node["alive"]]

    def close(self):
        self.link.close()
        if self.lifeline:
            self.lifeline.close()


def beacon_names():
    """Raylets announce themselves here, where the real Ray searches the process list."""
    return [f"\0standin-ray-{os.getuid()}-{hostname()}-{slot}" for slot in range(RAYLETS_A_HOST)]


def local_raylets():
    """A link to each raylet of this user on this host, with its cluster's address."""
    for name in beacon_names():
        with socket.socket(socket.AF_UNIX) as sock:
            if sock.connect_ex(name) == 0:
                link = network.Link(sock)
                if greeting := link.receive():
                    yield link, tuple(greeting["cluster"])


def connect(address, num_cpus=None, num_gpus=None):
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or address
    if address in (None, "auto"):
        found = next((cluster for _, cluster in local_raylets()), None)
        if not found and address == "auto":
            raise ConnectionError("Could not find any running Ray instance.")
    else:
        found = None if address == "local" else network.split_address(address)
    if not found:
        from ray.raylet import start_private_cluster

        return Cluster(*start_private_cluster(num_cpus, num_gpus))
    if num_cpus is not None or num_gpus is not None:
        raise ValueError(
            "When connecting to an existing cluster, num_cpus and num_gpus must not be provided."
        )
    return Cluster(found)


def start_actor(node, module, job, env):
    """Runs `module` on `node`. The link carries its output, and it lives as long as the link."""
    link = open_link((node["ip"], node["port"]), 0)
    link.send(module=module, job=job, env=env)
    return link
