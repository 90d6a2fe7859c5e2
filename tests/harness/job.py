"""A submitted batch job."""

import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .processes import Process
from .waiting import TIMEOUT, wait_until

if TYPE_CHECKING:
    from .cluster import Cluster

ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
# Slurm holds a requeued job until its old credential has expired.
QUICK_REQUEUE = "AuthInfo=cred_expire=5"
# Slurm 24.11 may print only the second line.
_ONE_RETRY = r"(?:srun: Job \d+ step creation temporarily disabled.*\n)?srun: Step created for .*\n"


def without_step_handovers(output: str, after: str) -> str:
    """Drops srun's note of one retry where it follows a line that matches `after`.

    Between two steps in a row, srun may ask for the second just before Slurm has heard that the
    first ended. `after` names the first one's output, so that every other delay still shows.
    """
    return re.sub(rf"^((?:{after})\n){_ONE_RETRY}", r"\1", output, flags=re.M)


class Refused(AssertionError):
    """sbatch did not submit the job."""

    def __init__(self, returncode: int, stderr: str) -> None:
        super().__init__(f"sbatch exited with {returncode}: {stderr}")
        self.returncode = returncode
        self.stderr = stderr


class Job:
    def __init__(self, cluster: "Cluster", id: int, stderr: str = "") -> None:
        self.cluster = cluster
        self.id = id
        self.stderr = stderr  # of sbatch
        self.log_dir = cluster.work / f"slurm-{id}.vllm"  # where the product logs by default
        self._output: Path | None = None

    def elements(self) -> list[dict[str, str]]:
        """What `scontrol show job` says: one entry, or one for each element of an array."""
        shown = self.cluster.slurm("scontrol", "--oneliner", "show", "job", str(self.id))
        return [
            dict(re.findall(r"([\w:/]+)=(.*?) *(?= [A-Z][\w:/]*=|$)", line))
            for line in shown.splitlines()
            if line.strip()
        ]

    def fields(self) -> dict[str, str]:
        return self.elements()[0]

    def __getitem__(self, name: str) -> str:
        return self.fields()[name]

    @property
    def state(self) -> str:
        return self["JobState"]

    @property
    def nodes(self) -> list[str]:
        """The job's nodes, once it has started."""
        return self.cluster.slurm("scontrol", "show", "hostnames", self["NodeList"]).split()

    def output(self) -> str:
        """The job's output so far; for an array, that of all elements in order."""
        files = [self._output] if self._output else self._output_files()
        return "".join(file.read_text(errors="replace") for file in files if file.exists())

    def _output_files(self) -> list[Path]:
        elements = self.elements()
        if "ArrayJobId" not in elements[0]:
            self._output = Path(elements[0]["StdOut"])
            return [self._output]
        started = [each for each in elements if each["ArrayTaskId"].isdigit()]
        started.sort(key=lambda each: int(each["ArrayTaskId"]))
        return [Path(each["StdOut"]) for each in started]

    def logs(self) -> dict[str, str]:
        """The product's per-process logs, by file name."""
        files = sorted(self.log_dir.glob("*.log"))
        return {file.name: file.read_text(errors="replace") for file in files}

    def has_ended(self) -> bool:
        return all(each["JobState"] in ENDED for each in self.elements())

    def wait_for_output(self, pattern: str, timeout: float = TIMEOUT) -> re.Match[str]:
        """Fails at once if the job ends without it. `^` and `$` match at every line."""

        def search() -> re.Match[str] | None:
            match = re.search(pattern, self.output(), re.M)
            if not match and self.has_ended():
                match = re.search(pattern, self.output(), re.M)
                if not match:
                    raise AssertionError(f"job {self.id} is {self.state} with no {pattern!r}")
            return match

        return wait_until(search, f"{pattern!r} in the output of job {self.id}", timeout)

    def wait_for_state(self, state: str, timeout: float = TIMEOUT) -> None:
        wait_until(lambda: self.state == state, f"job {self.id} to be {state}", timeout)

    def wait(self, timeout: float = TIMEOUT) -> int:
        """The script's exit status, or 128 + its signal; for an array, the highest.

        A job that Slurm ended can still give 0, so check `state` too where that matters.
        """
        wait_until(self.has_ended, f"job {self.id} to end", timeout)
        codes = (each["ExitCode"].split(":") for each in self.elements())
        return max(128 + int(number) if int(number) else int(code) for code, number in codes)

    def cancel(self, *arguments: str) -> None:
        """Runs scancel, for example with "--batch", "--signal=USR1". It does not wait."""
        self.cluster.slurm("scancel", *arguments, str(self.id))

    def requeue(self, has_run_again: Callable[[], bool]) -> None:
        """Starts the second run as soon as can be. Its cluster needs `QUICK_REQUEUE`."""
        self.cluster.slurm("scontrol", "requeue", str(self.id))
        self.wait_for_state("PENDING")
        # slurmd takes a launch in the second of the kill for the old one, and the job then ends.
        ending = ("squeue", "--noheader", "--states=COMPLETING")
        wait_until(lambda: not self.cluster.slurm(*ending), "the kill")
        killed = int(time.time())
        wait_until(lambda: int(time.time()) > killed + 1, "a later second")

        def runs_again() -> bool:
            # Slurm may put the start off again, or hold a job that it launched too soon.
            number = str(self.id)
            for request in (("update", f"job={number}", "StartTime=now"), ("release", number)):
                self.cluster.run("scontrol", *request, user="root", check=False)
            return has_run_again()

        wait_until(runs_again, "the second run")

    def processes(self, pattern: str = "", host: str | None = None) -> list[Process]:
        """The user's processes in this job whose command lines match."""
        return [each for each in self.cluster.processes(pattern, host) if each.job == self.id]

    def signal(
        self, pattern: str, number: int = signal.SIGTERM, host: str | None = None
    ) -> list[Process]:
        """Signals what `pkill -f PATTERN` would hit in this job, and fails if that is nothing."""
        matches = self.processes(pattern, host)
        if not matches:
            raise AssertionError(f"nothing matches {pattern!r} among {self.processes('', host)}")
        for process in matches:
            process.signal(number)
        return matches

    def kill(self) -> None:
        """Ends every process with no notice. Under `scancel --signal=KILL`, TERM comes first."""
        # Stopped, none sees another die.
        for process in self.signal("", signal.SIGSTOP):
            process.signal(signal.SIGKILL)
        self.cluster.allow_in_tmp("slurm-*")
