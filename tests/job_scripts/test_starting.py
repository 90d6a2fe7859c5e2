"""Every way in which a job script starts its server is taken over."""

import pytest

from harness.job import QUICK_REQUEUE
from harness.paths import CACHE
from job_scripts.helpers import (
    ASK_AND_STOP,
    TWO_NODES,
    answers,
    ask_from_outside,
    assert_taken_over,
    prepare,
    submit,
)

API_SERVER = "vllm.entrypoints.openai.api_server"
WAYS = [
    "vllm serve m",
    "$VENV/bin/vllm serve m",
    "$VENV/bin/python -u $VENV/bin/vllm serve m",
    f"python -m {API_SERVER} --model m",
    "python3 -X utf8 -mvllm.entrypoints.cli.main serve m",
    "python $VENV/lib/*/site-packages/vllm/entrypoints/openai/api_server.py --model=m",
    "nohup vllm serve m >server.log 2>&1",
    "timeout 600 env A=b nice vllm serve m",
]
NETS = {
    "both hooks": "",
    "PYTHONPATH overwritten": "export PYTHONPATH=$PWD",
    "LD_PRELOAD cleared": "unset LD_PRELOAD",
}


@pytest.mark.parametrize("change", NETS.values(), ids=NETS)
def test_each_hook_catches_every_spelling_of_the_command(cluster, standin, change):
    ways = WAYS if change else WAYS[:1]
    script = "\n".join(["set -e", change, *(f"{way} & {ASK_AND_STOP}" for way in ways)])
    job = submit(cluster, script, env={"VENV": str(standin())})
    job.wait(timeout=180)
    assert_taken_over(job, len(ways))


def test_a_python_that_ignores_pythonpath(cluster):
    assert_taken_over(submit(cluster, f"python -I -m {API_SERVER} --model m & {ASK_AND_STOP}"))


