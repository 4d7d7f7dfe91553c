"""Gives the stand-in's DAG a graph, and its runs tasks, as rows of Airflow's database."""

from datetime import timedelta

from backfills.models import Deployment
from tests.support.fake_airflow import day

CHAIN = {"extract": ["transform"], "transform": ["tidy"], "tidy": []}


class Tasking:
    def __init__(self, rig, graph=CHAIN, options=None, **of_the_dag):
        """`graph` has each task's downstream tasks, and `options` more of its serialized form."""
        self.rig, self.airflow, self.database, self.graph = rig, rig.airflow, rig.database, graph
        tasks = [
            {"task_id": name, "downstream_task_ids": graph[name], **(options or {}).get(name, {})} for name in graph
        ]
        self.airflow.serialized = {"tasks": tasks, **of_the_dag}
        rig.deployment.dags.update(defined_at=None)
        rig.failing = None
        rig.sync()

    def run(self, number, state="success", seconds=2, **tasks):
        """Sets the run of a day. Tasks succeed unless given a state, or the columns that differ."""
        run = self.airflow.run_on(day(number)) or self.airflow.add_run(day(number))
        self.airflow.start(run)
        if state != "running":
            self.airflow.end(run, state)
            run.end_date = run.start_date + timedelta(seconds=seconds)
        self.database.sql(f"DELETE FROM task_instance WHERE run_id = '{run.run_id}'")
        for task_id in self.graph:
            given = tasks.get(task_id, "success")
            for each in given if isinstance(given, list) else [given]:
                self._add("task_instance", run, task_id, each if isinstance(each, dict) else {"state": each})
        return run

    def earlier_try(self, run, task_id, **columns):
        self._add("task_instance_history", run, task_id, {"state": "failed", **columns})

    def _add(self, table, run, task_id, columns):
        has_ended = columns.get("state") in ("success", "failed", "skipped")
        row = {"dag_id": "orders", "run_id": run.run_id, "task_id": task_id, "map_index": -1, "try_number": 1}
        row |= {"pool": "default_pool", "pool_slots": 1, "queue": "default", "dag_version_id": "1"}
        if has_ended:
            row |= {"start_date": run.start_date, "end_date": run.start_date + timedelta(seconds=1)}
        self.database.insert(table, **row | columns)

    def finished(self, *runs, **typed):
        """A native backfill with a run for each of these arguments of `run`, mirrored."""
        backfill = self.rig.launch(to_date=f"{day(len(runs)):%F}", **typed)
        for number, arguments in enumerate(runs, start=1):
            self.run(number, **arguments)
        self.airflow.backfills[-1].completed_at = Deployment.objects.get().airflow_now()
        return self.synced(backfill)

    def synced(self, backfill):
        self.rig.sync()
        return type(backfill).objects.get(pk=backfill.pk)
