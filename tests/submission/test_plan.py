"""`slurm-vllm plan`, which needs no Slurm."""

import json
import subprocess

import pytest

from harness.paths import BUILD

LLAMA_405B = {
    "model_type": "llama",
    "num_hidden_layers": 126,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


def plan(*words):
    command = [BUILD / "slurm-vllm", "plan", *words]
    return subprocess.run(
        command, env={"PATH": "/no/slurm"}, capture_output=True, text=True, check=False
    )


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_405B))
    return tmp_path


def test_it_prints_each_nodes_command_and_no_key():
    words = ("--cluster", "2x8", "--tp", "2", "--instances", "8")
    server = ("--", "vllm", "serve", "org/m", "--api-key", "sesame")
    text = plan(*words, *server).stdout
    assert text.startswith("8 instances of TP 2 on 2 nodes, data parallel")
    assert "--data-parallel-start-rank 4 --headless" in text
    printed = plan("--json", *words, *server).stdout
    (group,) = json.loads(printed)["groups"]
    assert [(each["node"], each["role"]) for each in group["launches"]] == [
        ("node0", "head"),
        ("node1", "headless"),
    ]
    assert "sesame" not in text + printed


@pytest.mark.parametrize("cluster", [(), ("--cluster", "4x8")])
def test_it_suggests_a_size_from_the_configuration_alone(llama, cluster):
    done = plan("--json", *cluster, "--gpu-memory", "80 GB", "--model", llama)
    advice = json.loads(done.stdout)["advice"]
    assert (advice["tp"], advice["pp"], advice["gpus"]) == (8, 2, 16)
    assert 805e9 < advice["weight_bytes"] < 815e9


@pytest.mark.parametrize("flags", ["", "--offload-group-size 2", "--cpu_offload_gb=60"])
def test_weights_that_seem_too_large_are_only_warned_of(llama, flags):
    server = ("--", "vllm", "serve", llama, *flags.split())
    done = plan("--cluster", "2x8", "--tp", "8", "--gpu-memory", "80G", *server)
    assert done.returncode == 0
    assert ("unlikely to fit" in done.stdout + done.stderr) == (not flags)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--cluster 2x8 --tp 6 --model LLAMA", "128 attention heads"),
        ("--cluster 2x8 --tp 8 --instances 2 --ep --model LLAMA", "no experts"),
        ("--cluster 2x8 --model /no/such/model", "/no/such/model"),
        ("--cluster 2x8 --tp 2 --instances 9 -- vllm serve m", "can hold 8"),
        ("--cluster two -- vllm serve m", "such as 2x8"),
        ("--cluster 2x8 --tp 0 -- vllm serve m", "--tp cannot be '0'"),
        ("--tp 2 -- vllm serve m", "--cluster"),
        ("--cluster 2x8 -- python train.py", "no server to start"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(llama, words, expected):
    done = plan(*words.replace("LLAMA", str(llama)).split())
    assert done.returncode == 1
    assert expected in done.stderr


def test_a_range_from_none_shows_what_an_extra_job_runs():
    words = ("--json", "--instances=0-4", "--tp=16", "--", "vllm", "serve", "m")
    (group,) = json.loads(subprocess.check_output([BUILD / "slurm-vllm", "plan", *words]))["groups"]
    assert {launch["node"] for launch in group["launches"]} == {"extra0", "extra1"}
