"""The scheduler failed a task because its executor disagreed about it (apache/airflow#67287, #72716).

The log row is the only evidence: afterwards the task looks like an ordinary retry, and before Airflow 3.4 the lost
try gets no history row.
"""

from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter
from typing import TypeVar

from backfills import wording
from backfills.detectors.facts import MismatchFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.records import FAILED, QUEUED, SUCCESS, EventKind, EventRecord, TryRecord

Owner = TypeVar("Owner")
LONGEST_REASON_IN_A_SUMMARY = 80

# Outcome: severity, the end of the summary, advice.
_OUTCOMES = {
    "lost": (
        Severity.CRITICAL,
        "the task was lost",
        "Repair clears the task and its downstream. If its backfill was cancelled, use Retry there instead.",
    ),
    "retrying": (Severity.WARNING, "it is being retried", "Wait for the retry; this finding follows it."),
    "recovered": (
        Severity.INFO,
        "the retry recovered",
        "It cost one retry. Check that the task is safe to run twice.",
    ),
    "skipped": (Severity.WARNING, "the task was then skipped", "Check whether its work is still needed."),
    "overridden": (Severity.INFO, "the task was then set by hand", "Check that its work was really done."),
    "unknown": (Severity.INFO, "the task is no longer in Airflow", "Check that its work was really done."),
}


def is_fault(event: EventRecord) -> bool:
    """Whether a logged mismatch is a fault. Clearing a running task logs one too, with the task `restarting`."""
    return event.state != "restarting"


def with_lost_heartbeat(event: EventRecord, others: Iterable[EventRecord]) -> EventRecord:
    """A mismatch with its true reason, if it only follows from Airflow's ending a try that had gone silent."""
    try_of = attrgetter("dag_id", "run_id", "task_id", "map_index", "try_number")
    is_silent = any(each.kind == EventKind.HEARTBEAT_LOST and try_of(each) == try_of(event) for each in others)
    return event._replace(executor_reason="it stopped sending heartbeats") if is_silent else event


def key_of(event: EventRecord) -> str:
    return f"{event.run_id}/{event.task_id}/{event.map_index}/{event.try_number}/{event.region}".removesuffix("/")


def owner_at(moment: datetime, candidates: Iterable[tuple[datetime, Owner]]) -> Owner | None:
    """Of the backfills that ever held the run, by creation time, the one that held it at `moment`."""
    earlier = [candidate for candidate in candidates if candidate[0] <= moment]
    return max(earlier, key=lambda candidate: candidate[0])[1] if earlier else None


def detect(
    event: EventRecord, tries: Iterable[TryRecord], ordinal: int | None, on_record: Fault | None = None
) -> Fault | None:
    """Judges one logged mismatch by what became of its task."""
    if not is_fault(event):
        return None
    task_of = attrgetter("run_id", "task_id", "map_index", "region")
    since = sorted(
        (t for t in tries if task_of(t) == task_of(event) and t.try_number >= event.try_number),
        key=lambda t: t.try_number,
    )
    current = next((t for t in since if t.is_current), None)
    # A settled verdict is history: purging or re-running the task later does not change it.
    verdict = on_record and MismatchFacts.from_stored(on_record.facts).outcome
    if verdict == "recovered" or (verdict and verdict != "retrying" and current is None):
        return on_record

    outcome = _outcome(event, since, current)
    severity, ending, advice = _OUTCOMES[outcome]
    name = event.task_id if event.map_index < 0 else f"{event.task_id}[{event.map_index}]"
    after_deferral, deferral_phrase, deferral_line = _deferral(event)
    evidence = [_report_line(event, name), deferral_line]
    if current:
        evidence.append(f"The task is now {current.state or 'waiting'} on try {current.try_number}.")
    summary = f"A state mismatch failed task {name}{deferral_phrase}; {ending}"
    if event.executor_reason:
        summary = f"Task {name} died outside Airflow ({event.executor_reason[:LONGEST_REASON_IN_A_SUMMARY]}); {ending}"
        evidence[1] = f"The reason given: {event.executor_reason}"
        advice = f"Airflow's records are not at fault: look at the worker or the pod. {advice}"
    elif after_deferral is not False:
        advice += " A late report from a deferred task's worker causes this; one more retry absorbs it."
    return Fault(
        kind=Kind.STATE_MISMATCH,
        severity=severity,
        summary=summary,
        evidence=evidence,
        advice=advice,
        facts=MismatchFacts(
            run_id=event.run_id,
            task_id=event.task_id,
            map_index=event.map_index,
            try_number=event.try_number,
            after_deferral=after_deferral,
            outcome=outcome,
            ordinals=[] if ordinal is None else [ordinal],
            **{"region": event.region} if event.region else {},
            **{"executor_reason": event.executor_reason} if event.executor_reason else {},
        ).to_stored(),
        key=key_of(event),
    )


def _outcome(event: EventRecord, since: list[TryRecord], current: TryRecord | None) -> str:
    if any(later.state == SUCCESS and later.try_number > event.try_number for later in since):
        return "recovered"
    if current is None or current.state == "removed":
        return "unknown"
    # A run that times out or is marked leaves its unfinished tasks skipped.
    endings = {FAILED: "lost", "upstream_failed": "lost", SUCCESS: "overridden", "skipped": "skipped"}
    return endings.get(current.state, "retrying")


def _report_line(event: EventRecord, name: str) -> str:
    subject = f"try {event.try_number} of {name} in run {event.run_id}"
    if not event.executor_state:
        return f"At {wording.moment(event.at)} Airflow logged a state mismatch for {subject}."
    return (
        f"At {wording.moment(event.at)} the executor reported {event.executor_state} for {subject}, "
        f"while Airflow had it as {event.state}."
    )


def _deferral(event: EventRecord) -> tuple[bool | None, str, str]:
    """Whether it followed a deferral (None where that is inferred), a phrase and a line of evidence."""
    if event.deferred_at:
        return True, " after a deferral", f"That try had deferred at {wording.moment(event.deferred_at)}."
    # Airflow 3.0 logs no deferrals, but only a resumed task is waiting again after a clean exit.
    if event.executor_state == SUCCESS and event.state in (QUEUED, "scheduled"):
        line = "Airflow logged no deferral; one is inferred from these two states."
        return None, ", probably after a deferral", line
    return False, "", "It did not follow a deferral."
