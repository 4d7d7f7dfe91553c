"""The pipelines of a small online shop. They run in the demo's Airflow and only pretend to work."""

import os
import random
import time
from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import Param, dag, task, task_group

daily = dag(
    schedule="@daily",
    start_date=datetime(2022, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["shop"],
    default_args={"owner": "sales", "retries": 1, "retry_delay": timedelta(seconds=5)},
)


def work(day, shortest, longest):
    """Takes the same time for the same day."""
    time.sleep(random.Random(day).uniform(shortest, longest))


@daily
def orders_daily(region=Param("all", enum=["all", "eu", "us"])):  # noqa: B008
    """Loads one day of orders into the warehouse."""

    @task
    def load(ds):
        work(ds, 1, 4)

    load()


@daily
def ledger_close():
    """Carries each account's balance forward from the day before."""

    @task
    def close_day(ds):
        work(ds, 2, 5)

    close_day()


@daily
def invoices_export():
    """Sends a day's invoices to the accounting system."""

    @task
    def export(ds):
        work(ds, 1, 2)

    export()


@daily
def payments_sync():
    """Fetches settled payments from the payment provider."""

    @task
    def fetch(ds, ti):
        if ds == "2025-06-02" and ti.try_number == 1:
            os._exit(0)  # As a library that exits the process would: Airflow never hears the result.
        work(ds, 0.5, 1.5)

    fetch()


@daily
def clicks_rollup():
    """Sums a day's clicks by campaign."""

    @task(retries=0)
    def extract(ds):
        if ds in ("2025-05-27", "2025-05-12", "2025-05-11"):
            raise ValueError(f"source partition missing: clicks/{ds}")
        work(ds, 0.5, 1)

    @task
    def aggregate(ds):
        work(ds, 0.5, 1)

    extract() >> aggregate()


@daily
def returns_report():
    """Reports returned items by reason."""

    @task
    def report(ds):
        work(ds, 0.5, 1)

    report()


@daily
def revenue_mart():
    """Builds a day's revenue on a cluster, which is dropped whatever happens."""

    @task_group
    def extract():
        for source in ("orders", "refunds"):
            EmptyOperator(task_id=source)

    @task(retries=0)
    def convert_currency(ds, ti):
        if ds in ("2025-04-02", "2025-04-03", "2025-04-07") and ti.try_number == 1:
            raise KeyError(f"no exchange rate for CHF on {ds}")
        work(ds, 0.5, 1)

    @task
    def load(ds):
        work(ds, 0.5, 1)

    start, publish = EmptyOperator(task_id="start_cluster"), EmptyOperator(task_id="publish")
    drop = EmptyOperator(task_id="drop_cluster", trigger_rule="all_done")
    start >> extract() >> convert_currency() >> load() >> publish >> drop


@daily
def stock_forecast():
    """Forecasts stock on machines whose pool nobody has created."""

    @task(pool="forecasting")
    def forecast(ds):
        work(ds, 0.5, 1)

    forecast()


for pipeline in (
    *(orders_daily, ledger_close, invoices_export, payments_sync),
    *(clicks_rollup, returns_report, revenue_mart, stock_forecast),
):
    pipeline()
