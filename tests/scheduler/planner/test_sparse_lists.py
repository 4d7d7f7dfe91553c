"""A list costs what its dates cost, however far apart they lie."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.remarks import codes
from tests.support.zoned_airflow import ZonedAirflow, by_database_and_by_api, zoned_rig

pytestmark = pytest.mark.usefixtures("db")

FIRST, LAST = datetime(2025, 1, 1, 9, 30, tzinfo=UTC), datetime(2025, 12, 1, 9, 30, tzinfo=UTC)


@by_database_and_by_api
@pytest.mark.parametrize("schedule", ["* * * * *", timedelta(minutes=1)], ids=["cron", "timedelta"])
def test_two_times_eleven_months_apart_are_two_runs(request, monkeypatch, by_api, schedule):
    rig, asked, ticks = zoned_rig(request, schedule, by_api=by_api), [], ZonedAirflow._ticks
    rig.airflow.expect_a_run_on(LAST + timedelta(days=300))
    monkeypatch.setattr(
        ZonedAirflow, "_ticks", lambda self, first, last: asked.append(last - first) or ticks(self, first, last)
    )

    plan = rig.plan(mode="ordered", dates="2025-01-01 09:30\n2025-12-01 09:30")

    assert (plan.blockers, [run.period.date for run in plan.runs]) == ([], [FIRST, LAST])
    assert sum(asked, timedelta()) < timedelta(hours=1)


def test_the_range_between_them_is_still_refused(request):
    plan = zoned_rig(request, "* * * * *").plan(from_date="2025-01-01 09:30", to_date="2025-12-01 09:30")
    assert codes(plan) == ["too_many_runs"]
