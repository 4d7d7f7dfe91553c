"""How a running mirror follows changes, and what it does when Airflow cannot be trusted."""

import itertools
import json
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from backfills import findings
from backfills.errors import PlainError
from backfills.models import Backfill, DagRun, Deployment, Finding
from scheduler.airflow.db.reader import Snapshot
from scheduler.loops import mirror
from scheduler.loops.mirror import database_changes, full_read, ordinals
from tests.support.airflow_database import backfill_id, expected_findings
from tests.support.mirroring import Watched, comparable

pytestmark = pytest.mark.both_databases

LARGE = "af321_7_natural_large"


def start(watched, backfill, ordinal):
    watched.airflow.update_run(backfill, ordinal, state="running", start_date=timezone.now())


def test_a_run_is_followed_from_queued_to_its_end_without_a_whole_read(watch, monkeypatch):
    watched = watch(LARGE)
    monkeypatch.delattr(Snapshot, "ordinals")

    start(watched, 1, 151)
    watched.step()
    assert watched.outcomes(1)[149:152] == ["success", "running", "queued"]

    watched.airflow.update_run(1, 151, state="failed", end_date=timezone.now())
    watched.step()
    history = watched.backfill(1).runs.get(ordinal=151).history
    assert [entry["outcome"] for entry in history] == ["queued", "running", "failed"]
    assert watched.backfill(1).counts == {"success": 150, "failed": 1, "queued": 945}
    assert watched.deployment.error == ""  # The loop would store the failure of a whole read, and not raise it.


def test_a_change_deep_in_the_queue_is_noticed_from_the_digest(restore):
    watched = restore(LARGE)
    watched.airflow.update_run(1, 900, state="success", end_date=timezone.now())

    watched.step()

    assert watched.outcomes(1)[899] == "marked_success"


def test_runs_that_came_and_went_unseen_cause_no_false_inversion(restore):
    watched = restore(LARGE)
    for ordinal in range(151, 251):
        watched.airflow.update_run(1, ordinal, state="success", start_date=timezone.now(), end_date=timezone.now())
    start(watched, 1, 251)

    watched.step()

    assert watched.backfill(1).counts == {"success": 250, "running": 1, "queued": 845}
    assert [finding["kind"] for finding in watched.findings()] == ["stranded_runs"]


def test_a_finished_run_that_is_marked_is_noticed_from_the_log(restore):
    watched = restore("af332_2_open")
    serial = backfill_id("serial")
    watched.airflow.log("patch_dag_run", watched.airflow.run_at(serial, 2), extra='{"state": "failed"}')
    watched.step()  # Airflow logs a request before it acts on it.
    watched.airflow.update_run(serial, 2, state="failed")

    watched.step()

    assert watched.outcomes(serial)[1] == "marked_failed"
    assert watched.backfill(serial).status == "failed"


def test_runs_marked_in_bulk_are_shown_as_marked(restore):
    watched = restore("af332_2_open")
    serial = backfill_id("serial")
    runs = [watched.airflow.run_at(serial, ordinal) for ordinal in (1, 2)]
    entities = [{"dag_id": run.dag_id, "dag_run_id": run.run_id, "state": "failed"} for run in runs]
    watched.airflow.log(
        "bulk_dag_runs",
        dag_id="~",
        extra=json.dumps({"actions": [{"action": "update", "entities": entities}]}),
    )
    for ordinal in (1, 2):
        watched.airflow.update_run(serial, ordinal, state="failed")

    watched.step()

    assert watched.outcomes(serial)[:3] == ["marked_failed", "marked_failed", "success"]


def test_a_mismatch_follows_its_task_though_the_run_does_not_change(db, airflow_db):
    airflow_db.load("af332_2_open")
    task = {"dag_id": "reviews_daily", "run_id": airflow_db.run_at(28, 1).run_id}
    airflow_db.update("task_instance", task, state="failed", try_number=1)
    watched = Watched(airflow_db)
    watched.sync()
    assert watched.backfill(28).findings.get(kind="state_mismatch").facts["outcome"] == "lost"

    airflow_db.update("task_instance", task, state="success")
    watched.sync()

    assert watched.backfill(28).findings.get(kind="state_mismatch").facts["outcome"] == "overridden"


