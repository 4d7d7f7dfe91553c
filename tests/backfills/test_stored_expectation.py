import pytest

from backfills.models import Backfill
from backfills.planning.timetable import Timetable
from backfills.records import Expectation


def test_unknown_keys_are_ignored():
    stored = {"timetable": {"cron": "0 0 * * *", "later": 1}, "runs": 3, "later": 1}
    assert Backfill(stored_expectation=stored).expectation == Expectation(timetable=Timetable("0 0 * * *"), runs=3)


@pytest.mark.parametrize("stored", [None, {}, {"runs": 3}, {"timetable": {"cron": "0 0 * * *"}}])
def test_nothing_is_expected_where_a_part_is_missing(stored):
    assert Backfill(stored_expectation=stored).expectation is None
