from datetime import UTC, datetime

import pytest
from croniter import croniter_range

from backfills.planning.timetable import Timetable


@pytest.mark.parametrize(
    "cron", ["*/50 3-5 * * *", "0 6 * * 1-5", "0 0 * * mon#2", "0 0 * * L5", "0 0 1,15 * *", "0 0 13 * 5", "0 0 * 2 1"]
)
def test_remembered_steps_give_the_ticks_that_croniter_does(cron):
    first, last = datetime(2024, 1, 1, tzinfo=UTC), datetime(2025, 6, 1, tzinfo=UTC)

    ticks = [interval.start for interval in Timetable(cron).intervals(first, last, datetime(2030, 1, 1, tzinfo=UTC))]

    assert ticks == list(croniter_range(first, last, cron))
