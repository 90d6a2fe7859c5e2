import pytest

from harness import Nodes

# Slurm's defaults, as the sandbox's shorter ones leave an emulated machine too little time.
SETTINGS = ["SlurmdTimeout=300", "KillWait=30", "MessageTimeout=30"]


@pytest.fixture
def confined(make_cluster):
    """Two nodes of eight GPUs under proctrack/cgroup and task/cgroup."""
    cluster = make_cluster(Nodes(2), cgroups=True, conf=SETTINGS)
    # The stand-in locks a GPU by its number, and here every job has a GPU 0.
    cluster.env["STANDIN_GPU_POOL"] = ""
    return cluster


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """Shows a failure at once: the run is long, and a guest that is ended prints no summary."""
    if report.failed:
        print("", report.longreprtext, *(text for _, text in report.sections), sep="\n", flush=True)
