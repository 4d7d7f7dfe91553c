"""From Airflow 3.4 on, the API lists a backfill's ordinals, and they are not inferred."""

import pytest

from backfills.progress.blind_spots import blind_spots
from scheduler.airflow.api.client import CreateBackfill
from tests.support.fake_airflow import FakeAirflow, day
from tests.support.watching_by_api import ByApi


@pytest.fixture
def by_api(db, monkeypatch):
    airflow = FakeAirflow()
    airflow.version = "3.4.0"
    return ByApi(monkeypatch, airflow)


def test_order_and_skips_that_no_run_shows(by_api, client_as):
    for number in (1, 3):
        by_api.airflow.add_run(day(number))
    made = by_api.airflow.create_backfill(CreateBackfill("orders", day(1), day(3), "none", is_reversed=True).body())
    by_api.sync()

    assert by_api.places(made, "logical_date", "outcome", "skip_reason") == [
        (day(3), "skipped", "already exists"),
        (day(2), "queued", ""),
        (day(1), "skipped", "already exists"),
    ]
    mirrored = by_api.mirrored(made)
    assert (mirrored.order_source, mirrored.is_reversed) == ("airflow", True)
    page = client_as("viewer").get(f"/backfills/{mirrored.pk}/").text
    assert "Not checked: missing runs" in page and "Order inferred" not in page


def test_runs_that_were_deleted_or_taken_over(by_api):
    first = by_api.create(1, 3)
    by_api.run_all()
    del by_api.airflow.runs[by_api.airflow.run_on(day(1)).run_id]
    second = by_api.create(3, 3, "completed")
    by_api.sync()

    assert by_api.places(first, "outcome") == ["deleted", "success", "taken_over"]
    assert by_api.places(second, "outcome") == ["queued"]


def test_our_own_plan_tells_whether_runs_are_missing(by_api):
    backfill = by_api.launch(dag="orders", from_date="2025-01-01", to_date="2025-01-03")
    by_api.sync()
    backfill.refresh_from_db()

    assert (backfill.order_source, backfill.expectation.runs, blind_spots(backfill)) == ("airflow", 3, {})


def test_an_ordered_plan_warns_of_a_draining_dag(fake):
    fake.airflow.dag["scheduling_state"] = "draining"

    def warnings(mode):
        plan = fake.plan(mode=mode)
        return {issue.code for issue in plan.warning_remarks}

    assert "dag_draining" in warnings("ordered") - warnings("native")


@pytest.mark.parametrize("status", [403, 404])
def test_where_that_route_is_refused_they_are_inferred(by_api, status):
    by_api.airflow.refused = {"/dag_runs$": status}
    made = by_api.create(1, 3)
    by_api.sync()
    assert by_api.places(made, "outcome") == ["queued"] * 3 and by_api.mirrored(made).order_source != "airflow"


def test_a_refusal_of_tasks_is_not_taken_for_one_of_the_log(by_api):
    run = by_api.airflow.add_run(day(1), "failed")
    by_api.airflow.record("state mismatch", run, task_id="load", try_number=1, task_instance_id="1")
    by_api.airflow.refused = {"taskInstances": 403}
    by_api.step()
    assert by_api.deployment.events.count() == 1 and not by_api.deployment.is_log_forbidden


def test_a_field_that_a_newer_release_lacks_is_named_and_the_rest_goes_on(by_api, monkeypatch):
    made, page = by_api.create(1, 3), by_api.airflow._page
    by_api.airflow.schedule()
    tasks = [{"dag_run_id": by_api.airflow.run_on(day(1)).run_id, "task_id": "load", "start_date": None}]
    monkeypatch.setattr(
        by_api.airflow, "_page", lambda key, rows, query: page(key, tasks if key == "task_instances" else rows, query)
    )
    by_api.step()

    assert by_api.places(made, "outcome") == ["running", "queued", "queued"] and by_api.deployment.error == ""
    assert "the tasks of orders. An answer of Airflow's API has no field “map_index”" in by_api.deployment.unread_note
