"""DAGs whose runs hide a failure, skip their work, or wait for what never comes."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pendulum
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.latest_only import LatestOnlyOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.sdk import DAG, TaskGroup, chain, get_parsing_context, task, task_group

HOME = Path(os.environ["AIRFLOW_HOME"])
DATES = {"start_date": pendulum.datetime(2020, 1, 1), "end_date": pendulum.datetime(2025, 12, 31)}


def dag(*dag_ids, **options):
    def define(tasks):
        for dag_id in dag_ids:
            if get_parsing_context().dag_id in (None, dag_id):
                with DAG(dag_id, schedule="@daily", is_paused_upon_creation=True, **DATES | options):
                    tasks()

    return define


def step(task_id, **options):
    """Notes each execution. A file makes it fail on a date, or be killed if the file says so; another slows it."""

    @task(task_id=task_id, **options)
    def work(dag, ds):
        with (HOME / f"executed_{dag.dag_id}").open("a") as record:
            record.write(f"{task_id}@{ds}\n")
        if (slowness := HOME / f"seconds_{dag.dag_id}").exists():
            time.sleep(int(slowness.read_text()))
        switch = HOME / f"fail_{dag.dag_id}_{ds}"
        if task_id == "transform" and switch.exists():
            if switch.read_text() == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError(f"no rows for {ds}")

    return work()


@dag("hiding")
def hiding():
    with TaskGroup("cluster"):
        ready = EmptyOperator(task_id="start") >> EmptyOperator(task_id="warm")
    ready >> step("extract") >> step("transform") >> EmptyOperator(task_id="tidy", trigger_rule="all_done")


@dag("only_latest")
def only_latest():
    LatestOnlyOperator(task_id="gate") >> EmptyOperator(task_id="load")


@dag("without_its_pool")
def without_its_pool():
    step("load", pool="nowhere")


@dag("wider_than_its_pool")
def wider_than_its_pool():
    step("load", pool="slim", pool_slots=3)


@dag("timing_out", dagrun_timeout=timedelta(seconds=10))
def timing_out():
    task(task_id="crunch")(lambda: time.sleep(40))() >> EmptyOperator(task_id="publish")


@dag("failing_in_a_row", max_consecutive_failed_dag_runs=1)
def failing_in_a_row():
    step("transform")


@dag("retired")
def retired():
    EmptyOperator(task_id="export")


@dag("awaiting_the_retired")
def awaiting_the_retired():
    options = {"execution_delta": timedelta(days=2), "mode": "reschedule", "poke_interval": 3600}
    ExternalTaskSensor(task_id="wait", external_dag_id="retired", external_task_id="export", **options)


@dag("retried_here", "cleared_there", "retried_in_order")
def carrying_forward():
    step("transform", depends_on_past=True)


@dag("retried_at_the_dags_limit", max_active_runs=1)
def carrying_forward_alone():
    step("transform", depends_on_past=True)


@dag("retried_twice_at_the_limit", max_active_runs=1)
def carrying_forward_after_a_step():
    step("transform") >> EmptyOperator(task_id="balance", depends_on_past=True)


@dag("starving_itself", max_active_runs=32)
def starving_itself():
    EmptyOperator(task_id="model", depends_on_past=True)


@dag("cleared_past_its_cap")
def cleared_past_its_cap():
    EmptyOperator(task_id="first") >> EmptyOperator(task_id="second") >> EmptyOperator(task_id="third")


def four_steps():
    step("extract") >> step("transform") >> step("load") >> step("notify")


dag("chosen_by_database")(four_steps)
# By the API alone, it takes a next run to tell the data interval of a new one.
dag("chosen_by_api", end_date=None)(four_steps)


@dag("contract_of_tasks", "around_a_cluster")
def around_a_cluster():
    up, down = EmptyOperator(task_id="up").as_setup(), EmptyOperator(task_id="down").as_teardown()
    up >> EmptyOperator(task_id="extract") >> EmptyOperator(task_id="transform") >> down
    up >> down


@dag("mapped_in_a_cluster")
def mapped_in_a_cluster():
    @task_group
    def part(number):
        up, down = EmptyOperator(task_id="up").as_setup(), EmptyOperator(task_id="down").as_teardown()
        up >> EmptyOperator(task_id="load") >> down
        up >> down

    part.expand(number=[1, 2, 3])


@dag("ten_steps")
def ten_steps():
    chain(*(step(f"step_{number}") for number in range(10)))
