"""Keeps a large backfill's figures current between passes over all its ordinals."""

from collections import Counter
from datetime import datetime

from django.db.models import Count, Q, Sum
from django.utils import timezone

from backfills import detectors
from backfills.detectors.fault import PAST_EVENTS, Kind
from backfills.models import Backfill
from backfills.progress import outlines, summary
from backfills.progress.forecast import RECENT_RUNS
from backfills.progress.outcomes import UNSETTLED, Outcome
from backfills.progress.status import ACTIVE, status_of
from backfills.progress.stored_rows import rows_of
from backfills.progress.summary import Summary
from backfills.records import QUEUED, QueueDigest
from backfills.storage import bulk
from backfills.storage.bulk import Among

_STARTED = (Outcome.RUNNING, Outcome.SUCCESS, Outcome.FAILED)


def summary_or_tally(backfill: Backfill, now: datetime) -> Summary:
    """A tally of a large backfill that is resting and goes on as it was. Otherwise its whole summary."""
    is_resting = backfill.sum_not_before is not None and timezone.now() < backfill.sum_not_before
    if is_resting and backfill.total > summary.LARGE and backfill.status in ACTIVE:
        tally = Tally(backfill)
        if tally.suffices(now):
            return tally
    return Summary(backfill)


class Tally(Summary):
    """Counts that the database works out, and a pass over only the ordinals around those at work."""

    def __init__(self, backfill: Backfill) -> None:
        self._spreads = outlines.spreads_of(backfill)
        head = min(
            (self._spreads[each].first for each in (Outcome.QUEUED, Outcome.WAITING) if each in self._spreads),
            default=0,
        )
        self._front = max((self._spreads[each].last for each in _STARTED if each in self._spreads), default=0)
        near = {each for middle in (head, self._front) for each in range(middle - RECENT_RUNS, middle + RECENT_RUNS)}
        near.update(backfill.runs.filter(outcome=Outcome.RUNNING).values_list("ordinal", flat=True))
        super().__init__(backfill, (row for _, row in rows_of([backfill], Among("ordinal", near))))
        self.counts = Counter({outcome: spread.size for outcome, spread in self._spreads.items()})
        if backfill.is_native:
            self.queue_digest = _queue_digest(backfill)

    def suffices(self, now: datetime) -> bool:
        """Whether its status stands, and no finding is to open or to end at once."""
        backfill = self.backfill
        if (
            not any(self.counts[each] for each in UNSETTLED)
            or status_of(self.whole, self.counts, now) != backfill.status
        ):
            return False
        rows = backfill.findings.filter(Q(kind__in=PAST_EVENTS) | Q(resolved_at=None))
        on_record = set(rows.values_list("kind", flat=True).distinct())
        # What some of the ordinals show to have happened has happened.
        unseen = (detectors.BACKFILL_DETECTORS.get(kind) for kind in set(PAST_EVENTS) - on_record - self.whole.unjudged)
        return Kind.STALLED not in on_record and not any(detect(self.whole, now, None) for detect in unseen if detect)

    def store(self, now: datetime) -> bool:
        """Store the counts. The findings, and what else needs every ordinal, are owed a review."""
        backfill = self.backfill
        moved_at = max(self.whole.moved_at(), backfill.moved_at or backfill.created_at)
        changed = self._assign(status_of(self.whole, self.counts, now), {"moved_at": moved_at}, now)
        backfill.review_due = True
        bulk.save([backfill], [*changed, "review_due"])
        return outlines.refresh_letters(backfill, self._spreads, self._front) or bool(changed)


def _queue_digest(backfill: Backfill) -> QueueDigest:
    # A run that an ordered backfill cleared still names this one in Airflow.
    queued = backfill.runs.filter(
        outcome__in=[Outcome.QUEUED, Outcome.TAKEN_OVER],
        dag_run__state=QUEUED,
        dag_run__airflow_backfill_id=backfill.airflow_id,
        dag_run__removed_at=None,
    )
    return QueueDigest(**queued.aggregate(size=Count("*"), id_sum=Sum("dag_run__airflow_id", default=0)))
