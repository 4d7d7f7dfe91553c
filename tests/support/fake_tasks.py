"""Gives the stand-in for Airflow tasks, and a scheduler that runs them. `contract.py` holds it to the real one."""

import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace as Row

from backfills.planning.task_graph import TaskGraph, TaskShape
from tests.support.fake_airflow import UNFINISHED, FakeAirflow, Refusal, day

REPORT = {"extract": ["transform"], "transform": ["load"], "load": ["notify"], "notify": []}
ENDED = ("success", "failed", "skipped", "upstream_failed")
CLUSTER = {"up": ["extract", "down"], "extract": ["transform"], "transform": ["down"], "down": []}
AROUND = {"up": {"is_setup": True}, "down": {"is_teardown": True, "trigger_rule": "all_done_setup_success"}}


class FakeWithTasks(FakeAirflow):
    def __init__(self, graph=REPORT, **options):
        """`graph` has each task's downstream tasks, and `options` more of its definition."""
        FakeAirflow.__init__(self)
        self.executed, self.breaking, self.clears = [], set(), []
        self.pinned_graphs = {}
        self.define(graph, **options)

    def define(self, graph, **options):
        tasks = [{"task_id": name, "downstream_task_ids": graph[name], **options.get(name, {})} for name in graph]
        self.serialized = {"tasks": tasks}
        self.tasks = [{name: value for name, value in task.items() if not name.startswith("is_")} for task in tasks]
        self.graph = TaskGraph(TaskShape.from_json(task | {"downstream": graph[task["task_id"]]}) for task in tasks)

    def add_run(self, date, state="success", tasks=None, **fields):
        """Its tasks have succeeded, unless it is unfinished or `tasks` gives their states."""
        run = super().add_run(date, state, **{"bundle_version": self.dag.get("bundle_version")} | fields)
        run.instances = {}
        if run.bundle_version:
            self.pinned_graphs.setdefault(run.bundle_version, self.graph)
        self._add_missing(run)
        for task in run.instances.values():
            if (its_state := (tasks or {}).get(task.task_id, None if state in UNFINISHED else "success")) is not None:
                task.try_number = int(its_state in ("success", "failed", "running"))
                task.state, task.end_date = its_state, run.queued_at
                task.start_date = run.queued_at - timedelta(seconds=10)
        return run

    def states(self, number):
        return {task_id: task.state for task_id, task in self.run_on(day(number)).instances.items()}

    def _add_missing(self, run):
        for task_id in self.graph.shapes.keys() - run.instances.keys():
            times = {"start_date": None, "end_date": None}
            run.instances[task_id] = Row(task_id=task_id, state=None, try_number=0, history=[], **times)

    # The scheduler.

    def start(self, run):
        super().start(run)
        if not run.bundle_version:
            self._add_missing(run)

    def end(self, run, state="success"):
        """A run that has started does its tasks, in the worst order. If it is to fail, the first to run does."""
        if run.start_date is None:
            self._mark(run, state)
            return
        while ready := [each for each in run.instances.values() if not each.state and self._verdict(run, each)]:
            task = run.instances[self.graph.in_order(each.task_id for each in ready)[-1]]
            task.state, task.end_date = self._verdict(run, task), datetime.now(UTC)
            if task.state == "success":
                task.try_number, task.start_date = task.try_number + 1, task.end_date
                if not self._execute(run, task) or state == "failed":
                    task.state, state = "failed", "success"
        if not all(each.state for each in run.instances.values()) and self._is_waiting(run):
            return
        work = {each for each in run.instances if not self.graph[each].is_teardown}
        leaves = [run.instances[each].state for each in work if not work.intersection(self.graph[each].downstream)]
        super().end(run, "failed" if {"failed", "upstream_failed"} & set(leaves) else "success")

    def _is_waiting(self, run):
        return False

    def _execute(self, run, task):
        self.executed.append(f"{task.task_id}@{run.logical_date.day}")
        return self.executed[-1] not in self.breaking

    def _verdict(self, run, task):
        """What it comes to, or None while it must wait."""
        served = {each for each in self.graph.setups_and_teardowns([task.task_id]) if self.graph[each].is_setup}
        parents = (self.graph.parents(task.task_id) | served) & (run.instances.keys() - {task.task_id})
        states = {run.instances[each].state for each in parents}
        if self.graph[task.task_id].is_teardown and self.version >= "3.2":
            states |= {run.instances[each].state for each in self.graph.ancestors([task.task_id])}
        rule = next((each.get("trigger_rule") for each in self.tasks if each["task_id"] == task.task_id), None)
        if not states <= set(ENDED):
            return None
        if states & {"failed", "upstream_failed"} and rule in (None, "none_failed"):
            return "upstream_failed"
        return "skipped" if "skipped" in states and rule is None else "success"

    def publish(self, database):
        super().publish(database)
        database.update("dag", {}, bundle_version=self.dag.get("bundle_version"))

    def tables(self):
        tables = {"task_instance": [], "task_instance_history": []}
        for run in self.runs.values():
            for task in run.instances.values():
                for table, rows in zip(tables.values(), ([task], task.history), strict=True):
                    table += [
                        self._task_row(run, each) | {"run_id": run.run_id, "dag_version_id": "1"} for each in rows
                    ]
        return super().tables() | tables

    # The API.

    def _route(self, line, query, body):
        routes = {
            "POST /dags/~/dagRuns/~/taskInstances/list": lambda: self._list_tasks(body),
            "GET /ui/grid/structure/orders": self._structure,
            "POST /dags/orders/clearTaskInstances": lambda: self._clear_tasks(body),
            "POST /dags/orders/dagRuns/([^/]+)/clear": lambda run_id: self._clear_run(self._run(run_id), body),
            r"GET /dags/orders/dagRuns/([^/]+)/taskInstances/([^/]+)": lambda *key: self._task_row(*self._task(*key)),
            r"GET /dags/orders/dagRuns/([^/]+)/taskInstances/([^/]+)/tries": lambda *key: self._tries(
                *self._task(*key)
            ),
            r"PATCH /dags/orders/dagRuns/([^/]+)/taskInstances/([^/]+)": lambda *key: self._skip(self._task(*key)[1]),
        }
        for pattern, handler in routes.items():
            if (match := re.fullmatch(pattern, line)) and not any(re.search(each, line) for each in self.refused):
                return handler(*match.groups())
        return super()._route(line, query, body)

    def _show(self, run):
        return {name: value for name, value in super()._show(run).items() if name != "instances"}

    def _structure(self):
        return [
            {"id": each.task_id} | ({"setup_teardown_type": "setup"} if each.is_setup else {})
            for each in self.graph.shapes.values()
        ]

    def _task(self, run_id, task_id):
        return self._run(run_id), self._run(run_id).instances[task_id]

    def _task_row(self, run, task):
        fields = {name: value for name, value in vars(task).items() if name != "history"}
        place = {"dag_id": self.name, "dag_run_id": run.run_id, "map_index": -1}
        return fields | place | {"pool": "default_pool", "pool_slots": 1, "queue": "default"}

    def _listing(self, pairs):
        rows = [self._task_row(run, task) for run, task in pairs]
        return {"task_instances": rows, "total_entries": len(rows)}

    def _list_tasks(self, body):
        run_ids = self.runs if "pool" in body else body.get("dag_run_ids", ())
        pairs = (
            (self.runs[each], task)
            for each in run_ids
            if each in self.runs
            for task in self.runs[each].instances.values()
        )
        return self._listing(pair for pair in pairs if pair[1].state in body.get("state", [pair[1].state]))

    def _tries(self, run, task):
        return self._listing((run, each) for each in (*task.history, *[task] * bool(task.state)))

    def _skip(self, task):
        task.state, task.end_date = "skipped", datetime.now(UTC)
        return {}

    def _mark(self, run, state):
        if state == "queued":
            return self._show(FakeAirflow.clear(self, run))
        pending = [task for task in run.instances.values() if task.state not in ENDED]
        for task in pending:
            if not self.graph[task.task_id].is_teardown:
                self._skip(task)
        if not any(self.graph[task.task_id].is_teardown for task in pending):
            FakeAirflow.end(self, run, state)
        return self._show(run)

    def _clear_tasks(self, body):
        run, task_ids = self._run(body["dag_run_id"]), set(body["task_ids"])
        graph = self.pinned_graphs.get(run.bundle_version, self.graph)
        if body["include_downstream"]:
            task_ids |= graph.descendants(task_ids)
        if body.get("include_upstream"):
            task_ids |= graph.ancestors(task_ids)
        if body["include_downstream"] or body.get("include_upstream") or not "3.1" <= self.version < "3.3":
            task_ids |= graph.setups_and_teardowns(task_ids)
        if self.version < "3.1" and body.keys() & {"run_on_latest_version", "prevent_running_task"}:
            raise Refusal(422, "Extra inputs are not permitted")
        task_ids &= run.instances.keys()
        if task_ids and not body["dry_run"]:
            self.clear(run, task_ids, on_latest=body.get("run_on_latest_version"))
        return self._listing((run, run.instances[each]) for each in task_ids)

    def _clear_run(self, run, body):
        if body.get("only_new"):
            return self._show(self.clear(run, set(), on_latest=True))
        return self._show(self.clear(run, on_latest=body.get("run_on_latest_version")))

    def clear(self, run, task_ids=None, on_latest=False):
        self.clears.append((run.logical_date.day, task_ids and sorted(task_ids)))
        for task in (each for each in run.instances.values() if task_ids is None or each.task_id in task_ids):
            task.history.append(Row(**vars(task) | {"state": task.state if task.state in ENDED else "failed"}))
            task.state = None
        if on_latest:
            run.bundle_version = self.dag.get("bundle_version")
            self._add_missing(run)
        return FakeAirflow.clear(self, run)
