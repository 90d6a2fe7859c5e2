"""Several services in one job, a part of an allocation, and two jobs on a node."""

import json

import pytest

from harness import wait_until
from harness.serving import complete, finish, serve, services, submit

HOLD = "trap 'exit 0' USR1; wait"


def both(cluster, script, *options):
    """The GPUs of `policy` on port 8000 and of `judge` on 8001, once both serve."""
    job = cluster.submit(f"{script}\n{HOLD}", *options)
    job.wait_for_output(r"(?s)slurm-vllm: ready.*slurm-vllm: ready")
    complete(cluster, job, model="policy")
    complete(cluster, job, model="judge", port=8001)
    held = {
        service["name"]: {
            (place["node"], gpu)
            for rank in service["ranks"]
            for place in rank["nodes"]
            for gpu in place["gpus"]
        }
        for service in services(cluster, job)
    }
    seen = [
        (each["host"], gpu)
        for each in cluster.records()
        for gpu in each["env"]["CUDA_VISIBLE_DEVICES"].split(",")
    ]
    assert sorted(seen) == sorted([*held["policy"], *held["judge"]])
    assert not held["policy"] & held["judge"]
    finish(job)
    return held["policy"], held["judge"]


def test_only_leaves_the_other_server_as_written(cluster):
    script = "vllm serve policy &\nvllm serve judge --port 8001 -tp 2 &"
    options = ("-N2", "--gres=gpu:8", "--vllm-tp=2", "--vllm-instances=7", "--vllm-only=policy")
    policy, judge = both(cluster, script, *options)
    assert (len(policy), len(judge), len({node for node, _ in judge})) == (14, 2, 1)


def test_narrowed_devices_speak_for_the_scripts_node(cluster):
    script = """
        CUDA_VISIBLE_DEVICES=0,1,2 vllm serve policy &
        CUDA_VISIBLE_DEVICES=3 vllm serve judge --port 8001 &
    """
    options = ("-N2", "--gres=gpu:4", "--vllm-instances=7", "--vllm-only=policy")
    policy, judge = both(cluster, script, *options)
    assert (len(policy), judge) == (7, {("n1", "3")})


def test_named_services_divide_an_allocation(cluster):
    script = """
        slurm-vllm serve --name policy --tp 2 --instances 3 -- vllm serve policy &
        slurm-vllm serve --name judge --tp 2 -- vllm serve judge --port 8001 &
    """
    policy, judge = both(cluster, script, "-N2", "--gres=gpu:4")
    assert (len(policy), len(judge)) == (6, 2)


def test_a_pin_keeps_nothing_of_what_sizing_added(cluster):
    job = serve(cluster, "--vllm-tp=2", before="export CUDA_VISIBLE_DEVICES=0")
    assert complete(cluster, job)["gpus"] == {"n1": ["0", "1"]}
    assert "leaves free on n1, so the service may also use 1" in job.output()
    finish(job)


def test_a_trainer_finds_what_is_left_to_it(cluster):
    script = f"""
        vllm serve org/model &
        slurm-vllm url --wait
        slurm-vllm status --json >status.json
        echo "trainer: $SLURM_VLLM_ROLE"
        {HOLD}
    """
    job = cluster.submit(script, "-N3", "--gres=gpu:4", "--vllm-nodes=1-2", "--vllm-instances=7")
    job.wait_for_output("^trainer: idle")
    # The head is on another node, and still answers on the script's own.
    assert complete(cluster, job, 6)["hosts"] == ["n3"]
    free = json.loads((cluster.work / "status.json").read_text())["free"]
    assert free == [{"node": "n1", "gpus": ["0", "1", "2", "3"]}, {"node": "n3", "gpus": ["3"]}]
    finish(job)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ("--instances 2 -- vllm serve b --port 8001", r"service a of job \d+ holds GPUs 0 on n1"),
        ("--instances 1 -- vllm serve b", r"port 8000 on n1 is held by service a of job \d+"),
        ("--name a --instances 1 -- vllm serve b --port 8001", "already runs a service named a"),
    ],
)
def test_what_does_not_fit_fails_and_names_the_holder(cluster, second, expected):
    script = f"""
        slurm-vllm serve -- vllm serve a &
        slurm-vllm url --wait
        slurm-vllm serve {second}
        echo "second: $?"
        curl -sf localhost:8000/health
    """
    job = cluster.submit(script, "--gres=gpu:2")
    assert job.wait() == 0
    job.wait_for_output(f"(?s){expected}.*^second: 1")


@pytest.mark.parametrize("layout", ["dp", "replicas"])
def test_two_jobs_on_a_node_never_share_a_port(cluster, standin, layout):
    cluster.activate(standin("0.20.2"))  # which would share it in silence
    options = ("-w", "n1", "--vllm-instances=2", f"--vllm-layout={layout}")
    cluster.set_faults("hang-at-start")
    first = submit(cluster, *options)
    wait_until(cluster.records, "the first job's server")
    second = submit(cluster, *options)
    assert second.wait() == 1
    assert f"port 8000 on n1 is held by service model of job {first.id}" in second.output()
    cluster.set_faults()
    first.wait_for_output("slurm-vllm: ready")
    finish(first)
