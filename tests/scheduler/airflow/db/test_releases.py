"""Airflow 3.4's database, and those of releases that we do not know."""

import json
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

from backfills.errors import PlainError
from backfills.models import TaskTry
from backfills.progress.blind_spots import blind_spots
from dashboard.cli import check
from scheduler import checking
from scheduler.airflow import releases
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.reader import open_database
from tests.support.airflow_database import expected_findings
from tests.support.answers import every_answer
from tests.support.mirroring import Watched, comparable
from tests.support.reading import failure_of, release_of

pytestmark = pytest.mark.both_databases

SNAPSHOT = "af332_2_open"
LOOP, EXPANSION, NESTED = (UUID(int=number).hex for number in (1, 2, 3))


@pytest.fixture
def airflow(airflow_db):
    return airflow_db.load(SNAPSHOT).upgrade_to_3_4()


def ask(airflow, question):
    with open_database(DatabaseAddress(airflow.url)) as database, database.snapshot() as snapshot:
        return question(snapshot)


def add_try(airflow, task_id, region_id, index, number, state, *, is_live=True):
    try_id = f"{task_id} {index} {number}"
    coordinates = {"task_id": task_id, "region_id": region_id, "region_index": index, "try_number": number}
    airflow.insert(
        "task_instance", id=try_id, dag_id="d", run_id="r", state=state, working_set=is_live or None, **coordinates
    )
    return try_id


def test_an_upgrade_to_3_4_changes_only_the_numbers_of_pending_tries(airflow_db):
    def answers():
        found = every_answer(airflow_db.url, now)
        tries = [each for run_tries in found.pop("tries")[1].values() for each in run_tries]
        del found["tasks_of"], found["dag_versions"]  # A try that is yet to begin has run on no version.
        found["open_tasks"] = {dag_id: set(by_run) for dag_id, by_run in found["open_tasks"].items()}
        found["task_states"] = {
            key: [(task.task_id, task.state, task.instances, task.map_index) for task in tasks]
            for key, tasks in found["task_states"].items()
        }
        return found, {each.identity for each in tries if each.start_date}

    now = datetime.now(UTC)
    airflow_db.load(SNAPSHOT)
    before = answers()
    airflow_db.upgrade_to_3_4()

    after = answers()
    assert {name for name, answer in before[0].items() if after[0][name] != answer} == set()
    assert after[1] == before[1]
    assert release_of(airflow_db.url) == "3.4"


def test_the_passes_of_a_loop_are_told_from_map_indexes(airflow):
    airflow.insert("dynamic_region", id=LOOP, node_id="refine")
    airflow.insert("dynamic_region", id=EXPANSION, node_id="mapped")
    airflow.insert("dynamic_region", id=NESTED, node_id="refine.mapped", parent_region_id=LOOP)
    lost = add_try(airflow, "refine.step", LOOP, 1, 1, "failed", is_live=False)
    add_try(airflow, "refine.step", LOOP, 1, 2, "success")
    add_try(airflow, "refine.step", LOOP, 2, 1, "failed")
    add_try(airflow, "mapped", EXPANSION, 2, 1, "failed")
    add_try(airflow, "refine.mapped", NESTED, 0, 1, "failed")
    logged = airflow.log("state mismatch", dag_id="d", run_id="r", task_instance_id=lost)

    tries, (events, _) = ask(airflow, lambda it: (it.tries("d", ["r"]), it.events(logged - 1, 9)))

    assert sorted((t.task_id, t.map_index, t.region, t.try_number, t.is_current) for t in tries) == [
        ("mapped", 2, "", 1, True),
        ("refine.mapped", 0, f"{NESTED}/0", 1, True),
        ("refine.step", -1, f"{LOOP}/1", 1, False),
        ("refine.step", -1, f"{LOOP}/1", 2, True),
        ("refine.step", -1, f"{LOOP}/2", 1, True),
    ]
    assert [event.region for event in events] == [f"{LOOP}/1"]


def test_a_pending_retry_waits_under_the_number_of_the_try_that_failed(airflow):
    add_try(airflow, "load", UUID(int=0).hex, -1, 1, "failed", is_live=False)
    add_try(airflow, "load", UUID(int=0).hex, -1, 2, "up_for_retry")
    add_try(airflow, "superseded", LOOP, 3, 1, "queued", is_live=False)

    (task,) = ask(airflow, lambda it: it.wait_evidence().open_tasks("d", ["r"]))["r"]

    assert (task.task_id, task.try_number) == ("load", 1)


