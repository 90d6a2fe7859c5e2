"""To its script, the service on several nodes is one `vllm serve` process."""

import re

import pytest

from harness import wait_until
from job_scripts.helpers import (
    ASK_AND_STOP,
    OVER_RAY,
    TWO_NODES,
    answers,
    assert_taken_over,
    submit,
)


def statuses(job):
    return [int(status) for status in re.findall(r"^status (\d+)$", job.output(), re.M)]


def test_however_it_is_stopped_the_next_model_finds_port_and_gpus_free(cluster):
    script = """
        vllm serve a & $ASK a; kill -0 $! && kill %1; wait $!; echo status $?
        vllm serve b & $ASK b; kill -INT $!; wait $!; echo status $?
        vllm serve c & $ASK c; kill -9 $!; wait $!; echo status $?
        setsid vllm serve d & $ASK d; kill -- -$!; wait $!; echo status $?
        vllm serve e & $ASK e; pkill -f 'vllm serve'; wait $!; echo status $?
        vllm serve f & $ASK f; pkill -x vllm; wait
        kill -0 $! 2>/dev/null; echo status $?
        """
    job = submit(cluster, script)
    job.wait(timeout=180)
    assert_taken_over(job, 6)
    assert statuses(job) == [0, 0, 137, 0, 0, 1]


def test_a_loop_that_does_not_wait_for_the_last_model_to_stop(cluster):
    script = """
        for model in a b c; do
          vllm serve $model >$model.log 2>&1 &
          until grep -qs 'Application startup complete' $model.log; do sleep 0.1; done
          $ASK $model
          kill $!
        done
        """
    assert_taken_over(submit(cluster, script), 3)


def test_kill_9_frees_every_node_while_the_script_goes_on(cluster):
    job = submit(cluster, "vllm serve m & $ASK; kill -9 $!; echo killed; exec sleep 600")
    job.wait_for_output("^killed")
    wait_until(lambda: not job.processes("vllm|VLLM|srun"), "the service's processes to end")
    assert job.state == "RUNNING"
    job.cancel()


@pytest.mark.parametrize("ending", ["pkill -f vllm", "pkill -9 -f vllm", "true"])
def test_the_scripts_own_status_is_the_jobs(cluster, ending):
    job = submit(cluster, f"nohup setsid vllm serve m >server.log 2>&1 & $ASK; {ending}; exit 7")
    assert job.wait() == 7
    assert answers(job.output()) == [job.nodes[1]]
    assert "error" not in job.output()


def test_a_failure_on_the_other_node_is_the_commands_failure(cluster):
    cluster.set_faults("oom@n2")
    job = submit(cluster, "set -e; vllm serve m >server.log 2>&1; echo went on")
    assert job.wait() == 1
    assert "went on" not in job.output()
    assert "out of memory" in (cluster.work / "server.log").read_text()
    assert "out of memory" in job.output()


def test_pipes_get_the_log_and_are_closed(cluster):
    script = """
        vllm serve m 2>&1 | tee piped.txt >/dev/null &
        $ASK; kill $(jobs -p); wait
        vllm serve m > >(tee substituted.txt >/dev/null; touch closed) 2>&1 &
        $ASK; kill $!; wait $!
        until [ -e closed ]; do sleep 0.1; done
        vllm serve m 2>&1 | head -1 >/dev/null &
        $ASK
        """
    assert_taken_over(submit(cluster, script), 3)
    for name in ("piped.txt", "substituted.txt"):
        assert "Application startup complete" in (cluster.work / name).read_text()


def test_warning_signals_reach_the_script_and_spare_the_service(cluster):
    script = """
        trap 'echo warned; $ASK' USR1
        trap 'kill $server; wait $server; exit 5' USR2
        vllm serve m & server=$!
        while kill -0 $server; do wait $server; done
        """
    job = submit(cluster, script, (*TWO_NODES, "--signal=B:USR1@60", "--time=60"))
    job.wait_for_output("slurm-vllm: ready")
    job.cancel("--signal=USR1")
    job.cancel("--batch", "--signal=USR1")
    job.wait_for_output("^answered by")
    job.cancel("--batch", "--signal=USR2")
    assert job.wait() == 5
    assert job.output().count("warned\n") == 1
    assert answers(job.output()) == [job.nodes[1]]


