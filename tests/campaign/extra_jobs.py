"""The campaign for a service of several jobs: faults in an extra job, and the loss of the home."""

import itertools
import random
import signal
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from harness import Cluster, Job, Nodes, Spec, wait_until
from harness.scaling import Clients, extra_jobs, fill, queued, start, wait_for_jobs
from harness.serving import finish

from . import service, victims
from .runner import Bench
from .trial import (
    DRAINED,
    HANG,
    NEEDLESS_FAILURE,
    NOT_STRUCK,
    PROCESS_LEFT,
    SIGNALS,
    Violation,
    expect,
)

HOME = "n1"
SPEC = Spec(
    (Nodes(2, gpus=0, cpus=4, partitions="cpu"), Nodes(3, gpus=1, cpus=4)), service.SPEC.conf
)
OUTLIVES = 60.0  # the longest that an extra job may outlive its home
LOST_REQUEST, JOB_LEFT = "lost request", "job left"
OF_A_JOB = ("rank", "agent", "script", "srun", "job", "node")
OF_THE_HOME = ("supervisor", "home job", "home node")
FAULTS = ("kill", "term", "freeze", "cut")


def _can_be(target: str, fault: str, phase: str) -> bool:
    if phase == "pending" and target in OF_A_JOB:
        return (target, fault) == ("job", "term")
    if target.endswith("node"):
        return fault != "term"
    return fault != "cut" and (fault != "freeze" or not target.endswith("job"))


CELLS = [
    cell
    for cell in itertools.product(OF_A_JOB + OF_THE_HOME, FAULTS, ("pending", "loading", "serving"))
    if _can_be(*cell)
]
random.Random(0).shuffle(CELLS)


@dataclass
class Result:
    seed: int
    seconds: float = 0.0  # until the service is whole again, or its jobs have gone
    violation: Violation | None = None
    report: str = ""

    def __str__(self) -> str:
        target, fault, phase = CELLS[self.seed % len(CELLS)]
        return f"{fault} {target} while {phase}: {self.violation or f'{self.seconds:.1f} s'}"


