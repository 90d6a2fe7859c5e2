"""The short form of the differential test, and proof that its comparison can fail."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from differential import differences, sites, trial, twin
from differential.cases import DIMENSIONS, Case
from differential.differences import COMPLETED, FAILED, LEFT, STATED, STATUS, compare
from differential.generator import script
from harness.paths import ROOT

# Between them, every stated difference, every sender of a signal, and a death by one.
SHORT_FORM = [2, 3, 7, 12, 80, 82]
QUIET = Case(
    0, "background", "bash", "one GPU", "none", "none", "none", "kill and wait", "plain", "pgid"
)
ALONE = {STATUS: COMPLETED, LEFT: "none", "GPUs of m": "0:0", "server-status.txt": "0"}


def test_the_short_form_finds_only_stated_differences():
    command = [sys.executable, "-m", "differential", "--at-once=3", *map(str, SHORT_FORM)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"| **all** |  | {len(SHORT_FORM)} |" in done.stdout
    assert [name for name in STATED if not re.search(f"{name} [1-9]", done.stdout)] == []


def test_300_seeds_cover_every_value_and_always_mean_the_same():
    cases = [Case.of(seed) for seed in range(300)]
    for name, values in DIMENSIONS.items():
        assert {getattr(case, name) for case in cases} == set(values)
    # Another process has other hashes, and so other orders of sets.
    show = "from differential.cases import Case; print([Case.of(n) for n in range(300)])"
    shown = subprocess.check_output([sys.executable, "-c", show], cwd=ROOT / "tests", text=True)
    assert shown == f"{cases}\n"


def test_the_docs_state_exactly_the_allowed_differences():
    page = (ROOT / "docs/scripts.md").read_text()
    section = page.split("## Differences from running alone")[1].split("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", section, re.M)[1:] == list(STATED)


@pytest.mark.parametrize(
    "change",
    [
        {STATUS: FAILED},
        {LEFT: "some"},
        {"GPUs of m": "0:1"},
        {"server-status.txt": "1"},
        {"traps.txt": "TERM"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_difference_that_is_not_stated_for_the_case_is_wrong(change):
    assert compare(QUIET, ALONE, ALONE).wrong == ()
    (wrong,) = compare(QUIET, ALONE, ALONE | change).wrong
    assert wrong.startswith(*change)


def test_a_stated_difference_must_appear_with_its_exact_value():
    case = replace(QUIET, ending="server dies")
    ours = ALONE | {STATUS: FAILED, "server-status.txt": "1"}
    assert compare(case, ALONE, ours) == differences.Comparison(
        stated=("Failed service", "Server's status")
    )
    assert compare(case, ALONE, ALONE).wrong
    assert compare(case, ALONE, ours | {STATUS: "FAILED 2:0"}).wrong


def test_a_script_that_acts_otherwise_with_our_options_is_reported(make_cluster, monkeypatch):
    spec = sites.spec(QUIET.site, QUIET.tracker)
    cluster = make_cluster(*spec.nodes, conf=spec.conf)
    telltale = '\n[ -z "$LD_PRELOAD" ] || { echo hooked >extra.txt; exit 9; }'
    monkeypatch.setattr(twin, "script", lambda case: script(case) + telltale)
    result = trial.run(cluster, QUIET)
    assert result.report
    assert result.comparison.wrong == (
        "extra.txt: 'hooked', and not None",
        "job status: 'FAILED 9:0', and not 'COMPLETED 0:0'",
    )
