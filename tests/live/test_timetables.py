"""Our dates and intervals against those of the runs that Airflow itself creates, across both clock changes."""

import pytest

from scheduler.airflow.db.reader import Snapshot

TIMETABLES = (
    "cron",
    "delta",
    "cron_interval",
    "cron_interval_weekdays",
    "delta_interval",
    "cron_window",
    "hourly_interval",
)
CLOCK_CHANGES = (("2024-03-08", "2024-03-12"), ("2024-11-01", "2024-11-05"))
HOURS_AROUND_THEM = (("2024-03-10 00:00", "2024-03-10 05:00"), ("2024-11-03 00:00", "2024-11-03 04:00"))


@pytest.mark.parametrize("timetable", TIMETABLES)
def test_previews_and_ordered_intervals_equal_natives(airflow, loops, monkeypatch, timetable):
    dag = f"zone_{timetable}"
    for first, last in HOURS_AROUND_THEM if "hourly" in timetable else CLOCK_CHANGES:
        typed = {"dag": dag, "from_date": first, "to_date": last, "zone": "America/New_York"}
        ordered = loops.plan(mode="ordered", **typed)
        with monkeypatch.context() as patch:
            patch.setattr(Snapshot, "definition", lambda *arguments: None)
            ordered_by_api_alone = loops.plan(mode="ordered", **typed)
            native_by_api_alone = loops.plan(**typed)

        backfill = loops.launch(**typed)

        made = airflow.sql(
            "SELECT logical_date, data_interval_start, data_interval_end, run_after FROM dag_run"
            " WHERE backfill_id = %s ORDER BY 1",
            backfill.airflow_id,
        )
        assert len(made) >= 3
        for plan in (backfill.actions.get().plan, native_by_api_alone):
            assert [run.period.date for run in plan.runs] == [run.logical_date for run in made]
        for plan in (ordered, ordered_by_api_alone):
            periods = [run.period for run in plan.runs]
            assert [(p.date, p.date, p.interval_end, p.interval_end) for p in periods] == [tuple(run) for run in made]
        airflow.client.control_backfill(backfill.airflow_id, "cancel")
        loops.sync()

    airflow.client.trigger(
        dag, "ours", ordered.runs[0].period._replace(date=made[0].logical_date.replace(year=2023)), {}
    )
    (sent,) = airflow.sql("SELECT * FROM dag_run WHERE dag_id = %s AND run_id = 'ours'", dag)
    assert (sent.data_interval_start, sent.data_interval_end) == (sent.logical_date, made[0].data_interval_end)
