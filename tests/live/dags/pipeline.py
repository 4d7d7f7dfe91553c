"""An hourly DAG, two daily ones that read it, and a weekly one that reads both. They compute real values from files."""

import os
from datetime import timedelta
from pathlib import Path

import pendulum
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.sdk import DAG, Asset, get_parsing_context, task

HOME = Path(os.environ["AIRFLOW_HOME"])
DATES = {"start_date": pendulum.datetime(2020, 1, 1), "end_date": pendulum.datetime(2025, 12, 31)}
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def wanted(dag_id, schedule, **options):
    """A DAG to fill, unless a worker is parsing this file for another."""
    if get_parsing_context().dag_id in (None, dag_id):
        with DAG(dag_id, schedule=schedule, is_paused_upon_creation=True, **DATES | options):
            yield


def file_of(name, date):
    return HOME / "values" / f"{name}_{date:%Y-%m-%dT%H}"


def note(context):
    with (HOME / "executed_pipeline").open("a") as record:
        record.write(f"{context['dag'].dag_id}.{context['task'].task_id}@{context['logical_date']:%Y-%m-%dT%H}\n")


def compute(function, **inputs):
    """A task that applies a function to the values at these offsets before its date, and a sensor for each DAG."""

    @task(task_id="compute")
    def work(dag, logical_date):
        values = [int(file_of(name, logical_date - each).read_text()) for name in inputs for each in inputs[name]]
        file_of(dag.dag_id, logical_date).write_text(str(function(values)))

    computing = work.override(pre_execute=note)()
    for name, offsets in inputs.items():
        if name != "source":
            (
                ExternalTaskSensor(
                    task_id=f"wait_{name}",
                    external_dag_id=name,
                    external_task_id="compute",
                    execution_date_fn=lambda date, offsets=offsets, **_: [date - each for each in offsets],
                    poke_interval=1,
                    pre_execute=note,
                )
                >> computing
            )
    return computing


for _ in wanted("hours", "@hourly"):
    compute(sum, source=[0 * HOUR])
for _ in wanted("day_total", "@daily"):
    EmptyOperator(task_id="before") >> compute(sum, hours=[-number * HOUR for number in range(24)])
for _ in wanted("day_peak", "0 2 * * *"):
    compute(max, hours=[number * HOUR for number in range(3, 27)])
for _ in wanted("week", "0 0 * * 1"):
    compute(
        sum,
        day_total=[-number * DAY for number in range(7)],
        day_peak=[-2 * HOUR - number * DAY for number in range(1, 8)],
    )

for _ in wanted("source_of_triggers", "@daily"):
    EmptyOperator(task_id="emit", outlets=[Asset("rates")])
    TriggerDagRunOperator(task_id="start", trigger_dag_id="by_trigger")
for _ in wanted("by_trigger", None, end_date=None):
    EmptyOperator(task_id="work")
for _ in wanted("by_asset", [Asset("rates")], end_date=None):
    EmptyOperator(task_id="work")


@task
def work(ds):
    """The benchmark's task."""


for kind in ("chained", "in_turn"):
    for number in range(3):
        for _ in wanted(f"bench_{kind}_{number}", "@daily"):
            work()
