"""The times of the week in which dates may be released, by the clock in a named zone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from backfills.errors import PlainError
from backfills.planning.dates import parse_zone, zone_names

EXAMPLE = "Write it like Mon-Fri 20:00-06:00, Sat-Sun, optionally with a zone such as Europe/Berlin at its end."
LONGEST_TEXT = 500
DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_DAYS = {"daily": range(7), "weekdays": range(5), "weekend": range(5, 7), "weekends": range(5, 7)}
_DAY_MINUTES = 24 * 60
_CLOCK = r"(\d\d?)(?:[:.](\d\d))? ?([ap]m)?"
_PART = re.compile(rf"(?:([a-z]+)(?:-([a-z]+))?)?:? ?(?:{_CLOCK}-{_CLOCK})?")
_LAST_WORD = re.compile(r"[ ,(]+([a-z][\w/:+-]*)\)?$", re.IGNORECASE)


class Part(NamedTuple):
    days: tuple[int, ...]
    """On which it opens. Monday is 0."""
    start: int
    end: int
    """In minutes from the start of that day, so one that passes midnight is over 1,440."""

    def __str__(self) -> str:
        days = "-".join(DAYS[each][:3].capitalize() for each in dict.fromkeys([self.days[0], self.days[-1]]))
        hours = "-".join(f"{each // 60 % 24:02}:{each % 60:02}" for each in (self.start, self.end))
        if (self.start, self.end) == (0, _DAY_MINUTES):
            return days if len(self.days) > 1 else f"{days} 00:00-24:00"
        return f"{days} {hours}"


class Opening(NamedTuple):
    start: datetime
    end: datetime


@dataclass(frozen=True)
class Windows:
    parts: Sequence[Part]
    zone: tzinfo

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.parts))} {self.zone}"

    def openings(self, since: datetime) -> Iterator[Opening]:
        """Without end, from the one that is open at `since` or else the next. Those that touch are one."""
        spans = self._spans(since.astimezone(self.zone).date() - timedelta(days=8))
        current = next(spans)
        for following in spans:
            if following.start <= current.end:
                current = Opening(current.start, max(current.end, following.end))
                continue
            if current.end > since:
                yield current
            current = following

    def _spans(self, first: date) -> Iterator[Opening]:
        for day in (first + timedelta(days=number) for number in count()):
            for part in sorted((each for each in self.parts if day.weekday() in each.days), key=lambda it: it.start):
                span = Opening(self._instant(day, part.start), self._instant(day, part.end))
                yield from [span] * (span.start < span.end)

    def _instant(self, day: date, minutes: int) -> datetime:
        """When the clock first shows that time or, if it jumps over it, a later one."""
        wall = datetime.combine(day, time()) + timedelta(minutes=minutes)
        while (at := wall.replace(tzinfo=self.zone).astimezone(UTC)).astimezone(self.zone).replace(tzinfo=None) != wall:
            wall += timedelta(minutes=1)
        return at

    def longest(self, since: datetime) -> timedelta:
        """Of the openings in the coming fortnight, so that a clock change shortens no more than one of each."""
        longest = timedelta()
        for start, end in self.openings(since):
            if start > since + timedelta(days=14):
                break
            longest = max(longest, end - start)
        return longest


@lru_cache(maxsize=256)
def parse_windows(text: str, zone: tzinfo = UTC) -> Windows:
    """Reads windows as people type them. `zone` counts unless the text ends in one."""
    if len(text) > LONGEST_TEXT:
        raise PlainError(f"A window can take at most {LONGEST_TEXT} characters. {EXAMPLE}")
    text = " ".join(re.sub("[\u2010-\u2015\u2212]", "-", text).split()).strip("'\"“”‘’ ")
    if (named := _LAST_WORD.search(text)) and _is_meant_as_zone(named[1].lower()):
        text, zone = text[: named.start()], parse_zone(named[1])
    pieces = [each.strip() for each in re.split("[,;]", re.sub(r" ?- ?| to ", "-", text.lower())) if each.strip()]
    if not pieces:
        raise PlainError(f"The window is empty. {EXAMPLE}")
    parts = [_part(each) for each in pieces]
    _refuse_doubtful_lists(pieces, parts)
    week = {
        (day * _DAY_MINUTES + at) % (7 * _DAY_MINUTES) for each in parts for day in each.days for at in range(*each[1:])
    }
    if len(week) == 7 * _DAY_MINUTES:
        raise PlainError(f"That window never closes. Leave it out to run at any time. {EXAMPLE}")
    return Windows(parts, zone)


def _is_meant_as_zone(word: str) -> bool:
    return "/" in word or word.startswith(("utc", "gmt")) or any(word == name.lower() for name in zone_names())


def _part(text: str) -> Part:
    if (match := _PART.fullmatch(text)) is None:
        raise PlainError(f"{text[:40]!r} is not a window. {EXAMPLE}")
    days = _days(match[1], match[2]) if match[1] else tuple(range(7))
    if match[3] is None:
        return Part(days, 0, _DAY_MINUTES)
    if bool(match[5]) != bool(match[8]):
        raise PlainError(f"In {text!r}, give both times with am or pm, or neither. {EXAMPLE}")
    start, end = _minutes(*match.group(3, 4, 5)) % _DAY_MINUTES, _minutes(*match.group(6, 7, 8))
    if start == end:
        raise PlainError(f"{text!r} is empty: it closes as it opens. For whole days, name only the days. {EXAMPLE}")
    return Part(days, start, end if end > start else end + _DAY_MINUTES)


def _days(first: str, last: str | None) -> tuple[int, ...]:
    if first in _NAMED_DAYS and not last:
        return tuple(_NAMED_DAYS[first])
    start, end = _day(first), _day(last or first)
    return tuple((start + step) % 7 for step in range((end - start) % 7 + 1))


def _day(name: str) -> int:
    for number, whole in enumerate(DAYS):
        if len(name) >= 2 and f"{whole}s".startswith(name):
            return number
    raise PlainError(f"{name[:40]!r} is not a day of the week. {EXAMPLE}")


def _minutes(hour: str, minute: str | None, half: str | None) -> int:
    minutes = (int(hour) % 12 + 12 * (half == "pm") if half else int(hour)) * 60 + int(minute or 0)
    if minutes > _DAY_MINUTES or int(minute or 0) > 59 or (half and not 1 <= int(hour) <= 12):
        raise PlainError(f"{hour}:{minute or '00'}{half or ''} is not a time of day. {EXAMPLE}")
    return minutes


def _refuse_doubtful_lists(pieces: Sequence[str], parts: Sequence[Part]) -> None:
    """In "Mon, Wed 20:00-06:00" the hours may be Monday's too, and in "Mon 1-2, 5-6" the day may be for both."""
    for number, (piece, part) in enumerate(zip(pieces[1:], parts[1:], strict=True)):
        before = pieces[number]
        lacks_hours = before.isalpha() and len(parts[number].days) == 1 and not piece.replace("-", "").isalpha()
        lacks_days = piece[0].isdigit() and len(parts[number].days) < 7 and len(part.days) == 7
        if lacks_hours or lacks_days:
            raise PlainError(
                f"“{before}, {piece}” can be read in two ways. Give each part its own days and hours, with "
                "00:00-24:00 for a whole day and Mon-Sun for every day."
            )
