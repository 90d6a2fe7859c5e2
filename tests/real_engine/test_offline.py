"""`LLM()` and `vllm run-batch` of real vLLM, on two nodes, beside runs with no option of ours."""

import json
import re
import signal
import textwrap

import pytest

from harness import wait_until
from harness.engines import REAL_VLLM, SMALL_FLAGS, TP2_MODEL
from harness.serving import ONE_GPU_EACH, services, slow
from offline.helpers import gist, journalled, request, rows, told, write_input
from real_engine.test_weights import CAPITALS, LM_EVAL, results, snapshot, write_tasks

TIMEOUT = 600
PLAIN = ("--gres=gpu:1",)
TWO = (*ONE_GPU_EACH, "--vllm-instances=2")
# In bfloat16, which requests share a batch can change a greedy token.
FLAGS = SMALL_FLAGS.replace("bfloat16", "float32")
# With a third node for the control, which runs at the same time.
pytestmark = pytest.mark.parametrize("real_cluster", [3], indirect=True, ids=[""])
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
BATCH = (
    f"vllm run-batch -i in.jsonl -o out.jsonl --model {TP2_MODEL} {FLAGS}"
    " --chat-template '{{ messages[0].content }}'"
)
PRELUDE = """
import json, os, time
from vllm import LLM, SamplingParams

def load(model, **more):
    small = dict(max_model_len=256, max_num_seqs=8, max_num_batched_tokens=256, enforce_eager=True)
    memory = dict(kv_cache_memory_bytes=100_000_000, gpu_memory_utilization=0.05)
    llm = LLM(model, **{"dtype": "float32", **small, **memory, **more})
    while not os.path.exists("go"):
        time.sleep(0.1)
    return llm

def tell(name, value):
    print(f"\\n{name}: {json.dumps(value)}", flush=True)

def made(outputs):
    texts = lambda it: [each.text for each in it.outputs]
    return [(type(it).__name__, it.request_id, it.prompt, texts(it)) for it in outputs]

GREEDY = SamplingParams(temperature=0, max_tokens=6)
PROMPTS = [f"{number} is a number that" for number in range(24)]
"""


def wait_for_instances(cluster, job, number):
    def are_up():
        assert not job.has_ended()
        assert not re.search("(?i)slurm-vllm: (warning|going on)", job.output())
        ranks = [rank for service in services(cluster, job) for rank in service["ranks"]]
        return [rank["state"] for rank in ranks] == ["serving"] * number

    wait_until(are_up, "every instance", TIMEOUT)


def requests_by_node(job):
    return {
        node: int(number)
        for node, number in re.findall(r"instance \d on (\w+): (\d+) req", job.output())
    }


def beside_control(cluster, code, options=TWO, instances=2, **more):
    """The script waits for `go`, as it might for its data, so that every instance has a share."""
    # The CPU build spawns its engine, so the script needs a guard.
    cluster.write("gen.py", f'{PRELUDE}\nif __name__ == "__main__":{textwrap.indent(code, " ")}')
    job = cluster.submit("python gen.py", *options, "-w", "n1,n2", **more)
    control = cluster.submit("python gen.py", *PLAIN, "-w", "n3", **more)
    wait_for_instances(cluster, job, instances)
    cluster.write("go", "")
    assert (control.wait(TIMEOUT), job.wait(TIMEOUT)) == (0, 0)
    assert "slurm-vllm: warning" not in job.output().lower()
    if instances == 2:
        assert min(requests_by_node(job)[node] for node in ("n1", "n2")) > 0
    return control, job


def test_an_llm_script_gives_the_texts_that_it_gives_alone(real_cluster):
    code = f"""
llm = load("{TP2_MODEL}")
tell("greedy", made(llm.generate(PROMPTS, GREEDY)))
chats = [[dict(role="user", content=it)] for it in PROMPTS[:4]]
tell("chat", made(llm.chat(chats, GREEDY, chat_template="{{{{ messages[0].content }}}}")))
assert llm.reset_prefix_cache()
try:
    llm.generate([*PROMPTS, dict(prompt_token_ids=[10**6])], GREEDY)
except Exception as error:
    tell("error", [type(error).__name__, str(error), made(llm.generate(PROMPTS[:2], GREEDY))])
"""
    control, job = beside_control(real_cluster, code)
    for name in ("greedy", "chat", "error"):
        assert told(job, name) == told(control, name)


