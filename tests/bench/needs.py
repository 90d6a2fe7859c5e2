"""Installs and builds what a part needs, on first use. Installs go to the cache folder."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from harness.paths import CACHE, ROOT, SYSTEM_PYTHON

FOLDER = CACHE / "bench"
ROUTER = "vllm-router==0.1.17"


def say(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


def cargo(*arguments: str) -> str:
    """Runs as the user who asked for sudo, who owns the toolchain and the build folder."""
    user = os.environ.get("SUDO_USER")
    as_user = ["sudo", "--preserve-env", "--set-home", "--user", user] if user else []
    home = os.environ.get("CARGO_HOME") or Path(f"~{user or ''}/.cargo").expanduser()
    program = shutil.which("cargo", path=f"{home}/bin:{os.environ['PATH']}")
    if not program:
        raise RuntimeError("cargo is not on PATH; run `scripts/setup build`")
    command = [*as_user, program, "--locked", "--quiet", *arguments]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def rig() -> str:
    """gateway/benches/rig, built."""
    return built_bench("slurm-vllm-gateway", "rig")


@cache
def built_bench(package: str, name: str) -> str:
    target = ("--package", package, "--bench", name)
    lines = cargo("build", "--release", "--message-format=json-render-diagnostics", *target)
    built = (json.loads(line).get("executable") for line in lines.splitlines())
    return str(next(filter(None, built)))


def debian(package: str, program: str) -> list[str]:
    """The command for a package's program. It is only unpacked: installing starts its service."""
    root = FOLDER / package
    if not (root / program).exists():
        say(f"unpacking Debian's {package} in {root}")
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as archives:
            apt = ["apt-get", "-qq", "-y", "-o", f"Dir::Cache::archives={archives}"]
            fetch = ["install", "--reinstall", "--download-only", "--no-install-recommends"]
            subprocess.run([*apt, "update"], check=True, stdout=sys.stderr)
            subprocess.run([*apt, *fetch, package], check=True, stdout=sys.stderr)
            for archive in Path(archives).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
    libraries = [root / "usr/lib", *root.glob("usr/lib/*-linux-*")]
    return ["env", f"LD_LIBRARY_PATH={':'.join(map(str, libraries))}", str(root / program)]


def uv(*arguments: str | Path) -> None:
    command = [CACHE / "tools/bin/uv", "--no-cache", "--quiet", *arguments]
    subprocess.run(command, check=True, env={**os.environ, "UV_SYSTEM_CERTS": "1"})


def pip_install(venv: Path, requirement: str) -> None:
    say(f"installing {requirement} in {venv}")
    uv("pip", "install", "--compile-bytecode", "--python", venv / "bin/python3", requirement)


def vllm_router() -> str:
    venv = FOLDER / ROUTER.replace("==", "-")
    if not (venv / "bin/vllm-router").exists():
        uv("venv", "--clear", "--python", SYSTEM_PYTHON, venv)
        pip_install(venv, ROUTER)
    return str(venv / "bin/vllm-router")
