"""Scripts that bring their own Ray, and those that ask for one, on the stand-in."""

import pytest

from job_scripts.helpers import ASK_AND_STOP, OVER_RAY, OWN_RANK, answers, submit

WHOLE_NODES = ("-N2", "--gres=gpu:8")
ON_RAY = "vllm serve m -tp 8 -pp 2 --distributed-executor-backend ray"
OWN_CLUSTER = """
nodes=($(scontrol show hostnames))
srun -N1 -n1 -w ${nodes[0]} --overlap ray start --head --port 6379 --block &
until ray status --address ${nodes[0]}:6379 2>/dev/null; do sleep 0.1; done
srun -N1 -n1 -w ${nodes[1]} --overlap ray start --address ${nodes[0]}:6379 --block &
"""


@pytest.fixture(autouse=True)
def _first_rank(cluster):
    cluster.env["RANK"] = "0"
    cluster.allow_in_tmp("ray")


def assert_spans_the_job(job):
    assert job.wait() == 0
    assert answers(job.output()) == [" ".join(job.nodes)]
    assert [each["host"] for each in job.cluster.records("ray")] == job.nodes
    assert "WARNING: " not in job.output()


def test_a_script_keeps_its_own_cluster(cluster):
    script = f"{OWN_CLUSTER}{ON_RAY} & {ASK_AND_STOP} && ray status"
    job = submit(cluster, script, (*WHOLE_NODES, "--vllm-tp=8", "--vllm-pp=2"))
    assert_spans_the_job(job)
    assert "using the script's own Ray cluster" in job.output()
    assert cluster.records("ray")[0]["args"]["port"] == 6379


def test_an_own_cluster_that_is_too_small_is_named_with_the_fix(cluster):
    script = "ray start --head --block & until ray status &>/dev/null; do sleep 0.1; done; "
    job = submit(cluster, script + f"{ON_RAY} >server.log 2>&1", ("--vllm-tp=8", "--vllm-pp=2"))
    job.wait_for_output("8 of 16 GPUs.* remove its `ray start` lines")
    assert len(cluster.records("ray")) == 1
    job.cancel()


def test_an_address_from_the_login_shell_is_not_the_scripts_cluster(cluster):
    stale = {"RAY_ADDRESS": "127.0.0.1:6379"}
    assert_spans_the_job(submit(cluster, f"{ON_RAY} & {ASK_AND_STOP}", OVER_RAY, stale))


def test_a_script_that_places_its_own_ranks_runs_as_written(cluster):
    cluster.write("rank.sh", OWN_RANK)
    job = submit(cluster, "srun -N2 bash rank.sh & $ASK", (*WHOLE_NODES, "--vllm-tp=8"))
    assert job.wait() == 0
    assert answers(job.output()) == [" ".join(job.nodes)]
    assert [each["args"]["node_rank"] for each in cluster.records()] == [0, 1]
    assert "slurm-vllm: starting" not in job.output()


def test_the_ray_option_gives_a_ready_cluster_to_offline_vllm(cluster):
    cluster.write(
        "offline.py",
        """
        import os, ray, vllm
        assert "LD_PRELOAD" not in os.environ, "vLLM would copy it to nodes that lack the library"
        ray.init()
        print("GPUs:", ray.cluster_resources()["GPU"], "at", os.environ["RAY_ADDRESS"])
        llm = vllm.LLM("m", tensor_parallel_size=16, distributed_executor_backend="ray")
        print("answered by", *llm.generate("a")[0].standin["hosts"])
        """,
    )
    script = "pkill -f vllm; python offline.py && srun -N2 ray status"
    job = submit(cluster, script, (*WHOLE_NODES, "--vllm-ray"))
    assert_spans_the_job(job)
    assert f"GPUs: 16.0 at {cluster.address(job.nodes[0])}:" in job.output()


def test_url_waits_for_all_of_a_ray_cluster(cluster):
    script = 'echo "$RAY_ADDRESS is $(slurm-vllm url --wait --all)"'
    job = submit(cluster, script, (*WHOLE_NODES, "--vllm-ray"))
    assert job.wait() == 0
    job.wait_for_output(r"^(\S+:\d+) is \1$")


def test_a_server_under_the_ray_option_uses_that_cluster(cluster):
    cluster.set_faults("slow-load=3")  # long enough for a false warning
    script = f"{ON_RAY} & {ASK_AND_STOP}; pkill -f vllm; ray status"
    assert_spans_the_job(submit(cluster, script, (*WHOLE_NODES, "--vllm-ray")))


def test_without_ray_installed_the_script_never_starts(cluster, standin):
    cluster.activate(standin(ray=False))
    job = submit(cluster, "echo script ran", (*WHOLE_NODES, "--vllm-ray"))
    assert job.wait() == 1
    assert "Ray is not installed" in job.output()
    assert "script ran" not in job.output()
