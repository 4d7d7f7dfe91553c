"""What the mirror's cycle relies on. The database source and the API source both run these, on the same Airflow."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.models import Backfill, Deployment
from backfills.records import OrderSource
from scheduler.airflow.api import reader
from scheduler.airflow.api.client import CreateBackfill
from scheduler.airflow.db.reader import Database
from scheduler.loops.mirror.api_changes import ApiChanges
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.database_changes import DatabaseChanges
from scheduler.loops.mirror.sources import ApiSource, DatabaseSource, open_source
from tests.support.fake_airflow import FakeAirflow, day
from tests.support.rig import Rig


@pytest.fixture(params=["database", "api"])
def rig(request, db, airflow_db, monkeypatch):
    """An Airflow with one DAG and no runs, mirrored once."""
    monkeypatch.setattr(reader, "CUT_MARGIN", timedelta())
    rig = Rig(FakeAirflow().install(monkeypatch), airflow_db, by_api=request.param == "api")
    assert rig.deployment.is_api_only == (request.param == "api")
    return rig


@contextmanager
def source_of(rig):
    rig.airflow.publish(rig.database)
    with open_source(Deployment.objects.get()) as source:
        yield source


def next_changes(rig, *, survey=False):
    with source_of(rig) as source:
        return source.read_changes(Cursor.from_stored(Deployment.objects.get().cursor), survey=survey)


def create(rig, *, days=3, run_backwards=False):
    body = CreateBackfill("orders", day(1), day(days), "none").body()
    return rig.airflow.create_backfill(body | {"run_backwards": run_backwards})


def mirrored(rig, **options):
    create(rig, **options)
    rig.sync()
    return Backfill.objects.get()


def all_ordinals(airflow, record, size):
    (page,) = airflow.ordinal_pages([record], after=0, size=size)
    found = list(page.ordinals)
    while not page.is_last:
        (page,) = airflow.ordinal_pages([record], after=page.after + size, size=size)
        found += page.ordinals
    return found


def test_a_fresh_cursor_reads_everything_and_is_left_as_it_was(rig):
    made, cursor = create(rig), Cursor()
    with source_of(rig) as source:
        changes = source.read_changes(cursor, survey=False)
        assert source.release == "3.3"

    assert cursor == Cursor() and not changes.cursor.is_fresh
    assert changes.starts_afresh and changes.is_survey and changes.definitions_due and changes.has_all_events
    assert (changes.dag_names, [dag.dag_id for dag in changes.dags]) == (None, ["orders"])
    assert [(each.airflow_id, each.created_at) for each in changes.backfills] == [(made.id, made.created_at)]


@pytest.mark.parametrize("survey", [False, True])
def test_a_quiet_airflow_has_no_changes(rig, survey):
    before = timezone.now()
    changes = next_changes(rig, survey=survey)

    assert (changes.is_survey, changes.starts_afresh, changes.has_backlog) == (survey, False, False)
    assert (changes.backfills, changes.runs, changes.events, changes.unexplained_ids) == ([], {}, [], set())
    assert changes.horizon < before - timedelta(days=1) < changes.now


def test_a_new_backfill_is_found_without_a_survey_and_reading_stores_nothing(rig):
    made, cursor = create(rig), Deployment.objects.get().cursor

    (record,) = next_changes(rig).backfills

    assert (record.airflow_id, record.dag_id, record.from_date, record.to_date) == (made.id, "orders", day(1), day(3))
    assert not Backfill.objects.exists() and Deployment.objects.get().cursor == cursor


def test_a_run_is_followed_from_its_start_to_its_end(rig):
    backfill = mirrored(rig)
    run = rig.airflow.run_on(day(1))

    rig.airflow.start(run)
    started = next_changes(rig).runs["orders", run.run_id]
    rig.sync()
    rig.airflow.end(run, "failed")
    ended = next_changes(rig).runs["orders", run.run_id]

    assert (started.state, started.airflow_backfill_id) == ("running", backfill.airflow_id)
    assert (ended.state, ended.start_date, ended.end_date) == ("failed", run.start_date, run.end_date)


def test_a_run_that_has_left_airflow_is_none(rig):
    run = rig.airflow.add_run(day(1), "running")
    rig.sync()
    del rig.airflow.runs[run.run_id]

    assert next_changes(rig).runs == {("orders", run.run_id): None}


def test_a_backfill_that_has_left_airflow_is_looked_for_and_not_found(rig):
    backfill = mirrored(rig)
    rig.airflow.delete_dag()

    changes = next_changes(rig)

    assert (changes.stored, changes.backfills) == ([backfill], [])


def test_a_queue_agrees_until_runs_leave_it_unseen(rig):
    backfill = mirrored(rig, days=40)
    assert next_changes(rig).agrees(backfill, backfill.queue_digest)

    for run in rig.airflow.in_state("queued")[:30]:
        rig.airflow.end(run)

    assert not next_changes(rig).agrees(backfill, backfill.queue_digest)


@pytest.mark.parametrize("size", [2, 5, 100])
@pytest.mark.parametrize("run_backwards", [False, True])
def test_pages_give_each_ordinal_once_and_in_order(rig, size, run_backwards):
    number = mirrored(rig, days=5, run_backwards=run_backwards).airflow_id

    with source_of(rig) as source, source.snapshot() as airflow:
        (record,) = airflow.backfills([number, 999])
        found = all_ordinals(airflow, record, size)
        assert airflow.order_source(number) != OrderSource.UNKNOWN

    dates = sorted(map(day, range(1, 6)), reverse=run_backwards)
    assert [(each.ordinal, each.logical_date) for each in found] == list(enumerate(dates, start=1))
    assert {(each.run.state, each.run.airflow_backfill_id) for each in found} == {("queued", number)}


def test_a_changed_definition_is_offered(rig):
    rig.airflow.dag["catchup"] = True
    with source_of(rig) as source:
        source.read_changes(Cursor(), survey=True)
        with source.snapshot() as airflow:
            assert airflow.definition_times()["orders"] != rig.deployment.dags.get().defined_at
            assert airflow.definitions(["orders"])["orders"].catchup
            assert airflow.definitions(["no_such_dag"]) == {"no_such_dag": None}


def test_the_evidence_of_a_running_run(rig):
    run = rig.airflow.add_run(day(1), "running")
    with source_of(rig) as source:
        source.read_changes(Cursor(), survey=True)
        with source.snapshot() as airflow:
            assert airflow.wait_evidence().examined_at("orders") == {run.run_id: run.start_date}
            assert airflow.wait_evidence().import_error("orders") is None


def test_no_constructor_reads_anything(django_assert_num_queries, db):
    deployment, unusable = Deployment.objects.create(name="production"), object()
    with django_assert_num_queries(0):
        DatabaseSource(deployment, Database(unusable))
        DatabaseChanges(deployment, unusable, Cursor(), survey=True)
        ApiSource(deployment, unusable)
        ApiChanges(deployment, unusable, Cursor(), survey=True)
