"""A stand-in for an Airflow with several DAGs that read each other. `contract.py` holds it to the real one.

Each DAG has the tasks prepare, build, publish and tidy, and before build a sensor for each DAG that it reads.
"""

import re
from datetime import UTC, datetime, timedelta

from backfills.models import Chain
from tests.support.fake_airflow import DAY, FakeAirflow, Refusal, day
from tests.support.fake_tasks import FakeWithTasks
from tests.support.rig import Rig

HOUR = timedelta(hours=1)
SCHEDULES = {HOUR: "0 * * * *", 12 * HOUR: "0 */12 * * *", DAY: "0 0 * * *", 7 * DAY: "0 0 * * 3"}


class FakeDag(FakeWithTasks):
    def __init__(self, pipeline, name, every=DAY, reads=(), unseen=(), **options):
        """`reads` has the offsets of each DAG that it has a sensor for, and `unseen` of those that it just reads."""
        self.pipeline, self.name, self.every = pipeline, name, every
        self.sensed, self.reads = dict(reads), dict(reads) | dict(unseen)
        self.timetable = FakeAirflow.timetable | {"__var": {"expression": SCHEDULES[every]}}
        sensors = {
            f"wait_{other}": {
                "task_type": "ExternalTaskSensor",
                "external_dag_id": other,
                "external_task_ids": ["publish"],
            }
            for other in self.sensed
        }
        graph = {"prepare": ["build"], "build": ["publish"], "publish": ["tidy"], "tidy": []}
        super().__init__(graph | {name: ["build"] for name in sensors}, **sensors, **options)
        self.definitions = {task["task_id"]: task for task in self.serialized["tasks"]}
        self.tasks = [
            task | {"class_ref": {"class_name": task.get("task_type", "PythonOperator")}} for task in self.tasks
        ]
        self.dag |= {"dag_id": name, "timetable_summary": SCHEDULES[every]}
        self.dag |= dict.fromkeys(["next_dagrun_logical_date", "next_dagrun_data_interval_end"], day(400))
        self._run_count = 100_000 * len(pipeline.dags)
        self.data, self.has_logs, self.triggered = {}, True, {}

    def inputs(self, date):
        return [(other, date - offset) for other, offsets in self.reads.items() for offset in offsets]

    def value(self, date):
        """What building it now would give."""
        inputs = [self.pipeline.dags[other].data.get(at) for other, at in self.inputs(date)]
        return hash((self.name, date, self.pipeline.fixes.get((self.name, date)), *inputs))

    def wrong_dates(self):
        return sorted(date for date, value in self.data.items() if value != self.value(date))

    def has_run(self, date):
        run = self.add_run(date)
        for task in run.instances.values():
            task.start_date = task.end_date
        self.data[date] = self.value(date)

    def _verdict(self, run, task):
        other = task.task_id.removeprefix("wait_")
        for offset in self.sensed.get(other, ()):
            awaited = self.pipeline.dags[other].run_on(run.logical_date - offset)
            if not (awaited and awaited.instances["publish"].state == "success"):
                return None
        return super()._verdict(run, task)

    def _is_waiting(self, run):
        return True

    def _execute(self, run, task):
        execution = (self.name, run.logical_date, task.task_id)
        if execution in self.pipeline.breaking:
            return False
        self.pipeline.executed.append(execution)
        if task.task_id == "build":
            self.data[run.logical_date] = self.value(run.logical_date)
        if target := self.definitions[task.task_id].get("trigger_dag_id"):
            at = datetime.now(UTC)
            self.triggered[run.run_id] = self.pipeline.dags[target].add_run(at, "queued", run_id=f"manual__{at}").run_id
        return True

    def _route(self, line, query, body):
        task = r"GET /dags/orders/dagRuns/([^/]+)/taskInstances/([^/]+)"
        routes = {
            "GET /dags/orders/dagRuns/~/taskInstances": lambda: self._past_tries(query),
            rf"{task}/logs/\d+": self._log,
            rf"{task}/xcomEntries/trigger_run_id": lambda run_id, _: {"value": self.triggered.get(run_id)},
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, line):
                return handler(*match.groups())
        return super()._route(line, query, body)

    def _past_tries(self, query):
        task_id = query["task_id"]
        runs = [run for run in self.runs.values() if run.instances[task_id].state in query.get_list("state")]
        runs.sort(key=lambda run: run.instances[task_id].start_date, reverse=True)
        rows = [
            self._task_row(run, run.instances[task_id])
            | {"logical_date": run.logical_date, "rendered_fields": self.definitions[task_id]}
            for run in runs
        ]
        return self._page("task_instances", rows, query)

    def _log(self, run_id, task_id):
        other = task_id.removeprefix("wait_")
        if not self.has_logs or other not in self.sensed:
            raise Refusal(404, "No such log")
        dates = ",".join((self._run(run_id).logical_date - offset).isoformat() for offset in self.sensed[other])
        return {"event": f"Poking for tasks ['publish'] in dag {other} on {dates} ... "}


