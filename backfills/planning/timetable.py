"""The dates and data intervals of Airflow's built-in cron and timedelta timetables."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from functools import cached_property
from typing import NamedTuple
from zoneinfo import ZoneInfo

from croniter import croniter


class Interval(NamedTuple):
    """A run's data interval. `start` is the run's logical date, and it is due at `end`."""

    start: datetime
    end: datetime


@dataclass(frozen=True)
class Timetable:
    """A DAG's schedule. It ticks by `cron` or every `delta_seconds`.

    A trigger timetable's interval is the `window_seconds` before each tick. With None there, it is a data
    interval timetable, whose intervals run from one tick to the next.
    """

    cron: str = ""
    zone_name: str | int = "UTC"
    delta_seconds: float = 0
    window_seconds: float | None = 0
    listed: Sequence[str] = ()
    """In place of a rule, the logical dates that Airflow listed for one range."""

    @cached_property
    def zone(self) -> tzinfo:
        return zone_of(self.zone_name)

    def in_zone(self, zone: tzinfo) -> "Timetable":
        offset = zone.utcoffset(None)
        return replace(self, zone_name=str(zone) if offset is None else int(offset.total_seconds()) or "UTC")

    def ticks_at(self, moment: datetime) -> bool:
        return next(self._ticks(moment)) == moment

    def tick_of(self, logical_date: datetime) -> datetime:
        """The tick that gives this logical date.

        A backfill's range selects ticks, which come after the logical dates where there is a window.
        """
        return logical_date + timedelta(seconds=self.window_seconds or 0)

    def aligned(self, moment: datetime, reference: datetime) -> datetime:
        """The first tick from `moment` on, of a timedelta schedule that has a run dated `reference`."""
        return moment + (self.tick_of(reference) - moment) % timedelta(seconds=self.delta_seconds)

    def intervals(self, first: datetime, last: datetime, now: datetime) -> Iterator[Interval]:
        """What a backfill over this range covers. A timedelta schedule counts from `first`."""
        if self.listed:
            yield from (Interval(date, date) for date in map(datetime.fromisoformat, self.listed))
            return
        ticks = self._ticks(first)
        tick = next(ticks)
        for following in ticks:
            if self.window_seconds is None:
                interval = Interval(tick, following)
            else:
                interval = Interval(tick - timedelta(seconds=self.window_seconds), tick)
            if tick > last or interval.end >= now:
                return
            yield interval
            tick = following

    def roughly_count(self, first: datetime, last: datetime) -> int:
        """The number of ticks, to within a day's worth, without listing them."""
        if last < first:
            return 0
        if not self.cron:
            return int((last - first).total_seconds() // self.delta_seconds) + 1
        fields = croniter.expand(self.cron)[0]
        minutes, hours = (size if field == ["*"] else len(field) for field, size in zip(fields, (60, 24), strict=False))
        seconds = 1 if len(fields) < 6 else 60 if fields[5] == ["*"] else len(fields[5])
        day_fields = self.cron.split()[2:5]
        days = (last - first) / timedelta(days=1)
        if day_fields != ["*"] * 3:
            each_day = croniter(" ".join(["0", "0", *day_fields]), self._wall(first))
            days, end = 0, self._wall(last)
            while each_day.get_next(datetime) <= end:
                days += 1
        return int(days * hours * minutes * seconds) + 1

    def _ticks(self, first: datetime) -> Iterator[datetime]:
        tick = first.astimezone(UTC)
        if not self.cron:
            while True:
                yield tick
                tick += timedelta(seconds=self.delta_seconds)
        cron = _Cron(self.cron)
        following = self._step(cron, tick, forward=True)
        if self._step(cron, following, forward=False) != tick:
            tick = following
        while True:
            yield tick
            tick = self._step(cron, tick, forward=True)

    def _step(self, cron: "_Cron", moment: datetime, *, forward: bool) -> datetime:
        wall = self._wall(moment)
        found = cron.after(wall) if forward else cron.before(wall)
        # An hourly schedule keeps its pace through a clock change. Any other keeps its time of day: in a
        # repeated hour the second occurrence, and in a skipped hour the same time after the change.
        if cron.is_hourly:
            return moment + (found - wall)
        return max(found.replace(tzinfo=self.zone, fold=fold).astimezone(UTC) for fold in (0, 1))

    def _wall(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone).replace(tzinfo=None)


class _Cron:
    """Ticks by the wall clock. croniter is slow, so the steps of a schedule that repeats weekly are remembered."""

    def __init__(self, expression: str) -> None:
        self._cron = croniter(expression)
        self.is_hourly = self._cron.expanded[1] == ["*"]
        fields = expression.lower().split()
        self._repeats_weekly = len(fields) == 5 and fields[2:4] == ["*", "*"] and not {"#", "l"} & set(fields[4])
        self._steps: dict[tuple[int, time], timedelta] = {}

    def after(self, wall: datetime) -> datetime:
        place_in_week = (wall.weekday(), wall.time())
        if not (self._repeats_weekly and place_in_week in self._steps):
            self._cron.set_current(wall, force=True)
            self._steps[place_in_week] = self._cron.get_next(datetime) - wall
        return wall + self._steps[place_in_week]

    def before(self, wall: datetime) -> datetime:
        self._cron.set_current(wall, force=True)
        found: datetime = self._cron.get_prev(datetime)
        return found


def zone_of(name: str | int) -> tzinfo:
    """Reads a zone as Airflow stores it: by name, or as an offset in seconds."""
    return ZoneInfo(name) if isinstance(name, str) else timezone(timedelta(seconds=name))


def from_summary(summary: str) -> Timetable | None:
    """A rough timetable, or None.

    From the API's summary of a schedule, which gives neither its time zone nor its intervals.
    """
    if match := re.fullmatch(r"(?:(\d+) days?, )?(\d+):(\d\d):(\d\d)", summary):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return Timetable(delta_seconds=timedelta(days, seconds, 0, 0, minutes, hours).total_seconds() or 1)
    try:
        return Timetable(cron=summary) if len(summary.split()) >= 5 and croniter(summary).get_next() else None
    except ValueError:
        return None
