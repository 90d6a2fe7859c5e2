"""Servers in containers: real Apptainer, and a plugin that has only pyxis's name and option."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import Refused
from harness.paths import CACHE
from harness.serving import ONE_GPU_EACH, complete, model_folder
from job_scripts.helpers import (
    ASK_AND_STOP,
    OVER_RAY,
    TWO_NODES,
    answers,
    assert_taken_over,
    submit,
)

KEY = "-H 'Authorization: Bearer hunter2'"
PYXIS = """
#include <slurm/spank.h>
SPANK_PLUGIN(pyxis, 1)
static struct spank_option image = {"container-image", "IMAGE", "the image", 1, 0, 0};
int slurm_spank_init(spank_t spank, int count, char **words) {
  return spank_option_register(spank, &image);
}
"""


@pytest.fixture(scope="module")
def image(apptainer):
    """The harness's image, with the file after which Apptainer applies --env and its like."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        subprocess.run(["cp", "-al", f"{apptainer.image}/.", folder], check=True)
        Path(folder, ".singularity.d/env/99-base.sh").touch()
        yield folder


@pytest.fixture
def cluster(make_cluster, apptainer, image):
    """With no vLLM on the hosts. The work folder is bound, as a site binds its shared storage."""
    cluster = make_cluster(engine=False)
    cluster.activate(apptainer.prefix)
    cluster.env.update(IMAGE=image, APPTAINER_BINDPATH=str(cluster.work))
    cluster.env["APPTAINERENV_STANDIN_RECORD"] = cluster.env["STANDIN_RECORD"]
    return cluster


def assert_in_containers(cluster, hosts, kind="vllm"):
    records = cluster.records(kind)
    assert [each["host"] for each in records] == hosts
    assert all("APPTAINER_CONTAINER" in each["env"] for each in records)
    assert not any("LD_PRELOAD" in each["env"] for each in records)


@pytest.mark.parametrize(
    "command",
    [
        "apptainer exec $IMAGE vllm serve m",
        "singularity -q exec -C $IMAGE python3 -m vllm.entrypoints.openai.api_server --model m",
        "apptainer run $IMAGE --model m",
        "apptainer exec $IMAGE bash -c 'vllm serve m'",
    ],
    ids=["exec", "singularity containall", "run script", "bash -c"],
)
def test_the_image_runs_on_every_node(cluster, command):
    job = submit(cluster, f"{command} & {ASK_AND_STOP}")
    assert_taken_over(job)
    assert_in_containers(cluster, job.nodes)
    assert "cannot be preloaded" not in job.output()


def test_cleanenv_with_binds_and_variables(cluster):
    cluster.allow_in_tmp("own")
    cluster.write("conf/s.yaml", "port: 9100\ntensor-parallel-size: 2\nchat-template: /mnt/t.jinja")
    script = f"""
        mkdir /tmp/own; echo '{{{{ a }}}}' >/tmp/own/t.jinja
        echo 'VLLM_API_KEY="hunter2"' >/tmp/own/variables
        export HIDDEN=yes
        apptainer exec -eB conf:/srv:ro --mount type=bind,src=/tmp/own,dst=/mnt --env A=b \\
          --env-file /tmp/own/variables $IMAGE vllm serve m --config /srv/s.yaml &
        URL=http://localhost:9100 $ASK m {KEY}
        slurm-vllm url --wait
        srun -N1 -n1 -w n2 sh -c 'cat /tmp/slurm-copies-*/*/t.jinja'
        kill $!; wait $!
        """
    job = submit(cluster, script, ("-N2", *TWO_NODES))
    assert_taken_over(job)
    assert_in_containers(cluster, job.nodes)
    assert job.output().count("{{ a }}") == 1
    assert not (cluster.tmp(job.nodes[1]) / "own").exists()
    for record in cluster.records():
        assert (record["env"]["A"], record["env"].get("HIDDEN")) == ("b", None)
        assert record["env"]["CUDA_VISIBLE_DEVICES"] == "0,1,2,3,4,5,6,7"
        assert record["args"]["tensor_parallel_size"] == 8


