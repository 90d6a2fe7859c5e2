"""Runs generated scripts with and without our options, and compares what they did."""

import sys

from campaign import command

from . import table, trial

if __name__ == "__main__":
    options = command.parser("differential", __doc__, runs=300, at_once=4).parse_args()
    sys.exit(command.run(options, trial.attempt, table.markdown))
