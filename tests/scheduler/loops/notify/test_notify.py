"""Which mails are written, as a real mail server receives them."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db.models import F
from django.utils import timezone

from backfills import actions
from backfills.alerts import raising, recipients
from backfills.errors import PlainError
from backfills.models import Action, Alert, Backfill, Deployment, Finding, Mail, Notifier, Silence, Subscription
from backfills.progress import storms
from scheduler.loops import act
from scheduler.loops.act.job import NeedsAnswer
from tests.support.airflow_database import backfill_id
from tests.support.alerting import SITE, acknowledge, find, resolve, running_backfill, subscribe
from tests.support.mirroring import Watched
from tests.support.people import make_user
from tests.support.smtp import body

STUCK = "[production] orders #1: Stuck"
RESOLVED = "[production] Resolved: orders #1: Stuck"
REMINDER = "[production] Reminder: orders #1: Stuck"


@pytest.fixture
def backfill(db):
    subscribe()
    return running_backfill()


def test_open_remind_acknowledge_and_resolve(post, backfill):
    finding = find(backfill)
    assert post.subjects(seconds=20) == []
    (opening,) = post.run(seconds=31)
    assert opening["Subject"] == STUCK
    for kind in ("plain", "html"):
        for part in ("The evidence.", "The advice.", f"{SITE}/backfills/{backfill.pk}/"):
            assert part in body(opening, kind)

    assert post.subjects(hours=4) == []
    assert post.subjects(hours=4, minutes=1) == [REMINDER]
    assert post.subjects(hours=8) == []
    assert post.subjects(hours=8, minutes=2) == [REMINDER]
    acknowledge(finding)
    assert post.subjects(hours=20) == []

    resolve(backfill)
    (recovery,) = post.run(hours=21)
    assert recovery["Subject"] == RESOLVED
    assert recovery["In-Reply-To"] == recovery["References"] == opening["Message-ID"] != recovery["Message-ID"]
    assert post.subjects(hours=40) == []


def test_what_opened_together_shares_a_mail_and_each_backfill_has_its_own(post, backfill):
    subscribe(dag_pattern="ord*")
    find(backfill, "Jumped", "out_of_order", "warning")
    find(backfill)
    find(running_backfill("stock"), "Empty", "orphan_backfill", "warning")

    first, second = post.run(minutes=1)

    assert [first["Subject"], second["Subject"]] == [f"{STUCK} (and 1 more)", "[production] stock #2: Empty"]
    assert "Jumped" in body(first) and second["In-Reply-To"] is None
    assert post.subjects(hours=5) == [REMINDER]


@pytest.mark.parametrize("settle", [acknowledge, lambda finding: resolve(finding.backfill)])
def test_what_is_settled_within_the_grace_time_sends_nothing(post, backfill, settle):
    settle(find(backfill))
    assert post.subjects(minutes=1) == []
    resolve(backfill)
    assert post.subjects(minutes=2) == []


def test_a_flicker_is_not_mailed_but_a_return_is(post, backfill):
    find(backfill)
    assert post.subjects(minutes=1) == [STUCK]
    resolve(backfill)
    assert post.subjects(seconds=5) == []
    find(backfill)
    assert post.subjects(minutes=2) == []

    resolve(backfill)
    assert post.subjects(minutes=3) == [RESOLVED]
    Alert.objects.update(raised_at=timezone.now() - timedelta(hours=1))
    find(backfill)
    assert post.subjects(seconds=5) == []
    assert post.subjects(minutes=4) == [STUCK]


def test_a_fault_that_strikes_run_after_run_is_not_mailed_for_each(post, backfill):
    find(backfill, "Try 1", "state_mismatch", "warning", key="1")
    find(backfill, "Jumped", "out_of_order", "warning", ordinals=[2])
    assert len(post.run(minutes=1)) == 1
    for run in range(2, 6):
        find(backfill, f"Try {run}", "state_mismatch", "warning", key=str(run))
        find(backfill, "Jumped", "out_of_order", "warning", ordinals=[2, run])
        assert post.subjects(minutes=run) == []
    assert post.subjects(minutes=62) == ["[production] orders #1: Try 5 (and 3 more)"]

    find(backfill, "Failed for good", "state_mismatch", "critical", key="5")
    assert post.subjects(minutes=63) == ["[production] orders #1: Failed for good"]


def test_an_acknowledged_past_event_has_no_recovery_and_is_mailed_again_if_it_spreads(post, backfill):
    finding = find(backfill, "Jumped", "out_of_order", "warning", ordinals=[2])
    assert len(post.run(minutes=1)) == 1
    acknowledge(finding)
    assert post.subjects(hours=2) == []
    find(backfill, "Jumped twice", "out_of_order", "warning", ordinals=[2, 5])
    assert post.subjects(hours=3) == ["[production] orders #1: Jumped twice"]


def test_subscriptions_filter(post):
    backfill, other = running_backfill(), running_backfill(deployment="staging")
    matching = {"deployment": backfill.deployment, "dag_pattern": "ord*", "kinds": ["stranded_runs"]}
    subscribe("match@example.com", **matching)
    subscribe("deployment@example.com", deployment=other.deployment)
    subscribe("dag@example.com", dag_pattern="ord")
    subscribe("kind@example.com", kinds=["out_of_order"])
    subscribe("severity@example.com", least_severity="critical")
    subscribe("", user=make_user("viewer", name="ada", email="Account@example.com"))
    subscribe("left@example.com", user=User.objects.create(username="left", is_active=False))
    find(backfill, severity="warning")

    assert sorted(message["To"] for message in post.run(minutes=1)) == ["account@example.com", "match@example.com"]


def test_a_silence_holds_mail_until_it_expires(post, backfill):
    Silence.objects.create(dag_pattern="orders", reason="Known", expires_at=timezone.now() + timedelta(hours=1))
    find(backfill)
    find(running_backfill("stock"))

    assert post.subjects(minutes=59) == ["[production] stock #2: Stuck"]
    assert post.subjects(minutes=61) == [STUCK]


def test_an_unreadable_deployment_sends_one_mail_and_holds_the_rest(post, backfill):
    Silence.objects.create(dag_pattern="stock", reason="Known", expires_at=timezone.now() + timedelta(days=9))
    find(backfill)
    find(staged := running_backfill(deployment="staging"), severity="warning")
    production = Deployment.objects.filter(name="production")
    production.update(error="The connection was refused.")
    assert post.subjects() == []
    outage, other = post.run(minutes=1)
    assert [outage["Subject"], other["Subject"]] == ["production cannot be read", f"[staging] {staged}: Stuck"]
    assert "The connection was refused." in body(outage)
    production.update(error="It timed out.")
    assert post.subjects(hours=9) == []

    production.update(error="")
    assert post.subjects(hours=10) == [STUCK]
    assert post.subjects(hours=10, minutes=11) == ["production can be read again"]


def test_a_flapping_deployment_is_mailed_once_until_it_stays_readable(post, backfill):
    subjects = []
    for minute in range(20):
        Deployment.objects.update(error="Refused." if minute % 4 < 2 else "")
        subjects += post.subjects(minutes=minute)
    assert subjects + post.subjects(minutes=27) == ["production cannot be read"]
    assert post.subjects(minutes=29) == ["production can be read again"]


@pytest.mark.parametrize(("was_sent", "expected"), [(False, []), (True, [RESOLVED])])
def test_with_the_opening_mail_deleted_a_recovery_follows_only_if_it_was_sent(post, backfill, was_sent, expected):
    post.server.refusals = {} if was_sent else {"ada@example.com": "451 Later"}
    find(backfill)
    post.run(minutes=1)
    Mail.objects.all().delete()
    post.server.refusals = {}
    resolve(backfill)
    assert post.subjects(minutes=2) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda: User.objects.update(email="new@example.com"),
        lambda: Subscription.objects.update(least_severity="warning"),
    ],
)
def test_a_changed_address_or_a_widened_subscription_gets_one_digest(post, change):
    subscribe("", user=make_user("viewer", name="ada", email="ada@example.com"), least_severity="critical")
    backfills = [running_backfill(f"dag{number}") for number in range(4)]
    for minute, backfill in enumerate(backfills, start=1):
        find(backfill)
        find(backfill, "Empty", "orphan_backfill", "warning")
        assert len(post.run(minutes=minute)) == 1
    change()

    (digest,) = post.run(minutes=5)

    assert all(f"{backfill}:" in body(digest) for backfill in backfills)
    for backfill in backfills:
        resolve(backfill)
    (recovery,) = post.run(minutes=6)
    assert "Resolved: " in recovery["Subject"] and all(f"{backfill}:" in body(recovery) for backfill in backfills)


def test_a_short_outage_sends_nothing(post, backfill):
    for second, error in enumerate(["Refused.", "", "Refused.", ""]):
        Deployment.objects.update(error=error)
        assert post.subjects(seconds=second * 25) == []
    assert post.subjects(hours=1) == []


def test_a_finding_is_not_saved_without_its_alert(watch, monkeypatch):
    def crash_at_a_stranding(findings):
        assert all(each.kind != "stranded_runs" for each in findings)
        return findings

    monkeypatch.setattr(raising, "_without_history", crash_at_a_stranding)
    with pytest.raises(PlainError):
        watch("af332_2_open")
    assert Finding.objects.count() == Alert.objects.count() > 0
    assert not Finding.objects.filter(kind="stranded_runs").exists()


def test_a_first_connection_sends_one_digest_once_all_is_read(post, watch):
    subscribe(least_severity="info")
    watch("af332_2_open")
    unread = Backfill.objects.filter(airflow_id=backfill_id("pause_dag"))
    unread.update(status="reading")
    assert post.subjects(minutes=1) == []
    unread.update(status="paused")

    (digest,) = post.run(minutes=2)

    assert digest["Subject"].endswith("will never start (and 13 more)")
    assert all(finding.summary in body(digest) for finding in Finding.objects.all())
    (reminder,) = post.run(hours=5)
    assert body(reminder).count("CRITICAL") == Finding.objects.filter(severity="critical").count() > 1


def test_old_history_is_left_out_of_the_digest(post, airflow_db):
    subscribe(least_severity="info")
    watched = Watched(airflow_db.load("af332_2_open"))
    Notifier.objects.update(connected_at=F("connected_at") + timedelta(days=700))
    watched.sync()
    over = Finding.objects.filter(kind="out_of_order", backfill__status="success", backfill__completed_at__isnull=False)

    (digest,) = post.run(minutes=1)

    assert over and not any(f"{finding.backfill}:" in body(digest) for finding in over)
    assert all(f"{finding.backfill}:" in body(digest) for finding in Finding.objects.filter(severity="critical"))


def test_a_new_subscriber_gets_one_digest_of_bounded_length(post, monkeypatch):
    monkeypatch.setattr(storms, "FEWEST", 100)
    for number in range(23):
        find(running_backfill(f"dag{number}"))
    assert post.run(minutes=1) == []
    subscribe()

    (digest,) = post.run(minutes=2)

    assert digest["Subject"] == "[production] dag22 #23: Stuck (and 22 more)"
    assert body(digest).count("CRITICAL") == 20 and "And 3 more" in body(digest)


@pytest.mark.parametrize("mode", ["native", "ordered"])
def test_the_launcher_gets_one_summary(post, fake, mode):
    make_user("viewer", name="admin", email="launcher@example.com")
    subscribe("warnings@example.com")
    subscribe("all@example.com", least_severity="info")
    backfill = fake.launch(mode=mode, max_active_runs="1")
    assert post.run(minutes=1) == []
    fake.run_to(backfill, "success")
    fake.turn()

    received = post.run(minutes=2)

    assert sorted(message["To"] for message in received) == ["all@example.com", "launcher@example.com"]
    assert received[0]["Subject"] == f"[production] orders {backfill.number} ended: Succeeded (5 succeeded)"
    fake.turn()
    assert post.run(hours=9) == []


def test_a_launcher_at_the_command_line_hears_that_it_stopped_unless_unsubscribed(post, fake):
    make_user("viewer", name="ada", email="ada@example.com")
    backfill = fake.launch(mode="ordered", max_active_runs="1")
    Action.objects.update(created_by="ada (command line)")
    find(backfill, "Stopped", "ordered_stopped")
    find(backfill, "Jumped", "out_of_order", "warning")
    assert post.subjects(minutes=1) == [f"[production] orders {backfill.number}: Stopped"]

    recipients.unsubscribe("ada@example.com")
    fake.run_to(backfill, "success")
    assert post.run(minutes=2) == []


@pytest.mark.parametrize(("mode", "what"), [("native", "the launch"), ("mark_success", "marking runs successful")])
def test_the_launcher_hears_once_that_the_launch_failed(post, fake, mode, what):
    make_user("viewer", name="admin", email="launcher@example.com")
    action = fake.request_launch(mode=mode)
    Deployment.objects.update(is_watch_only=True)
    assert fake.finish(action).state == "failed"

    (message,) = post.run(minutes=1)

    assert message["Subject"] == f"[production] orders: {what} failed" and action.message in body(message)
    assert post.run(hours=9) == []


def test_the_launcher_hears_each_question_that_is_left_open_even_in_an_outage(post, fake, monkeypatch):
    def ask(job):
        raise NeedsAnswer("Send it again?")

    monkeypatch.setitem(act.loop.HANDLERS, "launch", ask)
    make_user("viewer", name="admin", email="launcher@example.com")
    action = fake.finish(fake.request_launch())
    assert post.run() == []
    actions.answer(action.pk, user="admin", go_on=True)
    assert post.run(minutes=1) == []

    for hour in (1, 2):
        assert fake.finish(action).state == "asking"
        Deployment.objects.update(error="Refused.")
        (message,) = post.run(hours=hour) + post.run(hours=hour, minutes=1) + post.run(hours=hour, minutes=2)
        assert message["Subject"] == "[production] orders: the launch needs an answer"
        assert "Send it again?" in body(message) and f"{SITE}/activity/{action.pk}/" in body(message)
        actions.answer(action.pk, user="admin", go_on=hour == 1)
    assert post.subjects(hours=3) == ["[production] orders: the launch was stopped by admin"]


def test_the_launcher_hears_once_that_runs_were_marked(post, fake):
    make_user("viewer", name="admin", email="launcher@example.com")
    fake.launch(mode="mark_success")
    fake.turn()
    (subject,) = post.subjects(minutes=1)
    assert "ended: Succeeded (5 marked successful)" in subject


def test_failures_are_a_warning_and_name_their_dates(post, restore):
    watched = restore("af332_2_open")
    post.run(minutes=1)
    subscribe(kinds=["backfill_ended"])
    paused = backfill_id("pause_dag")
    for place in watched.backfill(paused).runs.filter(outcome__in=["queued", "running"]):
        times = {"start_date": timezone.now(), "end_date": timezone.now()}
        watched.airflow.update_run(paused, place.ordinal, state="failed" if place.ordinal == 6 else "success", **times)
    watched.sync(full=True)

    (summary,) = post.run(minutes=2)

    assert "ended: Had failures (1 failed, " in summary["Subject"] and "Failed: 20 August 2025." in body(summary)
    Subscription.objects.update(least_severity="info")
    watched.sync(full=True)
    assert post.run(minutes=3) == []


def test_a_finding_that_acknowledging_closed_is_not_mailed_as_resolved(post):
    subscribe()
    finding = find(running_backfill(), kind="missing_runs", severity="warning")
    assert len(post.run(minutes=1)) == 1

    acknowledge(finding)

    finding.refresh_from_db()
    assert finding.resolved_at and post.run(minutes=5) == []
