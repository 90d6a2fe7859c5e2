"""Real pyxis and Enroot, from the copy that SLURM_VLLM_PYXIS names."""

import re

import pytest

from containers import runtimes
from containers.helpers import assert_served_from_script, prepare
from harness.serving import complete
from job_scripts.helpers import OVER_RAY, TWO_NODES, answers, assert_taken_over, submit

pytestmark = pytest.mark.containers


@pytest.fixture(params=[False, True], ids=["after ours", "before ours"])
def either(request, make_cluster):
    return prepare(runtimes.pyxis(make_cluster, first=request.param))


@pytest.fixture
def cluster(make_cluster):
    return prepare(runtimes.pyxis(make_cluster))


def containers(cluster):
    return {
        node: names
        for node in cluster.nodes
        if (names := [each.name for each in cluster.tmp(node).glob("enroot/DATA_HOME/enroot/*")])
    }


def test_a_batch_script_in_a_container(either):
    header = f"#SBATCH {either.env['PYXIS']}\n"
    script = (either.work / "serve.sh").read_text().replace("\n", f"\n{header}", 1)
    assert_served_from_script(either.submit(script, *TWO_NODES))
    assert not containers(either)


def test_a_batch_script_keeps_its_name_variables_signals_and_status(cluster):
    script = """
        trap 'echo warned; kill $!; exit 5' USR1
        sleep 600 &
        echo "${0##*/} $1 $PWD $PATH $OWN $CUDA_VISIBLE_DEVICES ${SLURM_STEP_ID:-no step} $(id -u)"
        wait
        """
    options = [*cluster.env["PYXIS"].split(), "--container-workdir", "/mnt", "--gres=gpu:1"]
    options.append("--container-remap-root")
    jobs = [
        cluster.submit(script, *options, *more, "-w", node, args=("a b",), env={"OWN": "x\ny"})
        for node, more in [("n1", ()), ("n2", ("--vllm-tp=2",))]
    ]
    for job in jobs:
        job.wait_for_output("x\ny .* 0\n")
        job.cancel("--batch", "--signal=USR1")
    control, job = jobs
    assert (control.wait(), job.wait()) == (5, 5)
    assert control.output().startswith("slurm_script a b /mnt /opt/engine/bin:/usr/bin x\ny 0 ")
    assert job.output().startswith(control.output())


def test_a_service_that_starts_first_runs_in_the_batch_scripts_image(cluster):
    options = (*cluster.env["PYXIS"].split(), *TWO_NODES, "--vllm-model=m")
    job = cluster.submit('echo "at $OPENAI_BASE_URL, with $(type -p vllm)"', *options)
    assert job.wait() == 0
    assert re.search("at http://.*, with /opt/engine/bin/vllm", job.output())
    assert [each["host"] for each in cluster.records()] == job.nodes


def test_a_server_in_each_task_of_a_step_is_one_service(either):
    script = "srun -N2 $PYXIS vllm serve m & $ASK; slurm-vllm stop; wait $!"
    job = submit(either, script, ("-N2", *TWO_NODES))
    assert_taken_over(job)
    assert [each["host"] for each in either.records()] == job.nodes
    assert not containers(either)


def test_a_step_on_another_node_serves_there(cluster):
    script = "srun -N1 -n1 -w n2 $PYXIS bash -c 'vllm serve m' & wait"
    job = cluster.submit(script, "-N2", "--gres=gpu:2", "--vllm-instances=2")
    job.wait_for_output(f"ready at http://{cluster.address('n2')}:8000")
    assert {each["host"] for each in cluster.records()} == {"n2"}
    job.cancel()


def test_an_entry_point_and_a_work_directory_hold_on_every_node(cluster):
    entry = cluster.write("entry", 'export FROM_ENTRY=yes; exec "$@"')
    options = f"--container-mounts={cluster.work}:/mnt,{entry}:/etc/rc --container-entrypoint"
    step = f"srun --container-image=$IMAGE {options} --container-workdir=/mnt vllm serve m"
    job = submit(cluster, f"{step} & $ASK; slurm-vllm stop; wait $!")
    assert_taken_over(job)
    seen = [(each["cwd"], each["env"]["FROM_ENTRY"]) for each in cluster.records()]
    assert seen == [("/mnt", "yes")] * 2


def test_srun_outside_a_job(cluster):
    options = [*cluster.env["PYXIS"].split(), "--container-entrypoint", *TWO_NODES]
    srun = cluster.start("srun", *options, "vllm", "serve", "m")
    ask = cluster.run("python3", "ask.py", env={"URL": "http://n1:8000"})
    assert answers(ask.stdout) == ["n2"]
    cluster.run("slurm-vllm", "stop", cluster.slurm("squeue", "-ho", "%i").strip())
    assert srun.wait() == 0


def test_ray_in_a_named_container_that_an_earlier_step_made(cluster):
    script = """
        srun $PYXIS --container-name=own true
        srun --container-name=own --container-mounts=$PWD:/mnt vllm serve m &
        $ASK; slurm-vllm stop; wait $!
        """
    job = submit(cluster, script, OVER_RAY, env={"RANK": "0"})
    assert job.wait() == 0
    assert answers(job.output()) == [" ".join(job.nodes)]
    assert containers(cluster) == {"n1": ["pyxis_own"]}


def test_a_package_in_the_writable_layer_is_named(cluster):
    site = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    cluster.write("install.sh", f"#!/bin/bash\nmkdir {site}/extra-1.dist-info; vllm serve m")
    job = submit(cluster, "srun $PYXIS --container-writable /mnt/install.sh")
    assert job.wait() == 1
    job.wait_for_output("extra-1.dist-info is in the script's pyxis container.*into the image")


def test_a_warning_for_steps_does_not_reach_the_engines(cluster):
    script = "trap '' USR1; srun $PYXIS vllm serve m"
    job = submit(cluster, script)
    job.wait_for_output("slurm-vllm: ready")
    job.cancel("--signal=USR1")
    assert complete(cluster, job, 1, model="m")["hosts"] == [job.nodes[1]]
    cluster.run("slurm-vllm", "stop", str(job.id))
    assert job.wait() == 0


def test_steps_that_are_no_service_run_as_written(cluster):
    script = """
        srun -N2 $PYXIS bash -c 'echo "task $SLURM_PROCID of $DP_SIZE: $PYTHONPATH."' | sort
        srun $PYXIS bash -c 'echo "task $SLURM_PROCID of $DP_SIZE: $PYTHONPATH."' | sort
        srun -N1 -n1 $PYXIS --container-unshare=net vllm serve m; echo "status $?"
        """
    job = submit(cluster, script, ("-N2", *TWO_NODES))
    job.wait()
    assert job.output().startswith("task 0 of 2: .\ntask 1 of 2: .\n" * 2)
    assert re.search("drop `net` from --container-unshare(.*\n)*status 1", job.output())


def test_a_cancelled_script_can_use_its_server_in_its_trap(cluster):
    script = "trap 'python3 /mnt/ask.py; exit 0' TERM; vllm serve m & wait"
    exported = ",".join(name for name in cluster.env if name.startswith(("XDG_", "PATH")))
    options = (*cluster.env["PYXIS"].split(), *TWO_NODES, f"--export={exported}")
    job = cluster.sbatch(*options, "--wrap", script)
    job.wait_for_output("slurm-vllm: ready")
    job.cancel("--batch", "--signal=TERM")
    assert job.wait() == 0
    assert answers(job.output()) == [job.nodes[1]]
    assert not containers(cluster)
