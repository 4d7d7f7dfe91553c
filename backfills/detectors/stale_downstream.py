"""A downstream date's reading tasks ran before its input was last rebuilt."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from backfills import wording
from backfills.date_names import name_dates
from backfills.detectors.facts import StaleFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.records import SUCCESS, TaskRecord

MOST_EVIDENCE_LINES = 5


class Staleness(NamedTuple):
    read_at: datetime
    rebuilt_at: datetime
    path: list[str]
    """The DAGs from the one that was rebuilt to the one that was read."""


def read_at(tasks: Iterable[TaskRecord], readers: Collection[str] | None) -> datetime | None:
    """When the first of a run's reading tasks began the try that succeeded."""
    return min((each.start_date for each in _done(tasks, readers) if each.start_date), default=None)


def written_at(tasks: Iterable[TaskRecord], writers: Collection[str] | None) -> datetime | None:
    return max((each.end_date for each in _done(tasks, writers) if each.end_date), default=None)


def _done(tasks: Iterable[TaskRecord], task_ids: Collection[str] | None) -> list[TaskRecord]:
    return [each for each in tasks if each.state == SUCCESS and (task_ids is None or each.task_id in task_ids)]


def detect(upstream: str, downstream: str, zone: tzinfo, stale: Sequence[tuple[datetime, Staleness]]) -> Fault:
    """The fault of one link, from its stale dates, oldest first."""
    dates = [date for date, _ in stale]
    evidence = [_line(name_dates([date], zone), each) for date, each in stale[:MOST_EVIDENCE_LINES]]
    if (more := len(stale) - MOST_EVIDENCE_LINES) > 0:
        evidence.append(f"The same holds for {wording.count(more, 'more date')}.")
    return Fault(
        kind=Kind.STALE_DOWNSTREAM,
        severity=Severity.WARNING,
        summary=f"{downstream} was built from old data of {upstream} on {name_dates(dates, zone)}",
        evidence=evidence,
        advice="Rebuild those dates, and what was built from them. If the data did not change, acknowledge this.",
        facts=StaleFacts(upstream_dag_id=upstream, stale_dates=[date.isoformat() for date in dates]).to_stored(),
        key=upstream,
    )


def _line(date: str, stale: Staleness) -> str:
    read, rebuilt = wording.moment(stale.read_at), wording.moment(stale.rebuilt_at)
    origin, *between = stale.path
    lag = f", and {wording.names(between)} has not caught up" if between else ""
    return f"{date} read its input at {read}. {origin} was rebuilt at {rebuilt}{lag}."
