"""Tests a connection to Airflow and, only if it works, stores it."""

import re
from dataclasses import dataclass, field

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Credentials, Deployment
from scheduler.airflow import rest, tokens
from scheduler.airflow.address import DatabaseAddress
from scheduler.airflow.database import open_database


class BadConnection(PlainError):
    def __init__(self, field_name: str, message: str) -> None:
        super().__init__(message)
        self.field_name = field_name


@dataclass(frozen=True)
class Connection:
    """None means "as it is stored", for a deployment that exists."""

    name: str
    database_url: str | None = field(default=None, repr=False)
    api_url: str | None = None
    api_username: str | None = None
    api_password: str | None = field(default=None, repr=False)
    api_token: str | None = field(default=None, repr=False)
    api_ca: str | None = None
    is_watch_only: bool | None = None
    is_from_shell: bool = False


def connect(given: Connection) -> Deployment:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,59}", given.name):
        raise BadConnection("name", "A name is up to 60 letters, digits, - and _, such as production.")
    deployment = Deployment.objects.filter(name=given.name).first() or Deployment(name=given.name)
    stored = _stored_credentials(deployment)

    database_url = given.database_url or stored.database_url
    label = release = ""
    if database_url:
        try:
            address = DatabaseAddress(database_url)
            with open_database(address, settings.BACKFILLWATCH_STATEMENT_TIMEOUT) as database:
                database_url, label, release = address.reveal(), address.label[:500], database.release
        except PlainError as error:
            raise BadConnection("database_url", str(error)) from None
    elif not (deployment.api_url if given.api_url is None else given.api_url):
        raise BadConnection("database_url", "The address of Airflow's API or database is needed, or both.")
    ca = deployment.api_ca if given.api_ca is None else given.api_ca.strip()
    try:
        rest.tls_context(ca)
    except PlainError as error:
        raise BadConnection("api_ca", str(error)) from None
    api_url, username, password, token, version = _working_api(
        given, deployment, stored, ca, must_read=not database_url
    )

    deployment.credentials = Credentials(database_url, password, token)
    values: dict[str, object] = {
        "database_label": label,
        "api_url": api_url,
        "api_username": username,
        "api_ca": ca,
        "is_watch_only": deployment.is_watch_only if given.is_watch_only is None else given.is_watch_only,
        "sealed_credentials": deployment.sealed_credentials,
        "airflow_version": release or ".".join(version.split(".")[:2]),
        "error": "",
        # A cycle under way with the old address loses its lease, and the next one starts afresh.
        "cursor": {},
        "lease_token": None,
        "leased_until": None,
        "due_at": timezone.now(),
    }
    with transaction.atomic():
        deployment, _ = Deployment.objects.update_or_create(name=given.name, defaults=values)
        deployment.touch()
    return deployment


def _stored_credentials(deployment: Deployment) -> Credentials:
    try:
        return deployment.credentials
    except PlainError:  # The key has changed, and entering them again is the cure.
        return Credentials()


def _working_api(
    given: Connection, deployment: Deployment, stored: Credentials, ca: str, *, must_read: bool
) -> tuple[str, str, str, str, str]:
    pasted = deployment.api_url if given.api_url is None else given.api_url
    if not pasted:
        if given.api_password or given.api_token:
            raise BadConnection("api_url", "API credentials need the API's address.")
        return "", "", "", "", ""
    if given.api_password and given.api_token:
        raise BadConnection("api_token", "Give a password or a token, not both.")
    try:
        url = rest.base_url(pasted)
    except PlainError as error:
        raise BadConnection("api_url", str(error)) from None

    command = tokens.command_for(given.name)
    if command and url != deployment.api_url and not given.is_from_shell:
        # Otherwise whoever can use the form could have the server's token sent to an address of theirs.
        raise BadConnection(
            "api_url", "This deployment's token comes from a command. Set its address with `backfillwatch connect`."
        )
    # A stored secret is only ever sent to the address that it was entered for.
    kept = stored if url == deployment.api_url else Credentials()
    username = deployment.api_username if given.api_username is None else given.api_username
    if given.api_token:
        username, password, token = "", "", given.api_token.strip().removeprefix("Bearer ")
    elif username:
        password, token = given.api_password or kept.password, ""
        if not password:
            raise BadConnection("api_password", f"API user {username} needs a password.")
    elif given.api_password:
        raise BadConnection("api_username", "An API password needs a user name.")
    else:
        password, token = "", kept.token
    try:
        with rest.Api(url, username=username, password=password, token=token, ca=ca, command=command) as api:
            version = api.verify()
            if must_read:
                api.call("GET", "/dags/~/dagRuns", params={"limit": 1})
    except rest.ApiError as error:
        secret_field = "api_token" if token else "api_password"
        raise BadConnection(secret_field if error.status in (401, 403) else "api_url", str(error)) from None
    return url, username, password, token, version
