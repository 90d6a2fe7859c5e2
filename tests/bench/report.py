"""Taking measurements in turn, and printing them."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    rounds: int | None  # None leaves it to each part
    plot: Path | None


def in_turn(rounds: int, measures: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Each measure once a round, forwards and then backwards, so that drift hits all alike."""
    samples: dict[str, list[T]] = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            samples[name].append(measures[name]())
    return samples


def medians(samples: Iterable[Sequence[float]]) -> list[float]:
    """The median of each column."""
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def added(ours: Sequence[float], baseline: Sequence[float]) -> tuple[float, float, float]:
    """The median of the differences in each round, and the ends of its 95% confidence interval."""
    differences = sorted(a - b for a, b in zip(ours, baseline, strict=True))
    outside = max(0, int(len(differences) / 2 - 0.98 * math.sqrt(len(differences))) - 1)
    return statistics.median(differences), differences[outside], differences[-1 - outside]


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
