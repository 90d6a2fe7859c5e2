"""A replica that joins later has the weights and the files of the others, or does not serve."""

from harness import Nodes
from harness.clients import MODEL, burst, origins, succeed
from harness.scaling import extra_jobs, wait_for_jobs
from harness.serving import finish, model_folder, serve

TRAINING = {"VLLM_SERVER_DEV_MODE": "1"}


def start(cluster, model, flags="", before=""):
    options = ("--vllm-instances=1-4", "--vllm-name=chat", "--vllm-scale-down-after=1s")
    flags = f"--served-model-name {MODEL} {flags}"
    return serve(cluster, *options, model=model, flags=flags, before=before, env=TRAINING)


def grow(cluster, number):
    cluster.run("slurm-vllm", "scale", "chat", str(number))
    wait_for_jobs(cluster, "serving", number - 1)


def served(cluster):
    return {(it["hosts"][0], it["seed"], it["weights"]) for it in origins(burst(cluster, 24))}


def test_jobs_on_the_homes_node_and_beside_it_get_its_local_files_and_their_reload(make_cluster):
    cluster = make_cluster(Nodes(2, gpus=2))
    cluster.allow_in_tmp("policy")
    model_folder(cluster, "v1", b"v1"), model_folder(cluster, "v2", b"v2")
    job = start(cluster, "/tmp/policy", before="cp -r v1 /tmp/policy")
    grow(cluster, 2)
    cluster.run("cp", "v2/model.safetensors", "/tmp/policy", host="n1")
    succeed(cluster, "/collective_rpc", {"method": "reload_weights"})
    grow(cluster, 4)
    found = served(cluster)
    assert (
        sorted((host, mark) for host, _, mark in found) == [("n1", "v2")] * 2 + [("n2", "v2")] * 2
    )
    # The job that stays on a node keeps the copy that it shared.
    grow(cluster, 2)
    succeed(cluster, "/collective_rpc", {"method": "reload_weights"})
    assert [mark for _, _, mark in served(cluster)] == ["v2"] * 2
    finish(job)


def test_no_job_serves_from_disk_after_a_transfer(make_cluster):
    cluster = make_cluster(Nodes(2, gpus=2))
    model_folder(cluster, "policy", b"v1")
    job = start(cluster, "./policy", """--weight-transfer-config '{"backend": "nccl"}'""")
    succeed(
        cluster, "/init_weight_transfer_engine", {"init_info": {"rank_offset": 1, "world_size": 2}}
    )
    succeed(cluster, "/start_weight_update", {})
    succeed(cluster, "/update_weights", {"update_info": {"mark": "trained"}})
    succeed(cluster, "/finish_weight_update", {})
    cluster.run("slurm-vllm", "scale", "chat", "2")
    job.wait_for_output("new replicas cannot be given the service's weights; submitting no job")
    assert served(cluster) == {("n1", 0, "trained")} and not extra_jobs(cluster, "pending")
    finish(job)