@slow
@pytest.mark.timeout(900)
def test_seeds_samples_and_beams(real_cluster):
    code = f"""
from vllm.sampling_params import BeamSearchParams
llm = load("{TP2_MODEL}")
seeded = [SamplingParams(seed=it, n=1 + it % 2, max_tokens=4) for it in range(8)]
tell("seeded", made(llm.generate(PROMPTS[:8], seeded)))
beams = llm.beam_search([dict(prompt=it) for it in PROMPTS[:2]], BeamSearchParams(2, 3))
tell("beams", [[each.text for each in it.sequences] for it in beams])
samples = llm.generate(["Once"] * 8, SamplingParams(min_tokens=16))
tell("samples", len({{it.outputs[0].text for it in samples}}))
"""
    control, job = beside_control(real_cluster, code)
    for name in ("seeded", "beams"):
        assert told(job, name) == told(control, name)
    assert told(job, "samples") == 8


@pytest.mark.timeout(900)
def test_a_batch_that_is_killed_half_way_gives_the_rows_of_a_plain_one(real_cluster):
    cluster = real_cluster
    lines = [request(number, model=TP2_MODEL, max_tokens=8) for number in range(96)]
    lines[3] = request(3, model="other")
    lines[5] = request(5, model=TP2_MODEL, stream=True)
    lines[6] = json.dumps({**json.loads(lines[6]), "url": "/v1/embeddings", "body": {"input": "a"}})
    write_input(cluster, lines)
    job = cluster.submit(BATCH, *TWO)
    wait_until(
        lambda: len(journalled(cluster)) >= 40 or job.has_ended(), "half of the rows", TIMEOUT
    )
    job.signal("catch .* run-batch", signal.SIGKILL)
    assert job.wait() != 0 and not (cluster.work / "out.jsonl").exists()
    kept = journalled(cluster)

    control = cluster.submit(f"{BATCH} -o plain.jsonl", *PLAIN)
    job = cluster.submit(BATCH, *PLAIN, "--vllm-instances=1")
    assert (control.wait(TIMEOUT), job.wait(TIMEOUT)) == (0, 0)
    found, expected = rows(cluster), rows(cluster, "plain.jsonl")
    assert gist(found) == gist(expected)
    assert [list(row) for row in found] == [list(row) for row in expected]
    assert all(row in found for row in kept) and len(kept) < 90
    assert "93 rows answered and 3 failed" in job.output()


@slow
def test_pooling_methods_of_one_llm_after_another(real_cluster):
    code = """
def show(name, outputs, field):
    values = [getattr(it.outputs, field) for it in outputs]
    tell(name, [(type(it).__name__, it.request_id, it.prompt_token_ids) for it in outputs])
    tell(name + " values", sum((torch.as_tensor(it).flatten().tolist()[:4] for it in values), []))
import gc, torch
llm = load("sentence-transformers/all-MiniLM-L6-v2", runner="pooling")
show("embed", llm.embed(PROMPTS * 4), "embedding")
show("encode", llm.encode(PROMPTS, pooling_task="embed"), "data")
show("similar", llm.score("a number", PROMPTS), "score")
del llm
gc.collect()
llm = load("cross-encoder/ms-marco-MiniLM-L6-v2", runner="pooling")
llm.sleep(0), llm.wake_up()
show("classify", llm.classify(PROMPTS), "probs")
show("score", llm.score(PROMPTS, PROMPTS[::-1]), "score")
"""
    control, job = beside_control(real_cluster, code, env=IN_PROCESS)
    for name in ("embed", "encode", "similar", "classify", "score"):
        assert told(job, name) == told(control, name)
        values = f"{name} values"
        assert told(job, values) == pytest.approx(told(control, values), abs=1e-4)


