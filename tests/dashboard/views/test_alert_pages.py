"""My alerts, the outbox, unsubscribing, and their admin pages."""

import runpy
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from backfills.alerts import recipients
from backfills.errors import PlainError
from backfills.models import Mail, OptOut, Silence, Subscription, Webhook
from dashboard import cli
from dashboard.config import mail_settings
from tests.support.alerting import SITE, find, running_backfill, subscribe
from tests.support.pages import page, words
from tests.support.smtp import WebServer, body


def test_subscribing_testing_and_removing(admin_client, post):
    choices = {"address": "Ada@example.com", "least_severity": "critical", "kinds": ["stranded_runs"]}
    for _ in range(2):
        admin_client.post("/alerts/", {**choices, "dag_pattern": "<i>*"})
    shown = page(admin_client, "/alerts/")
    assert "Critical only · Stranded runs · &lt;i&gt;* · every deployment" in shown and "not being sent" not in shown

    admin_client.post("/alerts/test/")
    assert [message["To"] for message in post.run()] == ["admin@example.com", "ada@example.com"]

    admin_client.post(f"/alerts/subscriptions/{Subscription.objects.get().pk}/remove/")
    assert not Subscription.objects.exists()


@pytest.mark.parametrize(
    ("typed", "error"),
    [({"address": "ada"}, "valid email"), ({}, "account has no address"), ({"kinds": "other"}, "valid choice")],
)
def test_a_bad_subscription_is_refused(admin_client, typed, error):
    User.objects.update(email="")
    assert error in admin_client.post("/alerts/", {"least_severity": "info", **typed}).text
    assert not Subscription.objects.exists()


def test_the_subscribe_command(db, capsys):
    assert [cli.main(["subscribe", address]) for address in ("Ada@example.com", "ada@example.com")] == [0, 0]
    assert "already subscribed" in capsys.readouterr().out
    assert Subscription.objects.values_list("address", "least_severity").get() == ("ada@example.com", "warning")

    for wrong in ("ada", ""):
        assert cli.main(["subscribe", wrong]) == 2
        assert "not an email address" in capsys.readouterr().err
    assert cli.main(["subscribe", "ada@example.com", "--remove"]) == 0
    assert not Subscription.objects.exists()


def test_only_ones_own_subscription_can_be_removed(admin_client):
    theirs = subscribe(user=User.objects.create(username="ada"))
    assert admin_client.post(f"/alerts/subscriptions/{theirs.pk}/remove/").status_code == 404


def test_kept_mail_is_readable_and_said_not_to_be_sent(admin_client, post, settings):
    settings.EMAIL_HOST = ""
    subscribe()
    find(running_backfill(), "<script>")
    post.run(minutes=1)

    for url in ("/alerts/", "/alerts/mail/"):
        assert "Mail is not being sent" in page(admin_client, url)
    assert "Kept, not sent ada@example.com" in words(page(admin_client, "/alerts/mail/", state="kept"))
    assert "No mail is in that state" in page(admin_client, "/alerts/mail/", state="sent")
    shown = page(admin_client, f"/alerts/mail/{Mail.objects.get().pk}/")
    assert "The evidence." in shown and "&lt;script&gt;" in shown and "<script>" not in shown


def test_a_failure_is_visible_and_can_be_sent_again(admin_client, post):
    post.server.refusals = {"admin@example.com": "550 No such user"}
    admin_client.post("/alerts/test/")
    post.run()
    assert "550: No such user" in page(admin_client, "/alerts/")
    mail = Mail.objects.get()
    assert "Read it" in page(admin_client, f"/admin/backfills/mail/{mail.pk}/change/")

    post.server.refusals = {}
    admin_client.post("/admin/backfills/mail/", {"action": "resend", "_selected_action": mail.pk})

    assert post.subjects() == ["Test from backfillwatch"]
    assert "could not be delivered" not in page(admin_client, "/alerts/")


