"""`LLM()` and `vllm run-batch`: uneven instances, a kill, a million rows, and a prompt's cost."""

import collections
import json
import random
import re
import signal
import time

import real_vllm
from clusters import cluster_of, standin
from report import Settings, table, verdict

from harness import Cluster, Nodes, Spec, wait_until
from harness.engines import REAL_VLLM, TP2_MODEL
from offline.helpers import TWO, journalled, python, request, told, write_input

BATCH, STEP = 16, 0.01
RUN_BATCH = "vllm run-batch -i in.jsonl -o out.jsonl --model m"
SUPERVISOR = "catch .* run-batch"
PATIENCE = 3600
TIMED = f"""
lengths = json.load(open("lengths.json"))
llm = everywhere(LLM("m", max_num_seqs={BATCH}))
if "SLURM_ARRAY_TASK_ID" in os.environ:
    lengths = lengths[int(os.environ["SLURM_ARRAY_TASK_ID"]) :: 8]
began = time.monotonic()
llm.generate(["a"] * len(lengths), [SamplingParams(each) for each in lengths])
tell("seconds", time.monotonic() - began)
"""
COST = """
import json, time
from vllm import LLM, SamplingParams
if __name__ == "__main__":
    llm = LLM({arguments})
    llm.sleep(0), llm.wake_up()
    prompts = [f"{{number}} is a number" for number in range({prompts})]
    llm.generate(prompts[:100], SamplingParams(max_tokens=1), use_tqdm=False)
    began = time.process_time(), time.monotonic()
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    ended = time.process_time(), time.monotonic()
    print("\\nms:", json.dumps([1000 * (b - a) / len(prompts) for a, b in zip(began, ended)]))
"""
REAL_ARGUMENTS = (
    f'"{TP2_MODEL}", dtype="float32", max_model_len=64, enforce_eager=True, max_num_seqs=64,'
    " max_num_batched_tokens=512, kv_cache_memory_bytes=200_000_000, gpu_memory_utilization=0.05"
)


def uneven(_: Settings) -> None:
    draws = random.Random(1)
    lengths = [min(round(draws.lognormvariate(3, 1)) + 1, 256) for _ in range(20_000)]
    best = sum(lengths) * STEP / (BATCH * (7 + 1 / 3))
    with standin() as venv, cluster_of(Spec([Nodes(8, gpus=1)]), venv) as cluster:
        cluster.write("lengths.json", json.dumps(lengths))
        cluster.set_faults(f"token-delay={STEP}", f"token-delay={3 * STEP}@n8")
        seconds = []
        for option in ("--vllm-instances=8", "--array=0-7"):
            job = python(cluster, TIMED, "--gpus-per-node=1", option)
            assert job.wait(PATIENCE) == 0
            seconds.append(max(map(float, re.findall("^seconds: (.*)", job.output(), re.M))))
    ours, shards = seconds
    table(
        ["Best possible", "slurm-vllm", "Fixed shards", "At most 1.1×"],
        [
            [
                f"{best:.1f} s",
                *(f"{it:.1f} s, {it / best:.2f}×" for it in seconds),
                verdict(ours <= 1.1 * best and ours < shards),
            ]
        ],
    )


def killed(_: Settings) -> None:
    with standin() as venv, cluster_of(Spec(), venv) as cluster:
        write_input(cluster, (request(number, max_tokens=8) for number in range(2000)))
        cluster.set_faults(f"token-delay={STEP}")
        trace = cluster.write("trace", "")
        trace.chmod(0o666)
        script = f"STANDIN_TRACE={trace} {RUN_BATCH} --max-num-seqs {BATCH}"
        job = cluster.submit(script, *TWO)
        wait_until(lambda: len(journalled(cluster)) >= 1000, "half of the rows")
        job.signal(SUPERVISOR, signal.SIGKILL)
        job.wait()
        kept = {row["custom_id"].replace("r", "row ") for row in journalled(cluster)}
        assert cluster.submit(script, *TWO).wait() == 0
        begun = collections.Counter(trace.read_text().splitlines())
    twice, most = {row for row, times in begun.items() if times > 1}, 2 * (2 * BATCH + 1)
    table(
        ["Rows", "Kept at the kill", "Begun twice", "Of those, kept", "Most that can be in flight"],
        [
            [
                len(begun),
                len(kept),
                len(twice),
                len(twice & kept),
                f"{most}: {verdict(len(twice) <= most and not twice & kept)}",
            ]
        ],
    )


def run_rows(cluster: Cluster, rows: int) -> tuple[float, float]:
    """The seconds that it takes, and the supervisor's peak memory in MB."""
    with open(cluster.work / "in.jsonl", "w") as file:
        file.writelines(
            request(it, f"row {it} " + "word " * 40, max_tokens=1) + "\n" for it in range(rows)
        )
    job = cluster.submit(RUN_BATCH, *TWO)
    (supervisor,) = wait_until(lambda: job.processes(SUPERVISOR), "the supervisor")
    began, peak = time.monotonic(), 0.0

    def has_ended() -> bool:
        nonlocal peak
        try:
            found = re.search(r"VmHWM:\s*(\d+)", (supervisor.folder / "status").read_text())
        except OSError:
            return True
        peak = int(found[1]) / 1000 if found else peak
        return not found

    wait_until(has_ended, "the batch", PATIENCE)
    seconds = time.monotonic() - began
    assert job.wait() == 0 and f"{rows} rows answered and 0 failed" in job.output()
    return seconds, peak


def million(_: Settings) -> None:
    with standin() as venv, cluster_of(Spec(), venv) as cluster:
        found = {rows: run_rows(cluster, rows) for rows in (100_000, 1_000_000)}
    table(
        ["Rows", "Time", "For each row", "The supervisor's peak memory", "Under 300 MB"],
        [
            [
                f"{rows:,}",
                f"{seconds:.1f} s",
                f"{seconds / rows * 1e6:.0f} µs",
                f"{peak:.0f} MB",
                verdict(peak < 300),
            ]
            for rows, (seconds, peak) in found.items()
        ],
    )


def cost_row(cluster: Cluster, name: str, arguments: str, prompts: int) -> list[str]:
    cluster.write("cost.py", COST.format(arguments=arguments, prompts=prompts))
    found = []
    for options in (("--gres=gpu:1",), TWO):
        job = cluster.submit("python cost.py", *options)
        assert job.wait(PATIENCE) == 0
        found.append(told(job, "ms"))
    (plain_cpu, plain_time), (cpu, time_taken) = found
    figures = (plain_cpu, cpu, plain_time, time_taken)
    return [name, *(f"{it:.3f} ms" for it in figures), verdict(cpu - plain_cpu < 0.5)]


def cost(_: Settings) -> None:
    with standin() as venv, cluster_of(Spec(), venv) as cluster:
        rows = [cost_row(cluster, "stand-in", '"m"', 50_000)]
    with real_vllm.real_cluster(lambda: REAL_VLLM) as cluster:
        rows.append(cost_row(cluster, "real vLLM", REAL_ARGUMENTS, 1000))
    headings = ["The script's CPU time, alone", "With two instances", "Time, alone", "With two"]
    table(["Engine", *headings, "Adds under 0.5 ms"], rows)
