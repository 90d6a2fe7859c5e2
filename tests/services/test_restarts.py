"""Starts that go nowhere are given up, and passing faults cost only a restart."""

import signal

import pytest

from harness.serving import (
    DP,
    REPLICAS,
    complete,
    finish,
    kill_server,
    serve,
    services,
    submit,
    wait_for_ranks,
)

ALL_UP = "all 2 replicas are serving"


def test_a_start_that_only_retries_times_out(cluster):
    cluster.set_faults("retry-at-start@n2")
    job = submit(cluster, *DP, "--vllm-timeout=2s")
    assert job.wait() == 1
    assert "rank 1 on n2 made no progress for 2.0 s" in job.output()


def test_a_start_whose_bar_moves_does_not_time_out(cluster):
    cluster.set_faults("slow-load=8")
    finish(serve(cluster, "--gres=gpu:1", "--vllm-timeout=2s"))


@pytest.mark.parametrize(
    ("host", "victims"),
    [("n2", ""), ("n1", r"^\S*python\S* \S*vllm serve|^VLLM::|^slurm-(agent|keeper|anchor)")],
)
def test_term_to_one_nodes_processes_leaves_the_others_serving(cluster, host, victims):
    job = serve(cluster, *REPLICAS, until=ALL_UP)
    job.signal(victims, signal.SIGTERM, host)
    job.wait_for_output(f"replica . on {host} ")
    complete(cluster, job)
    job.wait_for_output("is serving again")
    assert job.output().count("restarting replica") == 1
    finish(job)


def test_a_passing_fault_does_not_use_up_the_restarts(cluster):
    job = serve(cluster, *REPLICAS, until=ALL_UP)
    cluster.set_faults("exit-at-start=1@n2")
    kill_server(job, "n2")
    job.wait_for_output(r"restarting replica 1 \(2 of 3\) in 8")
    cluster.set_faults()
    wait_for_ranks(cluster, job, "restarts", [0, 2])
    assert [rank["state"] for rank in services(cluster, job)[0]["ranks"]] == [
        "serving",
        "restarting",
    ]
    job.wait_for_output("replica 1 is serving again")
    finish(job)
    assert "it needed 2 restarts" in job.output()


@pytest.mark.parametrize(("options", "until"), [(DP, "slurm-vllm: ready"), (REPLICAS, ALL_UP)])
def test_a_first_start_that_loses_a_race_for_a_port_is_tried_again(cluster, options, until):
    cluster.set_faults("port-race-once@n2")
    job = serve(cluster, *options, until=until)
    assert "lost a race for a port" in job.output()
    assert "with --port" not in job.output()
    complete(cluster, job)
    finish(job)
