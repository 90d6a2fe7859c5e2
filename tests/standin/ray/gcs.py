"""The head's table of nodes and of what is reserved on them."""

import threading


class Gcs:
    def __init__(self):
        self.nodes = {}
        self.lock = threading.Lock()

    def add(self, node):
        free = {"free_gpus": list(node["gpus"]), "free_cpus": node["cpus"]}
        self.nodes[node["id"]] = {**node, **free, "alive": True}

    def converse(self, link):
        """A node is alive, and a reservation holds, for as long as its link."""
        joined, reserved = None, []
        while message := link.receive():
            with self.lock:
                if message["request"] == "join":
                    self.add(message["node"])
                    result = joined = message["node"]["id"]
                elif message["request"] == "reserve":
                    result = self.reserve(message["wanted"])
                    reserved += result
                else:
                    result = list(self.nodes.values())
                link.send(result=result)
        with self.lock:
            if joined:
                self.nodes[joined]["alive"] = False
            for part in reserved:
                part["node"]["free_gpus"] += part["gpus"]
                part["node"]["free_cpus"] += part["cpus"]

    def reserve(self, wanted):
        pairs = [(self.nodes[want["node"]], want) for want in wanted]
        for node, want in pairs:
            short = len(node["free_gpus"]) < want["gpus"] or node["free_cpus"] < want["cpus"]
            if short or not node["alive"]:
                return []
        granted = []
        for node, want in pairs:
            gpus = [node["free_gpus"].pop(0) for _ in range(want["gpus"])]
            node["free_cpus"] -= want["cpus"]
            granted.append({"node": node, "gpus": gpus, "cpus": want["cpus"]})
        return granted
