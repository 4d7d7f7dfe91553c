"""An ordered backfill that runs only some tasks."""

from datetime import timedelta

import httpx
import pytest

from backfills import actions, never_rerun
from backfills.errors import PlainError
from backfills.models.action_json import RerunOptions
from backfills.progress import failures, report_text, stored_tasks
from backfills.progress.report import report_of
from scheduler.loops.act import empty_runs, once
from tests.support.fake_airflow import Crash, day
from tests.support.fake_tasks import AROUND, CLUSTER, REPORT
from tests.support.rig import outcomes

CLEAR = "POST /dags/orders/clearTaskInstances$"
FROM_FAILED = RerunOptions(start_from="failed_tasks")


def launch(rig, **typed):
    return rig.launch(**{"to_date": "2025-01-03", "max_active_runs": "1"} | typed)


def on_each_day(*task_ids, days=(1, 2, 3)):
    return [f"{task_id}@{number}" for number in days for task_id in task_ids]


@pytest.mark.parametrize("by_api", [False, True])
def test_only_the_chosen_tasks_run_and_only_they_are_shown(with_tasks, by_api):
    rig = with_tasks(by_api=by_api)
    backfill = rig.run_to(launch(rig, tasks="transform", downstream_tasks="yes", except_tasks="notify"), "success")

    assert rig.airflow.executed == on_each_day("transform", "load")
    assert rig.airflow.clears == [(number, ["load", "transform"]) for number in (1, 2, 3)]
    if not by_api:
        assert list(stored_tasks.matrix_of(backfill).rows) == ["load", "transform"]
    assert "Only these tasks were chosen" in report_text.markdown(report_of(backfill))


def test_the_report_does_not_call_a_task_chosen_without_saying_that_it_was_spared(with_tasks):
    rig = with_tasks()
    rig.deployment.dags.get().never_rerun.create(task_id="notify", reason="It mails the customers")
    backfill = rig.run_to(launch(rig, tasks="load", downstream_tasks="yes"), "success")
    assert "chosen: load, notify. Of those, notify was left out" in report_text.markdown(report_of(backfill))


def test_the_outcome_is_that_of_the_chosen_tasks_whatever_the_runs_colour(with_tasks):
    rig = with_tasks(days=0)
    rig.airflow.add_run(day(1), "failed", tasks={"notify": "failed"})
    rig.airflow.add_run(day(2))
    rig.airflow.add_run(day(3))
    rig.airflow.breaking = {"transform@2"}

    backfill = rig.run_to(launch(rig, tasks="transform"), "stopped")

    assert [run.state for run in rig.airflow.runs.values()] == ["failed", "success", "success"]
    assert outcomes(backfill) == ["success", "failed", "waiting"]
    assert [(group.task_id, group.ordinals) for group in failures.groups(backfill)] == [("transform", [2])]
    rig.airflow.breaking = set()
    rig.control(backfill, "retry")
    assert rig.run_to(backfill, "success").caveat == ""
    assert rig.airflow.executed == on_each_day("transform", days=(1, 2, 2, 3))


def test_a_running_task_is_never_cleared(with_tasks):
    rig = with_tasks()
    backfill = launch(rig, tasks="load")
    task = rig.airflow.run_on(day(3)).instances["load"]
    task.state = "running"

    rig.until("the wait", lambda: backfill.refresh_from_db() or backfill.wait.cause == "date_at_work")
    assert "Task load is still at work" in backfill.wait.sentence and not backfill.findings.exists()
    assert len(rig.airflow.clears) == 2
    task.state = "failed"
    rig.run_to(backfill, "success")


def test_a_task_added_meanwhile_stops_it_and_skipping_that_date_is_no_success(with_tasks):
    rig = with_tasks()
    rig.failing = None
    backfill = launch(rig, tasks="load", to_date="2025-01-02")
    rig.until("the first run", lambda: rig.airflow.clears)
    rig.airflow.schedule()
    rig.airflow.schedule()
    rig.airflow.define(REPORT | {"charge": []})

    assert "charge has been added" in rig.run_to(backfill, "stopped").halt_reason
    rig.control(backfill, "skip")
    assert outcomes(rig.run_to(backfill, "finished")) == ["success", "cancelled"]
    assert rig.airflow.executed == ["load@1"]


