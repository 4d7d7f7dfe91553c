"""Keeps what cannot be read of one backfill, or one DAG, from failing the cycle. It rests, and is tried again."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from enum import StrEnum

from django.conf import settings
from django.db.models import F, Q
from django.utils import timezone
from sqlalchemy.exc import DBAPIError

from backfills import wording
from backfills.errors import PlainError
from backfills.models import Backfill, Deployment
from backfills.progress.status import ACTIVE
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.causes import explain
from scheduler.leases import INTERRUPTIONS, Lease

logger = logging.getLogger(__name__)

AFTER_FAILURE = timedelta(seconds=30)
AFTER_REFUSAL = timedelta(minutes=5)
# A read that hangs holds the cycle, so from its second failure on it rests for a multiple of that time.
REST = 10


class Part(StrEnum):
    """What is read at one go, of a DAG or of a backfill that is new to us."""

    BACKFILLS = "backfills"
    RUNS = "runs"
    TASKS = "tasks"
    DETAILS = "details"
    FOLLOWING = "catch-ups and clears"


def is_refusal(error: Exception) -> bool:
    """Whether Airflow refused the request, which is unlikely to pass soon."""
    return isinstance(error, ApiError) and error.status in (403, 404)


def rest_backfill(backfill: Backfill, lease: Lease, error: Exception, took: timedelta) -> None:
    """Put off a backfill that could not be read, and store why.

    It stays due for a whole read, so nothing is concluded of it.
    """
    reason = _reason(backfill.deployment, backfill, error)
    rest = AFTER_REFUSAL if is_refusal(error) else AFTER_FAILURE
    if backfill.read_error:
        rest = max(rest, REST * (took + backfill.read_took))
    with lease.transaction():
        Backfill.objects.filter(pk=backfill.pk).update(read_due=True, read_error=reason, due_at=timezone.now() + rest)
        if reason != backfill.read_error:
            logger.info("Cannot read %s: %s", backfill, reason)
            backfill.mark_changed()


def _reason(deployment: Deployment, subject: object, error: Exception) -> str:
    if isinstance(error, DBAPIError):
        address = DatabaseAddress(deployment.credentials.database_url)
        return str(explain(error.orig or error, address, settings.BACKFILLWATCH_STATEMENT_TIMEOUT))
    if isinstance(error, PlainError):
        return str(error)
    logger.error("The mirror of %s failed.", subject, exc_info=error)
    return f"The mirror failed with {type(error).__name__}; its log has more."


def succeeds(deployment: Deployment, part: Part, subject: str, read: Callable[[], object]) -> bool:
    """Calls `read`. False if Airflow's API refuses or fails it, or did so a moment ago."""
    key = f"{part}/{subject}"
    if deployment.setbacks.get(key, {}).get("retry_at", 0) > time.time():
        return False
    try:
        read()
    except ApiError as error:
        if error.is_general:
            raise
        _put_off(deployment, key, str(error))
        return False
    deployment.setbacks.pop(key, None)
    return True


def survives(deployment: Deployment, part: Part, subject: str, work: Callable[[], object]) -> bool:
    """The same for work that opens its own snapshots and transactions, and so can fail by itself in any way."""
    try:
        return succeeds(deployment, part, subject, work)
    except (ApiError, *INTERRUPTIONS):
        raise
    except Exception as error:
        _put_off(deployment, f"{part}/{subject}", _reason(deployment, subject, error))
        return False


def _put_off(deployment: Deployment, key: str, reason: str) -> None:
    deployment.setbacks[key] = {"reason": reason, "retry_at": time.time() + AFTER_FAILURE.total_seconds()}


def resting(deployment: Deployment, part: Part) -> set[str]:
    """The DAGs of which this part is not asked for just now."""
    failed = {key.split("/", 1)[1] for key in deployment.setbacks if key.startswith(f"{part}/")}
    return failed - set(rested(deployment, part))


def rested(deployment: Deployment, part: Part) -> list[str]:
    """The DAGs of which this part is to be tried again, the longest waiting first."""
    waiting = sorted((each.get("retry_at", 0), *key.split("/", 1)) for key, each in deployment.setbacks.items())
    return [dag_id for retry_at, its_part, dag_id in waiting if its_part == part and retry_at <= time.time()]


def forget_rested(deployment: Deployment) -> None:
    """Drop the setbacks whose rest is over, before a cycle.

    The cycle asks again for all that it still needs. Only a listing of backfills stays owed.
    """
    for part in Part:
        dag_ids = set(rested(deployment, part))
        if part == Part.BACKFILLS and dag_ids:
            dag_ids -= set(deployment.dags.filter(name__in=dag_ids, is_stale=False).values_list("name", flat=True))
        for dag_id in dag_ids:
            del deployment.setbacks[f"{part}/{dag_id}"]


def end_rests(deployment: Deployment, lease: Lease) -> None:
    """Have the next cycle try everything again, since the cause may be gone."""
    deployment.backfills.mirrored().exclude(read_error="").update(due_at=timezone.now())
    deployment.refresh_from_db(fields=["setbacks"])
    lease.update(setbacks={key: each | {"retry_at": 0} for key, each in deployment.setbacks.items()})


def store(deployment: Deployment, lease: Lease, gaps: str = "") -> None:
    """Keep a cycle's setbacks, and say on the deployment what is not read. `gaps` is the source's own note."""
    # A finished backfill of a DAG that is no longer listed has nothing more to tell.
    matters = Q(status__in=ACTIVE) | Q(dag__is_stale=False)
    backfills = deployment.backfills.mirrored().filter(matters).exclude(read_error="").select_related("dag")
    unread = {str(backfill): backfill.read_error for backfill in backfills.order_by("pk")}
    named = {backfill.dag.name for backfill in backfills} if unread else set()
    for key, each in sorted(deployment.setbacks.items()):
        part, dag_id = key.split("/", 1)
        if dag_id not in named:
            unread[f"the {part} of {dag_id}"] = each.get("reason", "")
    note = f"Cannot read {wording.names(list(unread), 3)}. {next(iter(unread.values()))}" if unread else ""
    note = f"{gaps} {note}".strip()
    news = {"unread_note": note, "revision": F("revision") + 1} if note != deployment.unread_note else {}
    lease.update(setbacks=deployment.setbacks, **news)
