import codecs
import csv
import io
from datetime import UTC, date, time, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backfills.errors import PlainError
from backfills.planning.date_list import decode, read_list

DAYS = ["2025-12-01", "2025-12-13"]
HOURS = ["2025-12-01 05:00", "2025-12-01 17:00"]


def read(text, zone=UTC):
    """Each span as a day, a time, or two times, in UTC."""
    shown = []
    for first, last in read_list(text, zone).spans:
        if first.time() == time() and last - first == timedelta(days=1) - timedelta.resolution:
            shown.append(f"{first:%Y-%m-%d}")
        else:
            shown.append(f"{first:%Y-%m-%d %H:%M}" + (f" to {last:%H:%M}" if last != first else ""))
    return shown


def refusal(text):
    with pytest.raises(PlainError) as raised:
        read_list(text, UTC)
    return str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "Date\n12/1/2025\n12/13/2025",
        "01.12.2025\n13.12.2025",
        "12/1/25\n12/13/25",
        "01/12/25\n13/12/25",
        "1-Dec-25\n13-Dec-25",
        "- 2025-12-01\n- 2025-12-13",
        "1. 2025-12-01\n2. 2025-12-13",
        "1. Dec 2025\n13. Dec 2025",
        "Monday, December 1, 2025\nSaturday, December 13, 2025",
        "Dec 1, 2025, Dec 13, 2025",
        "2025-12-01;\n2025-12-13, 2025-12-01",
        "[\n  '2025-12-01',\n  '2025-12-13'\n]",
        "２０２５-１２-０１\n2025-12-13",
        "sep=;\nLogical Date;\n2025-12-01;\n;\n2025-12-13;",
    ],
)
def test_a_plain_list_is_read_whole(text):
    assert read(text) == DAYS
    assert read_list(text, UTC).left_out == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("December 1, 2025 (late file)\nDecember 13, 2025", "remark beside a date: line 1 ('(late file)')"),
        ("2025-12-01\n2025-12-13 - half loaded", "remark beside a date: line 2 ('half loaded')"),
        ("1 Dec 2025 missing\n13 Dec 2025 # ticket 42", "line 1 ('missing'), line 2 ('# ticket 42')"),
        ("2025-12-01\tmissing\n2025-12-13\tpartial", "Column 2 ('missing') was left out"),
        ("orders,Dec 1, 2025,7\norders,Dec 13, 2025,8", "Columns 1 ('orders'), 3 ('7') were left out"),
        ("Date,Rows\n2025-12-01,0\n,\n2025-12-13,12\nTotal,12", "a total: line 5 ('Total,12')"),
        ("Date,Rows\n2025-12-01,0\n,7\n2025-12-13,12", "a row without a date: line 3 (',7')"),
        ("Missing days\ndate\n2025-12-01\n2025-12-13", "a heading: line 1 ('Missing days')"),
        ("yesterday\n2025-12-01\n2025-12-13", "a heading: line 1 ('yesterday')"),
        ("Gaps as of 2025-12-20:\n2025-12-01\n2025-12-13", "a heading: line 1"),
        ("Exported,2025-12-20\nDate,Rows\n2025-12-01,1\n2025-12-13,2", "a heading: line 1"),
        ("Date,Size\nyyyy-mm-dd,MB\n2025-12-01,1\n2025-12-13,2", "a heading: line 2"),
        ("date\n2025-12-01\ndate\n2025-12-13", "a heading: line 3"),
        ('2025-12-01\n# 2025-12-02, "not yet\n2025-12-13', "a comment: line 2"),
        ('ds,why\n2025-12-01,"late\n2025-06-01"\n2025-12-13,x', "rest of a quoted cell: line 3"),
        ("#,Day,Date\n#1,Mon,2025-12-01\n#2,Sat,2025-12-13", "Columns '#', 'Day' were left out"),
        (",date\n0,2025-12-01\n1,2025-12-13", "Column 1 ('0') was left out"),
        ("Date,Updated at\n2025-12-01,2025-12-20 10:00\n2025-12-13,", "'Updated at' was left out"),
        ("Date,Duration\n2025-12-01,00:05:12\n2025-12-13,01:00:00", "'Duration' was left out"),
        ("Tag;Betrag\n01.12.2025;1.234,50\n13.12.2025;0,25", "The dates are from column 'Tag'"),
        ("| date | rows |\n|---|---|\n| 2025-12-01 | 20000000 |\n| 2025-12-13 | 1 |", "'rows' was left out"),
    ],
)
def test_what_is_left_out_is_said(text, said):
    assert read(text) == DAYS
    assert said in " ".join(read_list(text, UTC).left_out)


