"""One run: start a service, strike it, and check what follows."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from harness import Cluster, Process, wait_until

from . import victims
from .cells import BEHIND_GATEWAY, NODES, OTHER_NODE, SCRIPT_NODE, Case, Right
from .service import Service

# For anything that must follow a fault. Slurm itself waits a minute for a frozen srun.
BOUND = 90.0
PAUSE = 15.0  # longer than the silence that costs a node
SETTLING = 2.0  # an answer sooner after a fault proves nothing
VIOLATIONS = (
    HANG := "hang",
    FALSE_SUCCESS := "false success",
    NEEDLESS_FAILURE := "needless failure",
    UNEXPLAINED := "unexplained failure",
    PROCESS_LEFT := "process left",
    DRAINED := "node drained",
    NOT_STRUCK := "not struck",
)
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


class Violation(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind

    def __str__(self) -> str:
        return ": ".join(self.args)


@dataclass
class Result:
    case: Case
    outcome: str = ""  # "failed", "served" or "stopped"
    seconds: float = 0.0  # from the fault to the outcome
    files: list[str] = field(default_factory=list)  # left in /tmp on nodes that are up
    violation: Violation | None = None
    report: str = ""


def expect(kind: str, condition: Callable[[], object], what: str) -> None:
    try:
        wait_until(condition, what, BOUND)
    except TimeoutError as error:
        raise Violation(kind, str(error)) from None


class Trial:
    def __init__(self, cluster: Cluster, case: Case) -> None:
        self.cluster, self.case, self.cell = cluster, case, case.cell
        self.result = Result(case)
        self.lost = case.host if case.cell.target == "node" else None
        self.victim: Process | None = None
        self.struck_at = 0.0
        if self.cell.phase == "starting":
            cluster.set_faults("hang-at-start")
        self.service = Service(cluster, self.cell.layout)

    def run(self) -> Result:
        try:
            try:
                self.reach_phase()
                self.strike()
            except (AssertionError, TimeoutError) as error:
                raise Violation(NOT_STRUCK, str(error)) from None
            self.follow()
            self.service.close()
            self.check_nodes()
            self.check_status()
        except Violation as violation:
            self.result.violation, self.result.report = violation, self.cluster.report()
        finally:
            self.service.close()
        return self.result

    def reach_phase(self) -> None:
        if self.cell.phase != "starting":
            self.service.wait_until_serving()
        if self.cell.phase == "stopping":
            # The head then takes its whole grace, which leaves time to strike.
            self.cluster.set_faults("ignore-term")
            self.service.stop(self.case.cancels)

    def find_victim(self) -> Process | None:
        assert "slurm-vllm: error" not in self.service.output(), "it failed with no fault"
        where = (self.cell.target, self.case.host)
        if self.lost:
            # Until the other node's agent has joined, the script's node is Slurm's concern alone.
            where = ("keeper", OTHER_NODE) if self.lost == SCRIPT_NODE else ("srun", SCRIPT_NODE)
        found = victims.find(self.cluster, *where)
        if self.cell.fault == "cut" and not self.lost:
            found = [each for each in found if victims.ports(each)]
        return found[self.case.pick % len(found)] if found else None

    def strike(self) -> None:
        cluster, host, fault = self.cluster, self.case.host, self.cell.fault
        if self.cell.phase == "starting":
            wait_until(self.find_victim, f"the {self.cell.target}")
        time.sleep(self.case.delay)
        self.victim = self.find_victim()
        assert self.victim, f"the {self.cell.target} had gone"
        if self.lost and fault == "freeze":
            victims.signal_node(cluster, host, signal.SIGSTOP)
        elif self.lost:
            (cluster.kill if fault == "kill" else cluster.cut)(host)
        elif fault == "cut":
            victims.cut_ports(cluster, host, victims.ports(self.victim))
        else:
            self.victim.signal(SIGNALS[fault])
        self.struck_at = time.monotonic()
        cluster.set_faults()

    def conclude(self, outcome: str) -> None:
        self.result.outcome, self.result.seconds = outcome, time.monotonic() - self.struck_at

    def follow(self) -> None:
        right = self.case.right
        if right is Right.PAUSES:
            right = self.pause()
        if right is Right.NODE_FAILS:
            if self.cell.fault != "freeze":
                # Its agent stays, to see whether Slurm ends the job.
                self.expect_no_process(OTHER_NODE, "^(?!slurm-agent |\\S*scontrol )")
            self.give_up(SCRIPT_NODE)
        if right in (Right.FAILS, Right.ENDS, Right.NODE_FAILS):
            expect(HANG, self.service.has_ended, "the job to end")
            self.expect_no_process(OTHER_NODE if self.lost == SCRIPT_NODE else SCRIPT_NODE)
            was_stopped = right is Right.ENDS or self.cell.phase == "stopping"
            return self.conclude("stopped" if was_stopped else "failed")
        since = time.monotonic() + SETTLING
        expect(HANG, lambda: self.service.has_ended() or self.serves(right, since), right.value)
        if self.service.has_ended():
            if right is not Right.EITHER:
                raise Violation(NEEDLESS_FAILURE, f"expected {right.value}")
            return self.conclude("failed")
        self.conclude("served")
        self.service.stop(self.case.cancels)
        expect(HANG, self.service.has_ended, "the job to stop")

    def serves(self, right: Right, since: float) -> bool:
        output, hosts = self.service.output(), self.service.hosts_answering(since)
        if "going on with 1 of 2" in output and right in (Right.SHRINKS, Right.EITHER):
            return bool(self.service.hosts_answering(max(since, time.monotonic() - SETTLING)))
        # A starting replica can make its first token before the fault bites, and is then restarted.
        may_restart = right is Right.RESTARTS or self.cell.phase == "starting"
        has_restarted = may_restart and "serving again" in output
        if right in (Right.SHRINKS, Right.RESTARTS) and not has_restarted:
            return False
        return hosts == set(NODES) and "ready at" in output

    def pause(self) -> Right:
        """Leaves the supervisor frozen for a while, and says what must follow."""
        assert self.victim
        time.sleep(PAUSE)
        if self.cell.phase == "serving" and self.cell.layout not in BEHIND_GATEWAY:
            since = time.monotonic()
            expect(HANG, lambda: self.serves(Right.SERVES, since), "vLLM to serve by itself")
        if self.case.cancels:
            self.service.job.cancel()
            return Right.ENDS
        self.victim.signal(signal.SIGCONT)
        after = {"starting": Right.EITHER, "serving": Right.SERVES, "stopping": Right.ENDS}
        return after[self.cell.phase]

    def expect_no_process(self, host: str, pattern: str = "") -> None:
        def is_empty() -> bool:
            if self.cluster.processes(pattern, host):
                time.sleep(0.5)  # reading /proc is not cheap
                return False
            return True

        expect(PROCESS_LEFT, is_empty, f"{host} to have no process")

    def give_up(self, node: str) -> None:
        """What Slurm does after SlurmdTimeout."""
        self.check_drains()
        self.cluster.slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")

    def check_drains(self) -> None:
        states = self.cluster.slurm("sinfo", "--noheader", "--Node", "--format=%N %T %E")
        if any(word in states for word in (" drain", " fail", " inval")):
            raise Violation(DRAINED, states)

    def check_nodes(self) -> None:
        """The fault stays in force until the processes have gone, unless the whole node froze."""
        fault = self.cell.fault
        if self.lost == OTHER_NODE and fault == "freeze":
            victims.signal_node(self.cluster, OTHER_NODE, signal.SIGCONT)
        is_down = self.lost == SCRIPT_NODE or fault == "kill"
        up = [node for node in NODES if node != self.lost or not is_down]
        for node in up:
            self.expect_no_process(node)
        if self.lost == OTHER_NODE:
            self.give_up(OTHER_NODE)
        elif fault == "cut" and not self.lost:
            victims.heal_ports(self.cluster)
        fields = self.service.fields
        expect(HANG, lambda: fields()["JobState"] != "COMPLETING", "free nodes")
        self.check_drains()
        self.result.files = [
            f"{node}:/tmp/{file.name}" for node in up for file in self.cluster.tmp(node).iterdir()
        ]

    def check_status(self) -> None:
        fields, outcome = self.service.fields(), self.result.outcome
        state = f"{fields['JobState']} with {fields['ExitCode']}"
        has_error = "slurm-vllm: error" in self.service.output()
        # For these, the shell or Slurm says what happened.
        is_killed = (self.cell.fault, self.cell.target) == ("kill", "supervisor")
        is_mute = is_killed or self.lost == SCRIPT_NODE
        if fields["JobState"] == "COMPLETED":
            if outcome == "failed" or has_error:
                raise Violation(FALSE_SUCCESS, state)
        elif outcome == "served" and fields["JobState"] != "CANCELLED":
            raise Violation(NEEDLESS_FAILURE, f"it served, and was {state} when stopped")
        elif outcome == "failed" and not (has_error or is_mute):
            raise Violation(UNEXPLAINED, state)
