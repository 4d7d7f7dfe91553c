"""A wait that needs a person becomes a finding, and stops being one."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from backfills.models import Backfill, Deployment, Inquiry
from backfills.models.inquiry import Answer
from scheduler import leases
from scheduler.access import database_of
from scheduler.loops.mirror.waits import explain_waits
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
