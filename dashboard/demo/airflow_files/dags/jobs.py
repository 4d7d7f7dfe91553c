"""The DAGs on which the jobs of the manual are tried. Their dates are those that docs/jobs names."""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.sdk import DAG, task


def between(first, last):
    """The DAGs have ended, so that they look the same on whatever day the demo is run."""
    return {
        "start_date": datetime.fromisoformat(first).replace(tzinfo=UTC),
        "end_date": datetime.fromisoformat(last).replace(tzinfo=UTC),
    }


@task
def work(ds):
    print(f"done for {ds}")


# Three weeks of data to repair, which Airflow's catch-up builds, and a weekly DAG that reads them.
with DAG("sales_daily", schedule="@daily", catchup=True, tags=["sales"], **between("2025-03-03", "2025-03-23")):
    extract, load, notify = (EmptyOperator(task_id=name) for name in ("extract", "load", "notify_customers"))
    extract >> work.override(task_id="transform")() >> load >> notify

with DAG("sales_weekly", schedule="0 0 * * 0", tags=["sales"], **between("2025-03-03", "2025-03-23")):
    week = ExternalTaskSensor(
        task_id="wait_for_days",
        external_dag_id="sales_daily",
        external_task_id="load",
        execution_date_fn=lambda date, **_: [date - timedelta(days=days) for days in range(7)],
        poke_interval=2,
        timeout=600,
    )
    week >> work.override(task_id="summarise")()

# It has never run, and is for a long backfill.
with DAG("search_index", schedule="@daily", **between("2024-01-01", "2024-12-31")):
    work.override(task_id="index")()

# The demo gives it runs on most of its days, which leaves gaps.
with DAG("exchange_rates", schedule="@daily", **between("2025-03-01", "2025-03-21")):
    EmptyOperator(task_id="fetch")

# Unpausing it would catch up on a whole month.
with DAG(
    "newsletter", schedule="@daily", catchup=True, is_paused_upon_creation=True, **between("2025-06-01", "2025-06-30")
):
    work.override(task_id="send")()
