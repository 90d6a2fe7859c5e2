"""Real vLLM (the third-party CPU build) and real Ray, on two nodes."""

import json
import subprocess
import time

import openai
import pytest

from harness import wait_until
from harness.engines import CHAT_MODEL, REAL_VLLM, SMALL_FLAGS, TP2_MODEL, real_vllm_environment
from harness.paths import BUILD, CACHE
from harness.serving import ONE_GPU_EACH, kill_server, slow, submit

START_TIMEOUT = 600


def serve(cluster, model, *options, vllm="vllm"):
    job = cluster.submit(
        f"""
        {vllm} serve {model} --port 8000 {SMALL_FLAGS} &
        server=$!
        trap 'kill $server; wait $server; exit 0' USR1
        wait $server
        """,
        *options,
    )
    job.wait_for_output("slurm-vllm: ready", START_TIMEOUT)
    assert job.nodes == ["n1", "n2"]
    return job


def stop(job):
    job.cancel("--batch", "--signal=USR1")
    assert job.wait() == 0


def complete(cluster, model, prompt, headers=None):
    request = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    answer = cluster.http("http://localhost:8000/v1/completions", request, "n1", headers)
    assert answer.status == 200, answer.text
    return answer.json()["choices"][0]["text"]


def test_data_parallel_on_two_nodes_from_a_script_in_an_image(real_cluster, apptainer):
    """The image is given the machine's libraries and vLLM, and none of Slurm's settings."""
    real_cluster.activate(apptainer.prefix)
    binds = f"/usr:/usr:ro,/etc/alternatives,{CACHE},{real_cluster.work}"
    real_cluster.write("inside.sh", f'#!/bin/sh\n. {REAL_VLLM}/bin/activate\nexec vllm "$@"')
    vllm = f"apptainer exec -B {binds} {apptainer.image} ./inside.sh"
    job = serve(real_cluster, CHAT_MODEL, "--vllm-tp=1", "--vllm-instances=2", vllm=vllm)
    engines = job.processes("VLLM::EngineCore")
    assert {each.host for each in engines} == {"n1", "n2"}
    assert all("in the container of: " in log for log in job.logs().values())
    for rank in "01":
        headers = {"X-data-parallel-rank": rank}
        assert "Paris" in complete(real_cluster, CHAT_MODEL, "The capital of France is", headers)
    stop(job)


@pytest.mark.parametrize(("backend", "worker"), [("ray", "ray::Ray"), ("mp", "VLLM::Worker")])
def test_tensor_parallel_on_two_nodes(real_cluster, backend, worker):
    options = ("-N2", "--gres=gpu:1", "--vllm-tp=2", f"--vllm-backend={backend}")
    job = serve(real_cluster, TP2_MODEL, *options)
    assert {each.host for each in job.processes(worker)} == {"n1", "n2"}
    # Half of the weights on each node: a wrong join gives noise, not the next numbers.
    assert complete(real_cluster, TP2_MODEL, "1, 2, 3, 4, 5, 6,").startswith(" 7, 8")
    stop(job)


