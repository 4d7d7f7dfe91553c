"""The fake Airflow with other schedules: any cron expression or timedelta, in any zone, and partitions.

`tests/live/test_zones.py` shows the real one doing the same. Partitions can be planned here, but not launched.
"""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from croniter import croniter_range

from tests.support.fake_airflow import UNFINISHED, FakeAirflow, day
from tests.support.rig import Rig


class ZonedAirflow(FakeAirflow):
    def __init__(self, schedule="0 0 * * *", zone="UTC", window=timedelta(), partitioned=False):
        super().__init__()
        self.every, self.zone, self.window, self.partitioned = schedule, ZoneInfo(zone), window, partitioned
        # Whatever the DAG's zone, the API reports Airflow's default.
        self.dag |= {"timetable_summary": str(schedule), "timetable_partitioned": partitioned, "timezone": "UTC"}

    def expect_a_run_on(self, date):
        self.dag |= {"next_dagrun_logical_date": date, "next_dagrun_data_interval_end": date + self.window}

    def add_partition(self, date, state):
        return self.add_run(date, state, **self._partition(date))

    def publish(self, database):
        super().publish(database)
        if isinstance(self.every, timedelta):
            kind, values = "DeltaTrigger", {"delta": self.every.total_seconds()}
        else:
            kind = "CronPartition" if self.partitioned else "CronTrigger"
            values = {"expression": self.every, "timezone": str(self.zone)}
        values["interval"] = self.window.total_seconds()
        timetable = {"__type": f"airflow.timetables.trigger.{kind}Timetable", "__var": values}
        data = {"dag": {"timetable": timetable, "timezone": str(self.zone), "catchup": self.dag["catchup"]}}
        with database.engine.begin() as connection:
            connection.execute(database.metadata.tables["serialized_dag"].update().values(data=data))

    def _partition(self, date):
        return {"partition_date": date, "partition_key": f"{date.astimezone(self.zone):%Y-%m-%dT%H:%M:%S}"}

    def _ticks(self, first, last):
        if self.partitioned and self.version >= "3.3":
            first, last = (bound.replace(tzinfo=self.zone, fold=1) for bound in (first, last))
        first, last = first.astimezone(UTC), last.astimezone(UTC)
        if isinstance(self.every, timedelta):
            return [first + step * self.every for step in range((last - first) // self.every + 1)]
        around = ((first - timedelta(days=1)).astimezone(self.zone), (last + timedelta(days=1)).astimezone(self.zone))
        ticks = (tick.astimezone(UTC) for tick in croniter_range(*around, self.every))
        return [tick for tick in ticks if first <= tick <= last]

    def _dates(self, body):
        first, last = (datetime.fromisoformat(body[name]) for name in ("from_date", "to_date"))
        reruns = {"none": (), "failed": ("failed",), "completed": ("failed", "success")}[body["reprocess_behavior"]]
        for tick in self._ticks(first, min(last, datetime.now(UTC))):
            date = tick - self.window
            state = (run := self.run_on(date)) and run.state
            yield date, None if not run or state in reruns else "in flight" if state in UNFINISHED else "already exists"

    def _dry_run(self, body):
        rows = super()._dry_run(body)["backfills"]
        return {"backfills": [self._partition(row["logical_date"]) if self.partitioned else row for row in rows]}

    def _show(self, run):
        return super()._show(run) | ({"logical_date": None} if self.partitioned else {})

    def _list_runs(self, query):
        if "run_type" not in query:
            return super()._list_runs(query)
        first = datetime.fromisoformat(query.get("logical_date_gte", day(-9000).isoformat()))
        last = datetime.fromisoformat(query.get("logical_date_lte", day(9000).isoformat()))
        runs = [r for r in self.runs.values() if first <= r.logical_date <= last and r.run_type == query["run_type"]]
        runs.sort(key=lambda run: run.logical_date, reverse=query["order_by"].startswith("-"))
        return self._page("dag_runs", [self._show(run) for run in runs], query)


def zoned_rig(request, *arguments, by_api=False, **options):
    """A connected ZonedAirflow. `request` is that of a test which uses the `db` fixture."""
    airflow = ZonedAirflow(*arguments, **options).install(request.getfixturevalue("monkeypatch"))
    return Rig(airflow, request.getfixturevalue("airflow_db"), by_api=by_api)


by_database_and_by_api = pytest.mark.parametrize("by_api", [False, True], ids=["database", "api"])
