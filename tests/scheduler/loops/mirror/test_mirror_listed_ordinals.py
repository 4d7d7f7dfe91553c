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
