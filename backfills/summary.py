"""Sums a stored backfill up: its ordinals as records, then its status, counts and pace."""

from collections import Counter
from datetime import datetime

from django.db.models import Q

from backfills import findings, pace
from backfills.models import Backfill, LogEvent
from backfills.models.changes import assign
from backfills.models.dag_run import RECORD_LOOKUPS
from backfills.outcomes import Outcome
from backfills.records import (
    QUEUED,
    EventKind,
    EventRecord,
    OrdinalRecord,
    QueueDigest,
    RunRecord,
    WholeBackfill,
)
from backfills.status import ACTIVE, status_of


def events_of(backfill: Backfill) -> list[EventRecord]:
    """What people did to the backfill, or to any run of its DAG, since it was created."""
    rows = LogEvent.objects.filter(
        Q(dag_id=backfill.dag.name) | Q(dag_id="", airflow_backfill_id=backfill.airflow_id),
        deployment_id=backfill.deployment_id,
        at__gte=backfill.created_at,
    ).exclude(kind=EventKind.MISMATCH)
    return [EventRecord._make(row) for row in rows.order_by("at").values_list(*EventRecord._fields)]


class Summary:
    """One pass over a backfill's stored ordinals."""

    def __init__(self, backfill: Backfill) -> None:
        self.backfill = backfill
        self.counts: Counter[str] = Counter()
        self.kept_counts: Counter[str] = Counter()
        self.ends: list[datetime] = []
        self.spans: list[tuple[datetime, datetime]] = []
        ordinals = []
        rows = backfill.runs.order_by("ordinal").values_list(
            *("outcome", "kept_outcome", "start_date", "end_date", "dag_run__removed_at"),
            *("ordinal", "logical_date", "partition_key", "skip_reason"),
            *(f"dag_run__{lookup}" for lookup in RECORD_LOOKUPS),
        )
        for outcome, kept, start, end, removed_at, *rest in rows.iterator():
            run = RunRecord._make(rest[4:]) if rest[4] is not None and removed_at is None else None
            ordinals.append(OrdinalRecord._make((*rest[:4], run)))
            self.counts[outcome] += 1
            self.kept_counts[kept or outcome] += 1
            if end:
                self.ends.append(end)
            if start and end and outcome in (Outcome.SUCCESS, Outcome.FAILED):
                self.spans.append((start, end))
        self.whole = WholeBackfill(
            backfill.as_record(), backfill.dag.as_record(), ordinals, events_of(backfill)
        )
        queued_ids = [run.airflow_id for _, run in self.whole.own_runs() if run.state == QUEUED]
        self.queue_digest = QueueDigest(len(queued_ids), sum(queued_ids))

    def save(self, now: datetime) -> None:
        """Store the sums and review the findings. Only for a backfill known to be whole."""
        backfill, ordinals = self.backfill, self.whole.ordinals
        first, last = (ordinals[0].logical_date, ordinals[-1].logical_date) if ordinals else (None, None)
        status = status_of(self.whole, self.kept_counts, now)
        ended_at = max(self.ends, default=backfill.completed_at or backfill.created_at)
        sums = {
            "status": status.value,
            "counts": dict(self.counts),
            "is_reversed": bool(first and last and first > last),
            "seconds_per_run": pace.seconds_per_run(self.spans),
            "queued_id_sum": self.queue_digest.id_sum,
            "ended_at": None if status in ACTIVE else ended_at,
        }
        changed = assign(backfill, sums)
        backfill.save(update_fields=changed)
        if findings.review_backfill(backfill, self.whole, now) or changed:
            backfill.touch()
