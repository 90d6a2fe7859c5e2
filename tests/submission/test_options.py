"""The options on Slurm's commands: how they are read and refused, and whom they leave alone."""

import re
import shutil

import pytest

from harness import Refused

NAMES = """tp pp instances ep layout backend ray model args port command only nodes iface timeout
    restarts idle-timeout log-dir"""
SIZES = 'echo "sizes $SLURM_VLLM_TP $SLURM_VLLM_PP $DP_SIZE"'
HEADLINE = ("--vllm-tp=2", "--vllm-instances=8")
ASK = 'url=$(slurm-vllm url --wait) && curl -sf -o models.json "${url%/v1}/v1/models"'
MANAGED = (
    'curl -sf -o models.json -H "Authorization: Bearer $OPENAI_API_KEY" $OPENAI_BASE_URL/models'
)
OURS = re.compile(
    r"^(?:\w*_vllm_|SLURM_VLLM_|DP_|\w*HEAD_NODE_IP|PYTHONPATH|LD_PRE|BASH_ENV).*", re.M
)


def refusal(cluster, *command):
    done = cluster.run(*command, check=False)
    assert done.returncode == 1, done
    assert cluster.slurm("squeue", "--noheader") == ""
    return done.stderr


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_help_lists_every_option(cluster, command):
    words = ("slurm-vllm", "help", command) if cluster.aliased else (command, "--help")
    listed = re.findall(r"^\s+--vllm-([a-z-]+)", cluster.run(*words).stdout, re.M)
    assert [name for name in NAMES.split() if name not in listed] == []


def test_sbatch_lines_count_and_the_command_line_beats_them(cluster):
    script = f"""
        #SBATCH --vllm-tp=2 --vllm-ep
        #SBATCH --vllm-instances 3  # a comment
        #SBATCH --vllm-log-dir="my logs"
        {SIZES}
        echo "$SLURM_VLLM_LOG_DIR"
        #SBATCH --vllm-pp=4
    """
    own = cluster.submit(script)
    beaten = cluster.submit(script, "--vllm-tp=4", "--vllm-tp", "1")
    assert (own.wait(), beaten.wait()) == (0, 0)
    assert f"sizes 2 1 3\n{cluster.work}/my logs" in own.output()
    assert "sizes 1 1 3\n" in beaten.output()


def test_every_way_of_giving_a_script_is_sized(cluster):
    text = f"#!/bin/bash\n#SBATCH --vllm-tp=2\n{SIZES} $SLURM_GPUS_ON_NODE $*\n"
    cluster.write("script.sh", text)
    jobs = [
        cluster.sbatch(input=text),
        cluster.sbatch("--job-name", "piped", "-t", "5", "--switches", "1", input=text),
        cluster.sbatch("--vllm-tp=2", "--wrap", f"{SIZES} $SLURM_GPUS_ON_NODE"),
        cluster.sbatch("--parsable", "--", "script.sh"),
    ]
    with_arguments = cluster.sbatch("script.sh", "-N4", "--vllm-tp=8")
    for job in [*jobs, with_arguments]:
        assert job.wait() == 0
    assert [job.output().splitlines()[0] for job in jobs] == ["sizes 2 1 1 2"] * 4
    assert "sizes 2 1 1 2 -N4 --vllm-tp=8\n" in with_arguments.output()


BAD = [
    ("--vllm-tp=0", "whole number from 1"),
    ("--vllm-tp=-2", "whole number"),
    ("--vllm-tp=2.5", "whole number"),
    ("--vllm-pp=99999999999999999999", "whole number"),
    ("--vllm-tp=", "has no value"),
    ("--vllm-tp=$TP", "do not expand variables"),
    ("--vllm-instances=many", "or auto"),
    ("--vllm-layout=ring", "dp or replicas"),
    ("--vllm-backend=mpi", "auto, ray or mp"),
    ("--vllm-port=80", "from 1024"),
    ("--vllm-args=--api-key 'secret", "quote is not closed"),
    ("--vllm-nodes=3-1", "write the range as 1-3"),
    ("--vllm-nodes=n[1", "names or positions"),
    ("--vllm-iface=10.0.0.0/33", "give a network"),
    ("--vllm-iface=10.77.0.1", "10.77.0.1/24"),
    ("--vllm-timeout=soon", "such as 90s"),
    ("--vllm-idle-timeout=0", "above zero"),
    ("--vllm-restarts=-1", "from 0"),
    ("--vllm-log-dir=" + "x" * 20_000, "shorten it"),
    ("--vllm-port=8000", "add --vllm-model"),
    ("--vllm-command=vllm", "needs --vllm-model or --vllm-ray"),
]


