"""No mail goes to someone who has left, or tells of a deployment that has, or calls a person's stop a failure."""

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from backfills import actions
from backfills.alerts import outbox
from backfills.models import Deployment, Mail, Subscription
from backfills.models.action import ActionKind
from scheduler.loops import act, prune
from scheduler.loops.act.job import NeedsAnswer
from tests.scheduler.loops.notify.test_withholding import fail_a_try, send_again
from tests.support.alerting import find, resolve, running_backfill, subscribe
from tests.support.fake_airflow import day
from tests.support.people import make_user
from tests.support.smtp import body

pytestmark = pytest.mark.both_databases


def deactivate(user):
    User.objects.filter(pk=user.pk).update(is_active=False)


def drop_subscriptions(user):
    user.subscriptions.all().delete()


@pytest.fixture
def ada(db):
    return make_user("viewer", name="ada", email="Ada@example.com")


@pytest.fixture
def ask(monkeypatch):
    def handler(job):
        raise NeedsAnswer("Go on?")

    return lambda kind: monkeypatch.setitem(act.loop.HANDLERS, kind, handler)


@pytest.mark.parametrize(
    ("leave", "reason"), [(drop_subscriptions, "is no longer subscribed"), (deactivate, "has been deactivated")]
)
@pytest.mark.parametrize("is_queued_first", [False, True])
def test_send_again_leaves_out_whoever_has_left(post, ada, admin_client, leave, reason, is_queued_first):
    Subscription.objects.create(user=ada)
    subscribe("stays@example.com")
    find(running_backfill())
    post.run(minutes=1)
    if is_queued_first:
        outbox.resend(Mail.objects.all(), timezone.now())
    leave(ada)

    if not is_queued_first:
        assert reason in send_again(admin_client)

    assert [message["To"] for message in post.run(minutes=2)] == ["stays@example.com"]
    mail = Mail.objects.get(recipient="ada@example.com")
    assert (mail.state, reason in mail.error) == (("kept", True) if is_queued_first else ("sent", False))


@pytest.mark.parametrize(("leave", "sent"), [(drop_subscriptions, 1), (deactivate, 0), (User.delete, 0)])
def test_a_launchers_summary_is_sent_again_only_while_they_have_an_account(post, fake, ada, admin_client, leave, sent):
    fake.run_to(fake.finish(actions.launch(fake.plan(), user="ada")).backfill, "success")
    assert len(post.run(minutes=1)) == 1
    leave(ada)
    assert ("Did not send" in send_again(admin_client), len(post.run(minutes=2))) == (not sent, sent)


def test_a_retry_that_a_person_stops_is_not_mailed(post, fake, ada, ask):
    subscribe("team@example.com")
    fake.failing = [day(2)]
    backfill = fake.run_to(fake.launch(), "failed")
    post.run(minutes=1)
    ask("retry")
    action = fake.finish(actions.control(backfill, ActionKind.RETRY, user="ada"))
    post.run()

    actions.answer(action.pk, user="ada", go_on=False)

    assert post.run(minutes=2) + post.run(minutes=3) == []


def test_a_launch_that_a_person_stops_is_mailed_as_that(post, fake, ada, ask):
    ask("launch")
    action = fake.finish(actions.launch(fake.plan(), user="ada"))

    actions.answer(action.pk, user="bob", go_on=False)

    (message,) = post.run(minutes=2) + post.run(minutes=3)
    assert message["Subject"] == "[production] orders: the launch was stopped by bob"
    assert "failed" not in body(message).lower()


@pytest.mark.parametrize("few_rows", [0, 2000])
def test_waiting_mail_about_a_removed_deployment_is_withheld(post, fake, ada, monkeypatch, few_rows):
    monkeypatch.setattr(prune, "FEW_ROWS", few_rows)
    subscribe("team@example.com")
    recovering = fake.run_to(fake.finish(actions.launch(fake.plan(), user="ada")).backfill, "success")
    post.run()
    find(recovering)
    fail_a_try(post, minutes=1)
    Mail.objects.filter(recipient="team@example.com").update(alert_ids=[])  # As an older release queued it.
    find(other := running_backfill(deployment="staging"))
    fail_a_try(post, minutes=2)

    prune.remove(fake.deployment, user="bob")

    assert post.subjects(minutes=3) == [f"[staging] orders #{other.pk}: Stuck"]
    kept = Mail.objects.filter(state="kept", error="production was removed by bob.")
    assert set(kept.values_list("recipient", flat=True)) == {"ada@example.com", "team@example.com"}


def test_so_is_a_waiting_recovery(post):
    subscribe()
    backfill = running_backfill()
    find(backfill)
    post.run(minutes=1)
    resolve(backfill)
    fail_a_try(post, minutes=2)
    prune.remove(Deployment.objects.get())
    assert post.run(minutes=3) == []
