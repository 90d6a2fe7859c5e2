"""Each shape, on real Slurm with the stand-in engine."""

import pytest

from harness import Nodes
from harness.serving import ONE_GPU_EACH, complete, finish, serve, submit


def places(cluster, job, ranks):
    """Each rank's GPUs by node, as the rank itself reports them; no GPU may be in two."""
    found = [complete(cluster, job, rank)["gpus"] for rank in range(ranks)]
    gpus = [(node, gpu) for rank in found for node, own in rank.items() for gpu in own]
    assert len(gpus) == len(set(gpus))
    return found


def argument(records, name):
    return [record["args"].get(name) for record in records]


@pytest.mark.parametrize(
    ("options", "tp", "local"),
    [
        ("--vllm-tp=2 --vllm-instances=4", 2, [4]),
        ("--vllm-tp=2 --vllm-instances=8", 2, [4, 4]),
        ("--vllm-tp=2 --vllm-instances=6", 2, [3, 3]),
        ("--vllm-tp=2 --vllm-instances=5", 2, [3, 2]),
        ("--vllm-tp=4 --vllm-instances=auto -N2", 4, [2, 2]),
        ("--vllm-ep --vllm-instances=8", 1, [8]),
        ("--vllm-ep --vllm-instances=16", 1, [8, 8]),
        ("--vllm-ep --vllm-tp=2 --vllm-instances=2", 2, [2]),
    ],
)
def test_data_parallel(cluster, options, tp, local):
    job = serve(cluster, *options.split())
    nodes = [node for node, count in zip(job.nodes, local, strict=True) for _ in range(count)]
    found = places(cluster, job, sum(local))
    assert [list(rank) for rank in found] == [[node] for node in nodes]
    assert {len(gpus) for rank in found for gpus in rank.values()} == {tp}
    records = cluster.records()
    assert argument(records, "data_parallel_start_rank") == [None, local[0]][: len(local)]
    assert argument(records, "headless") == [None, True][: len(local)]
    assert set(argument(records, "enable_expert_parallel")) == {"--vllm-ep" in options or None}
    assert not cluster.records("ray")
    finish(job)


def test_data_parallel_on_uneven_nodes(make_cluster):
    cluster = make_cluster(Nodes(1, gpus=8), Nodes(1, gpus=4))
    job = serve(cluster, "-N2", "--gpus=12", "--vllm-tp=2", "--vllm-instances=6")
    assert [next(iter(rank)) for rank in places(cluster, job, 6)] == ["n1"] * 4 + ["n2"] * 2
    finish(job)


@pytest.mark.parametrize("backend", ["ray", "mp"])
def test_one_instance_over_two_nodes(cluster, backend):
    job = serve(cluster, "--vllm-tp=8", "--vllm-pp=2", f"--vllm-backend={backend}")
    assert complete(cluster, job)["gpus"] == {node: list("01234567") for node in job.nodes}
    assert len(cluster.records("ray")) == (2 if backend == "ray" else 0)
    assert argument(cluster.records(), "node_rank") == ([None] if backend == "ray" else [0, 1])
    finish(job)


def test_a_ray_cluster_is_the_jobs_own(cluster):
    """Two jobs share two nodes, and each inherits the address of some other cluster."""
    options = (*ONE_GPU_EACH, "-c3", "-w", "n[1-2]", "--vllm-tp=2", "--vllm-backend=ray")
    stale = {"RAY_ADDRESS": "10.77.0.4:6379", "RAY_AUTH_TOKEN": "of-another-job"}
    jobs = [serve(cluster, *options, flags=f"--port {port}", env=stale) for port in (8000, 8001)]
    gpus = [complete(cluster, job, port=8000 + at)["gpus"] for at, job in enumerate(jobs)]
    assert gpus == [{"n1": ["0"], "n2": ["0"]}, {"n1": ["1"], "n2": ["1"]}]

    rays = cluster.records("ray")
    assert {(ray["args"]["num_cpus"], ray["args"]["num_gpus"]) for ray in rays} == {(3, 1)}
    assert len({ray["args"]["temp_dir"] for ray in rays}) == 4
    tokens = set()
    for server in cluster.records():
        own = [ray for ray in rays if ray["env"]["SLURM_JOB_ID"] == server["env"]["SLURM_JOB_ID"]]
        assert server["env"]["RAY_ADDRESS"] == f"10.77.0.1:{own[0]['args']['port']}"
        assert server["time"] > max(ray["time"] for ray in own)
        file = cluster.tmp("n1") / server["env"]["RAY_AUTH_TOKEN_PATH"].removeprefix("/tmp/")
        tokens.add(file.read_text())
    assert len(tokens) == 2
    shown = [each.command for each in cluster.processes()] + [job.output() for job in jobs]
    assert not any(token in text for token in tokens for text in shown)
    for job in jobs:
        finish(job)


