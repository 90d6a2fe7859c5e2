"""The differential test's results as Markdown."""

from collections.abc import Sequence

from .cases import DIMENSIONS
from .differences import OUR_OUTPUT, STATED
from .trial import Result


def _row(dimension: str, value: str, results: Sequence[Result]) -> str:
    right = [each.comparison for each in results if not each.comparison.wrong]
    same = sum(set(each.stated) <= {OUR_OUTPUT} for each in right)
    counts = (len(results), same, len(right) - same, len(results) - len(right))
    return f"| {dimension} | {value} | {' | '.join(map(str, counts))} |"


def markdown(results: Sequence[Result]) -> str:
    lines = [
        "| Dimension | Value | Runs | Identical | With a stated difference | Wrong |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for name, values in DIMENSIONS.items():
        groups = {v: [each for each in results if getattr(each.case, name) == v] for v in values}
        present = [(value, group) for value, group in groups.items() if group]
        lines += [_row("" if n else name, *each) for n, each in enumerate(present)]
    stated = [
        name for each in results if not each.comparison.wrong for name in each.comparison.stated
    ]
    wrong = sorted((each for each in results if each.comparison.wrong), key=lambda each: each.seed)
    lines += [
        _row("**all**", "", results),
        "",
        "Identical runs differ only in our output. Runs with each stated difference: "
        f"{', '.join(f'{name} {stated.count(name)}' for name in STATED)}.",
        *(f"- seed {each.seed}: {each}" for each in wrong),
    ]
    return "\n".join(lines)
