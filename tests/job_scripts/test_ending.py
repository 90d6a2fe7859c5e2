"""When a script is ended, and the job's status. The policy's own cases are in plan/tests."""

import signal

import pytest

from harness import Nodes, wait_until
from harness.serving import DP, ONE_GPU_EACH, finish, kill_server, serve, services

MANAGED = (*DP, "--vllm-model=m")
# The tests' minute.
SOON = "--vllm-script-timeout=3s"
POLL = "until curl -sf localhost:8000/health; do sleep 0.2; done"
SERVE = f"vllm serve m >server.log 2>&1 &\n{POLL}\n"
PYTHON_POLL = """python3 -c '
import time, urllib.request
while True:
    try:
        urllib.request.urlopen("http://localhost:8000/health", timeout=5)
        break
    except OSError:
        time.sleep(0.3)'"""
PYTHON_READS_LOG = """python3 -c '
import time
while "startup complete" not in open("server.log").read():
    time.sleep(0.3)'"""
WAITS = {
    "curl": POLL,
    "python": PYTHON_POLL,
    "a bare connection": "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.2; done",
    "beside its own Ray": f"ray start --head --block >/dev/null &\n{POLL}",
    "under timeout": f"timeout 500 sh -c '{POLL}'",
    "grep": "until grep -q 'startup complete' server.log; do sleep 0.2; done",
    "python reads the log": PYTHON_READS_LOG,
    "tail": "tail -F server.log 2>/dev/null | grep -m1 'startup complete'",
    "a long sleep": "sleep 1h",
    "tail of nothing": "tail -f /dev/null",
    "pause": "python3 -c 'import signal; signal.pause()'",
}


def ended(job):
    return "slurm-vllm: ending the script" in job.output()


@pytest.mark.parametrize("wait", WAITS)
def test_a_script_that_waits_for_a_dead_service_is_ended(cluster, wait):
    cluster.allow_in_tmp("ray")
    cluster.set_faults("oom@n2", "slow-load=1")
    script = f"vllm serve m >server.log 2>&1 &\n{WAITS[wait]}\necho went on"
    job = cluster.submit(script, *DP, SOON)
    assert job.wait() == 1
    assert ended(job)
    assert "went on" not in job.output()


@pytest.mark.parametrize(
    ("server", "url"),
    [
        ("srun -N1 vllm serve m", "localhost:8000"),
        ("srun -N1 -w n2 vllm serve m", "n2:8000"),
        ("vllm serve m --uds s.sock", "--unix-socket s.sock http://x"),
        ("vllm serve m --config missing.yaml", "localhost:8000"),
        ("slurm-vllm serve --instnaces 2 -- vllm serve m", "localhost:8000"),
    ],
)
def test_wherever_and_however_early_the_service_failed(cluster, server, url):
    cluster.set_faults("oom")
    script = f"{server} &\nuntil curl -sf {url}/health; do sleep 0.2; done"
    job = cluster.submit(script, *ONE_GPU_EACH, "-w", "n[1-2]", "--vllm-tp=1", SOON)
    assert job.wait() == 1
    assert ended(job)


WORK = {
    "a slow upload": "head -c 9000 /dev/zero >r; python3 sink.py & "
    "until curl -s --limit-rate 1000 -H Expect: -T r localhost:9000; do sleep 0.1; done",
    "a sleep": "sleep 9",
    "a loop of sleeps": "for i in $(seq 45); do sleep 0.2; done",
    "work beside a loop of knocks": f"({POLL}) & for i in $(seq 45); do sleep 0.2; done; kill $!",
    "brief commands beside a loop of knocks": f"({POLL}) & "
    "while [ $SECONDS -lt 12 ]; do sleep 0.001; done; kill $!",
    "a step": "srun -N1 sleep 9",
    "another server on the port": "(sleep 6; exec python3 -m http.server 8000) 2>/dev/null & "
    "sleep 9; until curl -sf localhost:8000 >/dev/null; do sleep 0.2; done; kill $!",
}
SINK = """
    import socket, time
    client, _ = socket.create_server(("", 9000)).accept()
    time.sleep(9)
    client.recv(65536)
    client.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 0\\r\\n\\r\\n")
"""


@pytest.mark.parametrize("work", WORK)
def test_a_script_with_other_work_finishes_it_and_the_job_still_fails(cluster, work):
    cluster.set_faults("oom")
    cluster.write("sink.py", SINK)
    script = f"vllm serve m >server.log 2>&1\n{WORK[work]}\necho summary"
    job = cluster.submit(script, *DP, SOON, "-w", "n[1-2]")
    control = cluster.submit(script, *ONE_GPU_EACH, "-w", "n[3-4]")
    assert (job.wait(), control.wait()) == (1, 0)
    assert "summary" in job.output() and "summary" in control.output()
    assert not ended(job)


def test_a_script_goes_on_after_it_has_stopped_its_service(cluster):
    job = cluster.submit(f"{SERVE}slurm-vllm stop; sleep 9; echo summary", *DP, SOON)
    assert job.wait() == 0
    assert "summary" in job.output()


def test_work_after_an_idle_service_is_not_cut_off(cluster):
    score = "python3 -c 'import time; [time.sleep(0.1) for _ in range(90)]'; echo scored"
    job = cluster.submit(score, *MANAGED, "--vllm-idle-timeout=2s")
    assert job.wait() == 0
    assert job.output().index("no request for") < job.output().index("scored")


