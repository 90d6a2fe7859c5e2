"""A user's job that serves on two nodes, and the clients that keep it busy."""

import http.client
import itertools
import json
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from harness import Cluster, Nodes, Spec, wait_until

from . import victims
from .cells import LAYOUTS, NODES, SCRIPT_NODE

# Slurm's defaults. It takes minutes to miss a node, so whatever happens sooner is the product's.
SPEC = Spec((Nodes(2, gpus=1, cpus=2),), conf=("SlurmdTimeout=300", "KillWait=30"))
TIMEOUT = 8
# The campaign never mends a fault, so it does not wait minutes for a node to come back.
SILENCE_TIMEOUT = 12
# USR1 stands for the end of the script's own work.
OWN_SERVER = """
    trap 'finished=yes' USR1
    vllm serve demo --port 8000 &
    echo http://127.0.0.1:8000/v1 none > endpoint
    wait $!
    status=$?
    [ "$finished" ] || exit $status
    kill $!
    echo "script: stopping"
    wait $!
"""
MANAGED = """
    trap 'kill $!; echo "script: stopping"; exit 0' USR1
    sleep infinity &
    echo "$OPENAI_BASE_URL $OPENAI_API_KEY" > endpoint
    wait $!
"""
HOLD_LOAD = "waiting-at-start"
CLIENTS, CLIENT_PAUSE = 2, 0.7
LONGEST_UNASKED = 5.0


class Service:
    def __init__(self, cluster: Cluster, layout: str, timeout: int = TIMEOUT) -> None:
        self.cluster = cluster
        options = [*LAYOUTS[layout].split(), f"--vllm-timeout={timeout}s", "--no-requeue"]
        options.append(f"--vllm-silence-timeout={SILENCE_TIMEOUT}s")
        self.job = cluster.submit(MANAGED if layout == "managed" else OWN_SERVER, *options)
        self.answers: list[tuple[float, list[str]]] = []  # when asked, and where it was made
        self._closed = threading.Event()
        self._prompts = itertools.count()
        self._fields: dict[str, str] = {}
        self._asked = (-1, 0.0)
        for _ in range(CLIENTS):
            threading.Thread(target=self._keep_asking, daemon=True).start()

    def _keep_asking(self) -> None:
        """A request that gets no answer stays in flight."""
        while not self._closed.wait(CLIENT_PAUSE):
            with suppress(OSError, ValueError, http.client.HTTPException):
                url, key = (self.cluster.work / "endpoint").read_text().split()
                body = {"model": "demo", "prompt": f"{next(self._prompts)}", "max_tokens": 1}
                asked = time.monotonic()
                answer = self.cluster.http(
                    f"{url}/completions", body, SCRIPT_NODE, {"Authorization": f"Bearer {key}"}
                )
                if answer.status == 200:
                    self.answers.append((asked, answer.json()["standin"]["hosts"]))

    def hosts_answering(self, since: float) -> set[str]:
        return {host for asked, hosts in self.answers if asked > since for host in hosts}

    def output(self) -> str:
        file = self.cluster.work / f"slurm-{self.job.id}.out"
        return file.read_text(errors="replace") if file.exists() else ""

    def fields(self) -> dict[str, str]:
        """Asking Slurm is most of a run's CPU time, so it waits for the controller to log."""
        logged = (self.cluster.sandbox.folder / "log/slurmctld.log").stat().st_size
        if logged != self._asked[0] or time.monotonic() > self._asked[1] + LONGEST_UNASKED:
            self._fields, self._asked = self.job.fields(), (logged, time.monotonic())
        return self._fields

    def has_ended(self) -> bool:
        """A job with a lost node stays COMPLETING until Slurm gives that node up."""
        return self.fields()["JobState"] not in ("PENDING", "RUNNING")

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        """For what must come before any fault."""

        def has_come() -> object:
            assert "slurm-vllm: error" not in self.output(), "it failed with no fault"
            return condition()

        wait_until(has_come, what)

    def is_loading(self) -> bool:
        """Whether both GPUs' processes have met their peers, and wait under `HOLD_LOAD`."""
        lines = "".join(self.job.logs().values())
        return len(set(re.findall(r"pid=(\d+)\)[^(\n]*Waiting for 1 local", lines))) == len(NODES)

    def is_stopping(self) -> bool:
        """Whether the supervisor has told the heads to stop."""
        records = (json.loads(file.read_text()) for file in self.job.log_dir.glob("*.json"))
        return any(record["state"] == "stopping" for record in records)

    def wait_until_serving(self) -> None:
        """Until the product has seen every group serve, and a client has too."""

        def is_serving() -> bool:
            output = self.output()
            ready = "replicas are serving" if "replicas" in output else "ready at"
            return ready in output and bool(self.answers)

        self.wait_until(is_serving, "the service to answer")

    def stop(self, cancel: bool) -> None:
        if cancel:
            self.job.cancel()
            return
        for script in victims.find(self.cluster, "script", SCRIPT_NODE):
            script.signal(signal.SIGUSR1)
        wait_until(
            lambda: "script: stopping" in self.output() or self.has_ended(), "the script to stop"
        )

    def close(self) -> None:
        self._closed.set()
