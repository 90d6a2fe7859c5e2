"""The STANDIN_* variables: faults, scaled time-outs and records."""

import json
import os
import sys
import time

FAULTS = {
    "abort",
    "die-on-first-request",
    "exit-at-start",
    "fail-fast",
    "gated",
    "gloo",
    "hang-after-load",
    "hang-at-start",
    "ignore-term",
    "kv-cache",
    "late-head",
    "nccl",
    "no-tokens",
    "oom",
    "pooling",
    "port-race-once",
    "quiet-load",
    "ray-exit-at-start",
    "ray-hang-at-start",
    "ray-late-exit",
    "retry-at-start",
    "slow-load",
    "token-delay",
    "waiting-at-start",
}


def hostname():
    return os.environ.get("STANDIN_HOSTNAME") or os.uname().nodename


def scaled(seconds):
    return float(seconds) * float(os.environ.get("STANDIN_TIME_SCALE") or 1)


def faults():
    """This host's faults at this moment, as {name: value}."""
    text = os.environ.get("STANDIN_FAULT", "")
    if path := os.environ.get("STANDIN_FAULT_FILE"):
        try:
            with open(path) as file:
                text += "," + file.read()
        except FileNotFoundError:
            pass
    active = {}
    for entry in text.replace(",", " ").split():
        setting, _, host = entry.partition("@")
        name, _, value = setting.partition("=")
        if name not in FAULTS:
            raise ValueError(f"unknown stand-in fault {name!r}: use one of {sorted(FAULTS)}")
        if host in ("", hostname()):
            active[name] = value
    return active


def hold_while(fault):
    while fault in faults():
        time.sleep(0.05)


def first_time(fault):
    """Whether no process on this host has met `fault` yet."""
    try:
        os.mkdir(os.path.join(os.environ["STANDIN_RECORD"], f".{fault}-{hostname()}"))
    except FileExistsError:
        return False
    return True


class Record:
    """What a process was started with, for tests to read."""

    def __init__(self, kind):
        self.folder = os.environ.get("STANDIN_RECORD")
        self.fields = {}
        if self.folder:
            self.update(
                kind=kind,
                host=hostname(),
                pid=os.getpid(),
                time=time.time(),
                argv=sys.argv,
                cwd=os.getcwd(),
                env=dict(os.environ),
                args=None,
                child_pid=None,
                child_pids=[],
            )

    def update(self, **fields):
        if not self.folder:
            return
        self.fields.update(fields)
        name = f"{hostname()}-{os.getpid()}"
        draft = os.path.join(self.folder, f".{name}.tmp")
        with open(draft, "w") as file:
            file.write(json.dumps(self.fields))
        os.replace(draft, os.path.join(self.folder, f"{name}.json"))

    def children(self, pids):
        self.update(child_pid=pids[0] if pids else None, child_pids=pids)
