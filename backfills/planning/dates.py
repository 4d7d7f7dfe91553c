"""Dates as people type them."""

import calendar
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from enum import StrEnum
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from backfills.errors import PlainError

YEARS = range(1900, 9000)
_MONTHS = [name.lower() for name in calendar.month_name[1:]]
_NAME, _DAY, _YEAR = r"(?P<month>[a-z]{3,9})\.?", r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4})"
_SHORT_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?P<weekday>mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_OFFSET = r"[+-]\d\d?(?::?\d\d)?"
_TIME = (
    r"(?:(?:t|,? |, ?| at | - )(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"|(?= ?[ap]m)) ?(?P<half>[ap]m)?)?"
    rf" ?(?P<offset>z|utc|gmt|(?:utc|gmt)?{_OFFSET})?"
)
_FORMS = [
    re.compile(_WEEKDAY + day + _TIME, re.ASCII)
    for day in (
        rf"{_YEAR} ?[-/.] ?(?P<month>\d\d?) ?[-/.] ?{_DAY}",
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
        rf"{_DAY}[ .\-/]+{_NAME}[ ,\-/]+{_YEAR}",
        rf"{_DAY}[-/]{_NAME}[-/]{_SHORT_YEAR}",
        rf"{_NAME} {_DAY},? {_YEAR}",
        rf"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_SHORT_YEAR}(?P<either_order>)",
    )
]
_HOURLY_PARTITION = re.compile(r"^(\d{4}[-/]\d\d[-/]\d\d)[-/_t](\d\d)$")
# In minutes behind UTC. Any other figure after a dash is more likely a time of day.
_WESTERN_OFFSETS = frozenset({*range(0, 12 * 60, 60), 150, 210, 270, 570})


class Miswritten(PlainError):
    """Keeps the fault apart from the example, for a caller that has a better one."""

    def __init__(self, fault: str, example: str) -> None:
        super().__init__(f"{fault} {example}")
        self.fault = fault


class Order(StrEnum):
    """How to read 03/04/2026."""

    DAY_FIRST = "day first"
    MONTH_FIRST = "month first"


class Span(NamedTuple):
    """What was typed, in UTC. A bare date covers its whole day; a time is one instant."""

    first: datetime
    last: datetime


@cache
def zone_names() -> frozenset[str]:
    return frozenset(available_timezones() - {"localtime", "Factory"})


def parse_zone(text: str) -> tzinfo:
    """A zone by its name, or a fixed offset such as UTC+05:30. `str` of the result may be typed back in."""
    wanted = text.strip().replace(" ", "_").lower() or "utc"
    if name := next((name for name in zone_names() if name.lower() == wanted), None):
        return ZoneInfo(name)
    if re.fullmatch(rf"(?:utc|gmt)?{_OFFSET}", offset := wanted.replace("_", ""), re.ASCII):
        with suppress(ValueError):
            return _offset(offset)
    raise PlainError(
        f"{text.strip()[:60]!r} is not a time zone. Use a name such as UTC or America/New_York, "
        "or an offset such as UTC+05:30."
    )


def is_western_offset(behind: timedelta) -> bool:
    """Whether clocks anywhere are that far behind UTC."""
    return behind.total_seconds() / 60 in _WESTERN_OFFSETS


def parse_span(typed: str, zone: tzinfo, order: Order | None = None) -> Span:
    """A day or an instant. Without `order`, a date that could have its day or its month first is refused."""
    shown = " ".join(re.sub("[\u200b\ufeff]", "", typed).split()).strip("'\"“”‘’ ")
    text = _HOURLY_PARTITION.sub(r"\1 \2:00", re.sub("[\u2010-\u2015\u2212]", "-", shown.lower()))
    if not text:
        raise PlainError("Enter a date, such as 2026-05-13.")
    match = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if match is None and re.fullmatch(r"\d{5}(\.\d+)?", text):
        raise PlainError(f"{shown!r} looks like a spreadsheet's day number. Format the cells as dates, and save again.")
    if match is None:
        raise Miswritten(f"{shown[:60]!r} is not a date.", "Write it like 2026-05-13 or 13 May 2026 14:30.")
    try:
        day = _day(match, shown, order)
        if match["weekday"] and match["weekday"] != f"{day:%a}".lower():
            raise ValueError(f"{day} is a {day:%A}")
        zone = _zone_of(match, shown, day, zone)
        if match["hour"] is None:
            return Span(day_start(day, zone), day_start(day + timedelta(days=1), zone) - timedelta.resolution)
        instant = _instant(datetime.combine(day, _time(match), zone), shown)
    except ValueError as error:
        raise PlainError(f"{shown!r} is not a real date or time: {error}.") from None
    return Span(instant, instant)


