"""Opens the ways into a stored deployment."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from django.conf import settings

from backfills.models import Deployment
from scheduler.airflow.address import DatabaseAddress
from scheduler.airflow.client import Client
from scheduler.airflow.database import Database, open_database
from scheduler.airflow.rest import Api


def database_of(deployment: Deployment) -> AbstractContextManager[Database]:
    address = DatabaseAddress(deployment.credentials.database_url)
    return open_database(address, settings.BACKFILLWATCH_STATEMENT_TIMEOUT)


@contextmanager
def client_of(deployment: Deployment) -> Iterator[Client]:
    secrets = deployment.credentials
    with Api(
        deployment.api_url,
        username=deployment.api_username,
        password=secrets.password,
        token=secrets.token,
        ca=deployment.api_ca,
    ) as api:
        yield Client(api)
