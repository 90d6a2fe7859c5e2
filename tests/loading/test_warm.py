"""What shortens a start: one download, one read of shared storage, and warm caches."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import engines, wait_until
from harness.serving import (
    DP,
    ONE_GPU_EACH,
    complete,
    finish,
    model_folder,
    our_lines,
    serve,
    start_mock_hub,
    submit,
)

ON_RAY = (*ONE_GPU_EACH, "--vllm-backend=ray")
WEIGHTS = os.urandom(9 << 20)


def on_node(cluster, host, path):
    return cluster.tmp(host) / path.removeprefix("/tmp/")


def with_torch(cluster):
    cluster.write("own/torch-2.0.dist-info/METADATA", "Version: 2.0")
    return "export PYTHONPATH=$PWD/own"


def with_site(cluster, settings):
    file = cluster.write("site.toml", f"format = 1\n{settings}")
    return {"SLURM_VLLM_CONFIG": str(file)}


def test_a_replica_starts_from_the_last_good_compile_cache(cluster):
    options = (*DP, "--vllm-layout=replicas")
    cluster.set_faults("hang-at-start")
    job = submit(cluster, *options)
    wait_until(lambda: len(cluster.records()) == 2, "both replicas")
    for record in cluster.records():
        graph = on_node(cluster, record["host"], record["env"]["VLLM_CACHE_ROOT"]) / "graph"
        graph.write_text("compiled")
    cluster.set_faults()
    job.wait_for_output("replicas are serving")
    finish(job)

    for model, expected in (("org/model", ["compiled"] * 2), ("org/other", [])):
        job = serve(cluster, *options, model=model, until="replicas are serving")
        own = [each for each in cluster.records() if each["env"]["SLURM_JOB_ID"] == str(job.id)]
        graphs = [on_node(cluster, r["host"], r["env"]["VLLM_CACHE_ROOT"]) / "graph" for r in own]
        assert [graph.read_text() for graph in graphs if graph.exists()] == expected
        finish(job)


def test_a_read_only_environment_without_bytecode_gets_a_cache_for_it(cluster):
    bare = cluster.work / "bare"
    install = engines.STANDIN / "install.py"
    subprocess.run([sys.executable, install, bare], check=True, capture_output=True)
    for compiled in list(bare.rglob("*.pyc")):
        compiled.unlink()
    cluster.activate(bare)
    finish(serve(cluster, *DP, before="unset PYTHONDONTWRITEBYTECODE"))
    (prefix,) = {record["env"]["PYTHONPYCACHEPREFIX"] for record in cluster.records()}
    assert list(Path(prefix + str(bare)).rglob("*.pyc"))
    assert not list(bare.rglob("*.pyc"))


def test_the_collector_rests_only_while_a_real_vllm_is_imported(cluster):
    cluster.write("own/sitecustomize.py", "import builtins; builtins.customised = True")
    show = "import gc; print(__name__, gc.isenabled())\n"
    cluster.write("probe/vllm/__init__.py", f"import inner\n{show}")
    cluster.write("probe/vllm/broken.py", f"{show}raise ImportError")
    for name in ("inner", "other"):
        cluster.write(f"probe/{name}.py", show)
    cluster.write("probe/vllm/large.py", "kept = [[] for _ in range(200_000)]")
    probe = """
        import gc, sys, vllm, other
        gc.freeze()
        import vllm.large
        assert gc.get_freeze_count() > 1000
        try:
            import vllm.broken
        except ImportError:
            print(gc.isenabled(), customised, sys.path[1].endswith("/own"))
    """
    cluster.write("probe/run.py", probe)
    job = serve(cluster, *DP, before=with_torch(cluster))
    (path,) = {record["env"]["PYTHONPATH"] for record in cluster.records()}
    assert path.split(":")[1:] == [f"{cluster.work}/own"]
    env = {"PYTHONPATH": path, "PYTHONPYCACHEPREFIX": f"{cluster.work}/bytecode"}
    said = cluster.run("python3", "probe/run.py", host="n2", env=env).stdout.splitlines()
    assert said == [
        "inner False",
        "vllm False",
        "other True",
        "vllm.broken False",
        "True True True",
    ]
    assert not (cluster.work / "bytecode/tmp").exists()
    finish(job)


@pytest.mark.parametrize(("value", "collects"), [("0", True), ("1", False)])
@pytest.mark.parametrize("options", [DP, (*ON_RAY, "--vllm-tp=2")], ids=["dp", "ray"])
def test_the_script_can_keep_the_collector_running_on_every_node(cluster, options, value, collects):
    cluster.write("probe/vllm/__init__.py", "import gc; print(gc.isenabled())")
    cluster.write("probe/run.py", "import vllm")
    before = f"{with_torch(cluster)} SLURM_VLLM_PAUSE_GC={value}"
    job = serve(cluster, *options, before=before)
    # Ray's workers inherit from `ray start`.
    started = [*cluster.records(), *cluster.records("ray")]
    assert {each["host"] for each in started} == {"n1", "n2"}
    for each in started:
        probe = cluster.run("python3", "probe/run.py", host=each["host"], env=each["env"])
        assert probe.stdout == f"{collects}\n"
    finish(job)


def test_a_server_starts_once_its_ray_is_up_and_not_if_that_dies(cluster):
    cluster.set_faults("ray-hang-at-start@n2")
    job = submit(cluster, *ON_RAY, "--vllm-tp=2")
    job.wait_for_output("slowest: Ray on n2")
    assert not job.processes(r"^\S*python\S* \S*vllm serve")
    job.signal("ray start", signal.SIGKILL, "n2")
    assert job.wait() != 0
    assert any("Ray on n2" in line and "SIGKILL" in line for line in our_lines(job))


def test_the_sites_cache_is_used_unless_another_user_has_taken_the_folder(cluster):
    uid = cluster.run("id", "-u").stdout.strip()
    for name, is_taken in (("ours", False), ("taken", True)):
        cluster.run("mkdir", "-m1777", name, user="root")
        if is_taken:
            cluster.run("mkdir", "-m777", f"{name}/{uid}", user="bob")
        job = serve(cluster, *DP, env=with_site(cluster, f'cache_dir = "{cluster.work / name}"'))
        finish(job)
        assert (cluster.work / name / uid / "compiled").exists() != is_taken


def test_weights_are_read_while_vllm_is_still_importing(cluster):
    folder = model_folder(cluster, weights=WEIGHTS)
    cluster.set_faults("hang-at-start")
    job = submit(cluster, *DP, model=folder)

    def bytes_read():
        agents = job.processes("^slurm-agent", "n2")
        counters = [
            cluster.run("cat", f"/proc/{agent.pid}/io", host="n2", user="root") for agent in agents
        ]
        return sum(int(each.stdout.split()[1]) for each in counters)

    wait_until(lambda: bytes_read() > len(WEIGHTS), "the agent to read the weights")
    cluster.set_faults()
    job.wait_for_output("slurm-vllm: ready")
    finish(job)


def test_with_local_scratch_the_model_is_read_once_and_passed_on(cluster):
    folder = model_folder(cluster, weights=WEIGHTS)
    job = serve(cluster, *DP, model=folder, env=with_site(cluster, 'scratch_dir = "/tmp"'))
    for record in cluster.records():
        copy = on_node(cluster, record["host"], record["args"]["model"])
        assert {file.name: file.read_bytes() for file in copy.iterdir() if file.is_file()} == {
            file.name: file.read_bytes() for file in folder.iterdir()
        }
    # Clients still know it by the script's name for it.
    assert complete(cluster, job, 1, model=str(folder))["hosts"] == ["n2"]
    finish(job)


def test_without_usable_scratch_every_node_reads_shared_storage(cluster):
    folder = model_folder(cluster, weights=WEIGHTS)
    job = serve(cluster, *DP, model=folder, env=with_site(cluster, 'scratch_dir = "/no/scratch"'))
    assert "every node reads the model from shared storage" in job.output()
    assert {record["args"]["model"] for record in cluster.records()} == {str(folder)}
    finish(job)


@pytest.mark.real
@pytest.mark.parametrize("cache", ["$PWD/hf", "/tmp/hf"])
def test_a_model_is_downloaded_once_for_all_nodes(cluster, hub_client, cache):
    repository = model_folder(cluster, "hub/org/model", weights=WEIGHTS)
    cluster.write("hub/org/model/tokenizer.json", "{}")
    hub, url = start_mock_hub(cluster)
    cluster.http(f"{url}/_refuse", {"status": 429, "times": 2, "retry_after": 1})
    cluster.allow_in_tmp("hf")
    before = f"export HF_ENDPOINT={url} HF_HOME={cache} PYTHONPATH={hub_client}"
    job = serve(cluster, "-N3", "--gres=gpu:1", "--vllm-instances=3", before=before)
    counts = cluster.http(f"{url}/_counts").json()
    assert counts["bytes"] == sum(file.stat().st_size for file in repository.iterdir())
    assert counts["refused"] == 2
    for record in cluster.records():
        assert record["env"]["HF_HUB_OFFLINE"] == "1"
        # A cache on one node is copied, and a shared one is used as it is.
        model = record["args"]["model"]
        assert (model == "org/model") == (cache == "$PWD/hf")
        folder = record["env"]["HF_HOME"] if model == "org/model" else model
        found = cluster.run("find", folder, "-name", "model.safetensors", host=record["host"])
        assert found.stdout
    assert complete(cluster, job, 2)["hosts"] == ["n3"]
    finish(job)
    hub.kill()
