"""Slurm and its nodes as real sites set them up."""

import re
import shutil
import signal

import pytest

from harness import Nodes, wait_until
from harness.serving import (
    AS_IF_LATE,
    DP,
    ONE_GPU_EACH,
    REPLICAS,
    complete,
    finish,
    kill_server,
    serve,
    services,
    submit,
)

# As Slurm's Slingshot plugin: only steps get a network, and each its own.
TASK_PROLOG = """#!/bin/sh
echo export SITE_NIC=nic-of-$SLURMD_NODENAME
echo export SITE_TUNING=default
[ -z "$SLURM_STEP_ID" ] || echo export SLINGSHOT_VNIS=$((100 + SLURM_STEP_ID))
[ -z "$SLURM_STEP_ID" ] || echo export FI_CXI_COLL_JOB_ID=$SLURM_JOB_ID
"""


@pytest.fixture
def slingshot(make_cluster, standin):
    prolog = standin().parent / "task-prolog"
    prolog.write_text(TASK_PROLOG)
    prolog.chmod(0o755)
    return make_cluster(Nodes(1, gpus=4), Nodes(1, gpus=2), conf=[f"TaskProlog={prolog}"])


def test_engines_get_what_only_steps_get_unless_the_script_chose_otherwise(slingshot):
    job = serve(slingshot, *DP, before="export SITE_TUNING=mine")
    names = ("SLINGSHOT_VNIS", "FI_CXI_COLL_JOB_ID", "SITE_NIC", "SITE_TUNING")
    given = [[each["env"].get(name) for name in names] for each in slingshot.records()]
    assert given == [["100", str(job.id), f"nic-of-{node}", "mine"] for node in job.nodes]
    assert not any("SLURM_VLLM_SECRET" in each["env"] for each in slingshot.records())
    finish(job)


def test_a_group_on_uneven_nodes_stays_in_one_step_or_is_refused(slingshot):
    uneven = ("-N2", "--gpus=6")
    job = serve(slingshot, *uneven, "--vllm-instances=4")
    assert len(slingshot.records()) == 2
    assert len({each["env"]["SLINGSHOT_VNIS"] for each in slingshot.records()}) == 1
    finish(job)
    job = submit(slingshot, *uneven, "--vllm-instances=6")
    assert job.wait() == 1
    assert "ask for even nodes with --gres, or use layout=replicas" in job.output()
    finish(serve(slingshot, *uneven, "--vllm-instances=6", "--vllm-layout=replicas"))


UNTIL_GO = f"{AS_IF_LATE}; echo waiting; until [ -e go ]; do sleep 0.1; done"


@pytest.mark.parametrize("fault", ["pause", "stop"])
def test_a_server_waits_for_a_controller_that_is_away(make_cluster, fault):
    cluster = make_cluster(Nodes(2), conf=["MessageTimeout=2", "SlurmdTimeout=300"])
    job = submit(cluster, *DP, before=UNTIL_GO)
    job.wait_for_output("^waiting")
    getattr(cluster, f"{fault}_controller")()
    cluster.write("go", "")
    wait_until(lambda: "controller does not answer" in job.output(), "a first failure")
    (cluster.resume_controller if fault == "pause" else cluster.start_controller)()
    job.wait_for_output("slurm-vllm: ready", timeout=200)
    finish(job)


def test_each_slurm_command_of_a_start_is_tried_again(cluster):
    """The controller is away for the first call of each: the wrapper's, the server's, srun."""
    away = "Unable to confirm allocation for job 1: Unable to contact slurm controller"
    for name in ("scontrol", "srun"):
        cluster.write(
            f"bin/{name}",
            f"""
            #!/bin/sh
            if [ -n "$SLURM_JOB_ID" ] && mkdir "{cluster.work}/asked.{name}.$PPID" 2>/dev/null; then
              echo "{name}: error: {away}" >&2; exit 1
            fi
            exec /usr/bin/{name} "$@"
            """,
        )
    cluster.activate(cluster.work)
    finish(serve(cluster, *DP, before=AS_IF_LATE))
    asked = sorted(each.name.split(".")[1] for each in cluster.work.glob("asked.*"))
    assert asked == ["scontrol", "scontrol", "srun"]


