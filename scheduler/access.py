"""Opens the ways into a stored deployment."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from django.conf import settings

from backfills.models import Deployment
from scheduler import pool
from scheduler.airflow.api import tokens
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import Api
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.reader import Database, open_database


def database_of(deployment: Deployment) -> AbstractContextManager[Database]:
    """Open a deployment's database, to read it."""
    address = DatabaseAddress(deployment.credentials.database_url)
    pool.give_back()
    return open_database(address, settings.BACKFILLWATCH_STATEMENT_TIMEOUT)


@contextmanager
def client_of(deployment: Deployment, budget: int = 0) -> Iterator[Client]:
    """Open a deployment's API. `budget` is the most requests a second, or 0 for no limit."""
    secrets = deployment.credentials
    with Api(
        deployment.api_url,
        username=deployment.api_username,
        password=secrets.password,
        token=secrets.token,
        ca=deployment.api_ca,
        command=tokens.command_for(deployment.name),
        budget=budget,
        before_waiting=pool.give_back,
        write_refusal=lambda: _write_refusal_now(deployment),
    ) as api:
        yield Client(api)


def _write_refusal_now(opened: Deployment) -> str:
    """A worker may hold a client for minutes, so the row that it was opened with proves nothing."""
    current = Deployment.objects.filter(pk=opened.pk).first()
    if current is None:
        return f"{opened.name} has been removed."
    if current.write_refusal:
        return current.write_refusal
    return "" if current.api_url == opened.api_url else f"The API address of {opened.name} has changed."
