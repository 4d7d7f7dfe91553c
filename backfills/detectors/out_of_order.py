"""A run started while a run with a lower ordinal was waiting (apache/airflow#76040).

Ordinals are compared, never dates, so reverse backfills need no special case. A run cleared after
later ones started is no inversion: its `queued_at` is later than their start.
"""

import heapq
from dataclasses import dataclass
from datetime import datetime

from backfills import wording
from backfills.date_names import DateNames
from backfills.detectors.facts import OutOfOrderFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.records import QUEUED, BackfillSnapshot, RunRecord

MOST_EVIDENCE_LINES = 5

ADVICE = (
    "If each date stands alone, no harm was done: acknowledge this. If a date builds on the one before, "
    "wait for the backfill to finish, then let Repair re-run it from the first bypassed date. "
    "Airflow does this when two schedulers promote runs at the same moment; an ordered backfill cannot."
)


@dataclass(frozen=True)
class _Wait:
    ordinal: int
    since: datetime
    until: datetime | None

    def covers(self, moment: datetime) -> bool:
        return self.since < moment and (self.until is None or moment < self.until)


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    runs = whole.own_runs()
    if _started_in_turn(runs):
        return on_record
    waits = sorted(filter(None, (_wait(ordinal, run) for ordinal, run in runs)), key=lambda w: w.since)
    starts = sorted((run.start_date, ordinal) for ordinal, run in runs if run.start_date)
    jumps, bypassed = _sweep(starts, waits)

    known = OutOfOrderFacts.from_stored(on_record.facts if on_record else None)
    known_jumpers = set(known.ordinals)
    new_jumps = [(started, ordinal) for started, ordinal in jumps if ordinal not in known_jumpers]
    if not new_jumps:
        return on_record

    evidence = list(on_record.evidence) if on_record else []
    room = max(MOST_EVIDENCE_LINES - len(evidence), 0)
    evidence += [_describe(ordinal, started, waits, whole.dates) for started, ordinal in new_jumps[:room]]
    jumpers = sorted(known_jumpers | {ordinal for _, ordinal in new_jumps})
    passed = sorted(bypassed.union(known.bypassed_ordinals))
    return Fault(
        kind=Kind.OUT_OF_ORDER,
        severity=Severity.WARNING,
        summary=f"{whole.dates.briefly(jumpers)} started ahead of {whole.dates.briefly(passed)}",
        evidence=evidence,
        advice=ADVICE,
        facts=OutOfOrderFacts(ordinals=jumpers, bypassed_ordinals=passed).to_stored(),
    )


def _started_in_turn(runs: list[tuple[int, RunRecord]]) -> bool:
    """The usual case, which is far cheaper to see than to rule every jump out."""
    latest, is_one_waiting = None, False
    for _, run in runs:
        if run.start_date:
            if is_one_waiting or (latest and run.start_date < latest):
                return False
            latest = run.start_date
        is_one_waiting |= run.state == QUEUED
    return True


def _wait(ordinal: int, run: RunRecord) -> _Wait | None:
    """When the run could have been started. Marked and cancelled runs never were, so say nothing."""
    if run.queued_at is None or not (run.state == QUEUED or run.start_date):
        return None
    until = None if run.state == QUEUED else run.start_date
    return _Wait(ordinal, max(run.queued_at, run.run_after), until)


def _sweep(starts: list[tuple[datetime, int]], waits: list[_Wait]) -> tuple[list[tuple[datetime, int]], set[int]]:
    """Walk through the starts in time, with the waiting runs in heaps by ordinal: n log n."""
    jumps: list[tuple[datetime, int]] = []
    bypassed: set[int] = set()
    waiting: list[tuple[int, int]] = []
    not_yet_bypassed: list[tuple[int, int]] = []
    arrived = 0
    for started, ordinal in starts:
        while arrived < len(waits) and waits[arrived].since < started:
            for heap in (waiting, not_yet_bypassed):
                heapq.heappush(heap, (waits[arrived].ordinal, arrived))
            arrived += 1
        while waiting and not waits[waiting[0][1]].covers(started):
            heapq.heappop(waiting)
        if waiting and waiting[0][0] < ordinal:
            jumps.append((started, ordinal))
        while not_yet_bypassed and not_yet_bypassed[0][0] < ordinal:
            lower, index = heapq.heappop(not_yet_bypassed)
            if waits[index].covers(started):
                bypassed.add(lower)
    return jumps, bypassed


def _describe(ordinal: int, started: datetime, waits: list[_Wait], dates: DateNames) -> str:
    passed = [wait for wait in waits if wait.ordinal < ordinal and wait.covers(started)]
    shortest_wait = started - max(wait.since for wait in passed)
    return (
        f"{dates.of([ordinal])} started at {wording.moment(started)} while "
        f"{dates.of(wait.ordinal for wait in passed)} had been queued for "
        f"{wording.duration(shortest_wait)}."
    )
