"""Under proctrack/cgroup, Slurm signals only a step's first process, which with us is ours."""

import signal

import pytest

from harness.waiting import TIMEOUT

from .engines import ask, ask_each
from .runs import SERVE, alone_and_with, finish, serve

ONE_GPU = ("--gres=gpu:1", "--nodelist=n1")
ONE_GPU_EACH = ("--gres=gpu:1", "--nodes=2")
# Goes on after its trap until the test writes to `go`, so that a second signal would show.
# Its child ends with 137 unless a signal came before the script's own KILL.
CHECKPOINT = """
mkfifo go
trap '' TERM USR1
read -r <go &
held=$!
trap 'echo saved' TERM USR1
sleep 300 &
child=$!
until [ "$(</proc/$child/comm)" = sleep ]; do :; done
echo started
while kill -0 $held 2>/dev/null; do wait $held; done
kill -KILL $child
wait $child
echo "child $?"
"""
# A step that shows when a signal for the job's steps has arrived.
WITNESS = """
srun -N1 -n1 --overlap bash -c '
  for name in TERM INT HUP; do trap "echo step got $name" $name; done
  echo listening
  while :; do sleep 300 & wait; done' &
"""


def start_checkpointing(cluster, *options):
    job = cluster.submit(CHECKPOINT, *ONE_GPU, *options)
    job.wait_for_output("^started$")
    return job


def traps_and_child_status(cluster, job):
    job.wait_for_output("^saved$", TIMEOUT / 2)
    cluster.run("tee", "go", input="\n")
    status = int(job.wait_for_output(r"^child (\d+)$")[1])
    job.wait()
    return job.output().splitlines().count("saved"), status


def engines_of(cluster, ours):
    return ask_each(cluster, 2) if ours else [ask(cluster)]


@pytest.mark.short
@alone_and_with("--vllm-tp=1")
def test_scancel_runs_the_trap_once_and_spares_the_children(confined, ours):
    job = start_checkpointing(confined, *ours)
    job.cancel()
    assert traps_and_child_status(confined, job) == (1, 128 + signal.SIGKILL)
    assert job.state == "CANCELLED"


@alone_and_with("--vllm-tp=1")
@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_signal_for_the_batch_script_reaches_it_alone(confined, ours, name):
    job = start_checkpointing(confined, *ours)
    job.cancel("--batch", f"--signal={name}")
    assert traps_and_child_status(confined, job) == (1, 128 + signal.SIGKILL)
    assert job.state == "COMPLETED"


@alone_and_with("--vllm-tp=1")
def test_the_warning_before_the_time_limit_runs_the_trap(confined, ours):
    job = start_checkpointing(confined, "--time=60", "--signal=B:TERM@600", *ours)
    # Only now is the warning due, so that it cannot come before the trap is set.
    confined.slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")
    assert traps_and_child_status(confined, job) == (1, 128 + signal.SIGKILL)
    assert job.state == "COMPLETED"


@alone_and_with("--vllm-tp=1")
def test_a_signal_for_the_full_job_reaches_the_children(confined, ours):
    job = start_checkpointing(confined, *ours)
    job.cancel("--full", "--signal=TERM")
    traps, child = traps_and_child_status(confined, job)
    # The script gets it from Slurm, and may get it again from its wrapper.
    assert traps in ((1, 2) if ours else (1,))
    assert child == 128 + signal.SIGTERM


@alone_and_with("--vllm-instances=2")
def test_a_trap_can_use_the_server_until_the_kill(confined, ours):
    script = SERVE.format(command="vllm serve m", port=8000)
    script += """
        mkfifo go
        save() {
          echo saving
          read -r <go
          curl -s -o /dev/null -w 'answer %{http_code}\\n' localhost:8000/v1/completions \\
            -H 'Content-Type: application/json' -d '{"model": "m", "prompt": "a", "max_tokens": 1}'
          exit
        }
        trap save TERM
        echo serving
        wait
        """
    job = confined.submit(script, *ONE_GPU_EACH, *ours)
    job.wait_for_output("^serving$")
    before = engines_of(confined, ours)
    job.cancel()
    job.wait_for_output("^saving$")
    assert engines_of(confined, ours) == before
    confined.run("tee", "go", input="\n")
    assert job.wait_for_output(r"^answer (\d+)$")[1] == "200"


@alone_and_with("--vllm-instances=2", short=True)
def test_signals_for_the_jobs_steps_leave_the_server_serving(confined, ours):
    job = serve(confined, "vllm serve m", [*ONE_GPU_EACH, *ours], before=WITNESS)
    job.wait_for_output("^listening$")
    before = engines_of(confined, ours)
    for name in ("TERM", "INT", "HUP"):
        job.cancel(f"--signal={name}")
        job.wait_for_output(f"^step got {name}$")
        assert engines_of(confined, ours) == before, name
    finish(job)


@alone_and_with("--vllm-tp=1")
def test_a_script_that_dies_of_a_real_time_signal_ends_the_job(confined, ours):
    job = confined.submit("echo dying; kill -RTMIN $$; echo survived", *ONE_GPU, *ours)
    job.wait_for_output("^dying$")
    assert job.wait(TIMEOUT / 4) == 128 + signal.SIGRTMIN
    assert job.state == "FAILED"


@alone_and_with("--vllm-instances=2")
def test_scancel_ends_a_script_with_no_trap_and_leaves_nothing(confined, ours):
    confined.set_faults("ignore-term")
    job = serve(confined, "setsid vllm serve m", [*ONE_GPU_EACH, *ours])
    hosts = {each.host for each in job.processes("VLLM::EngineCore")}
    assert hosts == ({"n1", "n2"} if ours else {"n1"})
    job.cancel()
    confined.assert_clean()
    assert (job.state, job.wait()) == ("CANCELLED", 128 + signal.SIGTERM)
