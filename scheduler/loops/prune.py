"""The prune loop: deletes what is past retention, and the history of removed deployments, in short transactions."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Exists, F, Max, OuterRef, QuerySet
from django.utils import timezone

from backfills.alerts import outbox
from backfills.errors import PlainError
from backfills.models import Backfill, BackfillRun, DagRun, Deployment, LogEvent, Notifier, Pruning, TaskColumn
from backfills.storage import removal
from backfills.storage.retention import Retention
from scheduler import leases, polling

logger = logging.getLogger(__name__)

DAILY = "daily"
BETWEEN_PASSES = timedelta(days=1)
AFTER_FAILURE = timedelta(minutes=1)
BATCH = 500
# A deployment with no more rows than this in any large table is removed while its admin waits.
FEW_ROWS = 2000


def _due(now: datetime) -> QuerySet[Pruning]:
    return leases.due(Pruning.objects.all(), now)


def _daily(now: datetime) -> QuerySet[Pruning]:
    return Pruning.objects.filter(name=DAILY)


def due_ids() -> list[int]:
    if not polling.ids(_daily):
        Pruning.objects.get_or_create(name=DAILY)
    return polling.ids(_due)


def step(pruning_id: int) -> None:
    with leases.claim(_due(timezone.now()), pruning_id) as lease:
        if lease is None:
            return
        lease.update(due_at=timezone.now() + AFTER_FAILURE)
        if deployment := Pruning.objects.get(pk=pruning_id).deployment:
            _empty(deployment, Deleter(lease))
        else:
            logger.info("Pruned %s.", dict(_prune(lease, timezone.now())) or "nothing")


def prune_now(now: datetime) -> Counter[str]:
    """The daily pass, due or not. Returns how many rows went, by the name of their kind."""
    row, _ = Pruning.objects.get_or_create(name=DAILY)
    with leases.claim(Pruning.objects.all(), row.pk) as lease:
        if lease:
            return _prune(lease, now)
    raise PlainError("Another process is pruning now, and will finish the job.")


def _prune(lease: leases.Lease, now: datetime) -> Counter[str]:
    retention, deleter = Retention(now), Deleter(lease)
    with lease.transaction():
        # From here on an ordered one cannot be retried, so it is never at work with some of its ordinals gone.
        retention.backfills().filter(removed_at=None).update(removed_at=F("completed_at"))
    deleter.delete_backfills(retention.backfills())
    for rows in retention.others():
        deleter.delete(rows)
    lease.update(due_at=timezone.now() + BETWEEN_PASSES)
    return deleter.counts


@transaction.atomic
def remove(deployment: Deployment, *, user: str = "", successor: Deployment | None = None) -> bool:
    """Remove a deployment.

    True if it is gone. Otherwise its credentials are, its name is free, and the loop deletes the rest.

    Its actions stay, as the audit log. A `successor` is saved in its place, and keeps its audience.
    """
    this = Deployment.objects.filter(pk=deployment.pk)
    if not this.update(revision=F("revision") + 1):  # This locks it, so of two removals one waits.
        return True
    if Pruning.objects.filter(deployment=deployment).exists():
        return False
    # Whoever is at work on it loses their lease, and so cannot commit.
    halt = {"due_at": None, "lease_token": None, "leased_until": None}
    this.update(
        name=f"{_prefix(deployment)}{deployment.name}"[:60],
        starting_note="its history is being deleted",
        sealed_credentials="",
        api_url="",
        **halt,
    )
    if successor:
        successor.save()
    removal.pass_on_audience(deployment, successor)
    what = "pointed at another Airflow" if successor else "removed"
    cause = f"{deployment.name} was {what}{user and f' by {user}'}"
    removal.keep_audit_log(deployment, deployment.name, cause)
    Notifier.objects.filter(deployment=deployment).update(**halt)  # First, so that no round adds mail afterwards.
    outbox.withhold_about(deployment, f"{cause}.")
    ordinals = BackfillRun.objects.filter(backfill__deployment=deployment)
    large = (ordinals, DagRun.objects.filter(dag__deployment=deployment), deployment.events.all())
    if not any(rows[FEW_ROWS:].exists() for rows in large):
        this.delete()
        return True
    deployment.backfills.update(**halt)
    deployment.backfills.filter(is_ordered=True, completed_at=None).update(is_cancelled=True)  # It takes no control.
    ordinals.filter(recheck_due=True).update(recheck_due=False)
    deployment.plans.exclude(due_at=None).update(**halt)
    Pruning.objects.create(name=f"removal {deployment.pk}", deployment=deployment)
    return False


def _prefix(deployment: Deployment) -> str:
    return f"removing-{deployment.pk}-"


def _empty(deployment: Deployment, deleter: "Deleter") -> None:
    with deleter.lease.transaction():  # For any action that was being stored while it was removed.
        name = deployment.name.removeprefix(_prefix(deployment))
        removal.keep_audit_log(deployment, name, f"{name} was removed")
    deleter.delete(deployment.findings.all())  # First, since they ask for attention.
    deleter.delete_backfills(deployment.backfills.all())
    # Said with EXISTS, or SQLite would search all of the deployment's rows, by another index, for each batch.
    runs = DagRun.objects.filter(Exists(deployment.dags.filter(pk=OuterRef("dag"))))
    events = LogEvent.objects.filter(Exists(Deployment.objects.filter(pk=OuterRef("deployment"), id=deployment.pk)))
    for rows in (deployment.plans.all(), runs, events):
        deleter.delete(rows)
    deployment.delete()


class Deleter:
    def __init__(self, lease: leases.Lease) -> None:
        self.lease = lease
        self.counts: Counter[str] = Counter()

    def delete(self, rows: QuerySet[Any]) -> None:
        for deployment_id, ids in _batches(rows):
            self._delete(deployment_id, rows.filter(pk__in=ids))

    def delete_backfills(self, backfills: QuerySet[Backfill]) -> None:
        """Delete backfills in short transactions.

        The ordinals go first, by their own index: SQLite would search a whole backfill for each batch of ids.
        """
        for deployment_id, ids in _batches(backfills):
            for pk in ids:
                this = backfills.filter(pk=pk)
                ordinals = BackfillRun.objects.filter(Exists(this), backfill=pk).order_by("ordinal")
                after = -1
                while batch := list(ordinals.filter(ordinal__gt=after).values_list("ordinal", flat=True)[:BATCH]):
                    for rows in (TaskColumn.objects.filter(Exists(this), backfill=pk), ordinals):
                        self._delete(deployment_id, rows.filter(ordinal__range=(batch[0], batch[-1])))
                    after = batch[-1]
                self._delete(deployment_id, this)

    def _delete(self, deployment_id: int | None, rows: QuerySet[Any]) -> None:
        with self.lease.transaction():
            if deployment_id:
                # This lock keeps the mirror's transactions out, and `rows` is judged again under it.
                Deployment.objects.filter(pk=deployment_id).update(revision=F("revision") + 1)
            started = time.monotonic()
            _, counts = rows.only("pk").delete()
        self.counts.update({label.partition(".")[2]: number for label, number in counts.items() if number})
        # SQLite has one writer and no queue, so the others need a gap to get their turn.
        time.sleep((time.monotonic() - started) / 2)


def _batches(rows: QuerySet[Any]) -> Iterator[tuple[int | None, list[Any]]]:
    """Ids by deployment. It walks the table by its key, so that no query looks at more than a batch."""
    model = rows.model
    way = "dag__deployment" if model is DagRun else "deployment" if hasattr(model, "deployment") else None
    after: dict[str, Any] = {}
    while True:
        window = model._default_manager.filter(**after).order_by("pk").values("pk")[:BATCH]
        if (last := window.aggregate(last=Max("pk"))["last"]) is None:
            return
        found = defaultdict(list)
        for pk, *owner in rows.filter(**after, pk__lte=last).values_list("pk", *filter(None, [way])):
            found[owner[0] if owner else None].append(pk)
        yield from found.items()
        after = {"pk__gt": last}
