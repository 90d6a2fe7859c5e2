"""The stand-in vLLM and Ray, on loopback: cluster tests are only as strict as these are."""

import json
import os
import re
import signal
import socket
import ssl
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from standin.lab import Lab, install_once, is_running, until


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return install_once(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def lab(releases, tmp_path):
    with Lab(releases, tmp_path) as lab:
        yield lab


DEV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
RELOAD = {"method": "reload_weights"}


def native_dp(lab, size=2, local=1):
    return f"-dp {size} -dpl {local} -dpa {lab.ip(1)} -dpp {lab.port('rpc')}"


def spanning(lab, nodes, rank):
    flags = f"--nnodes {nodes} -r {rank} --master-addr {lab.ip(1)} --master-port {lab.port('mp')}"
    return flags + (" --headless" if rank else "")


def checkpoint(folder, mark):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}" + mark.encode())
    return str(folder)


def status_of(server, path, body):
    try:
        server.request(path, body)
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def batch_of(server):
    found = re.findall(r"^vllm:num_requests_\w+{.*} (.*)", server.request("/metrics"), re.MULTILINE)
    return [float(value) for value in found]


def test_flags_are_read_as_vllm_reads_them(lab, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_bytes(
        b"\xef\xbb\xbf# saved on Windows\r\ntensor_parallel_size: 4\r\nseed: 7  # why not\r\n"
        b"served-model-name:\r\n  - 'a #1'\r\n  - b\r\nhf-overrides: {x: [1, 2]}\r\n"
    )
    server = lab.serve(f"--config {config} --tensor-par=2 --max_model_len 8k -cc.a.b 3 -cc.c+ x,y")
    assert server.complete()["gpus"] == {"n1": ["0", "1"]}
    args = server.record()["args"]
    assert (args["seed"], args["served_model_name"]) == (7, ["a #1", "b"])
    assert json.loads(args["hf_overrides"]) == {"x": [1, 2]}
    assert json.loads(args["compilation_config"]) == {"a": {"b": 3}, "c": ["x", "y"]}


@pytest.mark.parametrize(
    ("version", "flags", "env", "status", "text"),
    [
        ("0.32.0", "--no-such-flag", {}, 2, "unrecognized arguments"),
        ("0.32.0", "--data-parallel-s 2", {}, 2, "ambiguous"),
        ("0.8.5.post1", "--headless", {}, 2, "unrecognized arguments"),
        ("0.32.0", "--chat-template /missing.jinja", {}, 1, "appears path-like"),
        ("0.32.0", "--headless --api-server-count 1", {}, 1, "cannot be used with --headless"),
        ("0.32.0", "-tp 4", {"STANDIN_GPUS": "2"}, 1, "number of available GPUs"),
        ("0.32.0", "-tp 2 -dp 2", {"CUDA_VISIBLE_DEVICES": "4,5,6"}, 1, "out of bounds"),
        ("0.32.0", "", {"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "1"}, 1, "Inconsist"),
        ("0.20.2", "", {"CUDA_VISIBLE_DEVICES": "GPU-8f6a"}, 1, "invalid literal"),
        ("0.32.0", "", {"VLLM_HOST_IP": "192.0.2.1"}, 1, "Cannot assign requested address"),
        ("0.32.0", "", {"GLOO_SOCKET_IFNAME": "absent0"}, 1, "Unable to find address"),
        ("0.32.0", "", {"VLLM_DP_SIZE": "2"}, 1, "Offline data parallel"),
        ("0.32.0", "-tp 3 --nnodes 2", {}, 1, "must evenly divide"),
        ("0.32.0", "", {"STANDIN_FAULT": "oom@n1"}, 1, "CUDA out of memory"),
        ("0.32.0", "", {"STANDIN_FAULT": "exit-at-start=9,exit-at-start=3@n2"}, 9, ""),
    ],
)
def test_a_wrong_launch_fails(lab, version, flags, env, status, text):
    lab.version = version
    lab.serve(flags, **env).fails(text, status)


def test_the_module_entry_point_ignores_headless(lab):
    module = ["python3", "-m", "vllm.entrypoints.openai.api_server", "--model", "M", "--headless"]
    assert lab.serve("", command=module).complete()["dp_rank"] == 0


def test_the_record_keeps_bytes(lab):
    server = lab.serve("--revision \udcff")
    server.ready()
    assert b"\xff" in map(os.fsencode, server.record()["argv"])


@pytest.mark.parametrize("version", ["0.11.2", "0.32.0"])
def test_native_dp_listens_only_once_all_ranks_joined(lab, version):
    lab.version = version
    head = lab.serve(f"-tp 2 {native_dp(lab, 3, 1)}")
    head.wait_for("Initializing a V1 LLM engine")
    with pytest.raises(urllib.error.URLError, match="refused"):
        head.request("/health")
    other = lab.serve(f"-tp 2 {native_dp(lab, 3, 2)} --headless -dpr 1", node=2)
    origin = head.complete(rank=2)
    assert origin["gpus"] == {"n2": ["2", "3"]}
    assert origin["pid"] == other.record()["child_pids"][1]
    assert 'vllm:generation_tokens_total{engine="2",model_name="M"} 2.0' in head.request("/metrics")


@pytest.mark.parametrize(
    ("on_head", "on_other", "text"),
    [
        ("", "-dpr 0", "expected it to be local"),
        ("", "-dpr 2", "unexpected data parallel rank: 2"),
        ("", "-dpr 1 -tp 2", "Configuration mismatch"),
        ("-dpr 0", "-dpr 1", "must not use --headless"),
    ],
)
def test_the_head_rejects_a_wrong_peer(lab, on_head, on_other, text):
    lab.serve(f"{native_dp(lab)} --headless {on_other}", node=2)
    lab.serve(f"{native_dp(lab)} {on_head}").fails(text)


def test_a_headless_node_gives_up_on_the_head_with_status_0(lab):
    alone = lab.serve(f"{native_dp(lab)} --headless -dpr 1", STANDIN_TIME_SCALE="0.0005")
    alone.fails("Did not receive response from front-end", status=0)


def test_a_long_load_needs_the_timeout_raised(lab):
    slow = {"STANDIN_FAULT": "slow-load=0.5", "STANDIN_TIME_SCALE": "0.0005"}
    lab.serve("-dp 2", **slow).fails("Timed out waiting for engine")
    assert lab.serve("-dp 2", VLLM_ENGINE_READY_TIMEOUT_S="999999", **slow).complete()


def test_the_head_does_not_notice_a_lost_peer(lab):
    head = lab.serve(native_dp(lab))
    other = lab.serve(f"{native_dp(lab)} --headless -dpr 1", node=2)
    os.kill(head.complete(rank=1)["pid"], signal.SIGKILL)
    assert other.status() == 0
    assert head.request("/health") == ""
    with pytest.raises(TimeoutError):
        head.complete(rank=1, timeout=0.3)
    assert head.complete(rank=0)["hosts"] == ["n1"]


def test_an_instance_spans_nodes_and_needs_them_all(lab):
    head, other = (lab.serve(f"-tp 2 -pp 2 {spanning(lab, 2, n)}", node=n + 1) for n in (0, 1))
    assert head.complete()["gpus"] == {"n1": ["0", "1"], "n2": ["0", "1"]}
    os.kill(other.record()["child_pid"], signal.SIGKILL)
    assert other.status() == 0
    with pytest.raises(TimeoutError):
        head.complete(timeout=0.3)


def test_dp_of_spanning_instances_needs_a_moe_model(lab):
    def start(flags):
        flags += f" -tp 2 -dp 2 -dpp {lab.port('rpc')}"
        return [lab.serve(f"{flags} {spanning(lab, 4, n)}", node=n + 1) for n in range(4)]

    assert start("-ep")[0].complete(rank=1)["hosts"] == ["n3", "n4"]
    lab.stop_all()
    start("")[2].fails("EADDRINUSE", status=0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1])
def test_the_engine_outlives_a_killed_parent_and_keeps_its_gpu(lab, number):
    server = lab.serve("", STANDIN_GPU_POOL=lab.name)
    engine = server.complete()["pid"]
    server.process.send_signal(number)
    assert server.status() == -number
    assert Path(f"/proc/{engine}/cmdline").read_text().rstrip("\0") == "VLLM::EngineCore"
    lab.serve("", STANDIN_GPU_POOL=lab.name).fails("less than desired GPU memory")


def test_sigterm_ends_everything_with_status_0(lab):
    server = lab.serve("")
    engine = server.complete()["pid"]
    server.process.terminate()
    assert server.status() == 0
    assert not is_running(engine)


def test_a_healthy_server_can_die_on_its_first_request(lab):
    server = lab.serve("", STANDIN_FAULT="die-on-first-request")
    with pytest.raises(urllib.error.HTTPError, match="500"):
        server.complete()
    server.fails("EngineCore encountered a fatal error", status=0)


def test_faults_change_live_and_a_hang_up_aborts(lab, tmp_path):
    switch = tmp_path / "faults"
    switch.write_text("no-tokens")
    server = lab.serve("", STANDIN_FAULT_FILE=str(switch))
    with pytest.raises(TimeoutError):
        server.complete(timeout=0.3)
    until(lambda: 'finished_reason="abort",model_name="M"} 1.0' in server.request("/metrics"))
    switch.unlink()
    assert server.complete()["dp_rank"] == 0


def test_the_key_guards_v1_and_not_invocations(lab):
    lab.version = "0.20.2"
    server = lab.serve("--api-key sesame")
    assert "sesame" in server.ready()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        server.request("/v1/models")
    assert '"id":"M"' in server.request("/v1/models", headers={"Authorization": "Bearer sesame"})
    assert "choices" in server.request("/invocations", {"prompt": "hi"})


def test_chat_streams_one_event_a_token(lab):
    server = lab.serve("")
    server.ready()
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
    whole = json.loads(server.request("/v1/chat/completions", body))["choices"][0]["message"]
    stream = server.request("/v1/chat/completions", body | {"stream": True})
    *events, done = stream.strip().split("\n\n")
    parts = [json.loads(event[6:])["choices"][0]["delta"]["content"] for event in events]
    assert (len(parts), "".join(parts), done) == (3, whole["content"], "data: [DONE]")


@pytest.mark.parametrize(("flags", "env"), [("1", {}), ("8", {"STANDIN_KV_SEQS": "1"})])
def test_the_batch_is_bounded_and_its_queue_is_in_order(lab, flags, env):
    server = lab.serve(f"--max-num-seqs {flags}", STANDIN_FAULT="token-delay=0.05", **env)
    server.ready()
    body = json.dumps({"prompt": "x", "max_tokens": 10**6})
    request = f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    endless = [socket.create_connection((lab.ip(1), server.port)) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        for waiting, client in enumerate(endless[:2]):
            client.sendall(request.encode())
            until(lambda waiting=waiting: batch_of(server) == [1, waiting])
        short = pool.submit(server.complete)
        until(lambda: batch_of(server) == [1, 2])
        endless[2].sendall(request.encode())
        until(lambda: batch_of(server) == [1, 3])
        endless[1].close()
        until(lambda: batch_of(server) == [1, 2])
        assert not short.done()
        endless[0].close()
        assert short.result()
    endless[2].close()
    until(lambda: batch_of(server) == [0, 0])


def test_without_log_stats_there_are_no_gauges(lab):
    server = lab.serve("--disable-log-stats")
    assert server.complete()
    assert batch_of(server) == []


@pytest.mark.parametrize("spans", [False, True])
def test_each_node_reads_its_own_weights_at_load_and_at_reload(lab, tmp_path, monkeypatch, spans):
    if spans:
        flags = [f"-tp 2 {spanning(lab, 2, rank)}" for rank in (0, 1)]
    else:
        flags = [native_dp(lab), f"{native_dp(lab)} --headless -dpr 1"]
    servers = []
    for node in (1, 2):
        checkpoint(tmp_path / f"n{node}/M", "old")
        monkeypatch.chdir(tmp_path / f"n{node}")
        servers.append(lab.serve(flags[node - 1], node, VLLM_SERVER_DEV_MODE="1"))
    head = servers[0]

    def marks():
        return "+".join(head.complete(rank)["weights"] for rank in range(1 if spans else 2))

    assert set(marks().split("+")) == {"old"}
    checkpoint(tmp_path / "n1/M", "new")
    assert "new" not in marks()
    head.request("/collective_rpc", RELOAD)
    assert marks() == "new+old"
    other = {"weights_path": checkpoint(tmp_path / "other", "other")}
    head.request("/collective_rpc", RELOAD | {"kwargs": other})
    head.request("/collective_rpc", RELOAD)
    assert set(marks().split("+")) == {"other"}
    assert status_of(head, "/collective_rpc", RELOAD | {"kwargs": {"weights_path": "/no"}}) == 500
    assert status_of(head, "/collective_rpc", {"method": "unknown"}) == 500


def test_adapters_are_read_when_they_are_loaded(lab, tmp_path):
    server = lab.serve(f"--enable-lora --lora-modules a={checkpoint(tmp_path / 'a', 'v1')}", **DEV)
    server.ready()

    def adapter():
        answer = server.request("/v1/completions", {"model": "a", "prompt": "x"})
        return json.loads(answer)["standin"]["adapter"]

    load = {"lora_name": "a", "lora_path": checkpoint(tmp_path / "a", "v2")}
    assert status_of(server, "/v1/load_lora_adapter", load) == 400
    assert adapter() == "v1"
    assert status_of(server, "/v1/load_lora_adapter", load | {"load_inplace": True}) == 200
    assert adapter() == "v2"
    assert status_of(server, "/v1/load_lora_adapter", {"lora_name": "b", "lora_path": "/no"}) == 404
    assert [card["id"] for card in json.loads(server.request("/v1/models"))["data"]] == ["M", "a"]
    assert [status_of(server, "/v1/unload_lora_adapter", load) for _ in range(2)] == [200, 404]
    assert status_of(server, "/v1/completions", {"model": "a", "prompt": "x"}) == 404


def test_sleep_aborts_requests_and_level_2_discards_the_weights(lab):
    server = lab.serve("--enable-sleep-mode", STANDIN_FAULT="token-delay=0.05", **DEV)
    server.ready()
    with ThreadPoolExecutor() as pool:
        long = pool.submit(server.request, "/v1/completions", {"prompt": "x", "max_tokens": 10**6})
        until(lambda: batch_of(server) == [1, 0])
        server.request("/sleep?level=2", {})
        assert json.loads(long.result())["choices"][0]["finish_reason"] == "abort"
    server.request("/wake_up?tags=weights", {})
    assert json.loads(server.request("/is_sleeping")) == {"is_sleeping": True}
    server.request("/wake_up?tags=kv_cache", {})
    assert server.complete()["weights"] == "discarded"
    server.request("/collective_rpc", RELOAD)
    assert server.complete()["weights"] == "M"


def test_a_trainer_sends_weights_to_the_ranks_that_joined_it(lab, tmp_path):
    flags = "-tp 2 -dp 2 --weight-transfer-config.backend nccl"
    server = lab.serve(flags, VLLM_SERVER_DEV_MODE="1")
    server.ready()
    assert json.loads(server.request("/get_world_size")) == {"world_size": 4}
    assert json.loads(server.request("/get_world_size?include_dp=false")) == {"world_size": 2}
    (tmp_path / "group").mkdir()
    init = {"init_info": {"rank_offset": 1, "world_size": 5, "meet_in": str(tmp_path / "group")}}
    assert [status_of(server, "/init_weight_transfer_engine", init) for _ in range(2)] == [200, 500]
    update = {"update_info": {"mark": "step1"}}
    assert status_of(server, "/update_weights", update) == 500
    for path in ("/start_weight_update", "/update_weights", "/finish_weight_update"):
        server.request(path, update)
    origin = server.complete(rank=1)
    assert (origin["weights"], origin["transfer"]) == ("step1", {"ranks": [3, 4], "world_size": 5})


def test_a_server_that_fails_fast_looks_healthy(lab):
    server = lab.serve("", STANDIN_FAULT="fail-fast")
    server.ready()
    assert status_of(server, "/v1/completions", {"prompt": "x"}) == 500
    assert server.request("/health") == ""


def test_a_poison_prompt_kills_the_server(lab):
    server = lab.serve("")
    assert server.complete()
    assert status_of(server, "/v1/completions", {"prompt": "a STANDIN_POISON"}) == 500
    server.fails("EngineDeadError", status=0)


@pytest.mark.parametrize(
    ("fault", "line", "mark"),
    [("retry-at-start", "retrying", "new"), ("hang-after-load", "Loading weights took", "old")],
)
def test_a_start_is_held_until_the_fault_is_lifted(lab, tmp_path, fault, line, mark):
    switch = tmp_path / "faults"
    switch.write_text(f"{fault}@n1")
    command = ("vllm", "serve", checkpoint(tmp_path / "model", "old"))
    server = lab.serve("", command=command, STANDIN_FAULT_FILE=str(switch))
    assert "startup complete" not in server.wait_for(line)
    checkpoint(tmp_path / "model", "new")
    switch.unlink()
    assert server.complete()["weights"] == mark


def test_only_the_first_start_loses_the_race_for_a_port(lab):
    lab.serve("", STANDIN_FAULT="port-race-once").fails("Address already in use")
    assert lab.serve("", STANDIN_FAULT="port-race-once").complete()


def test_an_old_pooling_server_answers_a_wrong_task_with_200(lab):
    lab.version = "0.11.2"
    server = lab.serve("", STANDIN_FAULT="pooling")
    server.ready()
    assert "error" in json.loads(server.request("/v1/completions", {"prompt": "x"}))
    assert "data" in json.loads(server.request("/v1/embeddings", {"input": "x"}))


def test_tls_over_a_unix_socket_with_keep_alive(lab):
    path, pem = lab.short_dir / "http", lab.short_dir / "tls.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost"
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    lab.serve(f"--uds {path} --ssl-certfile {pem}").ready()
    context = ssl.create_default_context(cafile=pem)
    with context.wrap_socket(socket.socket(socket.AF_UNIX), server_hostname="localhost") as sock:
        sock.connect(str(path))
        for _ in range(2):
            sock.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
            assert sock.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("version", "shared"), [("0.20.2", True), ("0.32.0", False)])
def test_old_releases_share_a_port_silently(lab, version, shared):
    lab.version = version
    first = lab.serve("")
    first.ready()
    second = lab.serve(f"--port {first.port}")
    second.wait_for("startup complete" if shared else "Address already in use")


def test_the_ray_executor_spans_nodes_and_dies_with_one(lab):
    _, other = lab.ray_cluster([2, 2])
    server = lab.serve("-tp 2 -pp 2 --distributed-executor-backend ray")
    assert server.complete()["gpus"] == {"n1": ["0", "1"], "n2": ["0", "1"]}
    assert (
        lab.python("import ray; ray.init(); print('GPU' in ray.available_resources())") == "False"
    )
    os.kill(other.record()["child_pid"], signal.SIGKILL)
    assert other.status() == 1
    server.fails("ActorDiedError", status=0)
    alive = "import ray; ray.init(); print([node['Alive'] for node in ray.nodes()])"
    assert lab.python(alive) == "[True, False]"


def test_without_a_cluster_the_ray_executor_has_its_own_node_only(lab):
    lab.env["STANDIN_HOSTNAME"] = lab.name
    flags = "--distributed-executor-backend ray"
    assert lab.serve(f"-tp 2 {flags}").complete()["gpus"] == {lab.name: ["0", "1"]}
    lab.serve(f"-tp 16 {flags}", STANDIN_TIME_SCALE="0.0005").fails("Cannot provide a placement")


def test_offline_llm_uses_the_cluster(lab):
    lab.ray_cluster([1, 1])
    llm = "vllm.LLM('M', tensor_parallel_size=2, distributed_executor_backend='ray')"
    output = lab.python(f"import vllm; print({llm}.generate('hi')[0].standin['hosts'])")
    assert output.endswith("['n1', 'n2']")


@pytest.mark.parametrize(
    ("strategy", "gpus", "flags", "hosts"),
    [
        ("strict", [4, 2, 4], "-tp 2 -dp 4 -dpl 2", ["n1", "n1", "n3", "n3"]),
        ("fill", [4, 2, 4], "-tp 2 -dp 4 -dpl 1", ["n1", "n2", "n3", "n3"]),
        ("span", [1] * 4, "-tp 2 -dp 2 --distributed-executor-backend ray", ["n1 n2", "n3 n4"]),
    ],
)
def test_ray_dp_follows_the_pack_strategy(lab, strategy, gpus, flags, hosts):
    lab.ray_cluster(gpus)
    server = lab.serve(f"{flags} -dpb ray", VLLM_RAY_DP_PACK_STRATEGY=strategy)
    assert [" ".join(server.complete(rank)["hosts"]) for rank in range(len(hosts))] == hosts


def test_ray_dp_has_the_traps_of_0_20(lab, tmp_path):
    lab.version = "0.20.2"
    lab.ray_cluster([1, 1, 1])
    flags = "-dp 3 -dpl 1 -dpb ray"
    lab.serve("-dp 2 -dpl 1 -dpb ray").fails("Created 3 DP placement groups, expected 2")
    lab.serve(flags, VLLM_USE_RAY_V2_EXECUTOR_BACKEND="1").fails("ActorAlreadyExistsError")
    lab.serve(flags).fails("unique IP address")
    free_gpus = "import ray; ray.init(); print(ray.available_resources().get('GPU'))"
    until(lambda: lab.python(free_gpus) == "3.0")
    (tmp_path / "ray_non_carry_over_env_vars.json").write_text('["VLLM_HOST_IP"]')
    assert lab.serve(flags, VLLM_CONFIG_ROOT=str(tmp_path)).complete(rank=2)["hosts"] == ["n3"]


def test_ray_checks_its_token_and_flags(lab):
    lab.env.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="right")
    lab.ray_cluster([1])
    join = f"--address {lab.env['RAY_ADDRESS']}"
    lab.ray(join, RAY_AUTH_TOKEN="wrong").fails("Authentication failed")
    lab.ray(join, RAY_AUTH_TOKEN="").fails("no authentication token")
    lab.ray(f"{join} --num-gpu 1").fails("unrecognized", status=2)
    lab.ray(f"{join} --include-dashboard=false").fails("only be specified when starting head")
    lab.ray(f"{join} --temp-dir /tmp/{'x' * 39}").fails("cannot exceed 107")
    lab.ray(f"{join} --node-manager-port 8265").fails("used by other components")
    lab.ray(f"--head --port {lab.port('gcs')}").fails("Address already in use")


def test_a_raylet_stays_without_block_until_ray_stop(lab):
    lab.env["STANDIN_HOSTNAME"] = lab.name
    starter = lab.ray(f"--head --port {lab.port('gcs')} --num-gpus 3")
    assert starter.status() == 0
    assert (
        lab.python("import ray; ray.init('auto'); print(ray.cluster_resources()['GPU'])") == "3.0"
    )
    assert lab.start(["ray", "stop"]).status() == 0
    until(lambda: not is_running(starter.record()["child_pid"]))