def test_cancelling_the_job_runs_the_trap_once(cluster):
    script = """
        #!/usr/bin/python3
        import signal, subprocess
        signal.signal(signal.SIGTERM, lambda *_: print("trapped", flush=True))
        subprocess.run(["vllm", "serve", "m"])
        print("cleared up")
        """
    job = submit(cluster, script)
    job.wait_for_output("slurm-vllm: ready")
    job.cancel()
    job.wait()
    wait_until(lambda: "cleared up" in job.output(), "the script's last line")
    assert job.output().count("trapped") == 1
    assert "slurm-vllm: error" not in job.output()


def test_term_for_the_batch_script_alone_is_passed_on(cluster):
    job = submit(cluster, "trap 'exit 4' TERM; vllm serve m & wait")
    job.wait_for_output("slurm-vllm: ready")
    job.cancel("--batch", "--signal=TERM")
    assert job.wait() == 4


def test_a_script_that_a_signal_ends_is_recorded_so(cluster):
    job = submit(cluster, "kill -HUP $$")
    job.wait()
    assert job["ExitCode"] == "0:1"


@pytest.mark.parametrize("options", [TWO_NODES, OVER_RAY], ids=["data parallel", "ray"])
def test_no_way_of_waiting_ends_before_the_last_rank_has_joined(cluster, options):
    cluster.set_faults("hang-at-start@n2")
    script = """
        vllm serve m >server.log 2>&1 &
        server=$!
        await() { until eval "$2" >/dev/null; do sleep 0.1; done; echo "through $1"; }
        await curl 'curl -s localhost:8000/health || ! echo >>tries' & waiters=$!
        await curl-f 'curl -sf localhost:8000/health' & waiters+=" $!"
        await body 'curl -s localhost:8000/v1/models | grep id' & waiters+=" $!"
        await log 'grep -s "Application startup complete" server.log' &
        wait $waiters $!
        curl -sf localhost:8000/v1/models >/dev/null && kill $server && wait $server
        """
    job = submit(cluster, script, options)
    wait_until(lambda: job.processes("VLLM::EngineCore"), "the first rank")
    tries = cluster.work / "tries"
    enough = wait_until(lambda: tries.exists() and tries.stat().st_size, "a first try") + 15
    wait_until(lambda: tries.stat().st_size > enough or "through" in job.output(), "more tries")
    assert "through" not in job.output()
    cluster.set_faults()
    assert job.wait() == 0
    assert job.output().count("through") == 4


def test_the_scripts_own_steps_are_neither_blocked_nor_multiplied(cluster):
    script = """
        #SBATCH --nodes=1 --ntasks=1 --cpus-per-task=4 --gres=gpu:8 --mem=8G
        vllm serve m &
        $ASK
        srun sh -c 'echo plain on $(hostname)'
        srun --ntasks=1 --exclusive sh -c 'echo exclusive on $(hostname)'
        srun --nodes=2 sh -c 'echo wide on $(hostname)'
        kill $!; wait $!
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    first, second = job.nodes
    ran = sorted(re.findall(r"^(\w+) on (n\d)$", job.output(), re.M))
    assert ran == [("exclusive", first), ("plain", first), ("wide", first), ("wide", second)]


def test_a_trainer_keeps_the_node_that_the_options_leave_it(cluster):
    cluster.write("trl", "#!/usr/bin/python3\nimport os, sys; print(sys.argv[1:], os.uname()[1])")
    script = f"""
        srun -N1 -n1 -w n3 ./trl vllm-serve --model m
        vllm serve m & {ASK_AND_STOP}
        """
    options = ("--nodelist=n[1-3]", "-N3", "--gres=gpu:8", *TWO_NODES, "--vllm-nodes=0-1")
    job = submit(cluster, script, options)
    assert_taken_over(job)
    assert "['vllm-serve', '--model', 'm'] n3" in job.output()
    assert [each["host"] for each in cluster.records()] == ["n1", "n2"]


def test_a_script_that_waits_for_a_failed_server_is_ended(cluster):
    cluster.set_faults("oom@n2")
    # The shorter of the timeout and a minute is how long it may wait.
    job = submit(cluster, "vllm serve m >server.log 2>&1 & $ASK", (*TWO_NODES, "--vllm-timeout=4s"))
    assert job.wait() == 1
    assert "ending the script, as it has only waited" in job.output()
