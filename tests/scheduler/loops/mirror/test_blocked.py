"""A wait that needs a person becomes a finding, and stops being one."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from backfills.models import Backfill, Deployment, Inquiry
from backfills.models.inquiry import Answer
from backfills.progress.verdict import standing_of
from scheduler import leases
from scheduler.access import database_of
from scheduler.loops.mirror.waits import explain_waits
from tests.support.fake_airflow import day
from tests.support.pages import page, words
from tests.support.tasking import Tasking

pytestmark = pytest.mark.both_databases

GRAPH = {"load": ["publish"], "publish": []}
IDLE = {"load": None, "publish": None}


@pytest.fixture
def stuck(fake):
    """A function that leaves a backfill's runs as given, as they have been for three minutes."""
    fake.database.insert("job", job_type="SchedulerJob", state="running", latest_heartbeat=timezone.now())
    fake.database.insert("slot_pool", pool="default_pool", slots=128, include_deferred=False)

    def leave(*runs, options=None):
        tasks = Tasking(fake, GRAPH, {"load": options or {}})
        with time_machine.travel(timezone.now() - timedelta(minutes=3)):
            backfill = fake.launch(max_active_runs="1", reprocess="failed")
            for number, arguments in enumerate(runs, start=1):
                tasks.run(number, **arguments)
        for run in fake.airflow.runs.values():
            run.last_scheduling_decision = timezone.now()
        return tasks.synced(backfill)

    return leave


def cause(backfill):
    return backfill.findings.unresolved().filter(kind="blocked").values_list("facts__cause", flat=True).first()


def scheduled(**columns):
    since = timezone.now() - timedelta(minutes=2)
    return {"state": "running", "load": {"state": "scheduled", "scheduled_dttm": since, **columns}, "publish": None}


@pytest.mark.parametrize("way_out", ["pool", "pause", "cancel"])
def test_it_opens_and_resolves(fake, stuck, way_out):
    backfill = stuck(scheduled(pool="warehouse"))
    assert cause(backfill) == backfill.wait.cause == "pool_missing"

    if way_out == "pool":
        fake.database.insert("slot_pool", pool="warehouse", slots=1, include_deferred=False)
        fake.database.update("task_instance", {"task_id": "load"}, state="running")
    else:
        fake.airflow.control(1, way_out)
    if way_out == "cancel":
        fake.airflow.end(*fake.airflow.in_state("running"), "failed")
    fake.sync()

    assert cause(backfill) is None


def test_the_page_and_the_command_each_give_the_cause_once_with_its_remedy(stuck, admin_client):
    backfill = stuck(scheduled(pool="warehouse"))

    text = words(page(admin_client, f"/backfills/{backfill.pk}/"))
    assert "Running held up" in text
    for told in (text, " ".join(standing_of(backfill).lines)):
        assert told.count("which does not exist") == told.count("Create pool warehouse") == 1


def test_data_that_is_behind_resolves_nothing(fake, stuck):
    backfill = stuck(scheduled(pool="warehouse"))
    Backfill.objects.all().ask_for_read()

    with leases.claim(Deployment.objects.all(), fake.deployment.pk) as lease, database_of(fake.deployment) as database:
        explain_waits(fake.deployment, lease, database)

    assert cause(backfill) == "pool_missing"


@pytest.mark.parametrize(
    ("first", "options", "sentence"),
    [
        ({"load": "failed"}, {}, "has depends_on_past, and waits for 1 January, where it failed."),
        ({"load": []}, {}, "has depends_on_past, and waits for 1 January, which does not have that task."),
        (
            {"publish": "failed"},
            {"wait_for_downstream": True},
            "has wait_for_downstream, and waits for task publish of 1 January, where it failed.",
        ),
    ],
)
def test_a_predecessor_that_will_never_do(stuck, first, options, sentence):
    backfill = stuck(
        {"state": "failed", **first}, {"state": "running", **IDLE}, options={"depends_on_past": True} | options
    )
    assert (cause(backfill), backfill.wait.sentence) == ("depends_on_past", f"Task load of 2 January {sentence}")


def test_what_stored_facts_do_not_tell_is_asked_of_airflow_once_and_quoted(fake, stuck):
    backfill = stuck({"state": "running", **IDLE})
    fake.sync()
    inquiry = Inquiry.objects.get()
    assert (backfill.wait.cause, inquiry.topic, inquiry.task_id) == ("not_scheduled", "dependencies", "load")

    answer = Answer(lines=["The logical date is after the task's end date."]).to_stored()
    Inquiry.objects.update(is_due=False, answered_at=timezone.now(), stored_answer=answer)
    fake.sync()

    assert Backfill.objects.get().wait.sentence.endswith("Airflow says: The logical date is after the task's end date.")
    assert not Inquiry.objects.get().is_due


@pytest.mark.parametrize(("owner", "found"), [("scheduler", "paused_by_airflow"), ("ada", None)])
def test_only_airflows_own_pause_is_a_finding(fake, stuck, owner, found):
    backfill = stuck({"state": "failed", "load": "failed"})
    fake.airflow.dag["is_paused"] = True
    fake.database.log("paused", dag_id="orders", owner=owner, extra="[('is_paused', True)]")
    fake.sync()
    assert cause(backfill) == found


def test_a_stale_dag_is_a_finding_only_once_it_has_been_seen_for_a_minute(fake, stuck):
    backfill = stuck({"state": "running", "load": "running"})
    fake.airflow.dag["is_stale"] = True
    fake.sync()
    stored = Backfill.objects.get().stored_wait
    assert (stored["cause"], cause(backfill)) == ("dag_stale", None)

    Backfill.objects.update(stored_wait=stored | {"seen_at": (timezone.now() - timedelta(seconds=61)).isoformat()})
    fake.sync()

    assert cause(backfill) == "dag_stale"


def test_a_sensor_is_not_blocked_by_a_date_that_an_ordered_backfill_has_yet_to_release(fake, stuck):
    waiting = {"state": "up_for_reschedule", "operator": "ExternalTaskSensor", "queued_dttm": timezone.now()}
    options = {"task_type": "ExternalTaskSensor", "external_dag_id": "staging"}
    backfill = stuck({"state": "running", "load": waiting, "publish": None}, options=options)
    assert cause(backfill) == "upstream_missing"

    times = {"from_date": day(1), "to_date": day(1), "created_at": timezone.now(), "status": "cancelled"}
    staging = fake.deployment.dags.create(name="staging")
    cure = fake.deployment.backfills.create(dag=staging, is_ordered=True, max_active_runs=1, **times)
    cure.runs.create(ordinal=1, logical_date=day(1), outcome="waiting")
    fake.sync()

    assert cause(backfill) is None
