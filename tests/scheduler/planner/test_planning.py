from datetime import UTC, datetime

import httpx
import pytest

from backfills.models import Deployment
from backfills.planning.timetable import Timetable
from scheduler.airflow.db import definitions
from tests.support.fake_airflow import day

DEPENDS_ON_PAST = [{"task_id": "load", "depends_on_past": True}]
LAGGING = {"catchup": True, "next_dagrun_logical_date": day(-20)}


def arrange(fake, dag=None, tasks=None, runs=(), version=None):
    fake.airflow.dag |= dag or {}
    fake.airflow.tasks = tasks or fake.airflow.tasks
    fake.airflow.version = version or fake.airflow.version
    for number, state in enumerate(runs, start=1):
        if state:
            fake.airflow.add_run(day(number), state)
    fake.sync()


def test_the_plan_says_what_happens_to_each_date_and_how_long_it_takes(fake):
    arrange(fake, runs=["success", "failed", "running"], tasks=[{"task_id": "a"}, {"task_id": "b"}])
    run = fake.airflow.run_on(day(1))
    run.start_date, run.end_date = day(1), day(1).replace(second=59)
    fake.sync()
    fake.deployment.dags.get().runs.filter(state="success").update(start_date=run.start_date, end_date=run.end_date)

    plan = fake.plan(reprocess="failed", direction="reverse", max_active_runs="2", to_date="5 Jan 2025")

    assert [(run.period.date.day, run.label) for run in plan.runs] == [
        (5, "create"),
        (4, "create"),
        (3, "skip (already running)"),
        (2, "re-run (had failed)"),
        (1, "skip (already succeeded)"),
    ]
    assert (plan.range_end, plan.task_total, plan.seconds) == (day(5), 6, 120)
    assert fake.airflow.writes == []


@pytest.mark.parametrize(
    ("airflow", "typed", "field", "told"),
    [
        (
            {},
            {"from_date": "2025-02-01"},
            "from_date",
            "From (2025-02-01 00:00 UTC) is after to (2025-01-05 23:59 UTC)",
        ),
        ({}, {"from_date": "2999-01-01", "to_date": "2999-01-02"}, "from_date", "in the future"),
        ({}, {"from_date": "2025-01-01 01:00", "to_date": "2025-01-01 02:00"}, "from_date", "no finished period"),
        ({"runs": ["success"] * 5}, {}, "reprocess", "Set reprocess to completed"),
        ({}, {"dag": "order"}, "dag", "Did you mean orders?"),
        ({}, {"dag": "~"}, "dag", "has no DAG ~"),
        ({"dag": {"is_stale": True}}, {}, "dag", "is stale"),
        ({"dag": {"timetable_summary": "None"}}, {}, "dag", "no periodic schedule"),
        ({"dag": {"allowed_run_types": ["manual"]}}, {}, "dag", "does not allow backfill runs"),
        ({"tasks": DEPENDS_ON_PAST}, {"direction": "reverse", "reprocess": "failed"}, "direction", "Choose forward"),
        ({"tasks": DEPENDS_ON_PAST}, {}, "reprocess", "Choose failed"),
        (
            {"dag": {"params": {"n": {"value": 1, "schema": {"type": "integer"}}}}},
            {"conf": '{"n": "x"}'},
            "conf",
            "Param n",
        ),
        ({"dag": {"params": {"n": {"value": 1, "schema": {"enum": [1]}}}}}, {"conf": '{"n": 2}'}, "conf", "not one of"),
        ({}, {"max_active_runs": "0"}, "max_active_runs", "no run would ever start"),
        ({"version": "3.0.6"}, {"run_on_latest": "yes"}, "run_on_latest", "Airflow 3.0 cannot"),
        ({}, {"dates": "2025-01-01"}, "dates", "Only an ordered backfill"),
        ({}, {"mode": "ordered", "dates": "2025-01-01, 2025-01-02 12:00"}, "dates", "at 2025-01-02 12:00 UTC"),
        ({"dag": {"allowed_run_types": ["backfill"]}}, {"mode": "ordered"}, "dag", "does not allow manual runs"),
        ({"dag": {"start_date": day(3)}}, {"mode": "ordered"}, "from_date", "2 dates"),
        ({"tasks": [{"task_id": "old", "end_date": day(4)}]}, {"mode": "ordered"}, "from_date", "task old"),
        ({"dag": LAGGING}, {"mode": "ordered", "to_date": "2025-01-20"}, "mode", "would stall"),
        (
            {"dag": {"catchup": True}, "tasks": DEPENDS_ON_PAST},
            {"mode": "ordered", "reprocess": "failed"},
            "mode",
            "ignores",
        ),
        ({"dag": {"timetable_partitioned": True}}, {"mode": "ordered"}, "mode", "partitions"),
        ({"dag": LAGGING}, {"mode": "mark_success"}, "from_date", "would never run"),
        (
            {"tasks": [{"task_id": "t", "trigger_rule": "all_done_setup_success"}]},
            {"mode": "mark_success"},
            "mode",
            "teardown",
        ),
    ],
)
def test_blockers(fake, airflow, typed, field, told):
    arrange(fake, **airflow)

    (blocker,) = fake.blockers(**typed)

    assert blocker.field == field and told in blocker.text
    assert fake.airflow.writes == []