@pytest.mark.parametrize(
    "text",
    [
        "Date,Time\n2025-12-01,05:00\n2025-12-01,17:00",
        "Time;Rows;Date\n5:00 AM;1;1-Dec-25\n5 pm;2;1-Dec-25",
        "ds,hour\n2025-12-01,5\n2025-12-01,17",
        "Datum,Uhrzeit\n2025-12-01 00:00:00,05:00:00\n2025-12-01 00:00:00,17:00:00",
        "2025-12-01\t05:00\tlate\n2025-12-01\t17:00\tlate",
        "2025-12-01,05:00\n2025-12-01, 17:00",
        "2025-12-01-05\n2025-12-01T17",
        "Dec 1, 2025 at 5:00 AM\nDec 1, 2025, 5:00 PM (late)",
        "Date,Time,Time zone\n2025-12-01,14:00,Asia/Tokyo\n2025-12-01,17:00,UTC",
        "Date,Time (UTC+1)\n2025-12-01,06:00\n2025-12-01,18:00",
        "2025-12-01 00:00-05:00\n2025-12-01 12:00-05:00",
        "2025-12-01T00:00-05:00\n2025-12-01 05:00:00-12:00",
    ],
)
def test_times_are_kept(text):
    assert read(text) == HOURS


def test_a_header_can_name_the_zone_and_the_order():
    assert read("logical_date_utc\n2025-12-01 05:00", ZoneInfo("Asia/Tokyo")) == HOURS[:1]
    assert read("Date (dd/mm/yyyy)\n01/12/2025") == DAYS[:1]


def test_hours_and_minutes_in_columns_of_their_own():
    assert read("date,hour,minute\n2025-12-01,5,30") == ["2025-12-01 05:30"]


@pytest.mark.parametrize("hours", ["10:00-12:00", "10:00 – 12:00", "10:00 to 12:00", "10am-12pm", "10:00-12:00 UTC"])
def test_a_span_of_hours_is_no_offset(hours):
    assert read(f"2025-03-04 {hours}") == read(f"Date,Time\n2025-03-04,{hours}") == ["2025-03-04 10:00 to 12:00"]


def test_a_dash_that_could_be_either_follows_the_list_then_the_zone():
    assert read("2025-12-01 02:00-05:00\n2025-12-01 13:00-15:00")[0] == "2025-12-01 02:00 to 05:00"
    assert read("2025-12-01 02:00-05:00", ZoneInfo("America/New_York")) == ["2025-12-01 07:00"]

    offered = refusal("2025-12-01 02:00-05:00").split("'")[3::2]
    assert [read(each) for each in offered] == [["2025-12-01 02:00 to 05:00"], ["2025-12-01 07:00"]]


