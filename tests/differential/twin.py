"""One of a case's two jobs: how it is paced, and what is observed of it."""

import itertools
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness import Cluster, Process, wait_until

from .cases import OPTIONS, Case
from .differences import LEFT, LOG_FOLDER, STATUS, STILL_WAITING, Observed, gpus_key
from .generator import script
from .sites import CONTROL_NODE, OUR_NODES, TASK_PROLOG

SENDERS = {"--batch": ["--batch"], "--full": ["--full"], "steps only": []}
PATIENCE = 20.0  # seconds for what a job leaves to go
# Not compared: beside our lines it has those of Slurm and the shell, with process ids and times.
STDERR = "job.err"


class Twin:
    def __init__(self, cluster: Cluster, case: Case, is_ours: bool) -> None:
        self.cluster, self.case, self.is_ours = cluster, case, is_ours
        self.name = "ours" if is_ours else "alone"
        self.nodes = OUR_NODES if is_ours else (CONTROL_NODE,)
        self.folder = cluster.work / self.name
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self.observed: Observed = {}
        is_spared = is_ours and case.signal == "USR1"
        self.loses_server = case.kills_server and not is_spared
        self.ends_by_signal = case.ends_by_signal and not (is_spared and case.shape == "exec")
        others = ",".join(node for node in cluster.nodes if node not in self.nodes)
        options = [f"--chdir={self.folder}", f"--error={STDERR}", f"--exclude={others}"]
        if is_ours:
            options += [*OPTIONS[case.options].words.split(), "--vllm-script-timeout=3s"]
        faults = {"STANDIN_FAULT_FILE": str(self.folder / ".faults")}
        self.job = cluster.submit(script(case), *options, env=faults)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        wait_until(condition, f"{what} ({self.name})")

    def wait_for(self, file: str) -> None:
        path = self.folder / file
        checks = itertools.count(1)
        # Asking Slurm is dear, and only saves time in a wrong run.
        self.wait_until(
            lambda: path.exists() or (next(checks) % 25 == 0 and self.job.has_ended()), file
        )
        assert path.exists(), f"the job has ended without {file} ({self.name})"

    def processes(self, pattern: str = "") -> list[Process]:
        # By node, as an orphan that has rewritten its title names no job.
        return [each for each in self.cluster.processes(pattern) if each.host in self.nodes]

    def script_process(self) -> Process | None:
        pid = int((self.folder / ".script").read_text())
        return next((each for each in self.processes() if each.pid == pid), None)

    def observe_gpus(self, model: str, port: int) -> None:
        """Asks until every instance has answered, and said which GPUs it holds."""
        self.wait_for(f".asked-{model}")
        first = self.script_process()
        assert first and first.host, f"the script has ended early ({self.name})"
        host, prompts = first.host, itertools.count()
        instances = OPTIONS[self.case.options].instances if self.is_ours else 1
        seen: set[tuple[str, ...]] = set()

        def all_have_answered() -> bool:
            for _ in range(2 * instances):
                body = {"model": model, "prompt": str(next(prompts)), "max_tokens": 1}
                answer = self.cluster.http(f"http://localhost:{port}/v1/completions", body, host)
                held = answer.json()["standin"]["gpus"]
                seen.add(tuple(f"{int(on != host)}:{gpu}" for on in held for gpu in held[on]))
            return len(seen) >= instances

        self.wait_until(all_have_answered, f"answers from {instances} instances")
        self.observed[gpus_key(model)] = " ".join(sorted(itertools.chain(*seen)))
        (self.folder / f".seen-{model}").touch()

    def signal(self) -> None:
        """Returns when the signal has done all that it does before the script goes on."""
        case = self.case
        self.wait_for(".holding")
        self.wait_for("worker-gpus.txt")
        if case.sender == "none":
            return
        shell = self.script_process()
        assert shell, f"the script has ended early ({self.name})"
        before = _wakeups(shell.folder)
        if case.sender == "scancel":
            self.job.cancel()
        else:
            self.job.cancel(*SENDERS[case.sender], f"--signal={case.signal}")
        if self.ends_by_signal:
            return
        if case.reaches_children:
            self.wait_for(f".heard-{case.signal}")
        if self.loses_server:
            self.wait_until(lambda: not self.processes("vllm serve"), "the server to end")
        if case.reaches_script and case.form.is_in_front and not self.loses_server:
            # The trap waits for the server, so only the kernel shows that the signal came.
            self.wait_until(lambda: _wakeups(shell.folder) > before, "the script to wake")
        elif case.reaches_script:
            self.wait_for("traps.txt")
        if case.sender != "scancel":
            # A harmless signal follows, so that one which should do nothing has had its chance.
            self.job.cancel("--full", f"--signal={int(signal.SIGWINCH)}")
            self.wait_for(".heard-WINCH")

    def go_on(self) -> None:
        if not self.ends_by_signal:
            (self.folder / ".go").touch()

    def end_waiting(self) -> None:
        """For the control, once its twin has been ended: it would wait until its time limit."""
        self.wait_for(".polling")
        if self.script_process():
            self.observed[STATUS] = STILL_WAITING
            self.job.cancel("--batch", "--signal=TERM")

    def observe_end(self, may_leave_processes: bool) -> None:
        self.wait_until(lambda: not self.script_process(), "the script to end")
        self.job.wait()
        fields = self.job.fields()
        self.observed.setdefault(STATUS, f"{fields['JobState']} {fields['ExitCode']}")
        if not may_leave_processes:
            with suppress(TimeoutError):
                wait_until(lambda: not (self.processes() or self.in_tmp()), "clean nodes", PATIENCE)
        self.observed[LEFT] = "some" if self.processes() else "none"
        self.observed["files in /tmp"] = " ".join(self.in_tmp())
        self.observe_files()

    def in_tmp(self) -> list[str]:
        files = (file for node in self.nodes for file in self.cluster.tmp(node).iterdir())
        return sorted({file.name for file in files} - {TASK_PROLOG})

    def observe_files(self) -> None:
        for file in self.folder.glob("[!.]*"):
            name = file.name.replace(f"slurm-{self.job.id}.", "slurm-ID.")
            text = "a folder" if file.is_dir() else file.read_text(errors="replace").strip()
            if name == STDERR:
                continue
            if file.suffix == ".log":
                self.observed[name] = "ready" if "startup complete" in text else "never ready"
            else:
                self.observed[name] = text
        self.observed.setdefault(LOG_FOLDER, "none")

    def clear_up(self) -> None:
        def are_gone() -> bool:
            left = self.processes()
            for process in left:
                process.signal(signal.SIGKILL)
            return not left

        self.wait_until(are_gone, "what the script left to end")


def _wakeups(process: Path) -> int:
    return int(
        re.findall(r"\bvoluntary_ctxt_switches:\s*(\d+)", (process / "status").read_text())[0]
    )
