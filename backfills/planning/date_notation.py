"""Decides from a whole list what one line cannot tell: day or month first, and a span of hours or an offset."""

import re
from collections.abc import Sequence
from datetime import timedelta
from enum import Enum, auto
from typing import NamedTuple

from backfills.planning.date_rows import Entry, quoted
from backfills.planning.dates import Order, is_western_offset

# A longer way from 19:00 to 05:00 is taken for New York's offset, not for a night's hours.
LONGEST_NIGHT = timedelta(hours=8)

_NUMERIC = re.compile(r"(?:[a-z]+\.?,? )?(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)", re.IGNORECASE)
_FORMATS = {Order.DAY_FIRST: r"\bdd?[-/.]mm?[-/.]yy", Order.MONTH_FIRST: r"\bmm?[-/.]dd?[-/.]yy"}
_TIME = r"\d\d?(?::\d\d){0,2} ?[ap]m|\d\d?(?::\d\d){1,2}"
_HOURS = re.compile(
    rf"(?P<day>.{{6,40}}?[ ,])(?P<start>{_TIME})(?P<dash> ?- |-| to )(?P<end>{_TIME})(?P<zone> (?:utc|gmt)\S*)?",
    re.IGNORECASE,
)


class Dash(Enum):
    """What the dash in 05:00-07:00 means."""

    SPAN = auto()
    OFFSET = auto()


class Hours(NamedTuple):
    """A date with two times, as the text of each end."""

    first: str
    last: str
    dash: Dash | None
    """None if the line itself does not tell."""
    behind: timedelta = timedelta()
    """The second time, read as an offset."""


def hours_in(text: str) -> Hours | None:
    if not (match := _HOURS.fullmatch(text)):
        return None
    first, last = (f"{match['day']}{match[end]}{match['zone'] or ''}" for end in ("start", "end"))
    if match["start"][-1].isdigit() and not match["end"][-1].isdigit():
        return None  # In "1:00-3:00 pm", the first could be in the night.
    if match["dash"] != "-" or match["zone"] or not re.fullmatch(r"\d\d:\d\d", match["end"]):
        return Hours(first, last, Dash.SPAN)
    if not re.fullmatch(r"\d\d?:\d\d", match["start"]):
        return None
    start, end = (timedelta(hours=int(match[end][:-3]), minutes=int(match[end][-2:])) for end in ("start", "end"))
    if not is_western_offset(end):
        return Hours(first, last, Dash.SPAN)
    is_offset = end <= start and end + timedelta(days=1) - start > LONGEST_NIGHT
    return Hours(first, last, Dash.OFFSET if is_offset else None, end)


def dash_of(entries: Sequence[Entry]) -> Dash | None:
    """What the lines that do tell agree on."""
    told = set()
    for text in {entry.text for entry in entries if entry.text.count(":") > 1}:
        if (hours := hours_in(text)) and hours.dash:
            told.add(hours.dash)
    return told.pop() if len(told) == 1 else None


def order_of(entries: Sequence[Entry], header: str) -> tuple[Order | None, list[str]]:
    """Whether the day or the month comes first, and a complaint if lines contradict each other."""
    proofs = {order: "The header" for order, form in _FORMATS.items() if re.search(form, header, re.IGNORECASE)}
    is_declared, short = bool(proofs), set()
    for entry in entries:
        if match := _NUMERIC.match(entry.text):
            first, second = int(match[1]), int(match[2])
            if 1 <= min(first, second) <= 12 < max(first, second) <= 31:
                order = Order.DAY_FIRST if first > 12 else Order.MONTH_FIRST
                if order not in proofs:
                    proofs[order] = f"Line {entry.line} ({quoted(entry.text)})"
            if len(match[3]) == 2:
                short.add((match[1], match[3]))
    if len(proofs) > 1:
        both = " ".join(f"{proof} has the {order}." for order, proof in proofs.items())
        return None, [f"{both} Write all dates one way, like 2026-05-13."]
    # 25/12/01 and 25/12/03 seem to prove day first, but it is the year that stays the same.
    may_be_year_first = short and len({first for first, _ in short}) <= len({last for _, last in short})
    if Order.DAY_FIRST in proofs and may_be_year_first and not is_declared:
        return None, []
    return next(iter(proofs), None), []
