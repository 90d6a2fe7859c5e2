"""One set of weights and adapters: through reloads, transfers, sleep, late starts and restarts."""

import pytest

from harness import wait_until
from harness.clients import MODEL, Call, burst, first_answered, origins, succeed
from harness.serving import ONE_GPU_EACH, finish, kill_server, model_folder, serve, services, submit

TWO = (*ONE_GPU_EACH, "--vllm-instances=2")
REPLICAS = (*TWO, "--vllm-layout=replicas")
ALL_UP = "all 2 replicas are serving"
BACK = "replica 1 is serving again"
HELD = "replica 1 takes no requests yet"
TRAINING = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
TRANSFER = """--weight-transfer-config '{"backend": "nccl"}'"""
RELOAD = {"method": "reload_weights"}


def checkpoint(cluster, mark, name="policy"):
    return model_folder(cluster, name, mark.encode())


def adapter(cluster, mark, name=None):
    cluster.write(f"{name or mark}/adapter_config.json", "{}")
    return str(cluster.write(f"{name or mark}/adapter_model.bin", mark).parent)


def start(cluster, options=REPLICAS, model="./policy", flags="", until=ALL_UP):
    flags = f"--served-model-name {MODEL} {flags}"
    return serve(cluster, *options, model=model, flags=flags, env=TRAINING, until=until)


def start_with_one_late(cluster, flags=""):
    """The second replica has read the weights, and goes on once the faults are lifted."""
    cluster.set_faults("hang-after-load@n2")
    job = start(cluster, flags=flags, until="slurm-vllm: ready")
    wait_until(lambda: sum("weights took" in log for log in job.logs().values()) == 2, "both loads")
    return job


def call_while_one_is_late(cluster, job, path, body):
    call = Call(cluster, path, body)
    assert "serving" in [rank["state"] for rank in services(cluster, job)[0]["ranks"]]
    assert not first_answered([call], 0)
    cluster.set_faults()
    answer = call.answer()
    assert answer.status == 200, answer.text
    return answer


def served(cluster, field="weights", model=MODEL):
    """Each node that answers, with each value of `field` that it gives."""
    return {(each["hosts"][0], each[field]) for each in origins(burst(cluster, 12, model=model))}


def on_both(mark):
    return {("n1", mark), ("n2", mark)}


def send_weights(cluster, mark):
    succeed(cluster, "/start_weight_update", {})
    succeed(cluster, "/update_weights", {"update_info": {"mark": mark}})
    succeed(cluster, "/finish_weight_update", {})


def trainer_group(cluster, workers):
    """The body with which TRL, as rank 0, has the workers join it."""
    folder = cluster.work / "group"
    folder.mkdir()
    folder.chmod(0o777)
    return {"init_info": {"rank_offset": 1, "world_size": workers + 1, "meet_in": str(folder)}}


def test_a_reload_waits_for_a_replica_that_still_loads(cluster):
    checkpoint(cluster, "old")
    job = start_with_one_late(cluster)
    checkpoint(cluster, "new")
    call_while_one_is_late(cluster, job, "/collective_rpc", RELOAD)
    job.wait_for_output(ALL_UP)
    assert served(cluster) == on_both("new")
    finish(job)


@pytest.mark.parametrize("change", ["link", "rewrite"])
def test_a_replica_that_restarts_on_other_files_is_held_until_a_reload(cluster, change):
    latest = cluster.work / "latest"
    latest.symlink_to(checkpoint(cluster, "old", "step1"))
    job = start(cluster, model="./latest")
    if change == "link":
        latest.unlink()
        latest.symlink_to(checkpoint(cluster, "new", "step2"))
    else:
        checkpoint(cluster, "new", "step1")
    kill_server(job, "n2")
    job.wait_for_output(f"{HELD}|{BACK}")
    assert {mark for _, mark in served(cluster)} == {"old"}
    succeed(cluster, "/collective_rpc", RELOAD)
    job.wait_for_output(BACK)
    assert served(cluster) == on_both("new")
    finish(job)


def test_a_restarted_replica_gets_the_folder_of_the_last_reload(cluster):
    checkpoint(cluster, "old")
    job = start(cluster)
    step = {"weights_path": str(checkpoint(cluster, "new", "step2"))}
    succeed(cluster, "/collective_rpc", RELOAD | {"kwargs": step})
    kill_server(job, "n2")
    job.wait_for_output(BACK)
    assert served(cluster) == on_both("new")
    finish(job)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_restarted_replica_has_the_adapters_that_the_others_have(cluster, in_place):
    checkpoint(cluster, "base")
    modules = f"a={adapter(cluster, 'v1')} b={adapter(cluster, 'v0')}"
    job = start(cluster, flags=f"--enable-lora --lora-modules {modules}")
    if not in_place:
        succeed(cluster, "/v1/unload_lora_adapter", {"lora_name": "a"})
    swap = {"lora_name": "a", "lora_path": adapter(cluster, "v2"), "load_inplace": in_place}
    succeed(cluster, "/v1/load_lora_adapter", swap)
    succeed(cluster, "/v1/unload_lora_adapter", {"lora_name": "b"})
    kill_server(job, "n2")
    job.wait_for_output(BACK)
    assert served(cluster, "adapter", "a") == on_both("v2")
    assert {call.answer().status for call in burst(cluster, 12, model="b")} == {404}
    finish(job)


