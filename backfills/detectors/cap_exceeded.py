"""More runs were running at once than the backfill's cap allows (apache/airflow#58752)."""

import heapq
from datetime import datetime

from backfills import wording
from backfills.detectors.facts import CapFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.progress.outcomes import latest_marks
from backfills.records import RUNNING, BackfillSnapshot

ADVICE = (
    "If the cap protects something, such as a source database, check that it coped. Two schedulers can each "
    "fill the same free place; an ordered backfill, or a pool, holds the limit."
)


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    cap = whole.ordered.highest_cap if whole.ordered else whole.backfill.max_active_runs
    # A person's mark can move a run's end to long after it stopped running.
    marked = latest_marks(whole.events)
    spans = sorted(
        (run.start_date, ordinal, run.end_date.timestamp() if run.end_date else float("inf"))
        for ordinal, run in whole.own_runs()
        if run.start_date and (run.state == RUNNING or (run.end_date and run.run_id not in marked))
    )
    running: list[tuple[float, int]] = []
    peak, peak_at = CapFacts.from_stored(on_record.facts).peak if on_record else cap, None
    for start, ordinal, end in spans:
        while running and running[0][0] <= start.timestamp():
            heapq.heappop(running)
        heapq.heappush(running, (end, ordinal))
        if len(running) > peak:
            peak, peak_at = len(running), start
    if peak_at is None:
        return on_record

    together = [ordinal for start, ordinal, end in spans if start <= peak_at and peak_at.timestamp() < end]
    return Fault(
        kind=Kind.CAP_EXCEEDED,
        severity=Severity.WARNING,
        summary=f"{wording.count(peak, 'run')} ran at once, over its cap of {cap}",
        evidence=[f"At {wording.moment(peak_at)}, {whole.dates.of(together)} were all running."],
        advice=ADVICE,
        facts=CapFacts(ordinals=sorted(together), peak=peak, cap=cap).to_stored(),
    )
