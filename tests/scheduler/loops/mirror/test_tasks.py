"""The mirror of tasks, and what is concluded from it."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from backfills import findings, repairs
from backfills.models import Backfill, ErrorSearch, TaskTry
from backfills.progress import failures, stored_tasks
from backfills.progress.time_spent import timing_of
from scheduler import checking
from scheduler.access import database_of
from scheduler.loops import errors
from scheduler.loops.act import repair_preview
from scheduler.loops.mirror import polling_policy
from tests.support.alerting import subscribe
from tests.support.fake_airflow import day
from tests.support.statements import statements
from tests.support.tasking import Tasking

pytestmark = pytest.mark.both_databases

HIDDEN = {"transform": "failed"}
MISMATCH = "It finished with state failed, but the task instance's state attribute is running. Learn more: x"


@pytest.fixture
def tasks(fake):
    return Tasking(fake)


def rows(backfill):
    return {name: row.rstrip() for name, row in stored_tasks.matrix_of(backfill).rows.items()}


def kinds(backfill):
    return sorted(backfill.findings.unresolved().values_list("kind", flat=True))


def checked(fake):
    with database_of(fake.deployment) as database:
        return checking.check(database, history=timedelta(days=1))


def log(tasks, event, run, **columns):
    tasks.database.log(event, dag_id="orders", run_id=run.run_id, task_id="transform", try_number=1, **columns)


@pytest.mark.parametrize("mode", ["native", "ordered"])
def test_a_hidden_failure(fake, tasks, mode):
    backfill = fake.launch(to_date="2025-01-02", mode=mode)
    for number, states in ((1, {}), (2, HIDDEN)):
        fake.work()
        tasks.run(number, **states)
        fake.turn()
    backfill = tasks.synced(fake.run_to(backfill, "success"))

    assert rows(backfill) == {"extract": "ss", "transform": "sf", "tidy": "ss"}
    assert backfill.findings.get().facts == {"ordinals": [2], "task_ids": ["transform"]}
    assert (backfill.status, backfill.status_label) == ("success", "Hidden failures")


def test_check_finds_the_same_and_stores_nothing(fake, tasks):
    stored = tasks.finished({}, HIDDEN).findings.get().as_json()
    assert checked(fake) == [stored | {"id": None}]


def test_the_repair_clears_the_failed_instances_and_names_what_follows(tasks):
    mapped = [{"state": "success", "map_index": 0}, {"state": "failed", "map_index": 1}]
    backfill = tasks.finished({}, {"transform": mapped})

    preview = repair_preview.preview(backfill.findings.get())

    assert len(preview.calls) == 1 and '"task_ids": [["transform", 1]]' in preview.calls[0]
    assert '"run_on_latest_version": true' in preview.calls[0]
    assert "Downstream of transform: tidy." in preview.notes
    assert backfill.task_columns.get(ordinal=2).cells["transform"][:5] == ("f", 1, 1, 2, 1)


def test_no_repair_is_offered_that_would_strand_a_run(tasks):
    backfill = tasks.finished(HIDDEN)
    tasks.airflow.backfills[0].is_paused = True
    assert "would not start" in repairs.refusal(tasks.synced(backfill).findings.get())


def test_a_mark_ends_the_finding_and_the_error_line_stays(tasks):
    backfill = tasks.finished(HIDDEN)
    TaskTry.objects.update(error="KeyError: 'CHF'")

    tasks.database.update("task_instance", {"task_id": "transform"}, state="success")
    log(tasks, "patch_task_instance", tasks.airflow.run_on(day(1)))
    backfill = tasks.synced(backfill)

    assert (kinds(backfill), backfill.status_label) == ([], "Succeeded")
    assert failures.retried_groups(backfill) == [("transform", "KeyError: 'CHF'", [1])]
    assert failures.retries(backfill).real == 0


def test_an_error_line_is_asked_for_at_the_failure_and_outlives_the_retry(fake, tasks):
    backfill = tasks.finished({"state": "failed", **HIDDEN})
    with time_machine.travel(timezone.now() + timedelta(minutes=1)):
        assert errors.catch_up(fake.deployment)
    assert TaskTry.objects.get().error == "Its log is gone" and not ErrorSearch.objects.exists()

    run = tasks.airflow.clear(tasks.airflow.run_on(day(1)))
    tasks.run(1, transform={"state": "success", "try_number": 2})
    tasks.earlier_try(run, "transform")
    log(tasks, "clear_dag_run", run)
    tasks.synced(backfill)

    assert list(TaskTry.objects.order_by("try_number").values_list("error", flat=True)) == ["Its log is gone", ""]


def test_a_log_that_is_not_there_yet_is_read_again(fake, tasks):
    tasks.finished({"state": "failed", **HIDDEN})
    errors.catch_up(fake.deployment)
    assert TaskTry.objects.get().error == "" and ErrorSearch.objects.get().due_at > timezone.now()


def test_a_later_backfill_ends_the_finding_but_does_not_rewrite_the_first(fake, tasks):
    first = tasks.finished(HIDDEN)
    second = tasks.finished({}, reprocess="completed")
    first = tasks.synced(first)

    assert (rows(first)["transform"], rows(second)["transform"]) == ("f", "s")
    assert (kinds(first), first.status_label, second.status_label) == ([], "Hidden failures", "Succeeded")


def test_acknowledged_as_meant_it_stays_closed_until_another_task_fails(fake, tasks):
    backfill = fake.launch(to_date="2025-01-03")
    tasks.run(1, **HIDDEN)
    findings.acknowledge(tasks.synced(backfill).findings.get(), user="ada", now=timezone.now())
    tasks.run(2, **HIDDEN)
    assert kinds(tasks.synced(backfill)) == []
    tasks.run(3, extract="failed")
    assert kinds(tasks.synced(backfill)) == ["hidden_failure"]


@pytest.mark.parametrize(("usually", "found"), [("success", ["nothing_ran"]), ("skipped", [])])
def test_skips_are_compared_with_the_scheduled_runs(fake, tasks, usually, found):
    for number in range(20, 24):
        tasks.run(number, transform=usually)
    backfill = tasks.finished(*[{"transform": "skipped"}] * 3)

    assert kinds(backfill) == [each["kind"] for each in checked(fake)] == found


@pytest.mark.parametrize(
    ("event", "extra", "told", "label"),
    [
        ("heartbeat timeout", "", "Lost heartbeat", None),
        ("stuck in queued tries exceeded", "", "Stuck in queued", None),
        ("state mismatch", MISMATCH, failures.MISMATCH, "State mismatch"),
        (
            "state mismatch",
            f"{MISMATCH} Extra info: OOMKilled",
            "Its executor reported: OOMKilled",
            "Failed by its executor",
        ),
    ],
)
def test_a_death_is_named_as_what_it_is(tasks, event, extra, told, label):
    backfill = tasks.finished({"state": "failed", **HIDDEN})
    log(tasks, event, tasks.airflow.run_on(day(1)), extra=extra)

    (group,) = failures.groups(tasks.synced(backfill))

    assert group.error.startswith(told)
    assert [each.kind_label for each in backfill.findings.all()] == [label] * bool(label)


def test_a_mismatch_that_follows_a_lost_heartbeat_blames_no_bookkeeping(fake, tasks):
    backfill = tasks.finished({"state": "failed", **HIDDEN})
    for event, extra in (("heartbeat timeout", ""), ("state mismatch", MISMATCH)):
        log(tasks, event, tasks.airflow.run_on(day(1)), extra=extra)

    summary = tasks.synced(backfill).findings.get().summary

    assert summary == checked(fake)[0]["summary"] and "stopped sending heartbeats" in summary


@pytest.mark.parametrize(("timeout", "told"), [(40, " of 40 s"), (3600, "")])
def test_a_timeout_is_named_even_after_it_was_raised(fake, timeout, told):
    tasks = Tasking(fake, dagrun_timeout=timeout)
    at_work = {"state": "skipped", "start_date": timezone.now() + timedelta(seconds=30), "end_date": None}
    unreached = {"state": "skipped", "start_date": None, "end_date": None, "try_number": 0}
    backfill = tasks.finished({"state": "failed", "seconds": 41, "transform": at_work, "tidy": unreached})

    assert rows(backfill) == {"extract": "s", "transform": "T", "tidy": "t"}
    cause = f"The run passed the DAG's dagrun_timeout{told}, during this task"
    assert failures.groups(backfill) == [("transform", cause, [1])]


def test_where_the_time_went_counts_a_run_once_however_often_it_is_read(fake, tasks):
    backfill = fake.launch(to_date="2025-01-06")
    for number in range(1, 7):
        tasks.run(number, seconds=600 if number == 4 else 60)
    run = tasks.airflow.run_on(day(1))
    scheduled, queued, start, end = (run.start_date + timedelta(seconds=each) for each in (10, 17, 20, 31))
    times = {"scheduled_dttm": scheduled, "queued_dttm": queued, "start_date": start, "end_date": end}
    tasks.synced(backfill)
    tasks.database.update("task_instance", {"run_id": run.run_id, "task_id": "transform"}, try_number=2, **times)
    tasks.database.update("task_instance", {"task_id": "extract"}, operator="S3KeySensor")
    tasks.earlier_try(run, "transform")
    for each in tasks.airflow.runs.values():
        log(tasks, "patch_task_instance", each)

    matrix = stored_tasks.matrix_of(tasks.synced(backfill))

    assert matrix.spent["transform"] == pytest.approx((16_000, 0, 3000, 7000, 20_000), abs=5)
    assert matrix.spent["extract"] == pytest.approx((0, 6000, 0, 0, 0), abs=10)
    assert matrix.rows["transform"].rstrip() == "Rsssss"
    assert timing_of(matrix).longer == [4] and timing_of(matrix, [900] * 5).shorter == [1, 2, 3, 5, 6]


class TestTheBackground:
    @pytest.fixture
    def history(self, fake, tasks, monkeypatch, settings):
        """Two finished backfills that we have not seen yet. The newer just fits the setting."""
        for last in (3, 8):
            body = {"from_date": day(1).isoformat(), "to_date": day(last).isoformat(), "max_active_runs": 9}
            made = fake.airflow.create_backfill(body | {"reprocess_behavior": "none", "run_backwards": False})
            for run in fake.airflow.in_state("queued"):
                tasks.run(run.logical_date.day, **HIDDEN if run.logical_date.day in (2, 4) else {})
            made.completed_at = timezone.now()
        settings.BACKFILLWATCH_TASK_RUNS = 8
        monkeypatch.setattr(
            polling_policy, "BY_DATABASE", polling_policy.BY_DATABASE._replace(runs_with_tasks_per_cycle=2)
        )
        fake.sync()
        return Backfill.objects.order_by("airflow_id")

    def test_it_keeps_to_the_setting_and_the_rest_comes_on_demand(self, tasks, history, admin_client):
        older, newer = history
        assert (rows(newer)["transform"], kinds(newer), rows(older)) == ("   fssss", ["hidden_failure"], {})
        assert "tasks not checked yet" in admin_client.get(f"/backfills/{older.pk}/").text

        assert tasks.synced(older).status_label == "Hidden failures"

    def test_a_cycle_reads_no_task_of_a_run_that_is_over(self, fake, history):
        with statements() as sent:
            fake.sync()
        assert sent and not [each for each in sent if "FROM task_instance" in each]


class TestTheEndingMail:
    def test_it_tells_of_work_undone_and_carries_the_error(self, fake, post, tasks):
        subscribe(kinds=["backfill_ended"])
        tasks.finished(HIDDEN, note="The rates were wrong")
        assert post.run(seconds=31) == []  # Its log is still to be read.
        TaskTry.objects.update(error="KeyError: 'CHF'")
        errors.catch_up(fake.deployment)

        (mail,) = post.run(seconds=31)

        assert "ended: Hidden failures" in mail["Subject"]
        text = mail.get_body(["plain"]).get_content()
        assert "in task transform: KeyError: 'CHF'" in text and "The rates were wrong" in text

    def test_it_does_not_wait_for_ever(self, post, tasks):
        subscribe(kinds=["backfill_ended"])
        tasks.finished(HIDDEN)
        (mail,) = post.run(minutes=3)
        assert "Not all logs of failed tasks have been read" in mail.get_body(["plain"]).get_content()
