"""A pipeline of the shop: hourly counts feed two daily DAGs, which both feed a weekly one."""

import time
from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.sdk import DAG, task

# It has ended, so that no scheduled run waits for inputs that the demo does not have.
DATES = {"start_date": datetime(2025, 3, 3, tzinfo=UTC), "end_date": datetime(2025, 3, 17, 2, tzinfo=UTC)}
WAITING = {"poke_interval": 2, "timeout": 600}


@task
def build():
    time.sleep(1)


def wait_for_hours(first):
    """Waits for 24 hours, of which the first lies so far from the run's own date."""
    return ExternalTaskSensor(
        task_id="wait_for_hours",
        external_dag_id="footfall_hourly",
        external_task_id="count",
        execution_date_fn=lambda date, **_: [date + first + timedelta(hours=hour) for hour in range(24)],
        **WAITING,
    )


def wait_for_sunday(dag_id, later):
    return ExternalTaskSensor(
        task_id=f"wait_for_{dag_id}",
        external_dag_id=dag_id,
        external_task_id="build",
        execution_delta=-later,
        **WAITING,
    )


with DAG("footfall_hourly", schedule="@hourly", **DATES):
    EmptyOperator(task_id="count")

with DAG("footfall_daily", schedule="@daily", **DATES):
    wait_for_hours(timedelta()) >> build()

with DAG("staffing_daily", schedule="0 2 * * *", **DATES):
    wait_for_hours(timedelta(hours=-26)) >> build()

with DAG("store_weekly", schedule="0 0 * * 1", **DATES):
    sundays = [
        wait_for_sunday("footfall_daily", timedelta(days=6)),
        wait_for_sunday("staffing_daily", timedelta(days=7, hours=2)),
    ]
    sundays >> build()
