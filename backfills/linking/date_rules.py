"""A link's date rule: which dates of the upstream DAG a downstream date reads."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from backfills import wording
from backfills.errors import PlainError
from backfills.planning.dates import Span, parse_zone
from backfills.storage.stored_json import StoredJson

MOST_OFFSETS = 1000
LONGEST_TEXT = 10_000
LONGEST_OFFSET = timedelta(days=3660)
EXAMPLE = "Write 0 for the same date, 1d for a day earlier, -6d for six days later, or 1h..24h for all in between."

_UNITS = {"w": 7 * 86_400, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,7}) ?(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)(?![a-z])"
_DURATION = rf"[-+]?(?:(?:{_PART})+|0(?![0-9a-z]))"
_OFFSET = re.compile(rf"(?P<one>{_DURATION})(?: ?(?:\.\.|to) ?(?P<other>{_DURATION}))?(?:[ ,;]+|$)")
_zone = cache(parse_zone)

Samples = Mapping[datetime, Sequence[datetime]]
"""By downstream date, the upstream dates that its sensor looked for."""


class Offset(NamedTuple):
    """How far before the downstream date its inputs lie, in seconds, with the sign of `execution_delta`."""

    near: int
    far: int

    def __str__(self) -> str:
        return "..".join(dict.fromkeys(map(_as_typed, self)))


class Reckoning(NamedTuple):
    """Offsets that count from the downstream date's wall time in one zone, to the upstream date's in another.

    With UTC for both they are elapsed time, as `execution_delta` is.
    """

    offsets: Sequence[Offset]
    zone: str = "UTC"
    upstream_zone: str = "UTC"

    def windows(self, date: datetime) -> list[Span]:
        """For each offset, the times that it names. A repeated hour counts both times."""
        wall, there = _wall(date, _zone(self.zone)), _zone(self.upstream_zone)
        return [
            Span(
                min(_instants(wall - timedelta(seconds=far), there)),
                max(_instants(wall - timedelta(seconds=near), there)),
            )
            for near, far in self.offsets
        ]

    def fits(self, samples: Samples) -> bool:
        for date, inputs in samples.items():
            found = [_within(window, sorted(inputs)) for window in self.windows(date)]
            if not all(found) or set(inputs).difference(*found):
                return False
        return True


class DateRule(StoredJson):
    """Each way of counting that fits what is known. They part only around a clock change, and there all count."""

    reckonings: list[Reckoning] = []

    @property
    def offsets(self) -> Sequence[Offset]:
        return self.reckonings[0].offsets

    def windows(self, date: datetime) -> list[Span]:
        return list({window: None for each in self.reckonings for window in each.windows(date)})

    def inputs(self, date: datetime, upstream_dates: Sequence[datetime]) -> list[datetime]:
        """Those of these sorted dates that a downstream date reads."""
        return sorted({each for window in self.windows(date) for each in _within(window, upstream_dates)})

    def inputs_span(self, dates: Span) -> Span:
        """The times within which the inputs of all these downstream dates lie."""
        nearest, farthest = self._reach()
        return Span(dates.first - farthest, dates.last - nearest)

    def readers_span(self, upstream_dates: Span) -> Span:
        nearest, farthest = self._reach()
        return Span(upstream_dates.first + nearest, upstream_dates.last + farthest)

    def _reach(self) -> tuple[timedelta, timedelta]:
        ends = [seconds for each in self.reckonings for offset in each.offsets for seconds in offset]
        slack = max(_slack(each) for each in self.reckonings)
        return timedelta(seconds=min(ends)) - slack, timedelta(seconds=max(ends)) + slack

    def __str__(self) -> str:
        offsets, first = sorted(self.offsets), self.reckonings[0]
        if len(offsets) > 3 and len({later.near - earlier.near for earlier, later in pairwise(offsets)}) == 1:
            text = f"{len(offsets):,} dates, {_in_words(Offset(offsets[0].near, offsets[-1].far))}"
        else:
            text = wording.names([_in_words(each) for each in offsets])
        zones = list(dict.fromkeys([first.zone, first.upstream_zone]))
        return text if zones == ["UTC"] else f"{text}, by the clock in {' and in '.join(zones)}"


def declared(offsets: Sequence[Offset], zone: tzinfo) -> DateRule:
    """The rule for typed offsets. Nobody says whether their day is 24 hours or the clock's, so both count."""
    return DateRule(reckonings=[Reckoning(offsets, name, name) for name in dict.fromkeys(["UTC", str(zone)])])


