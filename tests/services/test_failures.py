"""Failures surface early, and the output ends with the node, the cause and the fix."""

import json
import signal

import pytest

from harness import Refused
from harness.serving import (
    DP,
    complete,
    finish,
    model_folder,
    our_lines,
    serve,
    submit,
)


def report(job):
    """The closing report, which must be the end of the job's output."""
    assert job.wait() != 0
    _, found, rest = job.output().rpartition("slurm-vllm: error: ")
    lines = (found + rest).splitlines()
    assert 1 <= len(lines) <= 5
    assert all(line.startswith("slurm-vllm: ") for line in lines)
    return rest


@pytest.mark.parametrize(
    ("fault", "error", "fix"),
    [
        ("oom", "CUDA out of memory", "raise tp or pp"),
        ("kv-cache", "cache", "lower --max-model-len"),
        ("gated", "GatedRepoError", "HF_TOKEN"),
        ("nccl", "NCCL error", "iface option"),
        ("gloo", "connectFullMesh failed", "iface option"),
        ("exit-at-start=3", "exited with status 3", "log: "),
    ],
)
def test_the_first_rank_to_fail_is_named_with_its_error(cluster, fault, error, fix):
    cluster.set_faults(f"{fault}@n2")
    job = submit(cluster, *DP)
    text = report(job)
    assert text.startswith("rank 1 on n2 ")
    assert error in text
    assert fix in text
    assert text.endswith(f"log: {job.log_dir}/{job.id}.model.n2.headless.log\n")


def test_the_report_reaches_the_jobs_output_when_the_script_hides_the_servers(cluster):
    cluster.set_faults("oom")
    job = cluster.submit("vllm serve org/model &>server.log; echo more; exit 1", *DP)
    assert "CUDA out of memory" in report(job)


def test_a_wrong_flag_keeps_vllms_status(cluster):
    job = submit(cluster, *DP, flags="--no-such-flag")
    assert "unrecognized arguments: --no-such-flag" in report(job)
    assert job.wait() == 2


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("hang-at-start@n2", "rank 1 on n2 made no progress for 1.0 s"),
        ("waiting-at-start@n2", "rank 1 on n2 made no progress for 1.0 s"),
        ("no-tokens", "makes no tokens"),
        ("die-on-first-request@n2", " on n2 "),
    ],
)
def test_a_start_that_goes_nowhere_fails(cluster, fault, expected):
    cluster.set_faults(fault)
    job = submit(cluster, *DP, "--vllm-timeout=1s")
    assert expected in report(job)
    assert "slurm-vllm: ready" not in job.output()


def test_a_server_that_stops_making_tokens_fails(cluster):
    job = serve(cluster, *DP, "--vllm-timeout=3s")
    job.signal("^VLLM::EngineCore", signal.SIGSTOP, "n2")
    body = '{"model": "org/model", "prompt": "a"}'
    cluster.start(
        "curl", "-s", "-H", "X-data-parallel-rank: 1", "--json", body, "n1:8000/v1/completions"
    )
    assert "does not serve" in report(job)


def test_a_server_that_hangs_while_idle_is_found_by_a_probe(cluster):
    job = serve(cluster, *DP, "--vllm-timeout=3s")
    cluster.set_faults("no-tokens@n2")
    assert "does not serve" in report(job)


def test_a_script_that_waits_for_a_dead_server_is_ended(cluster):
    cluster.set_faults("oom")
    script = "vllm serve org/model &\nuntil curl -sf localhost:8000/health; do sleep 0.2; done"
    job = cluster.submit(script, *DP, "--vllm-timeout=2s")
    assert "CUDA out of memory" in report(job)
    assert "ending the script" in job.output()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--vllm-model=./modle"], "model"),
        (["--vllm-model=./model", "--vllm-tp=8"], "12 attention heads"),
        (["--vllm-model=./model", "--vllm-ep", "--vllm-instances=2"], "no experts|dense"),
    ],
)
def test_a_known_model_is_checked_before_the_queue(cluster, options, expected):
    model_folder(cluster)
    with pytest.raises(Refused, match=expected):
        cluster.submit("true", *options)


def test_a_model_that_only_the_nodes_may_have_is_let_through(cluster):
    job = cluster.submit("true", "--vllm-model=/local/models/m")
    assert "warning" in job.stderr
    assert "/local/models/m" in report(job)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("./modle", DP, "modle"),
        ("./model", ("--vllm-tp=8",), "12 attention heads"),
        (
            "org/model",
            (*DP, "--vllm-iface=ib9"),
            "has no address on ib9; set the iface option to one of: eth0",
        ),
        (
            "org/model -tp 4",
            ("-N1", "--gres=gpu:2", "--vllm-instances=1"),
            "cannot fit on 1 node with 2 GPUs",
        ),
    ],
)
def test_checks_in_the_job_come_before_any_server(cluster, model, options, expected):
    model_folder(cluster)
    cluster.write("inner.sh", f"vllm serve {model}")
    assert expected in report(cluster.submit("bash inner.sh", *options))
    assert not cluster.records()


