from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from backfills import actions
from backfills.errors import PlainError
from backfills.models import Backfill, DagRun, Deployment, Finding
from scheduler.loops.mirror.following import catchups
from tests.support.alerting import subscribe
from tests.support.fake_scheduler import TODAY, ago
from tests.support.pages import page, words
from tests.support.rig import outcomes


def behind(rig, periods):
    rig.airflow.fall_behind(ago(periods - 1))
    rig.turn()
    return Backfill.objects.first()


def dates(backfill):
    return list(backfill.runs.order_by("ordinal").values_list("logical_date", flat=True))


@pytest.mark.both_databases
def test_it_has_all_its_dates_from_the_start_and_ends_when_the_dag_is_level(connect, post):
    rig = connect()
    subscribe(least_severity="info")
    backfill = behind(rig, 10)

    assert (backfill.origin, backfill.counts) == ("catchup", {"queued": 2, "waiting": 8})
    assert dates(backfill) == [ago(n) for n in reversed(range(10))]

    rig.run_to(backfill, "success")
    assert post.subjects(minutes=5) == [
        f"[production] orders #{backfill.pk} (catch-up) ended: Succeeded (10 succeeded)"
    ]
    with time_machine.travel(TODAY + timedelta(days=1, seconds=3)):
        rig.turn()
    assert len(rig.airflow.runs) == 11 and Backfill.objects.get().total == 10 and not Finding.objects.exists()


@pytest.mark.parametrize(("periods", "backfills"), [(1, 0), (2, 0), (3, 1)])
def test_it_takes_three_overdue_periods(connect, post, periods, backfills):
    rig = connect()
    subscribe(least_severity="info")
    behind(rig, periods)
    rig.until("the runs", lambda: len(rig.airflow.in_state("success")) == periods)

    assert Backfill.objects.filter(status="success").count() == Backfill.objects.count() == backfills
    assert post.subjects(minutes=5) == []


def test_one_that_was_over_before_connecting_is_not_shown(connect):
    def prepare(airflow):
        airflow.fall_behind(ago(5))
        for _ in range(10):
            airflow.schedule()

    connect(prepare).turn()

    assert not Backfill.objects.exists()


def test_one_that_is_under_way_when_connected_has_its_earlier_runs_too(connect):
    def prepare(airflow):
        airflow.add_run(ago(30), queued_at=ago(30))
        airflow.fall_behind(ago(29))
        for _ in range(10):
            airflow.schedule()

    connect(prepare).sync()

    assert dates(Backfill.objects.get()) == [ago(n) for n in reversed(range(30))]
    assert Backfill.objects.get().counts == {"success": 8, "running": 2, "waiting": 20}


def test_pausing_is_pausing_the_dag_and_the_dates_go_on_falling_due(connect, client_as):
    rig, client = connect(), client_as("operator")
    backfill = behind(rig, 6)
    shown = words(page(client, f"/backfills/{backfill.pk}/"))
    assert "Pause the DAG" in shown and "Cancel" not in shown
    assert "every run of orders" in words(page(client, f"/backfills/{backfill.pk}/pause/"))
    for kind in ("cancel", "stop", "set_cap", "skip", "resume"):
        with pytest.raises(PlainError, match=r"no such control|is not paused"):
            rig.control(backfill, kind)

    assert "Paused DAG orders" in rig.finish(rig.control(backfill, "pause")).message
    assert rig.run_to(backfill, "paused").wait.cause == "dag_paused" and rig.airflow.dag["is_paused"]
    with time_machine.travel(timezone.now() + timedelta(days=2)):
        rig.turn()
        assert Backfill.objects.get().total == 8
        rig.control(backfill, "resume")
        assert rig.run_to(backfill, "success").total == 8


def test_a_retry_runs_the_failed_dates_and_opens_nothing(connect):
    rig = connect()
    rig.failing = [ago(1), ago(2), ago(3)]
    backfill = rig.run_to(behind(rig, 5), "failed")
    rig.failing = ()

    rig.finish(rig.control(backfill, "retry"))

    assert outcomes(rig.run_to(backfill, "success")) == ["success"] * 5
    assert len(rig.airflow.clears) == 3 and Backfill.objects.count() == 1


def test_a_date_that_has_a_run_is_skipped_and_one_that_airflow_passes_is_not_green(connect):
    rig = connect(lambda airflow: airflow.add_run(ago(4), run_type="manual", run_id="manual"))
    backfill = behind(rig, 7)
    rig.until("two more", lambda: rig.airflow.run_on(ago(2)))
    rig.airflow.fall_behind(ago(0))

    assert outcomes(rig.run_to(backfill, "finished")) == ["success"] * 2 + ["skipped"] + ["success"] * 2 + [
        "cancelled",
        "success",
    ]
    assert not actions.retryable(backfill).exists()


