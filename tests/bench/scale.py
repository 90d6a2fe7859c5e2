"""Planning and supervising 4,096 GPUs, beside a tenth of that. No Slurm runs."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import needs
from clusters import standin
from local import IP, cpu_seconds, megabytes, private_network
from report import Settings, in_turn, medians, table, verdict

from harness.paths import BUILD

SMALL, LARGE = 51, 512
# The addresses that fake_agents.rs gives its nodes.
NETWORK = "10.9.0.1/16"
# Each shape's options, and its instances on so many nodes of 8 GPUs.
Shape = tuple[str, Callable[[int], int]]
SUPERVISED: dict[str, Shape] = {
    "DP of TP 2": ("--tp=2", lambda nodes: nodes * 4),
    "Replicas of TP 8": ("--tp=8 --layout=replicas", lambda nodes: nodes),
}
PLANNED: dict[str, Shape] = {
    **SUPERVISED,
    "Replicas of TP 1": ("--tp=1 --layout=replicas", lambda nodes: nodes * 8),
    "Ray DP of TP 2": ("--tp=2 --backend=ray", lambda nodes: nodes * 4),
}
JOB = """JobId=1 JobName=bench JobState=RUNNING
   Nodes=n[1-{nodes}] CPU_IDs=0-63 Mem=512000 GRES=gpu:8(IDX:0-7)
   WorkDir={folder}
"""


def arguments(shape: Shape, nodes: int) -> list[str]:
    return [*shape[0].split(), f"--instances={shape[1](nodes)}", "--", "vllm", "serve", "M"]


def compare(
    shapes: Mapping[str, Shape],
    columns: Sequence[str],
    rounds: int,
    measure: Callable[[Shape, int], Sequence[float]],
) -> None:
    rows = []
    for title, shape in shapes.items():
        measures = {str(nodes): partial(measure, shape, nodes) for nodes in (SMALL, LARGE)}
        small, large = map(medians, in_turn(rounds, measures).values())
        growth = [b / a for a, b in zip(small, large, strict=True)]
        cells = (f"{a:.1f} → {b:.1f} ({b / a:.1f}×)" for a, b in zip(small, large, strict=True))
        rows.append([title, *cells, verdict(max(growth) <= LARGE / SMALL)])
    table([f"{SMALL} → {LARGE} nodes", *columns, "Linear (10×)"], rows)


def planning(settings: Settings) -> None:
    # A child's peak memory starts from its parent's, so the parent has to be small.
    peak_of = [*needs.debian("time", "usr/bin/time"), "--format=%M"]

    def plan(shape: Shape, nodes: int) -> list[float]:
        size = ["plan", "--cluster", f"{nodes}x8"]
        command = [str(BUILD / "slurm-vllm"), *size, *arguments(shape, nodes)]
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
        began = time.perf_counter()
        run(command)
        seconds = time.perf_counter() - began
        kibibytes = int(run([*peak_of, *command], stderr=subprocess.PIPE).stderr)
        return [seconds * 1000, kibibytes * 1024 / 1e6]

    compare(PLANNED, ["Time, ms", "Peak memory, MB"], settings.rounds or 11, plan)


def supervise(venv: Path, agents: str, shape: Shape, nodes: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name, private_network():
        folder = Path(name)
        subprocess.run([IP, "address", "add", NETWORK, "dev", "lo"], check=True)
        (folder / "job").write_text(JOB.format(nodes=nodes, folder=folder))
        fakes = {
            "scontrol": '#!/bin/sh\nexec cat "$HOME/job"\n',
            "srun": '#!/bin/sh\nexec "$BENCH_AGENTS" "$@"\n',
        }
        for program, text in fakes.items():
            (folder / program).write_text(text)
            (folder / program).chmod(0o755)
        (folder / "site.toml").write_text("format = 1\n")  # not the machine's own
        environment = {
            "PATH": f"{folder}:{venv}/bin:/usr/bin:/bin",
            "HOME": name,
            "SLURM_JOB_ID": "1",
            "SLURMD_NODENAME": "n1",
            "SLURM_VLLM_CONFIG": str(folder / "site.toml"),
            "BENCH_AGENTS": agents,
        }
        command = [str(BUILD / "slurm-vllm"), "serve", "--timeout=1m", *arguments(shape, nodes)]
        began, said = time.perf_counter(), ""
        with subprocess.Popen(
            command, env=environment, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            try:
                for line in process.stdout or ():
                    said += line.decode(errors="replace")
                    if line.startswith(b"slurm-vllm: ready"):
                        seconds, used = time.perf_counter() - began, cpu_seconds(process.pid)
                        peak = megabytes(Path(f"/proc/{process.pid}/status"), "VmHWM")
                        return [seconds * 1000, used * 1000, peak]
                raise RuntimeError(f"the supervisor ended before it was ready:\n{said}")
            finally:
                process.terminate()
                process.communicate()


def supervisor(settings: Settings) -> None:
    columns = ["Time to ready, ms", "Its CPU time, ms", "Peak memory, MB"]
    agents = needs.built_bench("slurm-vllm", "fake_agents")
    with standin() as venv:
        compare(SUPERVISED, columns, settings.rounds or 5, partial(supervise, venv, agents))
