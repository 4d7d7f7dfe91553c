"""Rows are a task's letters by ordinal: s succeeded, f failed, k skipped, R succeeded on a retry."""

import pytest

from backfills.date_names import DateNames
from backfills.detectors import hidden_failure, nothing_ran
from backfills.detectors.work import Habits, Work
from backfills.planning.task_graph import TaskGraph, TaskShape
from backfills.progress.task_matrix import TaskMatrix
from tests.support.fake_airflow import day

GATED = [TaskShape("gate", ["load"], is_latest_only=True), TaskShape("load", ["publish"]), TaskShape("publish")]


def work(runs=None, shapes=(), ran=0, skipped=0, **rows):
    size = len(next(iter(rows.values())))
    dates = DateNames({number: day(number) for number in range(1, size + 1)})
    habits = Habits(ran={"load": ran}, skipped={"load": skipped})
    return Work(TaskMatrix(runs or "g" * size, rows), TaskGraph(shapes), lambda ordinals: dates, habits, size=size)


def test_only_a_failure_in_a_green_run_is_hidden():
    fault = hidden_failure.detect(work("ggxrGg", load="sffffR", tidy="ssssss"))

    assert fault.facts == {"ordinals": [2], "task_ids": ["load"]}
    assert fault.summary == "2 January is green although load failed"


def test_a_finding_waits_for_the_end_of_a_run_that_is_being_repaired():
    found = hidden_failure.detect(work(load="ff"))

    assert hidden_failure.detect(work("rr", load="rn"), found) == found
    assert hidden_failure.detect(work("rg", load="rf"), found).facts["ordinals"] == [1, 2]
    assert hidden_failure.detect(work("gx", load="sf"), found) is None


def test_latest_only_needs_no_ordinary_run_to_go_by():
    fault = nothing_ran.detect(work(shapes=GATED, gate="sss", load="kks", publish="kks"))
    assert fault.facts == {"ordinals": [1, 2], "task_ids": ["load", "publish"]}
    assert "ran on no date" not in fault.summary


def test_a_branch_behind_a_gate_that_was_open_is_no_fault():
    assert nothing_ran.detect(work(shapes=GATED, gate="ss", load="ss", publish="kk")) is None


@pytest.mark.parametrize(
    ("load", "ran", "skipped", "is_found"),
    [
        ("kkk", 3, 0, True),
        ("k" * 20 + "s", 38, 2, True),
        ("k", 40, 0, True),
        ("k" * 14 + "s" * 986, 40, 0, True),  # The oldest data is gone.
        (("k" + "s" * 120) * 3, 40, 0, False),  # Holidays.
        ("k" + "s" * 30, 40, 0, False),
        ("kkk", 0, 0, False),  # Nothing to go by.
        ("kkk", 1, 0, False),  # Too little.
        ("kkk", 0, 40, False),  # It is always skipped.
        ("kk", 29, 11, False),  # A weekend, for a task of weekdays.
        ("k", 39, 1, False),  # The first of a month, which ordinary runs skip too.
        ("ssssskksssss", 5, 0, False),  # A young DAG, whose runs have seen no weekend.
    ],
)
def test_skips_are_judged_by_what_scheduled_runs_do(load, ran, skipped, is_found):
    assert bool(nothing_ran.detect(work(ran=ran, skipped=skipped, load=load))) == is_found
