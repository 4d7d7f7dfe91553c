from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from backfills import actions
from backfills.errors import PlainError
from backfills.models import Action, Backfill, Dag, Deployment, Plan, Silence, Subscription, Webhook
from scheduler.connecting import Connection, connect
from scheduler.loops import act, prune, release
from tests.support.alerting import running_backfill, subscribe
from tests.support.pages import page, words

pytestmark = pytest.mark.both_databases


@pytest.fixture(params=[0, 2000], ids=["large", "small"])
def busy(request, fake, monkeypatch):
    """With a launch that is done, an ordered backfill under way, and a pause that it has yet to take in."""
    monkeypatch.setattr(prune, "FEW_ROWS", request.param)
    fake.control(fake.launch(mode="ordered", max_active_runs="1", note="<b>why</b>"), "pause")
    return fake


def remove(client, deployment):
    return words(client.post(f"/deployments/{deployment.pk}/remove/", follow=True).text)


def run_the_prune_loop():
    for pk in prune.due_ids():
        prune.step(pk)


def add_audience(deployment, name):
    Subscription.objects.create(
        user=User.objects.create(username=f"{name}-user"), address=f"{name}@b.c", deployment=deployment
    )
    Webhook.objects.create(name=f"{name}-hook", deployment=deployment)
    until = timezone.now() + timedelta(days=1)
    Silence.objects.create(
        reason=f"{name}-reason", created_by=f"{name}-author", expires_at=until, deployment=deployment
    )


def test_all_that_goes_is_listed_and_nothing_widens(busy, admin_client):
    add_audience(busy.deployment, "ours")
    add_audience(running_backfill(deployment="staging").deployment, "theirs")
    subscribe("everything@example.com")

    shown = words(page(admin_client, f"/deployments/{busy.deployment.pk}/remove/"))
    remove(admin_client, busy.deployment)

    for told in ("ours@b.c (user ours-user)", "ours-hook", "ours-author", "ours-reason", "1 backfill, 1 run, 1 DAG"):
        assert told in shown
    assert "releases no more runs" in shown and "Pause: orders, requested by admin" in shown and "2 actions" in shown
    assert "theirs" not in shown and "everything@" not in shown
    assert sorted(map(str, Subscription.objects.all())) == ["everything@example.com", "theirs@b.c"]
    assert (Webhook.objects.get().name, Silence.objects.get().reason) == ("theirs-hook", "theirs-reason")


def test_the_audit_log_stays_readable(busy, admin_client, api):
    launch, pause = Action.objects.order_by("pk")
    number = launch.backfill.number
    remove(admin_client, busy.deployment)
    run_the_prune_loop()

    assert not any(model.objects.exists() for model in (Deployment, Dag, Backfill, Plan))
    listed = words(page(admin_client, "/activity/", q="ORD", deployment="production"))
    assert listed.count(f"orders {number} · production (removed)") == 2
    html = page(admin_client, f"/activity/{launch.pk}/", launching="")
    assert f"Launch: orders {number}" in html and "2025-01-05" in html and "&lt;b&gt;why" in html
    ended, done = api.get("/actions?deployment=production")["items"]
    assert (done["state"], done["message"], done["backfill"], done["plan"]) == ("done", launch.message, None, None)
    assert (ended["deployment"], ended["dag_id"], ended["is_of_removed_deployment"]) == ("production", "orders", True)
    assert ended["state"] == "failed" and "production was removed by admin before this had finished" in ended["message"]
    for url, query in (("", {"q": "orders"}), (f"{pause.pk}/change/", {})):
        shown = words(page(admin_client, f"/admin/backfills/action/{url}", **query))
        assert shown.count("production") >= 2 and "orders" in shown


def test_nothing_works_on_it_and_its_name_is_free(busy, admin_client, api):
    pause, writes, pk = Action.objects.latest("pk"), list(busy.airflow.writes), busy.deployment.pk
    remove(admin_client, busy.deployment)

    assert act.due_ids() == release.due_ids() == [] and busy.airflow.writes == writes
    assert admin_client.get(f"/deployments/{pk}/").status_code == 404
    assert "Edit" not in page(admin_client, "/deployments/")
    assert admin_client.post(f"/activity/{pause.pk}/answer/", {"go_on": ""}).status_code == 302
    api.post(f"/actions/{pause.pk}/answer", {"go_on": True}, expect=409)
    for backfill in Backfill.objects.all():
        with pytest.raises(PlainError):
            busy.control(backfill, "cancel")
        with pytest.raises(PlainError, match="being removed"):
            actions.request_plan(backfill.deployment, {}, user="admin")
        with pytest.raises(PlainError, match="being removed"):
            connect(Connection(backfill.deployment.name, busy.database.url))

    again = connect(Connection("production", busy.database.url))
    run_the_prune_loop()
    assert list(Deployment.objects.all()) == [again] and not again.actions.exists()


def test_sending_the_form_twice_spares_a_new_deployment_of_that_name(busy, admin_client):
    remove(admin_client, busy.deployment)
    again = connect(Connection("production", busy.database.url))
    before = list(Action.objects.values())

    assert "already been removed" in remove(admin_client, busy.deployment)
    prune.remove(busy.deployment)

    assert Deployment.objects.get(name="production") == again and list(Action.objects.values()) == before


def test_its_actions_still_expire(busy, admin_client, settings):
    settings.BACKFILLWATCH_AUDIT_DAYS = 10
    remove(admin_client, busy.deployment)

    for days, left in ((9, 2), (11, 0)):
        prune.prune_now(timezone.now() + timedelta(days=days))
        assert Action.objects.count() == left