def test_a_bad_value_is_refused_with_its_option_and_the_fix(cluster):
    for option, fix in BAD:
        done = cluster.run("sbatch", option, "--wrap=true", check=False)
        assert (done.returncode, done.stdout) == (1, ""), option
        assert option.split("=")[0] in done.stderr and fix in done.stderr
        assert len(done.stderr) < 300 and "secret" not in done.stderr


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_each_command_refuses_bad_values_and_contradictions(cluster, command):
    script = cluster.write("script.sh", "#!/bin/sh\n")
    for options, fix in [
        (["--vllm-tp=x"], "whole number"),
        (["--vllm-ep", "--vllm-layout=replicas"], "drop one"),
        (["--vllm-ray", "--vllm-model=m"], "--vllm-backend=ray"),
        (["--vllm-tp=65536", "--vllm-instances=65536"], "lower one"),
    ]:
        assert fix in refusal(cluster, command, *options, script)


def test_a_bad_value_in_a_script_or_a_step_is_refused(cluster):
    with pytest.raises(Refused, match="--vllm-instances cannot be '\\$N'.*do not expand"):
        cluster.submit("#SBATCH --vllm-instances=$N\ntrue")
    job = cluster.submit("srun --vllm-tp=none touch ran", "--vllm-tp=1")
    assert job.wait() == 1
    assert "--vllm-tp cannot be 'none'" in job.output()
    assert not (cluster.work / "ran").exists()


def test_a_job_without_options_is_as_it_is_without_the_plugin(make_cluster):
    script = """#!/bin/bash
        env | sort
        echo "parent $(cat /proc/$PPID/comm)" descriptors /proc/self/fd/*
        srun -n1 bash -c 'env | sort; echo "parent $(cat /proc/$PPID/comm)"'
    """
    varying = r"(\w*(JOB_?ID|_PID|_PORT|_TIME|PRIO_PROCESS|SLUID))=.*"

    def seen(cluster):
        job = cluster.sbatch("-wn1", "--gres=gpu:2", input=script)
        assert (job.wait(), job.stderr) == (0, "")
        others = [cluster.run(command, "-wn1", "env").stdout for command in ("srun", "salloc")]
        text = "".join([job.output(), *others]).replace(str(cluster.work), "WORK")
        return sorted(re.sub(varying, r"\1", text.replace(str(cluster.sandbox.folder), "")).split())

    assert seen(make_cluster()) == seen(make_cluster(plugin=False))


def test_a_nested_job_inherits_nothing(cluster):
    cluster.write("plain.sh", "#!/bin/bash\nsrun env\n")
    cluster.write("own.sh", f"#!/bin/bash\n#SBATCH --vllm-tp=1\n{SIZES} $SLURM_GPUS_ON_NODE\n")
    submit = "sbatch -W -o $0-plain.txt plain.sh & sbatch -W -o $0-own.txt own.sh; wait"
    options = ["--vllm-tp=2", "--vllm-pp=2", "--vllm-instances=2"]
    job = cluster.submit(f"bash -c '{submit}' batch & srun bash -c '{submit}' step; wait", *options)
    cluster.run("salloc", *options, "bash", "-c", submit, "shell")
    assert job.wait() == 0
    for origin in ("batch", "step", "shell"):
        plain = (cluster.work / f"{origin}-plain.txt").read_text()
        assert "SLURM_JOB_ID=" in plain and OURS.findall(plain) == []
        assert "sizes 1 1 1 1\n" in (cluster.work / f"{origin}-own.txt").read_text()


def servers(cluster):
    """The node of each vLLM process that was started, and whether it is headless."""
    return [(each["host"], "--headless" in each["argv"]) for each in cluster.records()]


