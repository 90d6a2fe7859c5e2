"""What cannot be taken over is said in the job's output, while it runs, with the fix."""

import pytest

from job_scripts.helpers import ASK_AND_STOP, answers, submit

UNTIL_WARNED = "until [ -e warned ]; do sleep 0.1; done"


def test_with_both_hooks_gone_the_advice_comes_and_works(cluster):
    script = f"""
        unset PYTHONPATH LD_PRELOAD
        vllm serve m >server.log 2>&1 &
        RANK=0 $ASK; {UNTIL_WARNED}; kill $!; wait $!
        slurm-vllm serve -- vllm serve m & {ASK_AND_STOP}
        """
    job = submit(cluster, script)
    job.wait_for_output("WARNING: .*not taken over.*\n.*fix: write `slurm-vllm serve -- vllm serve")
    cluster.write("warned", "")
    assert job.wait() == 0
    assert answers(job.output()) == job.nodes
    assert job.output().count("WARNING: ") == 1


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("env -i PATH=$PATH vllm serve m", "no `env -i`"),
        (
            "python -c 'import signal, vllm; from vllm.v1.engine.llm_engine import LLMEngine;"
            " engine = LLMEngine(vllm.EngineArgs()); signal.pause()'",
            "use LLM",
        ),
        (
            "(exec -a docker python -c 'import signal; signal.pause()' run vllm/vllm-openai)",
            "Podman, Apptainer or pyxis",
        ),
    ],
    ids=["cleared environment", "offline engine", "Docker"],
)
def test_other_engines_are_named_while_they_run(cluster, command, fix):
    job = submit(cluster, f"{command} >server.log 2>&1")
    job.wait_for_output(f"WARNING: .*GPUs sit idle.\n.*fix: .*{fix}")
    assert job.state == "RUNNING"
    job.cancel()


def test_a_job_that_never_serves_is_told_so_and_keeps_its_status(cluster):
    job = submit(cluster, "vllm --version; exit 3")
    assert job.wait() == 3
    assert job.output().startswith("0.")
    assert "WARNING: the job had --vllm options, but no `vllm serve`" in job.output()


def test_a_server_that_places_itself_is_left_alone_with_a_note(cluster):
    flags = "-dp 1 --data-parallel-address 127.0.0.1"
    job = submit(cluster, f"vllm serve m {flags} >server.log 2>&1 & RANK=0 $ASK; kill $!; wait")
    assert job.wait() == 0
    assert "has --data-parallel-address, so it runs as written" in job.output()
    assert [each["argv"][1:] for each in cluster.records()] == [["serve", "m", *flags.split()]]
