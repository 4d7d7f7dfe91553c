"""DAGs for windows, the queue, "Stop now", and the benchmarks of estimates and of yielding."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pendulum
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, get_parsing_context, task

HOME = Path(os.environ["AIRFLOW_HOME"])
DATES = {"start_date": pendulum.datetime(2020, 1, 1), "end_date": pendulum.datetime(2025, 12, 31)}


def wanted(dag_id, schedule="@daily", **options):
    """A DAG to fill, unless a worker is parsing this file for another."""
    if get_parsing_context().dag_id in (None, dag_id):
        with DAG(dag_id, schedule=schedule, is_paused_upon_creation=True, **DATES | options):
            yield


@task
def work(seconds):
    time.sleep(seconds)


for _ in wanted("by_night"):
    EmptyOperator(task_id="work")
for _ in wanted("endless"):
    work(3600)
for _ in wanted("bench_pooled"):
    work.override(pool="warehouse")(10)
for _ in wanted("bench_production", timedelta(seconds=45), end_date=None):
    work.override(pool="warehouse")(1)
