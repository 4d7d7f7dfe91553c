"""Tabs that are open on one backfill share each drawing of it."""

import gzip

from django.core.cache import cache
from django.test import Client

from dashboard.views import backfill as view
from tests.support.people import make_user

POLL = {"X-Revision": "old", "Accept-Encoding": "gzip"}


def test_readers_of_one_role_and_zone_share_a_drawing_without_a_secret(fake, client_as, monkeypatch):
    fake.failing = None  # The backfill stays under way, and so can be paused.
    backfill, drawn, context = fake.launch(), [], view._context
    monkeypatch.setattr(view, "_context", lambda *given: drawn.append(1) or context(*given))
    operator, viewer, colleague = client_as("operator"), client_as("viewer"), Client()
    colleague.force_login(make_user("operator", name="colleague"))

    def poll(client):
        return gzip.decompress(client.get(f"/backfills/{backfill.pk}/", headers=POLL).content).decode()

    assert poll(operator) == poll(colleague) and len(drawn) == 1
    assert 'name="csrfmiddlewaretoken" value="from-the-cookie"' in poll(colleague)
    assert "<form" not in poll(viewer)
    colleague.cookies["backfillwatch_zone"] = "Asia/Seoul"
    assert poll(colleague) != poll(operator)
    backfill.mark_changed()
    assert poll(operator) and len(drawn) == 4


def test_drawings_push_nothing_else_out_of_the_cache(fake, admin_client):
    backfill = fake.launch()
    cache.set("password-resets", 1)
    for _ in range(25):
        backfill.mark_changed()
        admin_client.get(f"/backfills/{backfill.pk}/", headers=POLL)
    assert cache.get("password-resets") == 1
