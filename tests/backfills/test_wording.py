from datetime import timedelta

import pytest

from backfills import wording


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (-3, "under 1 s"),
        (45, "45 s"),
        (180, "3 min"),
        (7200, "2 h"),
        (7260, "2 h 1 min"),
        (300_000, "3 days"),
    ],
)
def test_durations(seconds, text):
    assert wording.duration(timedelta(seconds=seconds)) == text


def test_long_lists_of_ordinals_are_cut_short_and_counted():
    assert wording.ordinals([9, 1, 2, 3]) == "ordinals 1-3, 9"
    assert wording.ranges(range(1, 20, 2)) == "1, 3, 5, 7, 9, 11 and 4 more"
