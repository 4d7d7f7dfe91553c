"""A webhook or address that failed, and works again."""

import pytest

from backfills.models import Mail, Webhook
from tests.support.alerting import acknowledge, find, resolve, running_backfill, subscribe
from tests.support.pages import page
from tests.support.smtp import WebServer

pytestmark = pytest.mark.both_databases

STUCK = "[production] orders #1: Stuck"


@pytest.fixture
def web(db):
    with WebServer() as server:
        Webhook.objects.create(name="team", url=server.url)
        yield server


def posted(post, web, minutes):
    web.received.clear()
    for minute in (minutes, minutes + 1, minutes + 2):
        post.run(minutes=minute)
    return [each["text"].splitlines()[0] for each in web.received]


def has_banner(client):
    return "could not be delivered" in page(client, "/alerts/")


def save(client, url=""):
    fields = {"name": "team", "least_severity": "warning", "new_url": url}
    assert client.post(f"/admin/backfills/webhook/{Webhook.objects.get().pk}/change/", fields).status_code == 302


def send_test(client):
    client.post("/admin/backfills/webhook/", {"action": "send_test", "_selected_action": Webhook.objects.get().pk})


@pytest.mark.parametrize("by_test", [False, True])
def test_a_mended_webhook_gets_what_is_still_open_and_loses_its_banner(post, web, admin_client, by_test):
    orders, over, known = map(running_backfill, ("orders", "over", "known"))
    *_, finding = (find(backfill, severity="warning") for backfill in (orders, over, known))
    web.status = 404
    assert len(posted(post, web, 1)) == 3
    resolve(over)
    acknowledge(finding)
    save(admin_client)
    assert posted(post, web, 5) == [] and has_banner(admin_client)

    web.status = 200
    send_test(admin_client) if by_test else save(admin_client, web.url + "/new")

    assert posted(post, web, 10) == ["Test from backfillwatch"] * by_test + [STUCK]
    assert not has_banner(admin_client) and Mail.objects.filter(state="failed").count() == 3
    resolve(orders)
    assert posted(post, web, 15) == ["[production] Resolved: orders #1: Stuck"]


def test_a_new_url_that_fails_too_is_tried_once_and_brings_the_banner_back(post, web, admin_client):
    find(running_backfill())
    web.status = 404
    posted(post, web, 1)
    save(admin_client, web.url + "/new")
    assert posted(post, web, 5) == [STUCK] and "1 mail could not be delivered" in page(admin_client, "/alerts/")


def test_a_mended_webhook_gets_the_recovery_that_it_missed(post, web, admin_client):
    backfill = running_backfill()
    find(backfill)
    posted(post, web, 1)
    resolve(backfill)
    web.status = 404
    posted(post, web, 5)
    web.status = 200
    save(admin_client, web.url)
    assert posted(post, web, 10) == ["[production] Resolved: orders #1: Stuck"]


def test_a_removed_webhook_leaves_no_banner(post, web, admin_client):
    find(running_backfill())
    web.status = 404
    posted(post, web, 1)
    assert has_banner(admin_client)
    Webhook.objects.all().delete()
    assert not has_banner(admin_client)


def test_an_address_that_takes_mail_again_catches_up_too(post, admin_client):
    subscribe()
    find(running_backfill(), severity="warning")
    post.server.refusals = {"ada@example.com": "550 No such user"}
    post.run(minutes=1)
    post.server.refusals = {}
    find(running_backfill("stock"))
    assert post.subjects(minutes=2) + post.subjects(minutes=3) == ["[production] stock #2: Stuck", STUCK]
    assert not has_banner(admin_client)
