"""Where things are on this machine."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("SLURM_VLLM_CACHE", "/var/tmp/slurm-vllm"))
BUILD = ROOT / os.environ.get("SLURM_VLLM_BUILD", "target/release")
EXAMPLES = ROOT / "examples"
# Not the tools' own Python, which may live where the sandbox's users cannot read.
SYSTEM_PYTHON = "/usr/bin/python3"
