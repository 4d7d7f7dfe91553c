"""The mirror loop: copy what has changed in one Airflow, then detect."""

import logging
import time
from collections.abc import Callable
from datetime import datetime, timedelta

from django.db.models import F, QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import DagRun, Deployment
from scheduler import leases, polling
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.cycle import MirrorCycle
from scheduler.loops.mirror.sources import open_source

logger = logging.getLogger(__name__)

AFTER_FAILURE = timedelta(seconds=4.5)
LONGEST_WAIT_FOR_LEASE_SECONDS = 120
FEW_RUNS = 2000


def _connected() -> QuerySet[Deployment]:
    return Deployment.objects.filter(starting_note="").exclude(sealed_credentials="")


def _due(now: datetime) -> QuerySet[Deployment]:
    return leases.due(_connected(), now)


def due_ids() -> list[int]:
    """The ids of the deployments that are due for a cycle."""
    return polling.ids(_due)


def step(deployment_id: int) -> None:
    """Run one cycle of bounded length, if it is due and nobody else is at it."""
    with leases.claim(_due(timezone.now()), deployment_id) as lease:
        if lease:
            _run_cycle(deployment_id, lease)


def sync(deployment: Deployment, *, full: bool | None = None, tell: Callable[[str], None] | None = None) -> None:
    """Mirror and detect until nothing is left over.

    `full` re-reads every backfill and run. By default that is done where there are few enough to be cheap.
    `tell` hears how far a long read has got. A backfill that cannot be read is an error once all others are read.
    """
    if full is None:
        full = not DagRun.objects.filter(dag__deployment=deployment)[FEW_RUNS:].exists()
    deadline = time.monotonic() + LONGEST_WAIT_FOR_LEASE_SECONDS
    while time.monotonic() < deadline:
        with leases.claim(Deployment.objects.all(), deployment.pk) as lease:
            if lease:
                return _catch_up(deployment, lease, full=full, tell=tell)
        time.sleep(0.1)
    raise PlainError("Another process is still mirroring this deployment.")


def _catch_up(deployment: Deployment, lease: leases.Lease, *, full: bool, tell: Callable[[str], None] | None) -> None:
    if full:
        lease.update(cursor={})
    setbacks.end_rests(deployment, lease)
    failed_ids: set[int] = set()
    more = _run_cycle(deployment.pk, lease, survey=True, hurry=True, failed_ids=failed_ids)
    while more:
        deployment.refresh_from_db()
        if tell and deployment.reading_note:
            tell(f"{deployment.name}: still reading {deployment.reading_note}")
        more = _run_cycle(deployment.pk, lease, hurry=True, failed_ids=failed_ids)
    deployment.refresh_from_db()
    if deployment.error:
        raise PlainError(deployment.error)
    if failed := deployment.backfills.filter(pk__in=failed_ids, read_due=True).exclude(read_error="").first():
        raise PlainError(f"Cannot read {failed}. {failed.read_error}")


def _run_cycle(
    deployment_id: int,
    lease: leases.Lease,
    *,
    survey: bool = False,
    hurry: bool = False,
    failed_ids: set[int] | None = None,
) -> bool:
    """Run one cycle, and set when the next is due.

    True if work is left over. A failure is stored for the pages, and the last good data stays.
    `failed_ids` gains the backfills that alone could not be read.
    """
    deployment = Deployment.objects.get(pk=deployment_id)
    started = timezone.now()
    try:
        with open_source(deployment) as source:
            cycle = MirrorCycle(deployment, lease, source, hurry=hurry)
            cycle.run(survey=survey)
    except leases.INTERRUPTIONS:
        raise
    except PlainError as error:
        _store_failure(deployment, lease, str(error))
        if isinstance(error, ApiError) and error.retry_after:
            lease.update(due_at=timezone.now() + timedelta(seconds=min(error.retry_after, 3600)))
        return False
    except Exception as error:
        logger.exception("The mirror of %s failed.", deployment.name)
        _store_failure(deployment, lease, f"The mirror failed with {type(error).__name__}; its log has more.")
        return False
    if failed_ids is not None:
        failed_ids |= cycle.failed_ids
    lease.update(due_at=started + _period(cycle, timezone.now() - started))
    if deployment.error:
        lease.update(error="", revision=F("revision") + 1)
        setbacks.end_rests(deployment, lease)  # The outage may have begun during the read of one backfill.
    return cycle.has_backlog


def _period(cycle: MirrorCycle, took: timedelta) -> timedelta:
    """The time from a cycle's start to the next. One that was costly and found nothing is repeated less often."""
    policy = cycle.policy
    if not cycle.is_busy:
        return policy.while_idle
    if cycle.has_news:
        return policy.while_busy
    return min(max(policy.while_busy, policy.quiet_rest * took), policy.while_idle)


def _store_failure(deployment: Deployment, lease: leases.Lease, message: str) -> None:
    lease.update(error=message, due_at=timezone.now() + AFTER_FAILURE)
    if message != deployment.error:
        logger.info("Cannot read %s: %s", deployment.name, message)
        lease.update(revision=F("revision") + 1)