def test_replicas_stream_while_one_is_killed_and_comes_back(real_cluster):
    options = (*ONE_GPU_EACH, "--vllm-instances=2", "--vllm-layout=replicas")
    job = serve(real_cluster, CHAT_MODEL, *options)
    job.wait_for_output("all 2 replicas are serving", START_TIMEOUT)

    def ask():
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(
            model=CHAT_MODEL, messages=messages, max_tokens=12, temperature=0, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    def requests_on_n2():
        return job.logs()[f"{job.id}.{CHAT_MODEL.split('/')[1]}.n2.replica1-head.log"].count(
            "/v1/chat/completions HTTP"
        )

    client = openai.OpenAI(base_url="http://10.77.0.1:8000/v1", api_key="none", max_retries=0)
    with real_cluster.network("login"), client:
        ask()
        kill_server(job, "n2")
        for _ in range(4):
            ask()
        job.wait_for_output("replica 1 is serving again", START_TIMEOUT)
    before = requests_on_n2()
    for number in range(4):
        body = {
            "model": CHAT_MODEL,
            "messages": [{"role": "user", "content": str(number)}],
            "max_tokens": 2,
        }
        assert real_cluster.http("http://n1:8000/v1/chat/completions", body).status == 200
    stop(job)
    assert requests_on_n2() > before
    assert "served 0 requests" not in job.output()


@slow
@pytest.mark.parametrize("layout", ["dp", "replicas"])
def test_the_same_engines_serve_after_a_cut(real_cluster, layout):
    options = (*ONE_GPU_EACH, "--vllm-instances=2", f"--vllm-layout={layout}")
    job = serve(real_cluster, CHAT_MODEL, *options)
    if layout == "replicas":
        job.wait_for_output("all 2 replicas are serving", START_TIMEOUT)

    def engines():
        return {(each.host, each.pid) for each in job.processes("VLLM::EngineCore")}

    def ask(rank):
        headers = {"X-data-parallel-rank": rank} if layout == "dp" else None
        assert "Paris" in complete(real_cluster, CHAT_MODEL, "The capital of France is", headers)

    before = engines()
    real_cluster.cut("n2")
    job.wait_for_output("n2 has been silent")
    # The length of the cut is the test's input, and the first node serves all through it.
    end = time.monotonic() + 20
    wait_until(lambda: ask("0") or time.monotonic() > end, "the cut to have lasted")
    real_cluster.heal("n2")
    job.wait_for_output("n2 is back" if layout == "dp" else "replica 1 is serving again")
    for rank in "01":
        ask(rank)
    assert engines() == before
    stop(job)


def assert_false_ready_is_caught(job):
    assert job.wait(START_TIMEOUT) != 0
    assert "Application startup complete" in job.output()
    assert "slurm-vllm: ready" not in job.output()
    report = job.output().rpartition("slurm-vllm: error: ")[2]
    assert "it said: " in report
    return report


@slow
def test_a_pipeline_that_dies_on_its_first_request_is_a_failure(real_cluster):
    """The CPU build cannot run it, yet answers /health with 200."""
    options = (*ONE_GPU_EACH, "--vllm-tp=1", "--vllm-pp=2", "--vllm-backend=mp")
    assert_false_ready_is_caught(submit(real_cluster, *options, model=TP2_MODEL, flags=SMALL_FLAGS))


@slow
def test_experts_that_cannot_run_are_a_failure(real_cluster):
    config = {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 128,
        "intermediate_size": 256, "moe_intermediate_size": 128, "num_attention_heads": 2,
        "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2, "num_experts": 4,
        "num_experts_per_tok": 2, "vocab_size": 49152, "max_position_embeddings": 256,
    }  # fmt: skip
    folder = real_cluster.write("moe/config.json", json.dumps(config)).parent
    flags = f"{SMALL_FLAGS} --load-format dummy --tokenizer {CHAT_MODEL}"
    options = (*ONE_GPU_EACH, "--vllm-instances=2", "--vllm-ep")
    job = submit(real_cluster, *options, model=folder, flags=flags)
    assert "NotImplementedError" in assert_false_ready_is_caught(job)


@slow
def test_data_parallel_over_ray(real_cluster):
    job = serve(real_cluster, CHAT_MODEL, *ONE_GPU_EACH, "--vllm-instances=2", "--vllm-backend=ray")
    for rank in "01":
        headers = {"X-data-parallel-rank": rank}
        assert "Paris" in complete(real_cluster, CHAT_MODEL, "The capital of France is", headers)
    stop(job)


@slow
@pytest.mark.timeout(1800)
def test_a_second_job_finds_what_the_first_compiled(real_cluster):
    site = f'format = 1\ncache_dir = "{real_cluster.work}"'
    env = {"SLURM_VLLM_CONFIG": str(real_cluster.write("site.toml", site))}
    flags = SMALL_FLAGS.replace("--enforce-eager", "")
    found = []
    for node in ("n1", "n2"):
        # Another node each time, so that nothing can come from /tmp.
        options = ("--vllm-tp=1", "-w", node)
        job = submit(real_cluster, *options, model=TP2_MODEL, flags=flags, env=env)
        job.wait_for_output("slurm-vllm: ready", 1200)
        request = {"model": TP2_MODEL, "prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0}
        answer = real_cluster.http(f"http://{job.nodes[0]}:8000/v1/completions", request)
        assert answer.json()["choices"][0]["text"].startswith(" 7, 8")
        wait_until(lambda: list(real_cluster.work.glob("*/compiled/*.generation")), "the cache")
        stop(job)
        # The CPU build reads its own file and then fails on it, as it lacks `finalize_loading`.
        found.append(any(sign in job.output() for sign in ("Directly load", "finalize_loading")))
    assert found == [False, True]


PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from ray.scripts.scripts import start

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for argv in json.load(sys.stdin):
    if argv[1] == "start":
        start.make_context("start", argv[2:])
    else:
        arguments = parser.parse_args(argv[1:])
        serve.validate(arguments)
    print("accepted")
"""
SHAPES = [
    "1x8 --tp 2 --instances 4",
    "2x8 --tp 2 --instances 8",
    "8,4 --tp 2 --instances 5",
    "2x8 --instances 16 --ep",
    "2x8 --tp 8 --pp 2 --backend ray",
    "2x8 --tp 8 --pp 2 --backend mp",
    "4x8 --tp 8 --pp 2 --instances 2",
    "4x8 --tp 16 --instances 2 --ep",
    "16x4 --tp 2 --instances 32 --backend ray",
    "4x4 --tp 8 --instances 2 --backend ray --layout dp",
]


@pytest.mark.real
def test_real_vllm_and_ray_accept_every_planned_command():
    commands = []
    for shape in SHAPES:
        plan = [BUILD / "slurm-vllm", "plan", "--json", "--vllm-version=0.32.0", "--cluster"]
        printed = subprocess.check_output([*plan, *shape.split(), "--", "vllm", "serve", "org/m"])
        launches = [each for group in json.loads(printed)["groups"] for each in group["launches"]]
        commands += [each["argv"] for each in launches if each["role"] != "ray-check"]
    wrong = [*commands[0], "--no-such-flag"]
    done = subprocess.run(
        [REAL_VLLM / "bin/python", "-c", PARSE],
        input=json.dumps([*commands, wrong]),
        env=real_vllm_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.count("accepted") == len(commands) > 40, done.stderr
    assert "unrecognized arguments: --no-such-flag" in done.stderr


@pytest.mark.real
def test_plan_has_real_vllm_check_a_scripts_flags(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(f'#!/bin/bash\n{REAL_VLLM}/bin/vllm serve {CHAT_MODEL} {SMALL_FLAGS} "$@"\n')

    def plan(*flags):
        words = [
            BUILD / "slurm-vllm",
            "plan",
            "--cluster=2x1",
            "--vllm-instances=2",
            script,
            *flags,
        ]
        env = {"PATH": "/usr/bin", "HOME": str(tmp_path), **real_vllm_environment()}
        return subprocess.run(words, env=env, capture_output=True, text=True)

    good = plan()
    assert (good.returncode, good.stderr) == (0, "") and "--headless" in good.stdout
    typo = plan("--enable-prefix-cashing")
    assert typo.returncode == 1 and "arguments: --enable-prefix-cashing" in typo.stderr
