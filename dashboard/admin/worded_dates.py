"""Reads dates as `DateNames` writes them, such as "1-3 January 2025, 9 January 2025 (Asia/Seoul)"."""

import calendar
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

from django.db.models import Max, Min
from django.utils import timezone

from backfills.date_names import MOST_STRETCHES
from backfills.models import Backfill, Dag
from backfills.planning.definition import Definition

MOST_YEARS = 10
MONTHS = [name.lower() for name in calendar.month_abbr]
YEAR = r"[12]\d{3}"

_MONTH = "|".join([*calendar.month_name[1:], "sept", *MONTHS[1:]])
_TIME = r"\d\d:\d\d"
_POINT = rf"\d\d? (?:{_MONTH})(?: {YEAR})?(?: {_TIME})?"
_STRETCH = rf"(?:\d\d?-)?{_POINT}(?: to (?:{_POINT}|{_TIME}))?"
PATTERN = (
    rf"(?P<stretches>{_STRETCH}(?:, {_STRETCH}){{0,{MOST_STRETCHES - 1}}})(?: and [\d,]+ more)?"
    r"(?: \((?P<zone>UTC[+:\d-]*|\w+/[\w/+-]+)\))?"
)

Span = tuple[datetime, datetime]


def spans(stretches: str, zone: tzinfo) -> Iterator[Span]:
    """The start and end of each stretch. One with no year gives a span for each year, and no such date gives none."""
    years = [named] if (named := _year_in(stretches)) else _years()
    for stretch in stretches.lower().split(", "):
        first, _, last = stretch.partition(" to ")
        if days := re.fullmatch(r"(\d+)-(\d+)( .*)", first):
            first, last = days[1] + days[3], last or days[2] + days[3]
        elif re.fullmatch(_TIME, last):
            last = f"{re.sub(f' {_TIME}', '', first)} {last}"
        for year in years:
            with suppress(ValueError):
                yield _point(first, year, zone)[0], _point(last or first, year, zone)[1]


def _point(text: str, year: int, zone: tzinfo) -> Span:
    day, month, *rest = text.split()
    start = datetime(_year_in(text) or year, MONTHS.index(month[:3]), int(day), tzinfo=zone)
    end = start + timedelta(days=1)
    if rest and ":" in rest[-1]:
        start = start.replace(hour=int(rest[-1][:2]), minute=int(rest[-1][3:]))
        end = start + timedelta(minutes=1)
    return start.astimezone(UTC), end.astimezone(UTC)


def _year_in(text: str) -> int:
    found = re.search(YEAR, text)
    return int(found[0]) if found else 0


def _years() -> Sequence[int]:
    """The latest that backfills cover, and one at each end for zones that are in another year than UTC."""
    ends = Backfill.objects.aggregate(first=Min("from_date"), last=Max("to_date"))
    first, last = (ends[name] or timezone.now() for name in ("first", "last"))
    return range(first.year - 1, last.year + 2)[-MOST_YEARS - 1 :]


def dags_by_zone() -> dict[tzinfo, list[int]]:
    """The DAGs of each time zone. Their ids. Only the parts of each definition that tell its zone are loaded."""
    found = defaultdict(list)
    rows = Dag.objects.values_list("pk", "stored_definition__zone_name", "stored_definition__timetable")
    for pk, name, timetable in rows:
        found[Definition.from_json({"zone_name": name, "timetable": timetable}).zone or UTC].append(pk)
    return found
