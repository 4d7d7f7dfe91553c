"""The DAGs of the production-shaped Airflow. They reach it through a Git bundle."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pendulum
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG, BaseOperator, get_parsing_context

HOME = Path(os.environ["AIRFLOW_HOME"])
# Ended, so that they schedule nothing by themselves.
DATES = {"start_date": pendulum.datetime(2020, 1, 1), "end_date": pendulum.datetime(2025, 12, 31)}


def wanted(dag_id, **options):
    """A DAG to fill, unless a worker is parsing this file for another."""
    if get_parsing_context().dag_id in (None, dag_id):
        with DAG(dag_id, schedule="@daily", **DATES | options):
            yield


def wait_for_file(name):
    while not (HOME / name).exists():
        time.sleep(0.2)


class Work(BaseOperator):
    """Notes each execution outside the schedule, and fails on a date while a file says so."""

    def execute(self, context):
        if context["dag_run"].run_type == "scheduled":
            return
        with (HOME / f"executed_{self.dag_id}").open("a") as record:
            record.write(f"{self.task_id}@{context['ds']}\n")
        if self.task_id == "transform" and (HOME / f"fail_{self.dag_id}_{context['ds']}").exists():
            raise ValueError("source partition missing")


class Held(Work):
    def execute(self, context):
        super().execute(context)
        wait_for_file(f"release_{self.dag_id}")


class Lingering(Held):
    """Defers for no time. On its first try, its process then stays, and notes which process of Celery's runs it."""

    def execute(self, context):
        super().execute(context)
        if context["ti"].try_number == 1:
            (HOME / "celery_process").write_text(str(os.getppid()))
            leave = os._exit
            os._exit = lambda status: (wait_for_file("leave"), leave(status))
        self.defer(trigger=TimeDeltaTrigger(timedelta()), method_name="resume")

    def resume(self, context, event=None):
        pass


for way in ("database", "api"):
    # By the API alone, an ordered backfill takes its data intervals from the DAG's next run.
    for _ in wanted(f"orders_{way}", end_date=None):
        Work(task_id="extract") >> Work(task_id="transform") >> Work(task_id="notify")
    for _ in wanted(f"totals_{way}", end_date=None):
        sensor = ExternalTaskSensor(
            task_id="wait", external_dag_id=f"orders_{way}", external_task_id="transform", poke_interval=1
        )
        sensor >> Work(task_id="add")
    for _ in wanted(f"stranded_{way}"):
        EmptyOperator(task_id="load")
for _ in wanted("reports"):
    Held(task_id="render", queue="reports")
for _ in wanted("unserved"):
    Work(task_id="load", queue="nobody")
for name in ("jumped", "hidden"):
    for _ in wanted(name):
        EmptyOperator(task_id="load")
for _ in wanted("deferring"):
    Lingering(task_id="wait")
