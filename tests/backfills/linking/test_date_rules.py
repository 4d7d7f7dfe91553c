from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from backfills.errors import PlainError
from backfills.linking import date_rules
from backfills.linking.date_rules import DateRule
from backfills.planning.dates import Span

BERLIN = ZoneInfo("Europe/Berlin")
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
HOURS = [datetime(2025, 3, 1, tzinfo=UTC) + number * HOUR for number in range(24 * 250)]


def midnight(month, number):
    return datetime(2025, month, number, tzinfo=BERLIN).astimezone(UTC)


def hours_of(date):
    """Those of its day by the clock in Berlin."""
    return [each for each in HOURS if each.astimezone(BERLIN).date() == date.astimezone(BERLIN).date()]


def day_before(date):
    return [(date.astimezone(BERLIN) - DAY).astimezone(UTC)]


def learned(reads, dates, older=()):
    samples, old = ({date: reads(date) for date in each} for each in (dates, older))
    return date_rules.learn(samples, BERLIN, BERLIN, old)


@pytest.mark.parametrize(("date", "hours"), [(midnight(3, 30), 23), (midnight(10, 26), 25)])
def test_a_day_of_hours_learned_on_plain_days_reads_all_of_a_day_on_which_the_clocks_change(date, hours):
    rule = learned(hours_of, [midnight(3, 3), midnight(3, 4)])

    assert len(hours_of(date)) == hours and set(hours_of(date)) <= set(rule.inputs(date, HOURS))
    assert rule.inputs(midnight(7, 1), HOURS) == hours_of(midnight(7, 1))


@pytest.mark.parametrize("reads", [day_before, lambda date: [date - DAY]], ids=["by the clock", "24 hours"])
def test_a_run_at_a_clock_change_settles_what_a_day_is(reads):
    rule = learned(reads, [midnight(5, 3), midnight(5, 4)], older=[midnight(3, 31)])

    assert rule.inputs(midnight(10, 27), HOURS) == reads(midnight(10, 27))


def test_a_sensor_that_treats_one_weekday_differently_has_no_rule():
    def last_working_day(date):
        return [date - (3 if date.astimezone(BERLIN).weekday() == 0 else 1) * DAY]

    assert learned(last_working_day, [midnight(5, number) for number in range(1, 9)]) is None


def test_its_spans_hold_every_input_and_every_reader_and_it_is_stored_whole():
    rule = DateRule.from_stored(learned(hours_of, [midnight(3, 3), midnight(3, 4)]).to_stored())
    for date in (midnight(3, 30), midnight(10, 26)):
        span = rule.inputs_span(Span(date, date))
        for each in rule.inputs(date, HOURS):
            readers = rule.readers_span(Span(each, each))
            assert span.first <= each <= span.last and readers.first <= date <= readers.last


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("0", "0"),
        (" 1 Day ", "1d"),
        ("−6d", "-6d"),
        ("1d, 0;2d\n", "0, 1d, 2d"),
        ("1d 2d", "1d, 2d"),
        ("90min", "1h30m"),
        ("1w", "7d"),
        ("24h to 1h", "1h..1d"),
        ("0..-23h", "-23h..0"),
    ],
)
def test_offsets_are_read_as_people_type_them(typed, clean):
    assert ", ".join(map(str, date_rules.parse_offsets(typed))) == clean
    assert date_rules.parse_offsets(clean) == date_rules.parse_offsets(typed)


@pytest.mark.parametrize(
    ("typed", "error"),
    [
        ("", "Say which dates"),
        ("1", "'1' is not an offset"),
        ("1.5h", "is not an offset"),
        ("1 month", "is not an offset"),
        ("1d 2h", "may be one offset or two"),
        ("9999999d", "at most ten years"),
        ("1d," * 5000, "at most 10,000 characters"),
        (",".join(f"{number}s" for number in range(1001)), "at most 1,000 offsets"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_offset_is_refused_by_name(typed, error):
    with pytest.raises(PlainError, match=error):
        date_rules.parse_offsets(typed)
