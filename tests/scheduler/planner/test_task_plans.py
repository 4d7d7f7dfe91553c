"""What a plan says of a task selection, and of tasks marked "never re-run"."""

import pytest

from backfills.errors import PlainError
from backfills.progress.forecast import HANDOVER_SECONDS
from scheduler.planner import tasks as task_planning
from tests.support.fake_airflow import day
from tests.support.fake_tasks import AROUND, CLUSTER, REPORT

THREE_DAYS = {"to_date": "2025-01-03"}
both_ways = pytest.mark.parametrize("by_api", [False, True])


def told(issues):
    return {issue.code: issue.text for issue in issues}


def plan(rig, **typed):
    return rig.plan(**THREE_DAYS | typed)


@both_ways
def test_it_says_what_runs_and_estimates_from_those_tasks(with_tasks, by_api):
    made = plan(with_tasks(by_api=by_api), tasks="transform", downstream_tasks="yes", except_tasks="notify")

    said = made.as_json()
    assert (said["mode"], made.reprocess, said["counts"]["rerun"]) == ("ordered", "completed", 3)
    assert (said["tasks"], said["kept_tasks"], said["task_count"]) == (["transform", "load"], ["extract", "notify"], 6)
    assert made.warnings == []
    assert made.seconds == 2 * (10 + HANDOVER_SECONDS) + HANDOVER_SECONDS


@both_ways
@pytest.mark.parametrize("version", ["3.2.1", "3.3.2"])
def test_setups_and_teardowns_come_along(with_tasks, by_api, version):
    made = plan(with_tasks(CLUSTER, by_api=by_api, version=version, **AROUND), tasks="transform")
    assert made.tasks.roles == [("up", "setup"), ("extract", "kept"), ("transform", "chosen"), ("down", "teardown")]


def test_on_3_2_the_api_tells_the_setups_of_dates_with_no_run(with_tasks):
    dates = {"logical_date": day(20), "data_interval_start": day(20), "data_interval_end": day(21)}
    dag = {f"next_dagrun_{name}": date for name, date in dates.items()}
    rig = with_tasks(CLUSTER, days=0, by_api=True, version="3.2.1", dag=dag, **AROUND)
    assert plan(rig, tasks="extract").tasks.to_run == ["up", "extract", "down"]


def test_on_3_2_a_proxy_that_keeps_the_setups_back_is_named(with_tasks):
    rig = with_tasks(version="3.2.1")
    rig.airflow.refused["GET /ui/"] = 403
    (text,) = told(plan(rig, tasks="transform").blocker_remarks).values()
    assert "setup tasks of orders from /ui/grid/structure" in text


@both_ways
@pytest.mark.parametrize("version", ["3.2.1", "3.3.2"])
def test_a_setup_cannot_be_left_out(with_tasks, by_api, version):
    made = plan(with_tasks(CLUSTER, by_api=by_api, version=version, **AROUND), tasks="transform", except_tasks="up")
    assert "up cannot be left out" in told(made.blocker_remarks)["clears_more"]


@both_ways
@pytest.mark.parametrize(
    ("version", "codes"), [("3.0.6", ["starts_early"]), ("3.1.8", ["starts_early"]), ("3.2.1", []), ("3.3.2", [])]
)
def test_before_3_2_a_teardown_behind_a_kept_task_does_not_wait(with_tasks, by_api, version, codes):
    rig = with_tasks(CLUSTER, by_api=by_api, version=version, **AROUND)
    assert list(told(plan(rig, tasks="extract").warning_remarks)) == codes
    assert plan(rig, tasks="transform").warnings == []


def test_it_says_which_later_tasks_keep_their_old_output(with_tasks):
    rig = with_tasks()
    assert plan(rig, tasks="transform", except_tasks="notify").tasks.note.endswith("keeps its old output: load.")
    assert plan(rig, tasks="transform", downstream_tasks="yes").tasks.note == ""


def test_it_says_when_dates_are_cleared_in_steps(with_tasks):
    assert (
        "Task load follows a kept" in told(plan(with_tasks(), tasks="extract load").warning_remarks)["cleared_in_steps"]
    )


