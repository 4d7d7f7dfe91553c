from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from backfills.models import Backfill, Deployment
from tests.support.pages import page, words

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("rate", "seconds", "told"),
    [
        (1340.2, (600, 1200, 1800), "Ends 12:10 to 12:30 about 20 min left Throughput 1,340 runs an hour"),
        (2.54, (10, 20, 30), "Ends 12:00 about 20 s left Throughput 2.5 runs an hour"),
        (0.04, (600, 1200, 86_400), "Ends 12:10 to 2030-01-02 12:00 about 20 min left Throughput 0.04 runs an hour"),
        (6, (-600, -300, 600), "Ends 11:50 to 12:10 any moment now"),
        (6, (-600, -300, -60), "Ends overdue: was expected by 11:59"),
    ],
)
def test_a_backfill_says_when_it_ends(client, admin_user, restore, rate, seconds, told):
    restore("af332_2_open")
    backfill = Backfill.objects.filter(status="running").first()
    times = [(NOON + timedelta(seconds=each)).isoformat() for each in seconds]
    Backfill.objects.update(stored_wait=None, stored_forecast=[rate, *times, False])
    Deployment.objects.update(mirrored_at=NOON, clock_offset=timedelta())

    with time_machine.travel(NOON, tick=False):
        client.force_login(admin_user)
        html = page(client, f"/backfills/{backfill.pk}/")

    assert told in words(html.replace("<dd>", " "))


def test_the_overview_says_when_they_end_above_what_needs_attention(client, admin_user, restore):
    restore("af332_2_open")
    Backfill.objects.update(stored_wait=None, stored_forecast=None)
    Deployment.objects.update(mirrored_at=NOON, clock_offset=timedelta())
    first, second = Backfill.objects.filter(status="running")[:2]

    def top(**query):
        return words(page(client, "/", **query)).partition("Needs attention")[0]

    with time_machine.travel(NOON, tick=False):
        client.force_login(admin_user)
        assert "with no end time known" in top()
        for backfill, minutes in ((first, 30), (second, 10)):
            end = (NOON + timedelta(minutes=minutes)).isoformat()
            Backfill.objects.filter(pk=backfill.pk).update(stored_forecast=[6, end, end, end, False])
        assert "2 of them should end by 12:30" in top()
        assert "active backfill" not in top(q="no such DAG")
