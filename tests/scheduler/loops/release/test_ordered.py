from datetime import timedelta

import httpx
import pytest

from backfills import actions
from backfills.models import Deployment, Finding
from backfills.models.action import ActionKind
from scheduler.loops.act import once
from tests.support.fake_airflow import Crash, day
from tests.support.pages import page
from tests.support.rig import outcomes


def launch(fake, cap=1, **typed):
    return fake.launch(mode="ordered", max_active_runs=str(cap), **typed)


def started(fake):
    return [date.day for date in fake.airflow.started]


def succeeded_before(fake):
    for number in range(1, 6):
        fake.airflow.add_run(day(number))


@pytest.mark.parametrize(("direction", "order"), [("forward", [1, 2, 3, 4, 5]), ("reverse", [5, 4, 3, 2, 1])])
def test_runs_start_in_order_and_it_completes(fake, direction, order):
    backfill = fake.run_to(launch(fake, 3, direction=direction, conf='{"a": 1}'), "success")

    assert started(fake) == order
    assert backfill.completed_at and not Finding.objects.exists()
    assert {run.run_type for run in fake.airflow.runs.values()} == {"manual"}
    assert fake.airflow.run_on(day(1)).conf == {"a": 1}
    assert not backfill.runs.filter(dag_run=None).exists()


def test_a_list_of_dates(fake):
    fake.run_to(launch(fake, dates="date\n2025-01-09; 2025-01-02\n2025-01-09"), "success")
    assert started(fake) == [2, 9]


def test_a_stop_is_sent_in_the_name_of_who_asked_for_it(fake):
    backfill, fake.failing = launch(fake), None
    fake.until("a run", lambda: fake.airflow.runs)

    actions.control(backfill, ActionKind.STOP, user="bo")
    fake.until("the stop", lambda: fake.airflow.run_on(day(1)).state == "failed")

    assert [url.partition("on_behalf_of=")[2] for url in fake.airflow.requests if "on_behalf_of" in url][-1] == "bo"


class TestAfterAFailure:
    @pytest.fixture
    def stopped(self, fake):
        fake.failing = (day(2),)
        backfill = fake.run_to(launch(fake), "stopped")
        fake.failing = ()
        fake.turn()
        assert outcomes(backfill) == ["success", "failed", "waiting", "waiting", "waiting"]
        assert Finding.objects.needing_attention().get().summary == "Stopped after 1 failure"
        return backfill

    def test_retry_and_continue(self, fake, stopped):
        fake.control(stopped, "retry")
        fake.run_to(stopped, "success")

        assert started(fake) == [1, 2, 2, 3, 4, 5]
        assert not Finding.objects.unresolved().exists()

    def test_only_the_retried_date_names_who_retried_it(self, fake, stopped):
        actions.control(stopped, ActionKind.RETRY, user="bo")
        fake.run_to(stopped, "success")

        assert [fake.airflow.run_on(day(number)).note.splitlines()[-1] for number in (2, 3)] == [
            "Cleared by bo through backfillwatch.",
            "Triggered by admin through backfillwatch.",
        ]

    def test_skip_then_retry_later(self, fake, stopped):
        fake.control(stopped, "skip")
        fake.run_to(stopped, "failed")
        fake.control(stopped, "retry")
        fake.run_to(stopped, "success")

        assert started(fake) == [1, 2, 3, 4, 5, 2]

    def test_cancel(self, fake, stopped):
        fake.control(stopped, "cancel")
        assert outcomes(fake.run_to(stopped, "cancelled")) == ["success", "failed", *["cancelled"] * 3]


@pytest.mark.parametrize(("typed", "status"), [({}, "failed"), ({"stop_after_failures": "2"}, "stopped")])
def test_above_a_cap_of_one_it_stops_only_if_asked_to(fake, typed, status):
    fake.failing = (day(1), day(2))
    assert fake.run_to(launch(fake, 2, **typed), "failed", "stopped").status == status


