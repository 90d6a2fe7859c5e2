"""A service of several jobs: a simulated week, and hand-overs on the sandbox."""

import json
import random
import time

import plot
from clusters import cluster_of, standin
from needs import cargo
from report import Settings, table, verdict

from harness import Job, Spec
from harness.scaling import NODES, Clients, queued, start
from harness.serving import finish

CLIENTS, TOKENS, TOKEN_SECONDS = 4, 10, 0.1


def week(settings: Settings) -> None:
    *rows, last = cargo("bench", "--package", "slurm-vllm-control", "--bench", "week").splitlines()
    print("\n".join(rows))
    if settings.plot:
        title = "A simulated week: the load, in full replicas, and the replicas that serve"
        settings.plot.write_text(plot.lines(title, "days", range(8), json.loads(last)))


def hand_overs(settings: Settings) -> None:
    rounds, rows, draws = settings.rounds or 10, [], random.Random(1)
    with standin() as venv, cluster_of(Spec(NODES), venv) as cluster:
        cluster.set_faults(f"token-delay={TOKEN_SECONDS}")
        for what, limit, strike in (
            ("hand-overs at a time limit", "1", None),
            ("cancelled jobs", "60", Job.cancel),
            ("jobs killed with no notice", "60", Job.kill),
        ):
            home = start(cluster, "0-1", f"--vllm-extra-jobs=-p gpu -t {limit}")
            with (
                Clients(cluster, CLIENTS, TOKENS) as whole,
                Clients(cluster, CLIENTS, TOKENS, streams=True) as streams,
            ):
                for number in range(1, rounds + 2):
                    whole.wait_for_servers(number, timeout=120)
                    if strike is not None and number <= rounds:
                        # An answer has just come, and a strike at once would meet no token.
                        time.sleep(draws.uniform(0, TOKENS * TOKEN_SECONDS))
                        strike(Job(cluster, queued(cluster, "R")[-1]))
            finish(home)
            lost = [f"{len(it.lost)} of {len(it.lost) + it.answered}" for it in (whole, streams)]
            is_met = not whole.lost and (strike is not None or not streams.lost)
            rows.append([f"{rounds} {what}", *lost, verdict(is_met)])
    table(["Over", "Lost, not streaming", "Lost, streaming", "Target"], rows)
