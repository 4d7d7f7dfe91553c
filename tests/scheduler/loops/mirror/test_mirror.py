"""What the mirror stores of real Airflow databases."""

from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.models import BackfillRun, DagRun, Finding
from scheduler.airflow.db.clocks import Clock
from scheduler.airflow.db.reader import Snapshot
from tests.support.airflow_database import SNAPSHOTS, captured_at, expected_findings
from tests.support.mirroring import Watched, comparable

STAGES = ("1_healthy", "2_open", "3_moving", "4_settled", "5_part_repaired")


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_a_first_mirror_finds_what_is_there(restore, snapshot):
    assert comparable(restore(snapshot).findings()) == comparable(expected_findings(snapshot))


@pytest.mark.parametrize("release", ["af321", "af332"])
@pytest.mark.parametrize("advance", [Watched.sync, Watched.step])
def test_stages_in_turn_open_and_resolve_findings_without_duplicates(restore, release, advance):
    watched = restore(f"{release}_{STAGES[0]}")
    for stage in STAGES[1:]:
        watched.airflow.load(f"{release}_{stage}")
        for _ in range(3):
            advance(watched)
        assert comparable(watched.findings()) == comparable(expected_findings(f"{release}_{stage}"))

    assert Finding.objects.count() == len(expected_findings(f"{release}_2_open"))
    assert [(f.kind, f.backfill.airflow_id) for f in Finding.objects.exclude(resolved_at=None)] == [
        ("stranded_runs", 23)
    ]

    def ordinals():
        return list(BackfillRun.objects.order_by("pk").values_list("outcome", "start_date", "end_date"))

    read_piecemeal = ordinals()
    watched.sync(full=True)
    assert ordinals() == read_piecemeal


def test_each_outcome_is_shown_as_what_it_is(restore):
    watched = restore("af332_2_open")

    assert watched.outcomes("cancel") == ["success"] * 3 + ["cancelled"] * 6
    assert watched.outcomes("marked")[4:7] == ["marked_success", "success", "marked_failed"]
    assert [watched.outcomes("deleted")[index] for index in (1, 5)] == ["deleted", "deleted"]
    assert watched.outcomes("reprocess")[:6] == ["success", *["taken_over"] * 4, "success"]
    assert watched.outcomes("skipped")[:4] == ["skipped", "skipped", "success", "skipped"]
    assert watched.backfill("reverse").is_reversed and not watched.backfill("serial").is_reversed


def test_status_differs_from_airflows_where_that_is_wrong(restore):
    watched = restore("af332_2_open")
    scenarios = ("serial", "cancel", "pause_bf", "pause_dag", "early_close", "cancel_clear", "orphan_c")

    assert [(b.status, b.airflow_disagrees) for b in map(watched.backfill, scenarios)] == [
        ("success", ""),
        ("cancelled", ""),
        ("paused", ""),
        ("paused", ""),
        ("queued", "completed"),
        ("stranded", "completed"),
        ("empty", "completed"),
    ]


def test_an_outcome_is_kept_when_a_later_backfill_takes_the_run(restore):
    watched = restore("af332_1_healthy")
    before = watched.backfill("race_reproc").runs.get(ordinal=1)

    watched.airflow.load("af332_2_open")
    watched.sync()

    after = BackfillRun.objects.get(pk=before.pk)
    assert (after.outcome, after.kept_outcome, after.end_date) == ("taken_over", "success", before.end_date)
    assert [entry["outcome"] for entry in after.history] == ["success", "taken_over"]
    assert after.backfill.status == "success"


def test_an_orphan_clears_when_its_runs_appear(db, airflow_db):
    airflow_db.shift = timezone.now() - timedelta(minutes=5) - captured_at("af332_1_healthy")
    watched = Watched(airflow_db.load("af332_1_healthy"))
    watched.sync()
    (finding,) = (each for each in watched.findings() if each.get("cause") != "no_scheduler")
    assert finding["summary"] == "No runs yet: it may still be being created"

    airflow_db.load("af332_2_open")
    watched.sync()

    assert watched.backfill("creating").findings.get().resolved_at is not None


