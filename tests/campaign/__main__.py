"""Runs the fault campaign; by default, one run for each cell."""

import sys

from . import command, extra_jobs, table, trial
from .cells import CELLS

if __name__ == "__main__":
    has_range = "--extra-jobs" in sys.argv
    runs, at_once = (len(extra_jobs.CELLS), 6) if has_range else (len(CELLS), 16)
    parser = command.parser("campaign", __doc__, runs, at_once)
    parser.add_argument(
        "--extra-jobs", action="store_true", help="strike a service of several jobs"
    )
    options = parser.parse_args()
    if options.extra_jobs:
        sys.exit(command.run(options, extra_jobs.attempt, extra_jobs.markdown))
    sys.exit(command.run(options, trial.attempt, table.markdown))
