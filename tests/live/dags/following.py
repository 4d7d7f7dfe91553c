"""DAGs that Airflow re-processes without a backfill, and one that is merely on time."""

import os
from pathlib import Path

import pendulum
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, get_parsing_context, task
from airflow.timetables.interval import CronDataIntervalTimetable

HOME = Path(os.environ["AIRFLOW_HOME"])
NEW_YORK = "America/New_York"


def wanted(dag_id, schedule, **options):
    """A DAG to fill, unless a worker is parsing this file for another."""
    if get_parsing_context().dag_id in (None, dag_id):
        with DAG(dag_id, schedule=schedule, is_paused_upon_creation=True, catchup=True, **options):
            yield


@task
def load(dag, ds):
    if (HOME / f"fail_{dag.dag_id}_{ds}").exists():
        raise ValueError(f"source partition missing: {ds}")


# Its 60 days cross a clock change, of which the API tells nothing.
days = {
    "start_date": pendulum.datetime(2025, 2, 1, tz=NEW_YORK),
    "end_date": pendulum.datetime(2025, 4, 1, tz=NEW_YORK),
}
for _ in wanted("behind", CronDataIntervalTimetable("0 0 * * *", NEW_YORK), max_active_runs=6, **days):
    load() >> EmptyOperator(task_id="publish")

(started := HOME / "punctual_started").exists() or started.touch()
for _ in wanted("punctual", "*/5 * * * *", start_date=pendulum.from_timestamp(started.stat().st_mtime - 300)):
    EmptyOperator(task_id="work")
