"""One step of the links loop, for one deployment."""

import logging
from datetime import datetime, timedelta

from django.db.models import QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.linking import links, stale_dates
from backfills.models import Deployment, LinkWatch
from scheduler import leases, polling
from scheduler.loops.links import judging, range_clears, studying

logger = logging.getLogger(__name__)

BETWEEN_STEPS = timedelta(seconds=5)
AFTER_FAILURE = timedelta(seconds=30)


def _due(now: datetime) -> QuerySet[LinkWatch]:
    return leases.due(LinkWatch.objects.filter(deployment__removal=None), now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def catch_up(deployment: Deployment) -> None:
    """Does all that there is to do for one deployment now, as the running loops would."""
    watches = LinkWatch.objects.filter(deployment=deployment)
    watches.update(due_at=timezone.now())
    while watch := leases.due(watches).first():
        step(watch.pk)


def step(watch_id: int) -> None:
    with leases.claim(_due(timezone.now()), watch_id) as lease:
        if lease is None:
            return
        deployment, errors, has_more = Deployment.objects.get(link_watch=watch_id), [], False
        # An API that fails must not keep the links that are known from being judged.
        for part in (studying.study, _relink, range_clears.look_for_reruns, judging.judge):
            try:
                has_more |= part(deployment, lease)
            except leases.INTERRUPTIONS:
                raise
            except PlainError as error:
                errors.append(str(error))
            except Exception as error:
                logger.exception("Following the links of %s failed.", deployment)
                errors.append(f"It failed with {type(error).__name__}; the worker's log has more.")
        pause = AFTER_FAILURE if errors else timedelta() if has_more else BETWEEN_STEPS
        lease.update(error=errors[0] if errors else "", due_at=timezone.now() + pause)


def _relink(deployment: Deployment, lease: leases.Lease) -> bool:
    if LinkWatch.objects.filter(deployment=deployment, relink_due=True).exists():
        with lease.transaction():
            links.relink(deployment)
            for link in deployment.links.filter(review_due=True):
                stale_dates.start_over(link)
            stale_dates.review_findings(deployment, deployment.airflow_now())
            lease.update(relink_due=False)
    return False
