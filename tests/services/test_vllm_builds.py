"""A vLLM that works alone works with our options, however it was built or is called."""

import shutil
import subprocess

import pytest

from harness import engines
from harness.paths import ROOT, SYSTEM_PYTHON
from harness.serving import (
    DP,
    ONE_GPU_EACH,
    REPLICAS,
    complete,
    finish,
    model_folder,
    serve,
    start_mock_hub,
    submit,
)

P2P = """--kv-transfer-config '{"kv_connector": "P2pNcclConnector", "kv_role": "kv_producer"}'"""


def install(cluster, *options):
    """Activates a stand-in that the test may change, and gives its site-packages."""
    venv = cluster.work / "env"
    subprocess.run([SYSTEM_PYTHON, engines.STANDIN / "install.py", venv, *options], check=True)
    cluster.activate(venv)
    (site,) = venv.glob("lib/python*/site-packages")
    return site


def works_alone(cluster, *options, **more):
    """The control: the same script with no option of ours."""
    job = submit(cluster, *options, **more)
    job.wait_for_output("Application startup complete")
    assert cluster.http("http://localhost:8000/health", host=job.nodes[0]).status == 200
    finish(job)


def serves(cluster, *options, **more):
    """Gives the records of the servers of a job that made a token and ended well."""
    earlier = {record["pid"] for record in cluster.records()}
    job = submit(cluster, *options, **more)
    job.wait_for_output("replicas are serving" if options == REPLICAS else "slurm-vllm: ready")
    complete(cluster, job)
    records = [record for record in cluster.records() if record["pid"] not in earlier]
    finish(job)
    return records


def restate(site, version):
    (info,) = site.glob("vllm-*.dist-info")
    if version:
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    else:
        shutil.rmtree(info)


@pytest.mark.parametrize(
    ("release", "stated", "options"),
    [
        ("0.32.0", "0.1.dev1+gabc1234", DP),
        ("0.32.0", None, DP),
        ("0.34.0", "0.35.0.dev3+gabc1234", DP),
        ("0.9.0", "0.1.dev1+gabc1234", REPLICAS),
        ("0.10.2", None, (*ONE_GPU_EACH, "--vllm-tp=2")),
    ],
)
def test_a_build_from_source_gets_the_flags_that_it_has(cluster, release, stated, options):
    restate(install(cluster, "--version", release), stated)
    works_alone(cluster, "--gres=gpu:1")
    head, *_ = serves(cluster, *options)
    assert ("distributed_timeout_seconds" in head["args"]) == (options == DP)


def test_an_editable_install_is_judged_by_its_checkout(cluster):
    site = install(cluster, "--version", "0.11.2")
    restate(site, "0.32.0")
    (cluster.work / "checkout").mkdir(mode=0o755)
    (site / "vllm").rename(cluster.work / "checkout/vllm")
    (site / "__editable__.vllm.pth").write_text(f"{cluster.work}/checkout\n")
    works_alone(cluster, "--gres=gpu:1")
    assert len(serves(cluster, *DP)) == 2


def test_a_build_that_cannot_be_read_gets_only_what_the_shape_needs(cluster):
    site = install(cluster, "--version", "0.11.2")
    restate(site, "0.1.dev1")
    shutil.rmtree(site / "vllm/engine")
    head, _ = serves(cluster, *DP)
    assert "VLLM_ENGINE_READY_TIMEOUT_S" not in head["env"]


@pytest.mark.real
def test_the_real_vllm_is_read_without_being_imported():
    marks = ["--uds", "--headless", "--nnodes", "VLLM_ENGINE_READY_TIMEOUT_S"]
    absent = "--data-parallel-coordinator-startup-timeout-seconds"
    script = (ROOT / "node-agent/python/inspect_environment.py").read_text()
    script += "assert not {'vllm', 'torch'} & set(sys.modules)"
    command = [engines.REAL_VLLM / "bin/python", "-c", script, "path", *marks, absent]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert f"slurm-vllm marks={' '.join(marks)}" in lines
    assert "slurm-vllm vendor=cuda" in lines


