"""Where a backfill's time went, which tasks were slow, and which dates were unusual."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from backfills.progress.task_matrix import TaskMatrix
from backfills.progress.task_states import TimeSpent

SLOWEST_SHOWN = 3
FEWEST_RUNS = 5
# A date is unusual if it is this many times longer or shorter than usual, and differs by this much.
TIMES_THE_USUAL, SMALLEST_DIFFERENCE_SECONDS = 3, 30
LABELS = {
    "running": "running",
    "in_sensors": "in sensors",
    "queued": "queued",
    "in_pools": "waiting for a pool or a limit",
    "in_retries": "in retries",
}


class Share(NamedTuple):
    name: str
    """A field of `TimeSpent`."""
    label: str
    time: timedelta
    percent: float


class SlowTask(NamedTuple):
    task_id: str
    total: timedelta
    mean: timedelta


@dataclass(frozen=True)
class Timing:
    shares: list[Share]
    """Summed over tasks, so that with several at once they come to more than the time on the clock."""
    slowest: list[SlowTask]
    usual: timedelta | None
    is_usual_from_schedule: bool
    longer: list[int]
    shorter: list[int]
    """Ordinals, like `longer`."""


def timing_of(matrix: TaskMatrix, scheduled_seconds: Sequence[float] = ()) -> Timing:
    """`scheduled_seconds` is how long the DAG's scheduled runs take. With too few, its own runs are the measure."""
    totals = TimeSpent(*map(sum, zip(*matrix.spent.values(), strict=True)))
    shares = [
        Share(name, LABELS[name], timedelta(milliseconds=time), 100 * time / sum(totals))
        for name, time in totals._asdict().items()
        if time > 0
    ]
    at_work = {
        task_id: timedelta(milliseconds=each.running + each.in_sensors) for task_id, each in matrix.spent.items()
    }
    slowest = [
        SlowTask(task_id, at_work[task_id], at_work[task_id] / max(matrix.times_ended(task_id), 1))
        for task_id in sorted(at_work, key=lambda task_id: -at_work[task_id])[:SLOWEST_SHOWN]
        if at_work[task_id] >= timedelta(seconds=max(matrix.times_ended(task_id), 1))
    ]
    is_from_schedule = len(scheduled_seconds) >= FEWEST_RUNS
    measure = scheduled_seconds if is_from_schedule else [each for each in matrix.seconds if each is not None]
    if len(measure) < FEWEST_RUNS:
        return Timing(shares, slowest, None, False, [], [])
    usual = statistics.median(measure)
    above = max(usual * TIMES_THE_USUAL, usual + SMALLEST_DIFFERENCE_SECONDS)
    below = min(usual / TIMES_THE_USUAL, usual - SMALLEST_DIFFERENCE_SECONDS)
    odd = [
        (n, each) for n, each in enumerate(matrix.seconds, start=1) if each is not None and not below <= each <= above
    ]
    longer, shorter = ([n for n, each in odd if (each > usual) == is_longer] for is_longer in (True, False))
    return Timing(shares, slowest, timedelta(seconds=usual), is_from_schedule, longer, shorter)
