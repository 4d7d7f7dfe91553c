from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from backfills import repairs
from backfills.models import Backfill, Finding, LogEvent
from backfills.progress import stored_tasks
from scheduler.airflow.api.client import CreateBackfill
from tests.support.alerting import subscribe
from tests.support.fake_scheduler import ago
from tests.support.pages import page, words
from tests.support.people import make_user
from tests.support.rig import outcomes


@pytest.fixture
def rig(connect):
    return connect(lambda airflow: airflow.add_history(20))


def clears():
    """The days of each, counted back from today."""
    found = Backfill.objects.of_origin("clear").order_by("pk")
    return [[(ago(0) - run.logical_date).days for run in each.runs.order_by("ordinal")] for each in found]


def settle(rig):
    rig.until(
        "the runs", lambda: not Backfill.objects.filter(ended_at=None).exists() and not rig.airflow.in_state("running")
    )


def native(rig, first, last):
    made = rig.airflow.create_backfill(CreateBackfill("orders", first, last, "completed", cap=5).body())
    rig.airflow.log_request("create_backfill")
    rig.sync()
    return Backfill.objects.get(airflow_id=made.id)


def test_a_range_is_one_backfill_with_its_person_and_its_mail(rig, post, api, client_as):
    subscribe(least_severity="info")
    rig.airflow.clear_range(ago(11), ago(0), user="ada")
    rig.sync()
    backfill = Backfill.objects.get()

    assert clears() == [list(range(11, -1, -1))] and backfill.counts == {"queued": 12}
    assert api.get("/backfills")["items"] == api.get("/backfills", origin="catchup")["items"] == []
    (listed,) = api.get("/backfills", origin="clear")["items"]
    assert (listed["origin"], listed["created_by"], listed["airflow_id"], listed["tasks"]) == (
        "clear",
        "ada",
        None,
        None,
    )
    client = client_as("viewer")
    assert [
        f"orders #{backfill.pk} clear" in words(page(client, "/", origin=each)) for each in ("", "clear", "native")
    ] == [True, True, False]

    rig.run_to(backfill, "success")
    assert post.subjects(minutes=5) == [f"[production] orders #{backfill.pk} (clear) ended: Succeeded (12 succeeded)"]
    assert "by ada" in words(page(client, f"/backfills/{backfill.pk}/report/"))
    assert not Finding.objects.exists() and Backfill.objects.count() == 1


def test_metrics_count_them_apart(rig, api):
    rig.airflow.clear_range(ago(3), ago(1))
    rig.sync()

    counted = [line for line in page(api.client, "/metrics").splitlines() if line.endswith((" 1.0", " 3.0"))]

    assert [line for line in counted if "production" in line] == [
        'backfillwatch_followed{deployment="production",origin="clear",status="queued"} 1.0'
    ]


@pytest.mark.both_databases
def test_single_clears_join_one_by_one_in_order_of_date(rig):
    for days in (5, 9):
        rig.airflow.clear_one(ago(days))
        settle(rig)
    assert clears() == []

    for days in (2, 7):
        rig.airflow.clear_one(ago(days))
        settle(rig)

    assert clears() == [[9, 7, 5, 2]] and Backfill.objects.get().status == "success"


def test_clears_by_different_people_or_far_apart_are_not_together(rig):
    for days, user in ((1, "ada"), (2, "bo"), (3, "ada")):
        rig.airflow.clear_one(ago(days), user)
    rig.sync()
    with time_machine.travel(timezone.now() + timedelta(minutes=3)):
        rig.airflow.clear_one(ago(4), "ada")
        rig.sync()

    assert not Backfill.objects.exists()


def test_a_request_that_did_nothing_opens_nothing_and_is_let_go(rig):
    rig.airflow.log_request("post_clear_task_instances", dry_run=False)
    rig.sync()
    with time_machine.travel(timezone.now() + timedelta(minutes=6)):
        rig.sync()

    assert not Backfill.objects.exists() and not LogEvent.objects.filter(review_due=True).exists()


def test_a_request_is_logged_before_it_acts(rig):
    rig.airflow.log_request("cli_task_clear", full_command="['airflow', 'tasks', 'clear', 'orders']")
    rig.sync()
    with time_machine.travel(timezone.now() + timedelta(minutes=3)):
        for days in (1, 2, 3, 4):
            rig.airflow.clear(rig.airflow.run_on(ago(days)))
        rig.sync()

    assert clears() == [[4, 3, 2, 1]] and Backfill.objects.count() == 1


def test_only_the_cleared_tasks_are_shown_and_retried(rig):
    rig.airflow.breaking = {f"load@{ago(2).day}"}
    rig.airflow.clear_range(ago(3), ago(1), {"load"})
    rig.sync()
    backfill = Backfill.objects.get()
    assert backfill.task_ids == ["load"]

    rig.run_to(backfill, "success")
    assert list(stored_tasks.matrix_of(backfill).rows) == ["load"] and backfill.caveat == "hidden_failure"

    rig.airflow.breaking, rig.airflow.executed = set(), []
    rig.finish(repairs.request_repair(Finding.objects.get(), user="admin"))
    rig.until("the repair", lambda: Finding.objects.get().repaired_at)
    assert rig.airflow.executed == [f"load@{ago(2).day}"] and Backfill.objects.count() == 1


