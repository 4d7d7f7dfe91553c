"""Watch-only, and removal, stop the very next write, whatever loop is at work."""

import pytest

from backfills.models import Action, Deployment
from scheduler.access import client_of
from scheduler.airflow.api.rest import ApiError
from scheduler.loops import prune
from tests.support.fake_airflow import day
from tests.support.rig import outcomes

pytestmark = pytest.mark.both_databases


def watch_only(is_on=True):
    Deployment.objects.update(is_watch_only=is_on)


def test_marking_stops_at_the_next_run(fake):
    action = fake.request_launch(mode="mark_success", to_date="2025-02-09")
    fake.airflow.fail("PATCH /dags/orders/dagRuns/", after=watch_only)

    fake.finish(action)

    assert len(fake.airflow.in_state("success")) == 1
    assert action.state == "failed" and "watch-only" in action.message and "left paused" in action.message


@pytest.mark.parametrize("reprocess", ["none", "completed"])
def test_an_ordered_backfill_is_held_and_goes_on_by_itself(fake, reprocess):
    if reprocess == "completed":
        for number in range(1, 6):
            fake.airflow.add_run(day(number))
    backfill = fake.launch(mode="ordered", max_active_runs="1", reprocess=reprocess)
    fake.airflow.schedule()
    sent = len(fake.airflow.writes)
    # After the loop has loaded the deployment, and before it releases the second date.
    fake.airflow.fail("GET /dags/orders/dagRuns/", after=watch_only)

    for _ in range(3):
        fake.turn()

    backfill.refresh_from_db()
    assert len(fake.airflow.writes) == sent == 1
    assert "watch-only" in backfill.release_error and not backfill.halt_reason
    assert list(backfill.runs.filter(ordinal=2).values_list("stage", "sent_at")) == [("", None)]

    watch_only(False)
    fake.run_to(backfill, "success")
    assert outcomes(backfill) == ["success"] * 5 and len(fake.airflow.writes) == 5


def test_a_refused_creation_is_not_taken_for_one_whose_answer_was_lost(fake):
    action = fake.request_launch()
    fake.airflow.fail("POST /backfills$", before=401)
    fake.airflow.fail("POST /auth/token", after=watch_only)

    fake.work()

    action.refresh_from_db()
    assert fake.airflow.writes == [] and "watch-only" in action.message and "creation" not in action.memory
    watch_only(False)
    assert fake.finish(action).state == "done" and len(fake.airflow.backfills) == 1


@pytest.mark.parametrize("few_rows", [0, 2000])
def test_a_removal_stops_the_next_write(fake, monkeypatch, few_rows):
    monkeypatch.setattr(prune, "FEW_ROWS", few_rows)
    fake.airflow.add_run(day(90))
    fake.sync()
    fake.request_launch(mode="mark_success", to_date="2025-02-09")
    fake.airflow.fail("PATCH /dags/orders/dagRuns/", after=lambda: prune.remove(fake.deployment))

    fake.work()

    assert len(fake.airflow.in_state("queued")) == 39
    assert not Action.objects.filter(finished_at=None).exists()


def test_no_write_goes_to_an_address_that_has_been_left(fake):
    with client_of(fake.deployment) as client:
        Deployment.objects.update(api_url="http://127.0.0.1:1/moved")
        with pytest.raises(ApiError, match="address of production has changed"):
            client.set_dag_paused("orders", True)

    assert fake.airflow.writes == []
