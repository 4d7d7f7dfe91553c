"""Names a backfill's runs in sentences. The grid goes by ordinal, but people think in dates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta, tzinfo
from itertools import pairwise

from backfills import wording

MOST_STRETCHES = 6
DAY, HOUR = timedelta(days=1), timedelta(hours=1)


@dataclass(frozen=True)
class DateNames:
    """Words a backfill's ordinals as dates.

    It needs the ordinals that it will be asked for, and the first two and the last of the backfill.
    """

    dates: Mapping[int, datetime | str] = field(default_factory=dict)
    """By ordinal: the logical date, or the partition's key."""
    zone: tzinfo = UTC

    def of(self, ordinals: Iterable[int]) -> str:
        """The dates of these ordinals. For example "1-20 March 2025, 25 March 2025"."""
        return self._text(sorted(set(ordinals)), with_year=True)

    def briefly(self, ordinals: Iterable[int]) -> str:
        """The dates of these ordinals, in short.

        For a headline: without the year, if the whole backfill lies in one.
        """
        years = {at.year for at in self._local([min(self.dates, default=0), max(self.dates, default=0)])}
        return self._text(sorted(set(ordinals)), with_year=len(years) > 1)

    def _local(self, ordinals: Iterable[int]) -> list[datetime]:
        return [at.astimezone(self.zone) for n in ordinals if isinstance(at := self.dates.get(n), datetime)]

    def _text(self, ordinals: list[int], *, with_year: bool) -> str:
        if not ordinals or not all(self.dates.get(ordinal) for ordinal in ordinals):
            return wording.ordinals(ordinals)
        dates = self._local(ordinals)
        if len(dates) < len(ordinals):
            series = wording.stretches(ordinals)
            keys = [" to ".join(dict.fromkeys(str(self.dates[end]) for end in ends)) for ends in series]
            return _joined(keys, [last - first + 1 for first, last in series])
        sample = sorted({*dates, *self._local([1, 2])})
        with_time = any(at.time() != time() for at in sample)
        is_daily = len({at.time() for at in sample}) == 1
        step = DAY if is_daily else min([HOUR, *(later - earlier for earlier, later in pairwise(sample))])
        stretches = _stretches(sorted(zip(dates, ordinals, strict=True)), step)
        names = [_name(each[0], each[-1], with_year, with_time) for each in stretches[:MOST_STRETCHES]]
        # A day needs its zone only outside UTC, where Airflow may show the run under another day.
        zone = f" ({self.zone})" if with_time or str(self.zone) != "UTC" else ""
        return _joined(names, [len(each) for each in stretches]) + zone


def name_dates(dates: Iterable[datetime], zone: tzinfo) -> str:
    """Words logical dates that are no backfill's."""
    numbered = dict(enumerate(sorted(dates), start=1))
    return DateNames(numbered, zone).of(numbered)


def _stretches(runs: list[tuple[datetime, int]], step: timedelta) -> list[list[datetime]]:
    """Joins neighbouring ordinals that are one step apart by the wall clock, so that "1-20" leaves nothing out."""
    found = [[runs[0][0]]]
    for (earlier, before), (later, ordinal) in pairwise(runs):
        if later - earlier > step or abs(ordinal - before) > 1:
            found.append([])
        found[-1].append(later)
    return found


def _name(first: datetime, last: datetime, with_year: bool, with_time: bool) -> str:
    def one(at: datetime) -> str:
        return f"{at.day} {at:%B}{f' {at.year}' * with_year}{f' {at:%H:%M}' * with_time}"

    if first == last:
        return one(first)
    if first.date() == last.date():
        return f"{one(first)} to {last:%H:%M}"
    if (first.year, first.month) == (last.year, last.month) and not with_time:
        return f"{first.day}-{one(last)}"
    return f"{one(first)} to {one(last)}"


def _joined(names: list[str], sizes: list[int]) -> str:
    left_out = sum(sizes[MOST_STRETCHES:])
    return ", ".join(names[:MOST_STRETCHES]) + (f" and {left_out:,} more" if left_out else "")
