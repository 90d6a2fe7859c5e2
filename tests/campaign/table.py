"""The campaign's results as Markdown."""

from collections.abc import Callable, Sequence

from .cells import FAULTS, LAYOUTS, PHASES, TARGETS, Cell
from .trial import VIOLATIONS, Result

OUTCOMES = ("failed", "served", "stopped")
COLUMNS = ("Runs", "Job failed", "Served on", "Stopped", "Slowest, s", "Left files", "Wrong")


def _row(name: str, results: Sequence[Result]) -> str:
    right = [each for each in results if not each.violation]
    counts = [
        len(results),
        *(sum(each.outcome == outcome for each in right) for outcome in OUTCOMES),
        round(max((each.seconds for each in right), default=0)),
        sum(bool(each.files) for each in results),
        len(results) - len(right),
    ]
    return f"| {name} | {' | '.join(map(str, counts))} |"


def _table(
    title: str, names: Sequence[str], name_of: Callable[[Cell], str], results: Sequence[Result]
) -> list[str]:
    groups = {name: [each for each in results if name_of(each.case.cell) == name] for name in names}
    return [
        f"| {title} | {' | '.join(COLUMNS)} |",
        "|---|" + "--:|" * len(COLUMNS),
        *(_row(name, group) for name, group in groups.items() if group),
    ]


def markdown(results: Sequence[Result]) -> str:
    faults = [f"{fault} {target}" for target in TARGETS for fault in FAULTS]
    wrong = sorted((each for each in results if each.violation), key=lambda each: each.case.seed)
    kinds = [each.violation.kind for each in wrong if each.violation]
    lines = [
        *_table("Fault", faults, lambda cell: f"{cell.fault} {cell.target}", results),
        _row("**all**", results),
        "",
        *_table("Layout", list(LAYOUTS), lambda cell: cell.layout, results),
        "",
        *_table("Phase", PHASES, lambda cell: cell.phase, results),
        "",
        f"Wrong runs: {', '.join(f'{kind} {kinds.count(kind)}' for kind in VIOLATIONS)}.",
        *(f"- seed {each.case.seed} ({each.case}): {each.violation}" for each in wrong),
    ]
    return "\n".join(lines)
