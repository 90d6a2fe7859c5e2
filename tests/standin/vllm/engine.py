"""The process that holds GPUs: an instance's leader, which makes tokens, or a follower."""

import json
import os
import signal
import sys
import time
import zlib

from standin.controls import faults, hold_while, hostname, scaled
from standin.process import hang, set_title

from standin import network
from vllm import logger, span, worker
from vllm.logger import Failure
from vllm.release import since
from vllm.version import __version__
from vllm.weights import Weights, joined

TITLE = "VLLM::EngineCore"
WORDS = ("red", "green", "blue", "cat", "dog", "bird", "runs", "sits", "here", "there", "now")
HANDSHAKE_SECONDS = 300


def on_stop_signals(action):
    def handle(*_):
        if "ignore-term" not in faults():
            action()

    signal.signal(signal.SIGTERM, handle)
    signal.signal(signal.SIGINT, handle)


def greet_head(job, link=None, address=None):
    """Says hello over `link`, or over a new link to the head's RPC port, and returns the link."""
    patience = scaled(HANDSHAKE_SECONDS)
    deadline = time.monotonic() + patience
    callback = worker.offer_callback(address[0]) if address and job["lockstep"] else None
    while time.monotonic() < deadline:
        try:
            if address:
                link = network.connect(address, deadline - time.monotonic())
            link.send(
                status="HELLO",
                rank=job["dp_rank"],
                headless=job["headless"],
                shared=job["shared"],
                callback=callback,
            )
            if link.receive(deadline - time.monotonic()):
                return link
            time.sleep(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            break
    raise Failure("RuntimeError: Did not receive response from front-end process within 5 minutes")


class Engine:
    def __init__(self, job, head=None):
        self.job = job
        self.head = head
        self.followers = []
        self.gpus = {}
        self.serving = False
        self.weights = Weights(job)

    def run(self):
        numbered = self.job["dp"] > 1 or not since("0.18")
        logger.process_name = f"EngineCore_DP{self.job['dp_rank']}" if numbered else "EngineCore"
        on_stop_signals(lambda: os._exit(0))
        try:
            worker.check_network()
            if self.job["part"]:
                logger.process_name = "Worker"
                self.follow()
            else:
                self.lead()
        except Failure as failure:
            if self.job["part"]:
                what = "hit an exception." if self.serving else "failed to start."
                summary = f"WorkerProc {what}"
            else:
                what = "encountered a fatal error." if self.serving else "failed to start."
                summary = f"EngineCore {what}"
            logger.log("ERROR", f"{summary}\n{failure.traceback()}")
            if self.serving:
                self.head.send(status="DEAD")
        return 1

    def follow(self):
        worker.take_gpus(self.job)
        self.head = span.follow(self.job)
        worker.load(self.job, self.weights)
        self.head.send(host=hostname(), gpus=self.job["gpus"])
        span.wait_for_peer(self.head, self.job["device_timeout"])
        self.serving = True
        while request := span.next_message(self.head):
            self.head.send(status="STEP", **self.work(request))

    def lead(self):
        job = self.job
        self.head = greet_head(job, self.head, job.get("head_address"))
        logger.info(f"Initializing a V1 LLM engine (v{__version__}) with config: {job['shared']}")
        if job["lockstep"]:
            span.wait_for_peer(self.head, job["cpu_timeout"])
        self.join_nodes()
        if job["gpus"]:
            worker.load(job, self.weights)
            self.gpus[hostname()] = list(job["gpus"])
        self.wait_for_followers()
        self.head.send(status="READY")
        if job["lockstep"]:
            span.wait_for_peer(self.head, job["device_timeout"])
        self.serving = True
        while request := span.next_message(self.head):
            answer = self.call(request) if "call" in request else self.make_token(request)
            self.head.send(status="REPLY", id=request["id"], **answer)

    def join_nodes(self):
        job = self.job
        if job["ray_executor"] or "ray_parts" in job:
            from vllm import ray_backend

            self.followers = ray_backend.start_workers(job)
        worker.take_gpus(job)
        if job["span"] > 1:
            self.followers = span.lead(job)

    def wait_for_followers(self):
        # An engine with no GPUs of its own is in no collective, so it has no deadline.
        patience = self.job["device_timeout"] if self.job["gpus"] else None
        for link in self.followers:
            loaded = span.wait_for_peer(link, patience) if patience else link.receive() or hang()
            self.gpus.setdefault(loaded["host"], []).extend(loaded["gpus"])
        for link in self.followers:
            link.send(status="GO")

    def work(self, request):
        """This process's share of a call or of a forward pass."""
        # An engine whose workers are all Ray's actors holds no weights.
        loaded = bool(self.job["gpus"])
        if "call" in request:
            hold_while("no-tokens")
            return {"error": self.weights.call(*request["call"]) if loaded else None}
        active = faults()
        if "die-on-first-request" in active:
            raise Failure("NotImplementedError: the stand-in was told to die on its first request")
        if request["poison"]:
            raise Failure("RuntimeError: CUDA error: device-side assert triggered")
        adapter = request["adapter"]
        return {
            "stalled": "no-tokens" in active,
            "delay": float(active.get("token-delay", 0)),
            "weights": self.weights.mark,
            "adapter": self.weights.adapter(*adapter) if adapter and loaded else None,
            "transfer": self.weights.transfer,
        }

    def call(self, request):
        for link in self.followers:
            link.send(**request)
        results = [self.work(request), *map(span.next_message, self.followers)]
        return {"error": next(filter(None, (each.get("error") for each in results)), None)}

    def make_token(self, request):
        steps = [self.work(request)]
        patience = scaled(os.environ.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "300"))
        for link in self.followers:
            link.send(**request)
            try:
                steps.append(span.wait_for_peer(link, max(patience, 5)))
            except Failure:
                raise Failure("TimeoutError: RPC call to execute_model timed out.") from None
            if steps[-1]["status"] == "DEAD":
                raise Failure("RuntimeError: Worker failed with error, see the root cause above")
        seed = self.job["shared"]["seed"]
        draw = [seed if request["seed"] is None else request["seed"], request["context"]]
        loaded = [step for step in steps if step["weights"] is not None]
        adapters = [step["adapter"] for step in loaded]
        return {
            "text": " " + WORDS[zlib.crc32(json.dumps(draw).encode()) % len(WORDS)],
            "stalled": any(step["stalled"] for step in steps),
            "delay": max(step["delay"] for step in steps),
            "standin": {
                "dp_rank": self.job["dp_rank"],
                "seed": seed,
                "hosts": list(self.gpus),
                "gpus": self.gpus,
                "pid": os.getpid(),
                "weights": joined(step["weights"] for step in loaded),
                "adapter": joined(adapters) if request["adapter"] else None,
                "transfer": loaded[0]["transfer"] if loaded else None,
            },
        }


if __name__ == "__main__":
    # A Ray actor: the raylet passes the job on standard input.
    from vllm.ray_backend import check_actor

    actor_job = json.loads(sys.stdin.readline())
    set_title("ray::RayWorkerWrapper" if actor_job["part"] else "ray::EngineCoreActor")
    check_actor(actor_job)
    sys.exit(Engine(actor_job).run())
