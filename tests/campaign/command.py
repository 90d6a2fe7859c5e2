"""The command line of a seeded tool: Markdown on standard output, progress on standard error."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from . import runner


class Result(Protocol):
    """Its `str` is one line of progress."""

    report: str  # the logs of a wrong run, and empty for a right one

    @property
    def seed(self) -> int: ...


R = TypeVar("R", bound=Result)


def parser(name: str, description: str | None, runs: int, at_once: int) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"scripts/python -m {name}", description=description)
    made.add_argument("seeds", type=int, nargs="*", help="run just these, to repeat wrong runs")
    made.add_argument("--seed", type=int, default=0, help="the first run's; the rest count up")
    made.add_argument("--runs", type=int, default=runs, help=f"default: {runs}")
    made.add_argument("--at-once", type=int, default=at_once, help="sandboxes side by side")
    made.add_argument("--logs", type=Path, help="a folder for wrong runs' logs; default: stderr")
    return made


def seeds(options: argparse.Namespace) -> Sequence[int]:
    return options.seeds or range(options.seed, options.seed + options.runs)


def run(
    options: argparse.Namespace,
    attempt: Callable[[runner.Bench, int], R],
    markdown: Callable[[Sequence[R]], str],
) -> int:
    """Returns the status to exit with."""
    os.umask(0o022)
    chosen, results = seeds(options), []
    for result in runner.run(attempt, chosen, options.at_once):
        results.append(result)
        print(f"[{len(results)}/{len(chosen)}] seed {result.seed}: {result}", file=sys.stderr)
        if result.report and options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            (options.logs / f"{result.seed}.txt").write_text(result.report)
        elif result.report:
            print(result.report, file=sys.stderr)
    print(markdown(results))
    return int(any(result.report for result in results))
