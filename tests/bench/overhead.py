"""What the product costs those who do not use it: other jobs, and a job's other programs."""

import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from clusters import cluster_of, standin
from report import Settings, added, in_turn, table, verdict

from harness import Cluster, Nodes, Spec

HEADINGS = ["Command", "With", "Without", "Added (95% interval)", "Target"]


class Timer:
    """timer.py on a host, so that entering the sandbox is no part of any time."""

    def __init__(self, cluster: Cluster, *launcher: str) -> None:
        file = cluster.write("timer.py", Path(__file__).with_name("timer.py").read_text())
        self.process = cluster.start(*launcher, "python3", file)

    def milliseconds(self, command: Sequence[str], without: Sequence[str] = ()) -> float:
        assert self.process.stdin and self.process.stdout and self.process.stderr
        print(json.dumps([command, without]), file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            return float(line) * 1000
        raise RuntimeError(f"the timer ended: {self.process.stderr.read()}")


def compare(
    title: str, rounds: int, target: float, ours: Callable[[], float], plain: Callable[[], float]
) -> list[str]:
    samples = in_turn(rounds, {"with": ours, "without": plain}).values()
    more, low, high = added(*samples)
    return [
        title,
        *(f"{statistics.median(each):.2f} ms" for each in samples),
        f"{more:.2f} ms ({low:.2f} to {high:.2f})",
        f"under {target:g} ms: {verdict(more < target)}",
    ]


def plugin(settings: Settings) -> None:
    commands = [
        ["srun", "--quiet", "true"],
        # Held, so that no job runs beside the next submission.
        ["sbatch", "--hold", "--output=/dev/null", "--wrap=true"],
    ]
    with (
        cluster_of(Spec([Nodes(1)])) as loaded,
        cluster_of(Spec([Nodes(1)], plugin=False)) as plain,
    ):
        timers = Timer(loaded), Timer(plain)
        rows = []
        for command in commands:
            ours, theirs = (partial(timer.milliseconds, command) for timer in timers)
            rows.append(compare(f"`{command[0]}`", settings.rounds or 400, 1, ours, theirs))
    table(HEADINGS, rows)


def hooks(settings: Settings) -> None:
    with standin() as venv, cluster_of(Spec([Nodes(1)]), venv) as cluster:
        timer = Timer(cluster, "srun", "--gres=gpu:1", "--vllm-tp=1")
        rows = []
        for command in (["python3", "-c", "pass"], ["true"]):
            ours = partial(timer.milliseconds, command)
            plain = partial(ours, without=["PYTHONPATH", "LD_PRELOAD"])
            rows.append(compare(f"`{' '.join(command)}`", settings.rounds or 500, 2, ours, plain))
    table(HEADINGS, rows)
