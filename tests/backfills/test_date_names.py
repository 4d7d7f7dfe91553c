from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from backfills.date_names import DateNames

NEW_YORK = ZoneInfo("America/New_York")


def every(step, first, number=400, zone=UTC):
    start = datetime.fromisoformat(first).replace(tzinfo=zone)
    return DateNames({n: (start + (n - 1) * step).astimezone(UTC) for n in range(1, number + 1)}, zone)


DAILY, HOURLY = every(timedelta(days=1), "2025-03-01"), every(timedelta(hours=1), "2025-03-01")


@pytest.mark.parametrize(
    ("names", "ordinals", "told"),
    [
        (DAILY, [21], "21 March 2025"),
        (DAILY, [*range(1, 21), 25], "1-20 March 2025, 25 March 2025"),
        (DAILY, range(30, 34), "30 March 2025 to 2 April 2025"),
        (every(timedelta(days=-1), "2025-03-21"), [1, 2, 3], "19-21 March 2025"),
        (every(timedelta(days=7), "2025-03-01"), [1, 2], "1 March 2025, 8 March 2025"),
        (every(timedelta(days=1), "2025-11-01", zone=NEW_YORK), [1, 2, 3], "1-3 November 2025 (America/New_York)"),
        (HOURLY, [1], "1 March 2025 00:00 (UTC)"),
        (HOURLY, [6, 7, 8, 10], "1 March 2025 05:00 to 07:00, 1 March 2025 09:00 (UTC)"),
        (every(timedelta(hours=5), "2025-03-01"), [1, 2], "1 March 2025 00:00, 1 March 2025 05:00 (UTC)"),
        (DateNames({7: HOURLY.dates[1], 9: HOURLY.dates[2]}), [7, 9], "1 March 2025 00:00, 1 March 2025 01:00 (UTC)"),
        (DateNames({1: "eu", 2: "uk", 3: "us", 5: "za"}), [1, 2, 3, 5], "eu to us, za"),
        (DAILY, [9999], "ordinal 9999"),
    ],
)
def test_runs_are_named_by_their_dates(names, ordinals, told):
    assert names.of(ordinals) == told


def test_a_long_list_is_cut_and_counted():
    assert DAILY.of(range(1, 30, 2)).endswith("11 March 2025 and 9 more")


def test_a_headline_has_the_year_only_if_the_backfill_has_several():
    assert every(timedelta(days=1), "2025-03-01", 30).briefly([21]) == "21 March"
    assert DAILY.briefly([21]) == "21 March 2025"
