"""A script's `LLM()` uses every instance, and gives what one engine would."""

import signal

import pytest

from harness import wait_until
from harness.serving import model_folder, services
from offline.helpers import TWO, python, told

WORKER = r"slurm_worker\.py"


def test_outputs_are_those_of_one_engine_and_the_script_runs_once(cluster):
    # Or the first node's workers could finish each prompt before the script has sent the next.
    cluster.set_faults("token-delay=0.002")
    code = """
        open("ran", "a").write(os.environ["SLURM_JOB_ID"] + " ")
        before = dict(os.environ)
        llm = everywhere(LLM("m", max_num_seqs=4))
        assert dict(os.environ) == before and os.environ["PYTHONPATH"] == "/own"
        params = [SamplingParams(1 + it % 7, temperature=it % 2, seed=it) for it in range(200)]
        outputs = llm.generate(MANY, params, use_tqdm=lambda total: tell("total", total))
        embedded = llm.embed(MANY)
        outputs += embedded + llm.generate("one", SamplingParams(temperature=0))
        try:
            llm.generate([*MANY, "long " * 5000, *MANY])
        except ValueError as error:
            tell("error", [str(error), llm.llm_engine.has_unfinished_requests()])
        outputs += llm.generate(MANY, SamplingParams(temperature=0))
        tell("outputs", [(each.request_id, each.prompt, each.outputs[0].text) for each in outputs])
        tell("hosts", [hosts(outputs[:200]), hosts(embedded), llm.most_in_core])
        samples = texts(llm.generate(["same"] * 64))
        tell("samples", len(set(samples)))
        engine = llm.llm_engine
        tell("engine", [engine.__class__.__name__, engine.model_config.max_model_len])
        """
    # As lm-evaluation-harness is run. The word `vllm` makes it look like a server at first.
    run = "PYTHONPATH=/own python gen.py --model vllm"
    control = python(cluster, code, "--gres=gpu:1", run=run)
    job = python(cluster, code, "--vllm-instances=12", run=run)
    assert (control.wait(), job.wait()) == (0, 0)
    for name in ("outputs", "total", "error", "samples", "engine"):
        assert told(job, name) == told(control, name)
    assert told(job, "hosts") == [job.nodes, job.nodes, 12 * 8] and len(job.nodes) == 2
    assert sorted((cluster.work / "ran").read_text().split()) == [str(control.id), str(job.id)]
    assert "warning" not in job.output().lower()
    assert "slurm-vllm: served 665 requests" in job.output()


def test_a_late_instance_joins_and_a_dead_ones_prompts_go_to_the_others(cluster):
    cluster.set_faults("hang-at-start@n2", "token-delay=0.002")
    code = """
        llm = LLM("m", max_num_seqs=4)
        tell("early", hosts(llm.generate(MANY[:20])))
        first = everywhere(llm).generate(["same"] * 16)
        llm.update_weight_version("2")
        tell("up", 1)
        wait_for("stalled")
        tell("outputs", [[each.prompt for each in llm.generate(MANY)] == MANY])
        while "n2" not in hosts(again := llm.generate(["same"] * 16)):
            pass
        tell("repeats", len(set(texts(first)) & set(texts(again))))
        tell("calls", found(again, "calls"))
        """
    job = python(cluster, code, *TWO, "-w", "n1,n2")
    assert told(job, "early") == ["n1"]
    cluster.set_faults("token-delay=0.002")
    told(job, "up")
    cluster.set_faults("token-delay=0.002", "die-on-first-request@n2")
    cluster.write("stalled", "")
    job.wait_for_output("replica 1 on n2 exited")
    cluster.set_faults("token-delay=0.002")
    assert job.wait() == 0
    assert (told(job, "outputs"), told(job, "repeats")) == ([True], 0)
    assert told(job, "calls") == ["n1 ['sleep', 'wake_up', 'version 2']", "n2 ['version 2']"]


@pytest.mark.parametrize("fault", ["a hung engine", "a killed supervisor"])
def test_the_script_finishes_alone_after(cluster, fault):
    code = """
        llm = everywhere(LLM("m"))
        tell("up", 1)
        wait_for("go")
        outputs = llm.generate(MANY)
        tell("done", [len(outputs), hosts(outputs)])
        """
    job = python(cluster, code, *TWO, "-w", "n1,n2", "--vllm-stall-timeout=2s")
    told(job, "up")
    cluster.set_faults("no-tokens@n2")
    cluster.write("go", "")
    if fault == "a killed supervisor":
        job.signal("catch .* slurm_vllm_offline llm", signal.SIGKILL)
    assert told(job, "done") == [200, ["n1"]]
    job.wait()
    assert ("made no token for 2" if "hung" in fault else "their service has ended") in job.output()