def test_a_changed_schedule_changes_the_dates_to_come(connect):
    rig = connect()
    backfill = behind(rig, 9)
    rig.airflow.every, rig.airflow.dag["timetable_summary"] = timedelta(days=2), "2 days, 0:00:00"

    rig.run_to(backfill, "success")

    assert dates(backfill) == [ago(n) for n in (8, 7, 6, 4, 2, 0)]


def test_a_schedule_that_cannot_be_foreseen_promises_no_total(connect, client_as):
    rig = connect(lambda airflow: airflow.dag.update(timetable_summary="after each workday"))
    behind(rig, 8)
    rig.until("it to open", lambda: Backfill.objects.exists())
    backfill = Backfill.objects.get()

    shown = words(page(client_as("viewer"), f"/backfills/{backfill.pk}/"))
    assert "at least" in shown and "cannot be foreseen" in shown
    assert rig.run_to(backfill, "success").total == 8


@pytest.mark.parametrize(("hours_a_run", "falls_behind"), [(12, False), (30, True)])
def test_new_periods_count_against_its_pace(connect, client_as, hours_a_run, falls_behind):
    rig = connect(lambda airflow: airflow.dag.update(max_active_runs=1))
    backfill = behind(rig, 20)
    with time_machine.travel(timezone.now()) as clock:
        for _ in range(4):
            rig.airflow.schedule()
            clock.shift(timedelta(hours=hours_a_run))
            rig.airflow.schedule()
        rig.turn()
        backfill.refresh_from_db()

        shown = words(page(client_as("viewer"), "/"))
        assert ("It falls behind faster than it catches up" in shown, "never, at this pace" in shown) == (
            falls_behind,
        ) * 2
        if not falls_behind:
            # Half of its work goes to the periods that fall due meanwhile.
            assert (backfill.forecast.likely - timezone.now()) / timedelta(days=backfill.remaining) == pytest.approx(
                1, abs=0.05
            )


def test_it_holds_up_no_new_backfill(connect):
    rig = connect()
    behind(rig, 20)

    assert rig.blockers() == []


def test_one_that_cannot_be_followed_says_so_and_holds_up_nothing(connect, monkeypatch):
    rig = connect()
    backfill = behind(rig, 6)
    with monkeypatch.context() as broken:
        broken.setattr(catchups.CatchUp, "take_in", lambda *_: 1 / 0)
        rig.until("the fault", lambda: "catch-ups and clears of orders" in Deployment.objects.get().unread_note)

    assert rig.run_to(backfill, "success").total == 6 and not Deployment.objects.get().unread_note


def test_an_old_run_that_is_queued_again_without_a_clear_is_none(connect):
    rig = connect(lambda airflow: airflow.add_history(130))
    run = rig.airflow.run_on(ago(120))
    rig.airflow.log_request("patch_task_instance", run.run_id, new_state="success")
    rig.airflow.clear(run, {"publish"})
    for _ in range(4):
        rig.turn()

    assert not Backfill.objects.exists()


@pytest.mark.both_databases
def test_removing_the_schedule_does_not_turn_it_green(connect):
    rig = connect()
    backfill = behind(rig, 12)
    rig.airflow.dag.update(timetable_summary=None, next_dagrun_logical_date=None)

    assert rig.run_to(backfill, "finished").counts == {"success": 2, "cancelled": 10}


def test_a_cron_expression_with_years_breaks_no_cycle(connect):
    rig = connect(lambda airflow: airflow.dag.update(timetable_summary="0 0 * * * 0 2026-2030", catchup=False))
    rig.airflow.add_run(ago(0), "queued", queued_at=ago(0) + timedelta(seconds=3))
    rig.sync()

    assert (Deployment.objects.get().error, DagRun.objects.count()) == ("", 1)


def test_it_stays_open_while_airflow_3_0_keeps_the_next_date_on_the_last_run(connect):
    rig = connect(lambda airflow: airflow.dag.update(timetable_summary="after each workday", max_active_runs=1))
    for days in reversed(range(8)):
        run = rig.airflow.add_run(ago(days), "queued")
        rig.airflow.fall_behind(ago(days))
        for step in (rig.airflow.start, rig.airflow.end):
            step(run)
            rig.sync()
    assert Backfill.objects.get().is_active

    rig.airflow.fall_behind(ago(-1))

    assert rig.run_to(Backfill.objects.get(), "success").total == 8


@pytest.mark.parametrize(("failing", "status", "outcome"), [([], "success", "taken_over"), ([3], "failed", "success")])
def test_a_later_clear_of_one_run_counts_only_if_that_had_failed(connect, failing, status, outcome):
    rig = connect()
    rig.failing = [ago(days) for days in failing]
    backfill = rig.run_to(behind(rig, 5), status)

    rig.failing = [] if failing else [ago(3)]
    rig.airflow.clear_one(ago(3))
    for _ in range(3):
        rig.turn()

    assert outcomes(backfill)[1] == outcome and Backfill.objects.get().status == "success"
