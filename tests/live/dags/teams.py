"""Two teams' DAGs: one is known by its tag, and the other by its owner."""

import os
from pathlib import Path

import pendulum
from airflow.sdk import DAG, task

HOME = Path(os.environ["AIRFLOW_HOME"])


@task
def load(dag, ds):
    if (HOME / f"fail_{dag.dag_id}_{ds}").exists():
        raise ValueError(f"source partition missing: {ds}")


for dag_id, options in {"ledger": {"tags": ["finance"]}, "clickstream": {"default_args": {"owner": "growth"}}}.items():
    days = {"start_date": pendulum.datetime(2025, 1, 1), "end_date": pendulum.datetime(2025, 2, 1)}
    with DAG(dag_id, schedule="@daily", is_paused_upon_creation=True, **days, **options):
        load()
