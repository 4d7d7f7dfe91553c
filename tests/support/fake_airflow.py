"""A stand-in for Airflow's REST API, for tests that must be quick or must fail at a chosen moment.

It knows evenly spaced UTC schedules only. `contract.py` holds it to the same behaviour as the real one.
"""

import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace as Row

import httpx

from scheduler.airflow.api import rest

URL = "http://127.0.0.1:1/airflow"
DAY = timedelta(days=1)
UNFINISHED = ("queued", "running")
TIMETABLE = {"__type": "airflow.timetables.trigger.CronTriggerTimetable", "__var": {"expression": "0 0 * * *"}}


class Crash(BaseException):
    """Our own process dies."""


class Refusal(Exception):
    pass


def day(number):
    return datetime(2025, 1, 1, tzinfo=UTC) + (number - 1) * DAY


class FakeAirflow:
    name, every, timetable = "orders", DAY, TIMETABLE

    def __init__(self):
        self.version = "3.3.2"
        self.dag = {
            "dag_id": self.name,
            "is_paused": False,
            "is_stale": False,
            "timetable_summary": "0 0 * * *",
            "max_active_runs": 16,
            "catchup": False,
            "params": {},
            "next_dagrun_logical_date": None,
        }
        self.tasks, self.assets = [{"task_id": "load"}], []
        self.pools, self.serialized = [{"name": "default_pool", "slots": 128, "occupied_slots": 0}], {}
        self.runs, self.backfills, self.links = {}, [], []
        self.writes, self.started = [], []
        self.faults, self.idle_dags, self.requests = [], [], []
        self.log, self.refused, self.is_deleted = [], {}, False
        self._run_count = self.backfill_count = 0

    def install(self, monkeypatch):
        monkeypatch.setattr(rest.httpx, "Client", partial(httpx.Client, transport=httpx.MockTransport(self._handle)))
        monkeypatch.setattr(rest, "BACK_OFF_SECONDS", (0,))
        return self

    def fail(self, pattern, before=None, after=None):
        """Once, for the next matching request: an exception, a status, or a function to call."""
        self.faults.append((pattern, before, after))

    # What the scheduler and other people do.

    def add_run(self, date, state="success", **fields):
        self._run_count += 1
        now = datetime.now(UTC)
        run = Row(id=self._run_count, run_id=f"scheduled__{date.isoformat()}", logical_date=date, state=state)
        vars(run).update(run_type="scheduled", backfill_id=None, queued_at=now, clear_number=0, conf={})
        run.start_date, run.end_date = (None if state == "queued" else now), (None if state in UNFINISHED else now)
        vars(run).update(fields)
        self.runs[run.run_id] = run
        return run

    def record(self, event, run, **fields):
        row = {"event_log_id": len(self.log) + 1, "when": datetime.now(UTC), "event": event}
        self.log.append(row | {"dag_id": self.name, "run_id": run.run_id, "map_index": -1, "extra": None} | fields)

    def delete_dag(self):
        self.runs, self.backfills, self.links, self.is_deleted = {}, [], [], True

    def purge(self):
        """As `airflow db clean` does, which spares the run that started last."""
        started = sorted((run for run in self.runs.values() if run.start_date), key=lambda run: run.start_date)
        for run in started[:-1]:
            del self.runs[run.run_id]
        for link in self.links:
            if link["dag_run_id"] in {run.id for run in started[:-1]}:
                link["dag_run_id"] = None

    def in_state(self, state):
        return [run for run in self.runs.values() if run.state == state]

    def run_on(self, date):
        return next((run for run in self.runs.values() if run.logical_date == date), None)

    def start(self, run):
        run.state, run.start_date = "running", datetime.now(UTC)
        self.started.append(run.logical_date)

    def end(self, run, state="success"):
        run.state, run.end_date = state, datetime.now(UTC)

    def schedule(self, failing=()):
        """End what is running, start what may start, and close finished backfills."""
        for run in self.in_state("running"):
            self.end(run, "failed" if run.logical_date in failing else "success")
        for run in self.in_state("queued"):
            backfill = run.backfill_id and self._backfill(run.backfill_id)
            is_held = backfill and (backfill.is_paused or len(self.in_state("running")) >= backfill.max_active_runs)
            if not (self.dag["is_paused"] or is_held):
                self.start(run)
        for backfill in self.backfills:
            if not any(run.backfill_id == backfill.id and run.state in UNFINISHED for run in self.runs.values()):
                backfill.completed_at = backfill.completed_at or datetime.now(UTC)

    def publish(self, database):
        """Write the state out as Airflow's tables, for the mirror."""
        with database.engine.begin() as connection:
            for name, rows in self.tables().items():
                connection.execute(database.metadata.tables[name].delete())
                if rows:
                    connection.execute(database.metadata.tables[name].insert(), rows)

    def tables(self):
        dag = {
            name: self.dag[name] for name in ("dag_id", "is_paused", "is_stale", "max_active_runs", "timetable_summary")
        }
        tags = [tag["name"] for tag in self.dag.get("tags", ())]
        definition = {
            "dag": {"timetable": self.timetable, "tags": tags, "catchup": self.dag["catchup"], **self.serialized}
        }
        return {
            "dag": [
                dag
                | {"next_dagrun": self.dag["next_dagrun_logical_date"], "owners": ", ".join(self.dag.get("owners", ()))}
            ],
            "serialized_dag": [
                {
                    "dag_id": self.name,
                    "dag_version_id": "1",
                    "data": definition,
                    "created_at": day(1),
                    "last_updated": day(1 + self.dag["catchup"]),
                }
            ],
            "dag_version": [{"id": "1", "dag_id": self.name, "version_number": 1, "last_updated": day(1)}],
            "backfill": [vars(backfill) for backfill in self.backfills],
            "backfill_dag_run": self.links,
            "dag_run": [vars(run) | {"dag_id": self.name, "run_after": run.logical_date} for run in self.runs.values()],
        }

    # The API.

    def _handle(self, request):
        line = f"{request.method} {request.url.path.removeprefix('/airflow').removeprefix('/api/v2')}"
        body = json.loads(request.content or "{}")
        line += " (dry run)" * bool(body.get("dry_run"))
        is_note = body.keys() == {"note"}  # Faults and `writes` are about what changes a run.
        self.requests.append(str(request.url))
        fault = next((fault for fault in self.faults if re.search(fault[0], line) and not is_note), None)
        if fault:
            self.faults.remove(fault)
        if fault and (response := self._suffer(fault[1])):
            return response
        try:
            status, answer = 200, self._route(line.removesuffix(" (dry run)"), request.url.params, body)
            if not (is_note or line.startswith("GET") or line.endswith(("dry_run", "(dry run)", "token", "list"))):
                self.writes.append(line)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"detail": refusal.args[1]}
        response = httpx.Response(status, text=json.dumps(answer, default=datetime.isoformat))
        return (fault and self._suffer(fault[2])) or response

    def _suffer(self, fault):
        if isinstance(fault, BaseException):
            raise fault
        if isinstance(fault, int):
            return httpx.Response(fault, json={"detail": "Injected"})
        if fault:
            fault()
        return None

    def _route(self, line, query, body):
        if status := next((status for pattern, status in self.refused.items() if re.search(pattern, line)), None):
            raise Refusal(status, "Refused")
        if self.is_deleted and "/dags/orders" in line:
            raise Refusal(404, "No such DAG")
        started = {"event_log_id": 0, "when": day(1), "event": "cli_scheduler", "dag_id": None}
        logged = [row for row in (started, *self.log) if row["event"] in query.get_list("included_events")]
        logged = [
            row for row in logged if row["when"] > datetime.fromisoformat(query.get("after", "1900-01-01T00:00Z"))
        ]
        routes = {
            "POST /auth/token": lambda: {"access_token": "token"},
            "GET /version": lambda: {"version": self.version},
            "GET /dags": lambda: self._page("dags", [self.dag] * (not self.is_deleted) + self.idle_dags, query),
            "GET /eventLogs": lambda: self._page("event_logs", logged, query),
            "GET /monitor/health": lambda: {"scheduler": {"latest_scheduler_heartbeat": datetime.now(UTC)}},
            "GET /pools": lambda: self._page("pools", self.pools, query),
            "POST /dags/~/dagRuns/~/taskInstances/list": lambda: self._page("task_instances", [], query),
            r"GET /dags/idle_\d+/dagRuns": lambda: self._page("dag_runs", [], query),
            r"GET /dags/idle_\d+/tasks": lambda: {"tasks": self.tasks},
            r"GET /dags/(idle_\d+)/details": lambda name: self.dag | {"dag_id": name},
            "GET /assets": lambda: self._page("assets", self.assets, query),
            "GET /dags/orders(?:/details)?": lambda: self.dag,
            "PATCH /dags/orders": lambda: self.dag.update(body) or self.dag,
            "GET /dags/orders/tasks": lambda: {"tasks": self.tasks},
            "GET /dags/(?:orders|~)/dagRuns": lambda: self._list_runs(query),
            "POST /dags/orders/dagRuns": lambda: self._trigger(body),
            "GET /dags/orders/dagRuns/([^/]+)": lambda run_id: self._show(self._run(run_id)),
            "PATCH /dags/orders/dagRuns/([^/]+)": lambda run_id: self._patch(self._run(run_id), body),
            "POST /dags/orders/dagRuns/([^/]+)/clear": lambda run_id: self._show(self.clear(self._run(run_id))),
            "POST /backfills/dry_run": lambda: self._dry_run(body),
            "POST /backfills": lambda: vars(self.create_backfill(body)),
            "GET /backfills": lambda: self._page(
                "backfills", [vars(b) for b in self.backfills if b.dag_id == query["dag_id"]], query
            ),
            r"GET /backfills/(\d+)": lambda number: vars(self._backfill(int(number))),
            r"GET /backfills/(\d+)/dag_runs": lambda number: self._list_links(self._backfill(int(number)), query),
            r"PUT /backfills/(\d+)/(\w+)": lambda number, verb: vars(self.control(int(number), verb)),
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, line):
                return handler(*match.groups())
        raise Refusal(404, "Not found")

    def _page(self, key, rows, query):
        offset = int(query.get("offset", 0))
        return {key: rows[offset : offset + min(int(query.get("limit", 50)), 100)], "total_entries": len(rows)}

    def _run(self, run_id):
        if run_id not in self.runs:
            raise Refusal(404, "No such run")
        return self.runs[run_id]

    def _backfill(self, number):
        for backfill in self.backfills:
            if backfill.id == number:
                return backfill
        raise Refusal(404, "Backfill not found")

    def _show(self, run):
        return vars(run) | {
            "dag_run_id": run.run_id,
            "dag_id": self.name,
            "run_after": run.logical_date,
            "last_scheduling_decision": run.start_date,
        }

    def _list_runs(self, query):
        first = datetime.fromisoformat(query.get("logical_date_gte") or query.get("run_after_gte", "1900-01-01T00:00Z"))
        last = datetime.fromisoformat(query.get("logical_date_lte", "9000-01-01T00:00Z"))
        states = query.get_list("state")
        runs = [r for r in self.runs.values() if first <= r.logical_date <= last and (not states or r.state in states)]
        if "start_date_lte" in query:
            until = datetime.fromisoformat(query["start_date_lte"])
            runs = [run for run in runs if (run.start_date or datetime.now(UTC)) <= until]
        if "end_date_gte" in query:
            runs = [
                run for run in runs if run.end_date and run.end_date >= datetime.fromisoformat(query["end_date_gte"])
            ]
        order = query.get("order_by", "id")
        runs.sort(key=lambda run: vars(run)[order.removeprefix("-")], reverse=order.startswith("-"))
        return self._page("dag_runs", [self._show(run) for run in runs], query)

    def _list_links(self, backfill, query):
        if self.version < "3.4":
            raise Refusal(404, "API route not found")
        run_ids = {run.id: run.run_id for run in self.runs.values()}
        links = [
            link | {"id": number, "dag_run_id": run_ids.get(link["dag_run_id"]), "partition_key": None}
            for number, link in enumerate(self.links, start=1)
            if link["backfill_id"] == backfill.id
        ]
        return self._page("backfill_dag_runs", links, query)

    def _trigger(self, body):
        date = datetime.fromisoformat(body["logical_date"])
        if body["dag_run_id"] in self.runs or self.run_on(date):
            raise Refusal(409, {"reason": "Unique constraint violation"})
        run = self.add_run(date, "queued", run_id=body["dag_run_id"], run_type="manual", conf=body["conf"])
        run.note = body.get("note")
        return self._show(run)

    def _patch(self, run, body):
        if "note" in body:
            run.note = body["note"]
            return self._show(run)
        return self._mark(run, body["state"])

    def _mark(self, run, state):
        self.end(run, state)
        return self._show(run)

    def clear(self, run):
        run.state, run.queued_at, run.start_date, run.end_date = "queued", datetime.now(UTC), None, None
        run.clear_number += 1
        return run

    def _dates(self, body):
        """Each date, with Airflow's reason for skipping it."""
        first, last = (datetime.fromisoformat(body[name]) for name in ("from_date", "to_date"))
        reruns = {"none": (), "failed": ("failed",), "completed": ("failed", "success")}[body["reprocess_behavior"]]
        date = day(1) - (day(1) - first) // self.every * self.every
        while date <= min(last, datetime.now(UTC)):
            state = (run := self.run_on(date)) and run.state
            yield date, None if not run or state in reruns else "in flight" if state in UNFINISHED else "already exists"
            date += self.every

    def _dry_run(self, body):
        if "from_date" not in body:
            raise Refusal(422, [{"loc": ["body", "from_date"], "msg": "Field required"}])
        return {"backfills": [{"logical_date": date} for date, reason in self._dates(body) if not reason]}

    def create_backfill(self, body):
        if any(backfill.completed_at is None for backfill in self.backfills):
            raise Refusal(409, "There is already a running backfill for dag orders")
        self.backfill_count = max(self.backfill_count, len(self.backfills)) + 1
        backfill = Row(id=self.backfill_count, dag_id=self.name, is_paused=False, completed_at=None)
        backfill.created_at, backfill.dag_run_conf = datetime.now(UTC), body.get("dag_run_conf")
        backfill.from_date, backfill.to_date = (datetime.fromisoformat(body[name]) for name in ("from_date", "to_date"))
        backfill.reprocess_behavior, backfill.max_active_runs = body["reprocess_behavior"], body["max_active_runs"]
        backfill.updated_at = backfill.created_at
        self.backfills.append(backfill)
        for ordinal, (date, reason) in enumerate(sorted(self._dates(body), reverse=body["run_backwards"]), start=1):
            run = None
            if not reason:
                run = self.run_on(date)
                run = self.clear(run) if run else self.add_run(date, "queued", run_id=f"backfill__{date.isoformat()}")
                run.backfill_id, run.run_type, run.conf = backfill.id, "backfill", backfill.dag_run_conf or run.conf
            link = {"backfill_id": backfill.id, "sort_ordinal": ordinal, "logical_date": date}
            self.links.append(link | {"exception_reason": reason, "dag_run_id": run and run.id})
        return backfill

    def control(self, number, verb):
        backfill = self._backfill(number)
        if backfill.completed_at:
            raise Refusal(409, "Backfill is already completed.")
        backfill.is_paused, backfill.updated_at = verb != "unpause", datetime.now(UTC)
        if verb == "cancel":
            backfill.completed_at = datetime.now(UTC)
            for run in self.in_state("queued"):
                run.state = "failed" if run.backfill_id == number else run.state
        return backfill
