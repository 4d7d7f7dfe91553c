"""A list of dates, as people paste it or save it from a spreadsheet."""

import re
from datetime import UTC, datetime, tzinfo
from functools import cache
from typing import NamedTuple

import webencodings

from backfills.errors import PlainError
from backfills.planning.date_columns import entries_of
from backfills.planning.date_headings import parse_column_zone
from backfills.planning.date_notation import has_spans, hours_in, order_of
from backfills.planning.date_rows import MENTIONS_DATE, STARTS_WITH_DATE, LeftOut, quoted, read_sheet
from backfills.planning.date_rows import MOST_HEADER_LINES as MOST_HEADER_LINES
from backfills.planning.dates import Order, Span, parse_span

MOST_DATES = 20_000
MOST_BAD_LINES = 20
_PLAINLY_A_DATE = re.compile(r"^\d{4}-\d\d-\d\d[ T][\d:+Z-]{5,20}\r?$|\d{4}-\d\d-\d\d", re.MULTILINE)
_EACH_DAY = "Give each day's hours a line of their own"
_RUN_ID = re.compile(r"[a-z_]+__\d{4}-")
_BEFORE_REMARK = re.compile(
    r"(?:(?<=[\dz])|(?<=[ap]m)|(?<=utc|gmt))(?:[:,]? (?:-+ )?|,)(?!(?:[ap]m|utc|gmt)\b|at \d)(?=[(#]|[^\W\d_])",
    re.IGNORECASE,
)
# A remark that may change which dates are meant: a time, a zone, or the rest of a range.
_QUALIFIER = re.compile(
    r"\d:\d\d|\d ?(?i:[ap]\.?m|h)\b|^\W*(?:\d+(?:st|nd|rd|th)?\W*$|(?:[A-Z]{1,3}T|Z|MSK|[A-Z][a-z]+/[A-Z]\w+)\b"
    r"|(?i:[ap]\.?m|utc|gmt|noon|midnight|hours?|to|through|thru|until|till|onwards?|and|or|eastern|central|pacific)\b)"
)


class DateList(NamedTuple):
    spans: list[Span]
    """Sorted, without duplicates."""
    left_out: list[str]
    """Sentences that say which lines and columns were not read as dates, and which columns gave times or a zone."""


def decode(content: bytes) -> str:
    """A file's text: UTF-8, or what its byte order mark says."""
    return str(webencodings.decode(content, webencodings.UTF8)[0])


def parse_list(text: str, zone: tzinfo) -> list[Span]:
    return read_list(text, zone).spans


def read_list(text: str, zone: tzinfo, now: datetime | None = None) -> DateList:
    """The dates of a list or a table. Raises PlainError with each line that cannot be read, up to a limit."""
    # Far too many are refused at a glance. The margin is for dates in titles and in other columns.
    if len(set(_PLAINLY_A_DATE.findall(text))) > 2 * MOST_DATES:
        raise _too_many()
    left_out = LeftOut()
    sheet = read_sheet(text, left_out)
    entries = entries_of(sheet, left_out)
    order, faults = order_of(entries, sheet.header.text if sheet.header else "", (now or datetime.now(UTC)).year)
    read, are_spans = cache(_Reader(zone, order).read), has_spans(entries)
    spans: set[Span] = set()
    for entry in entries:
        try:
            if entry.fault:
                raise PlainError(entry.fault)
            span, remark = read(entry.text, entry.zone_name, is_span=are_spans or entry.has_time_column)
        except PlainError as error:
            if len(faults) == MOST_BAD_LINES:
                faults.append(f"Line {entry.line} cannot be read either, and the rest were not checked.")
                break
            faults.append(f"Line {entry.line}: {error}")
            continue
        spans.add(span)
        if remark:
            left_out.add("a remark beside a date", entry.line, remark)
        if len(spans) > MOST_DATES:
            raise _too_many()
    if faults:
        raise PlainError("\n".join(faults))
    if not spans:
        raise PlainError("The list holds no date. Write one per line, like 2026-05-13.")
    return DateList(sorted(spans), left_out.sentences())


def _too_many() -> PlainError:
    return PlainError(f"The list has more than {MOST_DATES:,} dates. Use a range instead.")


class _Reader:
    """Reads one entry, in the notation of its list."""

    def __init__(self, zone: tzinfo, order: Order | None) -> None:
        self._zone_named = cache(lambda name: parse_column_zone(name) if name else zone)
        self._order = order

    def read(self, text: str, zone_name: str, *, is_span: bool) -> tuple[Span, str]:
        """The entry's span, and the remark that follows it. With `is_span`, 02:00-05:00 holds no offset."""
        if _RUN_ID.match(text):
            raise PlainError(
                f"{quoted(text)} is a run id. Its time is when the run was due, which need not be its logical date. "
                "List the logical dates."
            )
        text, remark = _split_remark(" ".join(text.split()))
        return self._span(text, self._zone_named(zone_name), is_span=is_span), remark

    def _span(self, text: str, zone: tzinfo, *, is_span: bool) -> Span:
        hours = hours_in(text)
        if hours is None:
            return parse_span(text, zone, self._order)
        if hours.behind and not is_span:
            # This is how plans and messages write a time in the request's own zone.
            span = parse_span(text, zone, self._order)
            if span.first.astimezone(zone).utcoffset() == -hours.behind:
                return span
            end = str(hours.behind).removesuffix(":00").zfill(5)
            is_overnight = span.first - hours.behind >= parse_span(hours.last, UTC, self._order).first
            advice = _EACH_DAY if is_overnight else f"Write '{hours.first} to {end}' for those hours"
            raise PlainError(f"{text!r} is ambiguous. {advice}, or write '{hours.first} UTC-{end}' for an offset.")
        first, last = (parse_span(end, zone, self._order).first for end in (hours.first, hours.last))
        if last < first:
            raise PlainError(f"{text!r} ends before it starts. {_EACH_DAY}.")
        return Span(first, last)


def _split_remark(text: str) -> tuple[str, str]:
    if (date := STARTS_WITH_DATE.match(text)) and (gap := _BEFORE_REMARK.search(text, date.end())):
        remark = text[gap.end() :]
        if not (MENTIONS_DATE.search(remark) or _QUALIFIER.search(remark)):
            return text[: gap.start()], remark
    return text, ""
