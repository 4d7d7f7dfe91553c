"""Holds, the queue and "Stop now", with the installed product on a real Airflow."""

import re
from datetime import UTC, datetime, timedelta

from scheduler.airflow.api.tasks import Tasks
from tests.support.waiting import wait_for


def test_a_window_and_a_trial_hold_through_restarts_and_a_queued_launch_follows(airflow, product):
    dag, now = "by_night", datetime.now(UTC)
    airflow.unpause(dag)
    airflow.connect_product(product.up())
    closed, opened = (
        f"{now + timedelta(hours=a):%H:%M}-{now + timedelta(hours=b):%H:%M}" for a, b in ((2, 3), (-1, 1))
    )
    create = (
        "create",
        "production",
        dag,
        "--from",
        "2025-01-01",
        "--to",
        "2025-01-04",
        "--max-active-runs",
        1,
        "--yes",
    )
    product.succeed(*create, "--window", closed, "--try-first", 2)

    def shown(text):
        browser = product.signed_in()
        return wait_for(text, lambda: text in (page := browser.get(f"/?q={dag}").text) and page, 120)

    def restart():
        assert product.stop() == 0
        product.up()

    pk = re.search(r'href="/backfills/(\d+)/"', shown("It is outside its window"))[1]
    product.succeed(*create, "--queue", "--reprocess", "completed", "--ordered")
    restart()
    shown("Queued behind backfill")
    assert "It is outside its window" in shown("Waiting") and airflow.client.runs(dag) == []

    product.succeed("pace", pk, "--window", opened, "--yield-to-schedule")
    wait_for("the first release", lambda: airflow.client.runs(dag))
    restart()
    shown("waits for your word")
    assert [run.state for run in airflow.client.runs(dag)] == ["success"] * 2
    product.succeed("continue", pk)
    query = "SELECT count(*) FROM dag_run WHERE dag_id = %s AND state = 'success' AND clear_number = 1"
    wait_for("the queued backfill", lambda: airflow.sql(query, dag)[0].count == 4, 120)


def test_stop_now_kills_a_running_task(airflow, loops):
    airflow.unpause(dag := "endless")
    backfill = loops.launch(dag=dag, mode="ordered", from_date="2025-01-01", to_date="2025-01-02", max_active_runs="1")

    def states():
        keys = [(dag, run.run_id) for run in airflow.client.runs(dag)]
        return [task.state for tasks in Tasks(airflow.client).task_states(keys).values() for task in tasks]

    loops.until("its task", lambda: states() == ["running"])
    loops.control(backfill, "stop")
    loops.run_to(backfill, "cancelled")

    assert states() == ["failed"]