@pytest.mark.parametrize(
    ("airflow", "typed", "told"),
    [
        ({"dag": {"is_paused": True}}, {}, "is paused"),
        ({"dag": {"end_date": day(4)}}, {}, "1 date (2025-01-05 00:00 UTC) outside the DAG's own range"),
        ({"dag": LAGGING}, {}, "Start from 2024-12-11 00:00 UTC"),
        ({"runs": ["success"]}, {"reprocess": "completed"}, "overwritten on 1 date"),
        (
            {"runs": ["failed"], "version": "3.2.1"},
            {"reprocess": "failed", "conf": '{"a": 1}'},
            "Airflow 3.2.1 ignores",
        ),
        ({"runs": ["failed"]}, {"mode": "ordered", "reprocess": "failed", "conf": '{"a": 1}'}, "cannot change conf"),
        ({"dag": {"params": {"region": "eu"}}}, {"conf": '{"regoin": 1}'}, "no param regoin"),
        (
            {"tasks": [{"task_id": "t", "class_ref": {"class_name": "LatestOnlyOperator"}}]},
            {"mode": "ordered"},
            "old dates",
        ),
        ({"dag": {"max_active_runs": 3}}, {"mode": "ordered"}, "At most 2 will run at once"),
        ({"dag": {"max_active_runs": 1}}, {"mode": "ordered"}, "scheduled runs may start late"),
        ({}, {"mode": "mark_success"}, "will be paused"),
        ({}, {"from_date": "2011-01-01"}, "closes the backfill early"),
    ],
)
def test_warnings(fake, airflow, typed, told):
    arrange(fake, **airflow)

    plan = fake.plan(**typed)

    (warning,) = plan.warning_remarks
    assert told in warning.text and plan.state == "ready"


def test_a_plain_request_has_no_warning(fake):
    arrange(fake, runs=["failed"])
    assert fake.plan(reprocess="failed", conf='{"a": 1}').warnings == []


def test_downstream_dags_are_named(fake):
    fake.airflow.assets = [{"producing_tasks": [{"dag_id": "orders"}], "scheduled_dags": [{"dag_id": "report"}]}]
    assert fake.plan().warning_remarks[0].text.endswith("can trigger report.")


def test_too_many_runs_are_refused_before_airflow_lists_them(fake, monkeypatch):
    monkeypatch.setattr(definitions, "_timetable", lambda stored: Timetable(cron="* * * * *"))
    fake.airflow.fail("dry_run", before=AssertionError("asked"))

    (blocker,) = fake.blockers(from_date="2024-01-01", to_date="2024-12-31")

    assert "about 527,040 runs" in blocker.text


