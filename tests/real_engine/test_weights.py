"""Real vLLM on two nodes gives the answers of one plain server, before and after a reload."""

import json
import shutil
import struct

import pytest

from harness import wait_until
from harness.clients import MODEL, Call, answers, succeed
from harness.engines import CHAT_MODEL, SMALL_FLAGS
from harness.paths import CACHE
from harness.serving import ONE_GPU_EACH, finish, services, slow, submit

START_TIMEOUT = 600
TWO = (*ONE_GPU_EACH, "--vllm-instances=2")
FLAGS = f"--served-model-name {MODEL} {SMALL_FLAGS}"
LM_EVAL = CACHE / "lm-eval/bin/lm_eval"
CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo",
    "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Bhutan": "Thimphu",
    "Spain": "Madrid", "Ghana": "Accra", "Nepal": "Kathmandu", "Cuba": "Havana",
}  # fmt: skip


def snapshot():
    cache = CACHE / "huggingface/hub" / f"models--{CHAT_MODEL.replace('/', '--')}"
    return next(cache.glob("snapshots/*"))


def start(cluster, *options, **more):
    job = submit(cluster, *options, **more)
    job.wait_for_output("Application startup complete", START_TIMEOUT)
    if "--vllm-instances=2" in options:
        cluster.run("slurm-vllm", "url", "--wait", "--all", str(job.id), timeout=START_TIMEOUT)
    return job


def requests_by_rank(cluster, job):
    return [rank["requests"] for rank in services(cluster, job)[0]["ranks"]]


def negate_final_norm(file):
    """Replaces a checkpoint by one that takes the least likely token for the likeliest."""
    data = bytearray(file.read_bytes())
    (header_bytes,) = struct.unpack_from("<Q", data)
    tensor = json.loads(data[8 : 8 + header_bytes])["model.norm.weight"]
    assert tensor["dtype"] == "BF16"
    first, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
    for sign in range(first + 1, end, 2):
        data[sign] ^= 0x80
    file.with_suffix(".new").write_bytes(data)
    file.with_suffix(".new").replace(file)


@pytest.mark.parametrize(
    "layout",
    [(), pytest.param(("--vllm-layout=replicas",), marks=slow)],
    ids=["default", "replicas"],
)
def test_a_local_checkpoint_is_replaced_and_reloaded_on_two_nodes(real_cluster, layout):
    cluster = real_cluster
    cluster.allow_in_tmp("policy")
    policy = shutil.copytree(snapshot(), cluster.tmp("n1") / "policy")
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    job = start(cluster, *TWO, *layout, model="/tmp/policy", flags=FLAGS, env=env)

    def texts():
        """What twelve requests at once get, once both nodes are known to have had some."""
        before = requests_by_rank(cluster, job)
        body = {"model": MODEL, "prompt": "The capital of France is", "temperature": 0}
        found = answers(
            Call(cluster, "/v1/completions", body | {"max_tokens": 4}) for _ in range(12)
        )
        assert {each.status for each in found} == {200}

        def both_served():
            made = [
                now - then for now, then in zip(requests_by_rank(cluster, job), before, strict=True)
            ]
            return sum(made) == 12 and min(made) > 0

        wait_until(both_served, "each node to have made some of the answers")
        return [each.json()["choices"][0]["text"] for each in found]

    assert all("Paris" in text for text in texts())
    negate_final_norm(policy / "model.safetensors")
    succeed(cluster, "/collective_rpc", {"method": "reload_weights"})
    succeed(cluster, "/reset_prefix_cache", {})
    new = texts()
    assert not any("Paris" in text for text in new), new
    assert len(set(new)) == 1, new
    finish(job)


def write_tasks(cluster):
    cities = list(CAPITALS.values())
    rows = (
        {"country": country, "city": cities[at], "choices": [cities[at - n] for n in range(3)]}
        for at, country in enumerate(CAPITALS)
    )
    data = cluster.write("capitals.jsonl", "\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{city}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "temperature": 0},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        cluster.write(f"tasks/{name}.yaml", json.dumps({"task": name, **common, **task}))


def evaluate(cluster, name):
    model = (
        f"model={MODEL},base_url=http://n1:8000/v1/completions,tokenizer={snapshot()},"
        "num_concurrent=4,max_retries=1,max_length=256"
    )
    cluster.run(
        *(LM_EVAL, "--model", "local-completions", "--model_args", model),
        *("--include_path", "tasks", "--tasks", "choose,write"),
        *("--log_samples", "--output_path", name),
        env={"HF_HOME": str(cluster.work / "hf"), "HF_HUB_OFFLINE": "1"},
        timeout=START_TIMEOUT,
    )
    return results(cluster, name)


def results(cluster, name):
    """The scores, the generations and the log-likelihoods."""

    def responses(task):
        (file,) = (cluster.work / name).rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, file.read_text().splitlines()), key=lambda s: s["doc_id"])
        return [each for sample in samples for each in sample["filtered_resps"]]

    (file,) = (cluster.work / name).rglob("results_*.json")
    by_task = json.loads(file.read_text())["results"]
    scores = by_task["choose"]["acc,none"], by_task["write"]["exact_match,none"]
    return scores, responses("write"), [float(each[0]) for each in responses("choose")]


@slow
def test_lm_evaluation_harness_gets_the_results_of_one_plain_server(real_cluster):
    if not LM_EVAL.exists():
        pytest.fail("lm-evaluation-harness is not installed; run `scripts/setup eval`", False)
    cluster = real_cluster
    write_tasks(cluster)
    # In bfloat16, which requests share a batch can change a likelihood by a tenth.
    flags = FLAGS.replace("bfloat16", "float32")
    runs = {
        "plain": ("--gres=gpu:1", "-w", "n1"),
        "dp": (*TWO, "--vllm-layout=dp"),
        "replicas": (*TWO, "--vllm-layout=replicas"),
    }
    found = {}
    for name, options in runs.items():
        job = start(cluster, *options, model=CHAT_MODEL, flags=flags)
        found[name] = evaluate(cluster, name)
        if name != "plain":
            wait_until(lambda job=job: min(requests_by_rank(cluster, job)) > 0, "work on each node")
        finish(job)
    scores, generations, likelihoods = found.pop("plain")
    assert (len(generations), len(likelihoods)) == (len(CAPITALS), 3 * len(CAPITALS))
    assert min(scores) > 0
    for name, each in found.items():
        assert each == (scores, generations, pytest.approx(likelihoods, abs=1e-3)), name
