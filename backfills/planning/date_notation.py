"""Decides from a whole list what one line cannot tell: day or month first, and a span of hours or an offset."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta
from typing import NamedTuple

from backfills.planning.date_rows import Entry, quoted
from backfills.planning.dates import Order, is_western_offset

# Airflow's first release. It bounds the years that two digits are likely to stand for.
EARLIEST_LIKELY_YEAR = 2015

_NUMERIC = re.compile(
    r"(?:(?P<weekday>[a-z]+)\.?,? )?(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4}|\d\d)(?!\d)",
    re.IGNORECASE,
)
_FORMATS = {Order.DAY_FIRST: r"\bdd?[-/.]mm?[-/.]yy", Order.MONTH_FIRST: r"\bmm?[-/.]dd?[-/.]yy"}
_TIME = r"\d\d?(?::\d\d){0,2} ?[ap]m|\d\d?(?::\d\d){1,2}"
_HOURS = re.compile(
    rf"(?P<day>.{{6,40}}?[ ,])(?P<start>{_TIME})(?P<dash> ?- ?| to )"
    rf"(?P<end>{_TIME}|(?P<hour>\d\d?)(?P<minute>\d\d)?)(?P<zone> (?:utc|gmt)\S*)?",
    re.IGNORECASE,
)


class Hours(NamedTuple):
    """A date with two times, as the text of each end."""

    first: str
    last: str
    behind: timedelta | None = None
    """The second time as an offset, if it could be one."""


def hours_in(text: str) -> Hours | None:
    if not (match := _HOURS.fullmatch(text)):
        return None
    start, end = match["start"], f"{match['hour']}:{match['minute'] or '00'}" if match["hour"] else match["end"]
    if start[-1].isdigit() and not end[-1].isdigit():
        return None  # In "1:00-3:00 pm", the first could be in the night.
    first, last = (f"{match['day']}{time}{match['zone'] or ''}" for time in (start, end))
    if not match["dash"].endswith("-") or match["zone"] or not re.fullmatch(r"\d\d?:\d\d", end):
        return Hours(first, last)
    if start.count(":") == 2:
        return None  # Programs write seconds, and an offset after them.
    behind = timedelta(hours=int(end[:-3]), minutes=int(end[-2:]))
    return Hours(first, last, behind if start[-1].isdigit() and behind and is_western_offset(behind) else None)


def has_spans(entries: Sequence[Entry]) -> bool:
    """Whether a line can only be a span of hours, which makes spans of the others too."""
    found = map(hours_in, {entry.text for entry in entries if entry.text.count(":") > 1})
    return any(hours and not hours.behind for hours in found)


def order_of(entries: Sequence[Entry], header: str, this_year: int) -> tuple[Order | None, list[str]]:
    """Whether the day or the month comes first, and a complaint if lines contradict each other."""
    proofs = {order: "The header" for order, form in _FORMATS.items() if re.search(form, header, re.IGNORECASE)}
    is_declared, firsts, lasts = bool(proofs), set(), set()
    for entry in entries:
        if match := _NUMERIC.match(entry.text):
            if (order := _order_in(match)) and order not in proofs:
                proofs[order] = f"Line {entry.line} ({quoted(entry.text)})"
            if len(match["year"]) == 2:
                firsts.add(2000 + int(match["first"]))
                lasts.add(2000 + int(match["year"]))
    if len(proofs) > 1:
        both = " ".join(f"{proof} has the {order}." for order, proof in proofs.items())
        return None, [f"{both} Write all dates one way, like 2026-05-13."]
    # 25/12/01 seems to prove day first, but its year may stand first.
    likely = set(range(EARLIEST_LIKELY_YEAR, this_year + 2))
    if Order.DAY_FIRST in proofs and firsts and not is_declared and (firsts <= likely or not lasts <= likely):
        return None, []
    return next(iter(proofs), None), []


def _order_in(match: re.Match[str]) -> Order | None:
    """What one date proves, by a number above 12 or by its weekday."""
    first, second = int(match["first"]), int(match["second"])
    if 1 <= min(first, second) <= 12 < max(first, second) <= 31:
        return Order.DAY_FIRST if first > 12 else Order.MONTH_FIRST
    fitting = []
    if match["weekday"] and len(match["year"]) == 4:
        for order, month, day in ((Order.DAY_FIRST, second, first), (Order.MONTH_FIRST, first, second)):
            with suppress(ValueError):
                if f"{date(int(match['year']), month, day):%a}" == match["weekday"][:3].title():
                    fitting.append(order)
    return fitting[0] if len(fitting) == 1 else None