def test_tries_are_kept_for_tasks_that_were_retried(restore):
    watched = restore("af332_2_open")
    tries = watched.backfill("retry").runs.get(ordinal=1).dag_run.tries.order_by("try_number")

    assert [(each.try_number, each.state) for each in tries] == [(1, "failed"), (2, "success")]
    assert not watched.backfill("serial").runs.get(ordinal=1).dag_run.tries.exists()


def test_the_history_setting_bounds_other_runs_but_not_backfills(db, airflow_db, settings):
    settings.BACKFILLWATCH_HISTORY_DAYS = 1
    airflow_db.shift = timezone.now() - timedelta(days=3) - captured_at("af332_2_open")
    airflow_db.load("af332_2_open")
    recent = airflow_db.rows("dag_run", run_type="scheduled")[0]
    airflow_db.update("dag_run", {"id": recent.id}, end_date=timezone.now())

    Watched(airflow_db).sync()

    others = DagRun.objects.filter(airflow_backfill_id=None, state="success")
    assert [run.run_id for run in others] == [recent.run_id]
    in_backfills = [run for run in airflow_db.rows("dag_run") if run.backfill_id]
    assert DagRun.objects.exclude(airflow_backfill_id=None).count() == len(in_backfills)


def test_a_mismatch_outside_any_backfill_is_listed_under_its_dag(restore):
    watched = restore("af332_1_healthy")
    run = watched.airflow.rows("dag_run", run_type="scheduled")[0]
    text = "finished with state failed, but the task instance's state attribute is queued. Learn more"
    task = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": "load"}
    watched.airflow.log("state mismatch", try_number=1, map_index=-1, extra=text, **task)
    watched.airflow.update("task_instance", task, state="failed")

    watched.step()

    (found,) = watched.findings()
    assert (found["dag_id"], found["backfill_id"], found["outcome"]) == (run.dag_id, None, "lost")


def test_airflow_3_0_is_mirrored_too(db, airflow_db):
    airflow_db.load("af332_2_open").downgrade_to_3_0()
    watched = Watched(airflow_db)
    watched.sync()

    assert watched.deployment.airflow_version == "3.0"
    assert len(watched.findings()) == len(expected_findings("af332_2_open"))


def test_missing_runs_are_flagged_unless_the_definition_was_rewritten_since(db, airflow_db):
    airflow_db.load("af321_7_natural_large")
    airflow_db.sql("DELETE FROM backfill_dag_run WHERE sort_ordinal > 896", "DELETE FROM dag_run WHERE id > 897")
    watched = Watched(airflow_db)
    watched.sync()
    assert "Only 896 of its 1,096 dates were created" in [finding["summary"] for finding in watched.findings()]

    airflow_db.update("serialized_dag", {"dag_id": "events_daily"}, last_updated=timezone.now())
    later = Watched(airflow_db, "later")
    later.sync()
    assert [finding["kind"] for finding in later.findings()] == ["stranded_runs"]


def test_every_unfinished_backfill_says_what_it_waits_for(restore):
    watched = restore("af332_2_open")
    causes = [watched.backfill(each).wait.cause for each in ("pause_bf", "pause_dag", "cancel_clear")]

    assert causes == ["backfill_paused", "dag_paused", "stranded"]
    assert all(bool(each.wait) == each.is_active for each in watched.deployment.backfills.all())


def test_a_stall_is_noticed_with_nothing_changing(watch, monkeypatch):
    watched = watch("af321_7_natural_large")
    monkeypatch.setattr(Snapshot, "clock", lambda self: Clock(timezone.now() + timedelta(hours=1)))

    watched.sync()

    assert watched.backfill(1).findings.filter(kind="stalled").exists()
