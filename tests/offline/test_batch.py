"""`vllm run-batch` uses every instance, and resumes."""

import re
import signal

import pytest

from harness.serving import model_folder, services
from offline.helpers import TWO, gist, journalled, request, rows, wait_for_answers, write_input

BATCH = "vllm run-batch -i in.jsonl -o out.jsonl --model m --max-num-seqs 4"
SLOW = "token-delay=0.05"


def kill(job):
    """As a node's crash would: nothing gets to write."""
    job.signal("catch .* run-batch", signal.SIGKILL)
    assert job.wait() != 0


@pytest.mark.parametrize("version", ["0.32.0", "0.36.0"])
def test_a_killed_batch_does_only_the_missing_rows_and_gives_those_of_a_plain_one(
    cluster, standin, version
):
    cluster.activate(standin(version))
    lines = [request(number, max_tokens=1 + number % 5) for number in range(300)]
    lines[7] = lines[7].replace("/v1/chat/completions", "/v1/other")
    lines[9] = request(9, "long " * 5000)
    write_input(cluster, lines)
    assert cluster.submit(BATCH, "--gres=gpu:1").wait() == 0
    expected = gist(rows(cluster))

    cluster.set_faults(SLOW)
    job = cluster.submit(BATCH, *TWO)
    wait_for_answers(cluster, 20, hosts=2)
    job.wait_for_output(r"\d+ of 300 rows done, 2 failed, \d+ tokens/s, about .* left")
    assert re.search(
        r"^batch: +\d+ of 300 rows done",
        cluster.run("slurm-vllm", "status", str(job.id)).stdout,
        re.M,
    )
    (service,) = services(cluster, job)
    assert service["batch"]["rows"] == 300 and service["batch"]["seconds_left"] > 0
    kill(job)
    kept = journalled(cluster)
    assert not (cluster.work / "out.jsonl").exists()

    cluster.set_faults()
    job = cluster.submit(BATCH, "--gres=gpu:3", "--vllm-instances=3")
    assert job.wait() == 0
    assert gist(rows(cluster)) == expected
    assert all(row in rows(cluster) for row in kept)
    assert f"served {298 - len(kept)} requests" in job.output()
    assert "298 rows answered and 2 failed" in job.output()
    assert not list(cluster.work.glob(".out*"))


def test_a_cancelled_batch_has_no_status_0_and_its_samples_are_not_repeated(cluster):
    write_input(
        cluster, [request(number, "same", temperature=1, max_tokens=12) for number in range(60)]
    )
    cluster.set_faults("token-delay=0.02")
    batch = f"echo same >own.jinja; {BATCH} --chat-template own.jinja"
    job = cluster.submit(f"{batch}; echo status $?", "--gres=gpu:1", "--vllm-instances=1")
    wait_for_answers(cluster, 8)
    cluster.run("slurm-vllm", "stop", str(job.id))
    assert job.wait() == 1
    assert "status 143" in job.output()
    assert f"cut short with {len(journalled(cluster))} of 60 rows done" in job.output()
    cluster.set_faults()
    job = cluster.submit(batch, "--gres=gpu:1", "--vllm-instances=1")
    assert job.wait() == 0 and "resuming with" in job.output()
    assert len({str(row[2]) for row in gist(rows(cluster))}) == 60


@pytest.mark.parametrize("change", ["the input", "the flags", "the model's files", "the revision"])
def test_old_answers_are_never_mixed_with_new_ones(cluster, change):
    model_folder(cluster, weights=b"old")
    lines = [request(number) for number in range(200)]
    write_input(cluster, lines)
    cluster.set_faults(SLOW)
    command, options = BATCH.replace(" m ", " ./model "), ("--gres=gpu:1", "--vllm-instances=1")
    job = cluster.submit(command, *options, env={"STANDIN_COMMIT": "a"})
    wait_for_answers(cluster, 4)
    kill(job)
    kept = journalled(cluster)
    if change == "the input":
        write_input(cluster, [*lines[:-1], request(999)])
    elif change == "the model's files":
        model_folder(cluster, weights=b"new")
    cluster.set_faults()
    command += " --dtype float16" * (change == "the flags")
    job = cluster.submit(command, *options, env={"STANDIN_COMMIT": "ab"[change == "the revision"]})
    assert job.wait() == 0
    assert len(rows(cluster)) == 200 and not any(row in kept for row in rows(cluster))
    why = "the model has a new revision" if change == "the revision" else f"differed in {change}"
    path = re.search(f"{why}, so .* they stay in (.*)", job.output())[1]
    assert kept[0]["id"] in (cluster.work / path).read_text()


