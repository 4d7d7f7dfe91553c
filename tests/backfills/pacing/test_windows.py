from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest

from backfills.errors import PlainError
from backfills.pacing.pace import Pace, Rate, read_pace
from backfills.pacing.windows import parse_windows
from backfills.planning.dates import parse_zone

BERLIN = ZoneInfo("Europe/Berlin")
HOUR = timedelta(hours=1)
NIGHTS = "Mon-Fri 20:00-06:00, Sat-Sun"


def at(text):
    return datetime.fromisoformat(text).astimezone(UTC)


def openings(text, since, number=1):
    found = islice(parse_windows(text, BERLIN).openings(at(since)), number)
    return [tuple(f"{each.astimezone(BERLIN):%a %H:%M%z}" for each in opening) for opening in found]


def test_a_night_belongs_to_the_day_on_which_it_begins_and_windows_that_touch_are_one():
    assert openings(NIGHTS, "2025-01-10 03:00+01:00", 3) == [
        ("Thu 20:00+0100", "Fri 06:00+0100"),
        ("Fri 20:00+0100", "Mon 00:00+0100"),
        ("Mon 20:00+0100", "Tue 06:00+0100"),
    ]


@pytest.mark.parametrize(
    ("text", "since", "opening"),
    [
        ("20:00-06:00", "2025-03-29 12:00+01:00", ("Sat 20:00+0100", "Sun 06:00+0200")),
        ("20:00-06:00", "2025-10-25 12:00+02:00", ("Sat 20:00+0200", "Sun 06:00+0100")),
        ("02:30-04:00", "2025-03-30 00:00+01:00", ("Sun 03:00+0200", "Sun 04:00+0200")),
        ("02:10-02:50", "2025-03-30 00:00+01:00", ("Mon 02:10+0200", "Mon 02:50+0200")),
        ("02:30-04:00", "2025-10-26 00:00+02:00", ("Sun 02:30+0200", "Sun 04:00+0100")),
        ("01:00-02:30", "2025-10-26 00:00+02:00", ("Sun 01:00+0200", "Sun 02:30+0200")),
    ],
)
def test_a_window_goes_by_the_clock_across_both_changes(text, since, opening):
    assert openings(text, since) == [opening]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (NIGHTS, f"{NIGHTS} UTC"),
        (" “mon – fri 20:00 – 6:00; SAT–SUN”\n", f"{NIGHTS} UTC"),
        ("weekdays 8pm to 6am, weekends (europe/berlin)", f"{NIGHTS} Europe/Berlin"),
        ("Monday-Friday: 20-6, Sat, Sun UTC+05:30", "Mon-Fri 20:00-06:00, Sat 00:00-24:00, Sun 00:00-24:00 UTC+05:30"),
        ("22:00-24:00", "Mon-Sun 22:00-00:00 UTC"),
        ("Fri-Mon", "Fri-Mon UTC"),
    ],
)
def test_windows_are_read_as_people_type_them(typed, clean):
    assert str(parse_windows(typed)) == clean == str(parse_windows(clean))


@pytest.mark.parametrize(
    ("typed", "error"),
    [
        (" , ", "is empty. Write it like"),
        ("20:00-20:00", "is empty"),
        ("Mon-Sun", "never closes"),
        ("nights", "not a day of the week. Write it like"),
        ("Mon 20:00", "is not a window"),
        ("25:00-06:00", "not a time of day"),
        ("8-6pm", "both times"),
        ("Mon, Wed 20:00-06:00", "two ways"),
        ("Mon 01:00-02:00, 05:00-06:00", "two ways"),
        ("20:00-06:00 Europe/Atlantis", "not a time zone"),
        ("Mon," * 200, "at most 500"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_window_is_refused_by_name(typed, error):
    with pytest.raises(PlainError, match=error):
        parse_windows(typed)


NOW = at("2025-01-10 15:00+01:00")


@pytest.mark.parametrize(
    ("field", "typed", "value"),
    [
        ("start_at", "20:00", NOW + 5 * HOUR),
        ("start_at", "2am", NOW + 11 * HOUR),
        ("start_at", "Tomorrow at 20:00", NOW + 29 * HOUR),
        ("start_at", "11 January 2025", NOW + 9 * HOUR),
        ("stop_rate", "over 20% of the last 20", Rate(20, 20)),
        ("stop_rate", "5 %", Rate(5, 20)),
        ("stop_rate", "50%/4", Rate(50, 4)),
    ],
)
def test_the_other_options_are_read_and_written_back(field, typed, value):
    pace, faults = read_pace({field: typed}, BERLIN, NOW)

    assert (getattr(pace, field), faults) == (value, {})
    assert read_pace(pace.as_typed(BERLIN), BERLIN, NOW)[0] == Pace.from_stored(pace.to_stored()) == pace


@pytest.mark.parametrize(
    ("field", "typed", "error"),
    [
        ("start_at", "today 14:00", "is in the past: it is now 2025-01-10 14:00:00 UTC. Write it like 20:00"),
        ("start_at", "soon", "'soon' is not a date. Write it like 20:00"),
        ("start_at", "2030-01-01", "at most a year"),
        ("try_first", "-1", "such as 3"),
        ("stop_rate", "0.2", "Write it like 20%"),
        ("stop_rate", "100%", "under 100%"),
        ("finish_in_window", "yes", "only if there is one"),
    ],
)
def test_their_faults_come_with_an_example(field, typed, error):
    assert error in read_pace({field: typed}, BERLIN, NOW)[1][field]


def test_work_is_spread_over_the_windows_from_the_start_on():
    pace = Pace(window="20:00-06:00 Europe/Berlin", start_at=at("2025-03-28 23:00+01:00"))

    # Seven hours on Friday, nine in the night in which the clocks go forward, and one more.
    assert pace.end_of(NOW, 17 * 3600) == at("2025-03-30 21:00+02:00")


@pytest.mark.parametrize(
    "zone", ["CET", "Japan", "EST5EDT", "W-SU", "Etc/GMT+5", "GMT+0", "UTC-03:30", "America/Port-au-Prince"]
)
def test_a_window_reads_back_in_any_zone(zone):
    stored = str(parse_windows("20:00-06:00", parse_zone(zone)))

    assert str(parse_windows(stored)) == stored == f"Mon-Sun 20:00-06:00 {zone}"
