"""A worker's connections to our own database."""

import psycopg
import pytest
from django.db import OperationalError
from django.db.utils import ConnectionHandler

from scheduler.pool import base
from tests.faults.proxies import Relay

pytestmark = pytest.mark.servers


@pytest.fixture
def relay(postgres):
    with Relay(postgres.port) as relay:
        yield relay


@pytest.fixture
def borrower(relay, monkeypatch, django_db_blocker):
    """Makes what a worker's thread has as its `connection`."""
    database = {"ENGINE": "scheduler.pool", "HOST": "127.0.0.1", "PORT": relay.port}
    handler, made = ConnectionHandler({"default": database | {"USER": "postgres", "NAME": "postgres"}}), []
    monkeypatch.setattr(base, "connections", handler)

    def make():
        made.append(handler.create_connection("default"))
        return made[-1]

    with django_db_blocker.unblock():
        yield make
        for each in made:
            each.close()
    base.POOL.dispose()


def ask(connection, query="SELECT pg_backend_pid()"):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]


def test_connections_are_limited_and_passed_on(borrower, monkeypatch):
    monkeypatch.setattr(base.POOL, "_timeout", 0.01)
    holders, late = [borrower() for _ in range(base.CONNECTIONS)], borrower()
    backends = [ask(each) for each in holders]

    with pytest.raises(OperationalError, match="None of this worker's 16 connections was free"):
        ask(late)
    holders[0].close()
    assert ask(late) == backends[0]


def test_an_open_transaction_is_never_passed_on(borrower):
    first = borrower()
    first.set_autocommit(False)
    backend = ask(first)
    first.close()

    assert ask(borrower()) != backend


def test_a_connection_that_goes_silent_is_replaced(borrower, relay, monkeypatch):
    monkeypatch.setattr(base, "STATEMENT_SECONDS", 1)
    connection, relay.silent_at = borrower(), b"'lost'"
    with pytest.raises(OperationalError, match="timeout"):
        ask(connection, "SELECT 'lost'")
    connection.close()

    monkeypatch.setattr(base, "STATEMENT_SECONDS", 60)
    assert ask(connection, "SELECT 'found'") == "found"


def test_a_frozen_worker_loses_its_locks(borrower, postgres, monkeypatch):
    monkeypatch.setattr(base, "IDLE_IN_TRANSACTION_SECONDS", 0.5)
    with borrower().cursor() as frozen, psycopg.connect(f"{postgres.url}/postgres") as other:
        frozen.execute("BEGIN; SELECT pg_advisory_xact_lock(7)")
        other.execute("SET lock_timeout = '60s'; SELECT pg_advisory_xact_lock(7)")
        with pytest.raises(Exception, match=r"idle-in-transaction|closed the connection"):
            frozen.execute("COMMIT")
