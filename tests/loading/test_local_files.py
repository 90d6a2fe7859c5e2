"""Copies of one node's files: they follow the original, and touch nothing of anyone else's."""

import json
import secrets
from pathlib import Path

import pytest

from harness import wait_until
from harness.serving import (
    DP,
    LLAMA,
    REPLICAS,
    complete,
    finish,
    kill_server,
    model_folder,
    serve,
    submit,
)

POLICY = "/tmp/own/policy"
TRAINING = "export VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"


@pytest.fixture
def cluster(cluster):
    cluster.allow_in_tmp("own")
    return cluster


def shell(cluster, host, line):
    return cluster.run("sh", "-ec", line, host=host).stdout


def save(cluster, host, mark, path=POLICY):
    """Puts a model with these weights on one node, in place of what was there."""
    source = model_folder(cluster, f"saved/{mark}", mark.encode())
    shell(cluster, host, f"rm -rf {path}; mkdir -p {path}; cp {source}/* {path}")


def save_adapter(cluster, mark, path):
    save(cluster, "n1", mark, path)
    shell(cluster, "n1", f"cd {path}; mv config.json adapter_config.json")
    shell(cluster, "n1", f"cd {path}; mv model.safetensors adapter_model.safetensors")


def start(cluster, options=DP, model=POLICY, **more):
    until = "replicas are serving" if options == REPLICAS else "slurm-vllm: ready"
    return serve(cluster, *options, model=model, until=until, **more)


def served(cluster, job, field="weights", model=POLICY, port=8000):
    """What the instances answer with, by host."""
    found = {}
    ranks = (None, None) if "replicas are serving" in job.output() else (0, 1)

    def ask_each():
        for rank in ranks:
            answer = complete(cluster, job, rank, port, str(model), secrets.token_hex())
            found[answer["hosts"][0]] = answer[field]
        return len(found) == 2

    wait_until(ask_each, "an answer from each node")
    return found


def everywhere(mark):
    return {"n1": mark, "n2": mark}


def call(cluster, route, **body):
    return cluster.http(f"http://localhost:8000{route}", body, "n1")


def reload(cluster, **kwargs):
    return call(cluster, "/collective_rpc", method="reload_weights", kwargs=kwargs)


def copies(cluster, host="n2"):
    """The files that a node has been sent, by their names within the copies."""
    files = cluster.tmp(host).glob("slurm-copies-*/*/**/*")
    real = (file for file in files if not file.is_symlink() and file.is_file())
    return sorted(str(Path(*file.relative_to(cluster.tmp(host)).parts[2:])) for file in real)


def with_scratch(cluster):
    file = cluster.write("site.toml", 'format = 1\nscratch_dir = "/tmp"')
    return {"SLURM_VLLM_CONFIG": str(file)}


@pytest.mark.parametrize("options", [DP, REPLICAS], ids=["dp", "replicas"])
def test_a_checkpoint_on_one_node_is_replaced_and_reloaded(cluster, options):
    save(cluster, "n1", "v1")
    job = start(cluster, options, before=TRAINING)
    assert served(cluster, job) == everywhere("v1")

    shell(cluster, "n1", f"sed s/v1/v2/ {POLICY}/model.safetensors >new")
    shell(cluster, "n1", f"cat new >{POLICY}/model.safetensors")
    assert reload(cluster).status == 200
    assert served(cluster, job) == everywhere("v2")

    save(cluster, "n1", "v3")
    shell(cluster, "n1", f"cd {POLICY}; mv model.safetensors renamed.safetensors")
    assert reload(cluster).status == 200
    assert served(cluster, job) == everywhere("v3")
    assert copies(cluster) == ["policy/config.json", "policy/renamed.safetensors"]
    finish(job)


