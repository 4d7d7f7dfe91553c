"""DAGs for the live tests. Each test has DAGs of its own, paused until it needs them."""

import os
import random
import time
from datetime import timedelta
from pathlib import Path

import pendulum
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.sdk import DAG, Asset, Param, get_parsing_context, task
from airflow.timetables.interval import CronDataIntervalTimetable, DeltaDataIntervalTimetable
from airflow.timetables.trigger import CronTriggerTimetable

HOME = Path(os.environ["AIRFLOW_HOME"])
NEW_YORK = "America/New_York"
START = pendulum.datetime(2020, 1, 1)
IN_NEW_YORK = pendulum.datetime(2020, 1, 1, tz=NEW_YORK)


def instant(**options):
    EmptyOperator(task_id="load", **options)


def recorded(**options):
    """Notes each execution, and fails on a date while a file says so."""

    @task(task_id="load", **options)
    def load(dag, ds):
        with (HOME / f"executed_{dag.dag_id}").open("a") as record:
            record.write(f"{ds}\n")
        if (HOME / f"fail_{dag.dag_id}_{ds}").exists():
            raise ValueError(f"source partition missing: s3://lake/{dag.dag_id}/{ds}")

    load()


def held():
    @task(task_id="load")
    def load(dag):
        while not (HOME / f"release_{dag.dag_id}").exists():
            time.sleep(0.2)

    load()


def varied():
    @task(task_id="load")
    def load(ds):
        time.sleep(random.Random(ds).lognormvariate(0.7, 0.5))

    load()


def sensing():
    PythonSensor(task_id="load", python_callable=lambda: False, mode="reschedule", poke_interval=3600)


def deferring():
    DateTimeSensorAsync(task_id="load", target_time="2999-01-01T00:00:00Z")


def vanishing_once():
    """Exits without reporting back, which Airflow logs as a state mismatch."""

    @task(task_id="load")
    def load(ti):
        if ti.try_number == 1:
            os._exit(0)

    load() >> EmptyOperator(task_id="publish")


def define(dag_id, tasks=instant, schedule="@daily", task_options=None, **options):
    # A worker parses this file before each task, and needs only that task's DAG.
    if get_parsing_context().dag_id in (None, dag_id):
        options = {"start_date": START, "is_paused_upon_creation": True, **options}
        with DAG(dag_id, schedule=schedule, **options):
            tasks(**(task_options or {}))


# Ended, so that unpausing them schedules nothing by itself.
ENDED = {"end_date": pendulum.datetime(2025, 12, 31)}

for name in ("contract", "blockers", "lost_answer", "versioned"):
    define(name, params={"size": Param(1, type="integer")})
for name in ("race_native_forward", "race_native_reverse", "race_ordered_forward", "race_ordered_reverse"):
    define(name, **ENDED)
for name in ("from_the_form", "controlled", "retried", "stopped", "grouped", "stranded", "drifting"):
    define(name, recorded, params={"region": Param("eu", enum=["eu", "us"])}, **ENDED)
for name in ("killed_triggering", "killed_clearing"):
    define(name, recorded, **ENDED)
for name in ("bench_native", "bench_ordered"):
    define(name, recorded, **ENDED)
    define(f"{name}_large", recorded, schedule="@hourly", **ENDED)
define("bench_varied", varied, **ENDED)
for name in ("forward", "reverse", "cancelled", "jumped"):
    define(f"both_{name}", **ENDED)
define("both_mismatch", vanishing_once, **ENDED)
define("api_native", **ENDED)
define("api_ordered")
define("api_deleted")
for name in ("held", "draining"):
    define(name, held, **ENDED)
define("sensing", sensing, **ENDED)
define("deferring", deferring, **ENDED)
define("lost_task", vanishing_once, **ENDED)
define("retrying", recorded, task_options={"retries": 1, "retry_delay": timedelta(hours=1)}, **ENDED)
define("pooled", recorded, task_options={"pool": "closed"}, **ENDED)
define("crowd", recorded, schedule=None, task_options={"pool": "closed"}, max_active_runs=50)
for name in ("behind_a_failure", "deadlocked"):
    define(name, recorded, task_options={"depends_on_past": True}, **ENDED)
for name in ("idle", "crowded_out", "jumped"):
    define(name, **ENDED)
define("unscheduled", schedule=None)
define("on_the_past", task_options={"depends_on_past": True})
define("producer", task_options={"outlets": [Asset("orders_table")]})
define("consumer", schedule=[Asset("orders_table")])
define("every_minute", schedule="* * * * *")
define(
    "catching_up",
    recorded,
    catchup=True,
    start_date=pendulum.datetime(2024, 1, 1),
    end_date=pendulum.datetime(2024, 7, 21),
)
if "allowed_run_types" in {attribute.name for attribute in DAG.__attrs_attrs__}:
    define("no_backfills", allowed_run_types=["scheduled", "manual"])

TIMETABLES = {
    "cron": lambda: "30 2 * * *",
    "delta": lambda: timedelta(days=1),
    "cron_interval": lambda: CronDataIntervalTimetable("30 2 * * *", NEW_YORK),
    "cron_interval_weekdays": lambda: CronDataIntervalTimetable("30 1 * * 0,1,5", NEW_YORK),
    "delta_interval": lambda: DeltaDataIntervalTimetable(timedelta(days=1)),
    "cron_window": lambda: CronTriggerTimetable("30 2 * * *", timezone=NEW_YORK, interval=timedelta(days=1)),
    "hourly_interval": lambda: CronDataIntervalTimetable("15 * * * *", NEW_YORK),
}
for name, schedule in TIMETABLES.items():
    define(f"zone_{name}", schedule=schedule(), start_date=IN_NEW_YORK)
