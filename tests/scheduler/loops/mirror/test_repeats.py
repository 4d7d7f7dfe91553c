"""A backfill made in Airflow itself, on a DAG with a task that is marked "never re-run"."""

import pytest

from backfills import never_rerun
from backfills.models import Backfill, Finding
from tests.support.fake_airflow import day

pytestmark = pytest.mark.both_databases

ORDER = {"from_date": day(1).isoformat(), "to_date": day(4).isoformat(), "reprocess_behavior": "completed"}
ORDER |= {"max_active_runs": 1, "run_backwards": False}


@pytest.fixture
def rig(partly_notified):
    return partly_notified


def made_in_airflow(rig, reprocess="completed"):
    rig.airflow.create_backfill(ORDER | {"reprocess_behavior": reprocess})
    rig.sync()


def open_findings():
    return Finding.objects.unresolved().filter(kind="unwanted_rerun")


def test_it_warns_of_the_dates_still_to_come_and_offers_pause(rig, admin_client):
    rig.mark()
    made_in_airflow(rig)

    finding = open_findings().get()
    assert (finding.severity, finding.facts) == ("warning", {"ordinals": [1, 2], "task_ids": ["notify"]})
    assert "Pause the backfill</button>" in admin_client.get(f"/backfills/{finding.backfill_id}/").text
    rig.turn()
    rig.turn()
    assert open_findings().get().facts["ordinals"] == [2]
    rig.run_to(Backfill.objects.get(), "success")
    assert not open_findings().exists()


def test_it_follows_the_marks(rig):
    made_in_airflow(rig)
    assert not open_findings().exists()
    rig.mark()
    rig.sync()
    assert open_findings().exists()
    never_rerun.unmark(rig.deployment.dags.get(), "notify", user="ada")
    rig.sync()
    assert not open_findings().exists()


def test_an_action_that_waits_for_something_else_does_not_hide_it(rig):
    rig.mark()
    rig.deployment.actions.create(dag=rig.deployment.dags.get(), kind="retry", state="asking", due_at=None)
    made_in_airflow(rig)
    assert open_findings().exists()


def test_dates_on_which_it_never_succeeded_are_no_finding(rig):
    rig.mark()
    made_in_airflow(rig, "failed")
    assert not open_findings().exists()


def test_nor_is_a_backfill_that_was_launched_here_to_do_just_that(rig):
    rig.failing = None
    rig.sync()
    rig.mark()
    rig.launch(reprocess="completed", overrule_never_rerun="notify")
    rig.sync()
    assert rig.airflow.backfills and not Finding.objects.exists()


def test_a_backfill_that_is_first_seen_before_its_runs(rig):
    rig.mark()
    rig.airflow.create_backfill(ORDER)
    links, rig.airflow.links = rig.airflow.links, []
    rig.sync()
    rig.airflow.links = links
    rig.sync()
    assert open_findings().get().facts["ordinals"] == [1, 2]
