"""Airflows unlike the fixtures' own: newer, upgraded while we watch, partitioned, or with mapped tasks."""

import re

import pytest
from django.urls import reverse

from tests.support.airflow_database import SNAPSHOTS, backfill_id, expected_findings
from tests.support.mirroring import Watched, comparable
from tests.support.pages import page, words

SNAPSHOT = "af332_2_open"


def backfill_page(client, backfill, **query):
    return page(client, reverse("backfill", args=[backfill.pk]), **query)


def dag_page(client, backfill):
    return page(client, reverse("dag", args=[backfill.dag_id]), year=2025)


def open_every_page(client, *backfills):
    for url in ("/", "/findings/", "/dags/", "/deployments/"):
        page(client, url)
    for backfill in backfills:
        backfill_page(client, backfill, run=1)
        dag_page(client, backfill)
        assert client.get(reverse("export", args=[backfill.pk, "csv"])).status_code == 200


def test_unknown_columns_change_nothing(restore, admin_client):
    watched = restore("af332_2_open")
    watched.airflow.sql(*(f"ALTER TABLE {name} ADD novelty text DEFAULT 'x'" for name in SNAPSHOTS[SNAPSHOT]["tables"]))
    watched.airflow.update_run(backfill_id("serial"), 1, state="failed")
    watched.sync(full=True)

    assert watched.outcomes("serial")[0] == "failed"
    assert comparable(watched.findings()) == comparable(expected_findings(SNAPSHOT))
    open_every_page(admin_client, watched.backfill("serial"))


@pytest.mark.parametrize("seen_before", [False, True])
def test_unknown_states_are_shown_as_unknown(db, airflow_db, admin_client, seen_before):
    watched = Watched(airflow_db.load(SNAPSHOT))
    if seen_before:
        watched.sync()
    # As long as Airflow's columns allow.
    run_state, task_state = "hibernating".ljust(50, "z"), "awaiting_a_human_ok_"
    scenarios = ("serial", "moving", "race_f2", "mm_failed")
    for scenario in scenarios:
        run = airflow_db.run_at(backfill_id(scenario), 1)
        airflow_db.update("dag_run", {"id": run.id}, state=run_state, run_type="summoned".ljust(50, "z"))
        airflow_db.update("task_instance", {"dag_id": run.dag_id}, state=task_state, try_number=2)
    airflow_db.update("dag_run", {"backfill_id": None}, state=run_state, run_type="summoned")
    airflow_db.update("backfill", {"id": backfill_id("serial")}, reprocess_behavior="sometimes")
    airflow_db.update("backfill_dag_run", {"exception_reason": "already exists"}, exception_reason="out of season")
    watched.sync(full=True)
    watched.step()

    assert [watched.outcomes(scenario)[0] for scenario in scenarios] == ["unknown"] * 4
    panel = words(backfill_page(admin_client, watched.backfill("serial"), run=1))
    assert "a state that backfillwatch does not know" in panel and task_state in panel
    assert "1 unknown" in words(dag_page(admin_client, watched.backfill("serial")))
    open_every_page(admin_client, *map(watched.backfill, (*scenarios, "skipped")))


def test_an_airflow_upgraded_under_us(db, airflow_db, admin_client):
    airflow_db.load("af332_1_healthy").downgrade_to_3_0()
    watched = Watched(airflow_db)
    watched.sync()
    watched.step()
    before = watched.backfill("serial")
    assert watched.deployment.airflow_version == "3.0"
    open_every_page(admin_client, before)

    airflow_db.load(SNAPSHOT)
    watched.step()
    assert watched.deployment.airflow_version == "3.3"
    watched.sync()

    assert watched.backfill("serial").pk == before.pk
    assert comparable(watched.findings()) == comparable(expected_findings(SNAPSHOT))
    assert "Anonymous" in backfill_page(admin_client, watched.backfill("race_f2"))
    open_every_page(admin_client, before)


def partition(airflow, scenario):
    """Returns the keys. Such runs have a key in place of a logical date, and the DAG has no next date."""
    number, keys = backfill_id(scenario), []
    for link in airflow.rows("backfill_dag_run", backfill_id=number):
        keys.append(f"eu|{link.logical_date:%Y%m%d}")
        keyed = {"logical_date": None, "partition_key": keys[-1]}
        airflow.update("backfill_dag_run", {"id": link.id}, **keyed)
        undated = {"data_interval_start": None, "data_interval_end": None, "partition_date": link.logical_date}
        airflow.update("dag_run", {"id": link.dag_run_id}, **keyed, **undated)
    dag = {"dag_id": airflow.run_at(number, 1).dag_id}
    airflow.update("dag", dag, timetable_partitioned=True, next_dagrun=None)
    (stored,) = airflow.rows("serialized_dag", **dag)
    stored.data["dag"]["timetable"]["__type"] = "airflow.timetables.trigger.CronPartitionTimetable"
    airflow.update("serialized_dag", dag, data=stored.data)
    return keys


def test_partitioned_backfills_go_by_their_keys(db, airflow_db, admin_client):
    airflow_db.load(SNAPSHOT)
    keys = {name: partition(airflow_db, name) for name in ("serial", "reverse", "race_r2", "cancel_clear", "mm_failed")}
    watched = Watched(airflow_db)
    watched.sync()

    assert comparable(watched.findings()) == comparable(expected_findings(SNAPSHOT))
    for scenario, names in keys.items():
        backfill = watched.backfill(scenario)
        html = backfill_page(admin_client, backfill, run=1)
        assert re.findall(r'title="\d+: (eu\|\d+),', html) == names
        assert f"<dt>Partition</dt><dd>{names[0]}</dd>" in html and "<dt>Logical date" not in html
        coverage = dag_page(admin_client, backfill)
        assert reverse("backfill", args=[backfill.pk]) in coverage and "cell day gap" not in coverage
    assert not any("None" in text for finding in watched.findings() for text in finding["evidence"])
    open_every_page(admin_client, *map(watched.backfill, keys))


def test_each_mapped_task_has_its_own_tries_and_mismatches(db, airflow_db, admin_client):
    run = airflow_db.load(SNAPSHOT).run_at(backfill_id("serial"), 1)
    task = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": "fan", "pool": "default_pool", "pool_slots": 1}
    for index, (try_number, state) in enumerate([(1, "failed"), (2, "success"), (1, "success")]):
        airflow_db.insert("task_instance", **task, map_index=index, try_number=try_number, state=state)
    airflow_db.insert("task_instance_history", **task, map_index=1, try_number=1, state="failed")
    airflow_db.update("dag_run", {"id": run.id}, state="failed")
    airflow_db.log("deferred", run, task_id="fan", map_index=1, try_number=1)
    for index in (0, 1):
        airflow_db.log("state mismatch", run, task_id="fan", map_index=index, try_number=1)
    watched = Watched(airflow_db)
    watched.sync()
    backfill = watched.backfill("serial")

    assert sorted(finding.summary for finding in backfill.findings.all()) == [
        "A state mismatch failed task fan[0]; the task was lost",
        "A state mismatch failed task fan[1] after a deferral; the retry recovered",
    ]
    html = backfill_page(admin_client, backfill, run=1)
    assert re.findall(r">(fan\S*?)</a></td><td>(\d)</td><td>(\w+)</td>", html) == [
        ("fan[0]", "1", "failed"),
        ("fan[1]", "1", "failed"),
        ("fan[1]", "2", "success"),
        ("fan[2]", "1", "success"),
    ]
    assert re.search(r'title="1: [^"]*, failed \(state mismatch\)"', html)
    assert "1 failed" in words(dag_page(admin_client, backfill))
