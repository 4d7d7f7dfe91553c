"""DAGs with what Airflow 3.4 added."""

import os

import pendulum
from airflow.sdk import DAG, task, task_group


@task_group
def refine():
    @task
    def step(ti, ds, *, loop):
        """In its second pass it vanishes once on one date, and fails on another."""
        if loop.index == 2 and ds == "2025-01-01" and ti.try_number == 1:
            os._exit(0)
        if loop.index == 2 and ds == "2025-01-02":
            raise ValueError("no convergence")

    step()


@task
def load(part):
    if part == "b":
        raise ValueError("no such part")


if hasattr(refine, "loop"):
    dates = {"start_date": pendulum.datetime(2020, 1, 1), "end_date": pendulum.datetime(2025, 12, 31)}
    with DAG("looping", schedule="@daily", is_paused_upon_creation=True, **dates):
        refine.loop(max_iterations=3)
        load.expand(part=["a", "b"])
