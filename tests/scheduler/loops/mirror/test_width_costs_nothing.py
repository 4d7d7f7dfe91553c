"""However many DAGs an Airflow has, a cycle sends it the same few statements."""

import time
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from backfills.models import Backfill, Dag, DagRun, Deployment, Finding
from backfills.records import BackfillSnapshot
from backfills.storage.bulk import AmongPairs
from scheduler.loops.mirror import cycle, database_changes, definitions, full_read, polling_policy, store
from tests.support.fake_airflow import TIMETABLE, day
from tests.support.mirroring import Watched
from tests.support.statements import statements
from tests.support.widening import Wide

pytestmark = [pytest.mark.django_db, pytest.mark.both_databases]


def mirrored(database, dags):
    wide = Wide(database, dags)
    watched = Watched(database)
    watched.sync()
    return wide, watched


def step(watched, *, survey=False):
    """One cycle. Returns the statements that it sent to Airflow, and how many it sent to our own database."""
    times = {"surveyed_at": 0 if survey else time.time(), "examined_at": 0}
    Deployment.objects.update(cursor=Deployment.objects.get().cursor | times)
    with statements() as sent, CaptureQueriesContext(connection) as ours:
        watched.step()
    assert watched.deployment.error == ""
    return sent, len(ours)


def test_each_kind_of_cycle(airflow_db, monkeypatch):
    for module, name in ((full_read, "BUDGET_SECONDS"), (cycle, "SUM_BUDGET_SECONDS")):
        monkeypatch.setattr(module, name, 600)

    def counts(dags):
        Deployment.objects.all().delete()
        wide, watched = Wide(airflow_db, dags), Watched(airflow_db)
        with statements() as first:
            watched.sync()
        found = {"first": (first, None), "quiet": step(watched)}
        Backfill.objects.update(read_at=timezone.now() - timedelta(days=1))
        found["survey"] = step(watched, survey=True)[0], None
        wide.add_runs("midnight", "queued", day(20))
        found |= {"midnight": step(watched), "after midnight": step(watched)}
        wide.strike()
        found |= {"storm": (step(watched)[0], None), "after the storm": step(watched)}
        assert sorted(Finding.objects.values_list("kind", "severity")) == [
            *[("state_mismatch", "critical")] * dags,
            *[("stranded_runs", "critical")] * dags,
        ]
        return {name: (len(sent), ours) for name, (sent, ours) in found.items()}

    few, many = counts(6), counts(40)

    assert few == many
    assert max(sent for name, (sent, _) in many.items() if name != "first") < 40


def test_backfills_are_read_before_other_runs(airflow_db, monkeypatch):
    monkeypatch.setattr(database_changes, "RUN_PAGE", 5)
    monkeypatch.setattr(database_changes, "RUN_ID_OVERLAP", 0)
    monkeypatch.setattr(full_read, "BUDGET_SECONDS", -1)
    Wide(airflow_db, 10)
    watched = Watched(airflow_db)
    for _ in range(3):
        step(watched)
    assert DagRun.objects.filter(run_id="failed").count() == 0

    monkeypatch.setattr(full_read, "BUDGET_SECONDS", 600)
    for _ in range(2):
        step(watched)
    assert DagRun.objects.filter(run_id="failed").count() == 10


def test_a_run_far_beyond_the_last_id_shows_in_the_next_cycle(airflow_db):
    wide, watched = mirrored(airflow_db, 2)
    wide._runs += 100_000_000
    wide.add_runs("after a purge", "success", day(20))

    step(watched)

    assert DagRun.objects.filter(run_id="after a purge").count() == 2


class TestDefinitions:
    @pytest.fixture
    def watched(self, airflow_db, monkeypatch):
        monkeypatch.setattr(definitions, "CHECKED_IN_TURN", 2)
        return mirrored(airflow_db, 5)[1]

    def rewrite(self, watched):
        changed = {"data": {"dag": {"timetable": TIMETABLE, "catchup": True}}, "last_updated": timezone.now()}
        watched.airflow.update("serialized_dag", {"dag_id": "dag_004"}, **changed)

    def catches_up(self):
        return Dag.objects.get(name="dag_004").definition.catchup

    def test_a_survey_asks_for_them_only_by_their_versions(self, watched):
        (asked,) = (each for each in step(watched, survey=True)[0] if "FROM serialized_dag" in each)
        assert "WHERE serialized_dag.dag_version_id = dag_version.id" in asked

    def test_a_new_version_is_read_at_the_next_survey(self, watched):
        self.rewrite(watched)
        watched.airflow.update("dag_version", {"dag_id": "dag_004"}, last_updated=timezone.now())
        step(watched, survey=True)
        assert self.catches_up()

    def test_one_rewritten_in_place_is_read_in_its_turn(self, watched):
        self.rewrite(watched)
        assert [step(watched, survey=True) and self.catches_up() for _ in range(3)] == [False, False, True]


def test_every_open_mismatch_gets_its_turn_to_be_read_again(airflow_db, monkeypatch):
    monkeypatch.setattr(
        polling_policy, "BY_DATABASE", polling_policy.BY_DATABASE._replace(mismatches_reread_per_survey=2)
    )
    wide, watched = mirrored(airflow_db, 5)
    wide.strike()
    watched.sync()
    airflow_db.update("task_instance", {"run_id": "failed"}, state="success", try_number=2)
    lost = Finding.objects.filter(kind="state_mismatch", facts__outcome="lost")

    assert [step(watched, survey=True) and lost.count() for _ in range(3)] == [3, 1, 0]


@pytest.mark.skipif(connection.vendor != "sqlite", reason="It is about SQLite's planner.")
def test_runs_are_found_by_both_halves_of_their_key():
    plan = DagRun.objects.filter(AmongPairs(("dag", "run_id"), [(1, "a")]), removed_at=None).explain()
    assert "(dag_id=? AND run_id=?)" in plan


def test_backfills_that_stall_together_are_found_by_one_survey(airflow_db, monkeypatch):
    monkeypatch.setattr(cycle, "SUM_BUDGET_SECONDS", 600)
    _, watched = mirrored(airflow_db, 25)
    long_ago = timezone.now() - timedelta(days=1)
    Backfill.objects.update(moved_at=long_ago)
    monkeypatch.setattr(BackfillSnapshot, "moved_at", lambda self: long_ago)

    step(watched, survey=True)

    assert Finding.objects.filter(kind="stalled").count() == 25


def test_many_running_runs_are_compared_only_when_one_has_changed(airflow_db, monkeypatch):
    monkeypatch.setattr(database_changes, "MANY_RUNNING", 2)
    _, watched = mirrored(airflow_db, 4)
    compared, store_runs = [], store.store_runs
    monkeypatch.setattr(
        store, "store_runs", lambda *given, **named: compared.extend(given[1]) or store_runs(*given, **named)
    )

    step(watched)
    assert {run_id for _, run_id in compared} == {"backfill_2"}

    airflow_db.update("dag_run", {"dag_id": "dag_001", "run_id": "running"}, state="success")
    step(watched)
    assert DagRun.objects.get(dag__name="dag_001", run_id="running").state == "success"