def day_start(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)


def _day(match: re.Match[str], shown: str, order: Order | None) -> date:
    year, day, name = int(match["year"]), int(match["day"]), match["month"]
    if len(match["year"]) == 2:
        if name.isdigit() and order is None:
            raise Miswritten(f"{shown!r} is ambiguous.", "Write its year in full, like 2026-05-13.")
        year += 2000 if year < 69 else 1900
    if year not in YEARS:
        raise ValueError(f"the year must be from {YEARS[0]} to {YEARS[-1]}")
    if not name.isdigit():
        month = next((number for number, full in enumerate(_MONTHS, 1) if full.startswith(name)), None)
        if month is None:
            raise ValueError(f"{name} is not a month")
        return date(year, month, day)
    month = int(name)
    if "either_order" in match.groupdict():
        if order:
            return date(year, month, day) if order == Order.DAY_FIRST else date(year, day, month)
        if day != month and min(day, month) >= 1 and max(day, month) <= 12:
            raise PlainError(
                f"{shown!r} is ambiguous. Write {date(year, month, day)} for {day} {calendar.month_name[month]}, "
                f"or {date(year, day, month)} for {month} {calendar.month_name[day]}."
            )
        day, month = max(day, month), min(day, month)
    return date(year, month, day)


def _time(match: re.Match[str]) -> time:
    hour = int(match["hour"])
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm the hour must be in 1..12")
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    return time(hour, int(match["minute"] or 0), int(match["second"] or 0), microsecond)


def _zone_of(match: re.Match[str], shown: str, day: date, default: tzinfo) -> tzinfo:
    """The offset that a date names. A dash can also lead to a time of day, which must not pass for one."""
    if not match["offset"]:
        return default
    zone = _offset(match["offset"])
    noon = datetime.combine(day, time(12))
    offset = zone.utcoffset(noon) or timedelta()
    if not match["offset"].startswith("-") or offset == default.utcoffset(noon):
        return zone
    if match["hour"] is None or not (match["second"] or is_western_offset(-offset)):
        raise PlainError(f"{shown!r} ends in a time or an offset. Give one time, and write an offset like UTC-05:00.")
    return zone


def _offset(text: str) -> tzinfo:
    match = re.search(r"([+-])(\d\d?):?(\d\d)?$", text)
    if match is None:
        return UTC
    hours, minutes = (match[2], match[3]) if len(match[0]) != 4 else (match[0][1], match[0][2:])
    if int(hours) > 14 or int(minutes or 0) > 59:
        raise ValueError("no zone has that offset")
    return timezone(timedelta(hours=int(hours), minutes=int(minutes or 0)) * (-1 if match[1] == "-" else 1))


def _instant(local: datetime, shown: str) -> datetime:
    before, after = local, local.replace(fold=1)
    if before.utcoffset() == after.utcoffset():
        return local.astimezone(UTC)
    if before.astimezone(UTC) > after.astimezone(UTC):
        later = before.astimezone(UTC).astimezone(local.tzinfo)
        raise PlainError(
            f"{shown} does not exist in {local.tzinfo}: the clocks skip it. The same time after the change "
            f"is {later:%Y-%m-%d %H:%M}."
        )
    first, second = (each.isoformat(" ", "minutes") for each in (before, after))
    raise PlainError(f"{shown} happens twice in {local.tzinfo}, as the clocks go back. Write {first} or {second}.")
