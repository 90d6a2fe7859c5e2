"""Each site setting, as a job meets it."""

import json
import re

import pytest

from harness import Refused
from sites.installed import Installed

SERVE = "vllm serve m --port 8000"


@pytest.fixture
def site(make_cluster):
    return Installed(make_cluster)


def refusal(cluster, *options):
    with pytest.raises(Refused) as refused:
        cluster.submit(SERVE, "--hold", *options)
    return refused.value.stderr


def nodes_and_gpus(cluster, *options):
    job = cluster.submit(SERVE, "--hold", *options)
    fields = job.fields()
    job.cancel()
    return int(fields["NumNodes"].split("-")[0]), int(re.split("[:=]", fields["TresPerNode"])[-1])


def test_check_refuses_a_small_job_with_the_flags_that_would_do(site):
    site.settings('sizing = "check"')
    options = ("--vllm-tp=2", "--vllm-instances=8")
    said = refusal(site.cluster, *options)
    assert "--nodes=2" in said and "--gres=gpu:8" in said
    assert nodes_and_gpus(site.cluster, *options, "--nodes=2", "--gres=gpu:8") == (2, 8)
    site.settings('sizing = "raise"')
    assert nodes_and_gpus(site.cluster, *options) == (2, 8)


def test_the_ceiling_limits_only_the_nodes_that_sizing_adds(site):
    site.settings("max_added_nodes = 1")
    assert nodes_and_gpus(site.cluster, "--vllm-instances=16") == (2, 8)
    assert "--nodes=3" in refusal(site.cluster, "--vllm-instances=24")
    assert nodes_and_gpus(site.cluster, "--vllm-instances=24", "--nodes=3") == (3, 8)


def test_a_partitions_gpus_limit_what_sizing_asks_of_a_node(site):
    site.settings("[partitions.gpu]\ngpus = 4")
    assert nodes_and_gpus(site.cluster, "--vllm-instances=8") == (2, 4)


def test_a_partitions_gpu_memory_warns_of_a_model_that_seems_too_large(site):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "torch_dtype": "bfloat16",
    }
    model = site.cluster.write("big/config.json", json.dumps(config)).parent
    options = (f"--vllm-model={model}", "--vllm-args=--load-format dummy", "--vllm-tp=1")
    assert nodes_and_gpus(site.cluster, *options) == (1, 1)
    site.settings('[partitions.gpu]\ngpu_memory = "24G"')
    job = site.cluster.submit(SERVE, "--hold", *options)
    job.cancel()
    assert "unlikely to fit in 1 GPU of 24 GB" in job.stderr


def test_a_service_follows_the_settings(site, standin):
    cluster = site.cluster
    own = cluster.write("own/vllm", f'#!/bin/sh\nBY_SITE=yes exec {standin()}/bin/vllm "$@"')
    site.settings(f"""
        iface = "10.78.0.0/24"
        ports = "21000-21199"
        tmp_dir = "/dev/shm"
        command = "{own}"
        layout = "replicas"
        [env]
        NCCL_CROSS_NIC = 1
        NCCL_DEBUG = "WARN"
    """)
    job = cluster.submit(
        """
        echo "url $OPENAI_BASE_URL script ${NCCL_CROSS_NIC-unset}"
        until grep -q 'replicas are serving' slurm-$SLURM_JOB_ID.out; do sleep 0.1; done
        """,
        *("--vllm-model=m", "--vllm-instances=2", "--nodes=2"),
        env={"NCCL_DEBUG": "INFO"},
    )
    assert job.wait() == 0
    assert re.search(r"url http://10\.78\.0\.1:21[01]\d\d/v1 script unset", job.output())
    servers = cluster.records()
    assert [each["env"]["VLLM_HOST_IP"] for each in servers] == ["10.78.0.1", "10.78.0.2"]
    for server in servers:
        variables = [server["env"][name] for name in ("BY_SITE", "NCCL_CROSS_NIC", "NCCL_DEBUG")]
        assert variables == ["yes", "1", "INFO"]
        assert "data_parallel_size" not in server["args"]
        assert server["args"]["uds"].startswith("/dev/shm/slurm-")


def test_a_users_options_beat_the_settings(site):
    site.settings('iface = "ib0"\ncommand = "/nowhere/vllm"\nlayout = "replicas"')
    options = ("--vllm-iface=eth0", "--vllm-command=vllm", "--vllm-layout=dp")
    job = site.cluster.submit("true", "--vllm-model=m", "--vllm-instances=2", "-N2", *options)
    assert job.wait() == 0
    head = site.cluster.records()[0]
    assert (head["env"]["VLLM_HOST_IP"], head["args"]["data_parallel_size"]) == ("10.77.0.1", 2)


def test_a_bad_file_names_its_line_and_stops_only_our_jobs(site):
    cluster = site.cluster
    for text, cause in [("\nprots = 1", "unknown field `prots`"), ('\nports = "1-2"', "'1-2'")]:
        site.settings(text)
        assert f"/tmp/site/site.toml: line 3: {cause}" in refusal(cluster, "--vllm-tp=2")
    plain = cluster.submit("srun echo plain")
    assert (plain.wait(), plain.output(), plain.stderr) == (0, "plain\n", "")

    site.settings("", "login")
    ours = cluster.submit(SERVE, "--vllm-tp=2")
    assert ours.wait() == 1 and "site.toml: line 3: " in ours.output()
    site.file("login", "site.toml").unlink()
    assert "/tmp/site/site.toml: No such file" in refusal(cluster, "--vllm-tp=2")
