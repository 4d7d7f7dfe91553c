"""Picks the dates out of a list's rows: every cell of a plain list, or the date and time columns of a table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from backfills import wording
from backfills.errors import PlainError
from backfills.planning.date_rows import (
    BETWEEN_DATES,
    DATE_NAMES,
    LOGICAL_DATE_NAMES,
    MENTIONS_DATE,
    STARTS_WITH_DATE,
    WEEKDAY,
    Entry,
    LeftOut,
    Row,
    Sheet,
    column_name,
    quoted,
    unwrapped,
)

MOST_COLUMNS = 1000
# Commas separate dates, but for the one in "May 13, 2026" and the one before a time.
_SEPARATOR = re.compile(r"[;\t|\n]|,(?! ?\d{4}(?![-/.\d]))(?! ?\d\d?:\d\d)|" + BETWEEN_DATES)
_CLOCK = re.compile(r"\d\d?(?::\d\d| ?[ap]m\b)", re.IGNORECASE)
_HOUR = re.compile(r"(\d\d?)(?:\.0)?")
_MIDNIGHT = re.compile(r"[ T](?:00?:00(?::00(?:\.0+)?)?|12:00(?::00)? AM)$")
_ZONE = re.compile(
    r"\b(?:UTC|GMT)(?:[+-][\d:]+)?|\b(?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific|US)/[\w/]+"
)
_ZONE_ABBREVIATION = re.compile(r"(?<=\()[A-Z]{1,3}T(?=\))|(?<=[_ (])utc\b")
_TIME_NAME = re.compile(r"(?:logical_|execution_)?time(?:_of_day)?|hr|hh|(?!.*per_)(?:\w+_)?hour(?:_of_day)?")
# Such a column describes a row. It may hold dates or times, but not those to run.
_ASIDE_NAME = re.compile(
    r"(?:^|_)(?:created|updated|modified|loaded|checked|exported|notes?|remarks?|comments?|reason"
    r"|duration|elapsed|took|runtime|delay|lag)(?:_|$)"
)


class _Column(NamedTuple):
    number: int
    heading: str
    cells: dict[int, str]
    """Those that are not blank, by line."""

    @property
    def name(self) -> str:
        return column_name(self.heading)

    @property
    def label(self) -> str:
        return (
            quoted(self.heading) if self.heading else f"{self.number} ({quoted(next(iter(self.cells.values()), ''))})"
        )

    def holds(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, set(self.cells.values())))


def entries_of(sheet: Sheet, left_out: LeftOut) -> list[Entry]:
    headings = sheet.header.cells if sheet.header else []
    is_table = sum(map(bool, headings)) > 1 or (len(headings) > 1 and not headings[0])
    if is_table and any(len(row.cells) > 1 for row in sheet.rows):
        return _table_entries(sheet.rows, headings, left_out)
    rows = sheet.rows
    has_times = all(len(row.cells) == 2 for row in rows) and any(_CLOCK.match(row.cells[1]) for row in rows)
    entries = None if has_times else _plain_entries(sheet, _zone_in(" ".join(headings)))
    if entries is None:
        return _table_entries(rows, [], left_out)
    _check_pairs(sheet, left_out)
    return entries


def _plain_entries(sheet: Sheet, zone_name: str) -> list[Entry] | None:
    """Every cell. None if rows have one date beside something else, as the rows of a table do."""

    @cache
    def split(text: str) -> tuple[list[str], int]:
        cells = [cell for cell in map(unwrapped, dict.fromkeys(_SEPARATOR.split(text))) if cell]
        cells = [cell for cell in cells if not WEEKDAY.fullmatch(cell)] or cells
        return cells, sum(map(_may_be_date, cells)) if len(cells) > 1 else 1

    entries = []
    for row in sheet.rows:
        cells, dates = split(sheet.delimiter.join(row.cells))
        # One line with several dates is a list, in which anything else is a mistake.
        if 0 < dates < len(cells) and (dates == 1 or len(sheet.rows) > 1):
            return None
        entries += [Entry(row.line, cell, zone_name) for cell in cells]
    return entries


def _may_be_date(cell: str) -> bool:
    """Where no header says what a cell is, a mistyped date must not pass for a remark."""
    return bool(MENTIONS_DATE.search(cell) or re.match(r"\w{1,4}(?<=\d)[-/]\d", cell))


def _check_pairs(sheet: Sheet, left_out: LeftOut) -> None:
    """Two dates on every line may be a wrapped list, but also two columns, or the ends of ranges."""
    rows = sheet.rows
    if len(rows) < 2 or not all(len(row.cells) == 2 and all(map(STARTS_WITH_DATE.match, row.cells)) for row in rows):
        return
    columns = _columns(rows, [])
    if sheet.delimiter == "\t" or any(len(set(column.cells.values())) == 1 for column in columns):
        raise _several_date_columns(columns)
    left_out.notes.append("Each line has two dates. Both were read, and the dates between them were left out.")


def _columns(rows: Sequence[Row], headings: Sequence[str]) -> list[_Column]:
    cells: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for row in rows:
        for index, cell in enumerate(row.cells):
            if cell:
                cells[index][row.line] = cell
    named = dict(enumerate(headings))
    indexes = sorted({*cells, *(index for index in named if column_name(named[index]) in LOGICAL_DATE_NAMES)})
    return [_Column(index + 1, named.get(index, ""), cells[index]) for index in indexes]


def _table_entries(rows: Sequence[Row], headings: Sequence[str], left_out: LeftOut) -> list[Entry]:
    if wide := next((row for row in rows if any(row.cells[MOST_COLUMNS:])), None):
        raise PlainError(f"Line {wide.line} has more than {MOST_COLUMNS:,} columns, and not all of them are dates.")
    columns = _columns(rows, headings)
    dates = _date_column(columns)
    others = [column for column in columns if column is not dates and column.cells]
    times = _time_column(others) if not all(map(_has_time, set(dates.cells.values()))) else None
    minutes = next((column for column in others if times and column.name == "minute"), None)
    zones = next(filter(_is_zone_column, others), None)
    used = [column for column in (dates, times, minutes, zones) if column]
    zone_name = _zone_in(" ".join(column.heading for column in used))

    entries = []
    for row in rows:
        day, clock, minute, zone = (
            each.cells.get(row.line, "") if each else "" for each in (dates, times, minutes, zones)
        )
        if not day and (clock or MENTIONS_DATE.search(row.text)):
            entries.append(Entry(row.line, "", fault=f"{quoted(row.text)} has no date in column {dates.label}."))
        elif not day:
            left_out.add("a row without a date", row.line, row.text)
        elif times and STARTS_WITH_DATE.match(day):
            entries.append(_timed(Entry(row.line, day, zone or zone_name), clock, minute, times))
        else:
            entries.append(Entry(row.line, day, zone or zone_name))
    if unused := [column.label for column in others if all(column is not each for each in used)]:
        noun, verb = ("Column", "was") if len(unused) == 1 else ("Columns", "were")
        source = " with ".join(f"column {column.label}" for column in used)
        left_out.notes.append(f"{noun} {wording.names(unused, 12)} {verb} left out. The dates are from {source}.")
    return entries


def _date_column(columns: Sequence[_Column]) -> _Column:
    for name in LOGICAL_DATE_NAMES:
        if found := [column for column in columns if column.name == name]:
            break
    else:
        found = [column for column in columns if column.name == "date" or _holds_dates(column)]
        in_earnest = [column for column in found if not _ASIDE_NAME.search(column.name)]
        if len(in_earnest) == 1 and in_earnest[0].name in DATE_NAMES:
            found = in_earnest
    if len(found) > 1:
        raise _several_date_columns(found)
    # With no date anywhere, the likeliest column's cells are refused one by one, each with its cause.
    likely = (
        each for each in columns if each.name in DATE_NAMES or any(map(MENTIONS_DATE.search, each.cells.values()))
    )
    return found[0] if found else next(likely, columns[0])


def _holds_dates(column: _Column) -> bool:
    return column.holds(STARTS_WITH_DATE) if column.heading else any(map(_may_be_date, set(column.cells.values())))


def _several_date_columns(columns: Sequence[_Column]) -> PlainError:
    labels = wording.names([column.label for column in columns])
    return PlainError(f"More than one column holds dates: {labels}. Name the one to use logical_date, in a header.")


def _time_column(columns: Sequence[_Column]) -> _Column | None:
    found = [column for column in columns if _TIME_NAME.fullmatch(column.name)] or [
        column for column in columns if column.holds(_CLOCK) and not _ASIDE_NAME.search(column.name)
    ]
    if len(found) > 1:
        labels = wording.names([column.label for column in found])
        raise PlainError(f"More than one column holds times: {labels}. Name the one to use time, or remove them.")
    return found[0] if found else None


def _has_time(cell: str) -> bool:
    """A spreadsheet writes a day as its midnight, so that does not count."""
    return ":" in _MIDNIGHT.sub("", cell)


def _timed(entry: Entry, clock: str, minute: str, times: _Column) -> Entry:
    """Joins a row's date and time. Without its time, the row would stand for its whole day."""
    if _has_time(entry.text):
        return (
            entry._replace(fault=f"{quoted(entry.text)} has a time, and so has column {times.label}.")
            if clock
            else entry
        )
    if not clock:
        return entry._replace(fault=f"{quoted(entry.text)} has no time in column {times.label}.")
    if (hour := _HOUR.fullmatch(clock)) and not times.name.endswith("time"):
        clock = f"{hour[1]}:{minute:0>2}"
    if not _CLOCK.match(clock):
        return entry._replace(fault=f"{quoted(clock)} in column {times.label} is not a time. Write it like 14:30.")
    return entry._replace(text=f"{_MIDNIGHT.sub('', entry.text)} {clock}")


def _is_zone_column(column: _Column) -> bool:
    if column.name in ("timezone", "time_zone", "tz"):
        return True
    return column.name in ("", "zone") and all(map(_ZONE.fullmatch, column.cells.values()))


def _zone_in(heading: str) -> str:
    """The zone in a heading such as "Time (UTC)"."""
    match = _ZONE.search(heading.replace("_UTC", " UTC")) or _ZONE_ABBREVIATION.search(heading)
    return match[0] if match else ""
