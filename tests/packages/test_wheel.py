"""The wheels: what they need, who can install them, and the way from one to a served model."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from harness import wait_until
from harness.engines import CHAT_MODEL, REAL_VLLM, SMALL_FLAGS, real_vllm_environment
from harness.paths import BUILD, CACHE, ROOT, SYSTEM_PYTHON
from harness.serving import slow
from packages.build import run
from packages.root import WORK, Root

pytestmark = [pytest.mark.packages, pytest.mark.timeout(900)]
PLAN = ("plan", "--cluster=2x8", "--vllm-tp=2", "--vllm-instances=8", "--", "vllm", "serve", "m")
HOME = "/var/tmp/slurm-sandbox/home/alice"


@pytest.fixture
def wheel():
    found = list(BUILD.glob("*.whl"))
    assert len(found) == 1, f"{BUILD} has no wheel; run `make test-packages`"
    return found[0]


def unpacked_program(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if ".dist-info/" not in name)
        assert any(name.endswith("/LICENSE-THIRD-PARTY") for name in archive.namelist())
        program = Path(archive.extract(name, folder))
    program.chmod(0o755)
    return program


def assert_runs_on_rhel_8(program, machine):
    """The hook library is inside the program, as the one other ELF file there."""
    image = program.read_bytes()
    hook = program.with_name("catch.so")
    hook.write_bytes(image[image.index(b"\x7fELF\x02\x01\x01", 1) :])
    own, of_hook = (run("readelf", "-hdV", file) for file in (program, hook))
    assert machine in own and machine in of_hook
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", own)) <= 28
    needed = set(re.findall(r"Shared library: \[(?:lib)?([a-z_]+)", own))
    assert needed <= {"c", "m", "dl", "pthread", "ld"}
    assert "Shared library" not in of_hook and "GLIBC" not in of_hook
    return hook


def test_it_needs_no_more_than_rhel_8_has(wheel, folder):
    assert "manylinux_2_28" in wheel.name
    assert_runs_on_rhel_8(unpacked_program(wheel, folder), "X86-64")


@pytest.mark.parametrize("installer", ["pipx", "uv tool"])
def test_each_installer_takes_it(wheel, folder, installer):
    """pip has the clean root."""
    places = {name: f"{folder}/bin" for name in ("PIPX_BIN_DIR", "UV_TOOL_BIN_DIR")}
    env = {**os.environ, **places, "HOME": str(folder), "PATH": f"{CACHE}/tools/bin:/usr/bin"}
    words = [*installer.split(), "install", "--python", SYSTEM_PYTHON, wheel]
    subprocess.run(words, env=env, check=True)
    assert "on 2 nodes" in run(folder / "bin/slurm-vllm", *PLAN)


@slow
def test_the_aarch64_wheel_runs_under_emulation(folder):
    found = list((ROOT / "dist").glob("*manylinux_2_28_aarch64.whl"))
    assert found, "there is no such wheel; run `make wheel`"
    program = unpacked_program(max(found, key=os.path.getmtime), folder)
    hook = assert_runs_on_rhel_8(program, "AArch64")
    emulator = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    assert run(*emulator, program, *PLAN) == run(BUILD / "slurm-vllm", *PLAN)
    # The hook takes this for Python starting a server, and hands its words to `echo`.
    hooked = ("-E", f"LD_PRELOAD={hook}", "-E", "SLURM_VLLM_PROGRAM=/bin/echo", "-0", "python3")
    said = run(*emulator, *hooked, program, "vllm", "serve")
    assert said == f"catch {program} python3 vllm serve\n"


def serve_as_alice(root, wheel, gpus, script, *options):
    """From a root that has only Slurm and Python to a job that serves. Gives its id."""
    shutil.copy(wheel, root.files / "opt")
    root.cluster("up", "2", str(gpus))
    assert root.run("sh", "-c", "command -v cargo rustc slurm-vllm", check=False).stdout == ""
    (root.files / WORK / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
    root.cluster("run", "python3", "-m", "venv", f"{HOME}/venv")
    root.cluster("run", f"{HOME}/venv/bin/pip", "install", "--no-index", f"/opt/{wheel.name}")
    program = f"{HOME}/venv/bin/slurm-vllm"
    job = root.cluster("run", program, "sbatch", "--parsable", *options, "job.sh").stdout.strip()
    done = root.cluster("run", program, "url", "--wait", "--timeout=10m", job, check=False)
    assert done.returncode == 0, (root.files / WORK / f"slurm-{job}.out").read_text()
    return job


def completion(root, model, rank):
    request = {"model": model, "prompt": "The capital of France is", "temperature": 0}
    headers = ("-H", "Content-Type: application/json", "-H", f"X-data-parallel-rank: {rank}")
    curl = ("curl", "-sf", *headers, "-d", json.dumps(request), "http://n1:8000/v1/completions")
    return json.loads(root.cluster("run", *curl).stdout)


def test_an_ordinary_user_installs_it_and_serves(root, wheel):
    root.run("python3", "/opt/lab/standin/install.py", "/opt/engine")
    script = "/opt/engine/bin/vllm serve m"
    job = serve_as_alice(root, wheel, 8, script, "--vllm-tp=2", "--vllm-instances=8")
    root.cluster("run", f"{HOME}/venv/bin/pip", "uninstall", "--yes", "slurm-vllm")
    hosts = [completion(root, "m", rank)["standin"]["hosts"] for rank in (0, 7)]
    assert hosts == [["n1"], ["n2"]]
    root.cluster("run", "scancel", job)
    wait_until(lambda: not root.cluster("run", "squeue", "-h").stdout, "the job to end")


@slow
def test_the_same_with_real_vllm(wheel, folder):
    """vLLM comes with the Python that it was installed for, which the root may not have."""
    python = Path(SYSTEM_PYTHON).resolve()
    upper, venv = folder / "upper", folder / "upper/opt/vllm"
    for made in (venv / "bin", venv / "lib", upper / "usr/bin", upper / "usr/lib"):
        made.mkdir(parents=True)
    run("cp", "-a", python, upper / "usr/bin")
    run("cp", "-a", f"/usr/lib/{python.name}", upper / "usr/lib")
    run("cp", "-L", *Path("/usr/lib").glob("*/libnuma.so.1"), upper / "usr/lib")
    run("cp", "-al", REAL_VLLM / "lib", venv)
    run("cp", "-al", CACHE / "huggingface", upper / "opt")
    (venv / "pyvenv.cfg").write_text("home = /usr/bin\n")
    (venv / "bin/python").symlink_to(python)
    entry = (REAL_VLLM / "bin/vllm").read_text().replace(str(REAL_VLLM), "/opt/vllm")
    (venv / "bin/vllm").write_text(entry)
    (venv / "bin/vllm").chmod(0o755)
    variables = {**real_vllm_environment(), "HF_HOME": "/opt/huggingface"}
    exports = "".join(f"export {name}={value}\n" for name, value in variables.items())
    script = f"{exports}/opt/vllm/bin/vllm serve {CHAT_MODEL} {SMALL_FLAGS}"
    root = Root(folder)
    with root.holder:
        job = serve_as_alice(root, wheel, 1, script, "--vllm-tp=1", "--vllm-instances=2")
        for rank in (0, 1):
            assert "Paris" in completion(root, CHAT_MODEL, rank)["choices"][0]["text"]
        assert (
            "2 instances of TP 1 on 2 nodes" in (root.files / WORK / f"slurm-{job}.out").read_text()
        )
