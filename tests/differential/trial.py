"""One run: the same script with and without our options, side by side and in step."""

import traceback
from dataclasses import dataclass
from pprint import pformat

from campaign.runner import Bench
from harness import Cluster

from . import sites
from .cases import Case
from .differences import Comparison, compare, may_leave_processes
from .generator import script
from .scripts import PROGRAMS
from .twin import Twin


@dataclass
class Result:
    case: Case
    comparison: Comparison
    report: str = ""

    @property
    def seed(self) -> int:
        return self.case.seed

    def __str__(self) -> str:
        wrong = "; ".join(self.comparison.wrong)
        verdict = f"WRONG: {wrong}" if wrong else ", ".join(self.comparison.stated)
        return f"{self.case}: {verdict}"


def _play(case: Case, alone: Twin, ours: Twin) -> None:
    for model, port in case.form.servers:
        for twin in (alone, ours):
            twin.observe_gpus(model, port)
    for twin in (alone, ours):
        twin.signal()
        twin.go_on()
    ours.observe_end(may_leave_processes=False)
    if case.end.polls:
        alone.end_waiting()
    alone.observe_end(may_leave_processes(case))
    alone.clear_up()


def run(cluster: Cluster, case: Case) -> Result:
    sites.prepare(cluster, case.site)
    for name, text in PROGRAMS.items():
        cluster.write(name, text)
    ours, alone = Twin(cluster, case, is_ours=True), Twin(cluster, case, is_ours=False)
    try:
        _play(case, alone, ours)
        comparison = compare(case, alone.observed, ours.observed)
    except (AssertionError, OSError) as error:
        comparison = Comparison(wrong=(f"stuck: {error}",))
    if not comparison.wrong:
        return Result(case, comparison)
    cluster.disturbed = True
    seen = pformat({twin.name: twin.observed for twin in (alone, ours)})
    return Result(case, comparison, "\n".join([script(case), seen, cluster.report()]))


def attempt(bench: Bench, seed: int) -> Result:
    case = Case.of(seed)
    try:
        with bench.cluster(sites.spec(case.site, case.tracker)) as cluster:
            return run(cluster, case)
    except Exception as error:
        failure = Comparison(wrong=(f"the harness failed: {error!r}",))
        return Result(case, failure, traceback.format_exc())
