"""Splits the text of a date list into rows of cells, and tells its titles and header from its data."""

import calendar
import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from backfills import wording
from backfills.errors import PlainError
from backfills.planning.date_headings import is_date_name

MOST_LINES = 250_000
MOST_HEADER_LINES = 1000
BETWEEN_DATES = r"(?<=\d\d) +(?=\d{4}[-/]\d)"

_MONTH = f"(?:{'|'.join([*calendar.month_name[1:], *calendar.month_abbr[1:], 'sept'])})"
_WEEKDAY = f"(?:{'|'.join([*calendar.day_name, *calendar.day_abbr, 'tues', 'thur', 'thurs'])})"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
# Looser than what can be read, so that a mistyped date is refused and does not pass for a remark.
_DATE = (
    r"\d{4} ?[-/.] ?\w\w? ?[-/.] ?\w|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)(?![.\d])"
    r"|(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?![.\d])"
    rf"|{_DAY}[ .\-/]{{1,3}}(?:{_MONTH}\b|[a-z]{{3,9}}[ ,.\-/]{{1,3}}\d{{4}}\b)"
    rf"|{_MONTH}\.? {_DAY}\b|[a-z]{{3,9}}\.? {_DAY},? \d{{4}}\b"
)
STARTS_WITH_DATE = re.compile(rf"(?:{_WEEKDAY}\.?,? )?(?:{_DATE})", re.IGNORECASE)
MENTIONS_DATE = re.compile(rf"(?<![^\W_])(?:{_DATE})", re.IGNORECASE)
WEEKDAY = re.compile(rf"{_WEEKDAY}\.?", re.IGNORECASE)

_DELIMITERS = "\t;|,"
_SPREADSHEET_FILES = ("PK\x03\x04", "\ufffd\ufffd\x11")
_INVISIBLE = re.compile(r"[\x00\x1a\u200b\u200e\u200f\ufeff]|\x1b\[[\d;]*m")
_DASH = re.compile("[\u2010-\u2015\u2212]")
_WRAPPING = " \t\n\ufffd'\"“”‘’`*[]="
_BULLET = re.compile(r"^(?:[-•]|\d{1,5}[.)](?= +(?:\d{4}\D|\d\d?\D))) +")
_DECORATION = re.compile(r"```.*|sep=.?|[-=+|:_ \t]*")
_GAP = re.compile(r" {2,}")
_FORMULA_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?])")
# A column of row or ticket numbers starts with the same sign as a comment.
_COMMENT = re.compile(rf"(?!{_FORMULA_ERROR.pattern})#(?!\d* ?[{_DELIMITERS}])")
_MONTH_AND_DAY = re.compile(rf"(?:{_WEEKDAY}\.? )?[a-z]{{3,9}}\.? {_DAY}", re.IGNORECASE)
_TOTAL = re.compile(r"(?:(?:grand |sub-? ?)?totals?|sum|count|average)\b.*|\(\d+ rows?\)", re.IGNORECASE)
_STAMP = re.compile(r"\b(?:as of|exported|generated|printed|downloaded)\b", re.IGNORECASE)
_NAMES_A_DAY = re.compile(rf"\b(?:{_MONTH}|{_WEEKDAY}|yesterday|today)\b", re.IGNORECASE)
_UNIT = re.compile(r"|-|\(.*\)|utc|[ymdhs]{2,4}(?:\W[ymdhs]{2,4})+", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]
    text: str

    @property
    def first_cell(self) -> str:
        return next(filter(None, self.cells))


class Entry(NamedTuple):
    """What one row gives as a date. With a `fault`, the row cannot be read."""

    line: int
    text: str
    zone_name: str = ""
    fault: str = ""
    has_time_column: bool = False


class LeftOut:
    """Collects what was not read as a date, and words it in a few sentences."""

    def __init__(self) -> None:
        self._lines: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self.notes: list[str] = []

    def add(self, kind: str, line: int, text: str) -> None:
        self._lines[kind].append((line, text))

    def sentences(self) -> list[str]:
        found = []
        for kind, lines in sorted(self._lines.items(), key=lambda item: item[1]):
            shown = wording.names([f"line {line} ({quoted(text)})" for line, text in lines])
            found.append(f"Left out as {kind}: {shown}.")
        return found + self.notes


