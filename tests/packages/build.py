"""Builds the packages from the files under test."""

import os
import pwd
import subprocess
from pathlib import Path

from harness.paths import ROOT

NAMES = ("slurm-vllm", "slurm-vllm-plugin")


def run(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def make(kind: str, build: Path, folder: Path, release: int = 1) -> list[Path]:
    """Runs `make rpm` or `make deb` as the checkout's user. Gives the files in NAMES' order."""
    user = pwd.getpwuid(int(os.environ.get("SUDO_UID", "0")))
    dist = folder / f"{kind}-{release}"
    dist.mkdir()
    os.chown(dist, user.pw_uid, user.pw_gid)
    become = ("setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups")
    settings = (f"SLURM_VLLM_BUILD={build}", f"DIST={dist}", f"PACKAGE_RELEASE={release}")
    run(*become, "env", f"HOME={user.pw_dir}", "make", kind, *settings)
    return sorted(dist.glob(f"*.{kind}"), key=lambda file: "plugin" in file.name)
