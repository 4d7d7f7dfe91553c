"""The outbox, webhooks and the heartbeat, against real servers on loopback."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from backfills.alerts import outbox
from backfills.models import Deployment, Heartbeat, Mail, Notifier, Subscription, Webhook
from scheduler.loops.notify import heartbeat
from tests.support.alerting import SITE, find, post_office, resolve, running_backfill, subscribe
from tests.support.people import make_user
from tests.support.smtp import WebServer, body

pytestmark = pytest.mark.both_databases

STUCK = "[production] orders #1: Stuck"


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture
def webhook(db, web):
    return Webhook.objects.create(name="team", url=web.url)


def test_an_outage_loses_nothing_and_piles_nothing_up(post):
    subscribe()
    backfill = running_backfill()
    find(backfill)
    post.server.stop()
    waits = []
    for hours in range(1, 10):
        post.run(hours=hours)
        waits.append(round((Mail.objects.get().due_at - timezone.now() - timedelta(hours=hours)).seconds / 5))
    resolve(backfill)
    post.run(hours=10)
    mail = Mail.objects.get()
    assert (mail.state, mail.sent_at, mail.error) == (
        "pending",
        None,
        "Cannot use the mail server: Connection refused.",
    )
    assert waits == sorted(waits) and waits[0] <= 1 and 55 < waits[-1] <= 60

    post.server.start()
    assert post.subjects(hours=11) == [STUCK]
    assert post.subjects(hours=12) == ["[production] Resolved: orders #1: Stuck"]
    assert set(Mail.objects.values_list("state", "error")) == {("sent", "")}


def test_a_bad_address_blocks_no_other_and_gets_no_recovery(post):
    post.server.refusals = {"gone@example.com": "550 No such user", "full@example.com": "452 Mailbox full"}
    for name in ("gone", "full", "ada"):
        subscribe(f"{name}@example.com")
    backfill = running_backfill()
    find(backfill)

    assert [message["To"] for message in post.run(minutes=1)] == ["ada@example.com"]
    assert set(Mail.objects.in_trouble(timezone.now()).values_list("state", "error")) == {
        ("failed", "The mail server answered 550: No such user"),
        ("pending", "The mail server answered 452: Mailbox full"),
    }
    post.server.refusals = {}
    resolve(backfill)
    received = post.run(minutes=2) + post.run(minutes=3)
    assert sorted(message["To"] for message in received) == ["ada@example.com", "full@example.com", "full@example.com"]


def test_a_recipients_mail_keeps_its_order(post):
    subscribe()
    post.server.refusals = {"ada@example.com": "451 Later"}
    for dag in ("orders", "stock"):
        find(running_backfill(dag))
    post.run(minutes=1)
    assert list(Mail.objects.order_by("pk").values_list("attempts", flat=True)) == [1, 0]
    post.server.refusals = {}
    assert post.subjects(minutes=2) == [STUCK, "[production] stock #2: Stuck"]


def test_mail_waits_for_a_missing_login_to_be_put_right(db):
    subscribe()
    find(running_backfill())
    with post_office(auth_required=True) as post:
        post.run(minutes=1)
    assert "answered 530" in Mail.objects.pending().get().error


@pytest.mark.parametrize(
    "answer",
    [
        "530 Must issue a STARTTLS command first",
        "554 5.7.1 Client host rejected: Access denied",
        "501 5.1.7 Bad address syntax",
        "553 5.1.8 Domain does not exist",
        "550 Sender verify failed",
        "550 Relaying denied",
        "450 4.1.8 <backfillwatch@localhost>: Sender address rejected: Domain not found",
        "421 Shutting down",
    ],
)
def test_a_refusal_of_our_set_up_is_not_taken_for_a_bad_address(post, answer):
    subscribe()
    find(running_backfill(), severity="warning")
    post.server.refusals = {"ada@example.com": answer}
    post.run(minutes=1)
    post.run(days=9)
    assert Mail.objects.values_list("state", "attempts").get() == ("pending", 2)
    post.server.refusals = {}
    assert post.subjects(days=10) == [STUCK]


@pytest.mark.parametrize(
    ("to_address", "to_content", "state"),
    [
        ("550 5.1.1 Recipient address rejected: User unknown in relay recipient table", "", "failed"),
        ("550 <relay@sender.example.com>: No such user at 10.5.7.1", "", "failed"),
        ("", "554 5.7.1 It looks like spam", "failed"),
        ("", "550 5.7.60 Client does not have permissions to send as this sender", "pending"),
    ],
)
def test_refusals_that_look_alike(post, to_address, to_content, state):
    subscribe()
    find(running_backfill())
    post.server.refusals = {"ada@example.com": to_address} if to_address else {}
    post.server.refusal_of_content = to_content
    post.run(minutes=1)
    assert Mail.objects.get().state == state


def is_pinged(web, settings, **later):
    """With the other loops up to date at that time."""
    now = timezone.now() + timedelta(**later)
    settings.BACKFILLWATCH_HEARTBEAT_URL = web.url
    Deployment.objects.update(mirrored_at=now)
    Notifier.objects.update(ran_at=now)
    Heartbeat.objects.update(due_at=timezone.now())
    web.received.clear()
    heartbeat.step(*heartbeat.due_ids(), now)
    return web.received == ["GET"]


@pytest.mark.parametrize("answer", ["452 Mailbox full", "554 5.7.1 Access denied"])
def test_one_recipients_trouble_spares_the_heartbeat_and_ends_in_three_days(post, web, webhook, settings, answer):
    post.server.refusals, web.status = {"full@example.com": answer}, 503
    subscribe("full@example.com")
    subscribe()
    for dag in ("orders", "stock"):
        find(running_backfill(dag), severity="warning")
    assert len(post.run(minutes=1) + post.run(minutes=2)) == 2
    assert is_pinged(web, settings, hours=1)

    post.run(hours=71)
    assert Mail.objects.pending().count() == 4
    post.run(hours=73)
    failed = Mail.objects.filter(state="failed", error__contains="Given up after 3 days")
    assert failed.count() == 4

    outbox.resend(failed, timezone.now())
    post.run(hours=74)
    assert Mail.objects.pending().count() == 4


def test_the_servers_trouble_stops_the_heartbeat_and_uses_up_no_recipients_days(post, web, settings):
    subscribe()
    find(running_backfill(), severity="warning")
    post.server.refusals = {"ada@example.com": "550 Relaying denied"}
    post.run(minutes=1)
    assert not is_pinged(web, settings, hours=1)
    post.server.refusals = {"ada@example.com": "451 Greylisted"}
    post.run(days=5)
    assert is_pinged(web, settings, days=5)
    post.server.stop()
    post.run(days=6)
    assert not is_pinged(web, settings, days=6) and Mail.objects.get().is_pending


@pytest.mark.parametrize(
    "leave",
    [
        lambda: Subscription.objects.all().delete(),
        lambda: User.objects.update(email="new@example.com"),
        lambda: User.objects.update(is_active=False),
    ],
)
def test_waiting_mail_goes_with_the_last_subscription_of_its_address(post, leave):
    subscribe("", user=make_user("viewer", name="ada", email="Ada@example.com"))
    second = subscribe()
    find(running_backfill())
    post.server.refusals = {"ada@example.com": "452 Mailbox full"}
    post.run(minutes=1)
    second.delete()
    post.run(minutes=2)
    assert Mail.objects.get().is_pending

    leave()
    post.run(minutes=3)
    assert not Mail.objects.filter(recipient="ada@example.com").exists()

    post.server.refusals = {}
    subscribe()
    assert post.subjects(minutes=4) == [STUCK]


def test_without_a_server_mail_is_kept_and_not_sent_later(post, settings):
    subscribe()
    find(running_backfill())
    settings.EMAIL_HOST = ""
    assert post.run(minutes=1) == []
    settings.EMAIL_HOST = "127.0.0.1"
    assert post.run(minutes=2) == []
    assert Mail.objects.get().state == "kept"


def test_text_stays_text(post, web, webhook):
    subscribe()
    find(running_backfill("<b>é&"), "One\r\nBcc: x@example.com =?utf-8?q?x?= <!channel> " + "long " * 300)

    (message,) = post.run(minutes=1)

    subject = message["Subject"].strip()
    assert subject.startswith("[production] <b>é& #1: One Bcc: x@example.com = ?utf-8?q?x?= <!channel>")
    assert message["Bcc"] is None and len(subject) <= 250
    assert "<b>é&" in body(message)
    assert "&lt;b&gt;é&amp;" in body(message, "html") and "<!channel>" not in body(message, "html")
    (posted,) = web.received
    assert "&lt;!channel&gt;" in posted["text"] and "<" not in posted["text"] and posted["mrkdwn"] is False


def test_a_webhook_gets_the_same_events_with_no_mail_server(post, web, webhook, settings):
    settings.EMAIL_HOST = ""
    backfill = running_backfill()
    find(backfill)
    post.run(minutes=1)
    resolve(backfill)
    post.run(minutes=2)

    opening, recovery = (posted["text"] for posted in web.received)
    assert opening.startswith(STUCK) and opening.endswith(f"{SITE}/backfills/{backfill.pk}/")
    assert recovery.startswith("[production] Resolved:")


@pytest.mark.parametrize(("status", "state"), [(503, "pending"), (429, "pending"), (404, "failed"), (302, "failed")])
def test_a_webhooks_failure_is_stored_without_its_url(post, web, webhook, status, state):
    web.status = status
    find(running_backfill())
    post.run(minutes=1)
    assert Mail.objects.values_list("state", "error").get() == (state, f"The webhook answered {status}.")


def test_the_heartbeat_is_pinged_only_while_all_is_working(post, web, settings):
    def pings(**later):
        web.received.clear()
        Heartbeat.objects.update(due_at=timezone.now())
        for pk in heartbeat.due_ids():
            heartbeat.step(pk, timezone.now() + timedelta(**later))
        return web.received

    running_backfill()
    assert heartbeat.due_ids() == []
    settings.BACKFILLWATCH_HEARTBEAT_URL = web.url
    assert pings() == []
    post.run()
    assert pings() == ["GET"] and heartbeat.due_ids() == []
    post.run(minutes=5)
    assert pings(minutes=5) == []
    Deployment.objects.update(error="Refused.")
    assert pings() == []
    Deployment.objects.update(error="")
    stuck = Mail.objects.create(content={}, created_at=timezone.now() - timedelta(hours=1))
    assert pings() == []
    stuck.delete()
    web.status = 500
    assert pings() == ["GET"] and Heartbeat.objects.get().error == "The heartbeat URL answered 500."
