"""Makes an Airflow's database wide, by copies of one small DAG."""

from datetime import UTC, datetime, timedelta

from tests.support.fake_airflow import TIMETABLE, day

MISMATCH = "It finished with state failed, but the task instance's state attribute is running."


class Wide:
    """Each DAG has a failed run, a running one, and a live backfill whose three runs are over, running and queued."""

    def __init__(self, database, dags):
        self.database, self.names = database, [f"dag_{number:03}" for number in range(dags)]
        self.now = now = datetime.now(UTC)
        database.load("af332_6_natural_two_schedulers", rows=False)
        self.add("job", [{"job_type": "SchedulerJob", "state": "running", "latest_heartbeat": now}])
        self.add("dag", self.each(is_paused=False, is_stale=False, max_active_runs=16, has_import_errors=False))
        versions = [{"id": name, "dag_id": name, "version_number": 1, "last_updated": day(1)} for name in self.names]
        self.add("dag_version", versions)
        definition = {"data": {"dag": {"timetable": TIMETABLE}}, "created_at": day(1), "last_updated": day(1)}
        self.add("serialized_dag", [{"dag_id": name, "dag_version_id": name, **definition} for name in self.names])
        backfill = {"from_date": day(1), "to_date": day(3), "max_active_runs": 1, "reprocess_behavior": "none"}
        backfills = self.each(**backfill, is_paused=False, created_at=now - timedelta(minutes=3))
        self.add("backfill", [row | {"id": number} for number, row in enumerate(backfills, start=1)])
        self._runs = 0
        for ordinal, state in enumerate(("success", "running", "queued"), start=1):
            runs = self.add_runs(f"backfill_{ordinal}", state, day(ordinal), in_backfills=True)
            link = {"sort_ordinal": ordinal, "logical_date": day(ordinal)}
            self.add(
                "backfill_dag_run",
                [{"backfill_id": run["backfill_id"], "dag_run_id": run["id"], **link} for run in runs],
            )
        for number, state in enumerate(("failed", "running")):
            self.add_runs(state, state, day(10 + number))

    def each(self, **values):
        return [{"dag_id": name, **values} for name in self.names]

    def add(self, table, rows):
        with self.database.engine.begin() as connection:
            connection.execute(self.database.metadata.tables[table].insert(), rows)

    def add_runs(self, run_id, state, date, *, in_backfills=False):
        start = None if state == "queued" else self.now - timedelta(seconds=10 if state == "running" else 60)
        times = {"start_date": start, "end_date": start if state in ("success", "failed") else None}
        common = {"run_id": run_id, "state": state, **times}
        dates = {"logical_date": date, "run_after": date, "queued_at": self.now - timedelta(minutes=2)}
        runs = self.each(**common, **dates, run_type="backfill" if in_backfills else "scheduled", clear_number=0)
        for number, run in enumerate(runs, start=1):
            run |= {"id": self._runs + number, "backfill_id": number if in_backfills else None}
        self._runs += len(runs)
        self.add("dag_run", runs)
        task = {"task_id": "load", "map_index": -1, "try_number": 1, "pool": "default_pool", "pool_slots": 1}
        self.add("task_instance", self.each(**common, **task))
        return runs

    def strike(self):
        """Each DAG loses a task to a mismatch, and its backfill is left closed and paused."""
        lost = {"run_id": "failed", "task_id": "load", "map_index": -1, "try_number": 1, "extra": MISMATCH}
        rows = self.each(event="state mismatch", dttm=datetime.now(UTC), **lost)
        self.add("log", [row | {"id": number} for number, row in enumerate(rows, start=1)])
        self.database.update("backfill", {}, is_paused=True, completed_at=datetime.now(UTC))
