"""Queued runs in a backfill that Airflow has closed (apache/airflow#68721, #72337).

The scheduler ignores `completed_at` and obeys `is_paused`. So the runs of a closed, paused backfill
never start, and those of one that was merely closed early do. A run that someone cleared after a
normal finish is no fault: it starts on the next loop.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from backfills import wording
from backfills.detectors.facts import StrandedFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.progress.status import was_cancelled
from backfills.records import FAILED, QUEUED, BackfillSnapshot, EventKind, RunRecord

# A creator that was overtaken by the closing goes on queueing runs straight afterwards.
CREATION_RESUMES_WITHIN = timedelta(minutes=10)

NEVER_START_ADVICE = (
    "Unpausing, cancelling and clearing again do not help, and a new backfill skips these dates as in "
    "flight. Repair marks the runs failed, then backfills exactly those dates."
)
CLOSED_EARLY_ADVICE = (
    "Let it run, and follow it here. Airflow now refuses to pause or cancel it (pause the DAG instead), "
    "and would accept a second backfill of this DAG: do not start one until these runs end."
)


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    closed = whole.backfill.completed_at
    queued = [(ordinal, run) for ordinal, run in whole.own_runs() if run.state == QUEUED]
    failed = _failed_by_repair(whole)
    if on_record and failed and all(ordinal in whole.under_repair for ordinal, _ in queued):
        # The repair itself destroys the evidence, so what was recorded stays.
        advice = (
            f"A repair has marked {whole.dates.of(failed)} failed, and no backfill has taken them over yet. "
            "If it has stopped, start it again."
        )
        return replace(on_record, advice=advice)
    if closed is None or not queued or whole.ordered:
        return None
    if whole.backfill.is_paused or whole.backfill.max_active_runs < 1:
        return _never_start(whole, closed, queued)
    if _closed_early(whole, closed, [run for _, run in queued]):
        return _still_moving(whole, closed, queued)
    return None


def _failed_by_repair(whole: BackfillSnapshot) -> list[int]:
    """Failing the runs is only the first half of the cure."""
    return [n for n, run in whole.own_runs() if n in whole.under_repair and run.state == FAILED and not run.start_date]


def _closed_early(whole: BackfillSnapshot, closed: datetime, queued: Sequence[RunRecord]) -> bool:
    requeues = defaultdict(list)
    for event in whole.events:
        if event.kind == EventKind.CLEARED or (event.kind == EventKind.MARKED and event.state == QUEUED):
            requeues[event.run_id].append(event.at)

    def requeued_by_hand(run: RunRecord) -> bool:
        queued_at = run.queued_at
        if queued_at is None or queued_at <= closed:
            return False
        if any(at > closed for at in requeues[run.run_id]):
            return True
        if run.clear_number == 0:
            return run.was_scheduled
        # Only a reprocessing backfill clears runs itself. A clear logged with no run id may name any.
        blanket = (at for at in requeues[""] if closed < at <= queued_at < at + CREATION_RESUMES_WITHIN)
        return whole.backfill.reprocess == "none" or any(blanket)

    untouched = [run for run in queued if not requeued_by_hand(run)]
    if not untouched:
        return False
    runs = [run for _, run in whole.own_runs()]
    if any(_was_waiting_at(run, closed) for run in runs):
        return True

    # Every waiting run was queued after the closing: by the creator, or by a person whom the log missed.
    queued_later = [run.queued_at for run in runs if run.queued_at and run.queued_at > closed]
    creation_went_on = bool(queued_later) and min(queued_later) - closed < CREATION_RESUMES_WITHIN
    if not any(run.start_date and run.start_date < closed for run in runs):
        return creation_went_on or any(run.clear_number == 0 for run in untouched)
    # On SQLite runs appear one by one, so the scheduler can finish those it sees and close the backfill.
    last = runs[-1]
    return creation_went_on and last.clear_number == 0 and last in untouched


def _was_waiting_at(run: RunRecord, moment: datetime) -> bool:
    if run.queued_at is None or run.queued_at > moment:
        return False
    return run.state == QUEUED or (run.start_date is not None and run.start_date > moment)


def _never_start(whole: BackfillSnapshot, closed: datetime, queued: Sequence[tuple[int, RunRecord]]) -> Fault:
    if not whole.backfill.is_paused:
        cause = f"The backfill was closed at {wording.moment(closed)}, and its cap lets no run start."
    else:
        verb = "cancelled" if was_cancelled(whole) else "closed while paused"
        cause = f"The backfill was {verb} at {wording.moment(closed)}, which leaves it paused for good."
    return _fault(
        queued,
        will_start=False,
        summary=f"{wording.count(len(queued), 'queued run')} will never start",
        evidence=[cause, _queue_line(whole, queued)],
    )


def _still_moving(whole: BackfillSnapshot, closed: datetime, queued: Sequence[tuple[int, RunRecord]]) -> Fault:
    started = sum(1 for _, run in whole.own_runs() if run.start_date and run.start_date > closed)
    if whole.dag is None or whole.dag.is_stale:
        outlook = "they can start once Airflow finds the DAG again"
    elif whole.dag.is_paused:
        outlook = "they will start once the DAG is unpaused"
    else:
        outlook = "the runs are still moving" if started else "they will still start"
    evidence = [
        f"Airflow marked it complete at {wording.moment(closed)}, "
        f"{wording.duration(closed - whole.backfill.created_at)} after it was requested.",
        _queue_line(whole, queued),
    ]
    if started:
        evidence.append(f"{wording.count(started, 'run')} started after it was closed.")
    return _fault(
        queued,
        will_start=True,
        summary=f"Closed early with {wording.count(len(queued), 'run')} queued; {outlook}",
        evidence=evidence,
    )


def _queue_line(whole: BackfillSnapshot, queued: Sequence[tuple[int, RunRecord]]) -> str:
    times = [run.queued_at for _, run in queued if run.queued_at]
    since = f" since {wording.moment(max(times))}" if times else ""
    verb = "has" if len(queued) == 1 else "have"
    return f"{whole.dates.of(ordinal for ordinal, _ in queued)} {verb} been queued{since}."


def _fault(queued: Sequence[tuple[int, RunRecord]], *, will_start: bool, summary: str, evidence: list[str]) -> Fault:
    return Fault(
        kind=Kind.STRANDED_RUNS,
        severity=Severity.WARNING if will_start else Severity.CRITICAL,
        summary=summary,
        evidence=evidence,
        advice=CLOSED_EARLY_ADVICE if will_start else NEVER_START_ADVICE,
        facts=StrandedFacts(ordinals=[ordinal for ordinal, _ in queued], will_start=will_start).to_stored(),
    )
