"""Picks the dates out of a list's rows: every cell of a plain list, or the date and time columns of a table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from backfills import wording
from backfills.errors import PlainError
from backfills.planning.date_headings import (
    DATE_NAMES,
    INFORMAL_ZONE,
    LOGICAL_DATE_NAMES,
    ZONE,
    column_name,
    is_aside,
    is_date_name,
    is_time_name,
    parse_column_zone,
    zone_in,
)
from backfills.planning.date_rows import (
    BETWEEN_DATES,
    MENTIONS_DATE,
    STARTS_WITH_DATE,
    WEEKDAY,
    Entry,
    LeftOut,
    Row,
    Sheet,
    quoted,
    unwrapped,
)

MOST_COLUMNS = 1000
# Commas separate dates, but for the one in "May 13, 2026" and the one before a time.
_SEPARATOR = re.compile(r"[;\t|\n]|,(?! ?\d{4}(?![-/.\d]))(?! ?\d\d?:\d\d)|" + BETWEEN_DATES)
_CLOCK = re.compile(r"\d\d?(?::\d\d| ?[ap]m\b)", re.IGNORECASE)
_HOUR = re.compile(r"(\d\d?)(?:\.0)?")
_MIDNIGHT = re.compile(r"[ T](?:00?:00(?::00(?:\.0+)?)?|12:00(?::00)? AM)$")
_HALF_OF_DAY = re.compile(r"[ap]\.?m\.?$", re.IGNORECASE)
_LISTED_DAY = re.compile(r"(?:^|, )(?:0?[1-9]|[12]\d|3[01])(?:st|nd|rd|th)?(?:, |$)|^\d\d?,\d\d?(?:,\d\d?)* [A-Za-z]")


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

    def holds_only(self, pattern: re.Pattern[str]) -> bool:
        return all(map(pattern.match, set(self.cells.values())))


def entries_of(sheet: Sheet, left_out: LeftOut) -> list[Entry]:
    headings = sheet.header.cells if sheet.header else []
    is_table = sum(map(bool, headings)) > 1 or (len(headings) > 1 and not headings[0])
    if is_table and any(len(row.cells) > 1 for row in sheet.rows):
        return _table_entries(sheet.rows, headings, left_out)
    rows = sheet.rows
    has_times = all(len(row.cells) == 2 for row in rows) and any(_CLOCK.match(row.cells[1]) for row in rows)
    entries = None if has_times else _plain_entries(sheet)
    if entries is None:
        return _table_entries(rows, headings[:1] if _heads_first_column(sheet) else [], left_out)
    _check_pairs(sheet, left_out)
    zone_name = _zone_of([" ".join(headings)], left_out, has_times=any(_has_time(entry.text) for entry in entries))
    return [entry._replace(zone_name=zone_name) for entry in entries] if zone_name else entries


def _heads_first_column(sheet: Sheet) -> bool:
    """Whether a lone heading such as "ds" stands above the dates, though the rows have more cells."""
    is_named = sheet.header is not None and is_date_name(sheet.header.cells[0])
    return is_named and all(STARTS_WITH_DATE.match(row.cells[0]) for row in sheet.rows)


def _plain_entries(sheet: Sheet) -> list[Entry] | None:
    """Every cell. None if rows have one date beside something else, as the rows of a table do."""

    @cache
    def split(text: str) -> tuple[list[str], int]:
        cells = [cell for cell in map(unwrapped, dict.fromkeys(_SEPARATOR.split(text))) if cell]
        cells = [cell for cell in cells if not WEEKDAY.fullmatch(cell)] or cells
        return cells, sum(map(_may_be_date, cells)) if len(cells) > 1 else 1

    is_grid = len(sheet.rows) > 1 and len({len(row.cells) for row in sheet.rows}) == 1
    entries, is_table, has_doubtful_number = [], False, False
    for row in sheet.rows:
        cells, dates = split(sheet.delimiter.join(row.cells))
        entries += [Entry(row.line, cell) for cell in cells]
        if 0 < dates < len(cells):
            # One line with several dates is a list, in which anything else is a mistake.
            is_table |= dates == 1 or len(sheet.rows) > 1
            # So is a number beside a typed date, as in "1, 2, 3 May 2026": it may be a date too.
            if sheet.delimiter in ",;" and (not is_grid or _LISTED_DAY.search(row.text)):
                has_doubtful_number |= any(re.search(r"\d", cell) and not _may_be_date(cell) for cell in cells)
    return None if is_table and not has_doubtful_number else entries


def _may_be_date(cell: str) -> bool:
    """Where no header says what a cell is, a mistyped date must not pass for a remark."""
    return bool(MENTIONS_DATE.search(cell) or re.match(r"\w{1,6}(?<=\d)[-/]\d", cell))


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
    are_timed = set(map(_has_time, set(dates.cells.values())))
    times = None if all(are_timed) else _time_column(others, has_header=len(headings) > 1)
    has_times = bool(times) or any(are_timed)
    minutes = next((column for column in others if times and column.name == "minute"), None)
    halves = next((column for column in others if has_times and column.holds_only(_HALF_OF_DAY)), None)
    zones = _zone_column(others, is_timed=bool(times), has_times=has_times) if has_times or dates.name != "ds" else None
    parts = (dates, times, minutes, halves, zones)

    if unused := [column.label for column in others if all(column is not each for each in parts)]:
        noun, verb = ("Column", "was") if len(unused) == 1 else ("Columns", "were")
        left_out.notes.append(f"{noun} {wording.names(unused, 12)} {verb} left out.")
    if others:
        roles = ("The dates are", "the times", "the minutes", "am or pm", "the zones")
        sources = (f"{role} from column {each.label}" for role, each in zip(roles, parts, strict=True) if each)
        left_out.notes.append(f"{', '.join(sources)}.")
    named = [each.heading for each in (times, dates) if each]
    zone_name = "" if zones and len(zones.cells) == len(rows) else _zone_of(named, left_out, has_times=has_times)

    entries = []
    for row in rows:
        day, clock, minute, half, zone = (each.cells.get(row.line, "") if each else "" for each in parts)
        entry = Entry(row.line, day, zone or zone_name)
        if not day and (clock or MENTIONS_DATE.search(row.text)):
            entry = entry._replace(fault=f"{quoted(row.text)} has no date in column {dates.label}.")
        elif not day:
            left_out.add("a row without a date", row.line, row.text)
            continue
        elif times and STARTS_WITH_DATE.match(day):
            entry = _timed(entry, clock, minute, times)
        entries.append(_with_half(entry, half, halves) if halves and not entry.fault else entry)
    return entries


def _date_column(columns: Sequence[_Column]) -> _Column:
    for name in LOGICAL_DATE_NAMES:
        if found := [column for column in columns if column.name == name]:
            break
    else:
        found = [column for column in columns if column.name == "date" or _holds_dates(column)]
        if all(is_aside(column.heading) for column in found):
            found += [each for each in columns if each.name.endswith("_date") and not is_aside(each.heading)]
        rivals = list(filter(_is_rival, found))
        if len(rivals) == 1 and is_date_name(rivals[0].heading):
            found = rivals
    if len(found) > 1:
        raise _several_date_columns(found)
    # With no date anywhere, the likeliest column's cells are refused one by one, each with its cause.
    likely = (
        each for each in columns if each.name in DATE_NAMES or any(map(MENTIONS_DATE.search, each.cells.values()))
    )
    return found[0] if found else next(likely, columns[0])


def _holds_dates(column: _Column) -> bool:
    return column.holds(STARTS_WITH_DATE) if column.heading else any(map(_may_be_date, set(column.cells.values())))


def _is_rival(column: _Column) -> bool:
    """Whether its dates could be those to run. Not so for the odd count or remark that starts like a date."""
    if is_aside(column.heading):
        return False
    is_all_dates = is_date_name(column.heading) or column.holds_only(STARTS_WITH_DATE)
    return is_all_dates or any(map(_is_only_a_date, set(column.cells.values())))


def _is_only_a_date(cell: str) -> bool:
    date = STARTS_WITH_DATE.match(cell)
    return date is not None and not cell.isdigit() and not re.search(r"[a-z]{3}", cell[date.end() :])


def _several_date_columns(columns: Sequence[_Column]) -> PlainError:
    labels = wording.names([column.label for column in columns])
    return PlainError(f"More than one column holds dates: {labels}. Name the one to use logical_date, in a header.")


def _time_column(columns: Sequence[_Column], *, has_header: bool) -> _Column | None:
    """Times of day also tell when a job failed or was due, so a header must say that they are those to run."""
    found = [column for column in columns if (is_time_name(column.heading) if has_header else column.holds(_CLOCK))]
    if len(found) > 1:
        labels = wording.names([column.label for column in found])
        raise PlainError(f"More than one column holds times: {labels}. Name only the one to use time, in a header.")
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
    return entry._replace(text=f"{_MIDNIGHT.sub('', entry.text)} {clock}", has_time_column=True)


def _with_half(entry: Entry, half: str, halves: _Column) -> Entry:
    if not half:
        return entry._replace(fault=f"{quoted(entry.text)} has no am or pm in column {halves.label}.")
    return entry._replace(text=f"{entry.text} {half.replace('.', '')}")


def _zone_column(columns: Sequence[_Column], *, is_timed: bool, has_times: bool) -> _Column | None:
    """Zone may also head sales regions. So its cells decide, unless it stands beside a column of times."""
    for column in columns:
        if column.name in ("timezone", "time_zone", "tz") or (is_timed and column.name == "zone"):
            return column
        if column.name in ("", "zone") and all(
            ZONE.fullmatch(cell) or (has_times and INFORMAL_ZONE.fullmatch(cell)) for cell in column.cells.values()
        ):
            return column
    return None


def _zone_of(headings: Sequence[str], left_out: LeftOut, *, has_times: bool) -> str:
    """The first zone that the headings name, if any."""
    for heading in headings:
        if name := zone_in(heading, has_times=has_times):
            try:
                left_out.notes.append(f"The dates were read in {parse_column_zone(name)}, as {quoted(heading)} says.")
            except PlainError as error:
                raise PlainError(f"In the heading {quoted(heading)}, {error}") from None
            return name
    if "ds" in map(column_name, headings):
        left_out.notes.append("Column 'ds' was read in UTC, because Airflow's ds is the day in UTC.")
        return "UTC"
    return ""
