"""A worker's pool against Django's own, which is psycopg's. docs/performance.md has the results."""

import time
from contextlib import suppress

import pytest
from django.db import OperationalError
from django.db.utils import ConnectionHandler

from scheduler.pool import base

pytestmark = pytest.mark.bench

OUTAGE_SECONDS = 40
BORROWINGS = 1000
POOLS = {
    "Ours": {"ENGINE": "scheduler.pool"},
    "Django's": {
        "ENGINE": "django.db.backends.postgresql",
        "CONN_HEALTH_CHECKS": True,
        "OPTIONS": {"pool": {"min_size": 1, "max_size": base.CONNECTIONS, "timeout": base.LONGEST_WAIT_SECONDS}},
    },
}


@pytest.mark.parametrize("name", POOLS)
def test_borrowing_and_an_outage(name, postgres, monkeypatch, django_db_blocker):
    server = {"HOST": "127.0.0.1", "PORT": postgres.port, "USER": "postgres", "NAME": "postgres"}
    handler = ConnectionHandler({"default": server | POOLS[name]})
    monkeypatch.setattr(base, "connections", handler)
    connection = handler["default"]

    def seconds_to_ask():
        started = time.perf_counter()
        with suppress(OperationalError), connection.cursor() as cursor:
            cursor.execute("SELECT 1")
        connection.close()
        return time.perf_counter() - started

    with django_db_blocker.unblock():
        borrowing = min(seconds_to_ask() for _ in range(BORROWINGS))
        postgres.stop()
        back_at = time.monotonic() + OUTAGE_SECONDS
        refusal = seconds_to_ask()
        time.sleep(max(back_at - time.monotonic(), 0))
        postgres.start()
        recovery = seconds_to_ask()
        connection.close_pool()
    base.POOL.dispose()
    print(
        f"\n{name} pool: a borrowing and a query take {borrowing * 1000:.2f} ms. In an outage of {OUTAGE_SECONDS} s "
        f"a query fails after {refusal:.2f} s, and the first one after it takes {recovery:.2f} s"
    )