def test_a_later_job_skips_a_finished_batch_and_the_same_job_does_not(cluster):
    model_folder(cluster)
    write_input(cluster, map(request, range(5)))
    command, options = BATCH.replace(" m ", " ./model "), ("--gres=gpu:1", "--vllm-instances=1")
    first = cluster.submit(f"{command}; {command}", *options)
    assert (first.wait(), first.output().count("wrote out.jsonl")) == (0, 2)
    written = rows(cluster)
    job = cluster.submit(f"{command}; cp out.jsonl kept; echo >>out.jsonl; {command}", *options)
    assert job.wait() == 0
    assert job.output().count(f"out.jsonl is complete, as job {first.id}") == 1
    assert rows(cluster, "kept") == written != rows(cluster)


def test_a_dead_replicas_rows_go_to_others_and_a_row_that_kills_costs_only_itself(cluster):
    write_input(cluster, [request(it, "STANDIN_POISON" if it == 30 else None) for it in range(60)])
    job = cluster.submit(BATCH, "-N2", "--gres=gpu:2", "--vllm-instances=4")
    assert job.wait() == 0
    statuses = [row[1] for row in gist(rows(cluster))]
    assert statuses == [200] * 30 + [500] + [200] * 29
    assert "line 31 of the input: three engines have died" in job.output()


def test_an_engine_that_is_shut_down_leaves_no_half_answer(cluster):
    write_input(cluster, (request(number, max_tokens=5) for number in range(100)))
    cluster.set_faults(SLOW, "abort@n2")
    job = cluster.submit(BATCH, *TWO, "-w", "n1,n2")
    job.wait_for_output("the engine has cut its requests short")
    cluster.set_faults()
    assert job.wait() == 0
    assert {len(row[2][0]["message"]["content"].split()) for row in gist(rows(cluster))} == {5}


def test_rows_leave_a_node_that_is_cut_off(cluster):
    write_input(cluster, map(request, range(200)))
    cluster.set_faults(SLOW)
    job = cluster.submit(BATCH, *TWO, "-w", "n1,n2", "--no-kill", "--vllm-silence-timeout=3s")
    wait_for_answers(cluster, 8, hosts=2)
    cluster.cut("n2")
    cluster.set_faults()
    job.wait_for_output("wrote out.jsonl")
    cluster.heal("n2")
    assert (job.wait(), [row[1] for row in gist(rows(cluster))]) == (0, [200] * 200)


def test_a_model_that_cannot_load_fails_the_job_and_leaves_the_old_output(cluster):
    write_input(cluster, [request(0)])
    cluster.write("out.jsonl", "old").chmod(0o666)
    cluster.set_faults("oom")
    job = cluster.submit(f"{BATCH}; true", *TWO)
    assert job.wait() == 1
    assert "CUDA out of memory" in job.output()
    assert (cluster.work / "out.jsonl").read_text() == "old" and not list(
        cluster.work.glob(".out*")
    )


@pytest.mark.parametrize(
    "options",
    [
        ("--vllm-pp=2", "--vllm-instances=2", "--vllm-backend=mp"),
        ("--vllm-pp=2", "--vllm-instances=2", "--vllm-backend=ray"),
        ("--vllm-instances=4", "--vllm-ep"),
    ],
    ids=["mp", "ray", "experts"],
)
def test_instances_span_nodes(cluster, options):
    # The stand-in's ranks take steps in turn, so rows of one length could all end on the same two.
    write_input(cluster, (request(it, max_tokens=1 + it % 5) for it in range(400)))
    cluster.set_faults(SLOW)
    job = cluster.submit(f"srun {BATCH}", "--vllm-tp=8", *options)
    wait_for_answers(cluster, 4, hosts=4)
    cluster.set_faults()
    assert (job.wait(), len(rows(cluster))) == (0, 400)


def test_an_unknown_release_runs_as_written(cluster, standin):
    cluster.activate(standin("0.9.2"))
    write_input(cluster, [request(0)])
    job = cluster.submit(BATCH, *TWO)
    assert (job.wait(), len(rows(cluster))) == (0, 1)
    assert "so it runs as written" in job.output()