def test_a_controller_that_stays_away_ends_the_start_at_its_timeout(make_cluster):
    cluster = make_cluster(Nodes(2), conf=["MessageTimeout=1", "SlurmdTimeout=300"])
    job = submit(cluster, *DP, "--vllm-timeout=3s", before=UNTIL_GO)
    job.wait_for_output("^waiting")
    cluster.pause_controller()
    cluster.write("go", "")
    wait_until(lambda: "controller has been away for" in job.output(), "the start to fail")
    cluster.resume_controller()
    assert job.wait() == 1


def test_a_job_serves_where_nodes_and_partitions_are_private(make_cluster):
    cluster = make_cluster(conf=["PrivateData=nodes,partitions,jobs"])
    job = serve(cluster, *DP)
    assert complete(cluster, job, 1)["hosts"] == ["n2"]
    assert services(cluster, job)[0]["state"] == "serving"
    finish(job)


@pytest.mark.parametrize("start", ["plugin", "serve", "replicas"])
def test_a_job_that_loses_a_node_is_requeued_as_any_other(cluster, start):
    if start == "serve":
        job = cluster.submit("slurm-vllm serve --instances 2 -- vllm serve m", *ONE_GPU_EACH)
    else:
        job = submit(cluster, *(REPLICAS if start == "replicas" else DP), "--requeue")
    job.wait_for_output("replicas are serving" if start == "replicas" else "slurm-vllm: ready")
    cluster.kill("n1" if start == "replicas" else "n2")
    wait_until(lambda: job["Restarts"] == "1" or job.has_ended(), "Slurm's decision", 120)
    assert job["Restarts"] == "1"
    job.cancel()


def test_a_killed_agent_on_a_sound_node_does_not_wait_for_slurm(make_cluster):
    cluster = make_cluster(Nodes(2), conf=["SlurmdTimeout=300"])
    job = serve(cluster, *DP, "--requeue")
    job.signal("^slurm-agent", signal.SIGKILL, "n2")
    assert job.wait() == 1
    cluster.allow_in_tmp("slurm-*")


def test_a_node_may_be_silent_for_longer_if_the_user_says_so(cluster):
    job = serve(cluster, *DP, "--vllm-silence-timeout=off", "-w", "n[1-2]")
    clock = serve(cluster, *DP, "-w", "n[3-4]", "--no-requeue")
    frozen = job.signal("^slurm-agent", signal.SIGSTOP, "n2")
    clock.signal("^slurm-agent", signal.SIGSTOP, "n4")
    assert clock.wait() == 1
    frozen[0].signal(signal.SIGCONT)
    assert complete(cluster, job, 1)["hosts"] == ["n2"]
    finish(job)


def test_an_arrays_id_stands_for_all_of_its_tasks(cluster):
    options = ("--array=3-5", "--vllm-model=ckpt-%a", "--vllm-tp=1")
    job = cluster.submit("sleep infinity", *options)
    for task in (3, 4, 5):
        cluster.run("slurm-vllm", "url", "--wait", f"{job.id}_{task}")
        assert (cluster.work / f"slurm-{job.id}_{task}.vllm").is_dir()
    assert [each["model"] for each in services(cluster, job)] == ["ckpt-3", "ckpt-4", "ckpt-5"]
    several = cluster.run("slurm-vllm", "url", str(job.id), check=False)
    assert f"name one, such as {job.id}_3" in several.stderr
    assert cluster.run("slurm-vllm", "stop", f"{job.id}_5").stdout == "stopped ckpt-5\n"
    assert cluster.run("slurm-vllm", "stop", str(job.id)).stdout == "stopped ckpt-3, ckpt-4\n"
    assert job.wait() == 0