class FakePipeline(FakeAirflow):
    def __init__(self):
        super().__init__()
        self.dags, self.fixes, self.breaking, self.executed = {}, {}, set(), []

    def add(self, name, every=DAY, until=6, **options):
        """Adds a DAG that has run from 1 January until that day, on each date whose inputs exist."""
        dag = self.dags[name] = FakeDag(self, name, every, **options)
        for date in (day(1) + number * every for number in range(-(-until * DAY // every))):
            if all(other not in self.dags or at in self.dags[other].data for other, at in dag.inputs(date)):
                dag.has_run(date)
        return dag

    def fix(self, name, *dates):
        self.fixes |= dict.fromkeys(((name, date) for date in dates), len(self.fixes) + 1)

    def built(self, task_id="build"):
        return [(name, date) for name, date, its_task in self.executed if its_task == task_id]

    def wrong(self):
        return {name: dates for name, dag in self.dags.items() if (dates := dag.wrong_dates())}

    def schedule(self, failing=()):
        """Downstream first, which is the worst order."""
        for dag in reversed(self.dags.values()):
            dag.schedule()

    def tables(self):
        found = {}
        for number, dag in enumerate(self.dags.values(), start=1):
            for name, rows in dag.tables().items():
                key = "id" if name == "dag_version" else "dag_version_id"
                found[name] = [*found.get(name, ()), *(row | {key: str(number)} if key in row else row for row in rows)]
        return found

    def _route(self, line, query, body):
        if status := next((status for pattern, status in self.refused.items() if re.search(pattern, line)), None):
            raise Refusal(status, "Refused")
        in_path = re.match(r"\w+ /dags/(\w+)", line)
        name = in_path[1] if in_path else body.get("dag_id") or next(iter(body.get("dag_ids", ())), query.get("dag_id"))
        if line == "GET /dags":
            return self._page("dags", [dag.dag for dag in self.dags.values()], query)
        if line == "GET /dags/~/dagRuns":
            rows = [row for dag in self.dags.values() for row in dag._list_runs(query.remove("offset"))["dag_runs"]]
            return self._page("dag_runs", rows, query)
        if name is None or line == "GET /eventLogs":
            return super()._route(line, query, body)
        if name not in self.dags:
            raise Refusal(404, "No such DAG")
        return self.dags[name]._route(line.replace(f"/dags/{name}", "/dags/orders"), query, body)


class PipelineRig(Rig):
    def __init__(self, airflow, database, *, by_api=False):
        super().__init__(airflow, database, by_api=by_api)
        while by_api and self.deployment.dags.filter(defined_at=None).update(wants_definition=True):
            self.sync()

    def sync(self):
        super().sync()
        self.follow_links()

    def until(self, what, probe):
        """A chain needs no mirror to go on, and that is most of a turn's time, so it runs only now and then."""
        for number in range(1, 61):
            self.work()
            self.airflow.schedule()
            is_so = probe()
            if is_so or number % 6 == 0:
                self.sync()
            if is_so:
                return
        raise AssertionError(f"Waited for {what}")

    def plan(self, **typed):
        return super().plan(**{"dag": "staging", "reprocess": "completed", **typed})

    def chain(self, **typed):
        return Chain.objects.get(pk=self.launch(with_downstream="yes", **typed).chain_id)

    def rerun(self, name, *dates, tasks=None):
        """Someone clears these runs in Airflow, and they run to their end."""
        dag = self.airflow.dags[name]
        for date in dates:
            self.airflow.record("clear_dag_run", dag.clear(dag.run_on(date), tasks), dag_id=name)
        for _ in range(2):
            dag.schedule()
            self.sync()

    def stale(self):
        """By link, the days of its open finding."""
        found = [each.as_json() for each in self.deployment.findings.unresolved().filter(kind="stale_downstream")]
        return {
            f"{each['upstream_dag_id']} → {each['dag_id']}": [int(date[8:10]) for date in each["stale_dates"]]
            for each in found
        }


def shop(airflow):
    """staging feeds mart a day later, and mart feeds report."""
    airflow.add("staging")
    airflow.add("mart", reads={"staging": [DAY]})
    airflow.add("report", reads={"mart": [0 * DAY]})
