from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from backfills.errors import PlainError
from backfills.planning.date_list import decode, parse_list
from backfills.planning.dates import parse_span, parse_zone

NEW_YORK = ZoneInfo("America/New_York")


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    "typed",
    [
        *("2026-05-13", "2026/05/13", "2026-5-13", "2026.05.13", "20260513", " 2026 - 05 - 13\u00a0", "2026–05–13"),
        *("13 May 2026", "13  may  2026", "13-May-2026", "May 13, 2026", "Wednesday, 13th May 2026"),
        *("13/05/2026", "05/13/2026", "'2026-05-13'", "13-May-26", "2026-05-13 UTC-4"),
    ],
)
def test_a_bare_date_is_its_whole_day(typed):
    assert parse_span(typed, NEW_YORK) == (utc("2026-05-13T04:00"), utc("2026-05-14T03:59:59.999999"))


@pytest.mark.parametrize(
    "typed",
    [
        *("2026-05-13 14:30", "13 May 2026 2:30 pm", "2026-05-13T14:30:00.000", "2026-05-13T18:30Z"),
        *("2026-05-13 18:30 UTC", "2026-05-13 20:30+02:00", "2026-05-14 00:00 +0530", "2026-05-13 11:30-07"),
    ],
)
def test_a_time_is_an_instant(typed):
    assert parse_span(typed, NEW_YORK) == (utc("2026-05-13T18:30"),) * 2


def test_an_hourly_partitions_name_is_that_hour():
    assert parse_span("2026-05-13-10", NEW_YORK) == (utc("2026-05-13T14:00"),) * 2


def test_the_day_of_a_clock_change_has_its_true_length():
    assert parse_span("2026-11-01", NEW_YORK) == (utc("2026-11-01T04:00"), utc("2026-11-02T04:59:59.999999"))


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("05/06/2026", "ambiguous. Write 2026-06-05 for 5 June, or 2026-05-06 for 6 May"),
        ("2026-03-08 02:30", "does not exist in America/New_York.*2026-03-08 03:30"),
        ("2026-11-01 01:30", "happens twice.*01:30-04:00 or 2026-11-01 01:30-05:00"),
        ("2026-05-13 10:00-12:00", "ends in a time or an offset"),
        ("2026-05-13 -10", "ends in a time or an offset"),
        ("Mon 13 May 2026", "2026-05-13 is a Wednesday"),
        ("13/05/26", "year in full"),
        ("2026-02-30", "not a real date"),
        ("2026-05-13 25:00", "not a real date"),
        ("0026-05-13", "year must be"),
        ("13 Mai 2026", "mai is not a month"),
        ("2026-05", "is not a date"),
        ("yesterday", "is not a date"),
        ("  ", "Enter a date"),
    ],
)
def test_what_is_refused_and_why(typed, told):
    with pytest.raises(PlainError, match=told):
        parse_span(typed, NEW_YORK)


@given(st.text("0123456789-/:.+ TZMay,", max_size=24))
@example("2026-05-13")  # By chance alone, no text is a date.
def test_any_text_gives_a_span_or_a_plain_error(typed):
    try:
        span = parse_span(typed, NEW_YORK)
    except PlainError:
        return
    assert span.first <= span.last


def test_zones():
    assert parse_zone(" america/new york ") == NEW_YORK
    with pytest.raises(PlainError, match="not a time zone"):
        parse_zone("../etc/passwd")
    with pytest.raises(PlainError, match="not a time zone"):
        parse_zone("UTC+25:00")


@pytest.mark.parametrize(("typed", "minutes"), [("UTC+05:30", 330), ("utc -3", -180), ("+0545", 345), ("GMT+1", 60)])
def test_a_fixed_offset_is_a_zone_and_its_name_can_be_typed_back(typed, minutes):
    assert parse_zone(typed) == parse_zone(str(parse_zone(typed))) == timezone(timedelta(minutes=minutes))


@pytest.mark.parametrize(
    "content",
    [
        b"2025-01-03\n2025-01-01\n",
        b"\xef\xbb\xbfdate\r\n2025-01-01\r\n\r\n2025-01-03\r\n2025-01-01\r\n",
        b"2025-01-01,2025-01-03",
        b"2025-01-01 2025-01-03",
        b'Dates to re-run, January 2025\n\nlogical_date;\n"2025-01-01";\n;\n"2025-01-03";',
        b'"Jan 1, 2025"\n"Friday, January 3, 2025"',
        b'ordinal,logical_date,end_date,note\n1,2025-01-01,2026-05-13,"late, again"\n2,2025-01-03,,',
        b"when;status\n2025-01-01;checked\n2025-01-03;",
        b"```csv\n2025-01-01\n2025-01-03\n```",
        b'["2025-01-01", "2025-01-03"]',
        "dätum\n2025-01-01\t2025-01-03".encode("utf-16"),
        "dätum\n2025-01-01\n2025-01-03".encode("cp1252"),
    ],
)
def test_lists_as_people_save_them(content):
    assert [span.first for span in parse_list(decode(content), UTC)] == [utc("2025-01-01"), utc("2025-01-03")]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("2025-13-01\n2025-01-03", "Line 1: '2025-13-01' is not a real date"),
        ("Jann 1 2025\n2025-01-03", "Line 1"),
        ("date\n2025-01-01\noops", "Line 3: 'oops' is not a date"),
        ("start,end\n2025-01-01,2025-01-03", "More than one column"),
        ("date\n45670", "spreadsheet's day number"),
        ("date\n", "holds no date"),
    ],
)
def test_no_date_of_a_list_is_dropped_unseen(text, told):
    with pytest.raises(PlainError, match=told):
        parse_list(text, UTC)