def test_the_ways_to_pause_and_unpause(airflow):
    entities = [{"dag_id": "a", "is_paused": True}, {"dag_id": "b", "scheduling_state": "active"}, {"dag_id": 7}, "c"]
    first = airflow.log("bulk_dags", extra=json.dumps({"actions": [{"action": "update", "entities": entities}]}))
    for state in ("active", "draining", "paused"):
        airflow.log("patch_dag", dag_id=state, extra=json.dumps({"scheduling_state": state}))
    airflow.log("drain_completed", dag_id="drained")

    events, _ = ask(airflow, lambda it: it.events(first - 1, 9))

    assert [(event.dag_id, event.kind.removeprefix("dag_")) for event in events] == [
        ("a", "paused"),
        ("b", "resumed"),
        ("active", "resumed"),
        ("draining", "resumed"),
        ("paused", "paused"),
        ("drained", "paused"),
    ]


@pytest.mark.parametrize(("release", "is_newer"), [("", 0), ("3.0", 0), ("3.4", 0), ("3.4+", 1), ("3.10", 1), ("4", 1)])
def test_which_releases_get_a_notice(release, is_newer):
    assert bool(releases.notice(release)) == is_newer


def test_a_newer_release_with_our_columns_is_read_whole_with_a_notice(airflow, client_as):
    airflow.set_revision("of the future")
    watched = Watched(airflow)
    watched.sync()

    assert comparable(watched.findings()) == comparable(expected_findings(SNAPSHOT))
    assert (watched.deployment.airflow_version, watched.deployment.unread_note) == ("3.4+", "")
    assert "newer than any that backfillwatch was tested with" in client_as("viewer").get("/deployments/").text


def test_without_its_tasks_the_rest_of_a_newer_release_is_read(airflow, db):
    airflow.sql("ALTER TABLE task_instance DROP COLUMN region_index", "ALTER TABLE dag DROP COLUMN next_dagrun")
    watched = Watched(airflow)
    watched.sync()

    others = [each for each in expected_findings(SNAPSHOT) if each["kind"] != "state_mismatch"]
    assert comparable(watched.findings()) == comparable(others) == comparable(check._read(airflow.url, None))
    assert not TaskTry.objects.exists() and list(blind_spots(watched.backfill(1))) == [
        "state_mismatch",
        "hidden_failure",
        "nothing_ran",
    ]
    assert watched.deployment.unread_note == (
        "Cannot read some details of DAGs: this release of Airflow has no column dag.next_dagrun. "
        "Cannot read tasks: this release of Airflow has no column task_instance.region_index."
    )


def test_without_its_log_nothing_that_needs_it_is_found(airflow_db, db):
    airflow_db.load("af332_1_healthy").upgrade_to_3_4().sql("DROP TABLE log")
    watched = Watched(airflow_db)
    watched.sync()

    assert watched.deployment.backfills.filter(status="success").exists()
    assert watched.findings() == []
    with pytest.raises(PlainError, match=r"not all of it is checked\. Cannot read the event log"):
        check._read(airflow_db.url, None)


def test_a_newer_release_without_our_columns_of_runs_is_refused(airflow):
    airflow.sql("ALTER TABLE dag_run DROP COLUMN clear_number")

    assert "newer than 3.4, and has no column dag_run.clear_number" in failure_of(airflow.url)


def test_an_unknown_revision_of_an_older_schema_is_no_newer_release(airflow_db):
    airflow_db.load(SNAPSHOT).set_revision("of a vendor")
    assert release_of(airflow_db.url) == "3.3"


def test_tasks_are_read_without_the_column_that_only_tells_sensors(airflow):
    add_try(airflow, "load", UUID(int=0).hex, -1, 1, "running")
    airflow.sql("ALTER TABLE task_instance DROP COLUMN operator")
    (task,) = ask(airflow, lambda it: it.wait_evidence().open_tasks("d", ["r"]))["r"]
    assert (task.task_id, task.is_sensor) == ("load", False)


def test_without_its_log_a_dag_that_was_just_unpaused_has_not_stalled(airflow, db):
    airflow.sql("DROP TABLE log")
    with open_database(DatabaseAddress(airflow.url)) as database:
        found = checking.check(database, history=timedelta(days=1), now=datetime.now(UTC) + timedelta(days=9))
    assert found and "stalled" not in {each["kind"] for each in found}
