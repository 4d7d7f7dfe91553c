"""A DAG's coverage as months of days. A day with several periods shows the worst."""

import calendar
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, tzinfo
from typing import NamedTuple

from backfills.progress.coverage import Absence, Covered
from backfills.progress.outcomes import FAILURES, Outcome

WORST_FIRST: list[Outcome | Absence] = [
    *FAILURES,
    Absence.GAP,
    Absence.MAYBE_PURGED,
    *(o for o in Outcome if o not in FAILURES),
    Absence.PURGED,
    Absence.AHEAD,
    Absence.BEFORE_LIVE,
    Absence.UNSEEN,
]


class Day(NamedTuple):
    date: date
    look: str
    letter: str
    title: str
    can_be_picked: bool = False
    opens: bool = False
    """Whether it has more to show than its cell does."""


class Hour(NamedTuple):
    """One period, partition or run of an opened day."""

    name: str
    period: Covered
    value: str
    """What names it in a date list."""


class Month(NamedTuple):
    name: str
    blanks: range
    days: list[Day]


def months_of(periods: Sequence[Covered], year: int, numbers: Sequence[int], zone: tzinfo) -> list[Month]:
    by_day = defaultdict(list)
    for period in periods:
        by_day[period.date.astimezone(zone).date()].append(period)
    # Before its first period and after its last, a month would only be an empty box.
    in_use = [day.month for day in by_day if day.year == year] or numbers
    months = []
    for number in (each for each in numbers if min(in_use) <= each <= max(in_use)):
        first_weekday, length = calendar.monthrange(year, number)
        days = [date(year, number, day) for day in range(1, length + 1)]
        months.append(Month(calendar.month_name[number], range(first_weekday), [_day(d, by_day[d]) for d in days]))
    return months


def _day(day: date, periods: list[Covered]) -> Day:
    if not periods:
        return Day(day, "", "", "")
    worst = min(periods, key=lambda period: WORST_FIRST.index(period.state))
    tally = Counter(f"{p.state.label} ({p.origin})" if p.origin else p.state.label for p in periods)
    told = ", ".join(label if len(periods) == 1 else f"{number} {label}" for label, number in tally.items())
    letter, can_be_picked = worst.origin.letter if worst.origin else "", any(each.has_date for each in periods)
    opens = len(periods) > 1 or not can_be_picked
    return Day(day, worst.state, letter, f"{day}: {told}", can_be_picked, opens)


def hours_of(periods: Sequence[Covered], day: str, zone: tzinfo) -> list[Hour]:
    """On the day of a clock change, each time has its zone's abbreviation."""
    local = [(at, each) for each in periods if (at := each.date.astimezone(zone)).date().isoformat() == day]
    form = "%H:%M %Z" if len({at.utcoffset() for at, _ in local}) > 1 else "%H:%M"
    return [Hour(each.partition_key or f"{at:{form}}", each, at.isoformat()) for at, each in local]