def test_cancel_leaves_unreleased_dates_successful(fake):
    succeeded_before(fake)
    backfill = launch(fake, reprocess="completed")

    fake.control(backfill, "cancel")
    fake.run_to(backfill, "cancelled")

    assert started(fake) == [1]
    assert {run.state for run in fake.airflow.runs.values()} == {"success"}


def test_the_cap_can_change_and_leaves_a_run_free_for_the_schedule(fake):
    fake.failing, fake.airflow.dag["max_active_runs"] = None, 4
    backfill = launch(fake)

    def running_when_settled():
        for _ in range(6):
            fake.turn()
            for run in fake.airflow.in_state("queued"):
                fake.airflow.start(run)
        return len(fake.airflow.in_state("running"))

    assert running_when_settled() == 1
    fake.control(backfill, "pause")
    fake.control(backfill, "set_cap", cap=10)
    assert running_when_settled() == 1
    fake.control(backfill, "resume")
    assert running_when_settled() == 3


def test_a_date_that_another_run_took_is_recorded_as_that(fake):
    backfill = launch(fake)
    fake.airflow.add_run(day(3))

    fake.run_to(backfill, "success")

    assert backfill.runs.get(ordinal=3).skip_reason == "another run"


@pytest.mark.parametrize("resolution", ["retry", "skip"])
def test_a_clear_in_doubt_stops_and_asks(fake, monkeypatch, resolution):
    succeeded_before(fake)
    fake.airflow.fail("01-02.*clear", before=Crash())
    monkeypatch.setattr(once, "CLEAR_SETTLES_IN", timedelta(seconds=-1))
    backfill = fake.run_to(launch(fake, reprocess="completed"), "stopped")
    assert "not known whether 2 January 2025 was cleared" in backfill.halt_reason

    fake.control(backfill, resolution)
    fake.run_to(backfill, "success")

    assert started(fake) == ([1, 2, 3, 4, 5] if resolution == "retry" else [1, 3, 4, 5])


def test_a_refusal_stops_it_and_an_outage_only_delays_it(fake):
    fake.airflow.fail("POST .*dagRuns$", before=httpx.ConnectError("refused"))
    fake.airflow.fail("POST .*dagRuns$", before=403)
    backfill = launch(fake)
    assert "Cannot reach" in backfill.release_error

    assert "forbids" in fake.run_to(backfill, "stopped").halt_reason
    fake.control(backfill, "retry")

    assert fake.run_to(backfill, "success").release_error == ""
    assert started(fake) == [1, 2, 3, 4, 5]


def test_watch_only_holds_it(fake):
    backfill = launch(fake)
    Deployment.objects.update(is_watch_only=True)
    for _ in range(4):
        fake.turn()

    backfill.refresh_from_db()
    assert started(fake) == [1] and "watch-only" in backfill.release_error


def test_later_changes_in_airflow_are_followed(fake):
    backfill = fake.run_to(launch(fake, 5), "success")
    fake.airflow.clear(fake.airflow.run_on(day(1)))
    fake.failing = (day(1),)
    fake.deployment.dags.get().runs.filter(logical_date=day(1)).update(state="running")

    fake.run_to(backfill, "failed")
    fake.failing = ()
    fake.run_to(fake.launch(reprocess="failed"), "success")
    fake.turn()

    assert outcomes(backfill) == ["taken_over", *["success"] * 4]


def test_a_trigger_that_did_not_land_is_not_sent_again_after_a_cancel(fake, monkeypatch):
    fake.airflow.fail("POST .*dagRuns$", before=503)
    backfill = launch(fake)
    monkeypatch.setattr(once, "CLEAR_SETTLES_IN", timedelta(seconds=-1))

    fake.control(backfill, "cancel")

    assert outcomes(fake.run_to(backfill, "cancelled")) == ["cancelled"] * 5 and fake.airflow.runs == {}


