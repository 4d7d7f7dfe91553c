"""What the page says of a run's tries and history."""

from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.progress import failures
from dashboard.presenters.run_panel import panel_of
from tests.support.pages import page, words


@pytest.mark.parametrize("try_number", [0, 1])
def test_a_task_that_was_cleared_before_it_started_did_not_fail(admin_client, restore, try_number):
    backfill = restore("af332_2_open").backfill("serial")
    run = backfill.runs.get(ordinal=1).dag_run
    run.tries.create(task_id="late", try_number=try_number, state="failed", end_date=timezone.now(), is_current=False)

    text = words(page(admin_client, f"/backfills/{backfill.pk}/", run=1))

    assert failures.retries(backfill).real == 0
    assert ("late1failednever ran" if try_number else "No task failed or was retried") in text


def test_a_task_that_was_set_to_failed_has_no_log_to_read(restore):
    backfill = restore("af332_2_open").backfill("serial")
    backfill.runs.filter(ordinal=1).update(outcome="failed")
    backfill.runs.get(ordinal=1).dag_run.tries.create(task_id="late", try_number=0, state="failed", is_current=True)

    assert failures.groups(backfill) == [("late", "Set to failed without having run", [1])]
    assert not failures.unread_tries(backfill).exists()


@pytest.mark.parametrize("is_logged", [True, False])
def test_a_mark_is_not_dated_at_the_runs_old_end(restore, is_logged):
    watched = restore("af332_2_open")
    backfill = watched.backfill("serial")
    run, marked_at = watched.airflow.run_at(backfill.airflow_id, 1), timezone.now()
    watched.airflow.update_run(backfill.airflow_id, 1, state="failed")
    if is_logged:
        watched.airflow.log("patch_dag_run", run, extra='{"state": "failed"}', dttm=marked_at)
    watched.sync(full=True)

    times = {moment.text: moment.at for moment in panel_of(backfill, 1).history}

    assert times["Succeeded"] < marked_at - timedelta(seconds=5)
    assert times["Marked failed" if is_logged else "Seen failed"] >= marked_at
