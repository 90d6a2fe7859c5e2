"""A service from its start to its end. The harness checks after each test that nothing is left."""

import signal

import pytest

from harness import wait_until
from harness.serving import DP, ONE_GPU_EACH, complete, finish, kill_server, serve, submit

SHAPES = {
    "dp": DP,
    "mp": (*ONE_GPU_EACH, "--vllm-tp=2", "--vllm-backend=mp"),
    "ray": (*ONE_GPU_EACH, "--vllm-tp=2", "--vllm-backend=ray"),
}
ENGINES = "vllm serve|VLLM::|ray"


def test_ready_takes_a_token_from_every_rank(cluster):
    cluster.set_faults("no-tokens@n2")
    job = submit(cluster, *DP)
    job.wait_for_output("Application startup complete")
    assert complete(cluster, job, 0)["hosts"] == ["n1"]
    assert "slurm-vllm: ready" not in job.output()
    cluster.set_faults()
    job.wait_for_output("slurm-vllm: ready")
    finish(job)


def test_each_process_has_its_log_and_the_head_prints_where_the_script_says(cluster, standin):
    cluster.activate(standin("0.20.2"))  # which prints its key
    job = serve(
        cluster, *DP, "--vllm-layout=dp", flags="--api-key sk-very-secret >out.txt 2>err.txt"
    )
    complete(cluster, job, Authorization="Bearer sk-very-secret")
    finish(job)
    logs = job.logs()
    assert list(logs) == [f"{job.id}.model.n1.head.log", f"{job.id}.model.n2.headless.log"]
    assert ["EngineCore_DP1" in text for text in logs.values()] == [False, True]
    out, err = ((cluster.work / name).read_text() for name in ("out.txt", "err.txt"))
    assert "non-default args" in out
    assert "Application startup complete" in err
    assert "non-default args" not in job.output()
    assert "GET /metrics" not in out + err
    files = [file.read_text() for file in job.log_dir.iterdir()]
    assert not any("sk-very-secret" in text for text in [*files, out, err, job.output()])


def test_the_log_folder_can_be_chosen(cluster):
    job = serve(cluster, *DP, "--vllm-log-dir=my logs/%j", before="cd /")
    finish(job)
    assert len(list((cluster.work / "my logs" / str(job.id)).glob("*.log"))) == 2


@pytest.mark.parametrize("fault", ["slow-load=9", "quiet-load=7@n2"])
def test_a_slow_start_is_not_cut_short(cluster, fault):
    """At this scale a second is about 15 minutes to vLLM, and the longest load over two hours."""
    cluster.set_faults(fault)
    job = serve(cluster, *DP, "--vllm-timeout=2s", env={"STANDIN_TIME_SCALE": "0.0011"})
    assert complete(cluster, job, 1)["hosts"] == ["n2"]
    finish(job)


def test_a_ray_worker_that_gives_up_on_a_slow_head_joins_once_that_is_up(cluster):
    cluster.set_faults("ray-hang-at-start@n1", "ray-exit-at-start=1@n2")
    job = submit(cluster, *SHAPES["ray"])
    wait_until(lambda: len(cluster.records("ray")) == 2, "both nodes' Ray")
    wait_until(lambda: not job.processes("ray start", "n2"), "the worker to give up")
    cluster.set_faults()
    job.wait_for_output("slurm-vllm: ready")
    assert [ray["host"] for ray in cluster.records("ray")] == ["n1", "n2", "n2"]
    finish(job)


def test_a_headless_node_that_gives_up_on_a_slow_head_starts_again(cluster):
    cluster.set_faults("late-head=4")
    job = serve(cluster, *DP, env={"STANDIN_TIME_SCALE": "0.008"})
    assert "n2 stopped waiting for the head" in job.output()
    assert complete(cluster, job, 1)["hosts"] == ["n2"]
    finish(job)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("victim", ["head", "engine"])
def test_any_exit_stops_the_group_with_a_failure(cluster, shape, victim):
    job = serve(cluster, *SHAPES[shape])
    if victim == "head":
        kill_server(job, "n1", signal.SIGTERM)  # vLLM then exits with 0
    else:
        job.signal("raylet" if shape == "ray" else "^VLLM::", signal.SIGKILL, "n2")
    assert job.wait() != 0
    assert f" on {'n1' if victim == 'head' else 'n2'} " in job.output().split("error: ")[-1]


def test_a_head_that_only_lost_a_peer_is_not_blamed_for_exiting_first(cluster):
    cluster.set_faults("ray-late-exit=0.5")
    job = serve(cluster, *SHAPES["ray"])
    job.signal("raylet", signal.SIGKILL, "n2")
    assert job.wait() != 0
    assert " on n2 " in job.output().split("error: ")[-1].splitlines()[0]


