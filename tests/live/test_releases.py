"""What each release stores in its own way."""

import pytest

from backfills import repairs
from backfills.models import TaskTry
from backfills.progress import failures
from scheduler.airflow.api.client import CreateBackfill
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.reader import open_database
from scheduler.loops import errors
from tests.support.fake_airflow import day
from tests.support.grants import documented_grants
from tests.support.real_airflow import LiveLoops
from tests.support.waiting import wait_for


@pytest.fixture
def from_3_4(airflow):
    if airflow.release < (3, 4):
        pytest.skip("Airflow has this from 3.4 on.")


def test_the_documented_grants_suffice_and_tell_the_release(airflow):
    for statement in documented_grants("PostgreSQL", "least", optional=True, release=airflow.release):
        airflow.sql(statement)

    with open_database(DatabaseAddress(airflow.database_url.replace("postgres@", "least:hunter2@"))) as database:
        assert (database.release, database.gaps.note) == ("{}.{}".format(*airflow.release), "")


def test_tries_errors_and_a_mismatch_in_a_loop(airflow, from_3_4, loops):
    by_api, client = LiveLoops(airflow, "watching", by_api=True), airflow.client
    wait_for("the DAG", lambda: client.dag("looping"), 120)
    airflow.unpause("looping")
    number = client.create_backfill(CreateBackfill("looping", day(1), day(2), "none", cap=2)).airflow_id
    wait_for("both runs", lambda: len(client.runs("looping", states=["failed"])) == 2, 180)

    def tries(mirror):
        stored = TaskTry.objects.filter(dag_run__dag__deployment=mirror.deployment, dag_run__dag__name="looping")
        return set(stored.values_list("dag_run__run_id", "task_id", "map_index", "region", "try_number", "state"))

    for mirror in (loops, by_api):
        mirrored = mirror.deployment.backfills.filter(airflow_id=number, status="failed", findings__isnull=False)
        mirror.until("its mismatch", mirrored.exists)
        errors.step(failures.ask_for_errors(mirrored.get()).pk)
        assert sorted(failures.groups(mirrored.get())) == [
            ("load", "ValueError: no such part", [1, 2]),
            ("refine.step", failures.MISMATCH, [1]),
            ("refine.step", "ValueError: no convergence", [2]),
        ]
    assert tries(by_api) == tries(loops)

    finding = loops.deployment.findings.get(dag__name="looping")
    assert (finding.facts["outcome"], finding.facts["region"][-2:]) == ("lost", "/2")
    action = loops.finish(repairs.request_repair(finding, user="admin"))
    assert action.state == "done", action.message
    loops.until("the cure", lambda: finding.refresh_from_db() or finding.resolved_at)
    passes = airflow.sql("SELECT try_number FROM task_instance WHERE task_id = 'refine.step' AND region_index = 1")
    assert passes == [(1,), (1,)]


def test_a_draining_dag_pauses_an_ordered_backfill(airflow, from_3_4, loops):
    def change(state):
        entities = [{"dag_id": "draining", "scheduling_state": state}]
        airflow.client.api.call("PATCH", "/dags/bulk", json={"actions": [{"action": "update", "entities": entities}]})

    typed = {"dag": "draining", "from_date": "2025-01-01", "to_date": "2025-01-02", "mode": "ordered"}
    change("active")
    backfill = loops.launch(max_active_runs="1", **typed)
    loops.run_to(backfill, "running")
    loops.finish(loops.control(backfill, "pause"))
    change("draining")
    assert airflow.client.dag("draining").is_draining
    (airflow.home / "release_draining").touch()
    wait_for("the drain", lambda: airflow.client.dag("draining").is_paused, 120)
    loops.finish(loops.control(backfill, "resume"))

    loops.until("its wait", lambda: backfill.refresh_from_db() or backfill.stored_wait["cause"] == "dag_paused")
    change("active")
    loops.run_to(backfill, "success")
    events = loops.deployment.events.filter(dag_id="draining").order_by("airflow_id")
    assert [each.kind.removeprefix("dag_") for each in events] == ["resumed", "resumed", "paused", "resumed"]