def test_an_arrays_numbers_work_in_the_log_folder(cluster):
    job = cluster.submit("true", "--array=0-1", "--vllm-model=m", "--vllm-log-dir=logs/%A/%a")
    assert job.wait() == 0
    logs = sorted(each.parent for each in cluster.work.glob("logs/*/*/*.log"))
    assert logs == [cluster.work / f"logs/{job.id}/{task}" for task in (0, 1)]


def test_a_cleaner_that_empties_tmp_harms_nothing(cluster):
    script = """
        vllm serve org/model &
        trap 'kill $!; wait $!' USR2; wait
        trap 'exit 0' USR1
        vllm serve next & wait
    """
    job = cluster.submit(script, *REPLICAS)
    job.wait_for_output("replicas are serving")
    for node in job.nodes:
        for folder in cluster.tmp(node).iterdir():
            # Files come back while it works, as they would under `rm -rf`.
            shutil.rmtree(folder, ignore_errors=True)
    hosts = {complete(cluster, job, prompt=str(n))["hosts"][0] for n in range(12)}
    assert hosts == set(job.nodes)
    kill_server(job, "n2")
    job.wait_for_output("is serving again")
    job.cancel("--batch", "--signal=USR2")
    job.wait_for_output("(?s)slurm-vllm: ready.*slurm-vllm: ready")
    finish(job)
    assert "ld.so" not in job.output()


def test_compile_caches_avoid_a_noexec_tmp(make_cluster):
    cluster = make_cluster(Nodes(2), noexec_tmp=True)
    job = serve(cluster, *REPLICAS, until="replicas are serving")
    caches = [each["env"]["VLLM_CACHE_ROOT"] for each in cluster.records()]
    assert [cache.startswith("/var/tmp/slurm-") for cache in caches] == [True, True]
    finish(job)


@pytest.mark.parametrize("gres", ["shard:2", "gpu:1,nic:1"])
def test_shards_and_other_resources_reach_the_agents_step(make_cluster, gres):
    cluster = make_cluster(Nodes(2, gpus=2, gres="shard:8,nic:2"))
    job = serve(cluster, "-N2", f"--gres={gres}", "--vllm-instances=2")
    assert complete(cluster, job, 1)["gpus"] == {"n2": ["0"]}
    step = cluster.slurm("scontrol", "show", "step", f"{job.id}.0")
    assert gres.split(",")[-1] in step
    finish(job)


def test_the_agents_step_is_spared_a_sites_oom_kill_step(cluster):
    if int(re.findall(r"\d+", cluster.slurm("srun", "--version"))[0]) < 24:
        pytest.skip("OOMKillStep came with Slurm 24.11")
    job = serve(cluster, *REPLICAS, "--oom-kill-step=1")
    agents = job.processes("^slurm-agent")
    assert [agent.environment["SLURM_OOM_KILL_STEP"] for agent in agents] == ["0", "0"]
    finish(job)


@pytest.mark.parametrize("ephemeral", [(9000, 65000), (1024, 65535)])
def test_our_ports_avoid_the_ephemeral_range_or_it_is_named(cluster, ephemeral):
    cluster.disturbed = True
    for node in ("n1", "n2"):
        write = f"open('/proc/sys/net/ipv4/ip_local_port_range', 'w').write('%d %d' % {ephemeral})"
        cluster.run("python3", "-c", write, host=node, user="root")
    job = serve(cluster, *DP, "-w", "n[1-2]")
    port = cluster.records()[0]["args"]["data_parallel_rpc_port"]
    assert (port < ephemeral[0]) != ("ephemeral range" in job.output())
    assert (port < ephemeral[0]) == (ephemeral[0] == 9000)
    finish(job)


def test_a_low_limit_on_processes_is_raised_for_the_engines(cluster):
    job = serve(cluster, *DP, before="ulimit -Su 2000")
    for node in job.nodes:
        (engine,) = job.processes("^VLLM::", node)
        limits = re.search(r"Max processes +(\w+) +(\w+)", (engine.folder / "limits").read_text())
        assert limits[1] == limits[2] != "2000"
    finish(job)
