"""Pings a URL after each full cycle, so that something outside notices when alerts have stopped."""

import logging
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Deployment, Heartbeat, Mail
from scheduler import leases, polling
from scheduler.loops.notify.channels import webhook

logger = logging.getLogger(__name__)

# Cycles take a second or two, and monitors refuse pings at that rate.
BETWEEN_PINGS = timedelta(seconds=30)
STUCK_AFTER = timedelta(minutes=15)


def _due(now: datetime) -> QuerySet[Heartbeat]:
    return leases.due(Heartbeat.objects.all(), now)


def due_ids() -> list[int]:
    if not settings.BACKFILLWATCH_HEARTBEAT_URL:
        return []
    Heartbeat.objects.get_or_create(pk=1)
    return polling.ids(_due)


def step(heartbeat_id: int, now: datetime | None = None) -> None:
    with leases.claim(_due(timezone.now()), heartbeat_id) as lease:
        now = now or timezone.now()
        if lease and _all_is_working(now):
            lease.update(due_at=now + BETWEEN_PINGS)
            try:
                webhook.call("The heartbeat URL", settings.BACKFILLWATCH_HEARTBEAT_URL)
            except PlainError as error:
                logger.warning("%s", error)
                lease.update(error=str(error))
            else:
                lease.update(error="", pinged_at=now)


def _all_is_working(now: datetime) -> bool:
    """Every deployment has been read and its alerts written since the last ping was due, and mail moves."""
    since = now - BETWEEN_PINGS
    behind = Deployment.objects.exclude(Q(error="", mirrored_at__gte=since, notifier__ran_at__gte=since))
    # One full mailbox or broken webhook does not mean that alerts have stopped.
    stuck = Mail.objects.pending().filter(created_at__lt=now - STUCK_AFTER, deferred_since=None)
    return not (behind.exists() or stuck.exists())
