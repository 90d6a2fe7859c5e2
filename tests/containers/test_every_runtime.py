"""What holds in every runtime. Shifter's is a stand-in."""

import re

import pytest

from containers import runtimes
from containers.helpers import assert_served_from_script, prepare
from job_scripts.helpers import TWO_NODES, submit

pytestmark = pytest.mark.containers


@pytest.fixture(params=["apptainer", "charliecloud", "podman", "pyxis", "shifter"])
def cluster(request, make_cluster):
    cluster = prepare(getattr(runtimes, request.param)(make_cluster))
    if request.param == "shifter":
        # With no library, a script that replaces PYTHONPATH would lose the hook.
        script = (cluster.work / "serve.sh").read_text()
        cluster.write("serve.sh", script.replace("=/own", "=/own:$PYTHONPATH"))
    return cluster


def test_a_script_inside_has_one_server_on_all_nodes(cluster):
    assert_served_from_script(submit(cluster, "$RUN /mnt/serve.sh"))


@pytest.mark.parametrize("cluster", ["apptainer", "podman", "pyxis"], indirect=True)
def test_an_extra_job_runs_a_copy_of_the_homes_container(cluster):
    options = ("--vllm-instances=0-1", "--vllm-extra-jobs=-w n2", "-w", "n1")
    job = submit(cluster, "$RUN env RANK=0 /mnt/serve.sh", options)
    assert job.wait() == 0
    assert "answered by n2" in job.output() and "status 0" in job.output()


def test_a_container_with_no_server_runs_as_it_would_have(cluster):
    script = """
        greet() { echo "a function"; }; export -f greet
        inside='greet 2>&1; printf "%s|" "$@" "$PWD" $SLURM_JOB_NAME; exit 7'
        $RUN bash -c "$inside" name 'a b' '' '$c'
        echo "status $?"
        $RUN python3 -c 'import sys; print(sys.path)'
        [[ $RUN != podman* ]] || podman system migrate  # ends the process that Podman keeps
        """
    control = submit(cluster, script, ("-Jown", "-w", "n1"))
    job = submit(cluster, script, ("-Jown", "-w", "n2", "--vllm-tp=1"))
    assert (control.wait(), job.wait()) == (0, 0)
    assert "a b||$c|" in control.output()
    ours = re.compile("slurm-vllm: WARNING: the job had --vllm options, but no .*\n.*\n")
    assert ours.sub("", job.output()) == control.output().replace("n1: task", "n2: task")


@pytest.mark.parametrize("cluster", ["apptainer", "podman", "pyxis"], indirect=True)
def test_a_failure_is_the_servers_status_and_ends_a_script_that_only_polls(cluster):
    script = """
        $RUN bash -c '
          vllm serve m --no-such-flag; echo "status $?"
          until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.2; done'
        """
    job = submit(cluster, script, (*TWO_NODES, "--vllm-script-timeout=2s"))
    assert job.wait() == 1
    assert "status 2" in job.output()
    for node in job.nodes:
        assert not list(cluster.tmp(node).glob("podman/storage/vfs-containers/*/userdata"))


@pytest.mark.parametrize("cluster", ["charliecloud"], indirect=True)
def test_a_read_only_image_whose_tmp_is_not_the_hosts(cluster):
    script = "mkdir own; export TMPDIR=$PWD/own; $RUN /mnt/serve.sh"
    assert_served_from_script(submit(cluster, script))
    assert not list((cluster.work / "own").iterdir())
