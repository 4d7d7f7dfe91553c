"""Each reason for waiting that one machine can provoke, provoked."""

import re
from datetime import timedelta

import pytest

from backfills.progress import waiting
from scheduler.airflow import releases
from scheduler.airflow.api.client import CreateBackfill
from tests.support.fake_airflow import day
from tests.support.rig import outcomes

TWO_DAYS = {"from_date": "2025-01-01", "to_date": "2025-01-02", "max_active_runs": "1"}


@pytest.fixture
def says(loops):
    def wait_until_it_says(backfill, pattern):
        def does():
            backfill.refresh_from_db()
            return backfill.wait and re.fullmatch(pattern, backfill.wait.sentence)

        try:
            loops.until(pattern, does)
        finally:
            print(backfill.wait)

    return wait_until_it_says


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(waiting, "HEARTBEAT_ALLOWANCE", timedelta(seconds=8))
    monkeypatch.setattr(waiting, "HANDOVER_ALLOWANCE", timedelta(seconds=5))


@pytest.fixture(scope="module")
def closed_pool(airflow):
    airflow.client.api.call("POST", "/pools", json={"name": "closed", "slots": 1})
    airflow.sql("UPDATE slot_pool SET slots = 0 WHERE pool = 'closed'")  # 3.3's API refuses none.


def start(airflow, loops, dag, **typed):
    airflow.unpause(dag)
    return loops.launch(dag=dag, **TWO_DAYS | typed)


def test_paused_then_at_its_cap(airflow, loops, says):
    backfill = loops.launch(dag="held", **TWO_DAYS)
    says(backfill, "The DAG is paused.")
    airflow.unpause("held")
    says(backfill, "It is at its cap of 1: 1 January is running.")
    loops.finish(loops.control(backfill, "pause"))
    says(backfill, "The backfill is paused.")
    (airflow.home / "release_held").touch()


def test_a_cap_of_zero(airflow, loops, says):
    airflow.client.set_dag_paused("idle", True)
    made = airflow.client.create_backfill(CreateBackfill("idle", day(9), day(9), "none", cap=1))
    airflow.sql("UPDATE backfill SET max_active_runs = 0 WHERE id = %s", made.airflow_id)  # 3.4's API refuses it.
    airflow.unpause("idle")
    loops.sync()
    says(loops.deployment.backfills.get(airflow_id=made.airflow_id), "Its max active runs is 0, so no run can start.")
    airflow.client.control_backfill(made.airflow_id, "cancel")


def test_a_retry_a_sensor_and_a_closed_pool(airflow, loops, says, closed_pool):
    airflow.failure_switch("retrying", "2025-01-01").touch()
    retrying, sensing, pooled = (start(airflow, loops, dag) for dag in ("retrying", "sensing", "pooled"))

    says(retrying, "Task load of 1 January failed on try 1, and waits for its retry.")
    says(sensing, "Task load of 1 January is a sensor, and is still waiting.")
    says(pooled, "Task load of 1 January needs 1 slot of pool closed, which has 0 in all.")


def test_a_deferred_task_a_dead_triggerer_and_a_dead_scheduler(airflow, loops, says, impatient):
    backfill = start(airflow, loops, "deferring")
    says(backfill, "Task load of 1 January is deferred, and waits for its trigger.")
    with airflow.frozen("triggerer"):
        says(backfill, "Task load of 1 January is deferred, and no triggerer has sent a heartbeat since .*")
    with airflow.frozen("scheduler"):
        says(backfill, "No scheduler has sent a heartbeat since .*")


def test_depends_on_past_behind_a_failure(airflow, loops, says):
    airflow.failure_switch("behind_a_failure", "2025-01-01").touch()
    backfill = start(airflow, loops, "behind_a_failure", reprocess="failed")
    says(backfill, "Task load of 2 January has depends_on_past, and waits for 1 January, where it failed.")


def test_the_deadlock_and_its_remedy(airflow, loops, says):
    backfill = loops.launch(dag="deadlocked", reprocess="failed", **TWO_DAYS)
    with airflow.connect() as second_scheduler:
        second_scheduler.execute(
            "SELECT 1 FROM dag_run WHERE dag_id = 'deadlocked' AND logical_date = %s FOR UPDATE", [day(1)]
        )
        airflow.unpause("deadlocked")
        loops.until("the jump", lambda: outcomes(backfill) == ["queued", "running"])

    says(backfill, "Deadlock: task load of 2 January .* waits for 1 January, .* 2 January holds the only place.")

    assert backfill.wait.remedy == "In Airflow, mark the run of 2 January queued."
    airflow.client.mark("deadlocked", backfill.runs.get(ordinal=2).dag_run.run_id, "queued")
    loops.run_to(backfill, "success")
    assert airflow.executed("deadlocked") == ["2025-01-01", "2025-01-02"]


def test_behind_ordinary_runs(airflow, loops, says, closed_pool, impatient):
    airflow.unpause("crowd")
    for number in range(21):
        airflow.client.api.call("POST", "/dags/crowd/dagRuns", json={"dag_run_id": f"r{number}", "logical_date": None})
    try:
        backfill = start(airflow, loops, "crowded_out")
        if releases.examines_ordinary_runs_first(loops.deployment.airflow_version):
            says(
                backfill, r"Airflow serves ordinary runs first, and 2\d are running: it does not get to this backfill."
            )
        else:
            loops.run_to(backfill, "success")
    finally:
        airflow.client.set_dag_paused("crowd", True)
    loops.run_to(backfill, "success")


def test_a_dag_that_is_gone_or_fails_to_import(airflow, loops, says):
    gone, broken = (loops.launch(dag=dag, **TWO_DAYS) for dag in ("going", "changing"))
    airflow.switch("remove_going")
    says(gone, "The DAG is stale: Airflow no longer finds it in any file.")

    airflow.switch("break_import")
    says(broken, "The DAG's file fails to import: ImportError: No module named 'warehouse'.")
    airflow.switch("break_import", on=False)
    says(broken, "The DAG is paused.")
    airflow.client.control_backfill(broken.airflow_id, "cancel")
