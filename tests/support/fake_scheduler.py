"""Gives the stand-in for Airflow a schedule that catches up, and a log. The live tests play the same on a real one."""

import json
from datetime import UTC, datetime, timedelta

from tests.support.fake_airflow import DAY, UNFINISHED
from tests.support.fake_tasks import FakeWithTasks

TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)


def ago(days):
    return TODAY - timedelta(days)


class FakeScheduler(FakeWithTasks):
    def __init__(self):
        super().__init__({"load": ["publish"], "publish": []})
        self.dag |= {"catchup": True, "max_active_runs": 2}

    def fall_behind(self, first):
        self.dag["next_dagrun_logical_date"] = first

    def add_history(self, days):
        """Runs that were on time, up to today's."""
        for number in reversed(range(days)):
            self.add_run(ago(number), queued_at=ago(number), start_date=ago(number), end_date=ago(number))
        self.fall_behind(TODAY + DAY)

    def schedule(self, failing=()):
        dag = self.dag
        if dag["is_paused"]:
            return
        super().schedule(failing)
        while (date := dag["next_dagrun_logical_date"]) and date <= datetime.now(UTC):
            if sum(run.state in UNFINISHED for run in self.runs.values()) >= dag["max_active_runs"]:
                break
            if not self.run_on(date):
                self.add_run(date, "queued")
            dag["next_dagrun_logical_date"] = date + self.every

    def log_request(self, event, run_id=None, user="admin", **request):
        row = {"event_log_id": len(self.log) + 1, "when": datetime.now(UTC), "event": event, "owner": user}
        self.log.append(row | {"dag_id": self.name, "run_id": run_id, "map_index": -1, "extra": json.dumps(request)})

    def clear_one(self, date, user="admin"):
        self.log_request("clear_dag_run", self.run_on(date).run_id, user, dry_run=False)
        self.clear(self.run_on(date))

    def clear_range(self, first, last, task_ids=None, user="admin"):
        bounds = {"start_date": first.isoformat(), "end_date": last.isoformat()}
        self.log_request("post_clear_task_instances", None, user, dry_run=False, **bounds)
        for run in self.runs.values():
            if first <= run.logical_date <= last:
                self.clear(run, task_ids)

    def _route(self, line, query, body):
        if line.endswith("/clear") and not body["dry_run"]:
            self.log_request("clear_dag_run", line.split("/")[-2], **query, **body)
        if line.endswith("/clearTaskInstances") and not body["dry_run"]:
            self.log_request("post_clear_task_instances", body["dag_run_id"], **query, **body)
        if line == "PATCH /dags/orders":
            self.log_request("patch_dag", **body)
        return super()._route(line, query, body)

    def tables(self):
        kept = ("event", "dag_id", "run_id", "owner", "extra")
        log = [
            {"id": row["event_log_id"], "dttm": row["when"]} | {name: row[name] for name in kept} for row in self.log
        ]
        scheduler = {"id": 1, "job_type": "SchedulerJob", "state": "running", "latest_heartbeat": datetime.now(UTC)}
        return super().tables() | {"log": log, "job": [scheduler]}
