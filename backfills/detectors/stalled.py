"""No run has started or ended for far longer than this DAG's runs take, and nobody paused it."""

import statistics
from datetime import datetime, timedelta

from backfills import wording
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.progress import forecast
from backfills.records import RUNNING, UNFINISHED, BackfillSnapshot

SHORTEST_STALL = timedelta(minutes=15)
TIMES_THE_USUAL = 3
# With no finished run to go by, a running run may simply be a long one.
STALL_WITHOUT_HISTORY = timedelta(hours=6)

ADVICE = "The backfill's page says what it is waiting for, and the remedy."


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    backfill, runs = whole.backfill, [run for _, run in whole.own_runs()]
    is_paused = backfill.is_paused or (whole.dag and whole.dag.is_paused)
    is_held = is_paused or (whole.ordered and (whole.ordered.halt_reason or whole.ordered.is_held))
    is_open = not backfill.completed_at
    has_work = any(run.state in UNFINISHED for run in runs) or (is_open and (whole.ordered or whole.following))
    if is_held or not has_work or (whole.following and whole.following.stranded_by):
        return None

    last = whole.moved_at()
    own = [(run.end_date - run.start_date).total_seconds() for run in runs if run.start_date and run.end_date]
    durations = [*own, *whole.history]
    # Near the slow end, so that a DAG whose runs vary is not flagged for each long one.
    usual = timedelta(seconds=forecast.slow_end(durations)) if durations else None
    limit = SHORTEST_STALL
    if any(run.state == RUNNING for run in runs):
        limit = STALL_WITHOUT_HISTORY if usual is None else max(limit, TIMES_THE_USUAL * usual)
    if now - last <= limit:
        return None

    evidence = [f"No run has been queued, started or ended since {wording.moment(last)}."]
    if durations:
        evidence.append(
            f"A run of this DAG usually takes {wording.duration(timedelta(seconds=statistics.median(durations)))}."
        )
    return Fault(
        kind=Kind.STALLED,
        severity=Severity.WARNING,
        summary=f"No progress for over {wording.duration(limit)}",
        evidence=evidence,
        advice=ADVICE,
    )