class Sheet(NamedTuple):
    header: Row | None
    rows: list[Row]
    delimiter: str


def quoted(text: str) -> str:
    text = " ".join(text[:200].split())
    return repr(text if len(text) <= 40 else f"{text[:39]}…")


def unwrapped(cell: str) -> str:
    return _BULLET.sub("", cell.strip(_WRAPPING)).strip(_WRAPPING)


def read_sheet(text: str, left_out: LeftOut) -> Sheet:
    """The header, if there is one, and the rows that should each hold a date."""
    if text.startswith(_SPREADSHEET_FILES):
        raise PlainError("That is a spreadsheet file. Save it as CSV first.")
    lines = _DASH.sub("-", unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))).rstrip().splitlines()
    if len(lines) > MOST_LINES:
        raise PlainError(f"The list has more than {MOST_LINES:,} lines. Use a range instead.")
    lines = _tabbed(lines)
    delimiter = _delimiter(lines)
    rows = list(_rows(lines, delimiter, left_out))
    header, start = _header(rows)
    for row in rows[:start]:
        if row is not header or not _names_dates(row):
            left_out.add("a heading", row.line, row.text)
    end = _footer(rows, header, start)
    for row in rows[end:]:
        left_out.add("a total" if _TOTAL.fullmatch(row.first_cell) else "a footer", row.line, row.text)
    data = []
    for row in rows[start:end]:
        if header and row.cells == header.cells and _names_dates(row):
            left_out.add("a heading", row.line, row.text)
        elif _TOTAL.fullmatch(row.first_cell) and not MENTIONS_DATE.search(row.text):
            left_out.add("a total", row.line, row.text)
        else:
            data.append(row)
    return Sheet(header, data, delimiter)


def _tabbed(lines: list[str]) -> list[str]:
    """Puts tabs between columns that are lined up with spaces. A line with a cell too few or too many stays whole."""
    for line in lines[:MOST_HEADER_LINES]:
        if STARTS_WITH_DATE.match(line.lstrip()):
            break
        headings = _GAP.split(line[:2000].strip())
        is_aligned = len(headings) > 1 and not any(each in line for each in _DELIMITERS)
        if is_aligned and _names_dates(Row(0, headings, line)):
            split = ((each, _GAP.split(each.strip())) for each in lines)
            return ["\t".join(cells) if len(cells) == len(headings) else each for each, cells in split]
    return lines


def _delimiter(lines: Sequence[str]) -> str:
    """The one that most lines have, from just above the first date. Commas also occur in text, so they lose a tie."""
    filled = (line for line in lines if line.strip() and not _COMMENT.match(line))
    top = [re.sub(r'"[^"]*"', "", line[:2000]).rstrip(" ") for line in islice(filled, MOST_HEADER_LINES)]
    first = next((index for index, line in enumerate(top) if MENTIONS_DATE.search(line)), 0)
    sample = top[max(first - 1, 0) :]
    return max(_DELIMITERS, key=lambda each: sum(each in line for line in sample))


def _rows(lines: Sequence[str], delimiter: str, left_out: LeftOut) -> Iterator[Row]:
    row_start = 0

    def feed() -> Iterator[str]:
        for index, line in enumerate(lines):
            starts_row = index == row_start
            if not starts_row and STARTS_WITH_DATE.match(line) and delimiter in line.partition('"')[0]:
                raise PlainError(
                    f"Line {row_start + 1}: a quotation mark is never closed on its line, so it hides line {index + 1}."
                )
            if starts_row and _COMMENT.match(line.lstrip(' "')):
                left_out.add("a comment", index + 1, line)
                yield "\n"
            elif len(line) > csv.field_size_limit() and delimiter not in line:
                yield re.sub(BETWEEN_DATES, delimiter, line)
            else:
                yield "\n" if starts_row and _DECORATION.fullmatch(line.strip()) else f"{line}\n"
        if row_start < len(lines):
            raise PlainError(f"Line {row_start + 1}: a quotation mark is never closed, so it hides the lines below.")

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if reader.line_num > row_start + 1:
                left_out.add(
                    "the rest of a quoted cell", row_start + 2, " ".join(lines[row_start + 1 : reader.line_num])
                )
            if any(cells := _rejoined([unwrapped(cell) for cell in cells])):
                yield Row(row_start + 1, cells, lines[row_start])
            row_start = reader.line_num
    except csv.Error:
        raise PlainError(f"A cell of the list is longer than {csv.field_size_limit():,} characters.") from None