@pytest.mark.parametrize("bundle", [None, "old"])
def test_a_task_that_is_newer_than_the_runs_is_added_to_them(with_tasks, bundle):
    rig = with_tasks(dag={"bundle_version": bundle})
    rig.airflow.define(REPORT | {"notify": ["audit"], "audit": []})
    rig.sync()

    rig.run_to(launch(rig, tasks="audit", run_on_latest="yes"), "success")
    assert rig.airflow.executed == on_each_day("audit")


def test_a_deleted_run_is_not_made_anew_with_every_task(with_tasks):
    rig = with_tasks()
    backfill = launch(rig, tasks="load", stop_after_failures="0")
    del rig.airflow.runs[rig.airflow.run_on(day(3)).run_id]

    assert outcomes(rig.run_to(backfill, "finished")) == ["success", "success", "deleted"]
    with pytest.raises(PlainError, match="No run has failed"):
        rig.control(backfill, "retry")


class TestInSteps:
    """A kept task between two chosen ones would let the later start at once."""

    @pytest.mark.parametrize("cap", ["1", "3"])
    def test_the_later_task_waits_for_the_earlier(self, with_tasks, cap):
        rig = with_tasks()
        backfill = rig.run_to(launch(rig, tasks="extract load", max_active_runs=cap), "success")

        assert sorted(rig.airflow.executed, key=lambda each: each[-1]) == on_each_day("extract", "load")
        assert not backfill.findings.exists()

    @pytest.mark.parametrize("by_api", [False, True])
    @pytest.mark.parametrize("task_id", ["extract", "transform"])
    @pytest.mark.parametrize("version", ["3.2.1", "3.3.2"])
    def test_a_setup_needs_no_step_of_its_own(self, with_tasks, by_api, task_id, version):
        rig = with_tasks(CLUSTER, by_api=by_api, version=version, **AROUND)
        rig.run_to(launch(rig, tasks=task_id), "success")
        assert rig.airflow.executed == on_each_day("up", task_id, "down")

    @pytest.mark.parametrize("version", ["3.2.1", "3.3.2"])
    def test_each_step_runs_between_the_setup_and_the_teardown(self, with_tasks, version):
        rig = with_tasks(CLUSTER | {"transform": ["load"], "load": ["down"]}, days=1, version=version, **AROUND)
        rig.run_to(launch(rig, tasks="extract load", to_date="2025-01-01"), "success")
        assert rig.airflow.executed == ["up@1", "extract@1", "down@1", "up@1", "load@1", "down@1"]

    @pytest.mark.parametrize("version", ["3.2.1", "3.3.2"])
    def test_a_pinned_run_does_not_go_without_a_setup_that_the_dag_has_lost(self, with_tasks, version):
        rig = with_tasks(CLUSTER, days=1, by_api=True, version=version, dag={"bundle_version": "old"}, **AROUND)
        rig.airflow.dag["bundle_version"] = "new"
        rig.airflow.define({"extract": ["transform"], "transform": []})

        backfill = rig.run_to(launch(rig, tasks="transform", to_date="2025-01-01", run_on_latest="no"), "stopped")

        assert "would clear down, up too" in backfill.halt_reason
        assert rig.airflow.executed == []

    def test_after_a_failure_only_a_teardown_follows_and_a_retry_does_the_rest(self, with_tasks):
        rig = with_tasks(REPORT | {"load": ["down"], "down": []}, days=1, down=AROUND["down"])
        rig.airflow.breaking = {"extract@1"}
        backfill = rig.run_to(launch(rig, tasks="extract load down", to_date="2025-01-01"), "failed")
        assert rig.airflow.executed == ["extract@1", "down@1"]
        assert stored_tasks.matrix_of(backfill).state("load", 1) == "n"

        rig.airflow.breaking, rig.airflow.executed = set(), []
        rig.control(backfill, "retry", options=FROM_FAILED)
        rig.run_to(backfill, "success")
        assert rig.airflow.executed == on_each_day("extract", "load", "down", days=[1])

    @pytest.mark.parametrize("landed", [True, False])
    def test_a_later_clear_whose_answer_is_lost_is_never_repeated_on_a_guess(self, with_tasks, landed, monkeypatch):
        monkeypatch.setattr(once, "CLEAR_SETTLES_IN", timedelta(seconds=-1))
        rig = with_tasks(days=1)
        rig.airflow.fail(CLEAR)
        rig.airflow.fail(CLEAR, **{"after" if landed else "before": Crash()})
        backfill = rig.run_to(launch(rig, tasks="extract load", to_date="2025-01-01"), "success", "failed")

        assert backfill.status == ("success" if landed else "failed")
        if not landed:
            rig.control(backfill, "retry", options=FROM_FAILED)
            rig.run_to(backfill, "success")
        assert rig.airflow.executed == ["extract@1", "load@1"]