@pytest.mark.parametrize(
    ("script", "status"), [("sleep infinity", 0), ("sleep 7d", 0), ("sleep 7d; echo upload", 1)]
)
def test_a_script_that_only_holds_an_idle_service_ends_with_it(cluster, script, status):
    job = cluster.sbatch(*MANAGED, "--vllm-idle-timeout=2s", "--wrap", script)
    assert job.wait() == status
    assert ended(job)


def test_the_ending_can_be_turned_off(cluster):
    cluster.set_faults("oom")
    script = f"vllm serve m >server.log 2>&1 &\n{POLL}"
    job = cluster.submit(script, *DP, "--vllm-script-timeout=off", "--vllm-timeout=2s")
    ends = cluster.submit(script, *DP, "--vllm-script-timeout=10s", "-x", "n[1-2]")
    assert ends.wait() == 1
    assert job.state == "RUNNING"
    job.cancel()


@pytest.mark.parametrize("layout", ["dp", "replicas"])
def test_a_sleeping_server_is_not_idle(cluster, layout):
    options = (*DP, f"--vllm-layout={layout}", "--vllm-idle-timeout=3s")
    before = "export VLLM_SERVER_DEV_MODE=1"
    ready = "replicas are serving" if layout == "replicas" else "slurm-vllm: ready"
    job = serve(cluster, *options, before=before, flags="--enable-sleep-mode", until=ready)
    assert cluster.http("http://n1:8000/sleep", {}).status == 200
    wait_until(lambda: services(cluster, job)[0]["state"] == "sleeping", "the status to say so")
    # Another job's idle service is the clock.
    clock = cluster.submit("sleep infinity", *MANAGED, "--vllm-idle-timeout=4s", "-x", "n[1-2]")
    assert clock.wait() == 0
    assert "sleeping" in cluster.run("slurm-vllm", "status", str(job.id)).stdout
    assert cluster.http("http://n1:8000/wake_up", {}).status == 200
    assert job.wait() == 0
    assert "no request for" in job.output()


CLIENT = """
    url=${OPENAI_BASE_URL:-http://localhost:8000/v1}
    ask() {
      curl -sf -o /dev/null -H "Authorization: Bearer $OPENAI_API_KEY" $url/completions \\
        --json '{"model": "m", "prompt": "a", "max_tokens": 1}'
    }
    until ask; do sleep 0.1; done
    echo asking
    while ask; do :; done
"""


@pytest.mark.parametrize("victim", ["head", "headless", "engine"])
@pytest.mark.parametrize("end", ["managed", "exit 0", "kill $!; exit 0"])
def test_a_client_that_ends_well_does_not_hide_its_services_death(cluster, victim, end):
    if end == "managed":
        job = cluster.submit(f"{CLIENT}\nexit 0", *MANAGED)
    else:
        job = cluster.submit(f"vllm serve m &\n{CLIENT}\n{end}", *DP)
    job.wait_for_output("^asking")
    job.wait_for_output("slurm-vllm: ready")
    if victim == "engine":
        job.signal("^VLLM::", signal.SIGKILL, "n1")
    else:
        kill_server(job, "n1" if victim == "head" else "n2")
    assert job.wait() == 1


def test_a_failure_is_made_good_by_the_next_service(cluster):
    script = f"vllm serve m --no-such-flag\n{SERVE}kill $!; wait $!"
    assert cluster.submit(script, *DP).wait() == 0


SCORE = f"vllm serve m$SLURM_JOB_ID &\n{POLL}\nsleep 5; curl -s localhost:8000/v1/models"


@pytest.mark.parametrize("holder", ["bob", "alice"])
def test_a_script_never_scores_another_jobs_server(cluster, holder):
    options = () if holder == "bob" else ("--vllm-tp=1",)
    other = serve(cluster, "--gres=gpu:1", "-w", "n1", *options, user=holder, until="startup com")
    job = cluster.submit(SCORE, "--vllm-tp=1", "-w", "n1")
    assert job.wait() == 1
    assert "give this server another --port" in job.output()
    assert "org/model" not in job.output()
    quick = cluster.submit(f"vllm serve m &\n{POLL}", "--vllm-tp=1", "-w", "n1")
    assert quick.wait() == 1
    finish(other)


def test_of_array_tasks_that_share_a_port_only_one_succeeds(make_cluster):
    cluster = make_cluster(Nodes(1))
    job = cluster.submit(SCORE, "--vllm-tp=1", "--array=0-2")
    assert job.wait() == 1
    assert sorted(each["JobState"] for each in job.elements()) == ["COMPLETED", "FAILED", "FAILED"]


def test_a_script_that_sees_its_port_taken_may_try_another(cluster):
    other = serve(cluster, "--gres=gpu:1", "-w", "n1", user="bob", until="startup complete")
    job = cluster.submit("vllm serve m || vllm serve m --port 8001", "--vllm-tp=1", "-w", "n1")
    job.wait_for_output("ready at .*:8001")
    cluster.run("slurm-vllm", "stop", str(job.id))
    assert job.wait() == 0
    finish(other)


def test_waiting_for_the_url_fails_soon_after_a_mistake_and_at_its_timeout(make_cluster):
    cluster = make_cluster(plugin=False)
    script = """
        slurm-vllm url --wait --timeout 1s; echo first $?
        slurm-vllm serve --instnaces 8 -- vllm serve m &
        slurm-vllm url --wait
    """
    job = cluster.submit(script, "--gres=gpu:1")
    assert job.wait() == 1
    assert "raise --timeout\nfirst 1" in job.output()
    assert "service m is failed: unexpected argument '--instnaces'" in job.output()
