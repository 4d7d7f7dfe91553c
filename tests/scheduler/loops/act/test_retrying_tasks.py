"""Where a retry or a repair starts, on which code, and what it leaves out."""

import math

import pytest

from backfills import actions, repairs
from backfills.detectors.facts import MismatchFacts
from backfills.errors import PlainError
from backfills.models import Action, Backfill
from backfills.models.action_json import RerunOptions
from scheduler.loops.act.repair_preview import preview
from tests.support.fake_airflow import Crash, day
from tests.support.fake_tasks import REPORT

FROM_FAILED = RerunOptions(start_from="failed_tasks")
both_kinds = pytest.mark.parametrize("mode", ["native", "ordered"])


def failed_at(rig, task_id, mode="native", **typed):
    rig.airflow.breaking = {f"{task_id}@1"}
    backfill = rig.run_to(rig.launch(mode=mode, to_date="2025-01-01", **typed), "failed", "success")
    rig.airflow.breaking, rig.airflow.executed = set(), []
    return backfill


def retried(rig, backfill, options=None):
    action = rig.finish(rig.control(backfill, "retry", options=options))
    rig.until("the end", lambda: not rig.airflow.in_state("queued") + rig.airflow.in_state("running"))
    rig.turn()
    return action


@both_kinds
@pytest.mark.parametrize(("options", "first"), [(None, 0), (FROM_FAILED, 2)])
def test_it_starts_from_the_first_task_unless_told(with_tasks, mode, options, first):
    rig = with_tasks(days=0)
    retried(rig, backfill := failed_at(rig, "load", mode), options)

    assert rig.airflow.executed == [f"{task_id}@1" for task_id in list(REPORT)[first:]]
    assert Backfill.objects.get(pk=backfill.pk).status == "success"


class TestARetryOfSeveralRuns:
    @pytest.fixture
    def rig(self, with_tasks, monkeypatch):
        monkeypatch.setattr("scheduler.loops.clearing.DAG_KEPT_SECONDS", math.inf)
        rig = with_tasks(days=0)
        rig.airflow.breaking = {"load@1", "load@2", "load@3"}
        rig.control(rig.run_to(rig.launch(to_date="2025-01-03"), "failed"), "retry", options=FROM_FAILED)
        return rig

    def test_it_reads_the_dag_once(self, rig):
        rig.airflow.requests.clear()
        rig.work()

        assert len(rig.airflow.in_state("queued")) == 3
        assert len([url for url in rig.airflow.requests if "/dags/orders/tasks" in url]) == 1

    def test_if_only_some_tasks_may_run_it_stops_at_one_that_was_just_added(self, rig):
        Backfill.objects.update(task_ids=["load", "notify"])
        rig.airflow.fail("clearTaskInstances$", after=lambda: rig.airflow.define(REPORT | {"charge": []}))
        rig.work()

        assert len(rig.airflow.in_state("queued")) == 1
        assert "charge has been added" in Action.objects.get(kind="retry").message


@both_kinds
def test_a_run_that_was_cut_off_has_no_failed_task_and_still_goes_on_from_there(with_tasks, mode):
    rig = with_tasks(days=0)
    rig.failing = None
    backfill = rig.launch(mode=mode, to_date="2025-01-01")
    rig.until("the run", lambda: rig.airflow.runs)
    rig.airflow.start(run := rig.airflow.run_on(day(1)))
    run.instances["extract"].state = "success"
    rig.airflow._mark(run, "failed")
    rig.failing = ()

    retried(rig, rig.run_to(backfill, "failed"), FROM_FAILED)
    assert rig.airflow.executed == ["transform@1", "load@1", "notify@1"]


@both_kinds
def test_a_run_with_nothing_undone_is_left_alone_with_the_reason(with_tasks, mode):
    rig = with_tasks(days=0)
    backfill = failed_at(rig, "notify", mode)
    rig.airflow.run_on(day(1)).instances["notify"].state = "success"

    action = retried(rig, backfill, FROM_FAILED)

    backfill.refresh_from_db()
    assert rig.airflow.executed == []
    assert "no task to start from" in action.message or "No task of its run has failed" in backfill.halt_reason


@both_kinds
@pytest.mark.parametrize(("on_latest", "version"), [(None, "old"), (False, "old"), (True, "new")])
def test_the_code_is_the_one_that_was_asked_for(with_tasks, mode, on_latest, version):
    rig = with_tasks(days=0, dag={"bundle_version": "old"})
    backfill = failed_at(rig, "load", mode)
    rig.airflow.dag["bundle_version"] = "new"

    retried(rig, backfill, RerunOptions(start_from="failed_tasks", run_on_latest=on_latest))
    assert backfill.task_columns.get().bundle_version == version


