"""Puts a case's script together."""

from .cases import Case
from .scripts import TRAPS

PROBE = "if ../ask m 8000 >/dev/null; then echo up; else echo down; fi >server-state.txt"


def _hold(case: Case) -> str:
    # bash can lose a child that dies just as a trap interrupts `wait`, and then waits for ever.
    pause = "sleep 0.1" if case.reaches_children and case.traps != "none" else "wait $worker"
    return f"until [ -e worker-signals.txt ]; do {pause}; done; wait $worker"


def _opening(case: Case) -> list[str]:
    pin = f"CUDA_VISIBLE_DEVICES={case.form.worker_pin} " if case.form.worker_pin else ""
    lines = [
        f"#!/bin/{case.shell}",
        f"#SBATCH --gres=gpu:{case.form.gpus}",
        "echo $$ >.script",
        'echo "GPUs $CUDA_VISIBLE_DEVICES of $SLURM_GPUS_ON_NODE, nodes $SLURM_JOB_NUM_NODES"',
        'echo "site $SITE_SETTING"',
    ]
    if action := TRAPS[case.traps]:
        lines.append("trap 'echo EXIT >>traps.txt' EXIT")
        if case.signal != "none":
            lines.append(f"trap 'echo {case.signal} >>traps.txt; {action}' {case.signal}")
    return [*lines, f"{pin}python3 ../worker.py &", "worker=$!"]


def _in_front(case: Case) -> list[str]:
    return [
        "(",
        "  trap '' TERM INT HUP USR1",
        "  ../client m 8000",
        "  echo >.holding",
        "  until [ -e worker-signals.txt ]; do sleep 0.1; done",
        f"  {PROBE}",
        f"  {case.end.act}",
        ") &",
        case.form.start,
        "echo $? >server-status.txt",
        _hold(case),
        "wait",
    ]


def _in_background(case: Case) -> list[str]:
    wait = "wait $server; echo $? >server-status.txt" if case.notes_status else "wait $server; :"
    return [
        case.form.start,
        "../client m 8000",
        "echo >.holding",
        _hold(case),
        PROBE,
        case.form.before_ending,
        case.end.act,
        wait if case.end.waits else "",
    ]


def script(case: Case) -> str:
    body = _in_front(case) if case.form.is_in_front else _in_background(case)
    return "\n".join(filter(None, [*_opening(case), *body, case.end.then]))
