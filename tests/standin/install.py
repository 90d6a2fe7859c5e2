"""Makes a virtual environment that holds the stand-in vLLM and Ray."""

import argparse
import os
import re
import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
RAY_VERSION = "2.61.0"
FIRST_WITHOUT_RAY = (0, 18)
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


def install(venv, version, with_ray, python):
    release = re.match(r"(\d+)\.(\d+)\.\d+", version)
    if not release:
        raise SystemExit(f"{version} is not a vLLM version: give one like 0.32.0")
    if venv.exists() and any(venv.iterdir()) and not (venv / "pyvenv.cfg").exists():
        raise SystemExit(f"{venv} holds other files: give a new or empty folder")
    os.umask(0o022)
    subprocess.run([python, "-m", "venv", "--without-pip", "--clear", venv], check=True)
    (site,) = venv.glob("lib/python*/site-packages")
    copy_package(site, "standin")
    requires = ["numpy"]
    if tuple(map(int, release.groups())) < FIRST_WITHOUT_RAY:
        requires.append("ray[cgraph]>=2.43.0")
    add_distribution(venv, site, "vllm", version, "vllm.entrypoints.cli.main", requires)
    if with_ray:
        add_distribution(venv, site, "ray", RAY_VERSION, "ray.scripts.scripts")
    subprocess.run([venv / "bin/python3", "-m", "compileall", "-q", site], check=True)
    subprocess.run(["chmod", "-R", "a+rX", venv], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--version", default="0.32.0", help="the vLLM release to behave as")
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--python", default="/usr/bin/python3")
    options = parser.parse_args()
    install(options.dir.absolute(), options.version, not options.no_ray, options.python)
