"""Bad options, a bad node, a bad command and a site's limits each get their own response."""

import re

import pytest

from harness import Refused
from harness.clients import MODEL, Call, burst, origins
from harness.scaling import fill, queued, start, wait_for_jobs
from harness.serving import finish, submit

WAKE = ("/v1/completions", {"model": MODEL, "prompt": "a"})


def with_settings(cluster, line):
    return {"SLURM_VLLM_CONFIG": str(cluster.write("site.toml", f"format = 1\n{line}\n"))}


def test_bad_options_are_refused_at_submission_or_before_any_request(cluster):
    for words, cause in [
        ("-p nowhere", "nowhere"),
        ("-p gpu --array=1-4", "drop '--array=1-4'"),
        ("-p cpu", "GPU"),
    ]:
        with pytest.raises(Refused, match=cause) as refused:
            start(cluster, "0-1", f"--vllm-extra-jobs={words}")
        assert "--vllm-extra-jobs" in refused.value.stderr
    job = submit(cluster, "--vllm-instances=0-1", "--vllm-extra-jobs=-p gpu --reservation=none")
    assert job.wait() == 1
    assert re.search("Slurm would refuse the extra jobs: .*eservation", job.output())
    assert "ready at" not in job.output()


def test_a_bad_node_is_avoided_and_a_bad_command_ends_the_service(cluster):
    cluster.set_faults("oom@n2")
    job = start(cluster, "0-1")
    assert origins(burst(cluster, 1))[0]["hosts"] == ["n3"]
    assert "keeping extra jobs off n2" in job.output() and "out of memory" in job.output()
    finish(job)

    job = start(cluster, "0-1", "--vllm-extra-jobs=-p gpu -x n[3-4]")
    assert Call(cluster, *WAKE).answer().status == 503
    assert job.wait() == 1
    assert "error: 3 extra jobs in a row did not start" in job.output()
    assert job.output().count("submitted extra job") == 3


def test_a_limit_on_submissions_is_waited_out_and_slurm_is_asked_seldom(cluster):
    """The sandbox has no accounts, so a wrapper gives the refusal that they would."""
    wrapper = """
        #!/bin/sh
        echo "${0##*/} $*" >> WORK/calls
        case "${0##*/} $*" in sbatch*--test-only*) ;; sbatch*" extra") [ -e WORK/full ] && {
          echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }
        esac
        exec "$(PATH=${PATH#*WORK/site:} command -v "${0##*/}")" "$@"
        """
    for name in ("sbatch", "squeue"):
        cluster.write(f"site/{name}", wrapper.replace("WORK", str(cluster.work)))
    cluster.write("calls", "").chmod(0o666)
    full, other = cluster.write("full", ""), fill(cluster, "n2,n3,n4")
    job = start(cluster, "0-9", before="PATH=$PWD/site:$PATH")
    cluster.run("slurm-vllm", "scale", "chat", "9")
    job.wait_for_output("you have as many jobs as Slurm allows; trying again in 10 s")
    full.unlink()
    job.wait_for_output("submitting no more while 4 jobs pend")
    assert len(queued(cluster)) == 4
    cluster.run("slurm-vllm", "scale", "chat", "0")
    wait_for_jobs(cluster, "ended", 4)
    calls = (cluster.work / "calls").read_text().splitlines()
    assert sum(call.endswith(" extra") for call in calls) == 1 + 1 + 4
    assert sum(call.startswith("squeue") for call in calls) <= 5
    finish(job), other.cancel()


def test_a_site_can_cap_or_forbid_extra_jobs(cluster):
    with pytest.raises(Refused, match="this site allows no extra jobs; .*--vllm-instances=2"):
        start(cluster, "0-2", env=with_settings(cluster, "max_extra_jobs = 0"))
    words = ("slurm-vllm", "serve", "--instances=0-1", "--model=m")
    outside = cluster.run(*words, env=with_settings(cluster, "outside_jobs = false"), check=False)
    assert outside.returncode == 1 and "no service outside a job" in outside.stderr

    job = start(cluster, "0-3", env=with_settings(cluster, "max_extra_jobs = 1"))
    cluster.run("slurm-vllm", "scale", "chat", "3")
    job.wait_for_output("needs 3 replicas, but the site allows 1 extra job")
    assert len(queued(cluster)) == 1
    finish(job)
