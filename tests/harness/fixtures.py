"""The pytest side of the harness. Sandboxes last a session; each test gets a clean one."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from . import engines
from .cluster import Cluster
from .guest import IN_GUEST
from .paths import CACHE
from .sandbox import Nodes, Sandbox, Spec

CLUSTERS = pytest.StashKey[list[Cluster]]()
FAILED = pytest.StashKey[bool]()
MARKER_OF_FIXTURE = {"real_cluster": "real", "apptainer": "containers", "confined": "cgroups"}
REAL_TIMEOUT = 1800  # includes waiting for another run's turn


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--front-end",
        choices=("plugin", "command"),
        default="plugin",
        help="command: no plugin, and `slurm-vllm sbatch`, `srun` and `salloc` in its place",
    )


def _is_aliased(config: pytest.Config) -> bool:
    return bool(config.getoption("--front-end") == "command")


def pytest_configure() -> None:
    # The sandbox's users read the files that tests write.
    os.umask(0o022)


def _needs_guest(item: pytest.Item) -> bool:
    return item.get_closest_marker("cgroups") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        for fixture in MARKER_OF_FIXTURE.keys() & getattr(item, "fixturenames", ()):
            item.add_marker(MARKER_OF_FIXTURE[fixture])
        if (mark := item.get_closest_marker("needs_plugin")) and _is_aliased(config):
            item.add_marker(pytest.mark.skip(f"needs the plugin: {mark.args[0]}"))
        if item.get_closest_marker("real"):
            item.add_marker(pytest.mark.timeout(REAL_TIMEOUT))
    # Here and not in `-m`, which every caller sets in its own way.
    if not IN_GUEST:
        config.hook.pytest_deselected(items=[each for each in items if _needs_guest(each)])
        items[:] = [each for each in items if not _needs_guest(each)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Makes the check for leftovers part of the test, and adds the logs to any failure."""
    item.stash[FAILED] = True
    try:
        yield
        for cluster in item.stash.get(CLUSTERS, []):
            cluster.assert_clean()
    except BaseException:
        for cluster in item.stash.get(CLUSTERS, []):
            item.add_report_section("call", "cluster", cluster.report())
        raise
    item.stash[FAILED] = False


@pytest.fixture(autouse=True)
def _one_real_test_at_a_time(request: pytest.FixtureRequest) -> Iterator[None]:
    """Across workers and across runs: each takes about 6 GB and two cores."""
    if not request.node.get_closest_marker("real"):
        yield
        return
    if not (engines.REAL_VLLM / "bin/vllm").exists():
        pytest.fail("real vLLM is not installed; run `scripts/setup real`", pytrace=False)
    with open(CACHE / "real.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="session")
def _idle_sandboxes() -> Iterator[list[Sandbox]]:
    idle: list[Sandbox] = []
    yield idle
    for sandbox in idle:
        sandbox.down()


@pytest.fixture(scope="session")
def standin() -> Iterator[Callable[..., Path]]:
    """`standin(version=None, ray=True)` gives a venv with bin/vllm and bin/ray."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-sandbox-envs-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield partial(engines.standin_venv, folder)
    shutil.rmtree(folder)


@pytest.fixture
def make_cluster(
    request: pytest.FixtureRequest, _idle_sandboxes: list[Sandbox], standin: Callable[..., Path]
) -> Iterator[Callable[..., Cluster]]:
    """`make_cluster(Nodes(…), …, engine=True, **fields of Spec)`. `engine` is the stand-in."""
    clusters = request.node.stash[CLUSTERS] = []

    def make(*nodes: Nodes, engine: bool = True, **fields: Any) -> Cluster:
        aliased = _is_aliased(request.config) and fields.get("plugin", True)
        settings = re.search(r"config=(\S+)", fields.get("plugstack", ""))
        if aliased:
            others = re.sub(r".*spank_vllm.*", "", fields.get("plugstack", "")).strip()
            fields |= {"plugin": False, "plugstack": others}
        spec = Spec(nodes or Spec.nodes, **fields)
        sandbox = next((each for each in _idle_sandboxes if each.spec == spec), None)
        if sandbox:
            _idle_sandboxes.remove(sandbox)
        cluster = Cluster(sandbox or Sandbox(spec), aliased)
        clusters.append(cluster)
        if aliased and settings:
            cluster.env["SLURM_VLLM_CONFIG"] = settings[1]
        if engine:
            cluster.activate(standin())
        return cluster

    def release(cluster: Cluster) -> None:
        cluster.close()
        if request.node.stash.get(FAILED, True) or cluster.disturbed:
            cluster.sandbox.down()
        else:
            cluster.wipe()
            _idle_sandboxes.append(cluster.sandbox)

    yield make
    with ExitStack() as stack:
        for cluster in clusters:
            stack.callback(release, cluster)


@pytest.fixture
def cluster(make_cluster: Callable[..., Cluster]) -> Cluster:
    """Four nodes of eight GPUs, with the plugin, and the stand-in on PATH."""
    return make_cluster()


@pytest.fixture
def real_cluster(request: pytest.FixtureRequest, make_cluster: Callable[..., Cluster]) -> Cluster:
    """Two nodes of one GPU, or as many as its parameter says, with real vLLM and Ray on PATH."""
    nodes = Nodes(getattr(request, "param", 2), gpus=1, cpus=2)
    cluster = make_cluster(nodes, engine=False, conf=["SlurmdTimeout=300"])
    cluster.activate(engines.REAL_VLLM)
    cluster.env.update(engines.real_vllm_environment())
    facts = CACHE / "model-facts"
    facts.mkdir(exist_ok=True)
    facts.chmod(0o1777)
    cluster.env["TEST_MODEL_FACTS"] = str(facts)
    # vLLM's own litter: a compile cache, rendezvous files, and ZeroMQ sockets named by UUID.
    cluster.allow_in_tmp("torchinductor_*", "vllm_dist_*", "????????-????-????-????-????????????")
    return cluster


@pytest.fixture(scope="session")
def apptainer() -> engines.Apptainer:
    """Use it with `cluster.activate(apptainer.prefix)` and `apptainer.image`."""
    found = engines.find_apptainer()
    if not found:
        pytest.skip("Apptainer is not installed; see `scripts/setup containers`")
    return found


@pytest.fixture
def hub_client(cluster: Cluster) -> Path:
    """A folder with the real hub client and what it needs, but not the real vLLM beside it."""
    (packages,) = (engines.REAL_VLLM / "lib").glob("python3*/site-packages")
    folder = cluster.work / "hub-client"
    folder.mkdir()
    for entry in packages.iterdir():
        if not entry.name.startswith(("vllm", "ray")) and entry.suffix != ".pth":
            (folder / entry.name).symlink_to(entry)
    return folder