def test_a_prompt_that_kills_engines_ends_in_vllms_own_error(cluster):
    job = python(cluster, 'everywhere(LLM("m")).generate([*MANY[:9], "STANDIN_POISON"])', *TWO)
    assert job.wait() == 1
    assert "EngineDeadError: EngineCore encountered an issue" in job.output()


def test_what_cannot_be_mirrored_leaves_only_the_first_instance(cluster):
    cluster.write("lib/site-packages/tuner.py", "def pause(self, seconds): pass")
    code = """
        import vllm.v1.engine.llm_engine as inner
        sys.path.append("lib/site-packages")

        def after(name, change, before=lambda: None):
            print("trying", name, flush=True)
            before()
            llm = everywhere(LLM("m"))
            llm.enqueue(MANY[:20])
            change(llm)
            llm.wait_for_completion()
            tell(name, hosts(llm.generate(MANY)))

        def patch(function):
            inner.EngineCore.pause = function

        def with_library():
            import tuner
            patch(tuner.pause)

        own = inner.EngineCore.pause
        after("nothing", lambda llm: llm.reset_prefix_cache())
        after("rpc", lambda llm: llm.collective_rpc("load"))
        after("core", lambda llm: llm.llm_engine.engine_core)
        after("config", lambda llm: setattr(llm.llm_engine.model_config, "max_model_len", 9))
        after("later", lambda llm: patch(lambda self, seconds: None))
        after("earlier", lambda llm: None)
        after("library", lambda llm: None, with_library)
        patch(own)
        from vllm import ModelRegistry
        ModelRegistry.register_model("Mine", type("M", (), {}))
        after("model", lambda llm: None)
        """
    job = python(cluster, code, *TWO)
    assert job.wait() == 0
    assert told(job, "nothing") == job.nodes
    said = dict(part.split("\n", 1) for part in job.output().split("trying ")[1:])
    patched = "patched vllm.v1.engine.llm_engine.EngineCore.pause"
    for name, why in {
        "rpc": "called collective_rpc",
        "core": "used llm_engine.engine_core",
        "config": "changed model_config.max_model_len",
        **dict.fromkeys(["later", "earlier", "library"], patched),
        "model": "registered the model Mine",
    }.items():
        assert told(job, name) == job.nodes[:1]
        assert f"uses only its first instance, as the script has {why}" in said[name]


def test_local_files_reach_every_instance_and_one_id_is_one_adapter(cluster):
    model_folder(cluster, weights=b"base")
    cluster.set_faults("token-delay=0.002")
    code = """
        import shutil
        def adapter(name, mark):
            os.makedirs(f"/tmp/own/{name}", exist_ok=True)
            open(f"/tmp/own/{name}/adapter_config.json", "w").write("{}")
            open(f"/tmp/own/{name}/adapter_model.bin", "w").write(mark)
            return f"/tmp/own/{name}"

        llm = everywhere(LLM(shutil.copytree("model", "/tmp/own/model"), enable_lora=True))
        pair = [LoRARequest("a", 1, adapter("a", "A")), LoRARequest("b", 2, adapter("b", "B"))]
        # The first prompts are dealt in turn, so each instance gets both, however slow it is.
        outputs = llm.generate(MANY, lora_request=[pair[it // 2 % 2] for it in range(200)])
        assert outputs[0].lora_request == outputs[1].lora_request == pair[0]
        halves = [found(outputs[at::4] + outputs[at + 1::4], "adapter") for at in (0, 2)]
        tell("first", [found(outputs, "weights"), *halves])
        again = LoRARequest("a", 3, adapter("a", "C"))
        tell("new id", found(llm.generate(MANY, lora_request=again), "adapter"))
        tell("old id", found(llm.generate(MANY, lora_request=pair[0]), "adapter"))
        shutil.rmtree("/tmp/own")
        """
    job = python(cluster, code, *TWO, "-w", "n1,n2")
    assert job.wait() == 0
    assert told(job, "first") == [[f"n1 {mark}", f"n2 {mark}"] for mark in ("base", "A", "B")]
    assert (told(job, "new id"), told(job, "old id")) == (["n1 C", "n2 C"], ["n1 A"])
    assert "adapter 1 now has other files" in job.output()


