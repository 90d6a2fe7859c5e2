"""Runs the fault campaign: a Markdown table on standard output, progress on standard error."""

import argparse
import os
import sys
from pathlib import Path

from . import runner, table
from .cells import CELLS, Case


def main() -> int:
    parser = argparse.ArgumentParser("scripts/python -m campaign", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="run just these, to repeat failed runs")
    parser.add_argument("--seed", type=int, default=0, help="the first run's; the rest count up")
    parser.add_argument("--runs", type=int, default=len(CELLS), help="default: one for each cell")
    parser.add_argument("--at-once", type=int, default=16, help="sandboxes side by side")
    parser.add_argument("--logs", type=Path, help="a folder for failed runs' logs; default: stderr")
    options = parser.parse_args()
    os.umask(0o022)

    seeds = options.seeds or range(options.seed, options.seed + options.runs)
    results = []
    for result in runner.run([Case.of(seed) for seed in seeds], options.at_once):
        results.append(result)
        case, files = result.case, "".join(f"; left {file}" for file in result.files)
        verdict = result.violation or f"{result.outcome} after {result.seconds:.1f} s{files}"
        print(f"[{len(results)}/{len(seeds)}] seed {case.seed}: {case}: {verdict}", file=sys.stderr)
        if result.report and options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            (options.logs / f"{case.seed}.txt").write_text(result.report)
        elif result.report:
            print(result.report, file=sys.stderr)
    print(table.markdown(results))
    return int(any(result.violation for result in results))


if __name__ == "__main__":
    sys.exit(main())
