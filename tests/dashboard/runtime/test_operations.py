"""Metrics, readiness, the banner, and running behind TLS."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import OperationalError
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from backfills.models import BackfillRun, Deployment, Mail
from dashboard.runtime import liveness
from tests.support.pages import page

BANNER = "The loops have stopped"

pytestmark = [pytest.mark.django_db, pytest.mark.both_databases]


def ago(seconds):
    return timezone.now() - timedelta(seconds=seconds)


def gauge(api, name, **labels):
    families = {each.name: each for each in text_string_to_metric_families(page(api.client, "/metrics"))}
    values = [s.value for s in families[f"backfillwatch_{name}"].samples if labels.items() <= s.labels.items()]
    assert values
    return sum(values)


def test_metrics_agree_with_the_database(api, restore):
    restore("af332_2_open")
    Deployment.objects.update(mirrored_at=ago(100))
    Mail.objects.bulk_create(Mail(content={}, state=state) for state in ("pending", "pending", "sent"))

    assert gauge(api, "findings", deployment="production") == 14
    assert gauge(api, "findings", kind="ordered_stopped") == 0
    assert gauge(api, "backfills", status="stranded") == 2
    assert gauge(api, "runs", state="queued") == BackfillRun.objects.filter(outcome="queued").count() > 0
    assert 100 <= gauge(api, "mirror_age_seconds") < 200
    assert gauge(api, "outbox_depth") == 2
    assert gauge(api, "loops_up") == 0


def test_dead_loops_fail_readiness_and_show_on_every_kind_of_page(admin_client, client):
    urls = ("/findings/", "/deployments/new/", "/account/", "/admin/", "/loops/")
    liveness.note("tick", ago(1))
    assert client.get("/readyz").json() == {"ready": True, "problem": None}
    assert not any(BANNER in page(admin_client, url) for url in urls)

    liveness.note("tick", ago(300))

    assert (client.get("/readyz").status_code, client.get("/healthz").status_code) == (503, 200)
    assert all(BANNER in page(admin_client, url) for url in urls)


def test_loops_that_are_starting_are_not_ready_and_raise_no_alarm(admin_client):
    liveness.note_start()
    assert admin_client.get("/readyz").status_code == 503
    assert BANNER not in page(admin_client, "/loops/")
    assert not liveness.loops(timezone.now() + timedelta(minutes=2)).is_starting


@pytest.mark.parametrize(
    ("crashes", "is_dead"), [([45, 25, 5], True), ([5], False), ([3600, 5], False), ([85, 65, 45], False)]
)
def test_a_loop_is_dead_while_it_keeps_crashing_on_one_row_though_others_succeed(monkeypatch, crashes, is_dead):
    for moment in map(ago, crashes):
        with monkeypatch.context() as patch:
            patch.setattr(liveness, "_noted", {})
            patch.setattr(timezone, "now", lambda moment=moment: moment)
            liveness.after_task(SimpleNamespace(name="release"), "FAILURE", args=[7])
            liveness.after_task(SimpleNamespace(name="release"), "SUCCESS", args=[8])
    liveness.note("tick", ago(0))
    assert ("release 7" in liveness.loops(timezone.now()).problem) == is_dead


def test_a_busy_task_is_noted_only_now_and_then(monkeypatch, django_assert_num_queries):
    monkeypatch.setattr(liveness, "_noted", {})
    liveness.after_task(SimpleNamespace(name="tick"), "SUCCESS")
    with django_assert_num_queries(0):
        liveness.after_task(SimpleNamespace(name="tick"), "SUCCESS")


def test_a_lost_database_fails_readiness(client, monkeypatch):
    def lost(now):
        raise OperationalError("password authentication failed")

    monkeypatch.setattr(liveness, "loops", lost)
    response = client.get("/readyz")
    assert response.status_code == 503 and b"password" not in response.content


BEHIND_TLS = """
from django.core.management import call_command
from django.test import Client
call_command("check", deploy=True, fail_level="WARNING")
client = Client(headers={"Host": "localhost"})
print(client.get("/healthz").status_code, client.get("/login/")["Location"])
proxied = client.get("/login/", headers={"X-Forwarded-Proto": "https"})
print(proxied.cookies["backfillwatch_csrf"]["secure"], proxied["Strict-Transport-Security"])
"""


def test_an_https_address_hardens_the_site(product):
    shown = product.succeed("manage", "shell", "-v0", "-c", BEHIND_TLS, BACKFILLWATCH_URL="https://localhost:8443")
    assert shown.splitlines() == [
        "System check identified no issues (1 silenced).",
        "200 https://localhost:8443/login/",
        "True max-age=2592000; includeSubDomains",
    ]
