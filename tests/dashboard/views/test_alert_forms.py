"""The forms of alerts: each is safe to send twice, and none confirms a pattern that matches no DAG."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test import Client
from django.utils import timezone

from backfills.models import Mail, Silence, Subscription, Webhook
from dashboard import cli
from tests.support.alerting import running_backfill, subscribe
from tests.support.pages import page

SILENCE = {"reason": "Upgrade", "hours": 4}
ADMINS_SILENCE = {"reason": "Upgrade", "expires_at_0": "2100-01-01", "expires_at_1": "10:00"}
SUBSCRIPTION = {"address": "Ada@example.com", "least_severity": "warning"}
WEBHOOK = {"name": "team", "least_severity": "warning", "new_url": "http://127.0.0.1:1/hook"}
SILENCES = [("/alerts/silences/new/", SILENCE), ("/admin/backfills/silence/add/", ADMINS_SILENCE)]
INTERESTS = [
    ("/alerts/", SUBSCRIPTION, Subscription),
    ("/admin/backfills/subscription/add/", SUBSCRIPTION, Subscription),
    ("/admin/backfills/webhook/add/", WEBHOOK, Webhook),
]
FORMS = [*((*each, Silence) for each in SILENCES), *INTERESTS, ("/alerts/test/", {}, Mail)]


@pytest.mark.both_databases
@pytest.mark.parametrize(("url", "fields", "model"), FORMS)
def test_a_form_sent_several_times_at_once_makes_one_row(transactional_db, url, fields, model):
    def send(client):
        try:
            together.wait()
            return client.post(url, fields).status_code
        finally:
            connection.close()

    admin, clients, together = User.objects.create_superuser("root", "root@example.com"), [], Barrier(4)
    for _ in range(together.parties):
        clients.append(Client())
        clients[-1].force_login(admin)
    with ThreadPoolExecutor(together.parties) as pool:
        statuses = set(pool.map(send, clients))

    assert statuses <= {200, 302} and model.objects.count() == 1


def test_the_same_silence_is_lengthened_never_shortened_and_made_anew_once_over(admin_client):
    def silence(**changed):
        return admin_client.post("/alerts/silences/new/", SILENCE | changed, follow=True).text

    silence()
    assert "You have that silence already. It lasts until <time" in silence(hours=24)
    silence(hours=1)
    assert Silence.objects.get().expires_at > timezone.now() + timedelta(hours=23)

    for _ in range(2):
        assert admin_client.post(f"/alerts/silences/{Silence.objects.get().pk}/end/").status_code == 302
    assert "Silenced for 4 hours" in silence()
    silence(kinds=["stalled"])
    silence(reason="Another")
    assert Silence.objects.in_force(timezone.now()).count() == 3


def test_removing_a_subscription_twice(admin_client, admin_user):
    url = f"/alerts/subscriptions/{subscribe(user=admin_user).pk}/remove/"
    assert "Removed the subscription" in admin_client.post(url, follow=True).text
    assert "gone already" in admin_client.post(url, follow=True).text


def test_a_test_that_goes_out_between_two_clicks_is_not_sent_twice(admin_client, post, time_machine):
    time_machine.move_to(timezone.now(), tick=False)
    received = []
    for _ in range(2):
        admin_client.post("/alerts/test/")
        received += post.run()
    assert len(received) == 1

    for _ in range(2):
        admin_client.post("/admin/backfills/mail/", {"action": "resend", "_selected_action": Mail.objects.get().pk})
        received += post.run()
    assert len(received) == 2


def test_a_test_that_failed_can_be_repeated_at_once(admin_client, post):
    post.server.refusals = {"admin@example.com": "550 No such user"}
    admin_client.post("/alerts/test/")
    post.run()
    post.server.refusals = {}
    admin_client.post("/alerts/test/")
    assert len(post.run()) == 1


@pytest.fixture
def dags(db):
    running_backfill("stock", "staging")
    return running_backfill("orders").deployment


@pytest.mark.parametrize(("url", "fields"), SILENCES)
@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("orders, stock", "one pattern, not a list"),
        ("Orders*", "Letter case counts: there is orders."),
        ("order", "a whole DAG id"),
        ("stock", "matches no DAG of production."),
    ],
)
def test_a_silence_that_matches_no_dag_is_refused(admin_client, dags, url, fields, pattern, cause):
    answer = admin_client.post(url, fields | {"dag_pattern": pattern, "deployment": dags.pk}).text
    assert cause in answer and 'value="Upgrade"' in answer and not Silence.objects.exists()

    admin_client.post(url, fields | {"dag_pattern": "[o,s]*"})
    assert Silence.objects.exists()


@pytest.mark.parametrize(("url", "fields", "model"), INTERESTS)
@pytest.mark.parametrize(("pattern", "is_warned_of"), [("Orders", True), ("ord*", False)])
def test_a_subscription_or_webhook_may_await_its_dag(admin_client, dags, url, fields, model, pattern, is_warned_of):
    answer = admin_client.post(url, fields | {"dag_pattern": pattern}, follow=True)
    said = " ".join(map(str, answer.context["messages"]))
    assert ("matches no DAG" in said) == is_warned_of and model.objects.get().dag_pattern == pattern


def test_a_stored_pattern_that_matches_nothing_is_marked_and_can_still_be_edited(admin_client, dags):
    stored = Silence.objects.create(dag_pattern="a,b", reason="Old", expires_at=timezone.now() + timedelta(hours=1))
    subscribe("admin@example.com", dag_pattern="Stock")
    shown = page(admin_client, "/alerts/")
    assert "“a,b” matches no DAG" in shown and "“Stock” matches no DAG" in shown

    admin_client.post(f"/admin/backfills/silence/{stored.pk}/change/", ADMINS_SILENCE | {"dag_pattern": "a,b"})
    assert Silence.objects.get().reason == "Upgrade"


def test_the_subscribe_command_warns_and_still_succeeds(db, capsys):
    def warning(pattern):
        assert cli.main(["subscribe", "ada@example.com", "--dag", pattern]) == 0
        return capsys.readouterr().err

    assert "No DAG has been read yet" in warning("orders")
    running_backfill("orders").deployment.dags.update(is_stale=False)
    assert warning("orders") == "" and "not a list" in warning("orders,stock")
    assert Subscription.objects.count() == 2