def test_a_shell_that_sets_up_before_it_serves(cluster):
    script = f"""
        apptainer exec $IMAGE bash -c "
          source /opt/engine/bin/activate  # it's the image's own
          export VLLM_API_KEY=hunter2 && LATE=yes vllm serve m \\
            --override-generation-config '{{\\"a\\": \\"b; c\\"}}'
        " &
        $ASK m {KEY}
        slurm-vllm url --wait
        kill $!; wait $!
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    assert_in_containers(cluster, job.nodes)
    for record in cluster.records():
        assert (record["env"]["VIRTUAL_ENV"], record["env"]["LATE"]) == ("/opt/engine", "yes")
        assert '{"a": "b; c"}' in record["argv"]
    assert "hunter2" not in job.output() + "".join(job.logs().values())


def test_ray_runs_inside_the_container(cluster):
    script = f"apptainer exec --cleanenv $IMAGE vllm serve m & {ASK_AND_STOP}"
    job = submit(cluster, script, OVER_RAY, env={"RANK": "0"})
    assert job.wait() == 0
    assert answers(job.output()) == [" ".join(job.nodes)]
    assert_in_containers(cluster, job.nodes, "ray")


def test_under_srun_there_is_one_service(cluster):
    script = "srun -N2 apptainer exec $IMAGE vllm serve m & $ASK; slurm-vllm stop; wait $!"
    job = submit(cluster, script)
    assert_taken_over(job)
    assert_in_containers(cluster, job.nodes)


def test_under_srun_a_run_script_gives_one_service(cluster):
    script = "srun apptainer run $IMAGE --model m & $ASK; slurm-vllm stop; wait $!"
    job = submit(cluster, script)
    assert_taken_over(job)
    assert_in_containers(cluster, job.nodes)


def test_an_image_file_on_the_scripts_node_is_copied(cluster, apptainer):
    cluster.allow_in_tmp("engine.sif")
    path = f"{apptainer.prefix}/bin:{os.environ['PATH']}"
    build = ["apptainer", "build", "--mksquashfs-args=-noD -noF", "engine.sif", apptainer.image]
    subprocess.run(build, cwd=cluster.work, env={"PATH": path}, check=True, capture_output=True)
    # Unpacked, as the sandbox's users can mount nothing.
    script = f"""
        cp engine.sif /tmp
        apptainer run --unsquash /tmp/engine.sif --model m & {ASK_AND_STOP}
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    assert re.search(f"copying /tmp/engine.sif .* to {job.nodes[1]}", job.output())
    assert not (cluster.tmp(job.nodes[1]) / "engine.sif").exists()


def test_a_model_on_one_node_is_reloaded_inside_containers(cluster):
    cluster.allow_in_tmp("own")
    for mark in ("v1", "v2"):
        model_folder(cluster, mark, mark.encode())
    script = """
        mkdir /tmp/own; cp -r v1 /tmp/own/m
        apptainer exec -C -B /tmp/own:/mnt --env VLLM_SERVER_DEV_MODE=1 $IMAGE vllm serve /mnt/m
        """
    job = submit(cluster, script, (*ONE_GPU_EACH, "--vllm-instances=2"))
    job.wait_for_output("slurm-vllm: ready")
    assert [file.is_symlink() for file in cluster.tmp("n1").glob("slurm-copies-*/*/m/*")] == [
        True
    ] * 2
    cluster.run("cp", "v2/model.safetensors", "/tmp/own/m", host="n1")
    reload = {"method": "reload_weights"}
    assert cluster.http("http://localhost:8000/collective_rpc", reload, "n1").status == 200
    answers = [complete(cluster, job, rank, model="/mnt/m") for rank in (0, 1)]
    assert [(each["hosts"], each["weights"]) for each in answers] == [
        (["n1"], "v2"),
        (["n2"], "v2"),
    ]
    cluster.run("slurm-vllm", "stop", str(job.id))
    job.wait()


def test_a_root_folder_on_one_node_fails_with_the_fix(cluster):
    cluster.allow_in_tmp("root")
    job = submit(cluster, "ln -s $IMAGE /tmp/root; apptainer exec /tmp/root vllm serve m")
    assert job.wait() == 1
    job.wait_for_output("/tmp/root .* on shared storage")
    assert not cluster.records()


def test_a_server_hidden_in_a_script_is_reported_and_the_advice_works(cluster):
    cluster.write("inner.sh", "exec vllm serve m")
    script = f"""
        apptainer exec $IMAGE sh -c 'echo other commands run: $LD_PRELOAD$PYTHONPATH.'
        apptainer exec $IMAGE bash inner.sh &
        until [ -e warned ]; do sleep 0.1; done
        kill $!; wait $!
        slurm-vllm serve -- apptainer exec $IMAGE vllm serve m & {ASK_AND_STOP}
        """
    job = submit(cluster, script)
    job.wait_for_output("WARNING: .*inside a container.*\n.*fix: .*slurm-vllm serve -- apptainer")
    job.wait_for_output("Application startup complete")
    cluster.write("warned", "")
    assert job.wait() == 0
    assert "other commands run: .\n" in job.output()
    assert answers(job.output()) == [job.nodes[1]]


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler is installed here")
def test_pyxis_is_refused_at_submission_and_at_the_step(make_cluster):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        library = f"{folder}/pyxis.so"
        build = ["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"]
        subprocess.run(build, input=PYXIS, text=True, check=True)
        ours = "optional {bin}/spank_vllm.so agent={bin}/slurm-vllm"
        cluster = make_cluster(plugstack=f"optional {library}\n{ours}")
        advice = "run the image with Apptainer"

        for script, typed in [("#SBATCH --container-image=i", ()), ("", ("--container-image=i",))]:
            with pytest.raises(Refused, match=advice):
                cluster.submit(f"{script}\nvllm serve m", *TWO_NODES, *typed)

        script = """
            srun --container-image=i vllm serve m; echo status $?
            srun -N1 --container-image i bash -c 'echo hidden: $DP_SIZE'
            srun -N1 --container-image=i env echo rank: vllm serve m --headless
            """
        job = cluster.submit(script, *TWO_NODES)
        untouched = cluster.submit("srun --container-image=i echo as ever")
        assert (job.wait(), untouched.wait()) == (0, 0)
        assert job.output().count(advice) == 3
        assert "rank: vllm serve m --headless" in job.output()
        assert "status 0" not in job.output()
        assert "hidden: 2" in job.output()
        assert untouched.output() == "as ever\n"
        assert not cluster.records()
