"""A script gets the signals that it would have got alone, and the service stops as vLLM would."""

import signal

import pytest

from harness import wait_until
from harness.serving import AS_IF_LATE, DP, ONE_GPU_EACH, complete, finish, serve

OURS = "--vllm-tp=1"
SHAPES = {
    "dp": DP,
    "replicas": (*DP, "--vllm-layout=replicas"),
    "ray": (*ONE_GPU_EACH, "--vllm-tp=2", "--vllm-backend=ray"),
}
# The script and its child each log their signals, until the test sends the script WINCH.
LISTENER = """
    #!/usr/bin/python3
    import os, signal
    heard = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    child = os.fork()
    who = "script" if child else "child"
    os.write(1, f"{who} listens\\n".encode())
    while (number := signal.sigwait(heard)) != signal.SIGWINCH:
        os.write(1, f"{who} got {int(number)}\\n".encode())
    if child:
        os.kill(child, signal.SIGWINCH)
        os.wait()
"""


@pytest.fixture(params=["linuxproc", "pgid"])
def tracked(request, make_cluster):
    return make_cluster(conf=[f"ProctrackType=proctrack/{request.param}"])


def with_and_without(cluster, script, *options):
    return [cluster.submit(script, "--gres=gpu:1", *options, *ours) for ours in ([OURS], [])]


def heard(job):
    return sorted(line for line in job.output().splitlines() if " got " in line)


@pytest.mark.parametrize("reach", ["--batch", "--full"])
def test_each_signal_reaches_the_same_processes_as_often(tracked, reach):
    numbers = [signal.SIGCONT, signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE]
    numbers.append(signal.SIGRTMIN + 1)
    jobs = with_and_without(tracked, LISTENER)
    for job in jobs:
        job.wait_for_output("(?s)listens.*listens")
        for number in numbers:
            job.cancel(reach, f"--signal={int(number)}")
            job.wait_for_output(f"script got {int(number)}$")
        job.cancel("--batch", f"--signal={int(signal.SIGWINCH)}")
        assert job.wait() == 0
    assert heard(jobs[0]) == heard(jobs[1])
    assert len(heard(jobs[0])) == len(numbers) * (2 if reach == "--full" else 1)


def test_cancelling_signals_the_script_and_its_child_once(tracked):
    jobs = with_and_without(tracked, LISTENER)
    for job in jobs:
        job.wait_for_output("(?s)listens.*listens")
        job.cancel()
    for job in jobs:
        wait_until(lambda job=job: not job.processes(), "Slurm's KILL")
    assert heard(jobs[0]) == heard(jobs[1])
    assert "script got 15" in heard(jobs[0])


def test_the_warning_before_the_time_limit_runs_the_trap(cluster):
    script = "trap 'echo saved; kill $!; exit 3' TERM; sleep 300 & wait"
    for job in with_and_without(cluster, script, "--time=2", "--signal=B:TERM@118"):
        assert job.wait(timeout=100) == 3
        assert job.output().count("saved") == 1


@pytest.mark.parametrize(
    "script",
    [
        "kill -RTMIN $$",
        "kill -SEGV $$",
        # Until it has become `sleep`, the forked shell would catch the signal and lose it.
        "trap 'trap - TERM; kill -- -$$' EXIT; sleep 300 &\n"
        'until [ "$(</proc/$!/comm)" = sleep ]; do :; done; exit 3',
        "trap 'echo trapped' USR1; kill -USR1 0; exit 4",
    ],
)
def test_a_script_that_signals_itself_ends_as_it_does_alone(cluster, script):
    ours, control = with_and_without(cluster, script)
    assert ours.wait() == control.wait() != 0
    assert ours["ExitCode"] == control["ExitCode"]
    assert ours.output().count("trapped") == control.output().count("trapped")


@pytest.mark.parametrize("shape", SHAPES)
def test_signals_for_steps_leave_the_service_serving(tracked, shape):
    control = serve(tracked, "--gres=gpu:1", "-w", "n4", until="Application startup complete")
    job = serve(tracked, *SHAPES[shape], "-x", "n4")
    if shape == "replicas":
        job.wait_for_output("replicas are serving")
    engines = {each.pid for each in job.processes("VLLM::|ray::")}
    for name in ("TERM", "INT", "HUP", "QUIT", "ALRM", "TERM"):
        for each in (control, job):
            each.cancel(f"--signal={name}")
            complete(tracked, each)
    assert {each.pid for each in job.processes("VLLM::|ray::")} == engines != set()
    finish(job)
    finish(control)
    assert "slurm-vllm: error" not in job.output()


def test_a_server_in_a_step_stops_with_a_signal_for_steps(cluster):
    script = "srun vllm serve m --port $((8000 + SLURM_JOB_ID)); echo status $?"
    for job in with_and_without(cluster, script):
        job.wait_for_output("Application startup complete")
        job.cancel("--signal=TERM")
        job.wait_for_output("^status")
        assert job.wait() == 0


def test_a_cancelled_script_that_outlasts_kill_wait_leaves_no_file(cluster):
    script = "trap '' TERM; vllm serve org/model & while :; do sleep 1; done"
    job = cluster.submit(script, *DP)
    job.wait_for_output("slurm-vllm: ready")
    job.cancel()
    wait_until(lambda: not job.processes(), "Slurm's KILL", 30)
    assert [list(cluster.tmp(node).iterdir()) for node in ("n1", "n2")] == [[], []]


def test_suspending_the_job_suspends_its_engines(tracked):
    job = serve(tracked, *DP)

    def states():
        files = [each.folder / "stat" for each in job.processes("VLLM::")]
        return {file.read_text().rpartition(") ")[2][0] for file in files}

    tracked.slurm("scontrol", "suspend", str(job.id))
    wait_until(lambda: states() == {"T"}, "every engine to stop")
    tracked.slurm("scontrol", "resume", str(job.id))
    assert complete(tracked, job, 1)["hosts"] == ["n2"]
    finish(job)


def test_slurms_kill_ends_engines_that_it_cannot_see_even_if_they_are_frozen(tracked):
    job = serve(tracked, *DP)
    job.signal("^slurm-(agent|keeper)|VLLM::", signal.SIGSTOP, "n2")
    job.cancel("--signal=KILL")
    wait_until(lambda: not job.processes(), "every process to end")


@pytest.mark.parametrize("hung", ["scontrol", "storage"])
def test_a_server_can_be_killed_while_its_start_hangs(cluster, hung):
    cluster.write("bin/scontrol", "#!/bin/sh\ntouch hangs\nexec sleep 300")
    hang = {
        "scontrol": f"{AS_IF_LATE}; PATH=$PWD/bin:$PATH vllm serve m &",
        # Opening a named pipe hangs as a dead file system does.
        "storage": "mkfifo vllm.py; ln -s $(command -v vllm) vllm;"
        " printf '#!/bin/sh\\ntouch hangs; exec cat vllm.py' >python3;"
        " chmod +x python3; slurm-vllm serve -- ./python3 ./vllm serve m &",
    }
    script = (
        f"{hang[hung]}\nuntil [ -e hangs ]; do sleep 0.1; done; kill $!; wait $!; echo status $?"
    )
    job = cluster.submit(script, *DP)
    assert job.wait() == 0
    assert "status 143" in job.output()
