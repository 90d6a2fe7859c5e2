"""More work than the replicas can start: with late replicas, uneven answers and a sick replica.

The whole product runs on a sandbox cluster. The stand-in engine has a bounded batch and sleeps for
each token, so the figures need little CPU.
"""

import asyncio
import heapq
import json
import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import needs
import tiny_http
from clusters import cluster_of, end, standin
from local import private_network, server
from proxies import vllm_router
from report import Settings, in_turn, medians, table, verdict

from harness import Cluster, Job, Nodes, Spec, wait_until

PORT = 8000
REPLICAS = range(9000, 9004)
BATCH = 8
REQUESTS = 320
TOKEN_SECONDS = 0.1
DELAY = f"token-delay={TOKEN_SECONDS}"
SHORT_TOKEN_SECONDS = 0.03
SHORT_DELAY = f"token-delay={SHORT_TOKEN_SECONDS}"
LATE_SECONDS = 3
# A request with no answer by then counts as lost.
PATIENCE = 60
SPEC = Spec((Nodes(len(REPLICAS), gpus=1),))
# The ways in which a batch is bounded. Only the first shows on the command line.
BOUNDS = {
    "`--max-num-seqs`": f"vllm serve m --max-num-seqs {BATCH}",
    "a full KV cache": f"STANDIN_KV_SEQS={BATCH} vllm serve m",
}
# The lengths of answers.
WORKS: dict[str, Callable[[random.Random], list[int]]] = {
    "1 to 100, log-uniform": lambda chance: [round(100 ** chance.random()) for _ in range(320)],
    "1, or 100 for a tenth": lambda chance: chance.choices((1, 100), (9, 1), k=640),
}
NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream replicas {{ least_conn; {servers} }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{ proxy_pass http://replicas; proxy_http_version 1.1; }}
  }}
}}
"""


async def complete(address: str, tokens: int) -> None:
    # No two prompts start alike.
    body = {"model": "m", "prompt": f"{random.getrandbits(64):x}", "max_tokens": tokens}
    streams = await asyncio.open_connection(address, PORT)
    with closing(streams[1]):
        await tiny_http.post(streams, b"/v1/completions", json.dumps(body).encode())


async def all_at_once(address: str, lengths: Sequence[int]) -> float:
    """The seconds until the last answer."""
    began = time.monotonic()
    await asyncio.gather(*(complete(address, tokens) for tokens in lengths))
    return time.monotonic() - began


@contextmanager
def service(cluster: Cluster, script: str, every_replica: bool = True) -> Iterator[Job]:
    """Four replicas, one on each node. The block starts at the first `/health` or the last."""

    def is_healthy() -> bool:
        with suppress(OSError):
            return cluster.http(f"http://n1:{PORT}/health").status == 200
        return False

    job = cluster.submit(script, "-N4", "--vllm-instances=4", "--vllm-layout=replicas")
    wait_until(is_healthy, "the first replica")
    if every_replica:
        job.wait_for_output("all 4 replicas are serving")
    with cluster.network("login"):
        yield job
    end(job)


def best_possible(ready: Sequence[float], seconds: Sequence[float]) -> float:
    """When the work ends if each request takes the first free place, at no other cost."""
    places = sorted([*ready] * BATCH)
    for duration in seconds:
        heapq.heapreplace(places, places[0] + duration)
    return max(places)


def late_burst(cluster: Cluster, script: str) -> list[float]:
    lengths = [10] * REQUESTS

    async def release() -> float:
        began = time.monotonic()
        await asyncio.sleep(LATE_SECONDS)
        cluster.set_faults(DELAY)
        return time.monotonic() - began

    async def play() -> tuple[float, float]:
        return await asyncio.gather(release(), all_at_once(cluster.address("n1"), lengths))

    cluster.set_faults(DELAY, *(f"hang-after-load@{node}" for node in cluster.nodes[1:]))
    with service(cluster, script, every_replica=False):
        late, ours = asyncio.run(play())
    best = best_possible([0, late, late, late], [tokens * TOKEN_SECONDS for tokens in lengths])
    return [ours, best, ours / best]


def burst(settings: Settings) -> None:
    rows = []
    with standin() as venv, cluster_of(SPEC, venv) as cluster:
        measures = {name: partial(late_burst, cluster, script) for name, script in BOUNDS.items()}
        for name, samples in in_turn(settings.rounds or 3, measures).items():
            ours, best, ratio = medians(samples)
            cells = (f"{ours:.1f} s", f"{best:.1f} s", f"{ratio:.2f}× {verdict(ratio <= 1.15)}")
            rows.append([name, *cells])
    table(["Batch bounded by", "Gateway", "Best possible", "Ratio (target: at most 1.15×)"], rows)


def through_gateway(cluster: Cluster, script: str, lengths: Sequence[int]) -> float:
    cluster.set_faults(SHORT_DELAY)
    with service(cluster, script):
        return asyncio.run(all_at_once(cluster.address("n1"), lengths))


def through_proxy(venv: Path, proxy: list[str], lengths: Sequence[int]) -> float:
    vllm = ["env", f"STANDIN_FAULT={SHORT_DELAY}", str(venv / "bin/vllm"), "serve", "m"]
    with private_network(), ExitStack() as stack:
        for port in REPLICAS:
            flags = ["--host=127.0.0.1", f"--port={port}", f"--max-num-seqs={BATCH}"]
            stack.enter_context(server([*vllm, *flags], port, quiet=True))
        stack.enter_context(server(proxy, PORT))
        return asyncio.run(all_at_once("127.0.0.1", lengths))


def shared_queue(lengths: Sequence[int]) -> float:
    return best_possible([0] * len(REPLICAS), [each * SHORT_TOKEN_SECONDS for each in lengths])


def nginx(folder: Path) -> list[str]:
    servers = " ".join(f"server 127.0.0.1:{replica};" for replica in REPLICAS)
    file = folder / "nginx.conf"
    file.write_text(NGINX.format(folder=folder, port=PORT, servers=servers))
    return [*needs.debian("nginx", "usr/sbin/nginx"), "-e", "stderr", "-c", str(file)]


def uneven(settings: Settings) -> None:
    with standin() as venv, cluster_of(SPEC, venv) as cluster:
        router = vllm_router(PORT, REPLICAS, "--policy", "power_of_two")
        ours = {f"Gateway; {name}": script for name, script in BOUNDS.items()}
        measures: dict[str, Callable[[Sequence[int]], float]] = {
            "One shared queue": shared_queue,
            "vllm-router": partial(through_proxy, venv, router),
            "nginx": partial(through_proxy, venv, nginx(cluster.work)),
            **{name: partial(through_gateway, cluster, script) for name, script in ours.items()},
        }
        rows = []
        for title, work in WORKS.items():
            rounds = [
                [measure(work(random.Random(seed))) for measure in measures.values()]
                for seed in range(settings.rounds or 5)
            ]
            # Means, since a proxy that binds early is only sometimes unlucky.
            shared, *others = map(statistics.mean, zip(*rounds, strict=True))
            cells = [f"{seconds / shared:.2f}×" for seconds in others]
            for at in range(2, len(others)):
                is_met = others[at] <= 1.1 * shared and others[at] < min(others[:2])
                cells[at] += f" {verdict(is_met)}"
            rows.append([title, f"{shared:.1f} s", *cells])
    table(["Tokens (target: at most 1.1×, and ahead of both)", *measures], rows)


async def steady_load(address: str, count: int, fall_sick: Callable[[], object]) -> list[float]:
    """The seconds that each answered request took. The fault comes after a tenth of them."""
    numbers, times = iter(range(count)), []

    async def client() -> None:
        for number in numbers:
            if number == count // 10:
                fall_sick()
            began = time.monotonic()
            with suppress(OSError, EOFError, RuntimeError):
                await asyncio.wait_for(complete(address, 5), PATIENCE)
                times.append(time.monotonic() - began)

    await asyncio.gather(*(client() for _ in range(2 * BATCH * len(REPLICAS))))
    return times


def sick(_: Settings) -> None:
    count = 4 * REQUESTS
    faults: dict[str, Callable[[Job], object]] = {
        "answers 500 at once": lambda job: job.cluster.set_faults(DELAY, "fail-fast@n2"),
        "has a frozen engine": lambda job: job.signal("^VLLM::EngineCore", signal.SIGSTOP, "n2"),
    }
    rows = []
    with standin() as venv, cluster_of(SPEC, venv) as cluster:
        for name, fault in faults.items():
            cluster.set_faults(DELAY)
            with service(cluster, BOUNDS["`--max-num-seqs`"]) as job:
                times = asyncio.run(steady_load(cluster.address("n1"), count, partial(fault, job)))
            lost = count - len(times)
            cell = f"{lost} of {count:,} {verdict(lost <= count / 100)}"
            rows.append([name, cell, f"{max(times):.1f} s"])
    table(["One replica of four", "Lost (target: at most 1%)", "Slowest answer"], rows)