@pytest.mark.parametrize(
    "first",
    [
        *("Mon 31 Nov 2025", "Tue 1 Dec 2025", "Decmber 1, 2025", "Mon 3l Nov 2025", "2O25-12-01", "Dec 1", "#N/A"),
        *("re-run 2025-12-01", "2025-12-01 to 2025-12-05", "2025-12-01 - 2025-12-05", "2025-12-01 onwards"),
        *("2025-12-01 10:00 PST", "2025-12-01 (10:00 only)", "2025-12-01 10", "2025-12-01 22:00-02:00"),
        *("2025-12-01 1:00-3:00 pm", "2025-12-01 23:00 to 01:00", "scheduled__2025-12-01T00:00:00+00:00"),
    ],
)
def test_a_doubtful_line_is_refused_wherever_it_stands(first):
    assert refusal(f"{first}\n2025-12-13").startswith("Line 1: ")
    assert refusal(f"date\n{first}\n2025-12-13").startswith("Line 2: ")
    assert refusal(f"2025-12-13\n{first}").startswith("Line 2: ")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("1/2/2025\n3/2/2025", "Line 1: '1/2/2025' is ambiguous"),
        ("13/11/2025\n11/14/2025", "Line 1 ('13/11/2025') has the day first. Line 2 ('11/14/2025') has the month"),
        ("25/12/01\n25/12/03", "Write its year in full"),
        ("Date,Missing\n2025-12-20,2025-12-01", "More than one column holds dates: 'Date', 'Missing'"),
        ("2025-12-20\t2025-12-01\n2025-12-21\t2025-12-03", "More than one column holds dates"),
        ("2025-12-01, oops, 2025-12-03", "'oops' is not a date"),
        ("2025-12-01, 2025-1203", "'2025-1203' is not a date"),
        ("Date,Start,End\n2025-12-01,05:00,07:00", "More than one column holds times"),
        ("Date,Time\n2025-12-01,05:00\n2025-12-02,", "Line 3: '2025-12-02' has no time"),
        ("2025-12-01,05:00\n2025-12-02,", "Line 2: '2025-12-02' has no time"),
        ("Report date,Rows\nTBD,n/a\n2025-12-01,1", "Line 2: 'TBD' is not a date"),
        ("Date,Time\n2025-12-01,05:00\n,07:00", "Line 3: ',07:00' has no date"),
        ("Date,Time\n2025-12-01,0.25", "'0.25' in column 'Time' is not a time"),
        ("Date,Time (PST)\n2025-12-01,05:00", "'PST' is not a time zone"),
        ("Date,Loaded\n45992,2025-12-20", "spreadsheet's day number"),
        ("Date,Rows\nTBD,n/a\n2025-12-01,1", "Line 2: 'TBD' is not a date"),
        ('date,why\n2025-12-01,"late\n2025-12-02,x', "Line 2: a quotation mark is never closed"),
        ("2025-12-01" + ",1" * 1000, "more than 1,000 columns"),
        ("x\n" * 250_001, "more than 250,000 lines"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_told_is_asked(text, told):
    assert told in refusal(text)


def test_bad_lines_are_reported_together_up_to_a_limit():
    told = refusal("Date,Time\n2025-02-30,05:00\n2025-12-01,05:00\n2025-12-02,\n#REF!,05:00").splitlines()
    assert [line.partition(":")[0] for line in told] == ["Line 2", "Line 4", "Line 5"]

    told = refusal("2025-02-30\n" * 500).splitlines()
    assert (len(told), told[-1]) == (21, "Line 21 cannot be read either, and the rest were not checked.")


def test_the_longest_list_fits_on_one_line():
    assert len(read(" ".join(str(date(1970, 1, 1) + timedelta(days=n)) for n in range(20_000)))) == 20_000


def test_what_was_left_out_stays_short():
    (sentence,) = read_list(f"2025-12-01 ({'late ' * 100})\n" * 500, UTC).left_out
    assert len(sentence) < 400 and "and 495 more" in sentence


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding(encoding):
    assert decode("\ufeffdätum\n2025-12-01".encode(encoding)) == "dätum\n2025-12-01"


@pytest.mark.parametrize("start", [b"PK\x03\x04\x14\x00", codecs.decode("d0cf11e0a1b11ae1", "hex")])
def test_a_spreadsheet_file_is_named(start):
    assert "Save it as CSV" in refusal(decode(start + bytes(range(256))))


@given(
    st.lists(st.tuples(st.dates(date(2000, 1, 1), date(2030, 1, 1)), st.text('ab ,;|\t"\n#', max_size=8)), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["%Y-%m-%d", "%d %b %Y", "%B %d, %Y", "%d-%b-%y"]),
)
def test_a_table_gives_its_dates_whatever_its_notes_hold(rows, delimiter, form):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows(
        [("Date", "Note"), *((f"{day:{form}}", note) for day, note in rows)]
    )
    assert read(saved.getvalue()) == sorted({str(day) for day, _ in rows})


@given(st.lists(st.sampled_from([*',;\t\n"#- (', "date", "time", "2025-12-01", "1/13/25", "10:00", "Dec 1", "total"])))
def test_any_text_gives_dates_or_a_plain_error(pieces):
    try:
        spans = read_list("".join(pieces), UTC).spans
    except PlainError:
        return
    assert spans and all(span.first <= span.last for span in spans)
