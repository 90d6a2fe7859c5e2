"""Clusters on which a runtime can start the stand-in's image. None has vLLM on its hosts.

Each sets `$IMAGE`, and `$RUN` to the words before a command, with the work folder at `/mnt`.
"""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from harness import Cluster, Nodes, engines
from harness.paths import CACHE

Make = Callable[..., Cluster]
OURS = "optional {bin}/spank_vllm.so agent={bin}/slurm-vllm"
PODMAN = """
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "crun"
[containers]
cgroups = "disabled"
default_sysctls = []
default_ulimits = []
log_driver = "k8s-file"
"""
# In a sandbox host's own mounts: a file system in the cgroups' place, and the usual /dev/net/tun.
FOR_PODMAN = """
[ "$(stat -fc %T /sys/fs/cgroup)" != tmpfs ] || exit 0
mount -t tmpfs none /sys/fs/cgroup
[ -d /dev/net ] || exit 0
mount -t tmpfs none /dev/net
mknod -m 666 /dev/net/tun c 10 200
"""
STORAGE = """
[storage]
driver = "vfs"
rootless_storage_path = "/tmp/podman/storage"
[storage.options.vfs]
ignore_chown_errors = "true"
"""


def _need(program: str) -> None:
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; see `scripts/setup containers`")


def _with_image(cluster: Cluster, image: object, run: str) -> Cluster:
    cluster.env.update(IMAGE=str(image), RUN=run, STANDIN_RECORD="/mnt/.records")
    cluster.env["STANDIN_FAULT_FILE"] = "/mnt/.faults"
    return cluster


def apptainer(make: Make) -> Cluster:
    found = engines.find_apptainer() or pytest.skip("Apptainer is not installed")
    cluster = make(engine=False)
    cluster.activate(found.prefix)
    return _with_image(cluster, found.image, f"apptainer exec -B {cluster.work}:/mnt {found.image}")


def charliecloud(make: Make) -> Cluster:
    _need("ch-run")
    cluster, image = make(engine=False), engines.image()
    return _with_image(cluster, image, f"ch-run {image} -b {cluster.work}:/mnt --set-env --")


def shifter(make: Make) -> Cluster:
    _need("ch-run")
    cluster, image = make(engine=False), engines.image()
    cluster.write("site/bin/shifter", Path(__file__).with_name("shifter").read_text())
    cluster.activate(cluster.work / "site")
    return _with_image(cluster, image, f"shifter --image={image} --volume={cluster.work}:/mnt")


def podman(make: Make) -> Cluster:
    """Two nodes, each with the image in a store of its own. Its entry point is the server."""
    _need("podman")
    cluster = make(Nodes(2), engine=False)
    cluster.env["CONTAINERS_CONF"] = str(cluster.write("containers.conf", PODMAN))
    cluster.env["CONTAINERS_STORAGE_CONF"] = str(cluster.write("storage.conf", STORAGE))
    cluster.env["XDG_RUNTIME_DIR"] = "/tmp/podman"
    cluster.allow_in_tmp("podman")
    image = engines.image()
    subprocess.run(
        ["tar", "-cf", cluster.work / "i.tar", *os.listdir(image)], cwd=image, check=True
    )
    changes = ["ENV PATH=/opt/engine/bin:/usr/bin", 'ENTRYPOINT ["vllm", "serve"]']
    changes += ["ENV STANDIN_RECORD=/mnt/.records", "ENV PYTHONPATH=/of/the/image"]
    for node in cluster.nodes:
        cluster.run("sh", "-ec", FOR_PODMAN, host=node, user="root")
        cluster.run("mkdir", "-m", "700", "/tmp/podman", host=node)
        words = ["podman", "import", *(f"--change={each}" for each in changes), "i.tar", "engine"]
        cluster.run(*words, host=node)
        # Podman keeps a process for its user namespace, which would count as left behind.
        cluster.run("podman", "system", "migrate", host=node)
    run = (
        f"podman --log-level fatal run --rm --net host -v {cluster.work}:/mnt --entrypoint= engine"
    )
    return _with_image(cluster, "engine", run)


@functools.cache
def _squashed() -> Path:
    image = engines.image()
    file = CACHE / "images" / f"{image.name}-vllm.sqsh"
    if not file.exists():
        draft = file.with_suffix(f".{os.getpid()}")
        subprocess.run(["mksquashfs", image, draft, "-noD", "-noF", "-no-progress"], check=True)
        draft.replace(file)
    return file


def pyxis(make: Make, first: bool = False) -> Cluster:
    """`first`: whether pyxis comes before our plugin in plugstack.conf."""
    if not (given := os.environ.get("SLURM_VLLM_PYXIS")):
        pytest.skip("set SLURM_VLLM_PYXIS to a folder with bin/enroot and lib/spank_pyxis.so")
    lines = [OURS, f"required {given}/lib/spank_pyxis.so"]
    cluster = make(engine=False, plugstack="\n".join(reversed(lines) if first else lines))
    for program in Path(given, "bin").iterdir():
        link = cluster.sandbox.folder / "libexec" / program.name
        link.unlink(missing_ok=True)
        link.symlink_to(program)
    cluster.activate(Path(given))
    for kind in ("RUNTIME_DIR", "DATA_HOME", "CACHE_HOME"):
        cluster.env[f"XDG_{kind}"] = f"/tmp/enroot/{kind}"
    cluster.allow_in_tmp("enroot")
    options = f"--container-image={_squashed()} --container-mounts={cluster.work}:/mnt"
    cluster.env["PYXIS"] = options
    return _with_image(cluster, _squashed(), f"srun {options}")
