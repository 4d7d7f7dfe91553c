"""Counted in steps of SQLite's virtual machine, never in seconds."""

from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from backfills.models import Backfill, BackfillRun, DagRun, Deployment, TaskTry
from backfills.storage import bulk

pytestmark = pytest.mark.skipif(connection.vendor != "sqlite", reason="`make bench` measures this on PostgreSQL.")

HISTORY = 20_000


def add_history(live):
    """A long finished backfill of the same DAG, as the mirror would have left it."""
    now = timezone.now()
    old = Backfill.objects.create(
        deployment=live.deployment, dag=live.dag, is_ordered=True, status="success", max_active_runs=1, read_due=False,
        from_date=now, to_date=now, created_at=now, completed_at=now, due_at=None, tasks_read_upto=None,
    )  # fmt: skip
    times = [now - timedelta(days=900, minutes=number) for number in range(HISTORY)]
    names = ("dag", "run_id", "airflow_id", "airflow_backfill_id", "state", "run_after", "start_date", "end_date")
    bulk.insert(DagRun, names, [(live.dag_id, f"old_{n}", -n, 999, "success", *[at] * 3) for n, at in enumerate(times)])
    ids = list(DagRun.objects.filter(airflow_backfill_id=999).values_list("pk", flat=True))
    places = [(old.pk, n, pk, "success", f"old_{n}", now) for n, pk in enumerate(ids, start=1)]
    bulk.insert(BackfillRun, ("backfill", "ordinal", "dag_run", "outcome", "run_id", "queued_at"), places)
    bulk.insert(TaskTry, ("dag_run", "task_id", "try_number", "is_current"), [(pk, "load", 2, True) for pk in ids])


def cost_by_query(work):
    """The most that one query of each shape cost."""
    costs, steps = {}, [0]

    def count():
        steps[0] += 1

    def measure(execute, sql, values, many, context):
        if many or not sql.startswith(("SELECT", "UPDATE", "DELETE")):
            return execute(sql, values, many, context)
        steps[0] = 0
        if sql.startswith("SELECT"):
            execute(sql, values, many, context).fetchall()
        cost, result = steps[0], execute(sql, values, many, context)
        costs[sql] = max(costs.get(sql, 0), cost or steps[0])
        return result

    connection.connection.set_progress_handler(count, 10)
    try:
        with connection.execute_wrapper(measure):
            work()
    finally:
        connection.connection.set_progress_handler(None, 0)
    return costs


@pytest.mark.parametrize("is_survey", [False, True])
def test_no_query_of_a_cycle_or_a_page_grows_with_history(restore, admin_client, is_survey):
    watched = restore("af321_7_natural_large")
    live = watched.backfill(1)

    def run_and_look(ordinal):
        watched.airflow.update_run(1, ordinal, state="running", start_date=timezone.now())
        if is_survey:
            Deployment.objects.update(cursor=watched.deployment.cursor | {"surveyed_at": 0})
        watched.step()
        assert watched.outcomes(1)[ordinal - 1] == "running"
        for path in ("/", f"/backfills/{live.pk}/?run={ordinal}"):
            assert admin_client.get(path).status_code == 200

    before = cost_by_query(lambda: run_and_look(151))
    add_history(live)
    after = cost_by_query(lambda: run_and_look(152))

    grown = [
        sql.partition(" FROM ")[2] or sql for sql, cost in after.items() if cost > before.get(sql, 0) + HISTORY / 10
    ]
    assert not grown, "\n".join(grown)
