from datetime import timedelta

import pytest

from backfills.planning.facts import ExistingRun
from backfills.progress import reruns
from backfills.progress.versions import versions_of
from backfills.records import TaskRecord
from tests.support.fake_airflow import day

START, END = day(2), day(2) + timedelta(minutes=10)
MIDWAY, LONG_BEFORE = START + timedelta(minutes=5), day(1)


def undone(state="failed", timeout=None, **tasks):
    run = ExistingRun("r", state, "scheduled", day(1), "", START, START, END, {})
    records = [TaskRecord(name, its_state, start_date=end, end_date=end) for name, (its_state, end) in tasks.items()]
    return sorted(task_id for task_id, _ in reruns.undone(records, run, timeout))


def test_a_branchs_skip_is_no_failure():
    tasks = {"a": ("failed", MIDWAY), "b": ("upstream_failed", END), "arm": ("skipped", MIDWAY)}
    assert undone(**tasks, c=("success", END)) == ["a", "b"]
    assert undone("success", a=("failed", MIDWAY), arm=("skipped", END)) == ["a"]


@pytest.mark.parametrize("end", [None, END, LONG_BEFORE])
def test_what_a_timeout_or_a_mark_skipped_is_undone(end):
    assert undone(a=("success", MIDWAY), arm=("skipped", MIDWAY), cut=("skipped", end)) == ["cut"]


@pytest.mark.parametrize("end", [END, LONG_BEFORE])
def test_a_mark_fails_what_was_running_and_skips_what_was_beside_it(end):
    assert undone(running=("failed", END), beside=("skipped", end)) == ["beside", "running"]


def test_a_mapped_task_is_named_whole_only_if_all_its_instances_are_wanted():
    tasks = [TaskRecord(name, "success", map_index=index) for name in "ab" for index in (0, 1)]
    assert reruns.whole_tasks({("a", 0), ("a", 1), ("b", 1)}, tasks) == {("a", -1), ("b", 1)}


def test_overruling_a_mark_at_a_launch_holds_only_for_earlier_successes():
    successes = {("notify", 0): LONG_BEFORE, ("notify", 1): END, ("charge", -1): LONG_BEFORE}
    assert reruns.already_done(successes, {"notify": START, "charge": None}) == {("notify", 1), ("charge", -1)}


def test_versions_before_and_after():
    old, new = "a" * 40, "b" * 40
    changed = versions_of([(old, "1")], new, 1)
    assert changed.sentence(True) == "The latest, bundle version bbbbbbbb. Before, they ran on bundle version aaaaaaaa."
    assert changed.sentence(False).startswith("What they ran on before, bundle version aaaaaaaa.")
    assert not changed.is_unchanged and versions_of([(new, "1")], new, 2).is_unchanged
    assert versions_of([("", "1, 2")], "", 2).is_unchanged and not versions_of([("", "")], "", None).is_unchanged