def test_checkpoints_that_a_reload_names_are_copied_and_do_not_pile_up(cluster):
    model = model_folder(cluster, weights=b"v0")
    job = start(cluster, model=model, before=f"{TRAINING}; mkdir -p /tmp/own; cd /tmp/own")
    for step in ("s1", "s2", "s3"):
        save(cluster, "n1", step, f"/tmp/own/{step}")
        assert reload(cluster, weights_path=step).status == 200
        assert served(cluster, job, model=model) == everywhere(step)
    assert {Path(name).parts[0] for name in copies(cluster)} == {"s2", "s3"}

    save(cluster, "n1", "s4", "/tmp/own/s3")
    assert reload(cluster).status == 200
    assert served(cluster, job, model=model) == everywhere("s4")
    finish(job)


def test_an_adapter_on_one_node_is_swapped_and_its_copy_goes_with_it(cluster):
    job = start(cluster, REPLICAS, model="m", before=TRAINING)
    for mark, path in (("a1", "/tmp/own/a"), ("a2", "/tmp/own/a"), ("b1", "/tmp/own/b")):
        shell(cluster, "n1", "rm -rf /tmp/own")
        save_adapter(cluster, mark, path)
        body = {"lora_name": "x", "lora_path": path, "load_inplace": True}
        assert call(cluster, "/v1/load_lora_adapter", **body).status == 200
        assert served(cluster, job, "adapter", "x") == everywhere(mark)
    assert {Path(name).parts[0] for name in copies(cluster)} == {"b"}
    finish(job)


def test_a_link_that_moves_is_followed_by_a_copy_of_shared_storage(cluster):
    for mark in ("v1", "v2"):
        model_folder(cluster, mark, mark.encode())
    shell(cluster, "n1", "ln -s v1 latest")
    job = start(cluster, model="./latest", before=TRAINING, env=with_scratch(cluster))
    shell(cluster, "n1", "ln -sfn v2 latest")
    assert reload(cluster).status == 200
    assert served(cluster, job, model="./latest") == everywhere("v2")
    assert copies(cluster) == ["latest/config.json", "latest/model.safetensors"]
    finish(job)


def test_a_shared_link_that_moves_to_one_node_is_refused_with_the_fix(cluster):
    model_folder(cluster, "v1", b"v1")
    shell(cluster, "n1", "ln -s v1 latest")
    job = start(cluster, model="./latest", before=TRAINING)
    save(cluster, "n1", "v2")
    save(cluster, "n2", "v0")
    shell(cluster, "n1", f"ln -sfn {POLICY} latest")
    refusal = reload(cluster)
    assert refusal.status >= 400
    assert "name it with weights_path" in refusal.text
    assert served(cluster, job, model="./latest") == everywhere("v1")
    assert reload(cluster, weights_path="./latest").status == 200
    assert served(cluster, job, model="./latest") == everywhere("v2")
    finish(job)


def test_a_reload_goes_on_without_a_lost_node(cluster):
    save(cluster, "n1", "v1")
    job = start(cluster, REPLICAS, before=TRAINING)
    job.signal("^slurm-agent", 9, "n2")
    save(cluster, "n1", "v2")
    assert reload(cluster).status == 200
    assert complete(cluster, job, model=POLICY)["weights"] == "v2"
    finish(job)
    shell(cluster, "n2", "rm -rf /tmp/slurm-*")


def test_an_older_checkpoint_of_the_same_size_on_another_node_is_never_served(cluster):
    padding = "." * 300_000
    for host, mark in (("n1", "new"), ("n2", "old")):
        save(cluster, host, mark)
        weights = model_folder(cluster, "padded", (padding + mark * 64).encode())
        shell(cluster, host, f"cp {weights}/* {POLICY}; touch -d 2020-01-01 {POLICY}/*")
    job = start(cluster)
    assert served(cluster, job) == everywhere(("new" * 64)[-64:])
    finish(job)
    assert shell(cluster, "n2", f"tail -c3 {POLICY}/model.safetensors") == "old"