def test_a_venv_activated_in_a_posix_script_reaches_every_rank(make_cluster, standin):
    cluster = make_cluster(engine=False)
    script = f"""
        #!/bin/sh
        . {standin()}/bin/activate
        mkdir run && cd run
        export LATE='set in the script'
        vllm serve m & {ASK_AND_STOP}
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    assert [each["host"] for each in cluster.records()] == job.nodes
    for record in cluster.records():
        assert record["cwd"] == str(cluster.work / "run")
        assert record["env"]["VIRTUAL_ENV"] == str(standin())
        assert record["env"]["LATE"] == "set in the script"
        assert not {"PYTHONPATH", "LD_PRELOAD"} & record["env"].keys()


def test_conda_run_and_conda_activate(make_cluster, standin):
    cluster = make_cluster(engine=False)
    # As conda: a Python program that starts the rest in the environment, and a shell function.
    cluster.write(
        "conda",
        f"""
        #!/usr/bin/python3
        import os, subprocess, sys
        os.environ.update(CONDA_PREFIX="{standin()}", PATH="{standin()}/bin:" + os.environ["PATH"])
        sys.exit(subprocess.run(sys.argv[4:], capture_output=True).returncode)
        """,
    )
    script = f"""
        ./conda run -n serving vllm serve m &
        $ASK; slurm-vllm stop; wait
        conda() {{ export CONDA_PREFIX={standin()} PATH={standin()}/bin:$PATH PYTHONPATH=; }}
        conda activate serving
        vllm serve m & {ASK_AND_STOP}
        """
    assert_taken_over(submit(cluster, script), 2)
    assert [each["env"]["CONDA_PREFIX"] for each in cluster.records()] == [str(standin())] * 4


def test_module_purge_and_then_a_path(cluster, standin):
    script = f"""
        module() {{ unset PYTHONPATH LD_LIBRARY_PATH; export PATH=/nowhere; }}
        module purge
        {standin()}/bin/vllm serve m & {ASK_AND_STOP}
        """
    assert_taken_over(submit(cluster, script))


@pytest.mark.skipif(not (CACHE / "tools/bin/uv").exists(), reason="uv is not installed here")
def test_uv_run(make_cluster, standin):
    cluster = make_cluster(engine=False)
    uv = f"{CACHE}/tools/bin/uv run --no-project --offline --no-cache --python {standin()}"
    assert_taken_over(submit(cluster, f"{uv} vllm serve m & {ASK_AND_STOP}"))


def test_a_child_script_and_a_python_parent(cluster):
    cluster.write("serve.sh", 'exec vllm serve "$@"')
    cluster.write(
        "driver.py",
        """
        import os, subprocess
        server = subprocess.Popen(["vllm", "serve", "m"], start_new_session=True)
        subprocess.run([os.environ["ASK"]])
        server.terminate()
        raise SystemExit(server.wait())
        """,
    )
    script = f"set -e; bash serve.sh m & {ASK_AND_STOP}; python driver.py"
    assert_taken_over(submit(cluster, script), 2)


@pytest.mark.parametrize(
    "script",
    ["exec vllm serve m", "srun vllm serve m", "srun -N2 --ntasks-per-node=2 vllm serve m"],
)
def test_in_the_foreground_there_is_one_service(cluster, script):
    job = submit(cluster, script)
    ask_from_outside(job)
    assert job.wait() == 0
    assert [each["host"] for each in cluster.records()] == job.nodes
    assert "WARNING: " not in job.output()


def test_a_child_script_under_srun_in_a_one_node_script(cluster):
    cluster.write("serve.sh", f"vllm serve m & {ASK_AND_STOP}")
    assert_taken_over(submit(cluster, "#SBATCH -N1 -n1 --gres=gpu:8\nsrun bash serve.sh"))


def test_wrap_and_standard_input(cluster):
    prepare(cluster)
    script = f"vllm serve m & {ASK_AND_STOP}"
    wrapped = cluster.sbatch(*TWO_NODES, "--wrap", script)
    piped = cluster.sbatch(input=f"#!/bin/bash\n#SBATCH {' '.join(TWO_NODES)}\n{script}\n")
    assert_taken_over(wrapped)
    assert_taken_over(piped)


def test_export_none(cluster, standin):
    script = f"ASK=./ask; {standin()}/bin/vllm serve m & {ASK_AND_STOP}"
    assert_taken_over(submit(cluster, script, (*TWO_NODES, "--export=NONE")))


def test_array_elements_on_the_same_nodes_keep_apart(cluster):
    script = """
        #SBATCH --array=0-1 --nodes=2 --nodelist=n1,n2 --gres=gpu:1
        port=$((9000 + SLURM_ARRAY_TASK_ID))
        vllm serve m --port $port &
        URL=http://localhost:$port $ASK
        touch up-$port
        until [ -e up-9000 ] && [ -e up-9001 ]; do sleep 0.1; done
        kill $!; wait $!
        """
    job = submit(cluster, script, ("--vllm-tp=1", "--vllm-instances=2"))
    assert job.wait() == 0
    assert answers(job.output()) == ["n2", "n2"]
    heads = [each["args"] for each in cluster.records() if each["host"] == "n1"]
    assert len({each["data_parallel_rpc_port"] for each in heads}) == 2
    logs = [file.name for file in cluster.work.glob("*.vllm/*.log")]
    assert len(set(logs)) == 4


def test_a_requeued_job_is_taken_over_again(make_cluster):
    cluster = make_cluster(conf=[QUICK_REQUEUE])
    script = """
        vllm serve m &
        $ASK
        [ -z "$SLURM_RESTART_COUNT" ] || kill $!
        wait $!
        """
    job = submit(cluster, script, (*TWO_NODES, "--requeue", "--open-mode=append"))
    job.wait_for_output("^answered by")
    job.requeue(lambda: len(answers(job.output())) == 2)
    assert job.wait() == 0
    assert len(cluster.records()) == 4


@pytest.mark.parametrize("interactive_step", [False, True], ids=["login node", "interactive step"])
def test_a_server_in_the_shell_of_salloc(make_cluster, interactive_step):
    lines = [
        "LaunchParameters=use_interactive_step",
        'InteractiveStepOptions="--interactive --preserve-env /bin/bash"',
    ]
    cluster = make_cluster(conf=lines) if interactive_step else make_cluster()
    prepare(cluster)
    typed = f"vllm serve m & {ASK_AND_STOP}; exit\n"
    done = cluster.run("salloc", *TWO_NODES, input=typed, env={"SHELL": "/bin/bash"})
    assert answers(done.stdout) == [cluster.records()[1]["host"]]


def test_other_python_programs_behave_as_without_the_options(cluster):
    cluster.write("own/sitecustomize.py", "import builtins; builtins.customised = __file__")
    cluster.write(
        "show.py",
        """
        import builtins, sys, sitecustomize
        print(builtins.customised, sitecustomize.__file__, sys.argv, sys.path, sys.stdin.read())
        sys.exit(3)
        """,
    )
    script = r"""
        exec >$1 2>&1
        echo in | python show.py plain; echo $?
        echo in | python show.py vllm serve '' $'\xff'; echo $?
        python -c 'import sys; print(sys.argv, sys.flags)' -m vllm.entrypoints.openai.api_server
        vllm --version
        vllm serve --help | head -1
        ulimit -Sn; umask; grep -E '^Sig(Ign|Blk)' /proc/self/status
        """
    env = {"PYTHONPATH": str(cluster.work / "own"), "PYTHONIOENCODING": "utf-8:backslashreplace"}
    plain = cluster.submit(script, args=("plain.txt",), env=env)
    wrapped = cluster.submit(script, *TWO_NODES, args=("wrapped.txt",), env=env)
    assert (plain.wait(), wrapped.wait()) == (0, 0)
    expected = (cluster.work / "plain.txt").read_text()
    assert expected.count("own/sitecustomize.py") == 4
    assert (cluster.work / "wrapped.txt").read_text() == expected