@pytest.mark.parametrize(
    ("typed", "code", "text", "offer"),
    [
        ({"tasks": "load tranform"}, "unknown_task", "Did you mean transform?", {"tasks": "load transform"}),
        ({"except_tasks": "notfy*"}, "unknown_task", "matches notfy*", {"except_tasks": "notify"}),
        ({"tasks": "load", "except_tasks": "l*"}, "no_tasks", "nothing would run", None),
        ({"downstream_tasks": "yes"}, "no_tasks", "Choose the tasks", None),
        ({"tasks": "load", "mode": "native"}, "needs_ordered", "Only an ordered backfill", None),
        ({"overrule_never_rerun": "load"}, "not_marked", "nothing to overrule", {"overrule_never_rerun": ""}),
    ],
)
def test_wrong_names_are_blockers(with_tasks, typed, code, text, offer):
    (blocker,) = with_tasks().blockers(**THREE_DAYS | typed)
    assert (blocker.code, blocker.offer) == (code, offer) and text in blocker.text


@both_ways
def test_it_warns_of_inputs_that_had_not_succeeded_and_of_what_is_set_off(with_tasks, by_api):
    trigger = {"class_ref": {"class_name": "TriggerDagRunOperator"}}
    rig = with_tasks(days=2, by_api=by_api, notify=trigger)
    rig.airflow.add_run(day(3), "failed", tasks=dict.fromkeys(REPORT, "upstream_failed") | {"extract": "failed"})
    producers = [{"dag_id": "orders", "task_id": "load"}]
    rig.airflow.assets = [{"producing_tasks": producers, "scheduled_dags": [{"dag_id": "mart"}]}]
    rig.sync()

    assert told(plan(rig, tasks="transform", downstream_tasks="yes").warning_remarks) == {
        "upstream_not_succeeded": "Upstream task extract has not succeeded on 1 date (2025-01-03 00:00 UTC), and is "
        "not chosen. What follows it will not run there, or will run without its output.",
        "triggers_downstream": "On each date, load emits asset events, which can trigger mart.",
        "triggers_dags": "Task notify triggers another DAG, and does so again on each date that is re-run.",
    }
    assert plan(rig, tasks="extract").warnings == []


def test_only_the_chosen_tasks_own_limits_count(with_tasks):
    rig = with_tasks(notify={"depends_on_past": True, "pool": "gone", "start_date": day(9).isoformat()})
    made = plan(rig, tasks="load", direction="reverse")
    assert (made.blockers, made.warnings) == ([], [])


def test_a_newer_task_is_warned_of_if_chosen_and_blocks_if_airflow_would_run_it_unasked(with_tasks):
    rig = with_tasks(dag={"bundle_version": "old"})
    rig.airflow.define(REPORT | {"notify": ["audit"], "audit": []})
    rig.airflow.dag["bundle_version"] = "new"
    rig.sync()

    (blocker,) = plan(rig, tasks="load", run_on_latest="yes").blocker_remarks
    assert (blocker.code, blocker.offer) == ("new_task_would_run", {"run_on_latest": "no"})
    pinned = plan(rig, tasks="load", run_on_latest="no")
    assert pinned.blockers == [] and pinned.code.startswith("What they ran on before, bundle version old.")
    assert "Airflow adds it" in told(plan(rig, tasks="audit", run_on_latest="yes").warning_remarks)["task_absent"]
    assert told(plan(rig, tasks="notify audit").warning_remarks).keys() == {"task_absent", "old_code"}
    assert list(told(plan(rig, tasks="audit").blocker_remarks)) == ["all_absent"]
    assert list(told(plan(rig, tasks="load audit", run_on_latest="yes").blocker_remarks)) == ["new_task_starts_early"]


def test_a_run_in_which_nothing_ever_ran_counts_as_none(with_tasks):
    rig = with_tasks(days=2)
    rig.airflow.add_run(day(3), tasks=dict.fromkeys(REPORT, "skipped"))
    rig.sync()
    assert "No task has ever run on 1 date" in told(plan(rig, tasks="load").blocker_remarks)["skip_would_spread"]


def test_a_mark_that_protects_nothing_blocks_re_runs(with_tasks):
    rig = with_tasks()
    rig.deployment.dags.update(stored_definition={})
    with pytest.raises(PlainError, match="name one task by its id"):
        rig.mark("noti*")
    rig.mark("notfy")

    assert list(told(plan(rig, reprocess="completed").blocker_remarks)) == ["lost_mark"]
    assert plan(rig, to_date="2025-01-04").blockers == []


def test_a_kept_task_with_no_state_blocks(with_tasks):
    rig = with_tasks(days=2)
    rig.airflow.add_run(day(3), "failed", tasks={"notify": None})
    rig.sync()
    assert "notify is to be left out" in told(plan(rig, tasks="load").blocker_remarks)["left_out_would_run"]


