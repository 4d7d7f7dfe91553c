"""The notify loop: turns one deployment's alerts into mail in the outbox. `send` takes it from there."""

from datetime import datetime, timedelta

from django.utils import timezone

from backfills.alerts.rounds import Round
from backfills.models import Deployment, Notifier
from scheduler import leases

# Beat ticks each second, so this means every second tick.
BETWEEN_ROUNDS = timedelta(seconds=1.5)


def due_ids() -> list[int]:
    for deployment in Deployment.objects.filter(notifier=None):
        Notifier.objects.get_or_create(deployment=deployment)
    return list(leases.due(Notifier.objects.all()).values_list("pk", flat=True))


def step(notifier_id: int, now: datetime | None = None) -> None:
    with leases.claim(leases.due(Notifier.objects.all()), notifier_id) as lease:
        if lease:
            lease.update(due_at=timezone.now() + BETWEEN_ROUNDS)
            with lease.transaction():
                now = now or timezone.now()
                Round(Notifier.objects.select_related("deployment").get(pk=notifier_id), now).run()
                lease.update(ran_at=now)