def test_a_silence_has_an_author_a_reason_and_an_end(admin_client):
    assert "This field is required" in admin_client.post("/alerts/silences/new/", {"hours": 4}).text
    admin_client.post("/alerts/silences/new/", {"hours": 4, "reason": "Upgrade"})
    silence = Silence.objects.get()
    assert abs(silence.expires_at - timezone.now() - timedelta(hours=4)) < timedelta(minutes=1)
    assert "UpgradeEvery kind · every DAG · every deploymentBy admin, until" in words(page(admin_client, "/alerts/"))

    admin_client.post(f"/alerts/silences/{silence.pk}/end/")
    assert "Nothing is silenced" in page(admin_client, "/alerts/")


def test_unsubscribing_needs_the_signature_and_a_post_but_no_login(admin_client, post):
    subscribe("admin@example.com")
    subscribe("", user=User.objects.get())
    other = subscribe("other@example.com")
    admin_client.post("/alerts/test/")
    (message,) = post.run()
    Mail.objects.update(created_at=timezone.now() - timedelta(minutes=1))
    link = message["List-Unsubscribe"].strip().strip("<>")
    assert link in body(message) and message["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"
    path, stranger = link.removeprefix(SITE), Client(enforce_csrf_checks=True)
    admin_client.post("/alerts/test/")

    assert "Stop all alert mail to admin@example.com?" in words(page(stranger, path))
    assert stranger.post(path[:-2] + "/").status_code == 404
    assert Subscription.objects.count() == 3
    assert "Unsubscribed" in stranger.post(path, {"List-Unsubscribe": "One-Click"}).text
    assert list(Subscription.objects.all()) == [other] and post.run() == []

    admin_client.post("/alerts/", {"least_severity": "warning"})
    assert not OptOut.objects.exists()


def test_only_its_owner_or_an_admin_undoes_an_unsubscribe(client_as, client, post):
    viewer, choices = client_as("viewer"), {"least_severity": "warning"}
    viewer.post("/alerts/", choices)
    recipients.unsubscribe("ada@example.com")

    assert "has unsubscribed" in viewer.post("/alerts/", {"address": "Ada@example.com", **choices}).text
    User.objects.update(email="ada@example.com")
    assert "has unsubscribed" in viewer.post("/alerts/", choices).text
    viewer.post("/alerts/test/")
    find(running_backfill())
    assert post.run(minutes=1) == []

    link = f"/alerts/unsubscribe/{recipients.unsubscribe_token('ada@example.com')}/"
    assert "Allow alerts again" in page(client, link)
    client.post(link, {"undo": ""})
    assert [message["To"] for message in post.run(minutes=2)] == ["ada@example.com"]


def test_an_address_gets_only_a_few_test_mails_an_hour(client_as, post):
    viewer, received = client_as("viewer"), []
    for _ in range(5):
        answer = viewer.post("/alerts/test/", follow=True)
        received += post.run()
        Mail.objects.update(created_at=timezone.now() - timedelta(minutes=1))
    assert len(received) == 3 and "3 test mails in the last hour" in answer.text

    Mail.objects.update(created_at=timezone.now() - timedelta(minutes=61))
    viewer.post("/alerts/test/")
    assert len(post.run()) == 1


def test_a_plan_says_who_will_be_mailed(admin_client, fake, post, settings, capsys):
    def shown():
        return words(page(admin_client, f"/plans/{plan.pk}/"))

    def printed():
        cli.main(["create", "production", "orders", "--from", "2025-01-01", "--to", "2025-01-02", "--dry-run"])
        return capsys.readouterr().out

    plan = fake.plan()
    subscribe("other@example.com", dag_pattern="stock", least_severity="info")
    assert "When it ends, mail goes to admin@example.com." in shown()
    User.objects.update(email="")
    assert "Nobody will be mailed when it ends. To hear, subscribe in My alerts" in shown()
    assert "Nobody will be mailed when it ends. To hear, run: backfillwatch subscribe" in printed()

    subscribe()
    assert "Nobody will be mailed if it succeeds. If it fails, mail goes to ada@example.com." in shown()
    subscribe("all@example.com", least_severity="info")
    assert "When it ends, mail goes to all@example.com. If it fails, also to ada@example.com.\n" in printed()
    settings.EMAIL_HOST = ""
    assert "EMAIL_URL is not set" in shown() and "EMAIL_URL is not set" in printed()


def test_a_webhooks_url_is_write_only(admin_client, post):
    fields = {"name": "team", "least_severity": "warning"}
    with WebServer() as web:
        for url in ("", "ftp://127.0.0.1/s3cret"):
            refused = admin_client.post("/admin/backfills/webhook/add/", {**fields, "new_url": url})
            assert refused.status_code == 200 and "s3cret" not in refused.text
        admin_client.post("/admin/backfills/webhook/add/", {**fields, "new_url": web.url})
        webhook = Webhook.objects.get()
        edit = f"/admin/backfills/webhook/{webhook.pk}/change/"
        assert "s3cret" not in page(admin_client, edit) + str(Webhook.objects.values().get())
        assert admin_client.post(edit, {**fields, "name": "renamed"}).status_code == 302

        admin_client.post("/admin/backfills/webhook/", {"action": "send_test", "_selected_action": webhook.pk})
        post.run()

    assert web.received[0]["text"].startswith("Test from backfillwatch")


def test_an_admin_adds_subscriptions_and_silences(admin_client):
    add = "/admin/backfills/subscription/add/"
    assert "Give a user, an address, or both" in admin_client.post(add, {"least_severity": "info"}).text
    admin_client.post(add, {"least_severity": "info", "address": "Ada@example.com", "kinds": ["backfill_ended"]})
    assert Subscription.objects.values_list("address", "kinds").get() == ("ada@example.com", ["backfill_ended"])
    expiry = {"expires_at_0": "2030-01-01", "expires_at_1": "10:00"}
    admin_client.post("/admin/backfills/silence/add/", {"reason": "Upgrade", **expiry})
    assert Silence.objects.get().created_by == "admin"


@pytest.mark.parametrize("model", ["subscription", "silence", "webhook", "mail"])
def test_admin_lists_cost_the_same_however_long(admin_client, model):
    def queries_with_one_more(name):
        deployment = running_backfill(deployment=name).deployment
        subscribe("", user=User.objects.create(username=name), deployment=deployment)
        Silence.objects.create(deployment=deployment, reason=name, expires_at=timezone.now())
        Mail.objects.create(webhook=Webhook.objects.create(name=name, deployment=deployment), content={})
        with CaptureQueriesContext(connection) as queries:
            assert name in page(admin_client, f"/admin/backfills/{model}/", q="row")
        return len(queries)

    queries_with_one_more("row1")
    assert queries_with_one_more("row2") == queries_with_one_more("row3")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("", ("", 25, "", "", False, False)),
        ("smtp://mail:2525", ("mail", 2525, "", "", False, False)),
        ("smtp+tls://a%40b:p%2Fw@mail", ("mail", 587, "a@b", "p/w", True, False)),
        ("smtps://mail", ("mail", 465, "", "", False, True)),
    ],
)
def test_email_url(monkeypatch, url, expected):
    monkeypatch.setenv("EMAIL_URL", url)
    read = runpy.run_path(mail_settings.__file__)
    names = ("HOST", "PORT", "HOST_USER", "HOST_PASSWORD", "USE_TLS", "USE_SSL")
    assert tuple(read[f"EMAIL_{name}"] for name in names) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EMAIL_URL", "http://user:hunter2@mail"),
        ("EMAIL_URL", "smtp://user:hunter2@mail:port"),
        ("EMAIL_URL", "smtp://user:hunter2@mail?tls=true"),
        ("EMAIL_FROM", "nobody"),
        ("BACKFILLWATCH_ALERT_GRACE", "-1"),
        ("BACKFILLWATCH_HEARTBEAT_URL", "hunter2"),
    ],
)
def test_a_bad_setting_is_named_without_its_secret(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(PlainError, match=name) as raised:
        runpy.run_path(mail_settings.__file__)
    assert "hunter2" not in str(raised.value)
