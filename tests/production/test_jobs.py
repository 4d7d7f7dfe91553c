"""What people do, by database and by the API alone, with the least rights that the manual gives."""

import pytest
from django.urls import reverse

from backfills import repairs
from backfills.models.action_json import RerunOptions
from scheduler.loops import errors
from tests.support.fake_airflow import day
from tests.support.pages import page, words
from tests.support.real_airflow import LiveLoops
from tests.support.rig import outcomes

pytestmark = pytest.mark.production
TWO_DAYS = {"from_date": "2025-01-01", "to_date": "2025-01-02"}


@pytest.fixture(params=["database", "api"])
def way(request):
    return request.param


@pytest.fixture
def loops(airflow, way):
    return LiveLoops(airflow, by_api=way == "api")


def test_create_retry_and_then_rebuild_one_task_with_what_reads_it(airflow, loops, way, admin_client):
    orders, totals = f"orders_{way}", f"totals_{way}"
    airflow.failure_switch(orders, "2025-01-02").touch()
    backfill = loops.run_to(loops.launch(dag=orders, max_active_runs="2", **TWO_DAYS), "failed")
    assert not backfill.is_ordered and outcomes(backfill) == ["success", "failed"]
    url = reverse("backfill", args=[backfill.pk])

    def shows_the_error():
        errors.catch_up(loops.deployment)
        return "transform, ValueError: source partition missing" in words(page(admin_client, url))

    loops.until("the error", shows_the_error)

    airflow.failure_switch(orders, "2025-01-02").unlink()
    before = len(airflow.executed(orders))
    retry = loops.finish(loops.control(backfill, "retry", options=RerunOptions(start_from="failed_tasks")))
    assert retry.state == "done", retry.message
    loops.until("the retry", lambda: airflow.client.runs(orders, day(2), day(2))[0].state == "success")
    assert airflow.executed(orders)[before:] == ["transform@2025-01-02", "notify@2025-01-02"]

    loops.run_to(loops.launch(dag=totals, max_active_runs="2", **TWO_DAYS), "success")
    loops.follow_links()
    before = {dag: len(airflow.executed(dag)) for dag in (orders, totals)}
    # The third day has no runs yet, so Airflow's own ways of making one and of leaving tasks out are used too.
    typed = {"from_date": "2025-01-02", "to_date": "2025-01-03", "tasks": "extract transform"}
    loops.run_to(loops.launch(dag=orders, with_downstream="yes", **typed).chain, "success")

    def on_both_days(*task_ids):
        return [f"{task_id}@2025-01-0{number}" for task_id in task_ids for number in (2, 3)]

    assert sorted(airflow.executed(orders)[before[orders] :]) == on_both_days("extract", "transform")
    assert sorted(airflow.executed(totals)[before[totals] :]) == on_both_days("add")
    loops.follow_links()
    assert not list(loops.deployment.findings.unresolved().filter(dag__name__in=before))


def test_pause_resume_cancel_and_repair_what_is_stranded(airflow, loops, way):
    dag = f"stranded_{way}"
    airflow.client.set_dag_paused(dag, True)
    backfill = loops.launch(dag=dag, **TWO_DAYS)
    for control in ("pause", "resume", "cancel"):
        action = loops.finish(loops.control(backfill, control))
        assert action.state == "done", action.message
    loops.run_to(backfill, "cancelled")
    airflow.client.clear(dag, airflow.client.runs(dag, day(2), day(2))[0].run_id)
    airflow.unpause(dag)
    stranded = backfill.findings.unresolved().filter(kind="stranded_runs")
    loops.until("the finding", stranded.exists)

    repair = loops.finish(repairs.request_repair(stranded.get(), user="admin"))

    assert repair.state == "done", repair.message
    loops.until("the run", lambda: [run.state for run in airflow.client.runs(dag)] == ["failed", "success"])
    loops.until("the cure", lambda: not stranded.exists())
