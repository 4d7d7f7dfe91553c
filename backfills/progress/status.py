"""A backfill's true status. It comes from the runs: Airflow's `completed_at` can be wrong."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from enum import StrEnum

from backfills.progress.outcomes import Outcome
from backfills.records import BackfillRecord, BackfillSnapshot, EventKind

# Airflow commits a backfill first and its runs later; 3.3 allows this long in between.
CREATION_ALLOWANCE = timedelta(minutes=2)


class Status(StrEnum):
    READING = "reading"
    CREATING = "creating"
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    STOPPED = "stopped"
    STRANDED = "stranded"
    CANCELLING = "cancelling"
    SUCCESS = "success"
    FAILED = "failed"
    CANCELLED = "cancelled"
    FINISHED = "finished"
    EMPTY = "empty"
    REMOVED = "removed"

    @property
    def label(self) -> str:
        return _LABELS.get(self, self.value.capitalize())


_LABELS = {
    Status.READING: "Being read",
    Status.CREATING: "Being created",
    Status.SUCCESS: "Succeeded",
    Status.FAILED: "Had failures",
    Status.EMPTY: "No runs",
    Status.REMOVED: "Gone from Airflow",
}
ACTIVE = (
    Status.READING,
    Status.CREATING,
    Status.QUEUED,
    Status.RUNNING,
    Status.WAITING,
    Status.PAUSED,
    Status.STOPPED,
    Status.STRANDED,
    Status.CANCELLING,
)

MOVING = (Status.CREATING, Status.QUEUED, Status.RUNNING, Status.CANCELLING)


def is_being_created(backfill: BackfillRecord, now: datetime) -> bool:
    """Whether having no runs is still normal for this backfill."""
    return (
        backfill.from_date <= backfill.to_date
        and backfill.completed_at is None
        and now - backfill.created_at <= CREATION_ALLOWANCE
    )


def was_cancelled(whole: BackfillSnapshot, counts: Mapping[str, int] | None = None) -> bool:
    """Whether a native backfill was cancelled.

    Airflow has no such flag, and a backfill paused during its last runs ends looking the same.
    """
    backfill = whole.backfill
    if not (backfill.is_paused and backfill.completed_at):
        return False
    if counts and counts.get(Outcome.CANCELLED):
        return True
    # A request logged after the backfill closed was refused.
    return any(
        event.kind == EventKind.CANCELLED
        and event.airflow_backfill_id == backfill.airflow_id
        and backfill.created_at <= event.at <= backfill.completed_at
        for event in whole.events
    )


def status_of(whole: BackfillSnapshot, counts: Mapping[str, int], now: datetime) -> Status:
    """A backfill's status, from its runs.

    `counts` has the number of ordinals by outcome, using the kept outcome of a lost run.
    """
    backfill = whole.backfill
    if not whole.ordinals:
        return Status.CREATING if is_being_created(backfill, now) else Status.EMPTY
    queued, running = counts.get(Outcome.QUEUED), counts.get(Outcome.RUNNING)
    if whole.ordered:
        if whole.ordered.is_cancelled:
            return Status.CANCELLED if backfill.completed_at else Status.CANCELLING
        if whole.ordered.halt_reason:
            return Status.STOPPED
        if counts.get(Outcome.WAITING) and backfill.is_paused:
            return Status.PAUSED
        if whole.ordered.is_resting and counts.get(Outcome.WAITING) and not (queued or running):
            return Status.WAITING
        queued = queued or counts.get(Outcome.WAITING)
    elif whole.following:
        if whole.following.stranded_by and queued and not running:
            return Status.STRANDED
        queued = queued or counts.get(Outcome.WAITING) or whole.following.expects_dates
    elif queued and (backfill.is_paused or (backfill.completed_at and backfill.max_active_runs < 1)):
        return Status.STRANDED if backfill.completed_at else Status.PAUSED
    elif was_cancelled(whole, counts):
        return Status.CANCELLING if running else Status.CANCELLED
    if queued or running:
        if whole.dag and whole.dag.is_paused:
            return Status.PAUSED
        if whole.dag and whole.dag.is_stale:
            return Status.QUEUED
        # Between two runs at a cap of one nothing is running, but the backfill is not waiting.
        has_begun = running or any(run.start_date for _, run in whole.own_runs())
        return Status.RUNNING if has_begun else Status.QUEUED
    if counts.get(Outcome.FAILED) or counts.get(Outcome.MARKED_FAILED):
        return Status.FAILED
    succeeded = counts.get(Outcome.SUCCESS, 0) + counts.get(Outcome.MARKED_SUCCESS, 0)
    if succeeded and succeeded + counts.get(Outcome.SKIPPED, 0) == len(whole.ordinals):
        return Status.SUCCESS
    return Status.FINISHED
