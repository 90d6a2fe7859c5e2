"""Real Apptainer."""

import os
import re
import signal
import subprocess
from collections import Counter

import pytest

from containers.helpers import prepare
from harness import wait_until
from harness.serving import ONE_GPU_EACH, complete, kill_server, model_folder
from job_scripts.helpers import (
    ASK_AND_STOP,
    OVER_RAY,
    TWO_NODES,
    answers,
    ask_from_outside,
    assert_taken_over,
    submit,
)

KEY = "-H 'Authorization: Bearer hunter2'"


@pytest.fixture
def cluster(make_cluster, apptainer):
    """With no vLLM on the hosts. The work folder is bound, as a site binds its shared storage."""
    cluster = make_cluster(engine=False)
    cluster.activate(apptainer.prefix)
    cluster.env.update(IMAGE=str(apptainer.image), APPTAINER_BINDPATH=str(cluster.work))
    cluster.env["APPTAINERENV_STANDIN_RECORD"] = cluster.env["STANDIN_RECORD"]
    return prepare(cluster)


def assert_in_containers(cluster, hosts, kind="vllm"):
    records = cluster.records(kind)
    assert [each["host"] for each in records] == hosts
    assert all("APPTAINER_CONTAINER" in each["env"] for each in records)
    assert not any("LD_PRELOAD" in each["env"] for each in records)


