"""What became of one ordinal."""

from collections.abc import Iterable
from enum import StrEnum

from backfills.planning.facts import ExistingRun
from backfills.records import FAILED, QUEUED, RUNNING, SUCCESS, EventKind, EventRecord, RunRecord


class Outcome(StrEnum):
    """What became of one run. Worst first: a grid cell that stands for many runs shows the first that occurs."""

    FAILED = "failed"
    MARKED_FAILED = "marked_failed"
    UNKNOWN = "unknown"
    RUNNING = "running"
    QUEUED = "queued"
    WAITING = "waiting"
    CANCELLED = "cancelled"
    DELETED = "deleted"
    TAKEN_OVER = "taken_over"
    MARKED_SUCCESS = "marked_success"
    SUCCESS = "success"
    SKIPPED = "skipped"

    @property
    def label(self) -> str:
        special = {"success": "succeeded", "marked_success": "marked successful"}
        return special.get(self.value, self.value.replace("_", " "))


IN_FLIGHT = (Outcome.QUEUED, Outcome.RUNNING)
UNSETTLED = (*IN_FLIGHT, Outcome.WAITING)
FAILURES = (Outcome.FAILED, Outcome.MARKED_FAILED)
RETRYABLE = (*FAILURES, Outcome.CANCELLED)
# The run is no longer this backfill's; the ordinal keeps what we last saw of it.
LOST = (Outcome.DELETED, Outcome.TAKEN_OVER)


def latest_marks(events: Iterable[EventRecord]) -> dict[str, EventRecord]:
    """The last time a person set each run's state, by run id."""
    marks = sorted((event for event in events if event.kind == EventKind.MARKED), key=lambda e: e.at)
    return {event.run_id: event for event in marks}


def outcome_of(
    run: RunRecord | None, *, backfill_id: int | None, skip_reason: str = "", mark: EventRecord | None = None
) -> Outcome:
    if run is None:
        return Outcome.SKIPPED if skip_reason else Outcome.DELETED
    if run.airflow_backfill_id != backfill_id:
        return Outcome.TAKEN_OVER
    return outcome_of_own(run, mark)


def outcome_of_own(run: RunRecord | ExistingRun, mark: EventRecord | None = None) -> Outcome:
    if run.state in (QUEUED, RUNNING):
        return Outcome.QUEUED if run.state == QUEUED else Outcome.RUNNING
    if run.state not in (SUCCESS, FAILED):
        return Outcome.UNKNOWN
    if run.state == FAILED and run.start_date is None and run.end_date is None:
        return Outcome.CANCELLED
    if run.start_date is None or _set_by_hand(run, mark):
        return Outcome.MARKED_SUCCESS if run.state == SUCCESS else Outcome.MARKED_FAILED
    return Outcome.SUCCESS if run.state == SUCCESS else Outcome.FAILED


def _set_by_hand(run: RunRecord | ExistingRun, mark: EventRecord | None) -> bool:
    """A run marked after it started keeps its start date, so only the log can tell."""
    if mark is None or mark.state != run.state:
        return False
    return run.queued_at is None or mark.at >= run.queued_at
