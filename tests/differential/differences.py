"""The differences that docs/scripts.md states, and the comparison that allows no other.

Each rule gives, for the cases that it covers, the exact values that ours must have.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .cases import BY_SIGNAL, OPTIONS, Case
from .sites import GPUS_A_NODE

# Files by name, and these.
Observed = dict[str, str]
STATUS = "job status"
LEFT = "processes left"
LOG_FOLDER = "slurm-ID.vllm"
SERVER_STATUS = "server-status.txt"

COMPLETED, FAILED, STILL_WAITING = "COMPLETED 0:0", "FAILED 1:0", "still waiting"
OUR_OUTPUT = "Our output"


def gpus_key(model: str) -> str:
    """Its value lists NODE:GPU, where the script's node is 0."""
    return f"GPUs of {model}"


def may_leave_processes(case: Case) -> bool:
    """Whether the script ends before its children, and Slurm alone loses them."""
    is_lost = case.tracker == "linuxproc" or case.shape == "setsid"
    return is_lost and (case.ending == BY_SIGNAL or not case.end.waits)


def _swap(alone: Observed, key: str, before: str, after: str) -> Observed:
    return {key: after} if alone.get(key) == before else {}


def _failed_service(case: Case, alone: Observed) -> Observed:
    is_cancelled = case.sender == "scancel"
    statuses = ("CANCELLED 0:0", "CANCELLED 1:0") if is_cancelled else (COMPLETED, FAILED)
    return _swap(alone, STATUS, *statuses) if case.end.crashes else {}


def _waiting_script(case: Case, alone: Observed) -> Observed:
    return _swap(alone, STATUS, STILL_WAITING, FAILED) if case.end.polls else {}


def _servers_status(case: Case, alone: Observed) -> Observed:
    # A pipeline's status is tee's.
    applies = case.end.crashes and case.shape != "pipeline"
    return _swap(alone, SERVER_STATUS, "0", "1") if applies else {}


def _user_signals(case: Case, alone: Observed) -> Observed:
    if case.signal != "USR1" or not case.kills_server:
        return {}
    if case.shape == "exec":
        # The job lives on to its ending.
        heard = "USR1 WINCH" if case.reaches_children else "WINCH"
        went_on = {"server-state.txt": "up", "worker-signals.txt": heard}
        return _swap(alone, STATUS, "FAILED 0:10", COMPLETED) | went_on
    # srun answers the script's TERM with a KILL for its step.
    stopped = "137" if case.shape == "srun" else "0"
    state = _swap(alone, "server-state.txt", "down", "up")
    return state | _swap(alone, SERVER_STATUS, "138", stopped)


def _more_gpus(case: Case, alone: Observed) -> Observed:
    """Whole instances fill the script's node from the GPU that it left, and then the next."""
    options, own = OPTIONS[case.options], case.form.gpus - 1
    size = min(options.gpus, GPUS_A_NODE)
    total = options.instances * options.gpus
    here = min(total, (GPUS_A_NODE - own) // size * size)
    gpus = [f"0:{own + n}" for n in range(here)] + [f"1:{n}" for n in range(total - here)]
    expected: Observed = {}
    for model, _ in case.form.servers:
        expected |= _swap(alone, gpus_key(model), f"0:{own}", " ".join(gpus))
    return expected


def _leftover_daemons(case: Case, alone: Observed) -> Observed:
    return _swap(alone, LEFT, "some", "none") if may_leave_processes(case) else {}


def _our_output(case: Case, alone: Observed) -> Observed:
    return _swap(alone, LOG_FOLDER, "none", "a folder")


STATED: dict[str, Callable[[Case, Observed], Observed]] = {
    "Failed service": _failed_service,
    "Waiting script": _waiting_script,
    "Server's status": _servers_status,
    "User signals": _user_signals,
    "More GPUs": _more_gpus,
    "Leftover daemons": _leftover_daemons,
    OUR_OUTPUT: _our_output,
}


@dataclass(frozen=True)
class Comparison:
    stated: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()


def compare(case: Case, alone: Observed, ours: Observed) -> Comparison:
    """A stated difference that fails to appear is wrong too."""
    expected, stated = dict(alone), []
    for name, rule in STATED.items():
        changes = rule(case, alone)
        if changes.items() - alone.items():
            stated.append(name)
        expected |= changes
    wrong = [
        f"{key}: {ours.get(key)!r}, and not {expected.get(key)!r}"
        for key in sorted(expected.keys() | ours.keys())
        if ours.get(key) != expected.get(key)
    ]
    return Comparison(tuple(stated), tuple(wrong))