def learn(samples: Samples, zone: tzinfo, upstream_zone: tzinfo, older: Samples | None = None) -> DateRule | None:
    """The rule that gives exactly these samples, if there is one.

    `older` ones only choose among ways of counting, since the sensor may have been changed since.
    """
    here, there = str(zone), str(upstream_zone)
    plain = dict.fromkeys([("UTC", "UTC"), (here, here)])
    mixed = dict.fromkeys([(here, there), (there, there), (here, "UTC")])
    fitting = [found for pair in plain | mixed if (found := next(_fitting(samples, *pair), None))]
    fitting = [each for each in fitting if each.fits(older or {})] or fitting
    # The others differ from these for half of the year, and would name dates that nobody reads.
    fitting = [each for each in fitting if each[1:] in plain] or fitting[:1]
    return DateRule(reckonings=fitting) if fitting else None


def _fitting(samples: Samples, name: str, upstream_name: str) -> Iterator[Reckoning]:
    zone, upstream_zone = _zone(name), _zone(upstream_name)
    for date, inputs in samples.items():
        seconds = sorted({int((_wall(date, zone) - _wall(each, upstream_zone)).total_seconds()) for each in inputs})
        reckoning = Reckoning([Offset(each, each) for each in seconds], name, upstream_name)
        if reckoning.fits(samples):
            yield reckoning


def last_clock_change(zone: tzinfo, before: datetime) -> datetime | None:
    """The start of the last day in which the zone's clocks changed, if they did within a year."""
    days = (before - timedelta(days=number) for number in range(367))
    pairs = pairwise(days)
    return next(
        (day for later, day in pairs if day.astimezone(zone).utcoffset() != later.astimezone(zone).utcoffset()), None
    )


def parse_offsets(text: str) -> list[Offset]:
    """Reads offsets as people type them, such as "1d", "-2h, 0", "1h30m" or "1h..24h"."""
    if len(text) > LONGEST_TEXT:
        raise PlainError(f"Offsets can take at most {LONGEST_TEXT:,} characters. Use a range, such as 1h..24h.")
    rest = " ".join(text.lower().replace("−", "-").replace("–", "-").replace("…", "..").split())
    _refuse_parts_set_apart(rest)
    found: list[Offset] = []
    while rest and len(found) <= MOST_OFFSETS:
        if (match := _OFFSET.match(rest)) is None:
            raise PlainError(f"{rest.split()[0][:30]!r} is not an offset. {EXAMPLE}")
        found.append(Offset(*sorted(_seconds(each or match["one"]) for each in match.group("one", "other"))))
        rest = rest[match.end() :]
    if not found:
        raise PlainError(f"Say which dates are read. {EXAMPLE}")
    if len(found) > MOST_OFFSETS:
        raise PlainError(f"A link has at most {MOST_OFFSETS:,} offsets. Use a range, such as 1h..24h.")
    if max(abs(seconds) for each in found for seconds in each) > LONGEST_OFFSET.total_seconds():
        raise PlainError("An offset can be at most ten years.")
    return sorted(set(found))


def _refuse_parts_set_apart(text: str) -> None:
    """Refuses text such as "1d 2h", which may be one offset or two."""
    for earlier, later in pairwise(re.finditer(_PART, text)):
        if text[earlier.end() : later.start()] == " " and _UNITS[earlier[2][0]] > _UNITS[later[2][0]]:
            one, other = (f"{each[1]}{each[2][0]}" for each in (earlier, later))
            raise PlainError(f"“{one} {other}” may be one offset or two. Write {one}{other}, or {one}, {other}.")


def _seconds(text: str) -> int:
    size = sum(int(number) * _UNITS[unit[0]] for number, unit in re.findall(_PART, text))
    return -size if text.startswith("-") else size


def _parts(seconds: int) -> Iterator[tuple[int, str]]:
    left = abs(seconds)
    for unit in "dhms":
        number, left = divmod(left, _UNITS[unit])
        yield from [(number, unit)] * bool(number)


def _as_typed(seconds: int) -> str:
    return "-" * (seconds < 0) + ("".join(f"{number}{unit}" for number, unit in _parts(seconds)) or "0")


def _in_words(offset: Offset) -> str:
    names = {"d": "day", "h": "hour", "m": "minute", "s": "second"}

    def one(seconds: int) -> str:
        size = " ".join(wording.count(number, names[unit]) for number, unit in _parts(seconds))
        return f"{size} {'earlier' if seconds > 0 else 'later'}" if seconds else "the same date"

    return one(offset.near) if offset.near == offset.far else f"from {one(offset.far)} to {one(offset.near)}"


def _slack(reckoning: Reckoning) -> timedelta:
    """How far wall time can stray from elapsed time."""
    if reckoning.zone != reckoning.upstream_zone:
        return timedelta(hours=27)
    return timedelta(hours=0 if reckoning.zone == "UTC" else 2)


def _wall(at: datetime, zone: tzinfo) -> datetime:
    return at.astimezone(zone).replace(tzinfo=None)


def _instants(wall: datetime, zone: tzinfo) -> list[datetime]:
    return [wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)]


def _within(window: Span, dates: Sequence[datetime]) -> Sequence[datetime]:
    return dates[bisect_left(dates, window.first) : bisect_right(dates, window.last)]
