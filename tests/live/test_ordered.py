import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psycopg
import pytest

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
    ours = postgres.new_database()
    product.env |= {"DATABASE_URL": ours, "REDIS_URL": redis_url}
    airflow.unpause("killed")
    airflow.connect_product(product.up())
    dates = [f"2025-01-{number:02}" for number in range(1, 31)]

    def sql(statement):
        with psycopg.connect(ours, autocommit=True) as connection:
            return connection.execute(statement).fetchall()

    def run_while_killing(reprocess, executed_before):
        flags = ("--ordered", "--max-active-runs", 1, "--reprocess", reprocess, "--yes")
        product.succeed("create", "production", "killed", "--from", dates[0], "--to", dates[-1], *flags)
        for progress in (5, 14, 23):
            with second_worker(product):
                wait_for("progress", lambda p=progress: len(airflow.executed("killed")) >= executed_before + p, 180)
                # Killed as a release is being sent, if one can be caught, and always while holding the lease.
                sending = "SELECT 1 FROM backfills_backfillrun WHERE stage = 'sending'"
                seen = len(airflow.executed("killed"))
                while not sql(sending) and len(airflow.executed("killed")) < seen + 2:
                    pass
                for pid, command in product.descendants().items():
                    if " worker " in command:
                        os.kill(pid, signal.SIGKILL)
            # The dead workers' leases and the settling time of a clear, without the wait.
            sql("UPDATE backfills_backfill SET leased_until = now() RETURNING 1")
            sql("UPDATE backfills_backfillrun SET sent_at = sent_at - interval '55 s' WHERE stage > '' RETURNING 1")
            wait_for(
                "the release to go on", lambda s=seen: answer_if_asked() or len(airflow.executed("killed")) > s + 2, 180
            )
        wait_for(
            "its end",
            lambda: not sql("SELECT 1 FROM backfills_backfill WHERE is_ordered AND completed_at IS NULL"),
            180,
        )

    def answer_if_asked():
        for (pk,) in sql("SELECT id FROM backfills_backfill WHERE halt_reason LIKE '%not known whether%'"):
            browser = product.signed_in()
            browser.post(f"/backfills/{pk}/retry/", data={"csrfmiddlewaretoken": browser.cookies["backfillwatch_csrf"]})

    run_while_killing("none", 0)
    assert airflow.executed("killed") == dates
    run_while_killing("completed", len(dates))
    assert airflow.executed("killed") == dates * 2
