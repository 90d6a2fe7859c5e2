"""A clean Debian 13 root with Slurm 24.11, no Rust and no checkout."""

import shutil
import subprocess
from pathlib import Path

from harness.paths import CACHE, ROOT
from packages.build import run

WORK = "var/tmp/slurm-sandbox/work"


class Root:
    """A throw-away layer over the cached root. It gets the sandbox and the stand-in, no more."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "root"
        for name in ("root", "upper", "work"):
            (folder / name).mkdir(exist_ok=True)
        lab = folder / "upper/opt/lab"
        for name in ("sandbox", "standin"):
            shutil.copytree(ROOT / "tests" / name, lab / name)
        layers = f"lowerdir={CACHE}/roots/24.11,upperdir={folder}/upper,workdir={folder}/work"
        # The mount exists only in this process's namespace, and it ends with its standard input.
        script = 'mount -t overlay -o "$1" overlay "$2" && "$0" "$2" sh -c "echo up; cat"; exit'
        self.holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", script, lab / "sandbox/in-root", layers, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.holder.stdout and self.holder.stdout.readline() == b"up\n"
        in_root = run("pgrep", "-P", str(self.holder.pid)).strip()
        self.pid = run("pgrep", "-P", in_root).strip()
        self.files = Path(f"/proc/{self.pid}/root")

    def run(self, *command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        enter = ("nsenter", "-t", self.pid, "-p", "-m", "-n", "-u", "-i")
        words = [*enter, "env", "-i", "PATH=/usr/sbin:/usr/bin", "LANG=C.UTF-8", *command]
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert not check or done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
        return done

    def cluster(self, *command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.run("/opt/lab/sandbox/cluster", *command, check=check)
