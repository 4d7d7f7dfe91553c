"""The API check: notices that credentials have stopped working, or that a missing right has been granted.

A mirror that reads the database cannot tell the first.
"""

from contextlib import suppress
from datetime import datetime

from django.db.models import F, QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Deployment
from backfills.models.deployment import API_CHECKED_EVERY, ApiState
from scheduler import polling
from scheduler.access import client_of
from scheduler.airflow import releases
from scheduler.airflow.api import permissions


def _due(now: datetime) -> QuerySet[Deployment]:
    with_api = Deployment.objects.filter(starting_note="").exclude(api_url="")
    return with_api.exclude(database_label="", missing_rights={}).filter(api_check_due_at__lte=now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def step(deployment_id: int) -> None:
    """Test one deployment's API, and store the result.

    Moving the due time is the claim. A new connection moves it too, and so voids a check that is under way.
    """
    now = timezone.now()
    if not _due(now).filter(pk=deployment_id).update(api_check_due_at=now + API_CHECKED_EVERY):
        return
    claimed = Deployment.objects.filter(pk=deployment_id, api_check_due_at=now + API_CHECKED_EVERY)
    if deployment := claimed.first():
        state, error = (ApiState.WORKS, "") if deployment.is_api_only else _check(deployment)
        missing = _still_missing(deployment) if state == ApiState.WORKS else deployment.missing_rights
        found = {"api_state": state.value, "api_error": error, "missing_rights": missing}
        if any(value != getattr(deployment, name) for name, value in found.items()):
            claimed.update(**found, revision=F("revision") + 1)


def _still_missing(deployment: Deployment) -> dict[str, str]:
    missing: dict[str, str] = deployment.missing_rights
    if missing:
        with suppress(PlainError), client_of(deployment) as client:
            release = releases.numbers(deployment.airflow_version)
            return permissions.still_lacking(client.api, missing, writes=not deployment.is_watch_only, release=release)
    return missing


def _check(deployment: Deployment) -> tuple[ApiState, str]:
    has_credentials = True
    try:
        with client_of(deployment) as client:
            has_credentials = client.api.has_credentials
            return ApiState.WORKS if client.api.lets_us_in() else ApiState.LINKS_ONLY, ""
    except PlainError as error:
        if deployment.api_state == ApiState.LINKS_ONLY and not has_credentials:
            return ApiState.LINKS_ONLY, ""  # We need nothing of it.
        return ApiState.FAILS, str(error)