@pytest.mark.parametrize(("rule", "is_safe"), [("all_success", False), ("one_success", False), ("none_failed", True)])
def test_without_a_run_a_task_can_be_left_out_only_if_its_skip_does_not_spread(with_tasks, rule, is_safe):
    made = plan(with_tasks(days=1, notify={"trigger_rule": rule}), except_tasks="load")

    assert list(told(made.blocker_remarks)) == ([] if is_safe else ["skip_would_spread"])
    assert "no run on 2 dates" in told(made.warning_remarks)["makes_empty_runs"]


def test_a_draining_dag_is_not_paused(with_tasks):
    rig = with_tasks(days=0, dag={"scheduling_state": "draining"})
    assert list(told(plan(rig, except_tasks="notify").blocker_remarks)) == ["dag_draining"]


def test_a_task_that_is_marked_while_the_dates_are_listed_is_heeded(partly_notified):
    rig = partly_notified
    rig.airflow.fail("backfills/dry_run", before=rig.mark)

    assert list(told(plan(rig, mode="native", reprocess="completed").blocker_remarks)) == ["reruns_marked_task"]


class TestMarkedTasks:
    @pytest.fixture
    def rig(self, partly_notified):
        partly_notified.mark()
        return partly_notified

    def test_a_request_that_names_no_mode_becomes_ordered_and_spares_them(self, rig):
        made = plan(rig, reprocess="completed")

        assert (made.request.mode, made.tasks.spared, made.task_total) == ("ordered", {"notify": 2}, 10)
        assert told(made.warning_remarks)["never_rerun"].endswith("2025-01-02 00:00 UTC). It runs on the other dates.")
        assert plan(rig, from_date="2025-01-04", to_date="2025-01-05").request.mode == "native"

    def test_a_native_one_is_blocked_only_where_it_would_repeat_one(self, rig):
        (blocker,) = plan(rig, mode="native", reprocess="completed").blocker_remarks

        assert (blocker.code, blocker.offer) == ("reruns_marked_task", {"mode": "ordered"})
        assert plan(rig, mode="native", reprocess="failed").blockers == []

    def test_a_native_one_is_blocked_if_not_every_run_was_looked_at(self, rig, monkeypatch):
        monkeypatch.setattr(task_planning, "MOST_TASKS_BY_DATABASE", 1)
        rig.airflow.runs[rig.airflow.run_on(day(1)).run_id].instances["notify"].state = "skipped"
        rig.sync()
        assert (
            "too many runs"
            in told(plan(rig, mode="native", reprocess="completed").blocker_remarks)["reruns_marked_task"]
        )

    def test_one_that_is_spared_on_every_date_is_listed_as_kept(self, rig):
        said = plan(rig, tasks="load", downstream_tasks="yes", to_date="2025-01-02").as_json()
        assert (said["tasks"], said["kept_tasks"][-1], said["task_count"]) == (["load"], "notify", 2)

    def test_choosing_one_does_not_overrule_its_mark(self, rig):
        assert list(told(plan(rig, tasks="notify", to_date="2025-01-02").blocker_remarks)) == ["nothing_to_run"]
        made = plan(rig, tasks="notify", to_date="2025-01-02", overrule_never_rerun="notify")
        assert (made.blockers, list(told(made.warning_remarks))) == ([], ["overrules_never_rerun"])


@pytest.mark.parametrize(
    ("typed", "mode", "why"),
    [
        ({}, "native", "nothing here needs more"),
        ({"max_active_runs": "1"}, "ordered", "cap of one"),
        ({"stop_after_failures": "2"}, "ordered", "stop after failures"),
        ({"dates": "2025-01-05", "to_date": ""}, "ordered", "only a range"),
        ({"from_date": "2005-01-01"}, "ordered", "5,000 runs"),
        ({"except_tasks": "notify"}, "ordered", "run every task"),
    ],
)
def test_the_mode_is_chosen_from_the_answers(with_tasks, typed, mode, why):
    request = plan(with_tasks(days=0), mode="auto", **typed).request
    assert request.mode == mode and why in request.mode_reason


def test_a_dag_that_cannot_be_ordered_stays_native_at_a_cap_of_one(with_tasks):
    rig = with_tasks(days=0, dag={"catchup": True}, load={"depends_on_past": True})
    made = plan(rig, mode="auto", max_active_runs="1", reprocess="failed")
    assert (made.request.mode, made.blockers) == ("native", [])


def test_unknown_data_intervals_block_only_where_a_run_must_be_made(with_tasks):
    rig = with_tasks(by_api=True)
    assert plan(rig, tasks="load").blockers == rig.plan(dates="2025-01-01, 2025-01-03", tasks="load").blockers == []
    (blocker,) = plan(rig, except_tasks="notify", to_date="2025-01-04").blocker_remarks
    assert (blocker.code, blocker.offer) == ("uncertain_intervals", None)