@pytest.mark.parametrize(
    "command",
    [
        ["sbatch", "--wait", *HEADLINE, "--wrap", f"vllm serve m & {ASK}"],
        ["sbatch", "--wait", *HEADLINE, "--wrap", f"srun -N1 -n1 sh -c 'vllm serve m & {ASK}'"],
        ["sbatch", "--wait", *HEADLINE, "--wrap", f"srun -N2 vllm serve m & {ASK}"],
        ["salloc", *HEADLINE, "sh", "-c", f"vllm serve m & {ASK}; kill $!; wait"],
        ["srun", *HEADLINE, "--vllm-model=m", "sh", "-c", MANAGED],
        ["sbatch", "--wait", *HEADLINE, "--vllm-model=m", "--wrap", f"srun -N2 true && {MANAGED}"],
    ],
    ids=["script", "one-task step", "server as a step", "salloc", "managed srun", "managed sbatch"],
)
def test_each_way_in_starts_one_service_on_both_nodes(cluster, command):
    cluster.run(*command)
    assert '"object"' in (cluster.work / "models.json").read_text()
    assert servers(cluster) == [("n1", False), ("n2", True)]


def test_a_step_of_several_tasks_starts_its_own_servers(cluster):
    rank = "vllm serve m --port 8000 & until curl -sf localhost:8000/health; do sleep 0.1; done"
    cluster.run("srun", *HEADLINE, "sh", "-c", f"{rank}; kill $!; wait")
    assert servers(cluster) == [("n1", False), ("n2", False)]
    assert all(each["argv"][-3:] == ["m", "--port", "8000"] for each in cluster.records())


def test_heterogeneous_jobs_are_refused(cluster):
    script = cluster.write("script.sh", "#!/bin/sh\n")
    parts = cluster.write("parts.sh", "#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\n")
    for command in [
        *([name, "--vllm-tp=2", ":", "-n1", script] for name in ("sbatch", "srun", "salloc")),
        *([name, "-n1", ":", "--vllm-tp=2", script] for name in ("sbatch", "srun", "salloc")),
        ["sbatch", "--vllm-tp=2", parts],
    ]:
        assert "submit the service as a job of its own" in refusal(cluster, *command), command


@pytest.mark.needs_plugin("it names the agent")
def test_a_missing_agent_fails_our_jobs_alone_and_drains_nothing(make_cluster):
    cluster = make_cluster(plugstack="optional {bin}/spank_vllm.so agent=/tmp/agent")
    said = refusal(cluster, "sbatch", "--vllm-tp=2", "--wrap=true")
    assert "/tmp/agent is missing on this host; ask an administrator" in said

    cluster.allow_in_tmp("agent")
    shutil.copy(cluster.bin / "slurm-vllm", cluster.tmp("login") / "agent")
    ours, other = cluster.submit("echo ran", "--vllm-tp=2"), cluster.submit("srun echo ran")
    step = cluster.run("srun", "--vllm-tp=2", "echo", "ran", check=False)
    assert step.returncode != 0 and "/tmp/agent is missing" in step.stderr
    assert ours.wait() != 0 and "/tmp/agent is missing" in ours.output()
    assert (other.wait(), other.output()) == (0, "ran\n")


@pytest.mark.needs_plugin("only a plugin reads these variables")
def test_bad_values_that_reach_a_node_fail_the_task_and_drain_nothing(cluster):
    """slurmrestd and --export can hand a node options that no command has checked."""
    job = cluster.submit("echo ran", "--export=SLURM_SPANK__SLURM_SPANK_OPTION_vllm_vllm_tp=x")
    assert job.wait() != 0 and "--vllm-tp cannot be 'x'" in job.output()
    foreign = "SLURM_SPANK__SLURM_SPANK_OPTION_vllm_vllm_tp=1,SLURM_VLLM_SCRIPT_SHAPE=x"
    job = cluster.submit("echo ran", f"--export={foreign}")
    assert job.wait() != 0 and "submit the job again" in job.output()
    for damage in ("SLURM_VLLM_OPTIONS=tp=x", "SLURM_VLLM_OPTIONS=tp=1,SLURM_VLLM_TABLE=x"):
        done = cluster.run("srun", f"--export=ALL,{damage}", "echo", "ran", check=False)
        assert done.returncode != 0 and "slurm-vllm" in done.stderr and done.stdout == ""