@pytest.mark.parametrize("mode", ["native", "ordered"])
def test_an_open_backfill_is_linked_to(fake, mode):
    fake.failing = None
    running = fake.launch(mode=mode)

    (blocker,) = fake.blockers(from_date="2024-01-01", to_date="2024-01-02")

    assert (blocker.code, blocker.backfill_pk) == ("open_backfill", running.pk)


def test_an_ordered_backfill_does_not_clear_a_cancelled_ones_runs(fake):
    fake.failing = None
    fake.launch()
    fake.airflow.control(1, "cancel")
    fake.sync()

    assert [each.code for each in fake.blockers(mode="ordered", reprocess="failed")] == ["cancelled_backfill_runs"]


def test_intervals_are_never_guessed(fake, monkeypatch):
    monkeypatch.setattr(definitions, "_timetable", lambda stored: None)
    assert "cannot work out" in fake.blockers(mode="ordered")[0].text
    assert len(fake.plan().runs) == 5

    monkeypatch.setattr(definitions, "_timetable", lambda stored: Timetable(cron="0 1 * * *"))
    assert "differ from ours" in fake.blockers(mode="ordered")[0].text

    fake.database.sql("DROP TABLE serialized_dag")
    assert "no next run" in fake.blockers(mode="ordered")[0].text


@pytest.mark.parametrize(("fields", "told"), [({"is_watch_only": True}, "watch-only"), ({"api_url": ""}, "no API")])
def test_a_deployment_that_takes_no_writes(fake, fields, told):
    Deployment.objects.update(**fields)
    fake.deployment.refresh_from_db()
    assert told in fake.blockers()[0].text


def test_an_unreachable_api_blocks_the_plan_with_its_cause(fake):
    fake.airflow.fail("details", before=httpx.ConnectError("refused"))
    assert "Cannot reach" in fake.blockers()[0].text


@pytest.mark.parametrize("cron", ["*/5 * * * *", "0 9-17 * * 1-5", "* * 1 * *"])
def test_the_rough_count_is_within_a_day_of_the_true_one(cron):
    timetable, first, last = Timetable(cron), day(1), day(60)
    exact = len(list(timetable.intervals(first, last, datetime.now(UTC))))
    assert abs(timetable.roughly_count(first, last) - exact) <= (1440 if cron[0:2] == "* " else 10)


@pytest.mark.parametrize(("version", "is_risky"), [("3.1.8", True), ("3.3.2", False)])
def test_older_releases_may_close_a_much_smaller_backfill_early(fake, version, is_risky):
    fake.airflow.version = version
    risk = fake.plan(from_date="2023-01-01", to_date="2024-12-31").risk
    assert risk.startswith("Creating 731 runs takes a while, during which Airflow before 3.3") == bool(risk) == is_risky


GATED = [
    {"task_id": "gate", "class_ref": {"class_name": "LatestOnlyOperator"}, "downstream_task_ids": ["load"]},
    {"task_id": "load"},
]


@pytest.mark.parametrize(
    ("tasks", "typed", "told"),
    [
        ([{"task_id": "load", "pool": "warehouse"}], {}, "Pool warehouse does not exist"),
        ([{"task_id": "load", "pool_slots": 200.0}], {}, "needs 200 slots of pool default_pool, which has 128"),
        (GATED, {}, "will skip load on every date but the latest"),
        (GATED, {"mode": "ordered", "reprocess": "failed"}, "will skip load on 1 date"),
    ],
)
def test_what_is_knowable_of_its_tasks_is_a_warning(fake, tasks, typed, told):
    fake.airflow.tasks = tasks
    fake.airflow.add_run(day(2), "failed")
    assert any(told in each.text for each in fake.plan(**typed).warning_remarks)


def test_pools_that_may_not_be_read_are_not_called_missing(fake):
    fake.airflow.tasks, fake.airflow.refused = [{"task_id": "load", "pool": "warehouse"}], {"/pools": 403}
    fake.database.sql("DROP TABLE slot_pool")
    assert fake.plan().warnings == []