def test_a_model_that_every_node_has_is_not_sent_and_not_trusted_once_it_changes(cluster):
    for host in ("n1", "n2"):
        save(cluster, host, "v1")
    job = start(cluster, REPLICAS)
    assert served(cluster, job) == everywhere("v1")
    assert copies(cluster) == []
    save(cluster, "n2", "v0")
    kill_server(job, "n2")
    job.wait_for_output("has changed on this node")
    assert complete(cluster, job, model=POLICY)["weights"] == "v1"
    finish(job)


def test_what_another_job_saves_at_the_same_path_outlives_the_service(cluster):
    save(cluster, "n1", "ours")
    job = start(cluster)
    save(cluster, "n2", "theirs")
    finish(job)
    assert shell(cluster, "n2", f"tail -c6 {POLICY}/model.safetensors") == "theirs"


def test_two_jobs_serve_the_same_model_on_the_same_nodes(cluster):
    save(cluster, "n1", "v1")
    options = (*DP, "--nodelist=n1,n2", "--mem=1G")
    first = start(cluster, options)
    second = start(cluster, options, flags="--port 8001", before=TRAINING)
    finish(first)
    body = {"method": "reload_weights"}
    assert cluster.http("http://localhost:8001/collective_rpc", body, "n1").status == 200
    assert served(cluster, second, port=8001) == everywhere("v1")
    finish(second)


def test_shared_files_are_neither_copied_nor_compared(cluster):
    model = model_folder(cluster, weights=b"v1")
    log = cluster.write("model/progress.jsonl", "")
    log.chmod(0o666)
    job = start(cluster, model=model, before=f"while echo step >>{log}; do :; done &")
    assert log.stat().st_size > 0
    assert {record["args"]["model"] for record in cluster.records()} == {str(model)}
    assert not list(cluster.tmp("n2").glob("slurm-copies-*"))
    finish(job)


def test_of_a_folder_on_one_node_only_what_is_not_shared_is_sent(cluster):
    shared = model_folder(cluster, weights=b"v1")
    save(cluster, "n1", "v0")
    shell(cluster, "n1", f"ln -sf {shared}/model.safetensors {POLICY}")
    job = start(cluster)
    assert served(cluster, job) == everywhere("v1")
    assert copies(cluster) == ["policy/config.json"]
    finish(job)


def trained_model(cluster):
    """A model that loads a part from a subfolder, among what its trainer has left."""
    for name in ("policy", "policy/checkpoint-500", "policy/best"):
        model_folder(cluster, name, b"v1")
    cluster.write("policy/optimizer.pt", "state")
    cluster.write("policy/whisper/config.json", json.dumps({**LLAMA, "architectures": ["W"]}))
    return ["policy/config.json", "policy/model.safetensors", "policy/whisper/config.json"]


def test_only_what_the_server_reads_is_copied(cluster):
    read = trained_model(cluster)
    job = start(cluster, before="mkdir /tmp/own; cp -r policy /tmp/own")
    assert "(3 files, 1 MB) to n2" in job.output()
    assert copies(cluster) == read
    finish(job)


def test_a_copy_in_scratch_has_its_subfolders_and_the_same_path_in_every_job(cluster):
    read = trained_model(cluster)
    for _ in range(2):
        job = start(cluster, model="./policy", env=with_scratch(cluster))
        assert copies(cluster, "n1") == copies(cluster, "n2") == read
        finish(job)
    assert len({record["args"]["model"] for record in cluster.records()}) == 1


def test_where_tmp_is_shared_the_copy_goes_to_the_originals_disk(make_cluster):
    cluster = make_cluster(shared_tmp=True)
    save(cluster, "n1", "v1", "/dev/shm/policy")
    job = submit(cluster, *DP, model="/dev/shm/policy")
    job.wait_for_output("slurm-vllm: ready")
    assert served(cluster, job, model="/dev/shm/policy") == everywhere("v1")
    finish(job)
    shell(cluster, "n1", "rm -r /dev/shm/policy")
    wait_until(lambda: not shell(cluster, "n2", "ls /dev/shm"), "the copy to go")
