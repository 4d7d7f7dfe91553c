"""An ordered backfill as the release loop holds it."""

import time
from datetime import datetime, timedelta

from django.utils import timezone

from backfills.alerts import raising
from backfills.linking import inputs
from backfills.models import Backfill, BackfillRun
from backfills.planning.facts import ExistingRun
from backfills.progress.halt import Halt
from backfills.progress.outcomes import IN_FLIGHT, UNSETTLED, Outcome
from backfills.progress.reasons import AWAITING_CONSENT, Hold
from backfills.progress.tally import summary_or_tally
from scheduler.leases import Lease

# Summing up gets at most this share of the loop's time.
SUMMING_SHARE = 0.1
SUM_AT_LEAST_EVERY = timedelta(seconds=20)


class ReleaseState:
    """Reads an ordered backfill, and stores what is found of it under its lease."""

    def __init__(self, backfill_id: int, lease: Lease) -> None:
        self._id, self.lease = backfill_id, lease
        self.reload()
        # Even with no news, a worker may have died before summing up, or the backfill may have stalled.
        summed_at = self.backfill.read_at
        is_recent = summed_at and timezone.now() - summed_at < SUM_AT_LEAST_EVERY
        self._has_news, self._next_sum = bool(self.backfill.completed_at or not is_recent), 0.0
        last_sent = self.backfill.runs.filter(outcome__in=IN_FLIGHT).order_by("-ordinal").first()
        self._changed_at = (last_sent and last_sent.sent_at) or timezone.now() - timedelta(minutes=1)

    def reload(self) -> None:
        self.backfill = Backfill.objects.select_related("dag", "deployment").get(pk=self._id)
        self.dag_id = self.backfill.dag.name

    def quiet_for(self) -> timedelta:
        return timezone.now() - self._changed_at

    def sum_up(self, *, unless_recent: bool = False) -> None:
        started = time.monotonic()
        if self._has_news and not (unless_recent and started < self._next_sum):
            summary = summary_or_tally(self.backfill, self._now())
            with self.lease.transaction():
                summary.save(self._now())
                self.lease.update(read_at=timezone.now())
            self._has_news, self._next_sum = False, started + (time.monotonic() - started) / SUMMING_SHARE

    def _halt(self, summary: str, detail: str) -> None:
        self._set_halt_reason(Halt(summary=summary, detail=detail).to_stored())

    def _set_halt_reason(self, reason: str) -> None:
        self.backfill.halt_reason = reason
        self.lease.update(halt_reason=reason)
        self._note_change()

    def _set_wait(self, sentence: str) -> None:
        if sentence != self.backfill.release_wait:
            self.backfill.release_wait = sentence
            self.lease.update(release_wait=sentence)
            self._note_change()

    def _set_hold(self, hold: Hold | None) -> None:
        if hold != self.backfill.hold:
            self.backfill.stored_hold = hold and hold.to_stored()
            with self.lease.transaction():
                self.lease.update(stored_hold=self.backfill.stored_hold)
                if hold and hold.cause == AWAITING_CONSENT:
                    raising.trial_ended(self.backfill)
                self.backfill.mark_changed()
            self._has_news = True

    def _record(
        self, backfill_run: BackfillRun, outcome: Outcome, run: ExistingRun | None = None, *, stage: str = ""
    ) -> None:
        is_news = backfill_run.observe(outcome, run, self._now())
        if is_news or stage or backfill_run.stage:
            backfill_run.stage = stage
            self._save(backfill_run)

    def _save(self, backfill_run: BackfillRun) -> None:
        with self.lease.transaction():
            backfill_run.save(update_fields=[*BackfillRun.OBSERVED_FIELDS, *BackfillRun.RELEASE_FIELDS])
            self.backfill.mark_changed()
            if self.backfill.chain_id and backfill_run.outcome not in UNSETTLED:
                inputs.wake_readers(backfill_run)
        self._note_change()

    def _note_change(self) -> None:
        self._has_news, self._changed_at = True, timezone.now()

    def _date(self, backfill_run: BackfillRun) -> str:
        return self.backfill.dates_of([backfill_run.ordinal])

    def _now(self) -> datetime:
        return self.backfill.deployment.airflow_now()
