"""Tells the runs in a backfill's range that are on its schedule from those that only lie between its dates."""

from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from croniter import croniter

from backfills.planning.timetable import Timetable
from backfills.records import FAILED, BackfillRecord, RunRecord

Beat = Callable[[RunRecord], bool]
RUNS_SAMPLED = 50


def on_the_beat(backfill: BackfillRecord, runs: Sequence[RunRecord], timetable: Timetable | None) -> list[RunRecord]:
    """The backfill's own runs, and the others that may stand on one of its dates."""
    own = [run for run in runs if run.airflow_backfill_id == backfill.airflow_id]
    beat = None
    if timetable and timetable.cron:
        beat = _cron_beat(timetable.cron, own[:: len(own) // RUNS_SAMPLED + 1])
    elif timetable:
        beat = _delta_beat(timedelta(seconds=timetable.delta_seconds), backfill, own)
    return [
        run
        for run in runs
        if run.airflow_backfill_id == backfill.airflow_id
        or (beat(run) if beat else not _would_have_been_taken(run, backfill))
    ]


def _delta_beat(delta: timedelta, backfill: BackfillRecord, own: Sequence[RunRecord]) -> Beat | None:
    """A timedelta schedule counts from the start of the range, wherever the DAG's other runs lie."""
    anchor = next((run.logical_date for run in own if run.logical_date), backfill.from_date)

    def beat(run: RunRecord) -> bool:
        times = (run.logical_date,) if own else (run.logical_date, run.run_after)
        return any(at and not (at - anchor) % delta for at in times)

    return beat if all(map(beat, own)) else None


def _cron_beat(expression: str, own: Sequence[RunRecord]) -> Beat | None:
    """The API does not give the time zone, so any counts in which the backfill's own runs are ticks."""
    fields = croniter.expand(expression)[0]
    minutes, hours = (range(size) if field == ["*"] else field for field, size in zip(fields, (60, 24), strict=False))
    each_day = " ".join(["0", "0", *expression.split()[2:5]])

    @cache
    def has_ticks(day: date) -> bool:
        return bool(croniter.match(each_day, datetime.combine(day, time())))

    def is_tick(run: RunRecord, zone: tzinfo) -> bool:
        # With an interval, a trigger timetable's tick is when the run is due.
        times = (run.logical_date,) if run.run_type == "manual" else (run.logical_date, run.run_after)
        walls = (wall_clock(at, zone) for at in times if at)
        return any(wall.minute in minutes and wall.hour in hours and has_ticks(wall.date()) for wall in walls)

    def wall_clock(at: datetime, zone: tzinfo) -> datetime:
        """The local time of a tick.

        A tick in an hour that the clock skips comes an hour late, so it is read by the clock of before.
        """
        wall = at.astimezone(zone)
        return wall if wall.hour in hours else (at - timedelta(hours=1)).astimezone(zone) + timedelta(hours=1)

    zones = [zone for zone in _zones() if all(is_tick(run, zone) for run in own)]
    return (lambda run: any(is_tick(run, zone) for zone in zones)) if zones else None


@cache
def _zones() -> list[tzinfo]:
    return [UTC, *map(ZoneInfo, sorted(available_timezones()))]


def _would_have_been_taken(run: RunRecord, backfill: BackfillRecord) -> bool:
    """Had it been on one of the backfill's dates, the backfill would have re-run it."""
    had_ended = run.end_date is not None and run.end_date < backfill.created_at
    return had_ended and (backfill.reprocess == "completed" or (backfill.reprocess, run.state) == ("failed", FAILED))
