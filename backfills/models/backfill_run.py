from datetime import datetime, timedelta
from itertools import takewhile

from django.db import models

from backfills.models.backfill import Backfill
from backfills.models.dag_run import DagRun
from backfills.planning.facts import ExistingRun
from backfills.progress.outcomes import LOST, UNSETTLED, Outcome
from backfills.progress.reruns import Rerun
from backfills.records import RunRecord

LONGEST_HISTORY = 200

Times = tuple[datetime | None, datetime | None, datetime | None]
TIME_FIELDS = ("queued_at", "start_date", "end_date")
NO_TIMES = (None, None, None)


class BackfillRun(models.Model):
    """One ordinal of a backfill. Its times are those seen while the run was this backfill's."""

    class Stage(models.TextChoices):
        """How far the release of an ordered run has got, while it is not plain from its outcome."""

        SENDING = "sending"
        IN_DOUBT = "in_doubt"

    OBSERVED_FIELDS = ("outcome", "kept_outcome", *TIME_FIELDS, "history", "tasks_due")
    DELETED_UNFINISHED = models.Q(outcome=Outcome.DELETED) & ~models.Q(kept_outcome__endswith="success")
    RELEASE_FIELDS = (
        *("run_id", "stage", "is_rerun", "sent_at"),
        *("queued_before", "is_excused", "skip_reason", "stored_rerun"),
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
    tasks_due = models.BooleanField(default=False, help_text="It has changed since its tasks were read.")

    run_id = models.CharField(max_length=250, blank=True)  # Empty in a native backfill.

    # Only for ordered backfills.
    interval_end = models.DateTimeField(null=True)
    stage = models.CharField(max_length=20, blank=True, choices=Stage)
    is_rerun = models.BooleanField(default=False, help_text="Its run exists, and is released by clearing it.")
    sent_at = models.DateTimeField(null=True)
    queued_before = models.DateTimeField(null=True, help_text="The run's queued_at before our clear.")
    is_excused = models.BooleanField(default=False, help_text="Its failure does not stop the backfill.")
    stored_rerun = models.JSONField(null=True, help_text="Which tasks run again; use it through `rerun`.")
    recheck_due = models.BooleanField(default=False, help_text="The mirror saw its run change.")

    class Meta:
        indexes = [
            models.Index(fields=["backfill", "outcome", "ordinal"], name="runs_by_outcome"),
            models.Index(fields=["backfill"], condition=models.Q(recheck_due=True), name="runs_to_recheck"),
            models.Index(fields=["backfill"], condition=models.Q(tasks_due=True), name="runs_with_tasks_due"),
            models.Index(fields=["run_id"], condition=models.Q(run_id__gt="", dag_run=None), name="runs_to_link"),
        ]
        constraints = [models.UniqueConstraint(fields=["backfill", "ordinal"], name="one_run_per_ordinal")]

    def __str__(self) -> str:
        return f"ordinal {self.ordinal}"

    @property
    def rerun(self) -> Rerun:
        return Rerun.from_stored(self.stored_rerun)

    def note_rerun(self, **changes: object) -> None:
        """Change some fields of `rerun`, without saving."""
        self.stored_rerun = Rerun.from_stored((self.stored_rerun or {}) | changes).to_stored()

    @property
    def full_history(self) -> list[dict[str, str]]:
        """Each change seen, with its times.

        The newest entry gets its times from the row's own, until a change replaces those.
        """
        if not self.history or self.outcome in LOST:
            return list(self.history)
        times = {name: at.isoformat() for name in TIME_FIELDS if (at := getattr(self, name))}
        return [*self.history[:-1], self.history[-1] | times]

    def observe(self, outcome: Outcome, run: RunRecord | ExistingRun | None, now: datetime) -> bool:
        """Take in what Airflow shows now, without saving. True if that is news."""
        times = (self.queued_at, self.start_date, self.end_date)
        seen = times_seen(outcome, run, times)
        if outcome == self.outcome and seen == times:
            return False
        earlier = self.full_history[1 - LONGEST_HISTORY :]
        if outcome not in LOST:
            self.kept_outcome = ""
        elif self.outcome not in (*LOST, *UNSETTLED):
            self.kept_outcome = self.outcome
        self.outcome = outcome.value
        self.tasks_due |= bool(self.start_date or seen[1])
        self.queued_at, self.start_date, self.end_date = seen
        self.history = [*earlier, history_entry(outcome, now)]
        return True

    def hand_over(self, since: datetime, now: datetime) -> None:
        """Give the run up to a later backfill, without saving. What was seen of it from `since` on is that one's."""
        entries = self.full_history
        own = list(
            takewhile(lambda entry: (_time(entry, "queued_at") or since - timedelta.resolution) < since, entries)
        )
        last = own[-1] if own else {"outcome": Outcome.WAITING.value}
        self.history, self.outcome = own, last["outcome"]
        self.queued_at, self.start_date, self.end_date = (_time(last, name) for name in TIME_FIELDS)
        self.observe(Outcome.TAKEN_OVER, None, now)


def _time(entry: dict[str, str], name: str) -> datetime | None:
    return datetime.fromisoformat(entry[name]) if name in entry else None


def times_seen(outcome: Outcome, run: RunRecord | ExistingRun | None, before: Times = NO_TIMES) -> Times:
    if outcome in LOST:
        return before
    return (run.queued_at, run.start_date, run.end_date) if run else NO_TIMES


def history_entry(outcome: Outcome, now: datetime) -> dict[str, str]:
    return {"seen_at": now.isoformat(), "outcome": outcome.value}
