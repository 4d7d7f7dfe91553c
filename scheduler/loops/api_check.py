"""The API check: notices that credentials have stopped working, which a mirror that reads the database cannot."""

from datetime import datetime

from django.db.models import F, QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Deployment
from backfills.models.deployment import API_CHECKED_EVERY, ApiState
from scheduler import polling
from scheduler.access import client_of


def _due(now: datetime) -> QuerySet[Deployment]:
    with_both = Deployment.objects.filter(starting_note="").exclude(api_url="").exclude(database_label="")
    return with_both.filter(api_check_due_at__lte=now)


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
        state, error = _check(deployment)
        if (state, error) != (deployment.api_state, deployment.api_error):
            claimed.update(api_state=state.value, api_error=error, revision=F("revision") + 1)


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
