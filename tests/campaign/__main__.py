"""Runs the fault campaign; by default, one run for each cell."""

import sys

from . import command, table, trial
from .cells import CELLS

if __name__ == "__main__":
    options = command.parser("campaign", __doc__, runs=len(CELLS), at_once=16).parse_args()
    sys.exit(command.run(options, trial.attempt, table.markdown))
