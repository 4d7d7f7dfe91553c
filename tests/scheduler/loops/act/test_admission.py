"""Nothing starts runs on a DAG that an ordered backfill has, and a person hears if what was sent will not start."""

import pytest

from backfills import actions, repairs
from backfills.errors import PlainError
from backfills.models import Action, Finding
from tests.support.fake_airflow import day
from tests.support.pages import page, words


@pytest.fixture
def failed(fake):
    """A native backfill that has ended, with 4 January failed."""
    fake.failing = (day(4),)
    backfill = fake.run_to(fake.launch(), "failed")
    fake.failing, fake.airflow.started = (), []
    return backfill


def test_a_native_retry_is_refused_while_an_ordered_backfill_is_open(fake, failed):
    ordered = fake.launch(mode="ordered", max_active_runs="1", reprocess="completed")

    with pytest.raises(PlainError, match=f"Backfill {ordered.number} of this DAG is still open"):
        fake.control(failed, "retry")

    fake.run_to(ordered, "success")
    assert [date.day for date in fake.airflow.started] == [1, 2, 3, 4, 5]


def test_a_native_retry_is_refused_while_an_ordered_launch_waits_for_a_worker(fake, failed):
    fake.request_launch(mode="ordered", reprocess="completed")
    with pytest.raises(PlainError, match="Another launch of orders is under way"):
        fake.control(failed, "retry")


def test_an_ordered_launch_is_refused_while_a_retry_waits_for_a_worker(fake, failed):
    plan = fake.plan(mode="ordered", reprocess="completed")
    fake.control(failed, "retry")
    with pytest.raises(PlainError, match="Another retry of orders is under way"):
        actions.launch(plan, user="admin")


def test_a_retry_that_was_accepted_earlier_waits_for_the_ordered_backfill(fake, failed):
    ordered = fake.launch(mode="ordered", max_active_runs="1", reprocess="completed")
    retry = failed.actions.create(deployment=failed.deployment, dag=failed.dag, kind="retry", created_by="admin")

    fake.run_to(ordered, "success")

    assert fake.finish(retry).state == "done"
    assert [date.day for date in fake.airflow.started] == [1, 2, 3, 4, 5]


def test_a_repair_is_refused_while_an_ordered_backfill_is_open(fake):
    fake.failing = None
    fake.launch()
    fake.airflow.control(1, "cancel")
    fake.airflow.clear(fake.airflow.run_on(day(1)))
    fake.sync()
    fake.launch(mode="ordered", from_date="2025-02-01", to_date="2025-02-05")

    with pytest.raises(PlainError, match="is still open"):
        repairs.request_repair(Finding.objects.get(), user="admin")


def test_a_retry_on_a_paused_dag_says_that_nothing_runs(fake, failed, admin_client):
    fake.airflow.dag["is_paused"] = True
    fake.sync()
    url, told = f"/backfills/{failed.pk}/retry/", "DAG orders is paused, so nothing runs until it is unpaused"

    assert told in words(page(admin_client, url))
    assert told in admin_client.post(url, follow=True).text
    assert told in fake.finish(Action.objects.get(kind="retry")).message


def test_a_retry_of_a_paused_ordered_backfill_says_that_nothing_runs(fake, admin_client):
    fake.failing = (day(1),)
    backfill = fake.run_to(fake.launch(mode="ordered", max_active_runs="1"), "stopped")
    fake.finish(fake.control(backfill, "pause"))
    told = "The backfill is paused, so nothing runs until it is resumed."

    assert told in words(page(admin_client, f"/backfills/{backfill.pk}/retry/"))
    assert told in fake.finish(fake.control(backfill, "retry")).message


def test_an_orphan_that_cannot_be_cancelled_is_not_offered_for_cancelling(fake):
    dates = {"from_date": "2025-01-05T00:00Z", "to_date": "2025-01-01T00:00Z", "run_backwards": False}
    fake.airflow.create_backfill(dates | {"reprocess_behavior": "none", "max_active_runs": 1})
    fake.sync()

    (blocker,) = fake.blockers()

    assert blocker.text.endswith("a running scheduler closes it within 3 minutes.")
