"""Under ConstrainDevices, a step opens only its own GPU files, and numbers them from 0."""

import pytest

from .engines import allowed_files, ask, ask_each, used_files
from .runs import alone_and_with, finish, serve, submit_server

FOUR_GPUS = ("--nodes=1", "--nodelist=n1", "--gres=gpu:4")
# Takes the first two of its job's GPUs, in a step of its own.
TRAINER = """
mkfifo training
srun -n1 --exact --mem=400M --gres=gpu:2 sh -c 'echo >training; exec sleep 3000' &
read -r <training
"""


def occupy_files_0_to_2(cluster):
    """So that a file's number on the node is not its number in the next job."""
    job = cluster.submit("echo $SLURM_JOB_GPUS; exec sleep 3000", "--nodelist=n1", "--gres=gpu:3")
    job.wait_for_output("^0,1,2$")
    return job


@alone_and_with("--vllm-tp=2", "--vllm-instances=1", short=True)
def test_two_jobs_on_a_node_each_open_only_their_own_files(confined, ours):
    options = ("--nodelist=n1", "--gres=gpu:2", *ours)
    jobs = {
        port: submit_server(confined, f"vllm serve m -tp 2 --port {port}", options, port)
        for port in (8000, 8001)
    }
    for job in jobs.values():
        job.wait_for_output("^serving$")
    for port, files in ((8000, [0, 1]), (8001, [2, 3])):
        engine = ask(confined, port=port)
        assert allowed_files(confined, engine) == used_files(confined, engine) == files
    for job in jobs.values():
        finish(job)


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        pytest.param("-dp 2", (), id="alone"),
        pytest.param("", ("--vllm-instances=2", "--vllm-layout=dp"), id="dp"),
        pytest.param("", ("--vllm-instances=2", "--vllm-layout=replicas"), id="replicas"),
    ],
)
def test_instances_share_out_a_part_of_a_node(confined, flags, ours):
    neighbour = occupy_files_0_to_2(confined)
    job = serve(confined, f"vllm serve m -tp 2 {flags}", [*FOUR_GPUS, *ours])
    engines = ask_each(confined, 2)
    assert [allowed_files(confined, each) for each in engines] == [[3, 4, 5, 6]] * 2
    assert sorted(used_files(confined, each) for each in engines) == [[3, 4], [5, 6]]
    finish(job)
    neighbour.cancel()


@alone_and_with("--vllm-instances=1")
def test_a_pinned_server_stays_on_its_files(confined, ours):
    neighbour = occupy_files_0_to_2(confined)
    job = serve(confined, "CUDA_VISIBLE_DEVICES=1,3 vllm serve m -tp 2", [*FOUR_GPUS, *ours])
    assert used_files(confined, ask(confined)) == [4, 6]
    finish(job)
    neighbour.cancel()


@alone_and_with("--vllm-instances=1")
@pytest.mark.parametrize(
    ("command", "files"),
    [
        pytest.param("vllm serve m -tp 2", [5, 6], id="whole"),
        pytest.param("bash -c 'CUDA_VISIBLE_DEVICES=1 vllm serve m'", [6], id="pinned"),
    ],
)
def test_a_server_in_a_step_stays_on_that_steps_files(confined, ours, command, files):
    neighbour = occupy_files_0_to_2(confined)
    step = f"srun -n1 --exact --mem=400M --gres=gpu:2 {command}"
    job = serve(confined, step, [*FOUR_GPUS, "--ntasks=2", *ours], before=TRAINER)
    assert used_files(confined, ask(confined)) == files
    finish(job)
    neighbour.cancel()
