"""One run: start a service, strike it, and check what follows."""

import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

from harness import Cluster, Process, wait_until

from . import victims
from .cells import BEHIND_GATEWAY, NODES, OTHER_NODE, SCRIPT_NODE, Case, Right
from .runner import Bench
from .service import HOLD_LOAD, SPEC, Service

# For anything that must follow a fault. Slurm itself waits a minute for a frozen srun.
BOUND = 90.0
PAUSE = 15.0  # longer than the silence that costs a node
SHUTDOWN = 1.0  # from a node's TERM to its loss of power
SETTLING = 2.0  # an answer sooner after a fault proves nothing
VIOLATIONS = (
    HANG := "hang",
    FALSE_SUCCESS := "false success",
    NEEDLESS_FAILURE := "needless failure",
    UNEXPLAINED := "unexplained failure",
    WRONG_STATUS := "wrong status",
    PROCESS_LEFT := "process left",
    DRAINED := "node drained",
    NOT_STRUCK := "not struck",
)
SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "freeze": signal.SIGSTOP}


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

    @property
    def seed(self) -> int:
        return self.case.seed

    def __str__(self) -> str:
        files = "".join(f"; left {file}" for file in self.files)
        verdict = self.violation or f"{self.outcome} after {self.seconds:.1f} s{files}"
        return f"{self.case}: {verdict}"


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
        self.is_cancelled = False
        self.slurmd = victims.slurmd(cluster, OTHER_NODE)
        if self.cell.phase == "joining":
            self.slurmd.signal(signal.SIGSTOP)
        elif self.cell.phase == "loading":
            cluster.set_faults(HOLD_LOAD)
        self.service = Service(cluster, self.cell.layout)

    def run(self) -> Result:
        try:
            try:
                self.reach_phase()
                self.strike()
            except (AssertionError, TimeoutError) as error:
                raise Violation(NOT_STRUCK, str(error)) from None
            self.release()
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
        """Each phase is held, so that the outcome does not depend on the moment within it."""
        service = self.service
        if self.cell.phase == "joining":
            service.wait_until(self.has_first_agent, "the first agent to connect")
        elif self.cell.phase == "loading":
            service.wait_until(service.is_loading, "the engines to load")
        else:
            service.wait_until_serving()
        if self.cell.phase == "stopping":
            # The head then takes its whole grace, which leaves time to strike.
            self.cluster.set_faults("ignore-term")
            self.stop()
            service.wait_until(service.is_stopping, "the service to be stopping")

    def has_first_agent(self) -> bool:
        return any(map(victims.ports, victims.find(self.cluster, "agent", SCRIPT_NODE)))

    def stop(self) -> None:
        self.is_cancelled = self.case.cancels
        self.service.stop(self.case.cancels)

    def strike(self) -> None:
        time.sleep(self.case.delay)
        assert "slurm-vllm: error" not in self.service.output(), "it failed with no fault"
        if self.lost:
            self.strike_node(self.lost)
        else:
            self.strike_process()
        self.struck_at = time.monotonic()

    def strike_node(self, node: str) -> None:
        if self.cell.fault == "freeze":
            victims.signal_node(self.cluster, node, signal.SIGSTOP)
        elif self.cell.fault == "cut":
            self.cluster.cut(node)
        else:
            if self.cell.fault == "term":
                victims.signal_node(self.cluster, node, signal.SIGTERM)
                time.sleep(SHUTDOWN)
                if node == SCRIPT_NODE:
                    # A shutdown waits for the script, whose end Slurm then hears of.
                    wait_until(self.has_reported_script, "the script to end")
            self.cluster.kill(node)

    def has_reported_script(self) -> bool:
        return self.service.has_ended() and not self.cluster.processes("^slurm-job ", SCRIPT_NODE)

    def strike_process(self) -> None:
        found = victims.find(self.cluster, self.cell.target, self.case.host)
        if self.cell.fault == "cut":
            found = [each for each in found if victims.ports(each)]
        assert found, f"there was no {self.cell.target}"
        self.victim = found[self.case.pick % len(found)]
        if self.cell.fault == "cut":
            victims.cut_ports(self.cluster, self.case.host, victims.ports(self.victim))
        else:
            self.victim.signal(SIGNALS[self.cell.fault])

    def release(self) -> None:
        """Lets the phase end, once the fault can no longer be outrun."""
        if self.cell.phase == "joining" and not self.lost:
            if self.case.right is Right.SERVES or self.cell.fault in ("freeze", "cut"):
                self.slurmd.signal(signal.SIGCONT)
            else:
                try:
                    self.expect_gone("agent", SCRIPT_NODE)
                finally:
                    self.slurmd.signal(signal.SIGCONT)
        is_death = self.cell.fault in ("kill", "term") and self.case.right is not Right.SERVES
        if self.cell.phase == "loading" and is_death:
            self.expect_gone("engine", self.case.host)
        if self.cell.phase != "stopping":
            self.cluster.set_faults()

    def expect_gone(self, target: str, host: str) -> None:
        expect(HANG, lambda: not victims.find(self.cluster, target, host), f"the {target} to go")

    def conclude(self, outcome: str) -> None:
        self.result.outcome, self.result.seconds = outcome, time.monotonic() - self.struck_at

    def follow(self) -> None:
        right = self.case.right
        if self.cell.pauses:
            self.pause()
        if right in (Right.SERVES, Right.RESTARTS, Right.SHRINKS) and not self.is_cancelled:
            return self.follow_service(right)
        if right is Right.NODE_FAILS and self.cell.fault != "freeze":
            # Its agent stays, to see whether Slurm ends the job.
            self.expect_no_process(OTHER_NODE, "^(?!slurm-agent |slurm-anchor |\\S*scontrol )")
        if self.lost == SCRIPT_NODE:
            self.give_up(SCRIPT_NODE)
        is_managed = (self.cell.layout, self.cell.phase) == ("managed", "serving")
        if right is Right.STOPS and is_managed and not self.is_cancelled:
            # A signal is how a script stops its server, so the script itself goes on.
            self.expect_no_process(OTHER_NODE)
            self.stop()
        expect(HANG, self.service.has_ended, "the job to end")
        self.expect_no_process(OTHER_NODE if self.lost == SCRIPT_NODE else SCRIPT_NODE)
        has_failed = right in (Right.FAILS, Right.SCRIPT_DIES, Right.NODE_FAILS)
        self.conclude("failed" if has_failed and not self.is_cancelled else "stopped")

    def follow_service(self, right: Right) -> None:
        since = time.monotonic() + SETTLING
        expect(HANG, lambda: self.service.has_ended() or self.serves(right, since), right.value)
        if self.service.has_ended():
            raise Violation(NEEDLESS_FAILURE, f"expected {right.value}")
        if right is Right.SERVES and "slurm-vllm: restarting" in self.service.output():
            raise Violation(NEEDLESS_FAILURE, "a replica was restarted")
        self.conclude("served")
        self.stop()
        expect(HANG, self.service.has_ended, "the job to stop")

    def serves(self, right: Right, since: float) -> bool:
        output = self.service.output()
        if right is Right.SHRINKS:
            is_alone = "going on with 1 of 2" in output
            lately = max(since, time.monotonic() - SETTLING)
            return is_alone and bool(self.service.hosts_answering(lately))
        word = "serving again" if right is Right.RESTARTS else "ready at"
        return word in output and self.service.hosts_answering(since) == set(NODES)

    def pause(self) -> None:
        """Leaves the supervisor frozen for a while, and then continues it or cancels its job."""
        assert self.victim
        time.sleep(PAUSE)
        if self.cell.phase == "serving" and self.cell.layout not in BEHIND_GATEWAY:
            since = time.monotonic()
            expect(HANG, lambda: self.serves(Right.SERVES, since), "vLLM to serve by itself")
        if not self.case.cancels:
            self.victim.signal(signal.SIGCONT)
        elif not self.is_cancelled:
            self.stop()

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
        is_down = self.lost == SCRIPT_NODE or fault in ("kill", "term")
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
        fields, right = self.service.fields(), self.case.right
        state, code = fields["JobState"], fields["ExitCode"]
        has_error = "slurm-vllm: error" in self.service.output()
        if state == "COMPLETED" and (has_error or self.result.outcome == "failed"):
            raise Violation(FALSE_SUCCESS, f"{state} with {code}")
        if self.is_cancelled:
            expected = "CANCELLED"
        elif right is Right.NODE_FAILS:
            expected = self.state_without_script()
        else:
            fails = right in (Right.FAILS, Right.SCRIPT_DIES, Right.ABORTS)
            expected = "FAILED" if fails else "COMPLETED"
        if right is Right.ABORTS and code != "143:0":
            raise Violation(WRONG_STATUS, f"{code}, and not 143:0")
        if state != expected:
            kind = NEEDLESS_FAILURE if expected == "COMPLETED" else WRONG_STATUS
            raise Violation(kind, f"{state} with {code}, and not {expected}")
        # For a killed supervisor, the shell says what happened.
        is_killed = (self.cell.fault, self.cell.target) == ("kill", "supervisor")
        if right is Right.FAILS and not (has_error or is_killed or self.is_cancelled):
            raise Violation(UNEXPLAINED, f"{state} with {code}")

    def state_without_script(self) -> str:
        """Slurm fails the job, unless `--no-kill` leaves it to the agents to cancel."""
        return "CANCELLED" if self.cell.layout == "replicas" else "NODE_FAIL"


def attempt(bench: Bench, seed: int) -> Result:
    case = Case.of(seed)
    try:
        with bench.cluster(SPEC) as cluster:
            result = Trial(cluster, case).run()
            cluster.disturbed |= bool(result.violation)
            return result
    except Exception as error:
        violation = Violation(NOT_STRUCK, f"the harness failed: {error!r}")
        return Result(case, violation=violation, report=traceback.format_exc())
