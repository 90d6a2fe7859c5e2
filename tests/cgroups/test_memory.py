"""Under ConstrainRAMSpace, the kernel kills an engine that passes the job's --mem."""

import signal
from pathlib import Path

from harness import wait_until

from .engines import ask, ask_each, process_of
from .runs import alone_and_with, serve

HOG = Path(__file__).with_name("hog") / "sitecustomize.py"
LIMITED = ("--nodes=1", "--nodelist=n1", "--mem=400M")


def kernel_kills():
    counts = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counts["oom_kill"])


def serve_with_hog(cluster, *options):
    cluster.env["PYTHONPATH"] = str(cluster.write("hog/sitecustomize.py", HOG.read_text()).parent)
    report = """trap 'echo "script status $?"' EXIT"""
    return serve(cluster, "vllm serve m", [*LIMITED, *options], before=report)


def pass_the_limit(cluster, engine):
    before = kernel_kills()
    process = process_of(cluster, engine)
    process.signal(signal.SIGRTMAX)
    wait_until(lambda: kernel_kills() > before, "the kernel to kill the engine")


@alone_and_with("--vllm-instances=1", short=True)
def test_an_engine_that_passes_the_limit_fails_the_job(confined, ours):
    job = serve_with_hog(confined, "--gres=gpu:1", *ours)
    pass_the_limit(confined, ask(confined))
    status = int(job.wait_for_output(r"^script status (\d+)$")[1])
    assert job.wait() != 0
    if ours:
        message = job.output().partition("slurm-vllm: error: ")[2].partition("script status")[0]
        assert status != 0 and "memory" in message and "--mem" in message
    else:
        # vLLM itself exits with 0, so only Slurm tells.
        assert (status, job.state) == (0, "OUT_OF_MEMORY")


def test_the_other_replica_goes_on(confined):
    job = serve_with_hog(confined, "--gres=gpu:2", "--vllm-instances=2", "--vllm-layout=replicas")
    victim, survivor = ask_each(confined, 2)
    pass_the_limit(confined, victim)
    job.wait_for_output(r"^slurm-vllm: .*memory")
    assert survivor in {ask(confined) for _ in range(20)}
    job.cancel("--batch", "--signal=USR1")
    job.wait_for_output("^script status 0$")
