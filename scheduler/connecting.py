"""Tests a connection to Airflow and, only if it works, stores it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from django.db import IntegrityError, transaction
from django.db.models import F
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Credentials, Deployment
from backfills.models.deployment import API_CHECKED_EVERY, ApiState
from backfills.storage import removal
from scheduler.access import client_of, database_of
from scheduler.airflow import marks, releases
from scheduler.airflow.api import permissions, rest, tokens
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.causes import DatabaseUnreadable
from scheduler.history import History
from scheduler.loops import prune

# With the credentials, these say how a deployment is reached.
_WAYS_IN = ("database_label", "api_url", "api_username", "api_ca")
_TEST_RESULTS = ("airflow_version", "api_state", "api_error", "missing_rights", "api_check_due_at")


class BadConnection(PlainError):
    def __init__(self, field_name: str, message: str) -> None:
        super().__init__(message)
        self.field_name = field_name


class AnotherAirflow(BadConnection):
    """The connection works, but only a person can say whether it is meant."""

    def __init__(self, message: str, *, starts_afresh: bool = False) -> None:
        super().__init__("accepts_another_airflow", message)
        self.starts_afresh = starts_afresh


@dataclass(frozen=True)
class Connection:
    """The settings with which to reach an Airflow. None means "as it is stored", for a deployment that exists."""

    name: str
    database_url: str | None = field(default=None, repr=False)
    api_url: str | None = None
    api_username: str | None = None
    api_password: str | None = field(default=None, repr=False)
    api_token: str | None = field(default=None, repr=False)
    api_ca: str | None = None
    is_watch_only: bool | None = None
    is_from_shell: bool = False
    drops_database: bool = False
    accepts_another_airflow: bool = False
    is_new: bool = False
    """A deployment of this name is then never changed."""
    keeps_history: bool = False
    """The question that was accepted left the history alone. If it would now be deleted, that is asked anew."""


class Saved(NamedTuple):
    deployment: Deployment
    caveat: str = ""
    """What to say in place of "Connected", where that would not be true."""


class _Doubts(NamedTuple):
    is_split: bool
    """The database and the API are of two Airflows."""
    is_other_history: bool
    """What would be read is not the Airflow that the history came from."""


def connect(given: Connection) -> Deployment:
    return save(given).deployment


def save(given: Connection) -> Saved:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,59}", given.name):
        raise BadConnection("name", "A name is up to 60 letters, digits, - and _, such as production.")
    stored = None if given.is_new else Deployment.objects.filter(name=given.name).first()
    if stored and stored.is_being_removed:
        raise BadConnection("name", stored.write_refusal)
    if stored and given.is_watch_only and _changes_no_way_in(given, stored):
        return _set_watch_only(given, stored)
    try:
        return _test_and_store(given, stored)
    except BadConnection as error:
        if stored and given.is_watch_only and not stored.is_watch_only and not isinstance(error, AnotherAirflow):
            unset = "Watch-only was not set either. Set it with no other change, which needs no test."
            raise BadConnection(error.field_name, f"{error} {unset}") from None
        raise


def name_is_taken(name: str) -> str:
    return f"A deployment named {name} exists. Edit it, or choose another name."


def _set_watch_only(given: Connection, stored: Deployment) -> Saved:
    """It is wanted most when something is wrong, so it waits for nothing and cannot fail."""
    if stored.is_watch_only:
        try:
            return _test_and_store(given, stored)
        except BadConnection as error:
            return Saved(stored, f"{stored.name} is watch-only. Its connection failed the test: {error}")
    Deployment.objects.filter(pk=stored.pk).update(is_watch_only=True, revision=F("revision") + 1)
    stored.is_watch_only = True
    return Saved(stored, f"{stored.name} is now watch-only. Its connection is unchanged, and was not tested.")


def _changes_no_way_in(given: Connection, stored: Deployment) -> bool:
    secrets = _readable_credentials(stored) or Credentials()
    try:
        return (
            not (given.drops_database and stored.database_label)
            and (not given.database_url or DatabaseAddress(given.database_url).reveal() == secrets.database_url)
            and (given.api_url is None or (given.api_url and rest.base_url(given.api_url)) == stored.api_url)
            and given.api_username in (None, stored.api_username)
            and given.api_password in (None, "", secrets.password)
            and _bare(given.api_token or "") in ("", secrets.token)
            # A browser sends line ends of its own.
            and (given.api_ca is None or given.api_ca.split() == stored.api_ca.split())
        )
    except PlainError:
        return False


def _test_and_store(given: Connection, stored: Deployment | None) -> Saved:
    before = stored or Deployment(name=given.name)
    wanted = Deployment(name=given.name)
    _take_database(given, before, wanted)
    _take_api(given, before, wanted)
    doubts = _doubts(before, wanted)
    is_accepted = given.accepts_another_airflow and not (doubts.is_other_history and given.keeps_history)
    if any(doubts) and not is_accepted:
        raise AnotherAirflow(_question(doubts, stored, wanted), starts_afresh=doubts.is_other_history)
    deployment = _store(given, stored, wanted, starts_afresh=doubts.is_other_history)
    return Saved(deployment, _caveat(deployment, doubts))


def _caveat(deployment: Deployment, doubts: _Doubts) -> str:
    address = deployment.database_label or deployment.api_url
    what = f"{deployment.name}: Airflow {deployment.airflow_version} at {address}."
    afresh = " It is another Airflow, so the history starts afresh." if doubts.is_other_history else ""
    if doubts.is_split:
        return f"Saved {what}{afresh} You accepted a mismatch. {_two_airflows(deployment)}"
    if deployment.api_state == ApiState.LINKS_ONLY:
        return (
            f"Watching {what}{afresh} Its API has no credentials, so that address serves only for links, "
            "and nothing can be created or changed."
        )
    return f"Connected {what}{afresh}" if afresh else ""


@contextmanager
def _blaming(field_name: str) -> Iterator[None]:
    try:
        yield
    except PlainError as error:
        raise BadConnection(field_name, str(error)) from None


def _readable_credentials(deployment: Deployment) -> Credentials | None:
    with suppress(PlainError):  # The key has changed, and entering them again is the cure.
        return deployment.credentials
    return None


def _bare(token: str) -> str:
    return token.strip().removeprefix("Bearer ")


def _take_database(given: Connection, before: Deployment, wanted: Deployment) -> None:
    """Tests the database, if there is to be one, and enters it in `wanted`."""
    if given.drops_database and given.database_url:
        raise BadConnection("database_url", "Give a database address or stop reading the database, not both.")
    kept = _readable_credentials(before)
    if kept is None and before.database_label and not (given.database_url or given.drops_database):
        raise BadConnection("database_url", "The stored database address cannot be decrypted. Enter it again.")
    url = "" if given.drops_database else given.database_url or (kept.database_url if kept else "")
    if url:
        with _blaming("database_url"):
            address = DatabaseAddress(url)
            wanted.credentials, wanted.database_label = Credentials(address.reveal()), address.label[:500]
            with database_of(wanted) as database:
                wanted.airflow_version = database.release
    elif not (before.api_url if given.api_url is None else given.api_url):
        raise BadConnection("database_url", "The address of Airflow's API or database is needed, or both.")


def _take_api(given: Connection, before: Deployment, wanted: Deployment) -> None:
    """Tests the API, if there is to be one, and enters it in `wanted`."""
    wanted.api_ca = before.api_ca if given.api_ca is None else given.api_ca.strip()
    with _blaming("api_ca"):
        rest.tls_context(wanted.api_ca)
    pasted = before.api_url if given.api_url is None else given.api_url
    if not pasted:
        if given.api_password or given.api_token:
            raise BadConnection("api_url", "API credentials need the API's address.")
        return
    with _blaming("api_url"):
        wanted.api_url = rest.base_url(pasted)
    if tokens.command_for(given.name) and wanted.api_url != before.api_url and not given.is_from_shell:
        # Otherwise whoever can use the form could have the server's token sent to an address of theirs.
        raise BadConnection(
            "api_url", "This deployment's token comes from a command. Set its address with `backfillwatch connect`."
        )
    wanted.api_username, password, token = _api_credentials(given, before, wanted.api_url)
    wanted.credentials = replace(wanted.credentials, password=password, token=token)
    try:
        with client_of(wanted) as client:
            version = client.api.verify()
            works = client.api.has_credentials or client.api.lets_us_in()
            if works and wanted.is_api_only:
                client.require_access_to_runs()
            if works:
                writes = not (before.is_watch_only if given.is_watch_only is None else given.is_watch_only)
                rights = permissions.wanted(
                    reads_log=wanted.is_api_only, writes=writes, release=releases.numbers(version)
                )
                wanted.missing_rights = permissions.lacking(client.api, rights)
    except rest.ApiError as error:
        secret_field = "api_token" if token else "api_password"
        raise BadConnection(secret_field if error.status in (401, 403) else "api_url", str(error)) from None
    if wanted.is_api_only and not works:
        raise BadConnection("api_password", "With no database, the API needs a user and password, or a token.")
    wanted.airflow_version = wanted.airflow_version or ".".join(version.split(".")[:2])
    wanted.api_state = (ApiState.WORKS if works else ApiState.LINKS_ONLY).value
    if works:  # Otherwise a worker looks at once: it may have a token command that this process lacks.
        wanted.api_check_due_at += API_CHECKED_EVERY


def _api_credentials(given: Connection, before: Deployment, url: str) -> tuple[str, str, str]:
    """User, password and token. A stored secret is only ever sent to the address that it was entered for."""
    if given.api_password and given.api_token:
        raise BadConnection("api_token", "Give a password or a token, not both.")
    if given.api_token:
        return "", "", _bare(given.api_token)
    stored = _readable_credentials(before)
    kept = stored if stored and url == before.api_url else Credentials()
    why = "cannot be decrypted" if stored is None else "is not sent to a new address"
    if username := before.api_username if given.api_username is None else given.api_username:
        if password := given.api_password or kept.password:
            return username, password, ""
        again = f" The stored one {why}." if username == before.api_username else ""
        raise BadConnection("api_password", f"API user {username} needs a password.{again}")
    if given.api_password:
        raise BadConnection("api_username", "An API password needs a user name.")
    may_have_token = before.api_url and not before.api_username and before.api_state != ApiState.LINKS_ONLY
    had_token = stored.token if stored else may_have_token
    if had_token and not kept.token and not tokens.command_for(given.name):
        raise BadConnection("api_token", f"The stored token {why}. Enter it again, or a user and password.")
    return "", "", kept.token


def _doubts(before: Deployment, wanted: Deployment) -> _Doubts:
    """Only what is new is compared, so that a connection that was accepted once is not asked about again."""
    kept = _readable_credentials(before)
    if kept and kept.database_url:  # A user or an option can lead to another schema behind the same label.
        is_new_database = wanted.credentials.database_url != kept.database_url
    else:
        is_new_database = wanted.database_label != before.database_label
    is_new_api = wanted.api_url != before.api_url or before.api_state == ApiState.LINKS_ONLY
    is_new_source = is_new_database or (wanted.is_api_only and is_new_api)
    is_new_pair = wanted.database_label != before.database_label or is_new_api

    try:
        with client_of(wanted) as client:
            database, api = marks.DatabaseWitness(partial(database_of, wanted)), marks.ApiWitness(client)
            has_both = bool(wanted.database_label) and wanted.api_state == ApiState.WORKS
            source: marks.Witness = api if wanted.is_api_only else database
            history = History(before) if before.pk and is_new_source else None
            return _Doubts(
                is_split=has_both and is_new_pair and marks.differ(database, api),
                is_other_history=history is not None and history.exists() and marks.differ(history, source),
            )
    except DatabaseUnreadable as error:
        raise BadConnection("database_url", str(error)) from None
    except rest.ApiError as error:
        raise BadConnection("api_url", str(error)) from None


def _two_airflows(wanted: Deployment) -> str:
    return (
        f"The database at {wanted.database_label} and the API at {wanted.api_url} are of two different "
        "Airflows: neither has the other's newest runs. Pages show the one, and changes go to the other."
    )


def _question(doubts: _Doubts, stored: Deployment | None, wanted: Deployment) -> str:
    parts = [_two_airflows(wanted)] if doubts.is_split else []
    if stored and doubts.is_other_history:
        parts.append(
            f"{wanted.database_label or wanted.api_url} is another Airflow than the one that {stored.name} "
            "has been watching: it has neither the oldest nor the newest backfills and runs seen there."
        )
        parts.append(_cost_of_starting_afresh(stored))
    elif stored:
        parts.append(f"If you go on, {stored.name} keeps its history.")
        if work := removal.Losses.of(stored).work_text:
            parts.append(f"Work under way goes on, and is sent to that API: {work}.")
    return " ".join(parts)


def _cost_of_starting_afresh(stored: Deployment) -> str:
    losses = removal.Losses.of(stored)
    stops = f" Work under way stops: {losses.work_text}." if losses.work_text else ""
    return (
        f"If you go on, {stored.name} starts afresh, and its history is deleted: {losses.history_text}.{stops} "
        "Its audit log, subscriptions, webhooks and silences stay. To keep the history, connect under a new name."
    )


@transaction.atomic
def _store(given: Connection, stored: Deployment | None, wanted: Deployment, *, starts_afresh: bool) -> Deployment:
    if stored is None:
        return _add(given, wanted)
    row = Deployment.objects.filter(pk=stored.pk, name=stored.name)
    if not row.update(revision=F("revision") + 1):  # This locks it.
        raise BadConnection("name", f"{stored.name} was removed or replaced meanwhile, so nothing was saved.")
    wanted.is_watch_only = row.get().is_watch_only if given.is_watch_only is None else given.is_watch_only
    if starts_afresh:
        prune.remove(stored, successor=wanted)
        return wanted
    values = {name: getattr(wanted, name) for name in (*_WAYS_IN, *_TEST_RESULTS, "sealed_credentials")}
    # A cycle under way with the old address loses its lease, and the next one starts afresh.
    values |= {"error": "", "cursor": {}, "lease_token": None, "leased_until": None, "due_at": timezone.now()}
    row.update(is_watch_only=wanted.is_watch_only, **values)
    return row.get()


def _add(given: Connection, wanted: Deployment) -> Deployment:
    """The same request, made twice, gives the same deployment."""
    wanted.is_watch_only = bool(given.is_watch_only)
    try:
        with transaction.atomic():
            wanted.save()
    except IntegrityError:
        first = Deployment.objects.get(name=wanted.name)
        is_same = all(getattr(first, name) == getattr(wanted, name) for name in (*_WAYS_IN, "is_watch_only"))
        if not (is_same and _readable_credentials(first) == wanted.credentials):
            raise BadConnection("name", name_is_taken(wanted.name)) from None
        return first
    return wanted
