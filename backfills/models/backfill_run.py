from datetime import datetime

from django.db import models

from backfills.models.backfill import Backfill
from backfills.models.dag_run import DagRun
from backfills.outcomes import IN_FLIGHT, LOST, Outcome
from backfills.records import RunRecord

LONGEST_HISTORY = 200


class BackfillRun(models.Model):
    """One ordinal of a backfill. Its times are those seen while the run was this backfill's."""

    OBSERVED_FIELDS = (
        "outcome",
        "kept_outcome",
        "queued_at",
        "start_date",
        "end_date",
        "history",
    )

    backfill = models.ForeignKey(Backfill, models.CASCADE, related_name="runs", db_index=False)
    ordinal = models.PositiveIntegerField()
    logical_date = models.DateTimeField(null=True)
    partition_key = models.CharField(max_length=250, blank=True)
    skip_reason = models.CharField(max_length=250, blank=True)
    dag_run = models.ForeignKey(DagRun, models.SET_NULL, null=True, related_name="places")

    outcome = models.CharField(max_length=20)
    kept_outcome = models.CharField(
        max_length=20, blank=True, help_text="How it had ended before it was deleted or taken over."
    )
    queued_at = models.DateTimeField(null=True)
    start_date = models.DateTimeField(null=True)
    end_date = models.DateTimeField(null=True)
    history = models.JSONField(default=list, help_text="Each change seen, oldest first.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["backfill", "ordinal"], name="one_run_per_ordinal")]

    def __str__(self) -> str:
        return f"ordinal {self.ordinal}"

    def observe(self, outcome: Outcome, run: RunRecord | None, now: datetime) -> bool:
        """Take in what Airflow shows now, without saving. True if that is news."""
        times = (self.queued_at, self.start_date, self.end_date)
        seen = times if run is None or outcome in LOST else (run.queued_at, run.start_date, run.end_date)
        if outcome == self.outcome and seen == times:
            return False
        if outcome not in LOST:
            self.kept_outcome = ""
        elif self.outcome not in (*LOST, *IN_FLIGHT):
            self.kept_outcome = self.outcome
        self.outcome = outcome.value
        self.queued_at, self.start_date, self.end_date = seen
        entry = {"seen_at": now.isoformat(), "outcome": self.outcome}
        if outcome not in LOST:
            names = ("queued_at", "start_date", "end_date")
            entry |= {name: at.isoformat() for name, at in zip(names, seen, strict=True) if at}
        self.history = [*self.history[1 - LONGEST_HISTORY :], entry]
        return True