class Trial:
    """The service wants two replicas. Until the fault, the cluster has room for one, or none."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster, self.seed = cluster, seed
        self.target, self.fault, self.phase = CELLS[seed % len(CELLS)]
        self.lost: str | None = None
        cluster.set_faults(service.HOLD_LOAD if self.phase == "loading" else "token-delay=0.05")
        self.other = fill(cluster, "n3,n4,n5" if self.phase == "pending" else "n4,n5")
        self.home = start(
            cluster, "0-2", f"--vllm-timeout={service.TIMEOUT}s", "--no-requeue", f"-w{HOME}"
        )
        cluster.run("slurm-vllm", "scale", "chat", "2")
        wait_for_jobs(cluster, "pending", 2 if self.phase == "pending" else 1)
        if self.phase == "loading":
            wait_until(lambda: "Waiting for" in "".join(self.home.logs().values()), "the load")
        elif self.phase == "serving":
            wait_for_jobs(cluster, "serving", 1)
        self.extra = Job(cluster, queued(cluster)[0])

    def run(self) -> float:
        # The wrapper continues a supervisor that has been stopped.
        if self.target in OF_THE_HOME and (self.target, self.fault) != ("supervisor", "freeze"):
            seconds = self.lose_home()
        else:
            seconds = self.lose_job()
        self.check_nodes()
        return seconds

    def strike(self) -> float:
        time.sleep(random.Random(self.seed).random())
        job, host = (self.home, HOME) if self.target in OF_THE_HOME else (self.extra, "n3")
        if self.target.endswith("job"):
            job.kill() if self.fault == "kill" else job.cancel()
        elif self.target.endswith("node"):
            self.lost = host
            if self.fault == "freeze":
                victims.signal_node(self.cluster, host, signal.SIGSTOP)
            else:
                (self.cluster.kill if self.fault == "kill" else self.cluster.cut)(host)
        else:
            found = {
                "script": lambda: self.cluster.processes("^slurm-job extra", host),
                "srun": lambda: victims.find(self.cluster, "srun", HOME),
                "supervisor": lambda: self.cluster.processes("vllm serve", HOME),
            }.get(self.target, lambda: victims.find(self.cluster, self.target, host))()
            found[0].signal(SIGNALS[self.fault])
        return time.monotonic()

    def lose_job(self) -> float:
        with Clients(self.cluster, 2) as clients:
            struck = self.strike()
            self.cluster.set_faults("token-delay=0.05")
            self.other.cancel()

            def is_whole() -> bool:
                if self.home.has_ended():
                    raise Violation(NEEDLESS_FAILURE, "the service has ended")
                clients.servers.clear()
                # Two that answer at once prove more than the service's own word.
                time.sleep(2)
                return len(clients.servers) == 2 == len(extra_jobs(self.cluster, "serving"))

            expect(HANG, is_whole, "two replicas to serve")
            seconds = time.monotonic() - struck
        if clients.lost:
            raise Violation(LOST_REQUEST, clients.lost[0])
        finish(self.home)
        self.expect_no_job(time.monotonic())
        return seconds

    def lose_home(self) -> float:
        struck = self.strike()
        if self.lost and self.phase == "pending":
            # Nothing of the service runs anywhere else, so its home ends when Slurm says so.
            self.give_up(self.lost)
        self.expect_no_job(struck)
        self.other.cancel()
        return time.monotonic() - struck

    def expect_no_job(self, since: float) -> None:
        try:
            left = since + OUTLIVES - time.monotonic()
            wait_until(lambda: not queued(self.cluster, "PD,R"), "no extra job", left)
        except TimeoutError as error:
            raise Violation(JOB_LEFT, str(error)) from None

    def give_up(self, node: str) -> None:
        """What Slurm does after SlurmdTimeout."""
        self.cluster.slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")

    def check_nodes(self) -> None:
        if self.lost:
            self.give_up(self.lost)
        expect(JOB_LEFT, lambda: not self.cluster.slurm("squeue", "-h"), "an empty queue")
        hosts = [host for host in self.cluster.nodes if host != self.lost]
        expect(
            PROCESS_LEFT,
            lambda: not any(self.cluster.processes(host=it) for it in hosts),
            "no process",
        )
        states = self.cluster.slurm("sinfo", "--noheader", "--Node", "--format=%N %T %E")
        if " drain" in states:
            raise Violation(DRAINED, states)


def attempt(bench: Bench, seed: int) -> Result:
    result = Result(seed)
    try:
        with bench.cluster(SPEC) as cluster:
            try:
                result.seconds = Trial(cluster, seed).run()
            except (Violation, AssertionError, TimeoutError) as error:
                result.violation = (
                    error if isinstance(error, Violation) else Violation(NOT_STRUCK, str(error))
                )
                result.report, cluster.disturbed = cluster.report(), True
    except Exception as error:
        result.violation = Violation(NOT_STRUCK, f"the harness failed: {error!r}")
        result.report = traceback.format_exc()
    return result


def markdown(results: Sequence[Result]) -> str:
    def row(name: str, group: Sequence[Result]) -> str:
        wrong = sum(bool(each.violation) for each in group)
        return f"| {name} | {len(group)} | {max(each.seconds for each in group):.0f} | {wrong} |"

    groups = {
        target: [each for each in results if CELLS[each.seed % len(CELLS)][0] == target]
        for target in OF_A_JOB + OF_THE_HOME
    }
    lines = [
        "| Target | Runs | Slowest, s | Wrong |\n|---|--:|--:|--:|",
        *(row(name, group) for name, group in groups.items() if group),
        row("**all**", results),
        *(f"- seed {each.seed}: {each}" for each in results if each.violation),
    ]
    return "\n".join(lines)
