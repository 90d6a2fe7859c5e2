"""Whether the tests run in the emulated guest of tests/sandbox/guest."""

from pathlib import Path

IN_GUEST = "slurm_sandbox=guest" in Path("/proc/cmdline").read_text().split()
# How much longer to wait there, and between two looks.
SLOWDOWN = 4 if IN_GUEST else 1