class TestDatesWithNoRun:
    WRITES = ("PATCH /dags/orders$", "POST /dags/orders/dagRuns$", "PATCH /dags/orders/dagRuns/", CLEAR)

    @pytest.mark.parametrize("write", WRITES)
    @pytest.mark.parametrize(("when", "fault"), [("before", httpx.ConnectError("down")), ("after", Crash())])
    def test_the_task_left_out_never_runs_whichever_call_goes_wrong(self, with_tasks, write, when, fault):
        rig = with_tasks(days=1)
        rig.airflow.fail(write, **{when: fault})

        rig.run_to(launch(rig, except_tasks="notify", reprocess="completed"), "success")

        assert rig.airflow.executed == on_each_day("extract", "transform", "load")
        assert not rig.airflow.faults and not rig.airflow.dag["is_paused"]
        assert [rig.airflow.states(number)["notify"] for number in (1, 2)] == ["success", "skipped"]

    def test_a_long_range_lets_the_schedule_in_between_and_teardowns_wait_too(self, with_tasks, monkeypatch):
        monkeypatch.setattr(empty_runs, "EMPTY_RUNS_PER_PAUSE", 2)
        rig = with_tasks(CLUSTER | {"down": ["notify"], "notify": []}, days=0, **AROUND)

        rig.run_to(launch(rig, except_tasks="notify"), "success")

        assert rig.airflow.writes.count("PATCH /dags/orders") == 4
        assert rig.airflow.executed == on_each_day("up", "extract", "transform", "down")

    def test_a_dag_that_was_paused_stays_so(self, with_tasks):
        rig = with_tasks(days=0, dag={"is_paused": True})
        launch(rig, except_tasks="notify")
        assert "PATCH /dags/orders" not in rig.airflow.writes

    @pytest.mark.parametrize(("refused", "stays_paused"), [(WRITES[1], False), (WRITES[2], True)])
    def test_a_refusal_leaves_the_dag_paused_only_if_a_run_is_queued(self, with_tasks, refused, stays_paused):
        rig = with_tasks(days=0)
        rig.airflow.refused[refused] = 403

        action = rig.finish(rig.request_launch(except_tasks="notify"))

        assert (action.state, action.backfill, rig.airflow.executed) == ("failed", None, [])
        assert rig.airflow.dag["is_paused"] == ("is left paused" in action.message) == stays_paused

    def test_it_says_so_if_someone_unpauses_the_dag_at_the_worst_moment(self, with_tasks):
        rig = with_tasks(days=0)
        rig.airflow.fail(self.WRITES[1], after=lambda: rig.airflow.start(rig.airflow.run_on(day(1))))
        assert "Someone unpaused the DAG" in rig.finish(rig.request_launch(except_tasks="notify")).message


class TestMarkedTasks:
    @pytest.fixture
    def rig(self, partly_notified):
        partly_notified.mark()
        return partly_notified

    def test_one_is_left_out_only_where_it_had_succeeded(self, rig):
        backfill = rig.run_to(launch(rig, reprocess="completed"), "success")

        assert rig.airflow.executed == [*on_each_day("extract", "transform", "load"), "notify@3"]
        assert "Task notify was left out on 1-2 January 2025" in report_text.markdown(report_of(backfill))

    def test_a_success_that_a_later_clear_has_hidden_still_counts(self, rig):
        run = rig.airflow.clear(rig.airflow.run_on(day(1)))
        rig.airflow.start(run)
        rig.airflow.end(run, "failed")
        rig.airflow.executed.clear()

        rig.run_to(launch(rig, reprocess="failed"), "success")
        assert rig.airflow.executed == [*on_each_day("extract", "transform", "load", days=(1, 3)), "notify@3"]

    def test_overruling_is_recorded_and_holds_for_one_more_run(self, rig):
        backfill = launch(rig, tasks="notify", to_date="2025-01-01", overrule_never_rerun="notify")
        rig.run_to(backfill, "success")

        assert rig.airflow.executed == ["notify@1"]
        assert backfill.actions.get().steps[0]["text"] == "admin overruled “never re-run” for notify."
        assert never_rerun.marks(backfill.dag, backfill) == {"notify": backfill.created_at}

    def test_a_mark_set_after_the_plan_was_made_stops_the_launch(self, with_tasks, rig):
        made = rig.plan(to_date="2025-01-03", tasks="load")
        rig.mark("load", "it charges cards")
        assert "nothing was launched" in rig.finish(actions.launch(made, user="admin")).message


