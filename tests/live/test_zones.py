"""Dates that depend on the DAG's zone or beat, through the database and by the API alone."""

from datetime import UTC, datetime

import pytest

from backfills.progress.coverage import coverage
from scheduler.airflow.api.client import CreateBackfill
from tests.support.fake_airflow import day
from tests.support.real_airflow import LiveLoops
from tests.support.remarks import codes, remark
from tests.support.rig import outcomes
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def parsed(airflow):
    wait_for("the DAGs", lambda: airflow.client.dag("off_the_beat"))


@pytest.fixture
def both(airflow, loops):
    return {"database": loops, "api": LiveLoops(airflow, "hosted", by_api=True)}


def test_a_request_in_another_zone_is_offered_the_dags(both):
    typed = {"mode": "ordered", "dates": "2025-12-01, 2025-12-05"}
    for source, loops in both.items():
        plan = loops.plan(dag="daily_utc", zone="America/New_York", **typed)
        assert [run.period.ds for run in plan.runs] == ["2025-12-02", "2025-12-06"]
        assert remark(plan, "other_zone").offer == {"zone": "UTC"}

        offer = remark(loops.plan(dag="daily_seoul", **typed), "other_zone").offer
        assert offer == {"zone": "Asia/Seoul" if source == "database" else "UTC+09:00"}
        plan = loops.plan(dag="daily_seoul", **typed | offer)
        assert [run.period.ds for run in plan.runs] == ["2025-11-30", "2025-12-04"]
        assert "other_zone" not in codes(plan)

        plan = loops.plan(dag="daily_new_york", from_date="2025-01-01", to_date="2025-12-31", zone="US/Pacific")
        assert remark(plan, "other_zone").offer == {"zone": "America/New_York"}

        plan = loops.plan(dag="daily_window", from_date="2026-03-02", to_date="2026-03-04")
        assert plan.dag_zone == ("UTC" if source == "database" else "") and "other_zone" not in codes(plan)


def test_partitions_outside_utc_are_previewed_made_and_known_afterwards(airflow, both):
    if airflow.client.dag("off_the_beat").airflow_version < (3, 3):
        pytest.skip("Airflow reads a range as wall time from 3.3 on.")
    keys = [f"2026-03-02T{hour:02}:00:00" for hour in (8, 9, 10)]
    for source, loops in both.items():
        dag = f"partitions_by_{source}"
        typed = {"dag": dag, "from_date": "2 March 2026 08:00", "to_date": "2 March 2026 10:00", "zone": "Asia/Seoul"}
        assert [run.period.partition_key for run in loops.plan(**typed).runs] == keys
        assert remark(loops.plan(**typed | {"zone": "UTC"}), "other_zone").offer["zone"] in ("Asia/Seoul", "UTC+09:00")

        backfill = loops.launch(**typed)

        made = airflow.sql("SELECT partition_key FROM dag_run WHERE backfill_id = %s ORDER BY 1", backfill.airflow_id)
        assert [row.partition_key for row in made] == keys
        assert list(backfill.runs.order_by("ordinal").values_list("partition_key", flat=True)) == keys
        airflow.unpause(dag)
        assert outcomes(loops.run_to(backfill, "success")) == ["success"] * 3
        loops.until("Airflow to close it", lambda each=backfill: airflow.client.backfill(each.airflow_id).is_closed)
        loops.sync()
        covered = coverage(backfill.dag, day(1), now := datetime.now(UTC), now)
        assert [(each.partition_key, each.date.hour) for each in covered] == list(zip(keys, (23, 0, 1), strict=True))
        assert [each.code for each in loops.blockers(**typed)] == ["nothing_to_run"]
        again = loops.plan(reprocess="completed", **typed)
        assert [(run.period.partition_key, run.step) for run in again.runs] == [(key, "rerun") for key in keys]

        # The day on which the clocks go back has 25 hours, and no bound can name the first 01:00.
        typed = {"dag": "partitions_new_york", "from_date": "2025-11-02", "zone": "America/New_York"}
        assert loops.plan(to_date="2025-11-02", **typed).counts == {"create": 25}
        assert codes(loops.plan(to_date="2025-11-02 01:00-04:00", **typed)) == ["partition_bounds"]


def test_a_timedelta_schedule_is_offered_its_own_beat_even_after_a_backfill_off_it(airflow, both):
    client, dag = airflow.client, "off_the_beat"

    def offers(from_date, to_date="2026-03-03"):
        plans = [loops.plan(dag=dag, from_date=from_date, to_date=to_date) for loops in both.values()]
        return [remark(plan, "misaligned").offer["from_date"] for plan in plans]

    airflow.unpause(dag)
    wait_for("catch-up", lambda: len(client.runs(dag, states=["success"])) == 3)
    assert offers("2026-03-01") == ["2026-03-01 04:10 UTC"] * 2

    made = client.create_backfill(CreateBackfill(dag, *(datetime(2026, 3, day, tzinfo=UTC) for day in (1, 3)), "none"))
    wait_for("the backfill", lambda: client.backfill(made.airflow_id).is_closed, seconds=180)
    assert offers("2026-03-01 00:02") == ["2026-03-01 04:10 UTC"] * 2
    # This range holds a run of that backfill, and no scheduled one.
    assert offers("2026-03-01 23:00", "2026-03-02 01:00") == ["2026-03-02 04:10 UTC"] * 2