@slow
@pytest.mark.timeout(900)
def test_an_image_that_comes_twice_and_an_adapter_on_one_node(real_cluster):
    code = """
import shutil, tempfile, torch
from PIL import Image
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest
processor = dict(size=dict(longest_edge=512), do_image_splitting=False)
options = dict(mm_processor_kwargs=processor, enable_lora=True, max_num_seqs=2)
llm = load("HuggingFaceTB/SmolVLM-256M-Instruct", **options)
text = "<|im_start|>User:<image>Which colour is this?<end_of_utterance>\\nAssistant:"
images = [Image.new("RGB", (64, 64), colour) for colour in ("red", "red", "red", "blue")]
short = SamplingParams(temperature=0, max_tokens=2)
prompts = [dict(prompt=text, multi_modal_data=dict(image=it)) for it in images]
tell("images", made(llm.generate(prompts, short)))
folder = tempfile.mkdtemp()
with open(f"{folder}/adapter_config.json", "w") as config:
    json.dump(dict(r=8, lora_alpha=800, target_modules=["o_proj"]), config)
torch.manual_seed(0)
name = "base_model.model.model.text_model.layers.29.self_attn.o_proj.lora_"
weights = {name + "A.weight": torch.randn(8, 576), name + "B.weight": torch.randn(576, 8)}
save_file(weights, f"{folder}/adapter_model.safetensors")
adapter = LoRARequest("a", 1, folder)
tell("adapted", made(llm.generate(PROMPTS[:1] * 4, short, lora_request=adapter)))
tell("base", made(llm.generate(PROMPTS[:1], short)))
shutil.rmtree(folder)
"""
    control, job = beside_control(real_cluster, code, env=IN_PROCESS)
    for name in ("images", "adapted", "base"):
        assert told(job, name) == told(control, name)
    assert told(job, "images")[0][3] != told(job, "images")[3][3]
    assert told(job, "adapted")[0][3] != told(job, "base")[0][3]


@slow
@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_an_llm_spans_two_nodes(real_cluster, backend):
    code = f'\ntell("greedy", made(load("{TP2_MODEL}").generate(PROMPTS[:4], GREEDY)))'
    options = ("--vllm-tp=2", f"--vllm-backend={backend}")
    control, job = beside_control(real_cluster, code, options, instances=1)
    assert told(job, "greedy") == told(control, "greedy") and job.nodes == ["n1", "n2"]


@slow
def test_a_batch_spans_two_nodes(real_cluster):
    write_input(real_cluster, [request(number, model=TP2_MODEL) for number in range(4)])
    job = real_cluster.submit(BATCH, "--vllm-tp=2")
    assert (job.wait(TIMEOUT), job.nodes) == (0, ["n1", "n2"])
    assert [row[1] for row in gist(rows(real_cluster))] == [200] * 4


@slow
@pytest.mark.timeout(900)
def test_lm_evaluation_harness_gives_the_same_scores_on_two_instances(real_cluster):
    cluster = real_cluster
    write_tasks(cluster)
    (packages,) = REAL_VLLM.glob("lib/python3*/site-packages")
    model = (
        f"pretrained={snapshot()},dtype=float32,max_model_len=256,max_num_seqs=4,enforce_eager=True,"
        "max_num_batched_tokens=256,kv_cache_memory_bytes=100000000,gpu_memory_utilization=0.05"
    )
    # The harness loads its tasks after its model, so they can hold it until all instances are up.
    gate = """
        import os, time
        def wait(docs):
            while not os.path.exists("go"):
                time.sleep(0.1)
            return docs
        """
    cluster.write("tasks/gate.py", gate)
    for task in (cluster.work / "tasks").glob("*.yaml"):
        task.write_text(task.read_text()[:-1] + ", process_docs: !function gate.wait }")
    found = []
    for name, options in {"one": PLAIN, "two": TWO}.items():
        script = f"""
            export PYTHONPATH={packages} HF_HOME=$PWD/hf
            {LM_EVAL} --model vllm --model_args {model} --batch_size auto \\
              --include_path tasks --tasks choose,write --log_samples --output_path {name}
            """
        job = cluster.submit(script, *options)
        if name == "two":
            wait_for_instances(cluster, job, 2)
        go = cluster.write("go", "")
        assert job.wait(TIMEOUT) == 0
        go.unlink()
        found.append(results(cluster, name))
    (scores, generations, likelihoods), two = found
    assert len(generations) == len(CAPITALS) and min(scores) > 0
    assert two == (scores, generations, pytest.approx(likelihoods, abs=1e-3))
    assert min(requests_by_node(job).values()) > 0