def test_a_worker_never_answers_from_weights_that_changed_while_it_loaded(cluster):
    model_folder(cluster, weights=b"old")
    cluster.set_faults("hang-at-start@n2")
    code = """
        llm = LLM("./model")
        tell("up", 1)
        tell("weights", found(everywhere(llm).generate(MANY), "weights"))
        """
    job = python(cluster, code, *TWO, "-w", "n1,n2")
    told(job, "up")
    model_folder(cluster, weights=b"newer")
    cluster.set_faults()
    assert (job.wait(), told(job, "weights")) == (0, ["n1 old"])
    assert "the model's files changed" in job.output()


def test_deleting_an_llm_frees_its_gpus_and_so_does_a_kill(cluster):
    code = """
        for model in "ab":
            llm = everywhere(LLM(model))
            tell(model, hosts(llm.generate(MANY)))
            wait_for(f"delete-{model}")
            del llm
            tell("deleted", 1)
            wait_for("next")
        """
    job = python(cluster, code, *TWO, run="python gen.py; sleep 60")
    assert told(job, "a") == job.nodes
    wait_until(
        lambda: sum(it["requests"] for it in services(cluster, job)[0]["ranks"]) == 200, "counts"
    )
    assert (
        "has only offline work" in cluster.run("slurm-vllm", "url", str(job.id), check=False).stderr
    )
    cluster.write("delete-a", "")
    told(job, "deleted")
    assert not job.processes(f"{WORKER}|VLLM::")
    cluster.write("next", "")
    assert told(job, "b") == job.nodes
    job.signal(r"^python gen\.py", signal.SIGKILL)
    wait_until(lambda: not job.processes(f"{WORKER}|slurm-agent"), "the workers to end")
    job.cancel()


@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_instances_span_nodes(cluster, backend):
    code = """
        llm = everywhere(LLM("m"))
        tell("places", sorted({"+".join(each.standin["hosts"]) for each in llm.generate(MANY)}))
        wait_for("killed")
        llm.generate(MANY)
        """
    options = ("--vllm-tp=8", "--vllm-pp=2", "--vllm-instances=2", f"--vllm-backend={backend}")
    job = python(cluster, code, *options)
    assert told(job, "places") == ["n1+n2", "n3+n4"]
    job.signal("^VLLM::|^ray::", signal.SIGKILL, "n2")
    cluster.write("killed", "")
    assert job.wait() == 1
    assert "EngineDeadError" in job.output()


def test_sizing_reads_the_scripts_own_size(cluster):
    code = (
        'tell("gpus", found(everywhere(LLM("m", tensor_parallel_size=4)).generate(MANY), "gpus"))'
    )
    job = python(cluster, code, "--vllm-instances=4")
    assert (job.wait(), len(told(job, "gpus")), len(job.nodes)) == (0, 4, 2)


@pytest.mark.parametrize(
    ("run", "option", "said"),
    [
        ("srun -N2 -n2 python gen.py", (), ""),
        ("WORLD_SIZE=2 python gen.py", (), ""),
        ("VLLM_DP_RANK=0 python gen.py", (), ""),
        ("python gen.py", ("--vllm-only=other",), ""),
        ("VLLM_USE_V1=0 python gen.py", (), "is not one that slurm-vllm knows"),
        ("python gen.py lambda", (), "cannot be sent to another process"),
        ("python gen.py", ("--vllm-instances=1", "--vllm-nodes=1"), "has no free GPU for it"),
    ],
    ids=["tasks", "torchrun", "data parallel", "only", "unknown", "arguments", "no room"],
)
def test_it_runs_as_written(cluster, run, option, said):
    code = """
        llm = LLM("m", **({"hf_overrides": lambda it: it} if sys.argv[1:] else {}))
        tell("done", len(hosts(llm.generate(MANY))))
        """
    job = python(cluster, code, *TWO, *option, run=run)
    assert (job.wait(), told(job, "done")) == (0, 1)
    assert said in job.output() and "starting m" not in job.output()
    assert ("runs as written, on one engine" in job.output()) == bool(said)