def _rejoined(cells: list[str]) -> list[str]:
    """Mends the cut that a comma makes in "May 13, 2026"."""
    joined = cells[:1]
    for cell in cells[1:]:
        if cell[:4].isdigit() and _MONTH_AND_DAY.fullmatch(joined[-1]) and re.match(r"\d{4}(?![-/.\d])", cell):
            joined[-1] += f", {cell}"
        else:
            joined.append(cell)
    return joined


def _header(rows: Sequence[Row]) -> tuple[Row | None, int]:
    """The row that names the columns, and the index of the first row of data."""
    top, named = rows[:MOST_HEADER_LINES], None
    for index, row in enumerate(top):
        if _names_dates(row):
            named = index
        # "Exported,2026-05-13" may stand above a header, but a row that starts with a date is data.
        elif not _is_heading(row) and (named is not None or index > 10 or not _is_label(row.first_cell)):
            break
    if named is not None:
        has_units = named + 1 < len(rows) and _gives_units(rows[named + 1], rows[named])
        return rows[named], named + 1 + has_units
    start = 0
    while start < len(top) and (_is_heading(rows[start]) or _is_dated_title(rows, start)):
        start += 1
    headings = [row for row in reversed(rows[:start]) if _is_heading(row) and not row.text.rstrip().endswith(":")]
    return max(headings, key=lambda row: sum(map(bool, row.cells)), default=None), start


def _footer(rows: Sequence[Row], header: Row | None, start: int) -> int:
    """The index of the first row of closing words, which a blank line or the end of a table sets apart."""
    end, is_table = len(rows), header is not None and sum(map(bool, header.cells)) > 1
    for index in range(len(rows) - 1, start, -1):
        row = rows[index]
        is_prose = " " in row.first_cell and _is_heading(row) and not _NAMES_A_DAY.search(row.text)
        if not (is_prose or _is_stamp(row)):
            break
        if row.line > rows[index - 1].line + 1 or (is_table and not any(row.cells[1:])):
            end = index
    return end


def _names_dates(row: Row) -> bool:
    return any(map(is_date_name, row.cells)) and not any(map(MENTIONS_DATE.search, row.cells))


def _gives_units(row: Row, header: Row) -> bool:
    below_dates = (cell for cell, name in zip(row.cells, header.cells, strict=False) if is_date_name(name))
    return _is_heading(row) and all(map(_UNIT.fullmatch, below_dates))


def _is_label(cell: str) -> bool:
    return cell[0].isalpha() and not STARTS_WITH_DATE.match(cell)


def _is_heading(row: Row) -> bool:
    """A mistyped first date must not pass for a heading."""
    for cell in filter(None, row.cells):
        if MENTIONS_DATE.search(cell) or cell[0].isdigit() or _FORMULA_ERROR.match(cell):
            return False
        words = re.findall(rf"\b(?!(?:{_MONTH}|{_WEEKDAY})\b)[^\W\d_]{{2,}}", cell, re.IGNORECASE)
        if len(words) < 2 and re.search(r"\d\D+\d|\d{6}", cell):
            return False
    return True


def _is_stamp(row: Row) -> bool:
    """Whether the row says when the list was made, as "Gaps as of 2026-05-13" does."""
    is_data = any(map(STARTS_WITH_DATE.match, row.cells))
    return _is_label(row.first_cell) and bool(_STAMP.search(row.first_cell)) and not is_data


def _is_dated_title(rows: Sequence[Row], index: int) -> bool:
    """Words with a date could be a date to run, unless they are a stamp or stand above a table's header."""
    row = rows[index]
    if index + 1 == len(rows) or not _is_label(row.first_cell) or any(map(STARTS_WITH_DATE.match, row.cells)):
        return False
    following = rows[index + 1]
    return _is_stamp(row) or (_is_heading(following) and sum(map(bool, following.cells)) > 1)