@pytest.mark.parametrize(
    "command",
    [
        "singularity -q exec -C $IMAGE python3 -m vllm.entrypoints.openai.api_server --model m",
        "apptainer run --compat $IMAGE --model m",
        "apptainer exec -B $PWD:/tmp $IMAGE bash -s <<<'M=m; exec vllm serve $M'",
        "slurm-vllm serve -- apptainer run $IMAGE m",
        "cp -r $IMAGE own; mkdir -p own/$PWD own/$HOME; touch own/etc/localtime; "
        "apptainer exec --writable own vllm serve m",
    ],
    ids=["singularity containall", "run script", "bash -s", "serve", "writable"],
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


def test_a_shell_with_pipes_redirections_and_variables(cluster):
    script = f"""
        apptainer exec $IMAGE bash -c '
          source /opt/engine/bin/activate
          export VLLM_API_KEY=hunter2; M=m
          LATE="a b" vllm serve $M --port $((4000 * 2)) 2>&1 | tee server.log
        ' &
        $ASK m {KEY}
        slurm-vllm url --wait
        pkill -f '^[^ ]*python.* serve m --port 8000$'; wait $!
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    assert_in_containers(cluster, job.nodes)
    for record in cluster.records():
        assert (record["env"]["VIRTUAL_ENV"], record["env"]["LATE"]) == ("/opt/engine", "a b")
    assert "Application startup complete" in (cluster.work / "server.log").read_text()
    assert "hunter2" not in job.output() + "".join(job.logs().values())


def test_instances(cluster):
    script = """
        apptainer instance run $IMAGE first m --port 8000
        $ASK; slurm-vllm url --wait; apptainer instance stop first
        apptainer instance start $IMAGE second
        apptainer exec instance://second vllm serve m & $ASK; slurm-vllm stop; wait $!
        apptainer instance stop second
        """
    assert_taken_over(submit(cluster, script), times=2)


def test_a_sites_wrapper_starts_its_image_once_more_on_each_node(cluster):
    cluster.write("count.sh", f"hostname >>{cluster.work}/starts")
    counting = "-B count.sh:/.singularity.d/env/95-count.sh"
    cluster.write("site/bin/vllm", f'#!/bin/sh\nexec apptainer exec {counting} $IMAGE vllm "$@"')
    cluster.activate(cluster.work / "site")
    options = ("--vllm-tp=4", "--vllm-instances=4", "--vllm-layout=replicas")
    job = submit(cluster, "vllm serve m", options)
    job.wait_for_output("all 4 replicas are serving")
    kill_server(job, job.nodes[1])
    wait_until(lambda: len(cluster.records()) == 6, "the two replicas to start again")
    cluster.run("slurm-vllm", "stop", str(job.id))
    assert job.wait() == 0
    starts = Counter((cluster.work / "starts").read_text().split())
    assert starts == {job.nodes[0]: 2, job.nodes[1]: 1}


def test_a_killed_server_frees_its_nodes_for_the_next(cluster):
    inside = "vllm serve m & python3 ask.py; kill -9 $!; wait $!; echo status $?"
    job = submit(cluster, f"apptainer exec $IMAGE bash -c '{inside}; {inside}'")
    job.wait()
    assert answers(job.output()) == [job.nodes[1]] * 2
    assert job.output().count("status 137") == 2


def test_a_service_that_starts_first(cluster):
    command = f"--vllm-command=apptainer exec {cluster.env['IMAGE']} vllm"
    job = submit(cluster, "echo at $OPENAI_BASE_URL", (*TWO_NODES, "--vllm-model=m", command))
    assert job.wait() == 0
    assert "at http://" in job.output()
    assert "WARNING" not in job.output()
    assert_in_containers(cluster, job.nodes)


def test_in_the_shell_of_salloc(cluster):
    script = "apptainer exec $IMAGE vllm serve m & python3 ask.py; kill $!; wait $!"
    assert answers(cluster.run("salloc", *TWO_NODES, "bash", "-c", script).stdout) == ["n2"]


@pytest.mark.parametrize(
    ("command", "error"),
    [
        (
            "--writable-tmpfs $(cp -r $IMAGE own; echo own) bash -c 'cd /opt/engine/lib/*/*/vllm; "
            "echo >>logger.py; vllm serve m'",
            "/vllm is in the script's Apptainer container, but is missing or different.*the image",
        ),
        (
            "-C $IMAGE bash -c 'echo a >/tmp/t.jinja; vllm serve m --chat-template /tmp/t.jinja'",
            "/tmp/t.jinja is in the script's Apptainer container",
        ),
        ("-C $IMAGE vllm serve m --uds /tmp/s", "only the script's own Apptainer container can"),
        (
            "--net --network none $IMAGE vllm serve m",
            "Apptainer container has a private network.*drop --net",
        ),
    ],
    ids=["patched package", "private file", "private socket", "private network"],
)
def test_what_cannot_be_copied_is_named(cluster, command, error):
    job = submit(cluster, f"apptainer exec {command}")
    assert job.wait() == 1
    assert re.search(error, job.output())
    assert not cluster.records()


def test_ray_runs_inside_the_container(cluster):
    script = f"apptainer exec --cleanenv $IMAGE vllm serve m & {ASK_AND_STOP}"
    job = submit(cluster, script, OVER_RAY, env={"RANK": "0"})
    assert job.wait() == 0
    assert answers(job.output()) == [" ".join(job.nodes)]
    assert_in_containers(cluster, job.nodes, "ray")


def test_an_instance_spans_nodes_without_ray(cluster):
    options = ("--vllm-tp=8", "--vllm-pp=2", "--vllm-backend=mp")
    script = f"apptainer exec --contain $IMAGE vllm serve m & {ASK_AND_STOP}"
    job = submit(cluster, script, options, env={"RANK": "0"})
    assert job.wait() == 0
    assert answers(job.output()) == [" ".join(job.nodes)]
    assert_in_containers(cluster, job.nodes)


def test_under_srun_there_is_one_service(cluster):
    script = "srun -N2 apptainer exec $IMAGE vllm serve m & $ASK; slurm-vllm stop; wait $!"
    job = submit(cluster, script)
    assert_taken_over(job)
    assert_in_containers(cluster, job.nodes)


def test_under_srun_a_script_inside_gives_one_service(cluster):
    cluster.write("inner.sh", "#!/bin/sh\nexec vllm serve m")
    script = "srun singularity exec $IMAGE ./inner.sh & $ASK; slurm-vllm stop; wait $!"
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


@pytest.mark.parametrize(
    ("timeout", "command", "error"),
    [("5m", "true", "has ended .* and started no server"), ("4s", "sleep 60", "no server in 4")],
    ids=["ends", "hangs"],
)
def test_serve_names_a_container_that_starts_no_server(cluster, timeout, command, error):
    script = f"slurm-vllm serve --timeout {timeout} -- apptainer exec $IMAGE {command}"
    job = submit(cluster, script, ("--gres=gpu:1",))
    assert job.wait() == 1
    assert re.search(error, job.output())


def test_two_servers_in_one_container_keep_their_pins_and_their_bytes(cluster):
    cluster.write("a b é/s.yaml", "\ufeffport: 8001\r\nmodel: m\r\n")
    inside = r"""
        export ODD=$'\xff\n'; cd 'a b é'
        CUDA_VISIBLE_DEVICES=0,1 vllm serve m & first=$!
        CUDA_VISIBLE_DEVICES=2,3 vllm serve --config s.yaml &
        python3 ../ask.py; URL=http://localhost:8001 python3 ../ask.py
        kill $first $!; wait $first $!
        """
    cluster.write("inside.sh", inside)
    options = ("--gres=gpu:4", "--vllm-instances=2")
    assert submit(cluster, "apptainer exec $IMAGE bash inside.sh", options).wait() == 0
    variables = [each["env"] for each in cluster.records()]
    assert sorted(each["CUDA_VISIBLE_DEVICES"] for each in variables) == ["0,1", "2,3"]
    assert {os.fsencode(each["ODD"]) for each in variables} == {b"\xff\n"}


def test_a_container_that_outlives_a_warning_can_still_start_a_server(cluster):
    inside = "trap 'go=1' TERM; echo up; until [ $go ]; do sleep 0.1; done; exec vllm serve m"
    cluster.write("inside.sh", inside)
    job = submit(cluster, "apptainer exec $IMAGE bash inside.sh")
    job.wait_for_output("up")
    job.signal("^slurm-relay", signal.SIGTERM, job.nodes[0])
    job.signal("^\\S*bash inside.sh", signal.SIGTERM, job.nodes[0])
    ask_from_outside(job)
    assert job.wait() == 0