def test_a_replica_that_restarts_on_a_rewritten_adapter_is_held_until_it_is_loaded(cluster):
    checkpoint(cluster, "base")
    job = start(cluster, flags="--enable-lora")
    load = {"lora_name": "a", "lora_path": adapter(cluster, "v1", "tuned")}
    succeed(cluster, "/v1/load_lora_adapter", load)
    adapter(cluster, "v2", "tuned")
    kill_server(job, "n2")
    job.wait_for_output(f"{HELD}|{BACK}")
    assert {mark for _, mark in served(cluster, "adapter", "a")} == {"v1"}
    succeed(cluster, "/v1/load_lora_adapter", load | {"load_inplace": True})
    job.wait_for_output(BACK)
    assert served(cluster, "adapter", "a") == on_both("v2")
    finish(job)


@pytest.mark.parametrize("first", ["/get_world_size", "/init_weight_transfer_engine"])
def test_a_weight_transfer_waits_for_a_replica_that_still_loads(cluster, first):
    checkpoint(cluster, "disk")
    job = start_with_one_late(cluster, TRANSFER)
    group = trainer_group(cluster, 2)
    if first == "/get_world_size":
        assert call_while_one_is_late(cluster, job, first, None).json() == {"world_size": 2}
        succeed(cluster, "/init_weight_transfer_engine", group)
    else:
        call_while_one_is_late(cluster, job, first, group)
    send_weights(cluster, "step1")
    assert served(cluster) == on_both("step1")
    finish(job)


@pytest.mark.parametrize("layout", ["dp", "replicas"])
def test_trl_gives_every_worker_a_rank_of_its_own(cluster, layout):
    checkpoint(cluster, "disk")
    options = ("--vllm-tp=2", "--vllm-instances=3", f"--vllm-layout={layout}")
    job = start(cluster, options, flags=TRANSFER, until="slurm-vllm: ready")
    assert succeed(cluster, "/get_world_size").json() == {"world_size": 6}
    assert succeed(cluster, "/get_world_size?include_dp=false").json() == {"world_size": 2}
    succeed(cluster, "/init_weight_transfer_engine", trainer_group(cluster, 6))
    for mark in ("step1", "step2"):
        succeed(cluster, "/pause", {})
        send_weights(cluster, mark)
        succeed(cluster, "/resume", {})
        succeed(cluster, "/reset_prefix_cache", {})
        found = origins(burst(cluster, 18))
        assert {each["weights"] for each in found} == {mark}
        assert {tuple(each["transfer"]["ranks"]) for each in found} == {(1, 2), (3, 4), (5, 6)}
    finish(job)


def test_a_replica_that_missed_a_transfer_never_answers_from_disk(cluster):
    checkpoint(cluster, "disk")
    job = start(cluster, flags=TRANSFER)
    succeed(cluster, "/init_weight_transfer_engine", trainer_group(cluster, 2))
    send_weights(cluster, "step1")
    kill_server(job, "n2")
    job.wait_for_output(f"{HELD}|{BACK}|going on with 1 of 2")
    assert served(cluster) == {("n1", "step1")}
    finish(job)


def train_asleep(cluster, mark, meanwhile=lambda: None):
    succeed(cluster, "/sleep?level=2", {})
    meanwhile()
    assert succeed(cluster, "/is_sleeping").json() == {"is_sleeping": True}
    checkpoint(cluster, mark)
    succeed(cluster, "/wake_up?tags=weights", {})
    succeed(cluster, "/collective_rpc", RELOAD)
    succeed(cluster, "/wake_up?tags=kv_cache", {})


@pytest.mark.parametrize("layout", ["dp", "replicas"])
def test_a_training_loop_sleeps_and_reloads(cluster, layout):
    checkpoint(cluster, "step0")
    options = (*TWO, f"--vllm-layout={layout}")
    job = start(cluster, options, flags="--enable-sleep-mode", until="slurm-vllm: ready")
    for mark in ("step1", "step2", "step3"):
        train_asleep(cluster, mark)
        assert served(cluster) == on_both(mark)
    finish(job)


def test_a_replica_that_dies_asleep_wakes_with_the_new_weights(cluster):
    checkpoint(cluster, "step0")
    job = start(cluster, flags="--enable-sleep-mode")

    def lose_one():
        kill_server(job, "n2")
        job.wait_for_output("restarting replica 1")

    train_asleep(cluster, "step1", lose_one)
    job.wait_for_output(BACK)
    assert served(cluster) == on_both("step1")
    finish(job)


def test_url_waits_for_every_replica_when_asked_to(cluster):
    cluster.set_faults("hang-at-start@n2")
    job = submit(cluster, *REPLICAS, model=MODEL)
    every = cluster.start("slurm-vllm", "url", "--wait", "--all", str(job.id))
    url = cluster.run("slurm-vllm", "url", "--wait", str(job.id)).stdout
    assert served(cluster) == {("n1", MODEL)}
    assert every.poll() is None
    cluster.set_faults()
    assert (every.stdout.read(), every.wait()) == (url, 0)
    assert served(cluster) == on_both(MODEL)
    finish(job)
