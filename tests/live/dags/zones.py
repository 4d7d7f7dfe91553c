"""DAGs whose dates depend on a time zone, or on where their schedule began."""

from datetime import timedelta

import pendulum
from airflow import sdk
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.timetables.trigger import CronTriggerTimetable

MARCH = {"start_date": pendulum.datetime(2026, 3, 1), "end_date": pendulum.datetime(2026, 3, 31)}


def define(dag_id, schedule, **options):
    with sdk.DAG(dag_id, schedule=schedule, is_paused_upon_creation=True, **options):
        EmptyOperator(task_id="load")


for name, zone in {"utc": "UTC", "seoul": "Asia/Seoul", "new_york": "America/New_York"}.items():
    define(f"daily_{name}", "@daily", start_date=pendulum.datetime(2020, 1, 1, tz=zone))
define("daily_window", CronTriggerTimetable("0 0 * * *", timezone="UTC", interval=timedelta(hours=9)), **MARCH)
define(
    "off_the_beat",
    timedelta(days=1),
    start_date=pendulum.datetime(2026, 3, 1, 4, 10),
    end_date=pendulum.datetime(2026, 3, 3, 23),
    catchup=True,
)
if hasattr(sdk, "CronPartitionTimetable"):
    for name in ("database", "api"):
        define(f"partitions_by_{name}", sdk.CronPartitionTimetable("0 * * * *", timezone="Asia/Seoul"), **MARCH)
    define("partitions_new_york", sdk.CronPartitionTimetable("0 * * * *", timezone="America/New_York"), **MARCH)
