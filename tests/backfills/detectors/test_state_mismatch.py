import pytest

from backfills.detectors.state_mismatch import detect, owner_at
from backfills.records import TryRecord
from tests.support.records import at, event

MISMATCH = event("mismatch", 10, run_id="run-1", task_id="load", try_number=1, executor_state="success", state="queued")


def task(state, try_number, map_index=-1):
    return [TryRecord("run-1", "load", map_index, try_number, state, None, None, is_current=True)]


@pytest.mark.parametrize(
    ("tries", "severity", "ending"),
    [
        (task("success", 2), "info", "the retry recovered"),
        (task("up_for_retry", 1), "warning", "it is being retried"),
        (task("running", 2), "warning", "it is being retried"),
        (task("failed", 1), "critical", "the task was lost"),
        (task("failed", 2), "critical", "the task was lost"),
        (task("skipped", 2), "warning", "the task was then skipped"),
        (
            [task("success", 2)[0]._replace(is_current=False), *task("failed", 3)],
            "info",
            "the retry recovered",
        ),
        (task("success", 1), "info", "the task was then set by hand"),
        (task("success", 2, map_index=0), "info", "the task is no longer in Airflow"),
    ],
)
def test_it_says_what_became_of_the_task(tries, severity, ending):
    fault = detect(MISMATCH, tries, 1)
    assert (fault.severity, fault.summary.partition("; ")[2]) == (severity, ending)


@pytest.mark.parametrize(
    ("fields", "after_deferral", "words"),
    [
        ({"deferred_at": at(5)}, True, "task load after a deferral;"),
        ({}, None, "task load, probably after a deferral;"),
        ({"executor_state": "failed"}, False, "task load;"),
    ],
)
def test_it_says_whether_a_deferral_came_first(fields, after_deferral, words):
    fault = detect(MISMATCH._replace(**fields), task("success", 2), 1)

    assert fault.facts["after_deferral"] is after_deferral
    assert words in fault.summary


def test_clearing_a_running_task_is_no_fault():
    assert detect(MISMATCH._replace(state="restarting"), task("running", 2), 1) is None


def test_a_verdict_outlives_a_purge_and_a_later_failure():
    lost, recovered = (detect(MISMATCH, task(state, 2), 1) for state in ("failed", "success"))

    assert detect(MISMATCH, [], 1, lost) == lost
    assert detect(MISMATCH, task("failed", 3), 1, recovered) == recovered


def test_it_belongs_to_the_backfill_that_held_the_run_at_the_time():
    holders = [(at(0), "first"), (at(100), "second")]
    assert [owner_at(at(seconds), holders) for seconds in (-1, 50, 150)] == [None, "first", "second"]