def test_retry_leaves_a_purged_success_alone(fake):
    fake.failing = (day(3),)
    backfill = fake.run_to(launch(fake), "stopped")
    del fake.airflow.runs[fake.airflow.run_on(day(1)).run_id]
    fake.failing = ()
    fake.until("the purge to be seen", lambda: outcomes(backfill)[0] == "deleted")

    fake.control(backfill, "retry")
    fake.run_to(backfill, "success")

    assert started(fake) == [1, 2, 3, 3, 4, 5]


@pytest.mark.parametrize(("cap", "new_cap", "status"), [(1, 2, "stopped"), (2, 1, "failed")])
def test_a_change_of_the_cap_leaves_the_stop_rule_alone(fake, cap, new_cap, status):
    fake.failing = (day(3),)
    backfill = launch(fake, cap, to_date="2025-01-09")

    fake.control(backfill, "set_cap", cap=new_cap)

    assert fake.run_to(backfill, "failed", "stopped").status == status


@pytest.mark.parametrize(("cap", "limit", "status"), [(1, 0, "failed"), (2, 1, "stopped")])
def test_the_stop_rule_is_a_control_of_its_own(fake, api, cap, limit, status):
    fake.failing = (day(3),)
    backfill = launch(fake, cap, to_date="2025-01-09")

    api.post(f"/backfills/{backfill.pk}/set_stop_rule", {"stop_after_failures": limit})

    assert fake.run_to(backfill, "failed", "stopped").status == status
    assert api.get(f"/backfills/{backfill.pk}")["stop_after_failures"] == limit


def test_the_page_changes_the_stop_rule_and_refuses_a_bad_one(fake, admin_client):
    backfill = launch(fake)
    url = f"/backfills/{backfill.pk}/set_stop_rule/"
    assert url in page(admin_client, f"/backfills/{backfill.pk}/")

    refused = admin_client.post(url, {"stop_after_failures": "-1"}, follow=True)
    admin_client.post(url, {"stop_after_failures": "3"})

    assert b"must be a whole number from 0" in refused.content
    action = fake.finish(backfill.actions.get(kind="set_stop_rule"))
    assert action.message == "It now stops after 3 failures; the rule was that it stops after 1 failure."


def test_a_cancel_needs_no_credentials(fake):
    fake.failing = (day(2),)
    backfill = fake.run_to(launch(fake), "stopped")
    Deployment.objects.update(sealed_credentials="sealed with a key that is lost")

    fake.control(backfill, "cancel")
    fake.work()

    backfill.refresh_from_db()
    assert backfill.status == "cancelled" and outcomes(backfill)[2:] == ["cancelled"] * 3
    assert backfill.due_at is None


def test_a_cancel_with_a_run_in_flight_and_no_credentials_says_what_is_left(fake):
    fake.failing = None
    backfill = launch(fake)
    Deployment.objects.update(sealed_credentials="sealed with a key that is lost")

    fake.control(backfill, "cancel")
    fake.work()

    backfill.refresh_from_db()
    assert backfill.wait.sentence.startswith("It is cancelled, but its last runs cannot be followed")


def test_it_is_not_running_again_when_a_native_backfill_that_the_mirror_has_not_read_takes_its_runs(fake):
    backfill = fake.run_to(launch(fake, 5), "success")
    dates = {"from_date": day(1).isoformat(), "to_date": day(2).isoformat(), "run_backwards": False}
    fake.airflow.create_backfill(dates | {"reprocess_behavior": "completed", "max_active_runs": 1})
    backfill.runs.update(recheck_due=True)

    fake.work()

    backfill.refresh_from_db()
    assert backfill.status == "success" and outcomes(backfill) == ["taken_over"] * 2 + ["success"] * 3


def test_the_wait_sentence_fits_the_counts_before_the_mirror_has_looked(fake):
    fake.failing = None
    backfill = launch(fake)
    for number in (1, 2):
        fake.airflow.start(fake.airflow.run_on(day(number)))
        fake.work()
        backfill.refresh_from_db()
        assert backfill.wait.sentence == f"It is at its cap of 1: {number} January is running."
        fake.sync()
        fake.airflow.end(fake.airflow.run_on(day(number)))
        fake.work()
