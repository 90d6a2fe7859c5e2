"""The short form of the fault campaign, and proof that its checks can fail."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from campaign import cells, extra_jobs, service, trial
from campaign.cells import CELLS, Case, Cell, Right

# Every layout, target, fault and phase, among the runs that wait least.
SHORT_FORM = [
    (Cell("dp", "node", "kill", "serving"), "n2"),
    (Cell("dp", "engine", "freeze", "serving"), "n2"),
    (Cell("mp", "agent", "cut", "serving"), "n2"),
    (Cell("mp", "keeper", "kill", "loading"), "n1"),
    (Cell("ray", "ray", "kill", "serving"), "n2"),
    (Cell("ray-dp", "srun", "freeze", "serving"), "n1"),
    (Cell("replicas", "rank", "kill", "serving"), "n2"),
    (Cell("replicas", "agent", "kill", "serving"), "n2"),
    (Cell("managed", "supervisor", "kill", "serving"), "n1"),
    (Cell("managed", "keeper", "freeze", "stopping"), "n2"),
    (Cell("dp", "anchor", "term", "joining"), "n1"),
    (Cell("replicas", "engine", "term", "serving"), "n2"),
]


def case_of(cell, host):
    cases = map(Case.of, itertools.count(CELLS.index(cell), len(CELLS)))
    return next(case for case in cases if case.host == host and not case.cancels)


def test_the_short_form_finds_nothing_wrong():
    seeds = [str(case_of(*each).seed) for each in SHORT_FORM]
    command = [sys.executable, "-m", "campaign", "--at-once=5", *seeds]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| **all** | 12 | 5 | 6 | 1 |" in done.stdout


def test_the_short_form_for_extra_jobs_finds_nothing_wrong():
    short = [
        ("agent", "kill", "loading"),
        ("srun", "kill", "serving"),
        ("home node", "kill", "pending"),
    ]
    seeds = [str(extra_jobs.CELLS.index(cell)) for cell in short]
    command = [sys.executable, "-m", "campaign", "--extra-jobs", *seeds]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and "| **all** | 3 |" in done.stdout, done.stderr


def test_seeds_in_a_row_visit_every_cell_and_always_mean_the_same():
    cases = [Case.of(seed) for seed in range(77, 77 + len(CELLS))]
    assert {case.cell for case in cases} == set(CELLS)
    assert {case.right for case in cases} == set(Right)
    assert {cell.target for cell in CELLS} == set(cells.TARGETS)
    assert cases == [Case.of(case.seed) for case in cases]


def test_a_failed_service_in_a_completed_job_is_a_false_success(make_cluster, monkeypatch):
    cluster = make_cluster(*service.SPEC.nodes, conf=service.SPEC.conf)
    run = trial.Trial(cluster, case_of(Cell("dp", "rank", "kill", "serving"), "n2"))
    assert run.run().violation is None
    monkeypatch.setattr(run.service, "fields", lambda: {"JobState": "COMPLETED", "ExitCode": "0:0"})
    with pytest.raises(trial.Violation, match=trial.FALSE_SUCCESS):
        run.check_status()


def test_a_process_that_stays_is_reported(make_cluster, monkeypatch):
    cluster = make_cluster(*service.SPEC.nodes, conf=service.SPEC.conf)
    cluster.start("sleep", "infinity", host="n2")
    run = trial.Trial(cluster, case_of(Cell("dp", "rank", "kill", "serving"), "n2"))
    run.service.wait_until_serving()
    run.service.stop(cancel=False)
    assert run.service.job.wait() == 0
    run.service.close()
    monkeypatch.setattr(trial, "BOUND", 0.1)
    with pytest.raises(trial.Violation, match="process left: .* n2"):
        run.check_nodes()
    for process in cluster.processes("^sleep infinity", "n2"):
        process.signal()
