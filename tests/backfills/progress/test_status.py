import pytest

from backfills.progress.outcomes import outcome_of
from backfills.progress.status import status_of
from tests.support.records import DAG, at, event, run, whole

DONE = run(start=5, end=10)


@pytest.mark.parametrize(
    ("backfill", "counts", "status"),
    [
        (whole(), {}, "creating"),
        (whole(completed=5), {}, "empty"),
        (whole(run()), {"queued": 1}, "queued"),
        (whole(DONE, run()), {"success": 1, "queued": 1}, "running"),
        (whole(DONE, run(), completed=3), {"success": 1, "queued": 1}, "running"),
        (whole(DONE, run(), dag=DAG._replace(is_stale=True)), {"success": 1, "queued": 1}, "queued"),
        (whole(run(), is_paused=True), {"queued": 1}, "paused"),
        (whole(run(), dag=DAG._replace(is_paused=True)), {"queued": 1}, "paused"),
        (whole(run(), is_paused=True, completed=9), {"queued": 1}, "stranded"),
        (whole(DONE, DONE, is_paused=True, completed=9), {"running": 1, "cancelled": 1}, "cancelling"),
        (whole(DONE, DONE, is_paused=True, completed=9), {"failed": 1, "cancelled": 1}, "cancelled"),
        (whole(DONE, is_paused=True, completed=20), {"success": 1}, "success"),
        (whole(DONE, None), {"success": 1, "skipped": 1}, "success"),
        (whole(DONE, DONE, completed=20), {"success": 1, "failed": 1}, "failed"),
        (whole(None, completed=20), {"skipped": 1}, "finished"),
        (whole(DONE, DONE, completed=20), {"success": 1, "deleted": 1}, "finished"),
    ],
)
def test_status_comes_from_the_runs(backfill, counts, status):
    assert status_of(backfill, counts, at(30)) == status


@pytest.mark.parametrize(
    ("record", "mark", "outcome"),
    [
        (DONE, event("marked", 20, state="success"), "marked_success"),
        (DONE, event("marked", 20, state="failed"), "success"),
        (run(30, 31, 32), event("marked", 20, state="success"), "success"),
        (run(state="hibernating"), None, "unknown"),
    ],
)
def test_a_mark_counts_only_while_it_stands(record, mark, outcome):
    assert outcome_of(record, backfill_id=7, mark=mark) == outcome
