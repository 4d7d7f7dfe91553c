"""Alerts through Apprise, to servers on loopback."""

import pytest
from apprise.plugins import opsgenie, pagerduty

from backfills.models import Mail, Webhook
from scheduler.loops.notify.channels import apprise
from tests.support.alerting import find, running_backfill
from tests.support.smtp import WebServer


@pytest.fixture
def web(post, monkeypatch):
    with WebServer() as server:
        server.answer = b'{"requestId": "1"}'  # Opsgenie's.
        for regions in (pagerduty.PAGERDUTY_API_LOOKUP, opsgenie.OPSGENIE_API_LOOKUP):
            for region in regions:
                monkeypatch.setitem(regions, region, server.url)
        yield server


def alert(web, url="json://127.0.0.1:{port}/s3cret"):
    Webhook.objects.create(name="pager", url=url.format(port=web.server_port))
    find(running_backfill(), "Runs are <b>stranded</b>")


@pytest.mark.parametrize(
    ("url", "field", "severity"),
    [
        ("json://127.0.0.1:{port}/s3cret", "title", "'type': 'failure'"),
        ("pagerduty://s3cret@key", "payload", "'severity': 'critical'"),
        ("opsgenie://s3cret", "message", "'priority'"),
    ],
)
def test_a_service_gets_each_alert_once(web, post, url, field, severity):
    alert(web, url)
    for minutes in (5, 6):
        post.run(minutes=minutes)

    (received,) = web.received
    assert "Runs are <b>stranded</b>" in str(received[field]) and severity in str(received)
    assert Mail.objects.get().state == "sent"


@pytest.mark.parametrize(("status", "state"), [(503, "pending"), (429, "pending"), (403, "failed")])
def test_a_failure_is_retried_unless_it_is_a_refusal_and_tells_no_secret(web, post, caplog, status, state):
    alert(web)
    web.status = status
    post.run(minutes=5)

    mail = Mail.objects.get()
    assert (mail.state, f"answered {status}" in mail.error) == (state, True)
    assert "s3cret" not in mail.error + caplog.text + Webhook.objects.get().sealed_url

    web.status = 200
    post.run(minutes=6)
    assert (Mail.objects.get(pk=mail.pk).state == "sent") == (state == "pending")


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("workflows://example.com/{0}/{0}".format("a" * 32), ""),
        ("syslog://", "switched off"),
        (" DBUS://", "switched off"),
        ("workflows://example.com/{0}/{0}?%74emplate=card.json".format("a" * 32), "may not name a file"),
        ("nosuchservice://s3cret", "cannot use that address"),
    ],
)
def test_addresses(url, said):
    refusal = apprise.refusal(url)
    assert said in refusal and bool(said) == bool(refusal) and "s3cret" not in refusal


def test_only_an_admin_sets_an_address_and_it_is_never_shown(client_as):
    url, typed = "/admin/backfills/webhook/add/", {"name": "pager", "least_severity": "critical"}
    assert client_as("operator").post(url, typed | {"new_url": "opsgenie://s3cret"}).status_code == 403
    assert "switched off" in client_as("admin").post(url, typed | {"new_url": "syslog://"}).text

    client_as("admin").post(url, typed | {"new_url": "opsgenie://s3cret"})

    hook = Webhook.objects.get()
    assert hook.channel == "apprise"
    assert "s3cret" not in client_as("admin").get(f"/admin/backfills/webhook/{hook.pk}/change/").text
