"""Real Ray on two nodes: the cluster of --vllm-ray, and one that a script starts itself."""

from harness.engines import SMALL_FLAGS, TP2_MODEL
from harness.serving import complete, slow

START_TIMEOUT = 600
WHOLE_NODES = ("-N2", "--gres=gpu:1", "--exclusive")


def test_a_plain_ray_program_spans_the_job(real_cluster):
    real_cluster.write(
        "program.py",
        """
        import socket, ray

        @ray.remote(num_gpus=1)
        class Holder:
            def host(self):
                return socket.gethostname()

        ray.init()
        holders = [Holder.remote() for _ in range(2)]
        print("ran on", *sorted(ray.get([each.host.remote() for each in holders])))
        """,
    )
    job = real_cluster.submit("python program.py", *WHOLE_NODES, "--vllm-ray")
    assert job.wait(START_TIMEOUT) == 0
    assert "ran on n1 n2\n" in job.output()


@slow
def test_offline_vllm_spans_the_job(real_cluster):
    real_cluster.write(
        "offline.py",
        f"""
        from vllm import LLM, SamplingParams

        if __name__ == "__main__":
            llm = LLM(
                "{TP2_MODEL}", distributed_executor_backend="ray", tensor_parallel_size=2,
                dtype="bfloat16", enforce_eager=True, max_model_len=256, max_num_seqs=8,
                max_num_batched_tokens=256, kv_cache_memory_bytes=10**8,
                gpu_memory_utilization=0.05,
            )
            (result,) = llm.generate("1, 2, 3, 4, 5, 6,", SamplingParams(temperature=0))
            print("next:" + result.outputs[0].text)
        """,
    )
    # The CPU build would compile C++ at its first request.
    job = real_cluster.submit(
        "TORCH_COMPILE_DISABLE=1 python offline.py", *WHOLE_NODES, "--vllm-ray"
    )
    assert job.wait(START_TIMEOUT) == 0
    # Each node has one GPU, so each holds half of the weights.
    assert "next: 7, 8" in job.output()
    assert "cannot be preloaded" not in job.output()
    assert "WARNING: an offline" not in job.output()


@slow
def test_a_script_keeps_its_own_cluster(real_cluster):
    # Where Slurm has to kill a step, its wrapper cannot remove its folder.
    real_cluster.allow_in_tmp("ray", "slurm-*")
    real_cluster.write(
        "node.sh",
        """
        #!/bin/bash
        export VLLM_HOST_IP=$(hostname -i) PYTHONUNBUFFERED=1
        exec ray start --block --num-cpus 2 --num-gpus 1 --object-store-memory 100000000 \\
          --node-ip-address $VLLM_HOST_IP "$@"
        """,
    )
    script = f"""
        export VLLM_HOST_IP=$HEAD_NODE_IP GLOO_SOCKET_IFNAME=eth0 RAY_ADDRESS=$HEAD_NODE_IP:6379
        export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(head -c16 /dev/urandom | md5sum | cut -c-32)
        srun -N1 -n1 -w n1 --overlap ./node.sh --head --port 6379 --include-dashboard=false \\
          >head.log 2>&1 &
        until grep -qs 'Ray runtime started' head.log; do kill -0 $! || exit; sleep 1; done
        srun -N1 -n1 -w n2 --overlap ./node.sh --address $RAY_ADDRESS &
        vllm serve {TP2_MODEL} --distributed-executor-backend ray {SMALL_FLAGS}
        """
    job = real_cluster.submit(script, *WHOLE_NODES, "--vllm-tp=2")
    job.wait_for_output("slurm-vllm: ready", START_TIMEOUT)
    assert "using the script's own Ray cluster" in job.output()
    assert sorted(each.host for each in job.processes(r"^\S*/raylet ")) == ["n1", "n2"]
    request = {"model": TP2_MODEL, "prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0}
    answer = real_cluster.http("http://n1:8000/v1/completions", request)
    assert answer.json()["choices"][0]["text"].startswith(" 7, 8")
    job.cancel()


def test_a_server_that_ray_job_submit_starts_is_taken_over(real_cluster, standin):
    """Real Ray runs the command; the server is the stand-in."""
    real_cluster.allow_in_tmp("ray", "pymp-*")
    script = f"""
        export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(head -c16 /dev/urandom | md5sum | cut -c-32)
        ray start --head --num-cpus 1 --object-store-memory 100000000
        ray job submit --address http://127.0.0.1:8265 -- {standin()}/bin/vllm serve org/model
        """
    job = real_cluster.submit(script, *WHOLE_NODES, "--vllm-instances=2")
    job.wait_for_output("slurm-vllm: ready", START_TIMEOUT)
    assert [complete(real_cluster, job, rank)["hosts"] for rank in (0, 1)] == [["n1"], ["n2"]]
    assert [each.host for each in job.processes(r"^\S*/raylet ")] == ["n1"]
    job.cancel()