def test_ray_data_parallel_on_sixteen_nodes(make_cluster):
    cluster = make_cluster(Nodes(16, gpus=4))
    job = serve(cluster, "--vllm-tp=2", "--vllm-instances=32", "--vllm-backend=ray")
    hosts = [next(iter(rank)) for rank in places(cluster, job, 32)]
    assert sorted(hosts) == sorted(job.nodes * 2)
    (server,) = cluster.records()
    assert server["env"]["VLLM_RAY_DP_PACK_STRATEGY"] == "strict"
    finish(job)


@pytest.mark.parametrize(
    ("version", "options", "ranks", "strategy"),
    [
        ("0.20.2", "-N2 --gres=gpu:4 --vllm-tp=2 --vllm-instances=4", 4, "strict"),
        ("0.20.2", "-N3 --gres=gpu:4 --vllm-tp=2 --vllm-instances=5", 5, "fill"),
        ("0.32.0", "-N4 --gres=gpu:2 --vllm-tp=4 --vllm-instances=2", 2, "span"),
    ],
)
def test_ray_pack_strategies(cluster, standin, version, options, ranks, strategy):
    cluster.activate(standin(version))
    # With this variable, the actors of 0.20 would collide by name.
    opted_in = {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "1"}
    job = serve(cluster, *options.split(), "--vllm-backend=ray", "--vllm-layout=dp", env=opted_in)
    assert {node for rank in places(cluster, job, ranks) for node in rank} == set(job.nodes)
    assert cluster.records()[0]["env"]["VLLM_RAY_DP_PACK_STRATEGY"] == strategy
    finish(job)


def test_experts_over_instances_that_span_nodes(cluster):
    options = ("-N4", "--gres=gpu:1", "--vllm-tp=2", "--vllm-instances=2", "--vllm-ep")
    job = serve(cluster, *options)
    assert [list(rank) for rank in places(cluster, job, 2)] == [["n1", "n2"], ["n3", "n4"]]
    finish(job)


@pytest.mark.parametrize(
    ("iface", "device"), [(None, "eth0"), ("ib0", "ib0"), ("10.78.0.0/16", "ib0")]
)
def test_each_rank_has_its_own_gpus_address_and_interface(make_cluster, iface, device):
    cluster = make_cluster(second_net=True)
    options = [f"--vllm-iface={iface}"] if iface else []
    left_over = "export VLLM_HOST_IP=10.9.9.9 VLLM_PORT=8000 VLLM_DP_SIZE=7 GLOO_SOCKET_IFNAME=x9"
    job = serve(
        cluster,
        "-N2",
        "--gres=gpu:4",
        "--vllm-tp=2",
        "--vllm-instances=2",
        *options,
        before=left_over,
    )
    for record in cluster.records():
        env = record["env"]
        assert env["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert env["VLLM_HOST_IP"] == cluster.address(record["host"], device)
        assert env["GLOO_SOCKET_IFNAME"] == device
        assert env.get("NCCL_SOCKET_IFNAME") == (iface and device)
        assert record["args"]["data_parallel_address"] == cluster.address("n1", device)
        gone = ("ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "VLLM_PORT", "VLLM_DP_SIZE")
        assert not {*gone, "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"} & set(env)
    finish(job)


def test_an_option_beats_the_scripts_flag_and_says_so(cluster):
    job = serve(cluster, "--vllm-tp=2", "--gres=gpu:4", flags="-tp 1 -dp 2 --max-model-len 99")
    assert "--vllm-tp=2 replaces the script's --tensor-parallel-size 1" in job.output()
    arguments = cluster.records()[0]["args"]
    assert (arguments["tensor_parallel_size"], arguments["data_parallel_size"]) == (2, 2)
    assert str(arguments["max_model_len"]) == "99"
    finish(job)


def test_an_old_vllm_is_refused_what_it_lacks(cluster, standin):
    cluster.activate(standin("0.8.5.post1"))
    job = submit(cluster, *ONE_GPU_EACH, "--vllm-tp=2", "--vllm-backend=mp")
    assert job.wait() == 1
    assert "needs vLLM 0.11.1 or later, and this is 0.8.5" in job.output()
    assert not cluster.records()


@pytest.mark.parametrize("where", ["sbatch", "salloc"])
def test_without_the_plugin(make_cluster, where):
    cluster = make_cluster(plugin=False)
    script = cluster.write(
        "job.sh",
        """
        #!/bin/bash
        slurm-vllm serve --tp 2 --instances 8 -- vllm serve org/model &
        slurm-vllm url --wait
        curl -sf localhost:8000/v1/completions -H 'X-data-parallel-rank: 7' \
          --json '{"model": "org/model", "prompt": "a"}' >answer.json
        kill $!
        wait $!
        """,
    )
    wait = ["--wait"] if where == "sbatch" else []
    cluster.run(where, *wait, "-N2", "--gres=gpu:8", script)
    assert '"gpus":{"n2":["6","7"]}' in (cluster.work / "answer.json").read_text()
