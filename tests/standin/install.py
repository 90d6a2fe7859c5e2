"""Makes a virtual environment that holds the stand-in vLLM and Ray."""

import argparse
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
RAY_VERSION = "2.61.0"
FIRST_WITHOUT_RAY = (0, 18, 0)
FIRST_WITH_RANK_SEEDS = (0, 32, 0)
FIRST_WITH_RUN_BATCH_FUNCTION = (0, 10, 0)
FIRST_WITH_STREAMED_BATCH = (0, 33, 0)
VARIABLES = {"VLLM_RAY_DP_PACK_STRATEGY": (0, 11, 1), "VLLM_ENGINE_READY_TIMEOUT_S": (0, 14, 0)}
CONSOLE_SCRIPT = """\
#!{python}
# -*- coding: utf-8 -*-
import re
import sys
from {module} import main
if __name__ == '__main__':
    sys.argv[0] = re.sub(r'(-script\\.pyw|\\.exe)?$', '', sys.argv[0])
    sys.exit(main())
"""


def copy_package(site, name):
    shutil.copytree(SOURCE / name, site / name, ignore=shutil.ignore_patterns("__pycache__"))


def add_distribution(venv, site, name, version, module, requires=()):
    copy_package(site, name)
    (site / name / "version.py").write_text(f'__version__ = "{version}"\n')
    info = site / f"{name}-{version}.dist-info"
    info.mkdir()
    fields = ["Metadata-Version: 2.4", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in requires]
    (info / "METADATA").write_text("\n".join(fields) + "\n")
    (info / "entry_points.txt").write_text(f"[console_scripts]\n{name} = {module}:main\n")
    script = venv / "bin" / name
    script.write_text(CONSOLE_SCRIPT.format(python=venv / "bin/python3", module=module))
    script.chmod(0o755)


def write_source(venv, site, release, vendor):
    """The files of the real packages that slurm-vllm reads. Nothing imports them."""
    names = "from vllm.arguments import options; print(*(each[0] for each, _ in options()))"
    flags = subprocess.check_output([venv / "bin/python3", "-c", names], text=True).split()
    (site / "vllm/engine").mkdir()
    (site / "vllm/engine/arg_utils.py").write_text(f"FLAGS = {json.dumps(flags)}\n")
    variables = [name for name, first in VARIABLES.items() if first <= release]
    (site / "vllm/envs.py").write_text(f"VARIABLES = {json.dumps(variables)}\n")
    (site / "vllm/utils").mkdir()
    rank = ", data_parallel_index=0" if release >= FIRST_WITH_RANK_SEEDS else ""
    (site / "vllm/utils/torch_utils.py").write_text(f"def set_random_seed(seed{rank}): ...\n")
    (site / "torch").mkdir()
    kinds = {"nvidia": "cuda", "amd": "hip", "intel": "xpu"}
    lines = [f"{kind} = {'1' if name == vendor else None!r}\n" for name, kind in kinds.items()]
    (site / "torch/version.py").write_text("".join(lines))


def keep_own_batch_runner(entry_points, release):
    old = entry_points / "openai/run_batch.py"
    if release >= FIRST_WITH_STREAMED_BATCH:
        return old.unlink()
    shutil.rmtree(entry_points / "launchers")
    if release < FIRST_WITH_RUN_BATCH_FUNCTION:
        old.write_text(old.read_text().replace("run_batch(", "all_in_main("))


def install(venv, version, with_ray, python, vendor):
    release = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    if not release:
        raise SystemExit(f"{version} is not a vLLM version: give one like 0.32.0")
    if venv.exists() and any(venv.iterdir()) and not (venv / "pyvenv.cfg").exists():
        raise SystemExit(f"{venv} holds other files: give a new or empty folder")
    os.umask(0o022)
    subprocess.run([python, "-m", "venv", "--without-pip", "--clear", venv], check=True)
    (site,) = venv.glob("lib/python*/site-packages")
    copy_package(site, "standin")
    copy_package(site, "cloudpickle")
    requires = ["numpy"]
    numbers = tuple(map(int, release.groups()))
    if numbers < FIRST_WITHOUT_RAY:
        requires.append("ray[cgraph]>=2.43.0")
    add_distribution(venv, site, "vllm", version, "vllm.entrypoints.cli.main", requires)
    write_source(venv, site, numbers, vendor)
    keep_own_batch_runner(site / "vllm/entrypoints", numbers)
    if with_ray:
        add_distribution(venv, site, "ray", RAY_VERSION, "ray.scripts.scripts")
    subprocess.run([venv / "bin/python3", "-m", "compileall", "-q", site], check=True)
    subprocess.run(["chmod", "-R", "a+rX", venv], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--version", default="0.32.0", help="the vLLM release to behave as")
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--vendor", choices=["nvidia", "amd", "intel"], default="nvidia")
    parser.add_argument("--python", default="/usr/bin/python3")
    options = parser.parse_args()
    install(
        options.dir.absolute(), options.version, not options.no_ray, options.python, options.vendor
    )