@pytest.mark.parametrize(
    ("vendor", "backend", "variable"),
    [
        ("amd", "mp", "CUDA_VISIBLE_DEVICES"),
        ("amd", "ray", "HIP_VISIBLE_DEVICES"),
        ("intel", "mp", "ZE_AFFINITY_MASK"),
    ],
)
def test_gpus_are_named_in_one_variable(cluster, vendor, backend, variable):
    install(cluster, "--version", "0.10.2", "--vendor", vendor)
    script = {"before": f"export STANDIN_VENDOR={vendor}", "flags": "-dp 2"}
    works_alone(cluster, "--gres=gpu:2", **script)
    options = ("-N2", "--gres=gpu:2", "--vllm-instances=4", f"--vllm-backend={backend}")
    for record in serves(cluster, *options, **script) + cluster.records("ray"):
        ends = ("_VISIBLE_DEVICES", "_AFFINITY_MASK", "_DEVICE_ORDINAL")
        assert [name for name in record["env"] if name.endswith(ends)] == [variable]


@pytest.mark.real
@pytest.mark.parametrize(
    "flags", ["""-sc '{"model": "org/draft"}'""", "--spec-model gpt2", "--config draft.yaml"]
)
def test_a_draft_model_can_be_fetched(cluster, hub_client, flags):
    repository = model_folder(cluster, "hub/org/model")
    cluster.write("hub/org/model/tokenizer.json", "{}")
    cluster.write("draft.yaml", "speculative_config: {model: org/draft}")
    hub, url = start_mock_hub(cluster)
    before = f"export HF_ENDPOINT={url} HF_HOME=$PWD/hf PYTHONPATH={hub_client}"
    works_alone(cluster, "--gres=gpu:1", before=before, flags=flags)
    serves(cluster, *DP, before=before, flags=flags)
    size = sum(file.stat().st_size for file in repository.iterdir())
    assert cluster.http(f"{url}/_counts").json()["bytes"] == size, "the model, once"
    hub.kill()


def test_device_ids_do_not_count_in_an_engines_own_list(cluster):
    works_alone(cluster, "--gres=gpu:4", flags="--device-ids 3")
    serves(cluster, "-N2", "--gres=gpu:4", "--vllm-instances=2", flags="--device-ids 3")


@pytest.mark.parametrize("options", [DP, REPLICAS])
def test_half_of_a_disaggregated_pair_gets_no_request_of_ours(cluster, options):
    works_alone(cluster, "--gres=gpu:1", flags=P2P)
    job = serve(cluster, *options, flags=P2P)
    complete(cluster, job, **{"X-Request-Id": "___decode_addr_n3:1_"})
    finish(job)
    assert "could not be asked for a token" in job.output()


@pytest.mark.parametrize("variable", ["TMPDIR", "VLLM_RPC_BASE_PATH"])
def test_sockets_fit_whatever_the_temporary_folder(cluster, variable):
    folder = f"{cluster.work}/".ljust(100, "x")
    records = serves(cluster, *DP, before=f"mkdir {folder}; export {variable}={folder}")
    assert {record["env"].get("TMPDIR") == folder for record in records} == {variable == "TMPDIR"}


@pytest.mark.parametrize(
    ("option", "before"),
    [
        ("--vllm-stall-timeout=off", ""),
        ("--vllm-restarts=0", "export VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=600"),
    ],
)
def test_a_slow_step_is_waited_for_as_long_as_the_user_says(cluster, option, before):
    job = serve(cluster, "--gres=gpu:1", "--vllm-timeout=2s", option, before=before)
    cluster.set_faults("token-delay=4")
    complete(cluster, job)
    finish(job)


def test_the_stall_timeout_ends_a_server_that_makes_no_tokens(cluster):
    cluster.set_faults("no-tokens")
    before = "export VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=600"
    job = submit(cluster, "--gres=gpu:1", "--vllm-tp=1", "--vllm-stall-timeout=2s", before=before)
    assert job.wait() == 1
    assert "raise the stall-timeout option" in job.output()