def test_a_port_of_another_program_fails_at_once(cluster):
    holder = """
        import socket, subprocess
        with socket.create_server(("", 8000)):
            exit(subprocess.call(["vllm", "serve", "org/model"]))
    """
    job = cluster.submit(f"python3 {cluster.write('holder.py', holder)}", *DP)
    assert "port 8000 on n1 is in use by another program" in report(job)


def test_a_network_that_does_not_join_the_nodes_is_found_out(make_cluster):
    cluster = make_cluster(second_net=True)
    route = ("ip", "route", "add", "unreachable", "10.78.0.1/32")
    cluster.run(*route, host="n2", user="root")
    try:
        job = submit(cluster, *DP, "-w", "n[1-2]", "--vllm-iface=ib0")
        assert "n2: cannot reach the head at 10.78.0.1" in report(job)
    finally:
        cluster.run("ip", "route", "del", *route[3:], host="n2", user="root")
    assert not cluster.records()


def nvidia_smi(cluster, gpus, processes=""):
    """A tool that prints what the real one does for these two queries."""
    script = f"""
        #!/bin/sh
        case $1 in --query-gpu=*) printf '{gpus}' ;; *) printf '{processes}' ;; esac
    """
    cluster.activate(cluster.write("tool/bin/nvidia-smi", script).parent.parent)


def test_a_gpu_with_a_leftover_is_avoided_or_named(cluster):
    nvidia_smi(cluster, r"0, GPU-a, 81559\n1, GPU-b, 81559\n", r"GPU-a, 4242, 70000, python\n")
    job = serve(cluster, "--gres=gpu:2", "--vllm-tp=1")
    assert complete(cluster, job)["gpus"] == {"n1": ["1"]}
    finish(job)
    job = serve(cluster, "--vllm-tp=2")
    assert "n1: GPU 0 is in use by pid 4242 (python, 70000 MiB)" in job.output()
    finish(job)


def test_a_gpu_that_the_driver_lacks_and_weights_that_seem_too_large(cluster):
    nvidia_smi(cluster, r"0, GPU-a, 1\n")
    assert "nvidia-smi does not list it" in report(submit(cluster, "--vllm-tp=2"))
    model_folder(cluster, weights=bytes(4 << 20))
    job = serve(cluster, "--vllm-tp=1", model="./model")
    assert "unlikely to fit" in job.output()
    finish(job)


def test_low_limits_are_raised_and_too_few_cpus_are_named(cluster):
    job = serve(cluster, "--vllm-tp=4", "-c2", before="ulimit -Sn 256")
    assert "2 CPUs for 4 GPUs" in job.output()
    (engine,) = job.processes("^VLLM::EngineCore")
    limits = cluster.run(
        "cat", f"/proc/{cluster.records()[0]['pid']}/limits", host=engine.host
    ).stdout
    soft, hard = next(line for line in limits.splitlines() if "open files" in line).split()[3:5]
    assert int(soft) == min(int(hard), 1 << 20)
    finish(job)


def test_logs_that_cannot_be_written_never_stop_serving(cluster):
    cluster.work.joinpath("full").mkdir()
    cluster.work.joinpath("full").chmod(0o555)
    job = serve(cluster, *DP, "--vllm-log-dir=full")
    job.wait_for_output("cannot write .* serving goes on")
    assert complete(cluster, job, 1)["hosts"] == ["n2"]
    finish(job)


def test_logs_on_a_dead_file_system_never_stop_serving(cluster):
    """Opening a pipe that nobody reads blocks for ever, as a dead mount does."""
    names = "$SLURM_JOB_ID.model.{json.new,n1.head.log,n2.headless.log}"
    job = serve(cluster, *DP, "--vllm-log-dir=dead", before=f"mkdir dead; mkfifo dead/{names}")
    assert complete(cluster, job, 1)["hosts"] == ["n2"]
    finish(job)


def test_progress_names_the_slowest_in_a_few_lines(cluster):
    cluster.set_faults("slow-load=5@n2")
    job = serve(cluster, *DP)
    lines = [line for line in our_lines(job) if "starting: " in line]
    assert 1 <= len(lines) <= 4
    assert any("/10 (slowest: rank 1 on n2)" in line for line in lines)
    finish(job)


def test_progress_is_a_bar_on_a_terminal(cluster):
    cluster.set_faults("slow-load=2@n2")
    command = ["salloc", *DP[:2], "slurm-vllm", "serve", "--model=m", "--instances=2", "--", "true"]
    done = cluster.run("python3", "-c", f"import pty; pty.spawn({json.dumps(command)})")
    assert "\x1b[K[###" in done.stdout
    assert "slurm-vllm: starting: " not in done.stdout
