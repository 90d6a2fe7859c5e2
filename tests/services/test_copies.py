"""Data parallel is the default only where its ranks are independent copies of the model."""

import json

import pytest

from harness import Nodes, Refused
from harness.serving import LLAMA, complete, finish, our_lines, serve, services, submit

# Its experts can be cut over 2, 3, 4, 6 or 12 GPUs into whole blocks.
MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 8,
    "moe_intermediate_size": 1536,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
WHY = "so the instances are replicas"


@pytest.fixture
def moe(cluster):
    cluster.write("moe/model.safetensors", "")
    cluster.write("moe/config.json", json.dumps(MOE))
    return "./moe"


def layout_and_reasons(cluster, job):
    (service,) = services(cluster, job)
    finish(job)
    return service["layout"], [line for line in our_lines(job) if WHY in line]


def planned(cluster, *words):
    return json.loads(cluster.run("slurm-vllm", "plan", "--json", *words).stdout)


def test_a_model_with_experts_gets_replicas_as_the_plan_says(cluster, moe):
    job = serve(cluster, "--vllm-instances=5", model=moe, until="all 5 replicas")
    layout, (reason,) = layout_and_reasons(cluster, job)
    assert layout == "replicas"
    plan = planned(cluster, "--cluster=1x8", "--instances=5", "--", "vllm", "serve", moe)
    assert (plan["layout"], plan["restarts"]) == ("replicas", 3)
    assert reason.replace("--vllm-", "--") == f"slurm-vllm: {plan['notes'][0]}"


@pytest.mark.parametrize(
    ("option", "flags"), [("--vllm-layout=dp", ""), ("--vllm-ep", ""), ("--vllm-tp=1", "-dp 2")]
)
def test_the_user_can_choose_data_parallel_for_it(cluster, moe, option, flags):
    job = serve(cluster, "--vllm-instances=2", option, model=moe, flags=flags)
    assert layout_and_reasons(cluster, job) == ("dp", [])


def test_experts_that_fit_only_when_cut_are_cut_if_they_can_be(cluster, moe):
    def layout(instances, memory):
        words = ("--cluster=1x8", f"--instances={instances}", f"--gpu-memory={memory}")
        return planned(cluster, *words, "--", "vllm", "serve", moe)["layout"]

    assert [layout(4, "80G"), layout(4, "64M"), layout(5, "64M")] == ["replicas", "dp", "replicas"]


def test_a_cut_that_cannot_load_is_refused_first(cluster, standin, moe):
    with pytest.raises(Refused, match="5 does not divide their size of 1536; use layout=replicas"):
        cluster.submit("true", f"--vllm-model={moe}", "--vllm-instances=5", "--vllm-layout=dp")
    cluster.activate(standin("0.20.2"))
    job = submit(cluster, "--vllm-tp=4", "--vllm-instances=4", "--vllm-layout=dp", model=moe)
    assert job.wait() == 1
    assert "over 16 GPUs, and pieces of 96 are no multiple of its FP8 block" in job.output()
    assert not cluster.records()


def test_a_release_whose_ranks_share_a_seed_gets_replicas(cluster, standin):
    cluster.activate(standin("0.20.2"))
    job = serve(cluster, "--vllm-instances=2", until="slurm-vllm: ready")
    layout, (reason,) = layout_and_reasons(cluster, job)
    assert layout == "replicas"
    assert "share a seed" in reason
    assert {record["args"]["seed"] for record in cluster.records()} == {0, 1}


def test_mig_slices_get_replicas(make_cluster, standin):
    prolog = standin().parent / "mig-prolog"
    prolog.write_text("#!/bin/sh\necho export CUDA_VISIBLE_DEVICES=MIG-a,MIG-b\n")
    prolog.chmod(0o755)
    cluster = make_cluster(Nodes(1, gpus=2), conf=[f"TaskProlog={prolog}"])
    script = "slurm-vllm plan --json -- vllm serve org/model >plan.json"
    job = serve(cluster, "--vllm-instances=2", before=script, until="all 2 replicas")
    assert complete(cluster, job)["gpus"] in ({"n1": ["MIG-a"]}, {"n1": ["MIG-b"]})
    layout, (reason,) = layout_and_reasons(cluster, job)
    assert layout == json.loads((cluster.work / "plan.json").read_text())["layout"] == "replicas"
    assert "MIG" in reason
