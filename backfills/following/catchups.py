"""Tells a catch-up from a DAG that is merely late, and works out its dates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

from backfills.following.state import FEWEST_RUNS
from backfills.planning.timetable import Interval, Timetable, from_summary
from backfills.records import RunRecord

NEVER = datetime(9000, 1, 1, tzinfo=UTC)
CLOCK_CHANGE = timedelta(hours=1)
SAME_MOMENT = timedelta(seconds=5)  # Two schedulers' clocks may differ.
_TICKS_SAMPLED = 12
_STEP_OF_AN_UNKNOWN_SCHEDULE = timedelta(minutes=1)
_OFFSETS = sorted((timedelta(minutes=15 * n) for n in range(-48, 57)), key=lambda at: (at.seconds % 3600, abs(at)))


class Slot(NamedTuple):
    """A date that Airflow's scheduler has got past, with its run if it has one."""

    date: datetime
    run: RunRecord | None


def is_scheduled(run: RunRecord) -> bool:
    return run.run_type == "scheduled" and run.logical_date is not None


def date_of(run: RunRecord) -> datetime:
    return run.logical_date or run.run_after


def lateness(run: RunRecord) -> timedelta:
    """How long after it was due the scheduler created a run. It is zero for a run of which that cannot be told."""
    is_as_created = is_scheduled(run) and not run.clear_number
    return run.queued_at - run.run_after if is_as_created and run.queued_at else timedelta()


def may_be_catching_up(run: RunRecord, schedule: str) -> bool:
    """A cheap first test, from the summary of the DAG's schedule: further periods may have been due at its creation."""
    return lateness(run) >= (FEWEST_RUNS - 1) * min(_steps(schedule), default=_STEP_OF_AN_UNKNOWN_SCHEDULE) * 0.9


@lru_cache(maxsize=4096)
def _steps(schedule: str) -> frozenset[timedelta]:
    timetable, start = from_summary(schedule), datetime(2000, 1, 1, tzinfo=UTC)
    ticks = islice(timetable.intervals(start, NEVER, NEVER), _TICKS_SAMPLED) if timetable else ()
    try:
        return frozenset(later.start - earlier.start for earlier, later in pairwise(ticks))
    except ValueError:  # A cron expression that names its years.
        return frozenset()


def is_evenly_spaced(schedule: str) -> bool:
    """Whether its time zone can move its dates, but neither add nor remove one."""
    return len(_steps(schedule)) == 1


def tolerance_for(schedule: str) -> timedelta:
    """How far a clock change can move a date from where it was foreseen without the schedule's time zone."""
    return CLOCK_CHANGE if min(_steps(schedule), default=CLOCK_CHANGE) > 2 * CLOCK_CHANGE else timedelta()


def describes(timetable: Timetable, schedule: str) -> bool:
    """Whether a timetable has this summary. A DAG's summary is mirrored sooner than its definition."""
    rough = from_summary(schedule)
    return rough is not None and (rough.cron, rough.delta_seconds) == (timetable.cron, timetable.delta_seconds)


def fitted(schedule: str, runs: Sequence[RunRecord]) -> Timetable | None:
    """The timetable with this summary that gives these scheduled runs. The API tells neither zone nor intervals."""
    rough = from_summary(schedule)
    if rough is None or not runs:
        return None
    date, due = date_of(runs[-1]), runs[-1].run_after
    fitting = [rough]
    if rough.cron:
        fitting = [each for each in (rough.in_zone(timezone(at)) for at in _OFFSETS) if each.ticks_at(due)]
    if not fitting:
        return None
    best = max(fitting, key=lambda each: sum(each.ticks_at(run.run_after) for run in runs[-_TICKS_SAMPLED:]))
    by_interval = replace(best, window_seconds=None)
    if next(by_interval.intervals(date, NEVER, NEVER)) == (date, due):
        return by_interval
    return replace(best, window_seconds=(due - date).total_seconds())


def periods_from(timetable: Timetable, first: datetime, end_date: datetime | None) -> Iterator[Interval]:
    """A schedule's periods from one logical date on, whether or not they are due yet."""
    return timetable.intervals(timetable.tick_of(first), end_date or NEVER, NEVER)


def was_behind(run: RunRecord, next_due: datetime) -> bool:
    """Whether the next period was due already when this run was created."""
    return run.queued_at is not None and run.queued_at >= next_due


def is_out_of_turn(run: RunRecord, later: Sequence[RunRecord]) -> bool:
    """Whether a run was queued after a later date's, so not by its creation: the scheduler goes in order of date."""
    return any(run.queued_at and each.queued_at and each.queued_at < run.queued_at - SAME_MOMENT for each in later)


def lead_up(scheduled: Sequence[RunRecord]) -> list[RunRecord]:
    """The last of these runs, with those before it that were created while the DAG was behind without a break."""
    found = list(scheduled[-1:])
    for run in reversed(scheduled[:-1]):
        if not (lateness(run) and was_behind(run, found[-1].run_after)):
            break
        found.append(run)
    return found[::-1]


def is_catch_up(runs: Sequence[RunRecord], later_dues: Sequence[datetime]) -> bool:
    """Whether enough periods were overdue at once. `later_dues` are those of the periods that follow these runs."""
    dues = [*(run.run_after for run in runs), *later_dues][FEWEST_RUNS - 1 :]
    return any(lateness(run) and was_behind(run, due) for run, due in zip(runs, dues, strict=False))


def match(
    waiting: Sequence[datetime], runs: Sequence[RunRecord], before: RunRecord | None, tolerance: timedelta
) -> tuple[list[Slot], bool]:
    """What has become of the waiting dates that the scheduler has got past, and whether the DAG came level after them.

    `runs` are in order of date, and follow `before`. A scheduled one that was not foreseen gets a slot too, for as
    long as the DAG was behind.
    """
    slots, left = [], list(waiting)[::-1]
    for run in runs:
        date = date_of(run)
        while left and left[-1] < date - tolerance:
            slots.append(Slot(left.pop(), None))
        if left and abs(left[-1] - date) <= (tolerance if is_scheduled(run) else timedelta()):
            left.pop()
        elif not is_scheduled(run):
            continue
        elif not left and before and not was_behind(before, run.run_after):
            return slots, True
        slots.append(Slot(date, run))
        before = run if is_scheduled(run) else before
    return [*slots, *(Slot(date, None) for date in reversed(left))], False
