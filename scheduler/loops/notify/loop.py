"""The notify loop: turns one deployment's alerts into mail in the outbox. `send` takes it from there."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from backfills.alerts.dispatcher import Dispatcher
from backfills.models import Deployment, Notifier
from scheduler import leases, polling

# Beat ticks each second, so these mean every second tick and every tenth.
BETWEEN_ROUNDS = timedelta(seconds=1.5)
LONGEST_QUIET_REST = timedelta(seconds=9.5)
# A round holds up other writers, so a long one is followed by a multiple of its time.
REST = 5


def _due(now: datetime) -> QuerySet[Notifier]:
    return leases.due(Notifier.objects.all(), now)


def _new_deployments(now: datetime) -> QuerySet[Deployment]:
    return Deployment.objects.filter(notifier=None)


def due_ids() -> list[int]:
    for pk in polling.ids(_new_deployments):
        Notifier.objects.get_or_create(deployment_id=pk)
    return polling.ids(_due)


def step(notifier_id: int, now: datetime | None = None) -> None:
    with leases.claim(_due(timezone.now()), notifier_id) as lease:
        if lease:
            lease.update(due_at=timezone.now() + BETWEEN_ROUNDS)
            with lease.transaction():
                started = timezone.now()
                now = now or started
                had_alerts = Dispatcher(Notifier.objects.select_related("deployment").get(pk=notifier_id), now).run()
                rest = max(BETWEEN_ROUNDS, REST * (timezone.now() - started)) if had_alerts else _quiet_rest()
                lease.update(ran_at=now, due_at=timezone.now() + rest)


def _quiet_rest() -> timedelta:
    """A new alert waits out its grace time anyway."""
    grace = timedelta(seconds=settings.BACKFILLWATCH_ALERT_GRACE)
    return max(BETWEEN_ROUNDS, min(grace / 2, LONGEST_QUIET_REST))
