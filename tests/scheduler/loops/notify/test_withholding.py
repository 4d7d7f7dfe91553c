"""Mail that is written, but must not go out: its address has unsubscribed, or a silence has begun."""

from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.alerts import outbox, recipients
from backfills.models import Mail, OptOut, Silence, Webhook
from tests.support.alerting import acknowledge, find, resolve, running_backfill, subscribe
from tests.support.pages import page
from tests.support.people import make_user
from tests.support.smtp import WebServer, body

pytestmark = pytest.mark.both_databases

STUCK = "[production] orders #1: Stuck"
RESOLVED = "[production] Resolved: orders #1: Stuck"


def silence(**scope):
    return Silence.objects.create(reason="Known", expires_at=timezone.now() + timedelta(hours=1), **scope)


def fail_a_try(post, **later):
    post.server.stop()
    post.run(**later)
    post.server.start()
    assert Mail.objects.pending().exists()


def send_again(client):
    chosen = {"action": "resend", "_selected_action": list(Mail.objects.values_list("pk", flat=True))}
    return client.post("/admin/backfills/mail/", chosen, follow=True).text


@pytest.fixture
def backfill(db):
    subscribe()
    return running_backfill()


def test_send_again_leaves_out_an_unsubscribed_address_and_says_so(post, backfill, admin_client):
    subscribe("stays@example.com")
    find(backfill)
    post.run(minutes=1)
    recipients.unsubscribe("ada@example.com")

    answer = send_again(admin_client)

    assert [message["To"] for message in post.run(minutes=2)] == ["stays@example.com"]
    assert "Did not send 1 mail again. ada@example.com has unsubscribed." in answer and "Put 1 mail back" in answer
    assert Mail.objects.get(recipient="ada@example.com").state == "sent"


def test_however_it_was_queued_no_mail_reaches_an_unsubscribed_address(post, backfill, admin_client):
    find(backfill)
    post.run(minutes=1)
    recipients.unsubscribe("ada@example.com")
    outbox.resend(Mail.objects.all(), timezone.now())

    assert post.run(minutes=2) == []
    shown = page(admin_client, f"/alerts/mail/{Mail.objects.get().pk}/")
    assert "This was not sent. ada@example.com has unsubscribed." in shown and "EMAIL_URL" not in shown
    assert "could not be delivered" not in page(admin_client, "/alerts/")


def test_an_admins_test_of_an_unsubscribed_address_is_refused(post, admin_client):
    chosen = {"action": "send_test", "_selected_action": subscribe().pk}
    OptOut.objects.create(address="ada@example.com")
    answer = admin_client.post("/admin/backfills/subscription/", chosen, follow=True).text
    assert "has unsubscribed" in answer and "in the outbox" not in answer and not Mail.objects.exists()


def test_a_post_that_awaits_a_retry_is_held_until_the_silence_ends(post):
    with WebServer() as web:
        Webhook.objects.create(name="team", url=web.url)
        find(running_backfill())
        web.status = 503
        post.run(minutes=1)
        silence()
        web.status, web.received = 200, []

        post.run(minutes=2)
        assert web.received == [] and not Mail.objects.in_trouble(timezone.now())
        post.run(minutes=61)
        post.run(minutes=62)

    assert [posted["text"].splitlines()[0] for posted in web.received] == [STUCK]


@pytest.mark.parametrize(("kind", "severity"), [("stranded_runs", "critical"), ("out_of_order", "warning")])
def test_a_silenced_mail_holds_up_no_other_and_follows_when_the_silence_ends(post, backfill, kind, severity):
    find(backfill, kind=kind, severity=severity)
    find(running_backfill("stock"))
    fail_a_try(post, minutes=1)
    ending = silence(dag_pattern="orders")

    assert post.subjects(minutes=2) + post.subjects(minutes=3) == ["[production] stock #2: Stuck"]
    ending.delete()
    assert post.subjects(minutes=4) == [STUCK]


@pytest.mark.parametrize("settle", [acknowledge, lambda finding: resolve(finding.backfill)])
def test_what_is_settled_during_the_silence_is_never_mailed(post, backfill, settle):
    finding = find(backfill)
    fail_a_try(post, minutes=1)
    silence()
    assert post.run(minutes=2) == []
    settle(finding)
    assert post.run(minutes=61) + post.run(minutes=62) == []


def test_a_digest_is_written_again_without_what_is_silenced(post, backfill):
    for each in (backfill, *map(running_backfill, "abcd")):
        find(each)
    fail_a_try(post, minutes=1)
    silence(dag_pattern="orders")

    (digest,) = post.run(minutes=2) + post.run(minutes=3)

    assert "orders" not in body(digest) and body(digest).count("CRITICAL") == 4
    assert post.subjects(minutes=61) == [STUCK]


def test_a_waiting_recovery_is_held_and_not_lost(post, backfill):
    find(backfill)
    post.run(minutes=1)
    resolve(backfill)
    fail_a_try(post, minutes=2)
    silence()
    assert post.run(minutes=3) + post.run(minutes=4) == []
    assert post.subjects(minutes=61) + post.subjects(minutes=62) == [RESOLVED]


def test_a_withheld_reminder_does_not_cost_the_recovery(post, backfill, settings):
    settings.BACKFILLWATCH_ALERT_REMINDER = 60
    find(backfill)
    post.run(minutes=1)
    fail_a_try(post, minutes=3)
    silence()
    assert post.run(minutes=4) == []
    resolve(backfill)
    assert post.subjects(minutes=61) == [RESOLVED]


def test_a_waiting_summary_reaches_only_the_launcher(post, fake):
    make_user("viewer", name="admin", email="launcher@example.com")
    subscribe(least_severity="info")
    fake.run_to(fake.launch(), "success")
    fail_a_try(post, minutes=1)
    silence()
    assert [message["To"] for message in post.run(minutes=2)] == ["launcher@example.com"]
    assert Mail.objects.get(recipient="ada@example.com").error == "The silence “Known” covered it."


def test_send_again_says_that_a_silence_is_in_the_way(post, backfill, admin_client):
    find(backfill)
    post.run(minutes=1)
    silence()
    assert "The silence “Known” covered it." in send_again(admin_client) and post.run(minutes=2) == []


def test_mail_of_an_older_release_is_silenced_by_its_tellings_or_else_sent(post, backfill):
    find(backfill)
    post.run(minutes=1)
    resolve(backfill)
    find(running_backfill("stock"))
    fail_a_try(post, minutes=2)
    Mail.objects.update(alert_ids=[], purpose="alert")
    silence()

    assert post.subjects(minutes=3) == [RESOLVED]
    assert post.subjects(minutes=61) == ["[production] stock #2: Stuck"]