@pytest.mark.both_databases
def test_a_later_clear_takes_runs_over_and_the_earlier_keeps_how_they_ended(rig):
    rig.failing = [ago(4)]
    rig.airflow.clear_range(ago(5), ago(1))
    settle(rig)
    rig.failing = ()

    for days in (5, 4, 3):
        rig.airflow.clear_one(ago(days))
        settle(rig)

    first, second = Backfill.objects.order_by("pk")
    assert outcomes(first) == ["taken_over"] * 3 + ["success"] * 2
    assert [each.kept_outcome for each in first.runs.order_by("ordinal")[:3]] == ["success", "failed", "success"]
    assert (first.status, second.status) == ("failed", "success") and not Backfill.objects.with_failures_left()


@pytest.mark.parametrize("mode", ["native", "ordered"])
def test_a_later_backfill_takes_runs_over_and_is_no_clear_itself(rig, mode):
    rig.airflow.clear_range(ago(5), ago(1))
    settle(rig)

    dates = {"from_date": f"{ago(4):%F}", "to_date": f"{ago(2):%F}"}
    rig.run_to(rig.launch(mode=mode, reprocess="completed", max_active_runs="3", **dates), "success")

    assert outcomes(Backfill.objects.followed().get()) == ["success", *["taken_over"] * 3, "success"]


def test_a_clear_inside_an_open_backfill_opens_none(rig):
    native(rig, ago(9), ago(1))
    for _ in range(2):
        rig.turn()
    rig.airflow.clear_range(ago(9), ago(6))
    rig.sync()

    assert clears() == []


def test_a_clear_inside_a_catch_up_opens_none(connect):
    rig = connect(lambda airflow: airflow.fall_behind(ago(19)))
    rig.until("four runs", lambda: len(rig.airflow.in_state("success")) == 4)

    rig.airflow.clear_range(ago(19), ago(16))
    rig.sync()

    assert Backfill.objects.get().counts.get("success") is None
    assert rig.run_to(Backfill.objects.get(), "success").total == 20


def test_a_finished_native_backfill_is_not_listed_beside_the_clear_of_its_runs(rig, client_as):
    earlier = native(rig, ago(5), ago(1))
    rig.until("Airflow to close it", lambda: Backfill.objects.get().completed_at)

    rig.airflow.clear_range(ago(4), ago(2))
    rig.sync()

    clear, shown = Backfill.objects.followed().get(), page(client_as("viewer"), "/")
    assert (f'"backfill-{clear.pk}"' in shown, f'"backfill-{earlier.pk}"' in shown) == (True, False)
    assert clear.max_active_runs == 5
    assert rig.run_to(clear, "success").total == 3 and rig.run_to(earlier, "success")


def test_runs_of_a_cancelled_backfill_keep_it_from_turning_green(rig):
    cancelled = native(rig, ago(2), ago(1))
    rig.airflow.control(cancelled.airflow_id, "cancel")
    rig.sync()

    rig.airflow.clear_range(ago(4), ago(1))
    rig.sync()

    clear = rig.run_to(Backfill.objects.followed().get(), "stranded")
    assert f"belong to backfill #{cancelled.pk}, which was cancelled" in clear.wait.sentence


@pytest.mark.parametrize(("turns", "expected"), [(0, [[3, 2, 1]]), (3, [])])
def test_only_a_clear_that_is_still_under_way_shows_on_connecting(connect, turns, expected):
    def prepare(airflow):
        airflow.add_history(5)
        airflow.clear_range(ago(3), ago(1))
        for _ in range(turns):
            airflow.schedule()

    connect(prepare).sync()

    assert clears() == expected and Backfill.objects.count() == len(expected)


@pytest.mark.both_databases
def test_a_failure_is_listed_for_the_clear_and_not_for_the_backfill_that_once_ran_it(rig):
    earlier = native(rig, ago(5), ago(1))
    rig.until("Airflow to close it", lambda: Backfill.objects.get().completed_at)
    rig.failing = [ago(3)]
    rig.airflow.clear_range(ago(4), ago(2))
    rig.sync()
    rig.run_to(earlier, "failed")

    assert list(Backfill.objects.without_echoes().with_failures_left()) == list(Backfill.objects.followed()) != []


@pytest.mark.parametrize(
    ("last", "origin"), [(1, " (clear)"), (9, "")], ids=["a large clear", "one too small for mail"]
)
def test_the_ending_of_a_closed_backfills_cleared_runs_is_mailed_once(rig, post, last, origin):
    subscribe(least_severity="info")
    earlier = native(rig, ago(11), ago(1))
    rig.until("Airflow to close it", lambda: Backfill.objects.get().completed_at)
    assert len(post.subjects(minutes=5)) == 1

    rig.failing = [ago(10)]
    rig.airflow.clear_range(ago(11), ago(last))
    rig.sync()
    clear = rig.run_to(Backfill.objects.followed().get(), "failed")
    rig.run_to(earlier, "failed")

    endings = [each.partition(" ended: ")[0] for each in post.subjects(minutes=10) if " ended: " in each]
    assert endings == [f"[production] orders #{(clear if origin else earlier).pk}{origin}"]


def test_a_launcher_who_does_not_hear_of_the_clear_hears_of_their_backfill(rig, post):
    make_user("admin")
    earlier = rig.launch(from_date=f"{ago(11):%F}", to_date=f"{ago(1):%F}", reprocess="completed")
    rig.until("Airflow to close it", lambda: Backfill.objects.get().completed_at)
    post.run(minutes=5)

    rig.failing = [ago(10)]
    rig.airflow.clear_range(ago(11), ago(1))
    rig.sync()
    rig.run_to(Backfill.objects.followed().get(), "failed")
    rig.run_to(earlier, "failed")

    (subject,) = post.subjects(minutes=10)
    assert f"orders #{earlier.pk} ended: Had failures" in subject