def test_one_backfill_that_cannot_be_read_does_not_starve_the_others(db, airflow_db, monkeypatch):
    watched = Watched(airflow_db.load("af332_2_open"))
    read = Snapshot._ordinals
    monkeypatch.setattr(
        Snapshot, "_ordinals", lambda self, ids, *span: read(self, ids, *span) if 36 not in ids else 1 / 0
    )

    for _ in range(10):
        Deployment.objects.update(due_at=timezone.now())
        mirror.step(watched.deployment.pk)

    assert [backfill.airflow_id for backfill in Backfill.objects.filter(status="reading")] == [36]


def test_a_purge_is_caught_by_the_sweep_and_outcomes_are_kept(restore):
    watched = restore("af332_6_natural_two_schedulers")
    watched.airflow.sql("DELETE FROM dag_run", "UPDATE backfill_dag_run SET dag_run_id = NULL")
    Backfill.objects.update(read_at=timezone.now() - timedelta(days=1))

    watched.sync()

    assert set(watched.backfill(1).runs.values_list("outcome", "kept_outcome")) == {("deleted", "success")}
    assert watched.backfill(1).status == "success"
    assert not DagRun.objects.filter(removed_at=None).exclude(airflow_backfill_id=None).exists()


def test_a_quiet_cycle_writes_only_its_own_bookkeeping(watch, monkeypatch):
    # Time alone changes what a backfill waits for.
    now = timezone.now()
    monkeypatch.setattr("scheduler.airflow.db.reader.Snapshot.now", lambda self: now)
    watched = watch("af332_2_open")
    revision = watched.deployment.revision

    Deployment.objects.update(due_at=timezone.now())

    with CaptureQueriesContext(connection) as queries:
        mirror.step(watched.deployment.pk)

    watched.deployment.refresh_from_db()
    written = {q["sql"].split('"')[1] for q in queries if q["sql"].startswith(("INSERT", "UPDATE", "DELETE"))}
    assert written == {"backfills_deployment"}
    assert watched.deployment.revision == revision


def test_small_pages_give_the_same_mirror(watch, monkeypatch):
    monkeypatch.setattr(database_changes, "EVENT_PAGE", 3)
    monkeypatch.setattr(database_changes, "RUN_PAGE", 50)
    monkeypatch.setattr(full_read, "PAGE", 7)

    watched = watch("af332_2_open")

    assert comparable(watched.findings()) == comparable(expected_findings("af332_2_open"))
    assert DagRun.objects.count() == len(watched.airflow.rows("dag_run"))


def test_a_read_cut_short_concludes_nothing_and_goes_on_where_it_was(db, airflow_db, monkeypatch):
    monkeypatch.setattr(full_read, "PAGE", 300)
    watched = Watched(airflow_db.load(LARGE))
    store_pages, stored = ordinals.store_pages, []

    def die_once(deployment, pages, *rest):
        stored.extend(records[0].ordinal for records in pages.values())
        assert stored != [1, 301, 601]
        return store_pages(deployment, pages, *rest)

    monkeypatch.setattr(ordinals, "store_pages", die_once)
    with pytest.raises(PlainError, match="AssertionError"):
        watched.sync()
    assert (watched.backfill(1).status, watched.findings()) == ("reading", [])

    watched.sync()
    assert stored == [1, 301, 601, 601, 901]
    assert comparable(watched.findings()) == comparable(expected_findings(LARGE))


