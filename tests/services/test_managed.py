"""A service that starts before the script, and the users who must not reach it."""

import re
import socket
import stat
from contextlib import suppress

import openai
import pytest

from harness import Refused
from harness.serving import ONE_GPU_EACH, kill_server, services

MANAGED = (*ONE_GPU_EACH, "--vllm-model=org/model", "--vllm-instances=2")
HOLD = """
trap 'kill $!; exit 3' USR1
echo "url=$OPENAI_BASE_URL"
(umask 077; printf %s "$OPENAI_API_KEY" >key)
echo holding
sleep 600 & wait
"""


def hold(cluster, *options, **more):
    job = cluster.submit(HOLD, *MANAGED, *options, **more)
    job.wait_for_output("^holding")
    return job, job.wait_for_output("^url=(.*)")[1], (cluster.work / "key").read_text()


def release(job):
    job.cancel("--batch", "--signal=USR1")
    assert job.wait() == 3


def test_the_script_runs_once_the_service_answers(cluster):
    args = "--vllm-args=--served-model-name tiny --override-generation-config '{\"top_k\": 1}'"
    job, url, key = hold(cluster, args, "--vllm-port=8321", env={"VLLM_API_KEY": "left-over"})
    assert url == "http://10.77.0.1:8321/v1"
    assert job.output().index("slurm-vllm: ready") < job.output().index("url=")
    with cluster.network("login"), openai.OpenAI(base_url=url, api_key=key) as client:
        messages = [{"role": "user", "content": "hello"}]
        stream = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=3, stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream).strip()
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    assert all('{"top_k": 1}' in record["argv"] for record in cluster.records())
    release(job)


@pytest.mark.parametrize("version", ["0.32.0", "0.8.5.post1"])
def test_another_user_reaches_nothing(cluster, standin, version):
    job, url, key = hold(
        cluster, "--vllm-layout=replicas", f"--vllm-command={standin(version)}/bin/vllm"
    )
    job.wait_for_output("replicas are serving")
    (service,) = services(cluster, job)
    key_file = cluster.work / service["key_file"]
    assert (key_file.read_text(), stat.S_IMODE(key_file.stat().st_mode)) == (key, 0o600)
    visible = [each.command for each in cluster.processes()] + [job.output(), *job.logs().values()]
    assert not any(key in text for text in [*visible, str(service)])

    def bob(host, *words):
        curl = ("curl", "-s", "-m5", "-o/dev/null", "-w%{http_code}")
        return cluster.run(*curl, *words, user="bob", host=host, check=False).stdout

    root, body = url.removesuffix("/v1"), ("--json", '{"prompt": "a"}')
    assert bob("n1", f"{root}/health") == "200"
    for route in ("/v1/completions", "/invocations", "/metrics", "/tokenize", "/sleep"):
        assert bob("n1", *body, root + route) == "401"
    for record in cluster.records():
        host, arguments = record["host"], record["args"]
        if version == "0.32.0":
            assert bob(host, "--unix-socket", arguments["uds"], "http://x/health") == "000"
        else:
            assert bob(host, *body, f"localhost:{arguments['port']}/v1/completions") == "401"
    assert ("cannot listen on a private socket" in job.output()) == (version != "0.32.0")

    # The supervisor's port and the agent's take nothing without the job's secret.
    ours = []
    for host in job.nodes:
        listening = cluster.run("ss", "-Hltnp", host=host, user="root").stdout
        ports = re.findall(
            r"^\S+\s+\d+\s+\d+\s+\*:(\d+).*users:\(\(\"(?:slurm-|exe)", listening, re.M
        )
        ours += [(host, int(port)) for port in ports]
    assert {host for host, _ in ours} == set(job.nodes)
    for host, port in ours:
        with cluster.network(host), socket.create_connection(("127.0.0.1", port), 30) as peer:
            peer.sendall(b"0\nGET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            assert b"HTTP/" not in read_all(peer)
    denied = cluster.run("slurm-vllm", "stop", str(job.id), user="bob", host="n1", check=False)
    assert "stopped" not in denied.stdout
    headers = {"Authorization": f"Bearer {key}"}
    assert cluster.http(f"{url}/models", headers=headers).status == 200
    release(job)


def read_all(connection):
    received = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(4096):
            received += more
    return received


def test_a_service_that_cannot_start_never_runs_the_script(cluster):
    cluster.set_faults("oom@n2")
    job = cluster.submit("echo the script ran", *MANAGED)
    assert job.wait() != 0
    assert "the script ran" not in job.output()
    assert "CUDA out of memory" in job.output().split("error: ")[-1]


def test_a_service_that_dies_ends_the_script(cluster):
    job, _, _ = hold(cluster)
    kill_server(job, "n2")
    assert job.wait() == 1
    assert "rank 1 on n2 was killed by SIGKILL" in "".join(job.output().splitlines()[-3:])


def test_a_command_that_is_not_there_is_named(cluster):
    job = cluster.submit("true", *MANAGED, "--vllm-command=/no/such/vllm")
    assert job.wait() == 1
    assert "/no/such/vllm is not a program" in job.output()


def test_clients_pass_the_sites_proxy_by(cluster):
    script = 'curl -sf "$OPENAI_BASE_URL/models" -H "Authorization: Bearer $OPENAI_API_KEY"'
    job = cluster.submit(script, *MANAGED, env={"http_proxy": "http://127.0.0.1:9"})
    assert job.wait() == 0
    assert all("10.77.0.2" in record["env"]["no_proxy"] for record in cluster.records())


def test_under_srun_the_command_runs_once(cluster):
    done = cluster.run("srun", *MANAGED, "sh", "-c", 'echo "ran with $SLURM_VLLM_URL"')
    assert len(re.findall(r"^ran with http://10\.77\.0\.1:\d+/v1$", done.stdout, re.M)) == 1
    assert len(cluster.records()) == 2


def test_without_the_plugin(make_cluster):
    cluster = make_cluster(plugin=False)
    ask = 'curl -sf "$OPENAI_BASE_URL/models" -H "Authorization: Bearer $OPENAI_API_KEY"; exit 5'
    cluster.write("eval.sh", f"#!/bin/sh\n{ask}")
    job = cluster.submit(
        "slurm-vllm serve --model org/model --instances 2 -- ./eval.sh", *ONE_GPU_EACH
    )
    assert job.wait() == 5
    assert '"id":"org/model"' in job.output()


def test_options_of_a_managed_service_need_its_model(cluster):
    with pytest.raises(Refused, match="--vllm-port is for a managed service; add --vllm-model"):
        cluster.submit("true", "--vllm-port=8000")
