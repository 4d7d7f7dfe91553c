import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psycopg
import pytest

from backfills.planning.facts import Period
from tests.support.fake_airflow import day
from tests.support.rig import outcomes
from tests.support.waiting import wait_for


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize(("mode", "start_order"), [("native", [2, 3, 1]), ("ordered", [1, 2, 3])])
def test_with_ordinal_1_locked_as_by_a_second_scheduler(airflow, loops, mode, direction, start_order):
    dag = f"race_{mode}_{direction}"
    typed = {"from_date": "2025-01-01", "to_date": "2025-01-03", "max_active_runs": "3"}
    backfill = loops.launch(dag=dag, mode=mode, direction=direction, **typed)
    loops.until("ordinal 1 to be queued", lambda: outcomes(backfill)[0] == "queued")
    first = backfill.runs.get(ordinal=1).logical_date

    with airflow.connect() as second_scheduler:
        second_scheduler.execute(
            "SELECT 1 FROM dag_run WHERE dag_id = %s AND logical_date = %s FOR UPDATE", [dag, first]
        )
        airflow.unpause(dag)
        # A run of the same DAG that starts and ends meanwhile shows that the scheduler has had its chances.
        airflow.client.api.call("POST", f"/dags/{dag}/dagRuns", json={"dag_run_id": "witness", "logical_date": None})
        loops.until("the witness", lambda: airflow.client.run(dag, "witness").state == "success")
        if mode == "native":
            loops.until("the others", lambda: outcomes(backfill)[1:] == ["success"] * 2)
    loops.run_to(backfill, "success")

    assert list(backfill.runs.order_by("start_date").values_list("ordinal", flat=True)) == start_order
    assert [f.facts["ordinals"] for f in backfill.findings.all()] == ([[2, 3]] if mode == "native" else [])


def test_it_stops_on_a_failure_and_carries_on_after_a_retry(airflow, loops):
    airflow.failure_switch("stopped", "2025-01-02").touch()
    airflow.unpause("stopped")
    backfill = loops.launch(
        dag="stopped", mode="ordered", dates="2025-01-01, 2025-01-02, 2025-03-01", max_active_runs="1"
    )

    assert outcomes(loops.run_to(backfill, "stopped")) == ["success", "failed", "waiting"]
    airflow.failure_switch("stopped", "2025-01-02").unlink()
    loops.control(backfill, "retry")
    loops.run_to(backfill, "success")

    assert airflow.executed("stopped") == ["2025-01-01", "2025-01-02", "2025-01-02", "2025-03-01"]


@contextmanager
def second_worker(product):
    command = [sys.executable, "-m", "celery", "--quiet", "--app=dashboard.worker", "worker", "--pool=threads"]
    with subprocess.Popen(
        [*command, "--concurrency=8", "--without-mingle"], env=product.env, cwd=product.folder
    ) as worker:
        try:
            yield worker
        finally:
            worker.kill()


def test_two_workers_that_keep_being_killed_execute_each_date_once(airflow, product, postgres, redis_url):
    """Two backfills side by side: one triggers its runs, and the other clears runs that exist."""
    ours = postgres.new_database()
    product.env |= {"DATABASE_URL": ours, "REDIS_URL": redis_url}
    dates = [f"2025-01-{number:02}" for number in range(1, 31)]
    for number in range(1, 31):
        airflow.client.trigger("killed_clearing", f"day_{number}", Period(day(number)), {})
        airflow.client.mark("killed_clearing", f"day_{number}", "success")
    airflow.connect_product(product.up())
    reprocess = {"killed_triggering": "none", "killed_clearing": "completed"}
    for dag in reprocess:
        airflow.unpause(dag)
    for dag in reprocess:
        flags = ("--ordered", "--max-active-runs", 1, "--reprocess", reprocess[dag], "--yes")
        product.succeed("create", "production", dag, "--from", dates[0], "--to", dates[-1], *flags)

    def progress():
        """Of the one that is ahead, so that each kill falls within both."""
        return max(len(airflow.executed(dag)) for dag in reprocess)

    def all_have_passed(counts):
        for (pk,) in sql("SELECT id FROM backfills_backfill WHERE halt_reason LIKE '%not known whether%'").fetchall():
            browser = product.signed_in()
            browser.post(f"/backfills/{pk}/retry/", data={"csrfmiddlewaretoken": browser.cookies["backfillwatch_csrf"]})
        return all(len(airflow.executed(dag)) >= min(count + 3, len(dates)) for dag, count in counts.items())

    with psycopg.connect(ours, autocommit=True) as connection:
        sql = connection.execute
        for kill_at, is_rerun in ((3, False), (9, True), (15, False), (21, True)):
            with second_worker(product):
                wait_for("progress", lambda at=kill_at: progress() >= at, 180)
                workers = [pid for pid, command in product.descendants().items() if " worker " in command]
                assert workers
                # Killed as a release is being sent, if one can be caught, and always while holding the lease.
                sending = f"SELECT 1 FROM backfills_backfillrun WHERE stage = 'sending' AND is_rerun = {is_rerun}"
                latest = min(progress() + 2, len(dates))
                deadline = time.monotonic() + 180
                while not sql(sending).fetchall() and progress() < latest:
                    assert time.monotonic() < deadline, "Nothing more was released."
                    time.sleep(0.005)
                for pid in workers:
                    os.kill(pid, signal.SIGKILL)
            executed = {dag: len(airflow.executed(dag)) for dag in reprocess}
            # The dead workers' leases and the settling time of a clear, without the wait.
            sql("UPDATE backfills_backfill SET leased_until = now()")
            sql("UPDATE backfills_backfillrun SET sent_at = sent_at - interval '55 s' WHERE stage > ''")
            wait_for("the releases to go on", lambda counts=executed: all_have_passed(counts), 180)
        unfinished = "SELECT 1 FROM backfills_backfill WHERE is_ordered AND completed_at IS NULL"
        wait_for("their end", lambda: not sql(unfinished).fetchall(), 180)

    assert airflow.executed("killed_triggering") == airflow.executed("killed_clearing") == dates
