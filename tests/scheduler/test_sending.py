"""The outbox, webhooks and the heartbeat, against real servers on loopback."""

from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.models import Deployment, Heartbeat, Mail, Webhook
from scheduler.loops.notify import heartbeat
from tests.support.alerting import SITE, find, post_office, resolve, running_backfill, subscribe
from tests.support.smtp import WebServer, body

STUCK = "[production] orders #1: Stuck"


@pytest.fixture
def post(db):
    with post_office() as office:
        yield office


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
        assert post.run(minutes=1) == []
    assert "answered 530" in Mail.objects.pending().get().error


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
