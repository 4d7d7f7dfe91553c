"""How fast a backfill is going, and when it will end."""

import math
import statistics
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

Span = tuple[datetime, datetime]

FEWEST_RUNS = 3
RECENT_RUNS = 200
# A longer time with nothing running is a pause, which says nothing about the pace.
LONGEST_GAP_SECONDS = 15.0
# What the scheduler adds to each run, between the end of one and the start of the next.
HANDOVER_SECONDS = 1.0
# The range allows this much for what the sample cannot show, such as other load on Airflow.
OWN_RUNS_MARGIN, HISTORY_MARGIN = 0.05, 0.3


class Forecast(NamedTuple):
    runs_per_hour: float
    earliest: datetime
    likely: datetime
    latest: datetime
    is_from_history: bool


def forecast(
    finished: Sequence[Span],
    running_since: Sequence[datetime],
    not_started: int,
    cap: int,
    history: Sequence[float],
    now: datetime,
) -> Forecast | None:
    """When a backfill will end, or None with too little to go by.

    `finished` are this backfill's runs, and `history` the seconds that other runs of its DAG took.
    """
    recent = sorted(finished)[-RECENT_RUNS:]
    is_from_history = len(recent) < FEWEST_RUNS
    durations = [(end - start).total_seconds() for start, end in recent] + (list(history) if is_from_history else [])
    if len(durations) < FEWEST_RUNS or cap < 1 or not (running_since or not_started):
        return None
    usual = max(statistics.mean(durations), 0.001)
    # A run under way counts as the share of a usual run that it has behind it.
    under_way = [min((now - start).total_seconds() / usual, 0.9) for start in running_since]
    if is_from_history:
        seconds_per_run = (usual + HANDOVER_SECONDS) / cap
    else:
        credited = [
            (start, start + timedelta(seconds=usual * share))
            for start, share in zip(running_since, under_way, strict=True)
        ]
        seconds_per_run = busy_seconds([*recent, *credited]) / (len(recent) + sum(under_way))

    left = not_started + len(under_way) - sum(under_way)
    # However high the cap, the last run takes its own time.
    seconds = max(left * seconds_per_run, usual * (1 if not_started else 1 - min(under_way)))
    spread = statistics.stdev(durations) / usual * math.sqrt(1 / len(durations) + 1 / max(left, 1))
    margin = 1 + 2 * spread + (HISTORY_MARGIN if is_from_history else OWN_RUNS_MARGIN)
    earliest, likely, latest = (now + timedelta(seconds=seconds * factor) for factor in (1 / margin, 1, margin))
    return Forecast(3600 / max(seconds_per_run, 0.001), earliest, likely, latest, is_from_history)


def with_arrivals(found: Forecast, every_seconds: float | None, now: datetime) -> Forecast | None:
    """The forecast for work that gains a run this often until it is done. None if it never is."""
    left_over = 1 - 3600 / found.runs_per_hour / every_seconds if every_seconds else 1
    if left_over <= 0:
        return None
    earliest, likely, latest = (now + (at - now) / max(left_over, 0.001) for at in found[1:4])
    return found._replace(earliest=earliest, likely=likely, latest=latest)


def slow_end(durations: Sequence[float]) -> float:
    """The duration that nine in ten of these stay within."""
    return sorted(durations)[int(0.9 * len(durations))]


def busy_seconds(spans: Sequence[Span]) -> float:
    """The wall-clock time that the runs took together, without the pauses between them."""
    in_order = sorted(spans)
    busy, reached = 0.0, in_order[0][0]
    for start, end in in_order:
        gap = (start - reached).total_seconds()
        if gap > 0:
            busy += gap if gap <= LONGEST_GAP_SECONDS else HANDOVER_SECONDS
            reached = start
        if end > reached:
            busy += (end - reached).total_seconds()
            reached = end
    return busy