class TestBetweenSteps:
    def at_work_on_step_one(self, rig, **typed):
        rig.failing = None
        backfill = launch(rig, **typed)
        rig.until("the first clear", lambda: rig.airflow.clears)
        rig.airflow.schedule()
        return backfill

    @pytest.mark.parametrize(
        ("cleared", "status"), [({"extract", "transform", "load"}, "success"), ({"extract"}, "failed")]
    )
    def test_no_step_follows_someone_elses_clear(self, with_tasks, cleared, status):
        rig = with_tasks(days=1)
        rig.airflow.breaking = {"extract@1"}
        backfill = rig.run_to(launch(rig, tasks="extract load", to_date="2025-01-01"), "failed")
        rig.airflow.breaking, rig.airflow.executed = set(), []

        run = rig.airflow.clear(rig.airflow.run_on(day(1)), cleared)
        rig.until("its end", lambda: backfill.runs.filter(queued_at=run.queued_at, end_date__isnull=False))

        assert rig.run_to(backfill, status) and len(rig.airflow.executed) == len(cleared)

    def test_a_later_date_does_not_overtake(self, with_tasks):
        rig = with_tasks(days=2)
        backfill = self.at_work_on_step_one(rig, tasks="extract load", max_active_runs="2", to_date="2025-01-02")
        rig.until("the second clear", lambda: len(rig.airflow.clears) == 2)
        rig.airflow.start(second := rig.airflow.run_on(day(2)))
        rig.airflow.end(second)
        rig.turn()

        rig.failing = ()
        rig.run_to(backfill, "success")
        assert rig.airflow.executed == ["extract@2", "extract@1", "load@1", "load@2"]

    def test_a_mark_set_meanwhile_holds(self, with_tasks):
        rig = with_tasks(days=1)
        backfill = self.at_work_on_step_one(rig, tasks="extract notify", to_date="2025-01-01")
        rig.mark()

        rig.failing = ()
        rig.run_to(backfill, "success")
        assert rig.airflow.executed == ["extract@1"]


class TestNoGreenWithoutTheWork:
    def test_a_date_whose_run_someone_else_has_started_waits(self, with_tasks):
        rig = with_tasks()
        rig.failing = None
        backfill = launch(rig, tasks="load", to_date="2025-01-02")
        rig.airflow.start(rig.airflow.clear(rig.airflow.run_on(day(2)), {"notify"}))
        rig.until("the first clear", lambda: len(rig.airflow.clears) == 2)
        rig.airflow.start(first := rig.airflow.run_on(day(1)))
        rig.airflow.end(first)
        rig.until("the wait", lambda: backfill.refresh_from_db() or "is at work" in backfill.release_wait)

        rig.failing = ()
        rig.run_to(backfill, "success")
        assert rig.airflow.executed == ["load@1", "notify@2", "load@2"]

    @pytest.mark.parametrize(("extract", "outcome"), [("skipped", "failed"), ("success", "success")])
    def test_a_skip_counts_only_if_some_task_has_run_to_decide_it(self, with_tasks, extract, outcome):
        rig = with_tasks()
        backfill = launch(rig, tasks="load")
        tasks = rig.airflow.run_on(day(3)).instances
        vars(tasks["extract"]).update(state=extract, try_number=int(extract == "success"))
        for task_id in ("transform", "load"):
            vars(tasks[task_id]).update(state="skipped", try_number=0)
        tasks["notify"].state = "failed"

        assert outcomes(rig.run_to(backfill, "success", "failed"))[2] == outcome


def test_the_code_chosen_for_a_retry_holds_for_the_dates_still_to_come(with_tasks):
    rig = with_tasks(dag={"bundle_version": "old"})
    rig.airflow.breaking = {"load@1"}
    backfill = rig.run_to(launch(rig, tasks="load"), "stopped")
    rig.airflow.breaking, rig.airflow.dag["bundle_version"] = set(), "new"

    rig.control(backfill, "retry", options=RerunOptions(run_on_latest=True))
    rig.run_to(backfill, "success")
    assert [run.bundle_version for run in rig.airflow.runs.values()] == ["new"] * 3
