"""`LLM()` and `vllm run-batch` of real vLLM, on two nodes, beside runs with no option of ours."""

import json
import re
import signal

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
    return [(type(it).__name__, it.request_id, it.prompt, [each.text for each in it.outputs]) for it in outputs]

GREEDY = SamplingParams(temperature=0, max_tokens=6)
PROMPTS = [f"{number} is a number that" for number in range(24)]
"""


def wait_for_instances(cluster, job, number):
    def are_up():
        assert not job.has_ended()
        ranks = [rank for service in services(cluster, job) for rank in service["ranks"]]
        return [rank["state"] for rank in ranks] == ["serving"] * number

    wait_until(are_up, "every instance", TIMEOUT)


def requests_by_node(job):
    return {
        node: int(number)
        for node, number in re.findall(r"instance \d on (\w+): (\d+) req", job.output())
    }


def beside_control(cluster, code, options=TWO, instances=2):
    """The script waits for `go`, as it might for its data, so that every instance has a share."""
    cluster.write("gen.py", PRELUDE + code)
    go = cluster.write("go", "")
    control = cluster.submit("python gen.py", *PLAIN)
    assert control.wait(TIMEOUT) == 0
    go.unlink()
    job = cluster.submit("python gen.py", *options)
    wait_for_instances(cluster, job, instances)
    go.touch()
    assert job.wait(TIMEOUT) == 0
    assert "slurm-vllm: warning" not in job.output().lower()
    if instances == 2:
        assert min(requests_by_node(job)[node] for node in ("n1", "n2")) > 0
    return control, job


def test_an_llm_script_gives_the_texts_that_it_gives_alone(real_cluster):
    code = f"""
from vllm.sampling_params import BeamSearchParams
llm = load("{TP2_MODEL}")
tell("greedy", made(llm.generate(PROMPTS, GREEDY)))
seeded = [SamplingParams(seed=it, n=1 + it % 2, max_tokens=4) for it in range(8)]
tell("seeded", made(llm.generate(PROMPTS[:8], seeded)))
chats = [[dict(role="user", content=it)] for it in PROMPTS[:4]]
tell("chat", made(llm.chat(chats, GREEDY, chat_template="{{{{ messages[0].content }}}}")))
beams = llm.beam_search([dict(prompt=it) for it in PROMPTS[:2]], BeamSearchParams(2, 3))
tell("beams", [[each.text for each in it.sequences] for it in beams])
assert llm.reset_prefix_cache()
tell("samples", len({{it.outputs[0].text for it in llm.generate(["Once"] * 8, SamplingParams(min_tokens=16))}}))
try:
    llm.generate([*PROMPTS, dict(prompt_token_ids=[10**6])], GREEDY)
except Exception as error:
    tell("error", [type(error).__name__, str(error), made(llm.generate(PROMPTS[:2], GREEDY))])
"""
    control, job = beside_control(real_cluster, code)
    for name in ("greedy", "seeded", "chat", "beams", "samples", "error"):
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
    cluster.write("plain.jinja", "{{ messages[0].content }}")
    batch = f"vllm run-batch -i in.jsonl -o out.jsonl --model {TP2_MODEL} --chat-template plain.jinja {FLAGS}"
    assert cluster.submit(batch, *PLAIN).wait(TIMEOUT) == 0
    expected = rows(cluster)

    job = cluster.submit(batch, *TWO)
    wait_until(
        lambda: len(journalled(cluster)) >= 40 or job.has_ended(), "half of the rows", TIMEOUT
    )
    job.signal("catch .* run-batch", signal.SIGKILL)
    assert job.wait() != 0 and not (cluster.work / "out.jsonl").exists()
    kept = journalled(cluster)

    job = cluster.submit(batch, *TWO)
    assert job.wait(TIMEOUT) == 0
    found = rows(cluster)
    assert gist(found) == gist(expected)
    assert [list(row) for row in found] == [list(row) for row in expected]
    assert all(row in found for row in kept) and len(kept) < 90
    assert "93 rows answered and 3 failed" in job.output()


@slow
@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_an_llm_spans_two_nodes(real_cluster, backend):
    code = f'tell("greedy", made(load("{TP2_MODEL}").generate(PROMPTS[:4], GREEDY)))'
    options = ("--vllm-tp=2", f"--vllm-backend={backend}")
    control, job = beside_control(real_cluster, code, options, instances=1)
    assert told(job, "greedy") == told(control, "greedy") and job.nodes == ["n1", "n2"]


@slow
def test_a_batch_spans_two_nodes(real_cluster):
    write_input(real_cluster, [request(number, model=TP2_MODEL) for number in range(4)])
    real_cluster.write("plain.jinja", "{{ messages[0].content }}")
    batch = f"vllm run-batch -i in.jsonl -o out.jsonl --model {TP2_MODEL} --chat-template plain.jinja {FLAGS}"
    job = real_cluster.submit(batch, "--vllm-tp=2")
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
    # The harness loads its tasks once it has its model, so they can hold it until all instances are up.
    cluster.write(
        "tasks/gate.py",
        "import os, time\ndef wait(docs):\n  while not os.path.exists('go'): time.sleep(0.1)\n  return docs",
    )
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