def test_a_head_that_lost_a_peer_is_blamed_if_nothing_else_ends(cluster):
    cluster.set_faults("ray-late-exit=600")
    job = serve(cluster, *SHAPES["ray"])
    job.signal("raylet", signal.SIGKILL, "n2")
    assert job.wait() != 0
    assert "it said: ray.exceptions.ActorDiedError" in job.output()


@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_is_left_after_kill_9(cluster, shape):
    script = """
        vllm serve org/model &
        trap "kill -9 $!" USR1
        wait
        exec sleep 600
    """
    job = cluster.submit(script, *SHAPES[shape])
    job.wait_for_output("slurm-vllm: ready")
    job.cancel("--batch", "--signal=USR1")
    wait_until(lambda: not job.processes(f"{ENGINES}|srun|agent|keep"), "the service to be gone")
    assert not list(cluster.tmp("n2").iterdir())
    assert job.state == "RUNNING"
    job.cancel()


@pytest.mark.parametrize("shape", ["dp", "ray"])
@pytest.mark.parametrize("end", ["script", "scancel", "scancel-loading", "time-limit"])
def test_nothing_is_left_when_the_job_ends(cluster, shape, end):
    cluster.set_faults("ignore-term@n2", *(["hang-at-start"] if "loading" in end else []))
    script = "trap 'exit 7' USR1; vllm serve org/model & wait"
    job = cluster.submit(script, *SHAPES[shape], "--time=10")
    job.wait_for_output("non-default args" if "loading" in end else "slurm-vllm: ready")
    if end == "script":
        job.cancel("--batch", "--signal=USR1")
        assert job.wait() == 7
    elif end == "time-limit":
        # Slurm looks at limits every 30 s, so this sends the signals that it would, in its order.
        job.cancel("--signal=TERM")
        job.cancel()
    else:
        job.cancel()
    job.wait()
    assert "slurm-vllm: error" not in job.output()


def test_nothing_is_left_at_a_real_time_limit(cluster):
    job = serve(cluster, *DP, "--time=10")
    cluster.slurm("scontrol", "update", f"job={job.id}", "EndTime=now+1")
    job.wait_for_state("TIMEOUT", 120)
    assert "slurm-vllm: error" not in job.output()


def test_the_jobs_warning_signals_hurt_nothing(cluster):
    job = serve(cluster, *SHAPES["ray"])
    for name in ("USR1", "USR2"):
        job.cancel(f"--signal={name}")
    assert len(complete(cluster, job)["hosts"]) == 2
    finish(job)


def test_a_group_restarts_when_asked_to(cluster):
    job = serve(cluster, *DP, "--vllm-restarts=1")
    kill_server(job, "n2")
    job.wait_for_output("is serving again")
    assert complete(cluster, job, 1)["hosts"] == ["n2"]
    kill_server(job, "n2")
    assert job.wait() == 1


def test_a_pooling_model_is_ready_when_it_embeds(cluster):
    cluster.set_faults("pooling")
    job = serve(cluster, *DP)
    assert "warning" not in job.output()
    finish(job)


@pytest.mark.parametrize("layout", ["dp", "replicas"])
def test_the_scripts_host_and_socket_are_honoured(cluster, layout):
    options = (*DP, f"--vllm-layout={layout}")
    job = serve(cluster, *options, flags="--host 127.0.0.1 --port 8123")
    complete(cluster, job, port=8123)
    with pytest.raises(ConnectionRefusedError):
        cluster.http(f"http://{job.nodes[0]}:8123/health")
    finish(job)
    job = serve(cluster, *options, flags="--uds s.sock")
    cluster.run("curl", "-sf", "--unix-socket", "s.sock", "http://x/v1/models", host=job.nodes[0])
    finish(job)


def test_the_next_service_removes_what_a_killed_agent_left(cluster):
    job = serve(cluster, *DP, "-w", "n[1-2]")
    job.signal("^slurm-agent", signal.SIGKILL, "n2")
    assert job.wait() == 1
    assert list(cluster.tmp("n2").iterdir())
    finish(serve(cluster, *DP, "-w", "n[1-2]"))


def test_a_frozen_supervisor_is_continued(cluster):
    job = serve(cluster, *DP, "--vllm-layout=replicas")
    job.signal("slurm-vllm catch", signal.SIGSTOP)
    job.wait_for_output("continuing it")
    complete(cluster, job)
    finish(job)
