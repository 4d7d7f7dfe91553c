"""Faults that need Celery or a second scheduler, as the pages show them by database and by the API alone."""

import os
import signal

import pytest
from django.urls import reverse

from backfills import repairs
from scheduler.loops import errors
from tests.support.pages import page, words
from tests.support.waiting import wait_for

pytestmark = pytest.mark.production
# A scheduler locks 20 queued runs, then their backfill if its release does that, and then starts them. The first to get
# past the runs waits here for lock 20, and changes nothing.
SLOW_DOWN_ONE_SCHEDULER = (
    r"""CREATE FUNCTION dawdle() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
        IF current_query() ~ 'FROM backfill\s+WHERE.*FOR UPDATE|^UPDATE dag_run' THEN
            IF pg_try_advisory_xact_lock(21) THEN PERFORM pg_advisory_xact_lock(20); END IF;
        END IF;
        RETURN true;
    END $$""",
    "CREATE POLICY dawdle ON backfill USING (dag_id <> 'jumped' OR dawdle())",
    "CREATE POLICY dawdle ON dag_run USING (true) WITH CHECK (dag_id <> 'jumped' OR state <> 'running' OR dawdle())",
    "ALTER TABLE backfill ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
    "ALTER TABLE dag_run ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
)


@pytest.fixture
def shown(watchers, admin_client):
    """A function that waits until both deployments' pages of a DAG's backfill hold some words."""

    def wait_until_shown(dag, *phrases):
        texts = {}

        def is_shown(loops):
            errors.catch_up(loops.deployment)
            if backfill := loops.deployment.backfills.filter(dag__name=dag).order_by("pk").first():
                texts[loops] = words(page(admin_client, reverse("backfill", args=[backfill.pk])))
            return all(phrase in texts.get(loops, "") for phrase in phrases)

        try:
            for loops in watchers:
                loops.until(phrases, lambda loops=loops: is_shown(loops))
        finally:
            print(*texts.values(), sep="\n")

    return wait_until_shown


def test_a_worker_killed_mid_task_and_then_a_queue_with_no_worker(airflow, watchers, shown):
    with airflow.worker("reports", processes=1) as worker:
        watchers[0].launch(dag="reports", from_date="2025-01-01", to_date="2025-01-02", max_active_runs="1")
        wait_for("the task", lambda: airflow.executed("reports"), 180)
        os.killpg(worker.pid, signal.SIGKILL)

    shown("reports", "render, Lost heartbeat: its worker died or stopped answering")
    shown("reports", "No worker has taken task render of 2 January", "Start a worker for queue reports")

    (airflow.home / "release_reports").touch()
    with airflow.worker("reports", processes=1):
        wait_for("the second day", lambda: airflow.client.runs("reports", states=["success"]), 180)
    for loops in watchers:
        loops.sync()
        assert not loops.deployment.findings.unresolved().filter(kind="blocked", dag__name="reports").exists()


def test_a_second_scheduler_jumps_over_the_runs_that_a_slow_one_has_locked(airflow, watchers, shown):
    airflow.client.set_dag_paused("jumped", True)
    for statement in SLOW_DOWN_ONE_SCHEDULER:
        airflow.sql(statement)
    watchers[0].launch(dag="jumped", from_date="2025-01-01", to_date="2025-01-22", max_active_runs="2")
    with airflow.connect() as hold:
        hold.execute("SELECT pg_advisory_xact_lock(20)")
        airflow.unpause("jumped")
        wait_for("the jump", lambda: len(airflow.client.runs("jumped", states=["success"])) == 2, 60)
    wait_for("the rest", lambda: len(airflow.client.runs("jumped", states=["success"])) == 22, 180)

    starts = airflow.sql("SELECT logical_date FROM dag_run WHERE dag_id = 'jumped' ORDER BY start_date")
    days = [run.logical_date.day for run in starts]
    assert days.index(22) < days.index(3)
    shown("jumped", "Out of order", "21")
    for loops in watchers:
        assert loops.deployment.findings.get(kind="out_of_order", dag__name="jumped").facts["ordinals"] == [21, 22]


def test_a_mismatch_after_a_deferral_and_its_repair(airflow, watchers, shown):
    backfill = watchers[1].launch(dag="deferring", from_date="2025-01-01", to_date="2025-01-01")
    wait_for("the task", lambda: airflow.executed("deferring"), 180)
    # The trigger fires before Celery has reported on the process that deferred, and no scheduler queues the task.
    airflow.client.set_dag_paused("deferring", True)
    (airflow.home / "release_deferring").touch()
    state = "SELECT 1 FROM task_instance WHERE dag_id = 'deferring' AND state = %s"
    wait_for("the trigger", lambda: airflow.sql(state, "scheduled"), 60)
    if airflow.release >= (3, 3):  # It forgives a late success in that state, but not a late failure.
        os.kill(int((airflow.home / "celery_process").read_text()), signal.SIGKILL)
    (airflow.home / "leave").touch()
    wait_for("the mismatch", lambda: airflow.sql(state, "failed"), 120)
    airflow.unpause("deferring")

    shown("deferring", "after a deferral", "the task was lost")

    watchers[1].run_to(backfill, "failed")
    repair = watchers[1].finish(repairs.request_repair(backfill.findings.get(kind="state_mismatch"), user="admin"))
    assert repair.state == "done", repair.message
    shown("deferring", "the retry recovered")
