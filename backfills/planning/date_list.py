"""A list of dates, as people paste it or save it from a spreadsheet."""

import codecs
import csv
import re
from datetime import tzinfo
from functools import cache
from typing import NamedTuple

from backfills.errors import PlainError
from backfills.planning.dates import Span, parse_span

MOST_DATES = 20_000
MOST_HEADER_LINES = 1000
# Commas separate dates, but for the one in "May 13, 2026" and the one before a time.
_SEPARATOR = re.compile(r"[;\t|]|,(?! ?\d{4}(?![-/.\d]))(?! ?\d\d?:\d\d)|(?<=\d\d) +(?=\d{4}[-/]\d)")
_WRAPPING = " \u00a0'\"[]="
_DATE_COLUMNS = ("logical_date", "execution_date", "ds", "date", "day")
_WEEKDAY_ALONE = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?", re.IGNORECASE)
_DATE_LIKE = re.compile(r"\d\D+\d|\d{6}")


def decode(content: bytes) -> str:
    if content.startswith(b"PK\x03\x04"):
        raise PlainError("That is a spreadsheet file. Save it as CSV first.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


class DateList(NamedTuple):
    spans: list[Span]
    """Sorted, without duplicates."""
    left_out: list[str]
    """Sentences that say which lines and columns were not read as dates."""


def parse_list(text: str, zone: tzinfo) -> list[Span]:
    return read_list(text, zone).spans


def read_list(text: str, zone: tzinfo) -> DateList:
    """Lines above the first date that hold no date are headers."""
    spans: set[Span] = set()
    parse = cache(lambda cell: parse_span(cell, zone))
    heading, headers = _Heading(""), []
    for number, line in enumerate(text.replace("\ufeff", "").rstrip("\x1a").splitlines(), start=1):
        cells = [cell.strip(_WRAPPING) for cell in _SEPARATOR.split(line)]
        cells = [cell for cell in dict.fromkeys(cells) if cell and not _WEEKDAY_ALONE.fullmatch(cell)]
        if not cells or line.lstrip().startswith(("#", "```")):
            continue
        if not spans and number <= MOST_HEADER_LINES and all(_is_heading(cell, zone) for cell in cells):
            heading = _Heading(line)
            headers.append(f"Line {number} ({line.strip()[:40]!r}) was left out: it holds no date.")
            continue
        try:
            for cell in heading.date_column(line) or cells:
                spans.add(parse(cell))
                if len(spans) > MOST_DATES:
                    break
        except PlainError as error:
            raise PlainError(f"Line {number}: {error}") from None
        if len(spans) > MOST_DATES:
            raise PlainError(f"The list has more than {MOST_DATES:,} dates. Use a range instead.")
    if not spans:
        raise PlainError("The list holds no date. Write one per line, like 2026-05-13.")
    return DateList(sorted(spans), headers[:-1][:10])


class _Heading:
    def __init__(self, line: str) -> None:
        self._delimiter = max(",;\t|", key=line.count)
        names = [name.lower().replace(" ", "_") for name in self._cells(line)]
        self._is_table = sum(map(bool, names)) > 1
        self._column = next((names.index(name) for name in _DATE_COLUMNS if name in names), None)

    def date_column(self, line: str) -> list[str]:
        """The one cell that counts in a row of a table. Empty if the list is no table."""
        if not self._is_table or len(row := self._cells(line)) < 2:
            return []
        if self._column is not None:
            return [row[self._column] if self._column < len(row) else ""]
        dates = [cell for cell in row if _DATE_LIKE.search(cell)]
        if len(dates) > 1:
            raise PlainError("More than one column holds dates. Name the one to use logical_date.")
        return dates

    def _cells(self, line: str) -> list[str]:
        try:
            return [cell.strip(_WRAPPING) for cell in next(csv.reader([line], delimiter=self._delimiter), [])]
        except csv.Error:
            raise PlainError(f"A cell of the list is longer than {csv.field_size_limit():,} characters.") from None


def _is_heading(cell: str, zone: tzinfo) -> bool:
    """A mistyped first date must not pass for a heading, or it would be dropped unseen."""
    try:
        parse_span(cell, zone)
    except PlainError:
        words = re.findall(r"[^\W\d_]{2,}", cell)
        return not cell[0].isdigit() and (len(words) > 1 or not _DATE_LIKE.search(cell))
    return False
