"""DAGs whose backfills are hard to make out through the API alone."""

from datetime import timedelta

from airflow import sdk
from airflow.providers.standard.operators.empty import EmptyOperator
from pendulum import datetime

MARCH = {"start_date": datetime(2025, 3, 1), "end_date": datetime(2025, 3, 31)}
AT_TEN_PAST_FOUR = {"start_date": datetime(2025, 3, 1, 4, 10), "end_date": datetime(2025, 3, 3, 23), "catchup": True}


def define(name, schedule, **options):
    with sdk.DAG(f"inferred_{name}", schedule=schedule, is_paused_upon_creation=True, **options):
        EmptyOperator(task_id="load")


define("beat", timedelta(days=1), **AT_TEN_PAST_FOUR)
define("purged", "@daily", **MARCH | {"end_date": datetime(2025, 3, 2), "catchup": True})
for name in ("deleted", "unpaused"):
    define(name, "@daily", **MARCH)
if hasattr(sdk, "CronPartitionTimetable"):
    for name in ("sent_in_utc", "sent_in_seoul"):
        define(name, sdk.CronPartitionTimetable("0 * * * *", timezone="Asia/Seoul"), **MARCH)