def test_3_0_is_not_told_the_version_and_cannot_keep_the_old_one(with_tasks):
    rig = with_tasks(days=1, version="3.0.6", by_api=True)
    backfill = failed_at(rig, "load", "ordered", reprocess="completed")
    with pytest.raises(PlainError, match="always re-runs on the DAG's latest"):
        rig.control(backfill, "retry", options=RerunOptions(run_on_latest=False))

    retried(rig, backfill, RerunOptions(start_from="failed_tasks", run_on_latest=True))
    assert rig.airflow.executed == ["load@1", "notify@1"]


def test_a_clear_of_tasks_is_not_repeated_after_a_crash(with_tasks):
    rig = with_tasks(days=0)
    backfill = failed_at(rig, "load")
    rig.airflow.fail("clearTaskInstances$", after=Crash())

    assert retried(rig, backfill, FROM_FAILED).message == "Sent 1 run to run again."
    assert rig.airflow.executed == ["load@1", "notify@1"]


def test_a_cancelled_backfill_cannot_start_from_the_failed_tasks_and_asks(with_tasks):
    rig = with_tasks(days=0, dag={"is_paused": True})
    backfill = rig.launch(to_date="2025-01-01")
    rig.airflow.control(backfill.airflow_id, "cancel")

    action = rig.finish(rig.control(rig.run_to(backfill, "cancelled"), "retry", options=FROM_FAILED))
    assert action.state == "asking" and action.message.endswith("Start from the first task?")
    actions.answer(action.pk, user="ada", go_on=True)
    assert rig.finish(action).state == "done"


class TestMarkedTasks:
    @pytest.fixture
    def rig(self, with_tasks):
        """It tells the customers first, and tidies whatever happens."""
        graph = {"notify": ["load"], "load": ["tidy"], "tidy": [], "other": []}
        return with_tasks(graph, days=0, tidy={"trigger_rule": "all_done"})

    @both_kinds
    @pytest.mark.parametrize("overruled", [[], ["notify"]])
    def test_a_retry_leaves_one_out_unless_overruled(self, rig, mode, overruled):
        backfill = failed_at(rig, "other", mode)
        rig.mark()

        action = retried(rig, backfill, RerunOptions(overruled=overruled))

        assert sorted(rig.airflow.executed) == sorted(f"{each}@1" for each in ("load", "other", "tidy", *overruled))
        assert ("admin overruled" in str(action.steps)) == bool(overruled)
        assert ("Left notify out on 1 date" in action.message) == (mode == "native" and not overruled)

    def test_a_native_retry_asks_before_it_lets_a_task_start_too_early(self, with_tasks):
        rig = with_tasks(days=0)
        backfill = failed_at(rig, "notify")
        rig.mark("transform")

        action = rig.finish(rig.control(backfill, "retry"))
        assert action.state == "asking" and "Task load, notify would start at once" in action.message
        actions.answer(action.pk, user="ada", go_on=True)
        assert rig.finish(action).state == "done" and rig.airflow.clears == [(1, ["extract", "load", "notify"])]

    def test_only_a_marked_task_can_be_overruled(self, rig):
        with pytest.raises(PlainError, match="nothing to overrule"):
            rig.control(failed_at(rig, "other"), "retry", options=RerunOptions(overruled=["load"]))

    def test_the_repair_of_a_hidden_failure_leaves_one_out(self, rig):
        finding = failed_at(rig, "load").findings.get(kind="hidden_failure")
        rig.mark("tidy")
        assert "tidy is marked “never re-run”" in preview(finding).notes[-1]

        action = rig.finish(repairs.request_repair(finding, user="admin"))

        rig.until("the cure", lambda: finding.refresh_from_db() or finding.repaired_at)
        assert rig.airflow.executed == ["load@1"] and "Left tidy out on 1 date" in action.message

    def test_so_does_that_of_a_lost_task(self, rig):
        backfill, run = failed_at(rig, "load"), rig.airflow.run_on(day(1))
        facts = MismatchFacts(run_id=run.run_id, task_id="load", outcome="lost").to_stored()
        place = {"deployment": rig.deployment, "dag": backfill.dag, "opened_at": run.end_date}
        finding = backfill.findings.create(kind="state_mismatch", severity="warning", facts=facts, **place)
        rig.mark("tidy")

        assert rig.finish(repairs.request_repair(finding, user="admin")).state == "done"
        assert rig.airflow.clears == [(1, ["load"])]

    def test_the_retry_of_a_cancelled_backfill_asks_before_it_repeats_one(self, with_tasks):
        rig = with_tasks(days=1, dag={"is_paused": True})
        backfill = rig.launch(to_date="2025-01-01", reprocess="completed")
        rig.airflow.control(backfill.airflow_id, "cancel")
        rig.airflow.dag["is_paused"] = False
        rig.mark()

        action = rig.finish(rig.control(rig.run_to(backfill, "cancelled"), "retry"))
        assert action.state == "asking" and "would run notify on 1 January 2025 again" in action.message
        assert len(rig.airflow.backfills) == 1
        actions.answer(action.pk, user="ada", go_on=True)

        assert rig.finish(action).state == "done"
        assert [step["text"][:24] for step in action.steps[:2]] == ["ada chose to go on.", "With that, “never re-run"]
