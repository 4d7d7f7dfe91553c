"""The DAG of the live tests' Git bundle. A test commits its fix."""

import os
from pathlib import Path

import pendulum
from airflow.sdk import DAG, task

CODE = "broken"
DATES = {"start_date": pendulum.datetime(2020, 1, 1), "end_date": pendulum.datetime(2025, 12, 31)}


@task
def step(ti):
    with (Path(os.environ["AIRFLOW_HOME"]) / "executed_rates").open("a") as record:
        record.write(f"{ti.task_id}@{CODE}\n")
    if (ti.task_id, CODE) == ("transform", "broken"):
        raise ValueError("wrong rate")


with DAG("rates", schedule="@daily", is_paused_upon_creation=True, **DATES):
    step.override(task_id="extract")() >> step.override(task_id="transform")() >> step.override(task_id="load")()
