"""How fast a backfill is going."""

from collections.abc import Iterable
from datetime import datetime

FEWEST_RUNS = 3
RECENT_RUNS = 100
# A longer time with nothing running is a pause, which says nothing about the pace.
LONGEST_GAP_SECONDS = 30.0


def seconds_per_run(spans: Iterable[tuple[datetime, datetime]]) -> float | None:
    """Wall-clock seconds that each recent run added, from the start and end of finished runs."""
    recent = sorted(spans)[-RECENT_RUNS:]
    if len(recent) < FEWEST_RUNS:
        return None
    busy, reached = 0.0, recent[0][0]
    for start, end in recent:
        if start > reached:
            busy += min((start - reached).total_seconds(), LONGEST_GAP_SECONDS)
            reached = start
        if end > reached:
            busy += (end - reached).total_seconds()
            reached = end
    return busy / len(recent)
