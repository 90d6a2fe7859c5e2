"""`SLURM_VLLM_LOG`: what a run says about itself, and what it must keep to itself."""

import re

from .helpers import ASK_AND_STOP, TWO_NODES, assert_taken_over, submit

KEY = "sk-0123456789-not-for-logs"
TOKEN = "hf_0123456789notforlogs"
STAMP = r"^slurm-vllm: debug: \[\d{4}-\d\d-\d\dT[\d:.]+Z "


def said(text, role, node):
    return "\n".join(re.findall(rf"{STAMP}{role} {node}\] (.*)$", text, re.M))


def test_a_debug_run_explains_itself_and_holds_no_secret(cluster):
    script = f"""
        trap 'echo got USR1' USR1
        vllm serve --help >/dev/null
        vllm serve m -tp 8 --api-key {KEY} &
        sleep 1d & sleeper=$!
        while kill -0 $sleeper; do wait $sleeper; done
    """
    options = ("--vllm-instances=2", "--vllm-script-timeout=2s", f"--export=ALL,HF_TOKEN={TOKEN}")
    job = cluster.submit(script, *options, env={"SLURM_VLLM_LOG": "Debug"})
    job.wait_for_output("slurm-vllm: ready")
    head = job.nodes[0]
    secret = job.processes("^slurm-agent")[0].environment["SLURM_VLLM_SECRET"]
    request, bearer = {"model": "m", "prompt": "a"}, {"Authorization": f"Bearer {KEY}"}
    answer = cluster.http(f"http://{head}:8000/v1/completions", request, headers=bearer)
    assert answer.json()["choices"]
    job.cancel("--batch", "--signal=USR1")
    job.wait_for_output("got USR1")
    cluster.run("slurm-vllm", "stop", str(job.id))
    assert job.wait() == 1

    submitted = said(job.stderr, "submit", "login")
    assert re.search(r"^server \d: 2 instances of 8 GPUs, TP 8", submitted, re.M)
    assert re.search(r"show partition` ended after \S+ with exit status: 0", submitted)
    assert re.search(r"^adding .*--nodes=2", submitted, re.M)
    caught = said(job.output(), "catch", head)
    assert re.search(r"^taking \S+ over", caught, re.M)
    wrapper = said(job.output(), "wrapper", head)
    for line in (
        r"got SIGUSR1 from process \d+",
        r"SIGUSR1 is passed on to the script",
        r"supervisor \d+ starts a service at Port\(8000\)",
        r"supervisor \d+ has ended its service: Stopped",
        r"ending the script: Asleep",
        r"  process \d+ \(sleep\): Asleep",
        r"the job ends with Status\(1\)",
    ):
        assert re.search(f"^{line}", wrapper, re.M), line
    agent = said(job.output(), "agent", job.nodes[1])
    for line in ("connected to the supervisor", "claiming", "starting a launch", "a launch exited"):
        assert re.search(f"^{line}", agent, re.M), line
    for text in (job.stderr, job.output(), *job.logs().values()):
        assert not any(hidden in text for hidden in (KEY, TOKEN, secret))


def test_a_bad_level_is_named_and_the_job_runs_as_usual(cluster):
    job = submit(cluster, f"vllm serve m & {ASK_AND_STOP}", TWO_NODES, {"SLURM_VLLM_LOG": "loud"})
    assert_taken_over(job)
    for text in (job.stderr, job.output()):
        assert text.count("warning: SLURM_VLLM_LOG cannot be 'loud'") == 1
        assert "debug:" not in text
