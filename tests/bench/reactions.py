"""How soon a failure is acted on, and that overload is not taken for one. Prints JSON.

    scripts/python tests/bench/reactions.py [--repeats N] [--overload SECONDS]

"Acted on" means that the head, on another node, has been stopped and has exited. The stand-in's
head does not notice a lost rank, so only the product can have ended it.
"""

import argparse
import json
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from campaign import victims
from campaign.cells import NODES, OTHER_NODE, SCRIPT_NODE
from campaign.runner import standin
from campaign.service import SPEC, Service
from harness import Cluster, Sandbox, wait_until

LOOPS_A_CORE = 16
GIVE_UP = 60.0


@contextmanager
def serving(venv: Path) -> Iterator[Service]:
    with Sandbox(SPEC) as sandbox, closing(Cluster(sandbox)) as cluster:
        cluster.activate(venv)
        # So long that the watch for missing tokens cannot be what reacts.
        with closing(Service(cluster, "dp", timeout=600)) as service:
            service.wait_until_serving()
            yield service


def kill_rank(cluster: Cluster) -> None:
    victims.find(cluster, "rank", OTHER_NODE)[0].signal(signal.SIGKILL)


def cut_node(cluster: Cluster) -> None:
    cluster.cut(OTHER_NODE)


def reaction(venv: Path, strike: Callable[[Cluster], None]) -> float:
    with serving(venv) as service:
        head = victims.find(service.cluster, "rank", SCRIPT_NODE)[0]
        began = time.monotonic()  # before the strike, so that the figure errs on the slow side
        strike(service.cluster)
        while head.folder.exists():
            assert time.monotonic() < began + GIVE_UP, f"no reaction:\n{service.output()}"
            time.sleep(0.005)
        took = time.monotonic() - began
        wait_until(lambda: f"on {OTHER_NODE}" in service.output().partition("error")[2], "blame")
        return took


def figures(times: list[float], target: float) -> dict[str, object]:
    return {
        "median_s": round(statistics.median(times), 3),
        "slowest_s": round(max(times), 3),
        "runs": len(times),
        "target_s": target,
        "met": max(times) <= target,
    }


def overload(venv: Path, seconds: int) -> dict[str, object]:
    loops = LOOPS_A_CORE * len(os.sched_getaffinity(0))
    with serving(venv) as service:
        # A session each, since Linux may share CPU time by session.
        burn = service.cluster.write(
            "burn",
            """
            #!/bin/bash
            for _ in $(seq "$1"); do setsid -w timeout "$2" sh -c 'while :; do :; done' & done
            wait
            """,
        )
        step = ["srun", f"--jobid={service.job.id}", "--overlap", "-N1", "-n1", "-w", OTHER_NODE]
        began = time.monotonic()
        service.cluster.run(*step, burn, str(loops), str(seconds), timeout=seconds + GIVE_UP)
        ended = time.monotonic()
        wait_until(
            lambda: service.has_ended() or service.hosts_answering(ended) == set(NODES),
            "both nodes to answer",
        )
        return {
            "busy_loops": loops,
            "seconds": round(ended - began, 1),
            "answers_meanwhile": sum(began < asked < ended for asked, _ in service.answers),
            "declared_dead": service.has_ended(),
            "met": not service.has_ended(),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--overload", type=int, default=20, help="seconds; 0 skips it")
    options = parser.parse_args()
    os.umask(0o022)
    with standin() as venv:
        results = {
            name: figures([reaction(venv, strike) for _ in range(options.repeats)], target)
            for name, strike, target in (("dead_rank", kill_rank, 1), ("silent_node", cut_node, 15))
        }
        if options.overload:
            results["overloaded_node"] = overload(venv, options.overload)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