def test_a_long_first_read_tells_how_far_it_has_got(admin_client, airflow_db, monkeypatch):
    monkeypatch.setattr(full_read, "PAGE", 400)
    monkeypatch.setattr(database_changes, "RUN_PAGE", 100)
    monkeypatch.setattr(full_read, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    watched = Watched(airflow_db.load(LARGE))

    watched.step()
    assert watched.deployment.reading_note == "1 of 1 backfill (800 runs so far) and runs outside backfills (9% done)"

    assert "Still reading from <b>production</b>: 1 of 1 backfill" in admin_client.get("/").text

    told = []
    mirror.sync(watched.deployment, full=False, tell=told.append)
    assert told[0].startswith("production: still reading 1 of 1 backfill")
    assert watched.deployment.reading_note == ""


def test_runs_that_start_between_two_pages_cause_no_false_inversion(db, airflow_db, monkeypatch):
    monkeypatch.setattr(full_read, "PAGE", 200)
    watched = Watched(airflow_db.load(LARGE))
    store_pages, stored = ordinals.store_pages, []

    def move_on(deployment, pages, *rest):
        stored.extend(records[0].ordinal for records in pages.values())
        for ordinal in range(151, 211) if stored == [1] else ():
            airflow_db.update_run(1, ordinal, state="success", start_date=timezone.now(), end_date=timezone.now())
        return store_pages(deployment, pages, *rest)

    monkeypatch.setattr(ordinals, "store_pages", move_on)
    watched.sync()

    assert watched.backfill(1).counts == {"success": 210, "queued": 886}
    assert [finding["kind"] for finding in watched.findings()] == ["stranded_runs"]
    assert stored == [1, 201, 401, 601, 801, 1001]


def test_the_tries_of_a_run_met_before_its_ordinal_are_kept(db, airflow_db, monkeypatch):
    watched = Watched(airflow_db.load("af332_2_open"))
    run = airflow_db.run_at(backfill_id("serial"), 1)
    airflow_db.update("task_instance", {"dag_id": run.dag_id, "run_id": run.run_id}, try_number=2)
    airflow_db.log("clear_dag_run", run)
    with monkeypatch.context() as patch:
        patch.setattr(full_read, "BUDGET_SECONDS", -1)
        watched.step()

    watched.sync()

    assert watched.backfill("serial").runs.get(ordinal=1).dag_run.tries.filter(try_number=2).exists()


def test_a_queued_run_without_an_ordinal_does_not_keep_its_backfill_unread(db, airflow_db, monkeypatch):
    monkeypatch.setattr(full_read, "PAGE", 600)
    airflow_db.load(LARGE).delete("backfill_dag_run", backfill_id=1, sort_ordinal=1096)
    watched = Watched(airflow_db)

    for _ in range(4):
        watched.step()

    assert watched.backfill(1).counts == {"success": 150, "queued": 945}
    assert not watched.backfill(1).read_due


def test_an_unreadable_airflow_leaves_the_data_stale_and_resolves_nothing(restore):
    watched = restore("af332_2_open")
    before = watched.findings()
    watched.airflow.sql("ALTER TABLE dag_run RENAME TO elsewhere")

    watched.step()
    assert "not an Airflow database" in watched.deployment.error
    assert watched.deployment.is_stale
    assert watched.findings() == before

    watched.airflow.sql("ALTER TABLE elsewhere RENAME TO dag_run")
    watched.step()
    assert not watched.deployment.is_stale


def test_a_reset_database_that_reuses_ids_is_kept_apart(restore):
    watched = restore("af332_2_open")
    old = watched.backfill(31)
    old_outcomes = watched.outcomes(31)

    watched.airflow.shift = None  # It too was captured just now.
    watched.airflow.load("af321_2_open")
    watched.sync()

    old.refresh_from_db()
    assert old.status == "removed"
    assert list(old.runs.order_by("ordinal").values_list("outcome", flat=True)) == old_outcomes
    assert old.findings.get().resolved_at is None  # The inversion did happen.
    current = Finding.objects.unresolved().filter(backfill__removed_at=None)
    assert comparable(f.as_json() for f in current) == comparable(expected_findings("af321_2_open"))


def test_a_backfill_that_returns_after_a_restore_is_the_same_one(restore):
    watched = restore("af332_2_open")
    before = {finding["id"] for finding in watched.findings()}
    watched.airflow.sql(*(f"DELETE FROM {table}" for table in ("backfill", "backfill_dag_run", "dag_run")))
    watched.sync()

    watched.airflow.load("af332_2_open")
    watched.sync()

    assert {finding["id"] for finding in watched.findings()} == before
    assert not Backfill.objects.exclude(removed_at=None).exists()


class TestAcknowledging:
    def acknowledge(self, watched, scenario):
        finding = watched.backfill(scenario).findings.get()
        findings.acknowledge(finding, user="admin", now=timezone.now())
        return finding

    def test_a_past_event_is_closed_and_stays_closed(self, restore):
        watched = restore("af332_2_open")
        finding = self.acknowledge(watched, "race_done")

        watched.sync(full=True)

        finding.refresh_from_db()
        assert finding.resolved_at and finding.acknowledged_by == "admin"

    def test_a_new_jump_needs_attention_again(self, restore):
        watched = restore("af332_2_open")
        finding = self.acknowledge(watched, "race_f20")
        start(watched, backfill_id("race_f20"), 20)

        watched.step()

        assert Finding.objects.needing_attention().get(pk=finding.pk).facts["ordinals"] == [20, 21]

    def test_a_condition_stays_unresolved_while_it_lasts(self, restore):
        watched = restore("af332_2_open")
        finding = self.acknowledge(watched, "cancel_clear")

        watched.sync(full=True)

        assert Finding.objects.unresolved().filter(pk=finding.pk).exists()
        assert not Finding.objects.needing_attention().filter(pk=finding.pk).exists()
