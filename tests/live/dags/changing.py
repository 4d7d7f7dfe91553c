"""DAGs that the live tests break, remove and edit, by files that this one looks at."""

import os
from pathlib import Path

import pendulum
from airflow.sdk import DAG, task

HOME = Path(os.environ["AIRFLOW_HOME"])
DATES = {"start_date": pendulum.datetime(2020, 1, 1), "end_date": pendulum.datetime(2025, 12, 31)}

if (HOME / "break_import").exists():
    raise ImportError("No module named 'warehouse'")

for name in ("changing", "vanishing", "going"):
    if not (HOME / f"remove_{name}").exists():
        with DAG(name, schedule="@daily", is_paused_upon_creation=True, **DATES):
            task(task_id="load", retries=int((HOME / "edit").exists()))(lambda: None)()
