"""Every way out that a blocker or a warning offers is followed to a plan that can be launched."""

import ast
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.fake_airflow import DAY, day
from tests.support.fake_tasks import REPORT
from tests.support.remarks import codes, remark, remarks
from tests.support.zoned_airflow import zoned_rig

pytestmark = pytest.mark.usefixtures("db")

ROOT = Path(__file__).parents[3]
ON_THE_PAST = [{"task_id": "load", "depends_on_past": True}]
LATEST_ONLY = [{"task_id": "gate", "class_ref": {"class_name": "LatestOnlyOperator"}}]
LAGGING = {"catchup": True, "next_dagrun_logical_date": day(-20)}
BEAT = timedelta(hours=4)
RANGE = {"from_date": "2025-01-01", "to_date": "2025-01-05"}
UNBROKEN = {"dates": "2025-01-02, 2025-01-03"}
SCATTERED = {"dates": "2025-01-01, 2025-01-02, 2025-01-04"}
LONG = {"from_date": "2023-01-01", "to_date": "2024-12-31"}


def case(code, airflow=None, **typed):
    return pytest.param(code, airflow or {}, typed, id=f"{code}-{typed.get('dates', typed.get('mode', 'native'))}")


def ordered_cases(code, airflow, **typed):
    """With what only an ordered backfill takes."""
    shapes = (RANGE | {"stop_after_failures": "2"}, UNBROKEN, SCATTERED)
    return [case(code, airflow, mode="ordered", **shape | typed) for shape in shapes]


CASES = [
    case("unknown_dag", dag="order"),
    case("past_in_reverse", {"tasks": ON_THE_PAST}, direction="reverse"),
    case("past_without_reprocess", {"tasks": ON_THE_PAST}),
    case("past_without_reprocess", {"tasks": ON_THE_PAST, "runs": {day(1): "failed"}}, mode="mark_success"),
    case("no_run_on_latest", {"version": "3.0.6"}, run_on_latest="yes"),
    case("nothing_to_run", {"runs": {day(1): "success"}}, to_date="2025-01-01"),
    case("nothing_to_run", {"runs": {day(1): "failed"}}, to_date="2025-01-01", mode="mark_success"),
    case("early_closing_risk", {"version": "3.2.1"}, **LONG),
    case("catchup_loses_dates", {"dag": LAGGING}),
    case("catchup_loses_dates", {"dag": LAGGING}, mode="mark_success"),
    case("catchup_loses_dates", {"dag": LAGGING, "schedule": DAY, "runs": {day(-30) + BEAT: "success"}}),
    case("misaligned", {"schedule": DAY, "runs": {day(1) + BEAT: "success"}}),
    case("misaligned", {"schedule": DAY, "runs": {day(1) + BEAT: "success"}}, to_date="2025-01-01 01:00"),
    case("other_zone", zone="America/New_York"),
    case("other_zone", {"schedule": DAY, "zone": "Asia/Seoul", "runs": {day(-3) + BEAT: "success"}}),
    case("other_zone", {"zone": "Asia/Kolkata", "by_api": True}),
    case("latest_only", {"tasks": LATEST_ONLY}, mode="ordered", stop_after_failures="1"),
    case("latest_only", {"tasks": LATEST_ONLY}, mode="ordered", **UNBROKEN),
    case("dag_draining", {"dag": {"scheduling_state": "draining"}}, mode="ordered", **UNBROKEN),
    case("stalls_catchup", {"dag": LAGGING}, mode="ordered", to_date="2025-01-20"),
    case("stalls_catchup", {"dag": LAGGING, "schedule": "0 * * * *"}, mode="ordered", **SCATTERED),
    *ordered_cases("manual_not_allowed", {"dag": {"allowed_run_types": ["backfill"]}}),
    *ordered_cases("uncertain_intervals", {"partitioned": True, "zone": "Asia/Seoul"}, zone="Asia/Seoul"),
    *ordered_cases("outside_task_dates", {"dag": {"start_date": day(3)}}),
    *ordered_cases("outside_task_dates", {"dag": {"start_date": day(3)}, "window": timedelta(hours=9)}),
    *ordered_cases(
        "outside_task_dates", {"dag": {"start_date": day(3)}, "schedule": DAY, "runs": {day(-3) + BEAT: "success"}}
    ),
    *ordered_cases("past_with_catchup", {"dag": {"catchup": True}, "tasks": ON_THE_PAST}, reprocess="failed"),
    *ordered_cases("cancelled_backfill_runs", {"cancelled": True}, reprocess="failed"),
    *ordered_cases("nothing_to_run", {"cancelled": True}),
]


def arranged(request, dag=None, tasks=None, runs=None, version="3.3.2", cancelled=False, **schedule):
    rig = zoned_rig(request, **schedule)
    rig.airflow.dag |= dag or {}
    rig.airflow.tasks, rig.airflow.version = tasks or rig.airflow.tasks, version
    for date, state in (runs or {}).items():
        rig.airflow.add_run(date, state)
    if cancelled:
        rig.failing = None
        rig.launch()
        rig.airflow.control(1, "cancel")
    rig.sync()
    return rig


def follow(rig, plan, taken, trail=()):
    """Takes an offer up, and then each that comes after it. Returns the plans at which those end."""
    following = rig.plan(**plan.typed | taken.offer)
    trail = (*trail, taken.code)
    assert taken.code not in codes(following), f"{trail} does not settle it"
    assert all(each.offer for each in following.blocker_remarks), f"{trail} ends in {following.blockers}"
    assert len(trail) < 6, f"{trail} goes round in a circle"
    further = [end for each in remarks(following) if each.offer for end in follow(rig, following, each, trail)]
    return further or [following]


@pytest.mark.parametrize(("code", "airflow", "typed"), CASES)
def test_an_offer_settles_its_remark_and_leads_to_no_dead_end(request, code, airflow, typed):
    rig = arranged(request, **airflow)
    plan = rig.plan(**typed)
    assert remark(plan, code).offer

    for offered in (each for each in remarks(plan) if each.offer):
        assert {end.state for end in follow(rig, plan, offered)} == {"ready"}


OF_TASKS = {
    "unknown_task": {"tasks": "extract tranform", "run_on_latest": "no"},
    "not_marked": {"tasks": "load", "overrule_never_rerun": "load", "run_on_latest": "no"},
    "reruns_marked_task": {"mode": "native", "reprocess": "completed", "run_on_latest": "yes"},
    "new_task_would_run": {"tasks": "load", "run_on_latest": "yes"},
    "all_absent": {"tasks": "audit"},
    "task_absent": {"tasks": "load audit", "run_on_latest": "no"},
    "old_code": {"tasks": "load audit"},
}


@pytest.mark.parametrize("code", OF_TASKS)
def test_so_does_an_offer_on_tasks(with_tasks, code):
    """A commit has added a task since the runs."""
    rig = with_tasks(days=5, dag={"bundle_version": "old"})
    rig.airflow.define(REPORT | {"audit": []})
    rig.airflow.dag["bundle_version"] = "new"
    rig.sync()
    rig.mark()
    plan = rig.plan(**OF_TASKS[code])

    following = rig.plan(**plan.typed | remark(plan, code).offer)

    assert following.state == "ready"
    assert not any(each.offer for each in remarks(following) if each.code == code)


def test_so_do_the_offers_on_other_dags(pipeline):
    rig = pipeline()
    blocked = rig.plan(with_dags="mart mrat")
    mended = rig.plan(**blocked.typed | remark(blocked, "not_linked").offer)
    whole = rig.plan(**mended.typed | mended.reach.stale[0].remark.offer)

    assert (mended.state, whole.state, whole.reach.stale) == ("ready", "ready", [])


# The last two are taken up in test_several_backfills.py and test_pacing_pages.py.
ELSEWHERE = ("not_linked", "touched", "open_backfill", "above_dag_limit")


def offering_codes():
    """The code of every Remark in the source that is given an offer."""
    for path in (
        path for package in ("backfills", "scheduler", "dashboard") for path in (ROOT / package).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            is_remark = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("PlanIssue")
            if is_remark and (len(node.args) > 3 or any(each.arg == "offer" for each in node.keywords)):
                yield ast.unparse(node.args[0]).removeprefix("f").strip("'").replace("{run_type}", "manual")


def test_every_offer_in_the_source_has_a_case():
    assert set(offering_codes()) == {each.values[0] for each in CASES} | {*OF_TASKS, *ELSEWHERE}


@pytest.mark.parametrize(
    ("airflow", "typed", "days"),
    [
        ({}, UNBROKEN, [2, 3]),
        ({}, SCATTERED, [1, 2]),
        # A native backfill passes over the date between, so one range does for the whole list.
        ({"runs": {day(3): "success"}}, SCATTERED, [1, 2, 4]),
        ({"window": timedelta(hours=9)}, UNBROKEN, [2, 3]),
        ({"schedule": DAY, "runs": {day(-3) + BEAT: "success"}}, UNBROKEN, [2, 3]),
    ],
)
def test_the_range_offered_for_a_list_runs_no_other_date(request, airflow, typed, days):
    rig = arranged(request, dag={"start_date": day(9)}, **airflow)
    plan = rig.plan(mode="ordered", **typed)
    blocker = remark(plan, "outside_task_dates")

    native = rig.plan(**plan.typed | blocker.offer)

    dates = [run.period.date for run in native.runs if run.step != "skip"]
    assert [date.day for date in dates] == days and set(dates) <= {run.period.date for run in plan.runs}
    assert ("needs several" in blocker.text) == (len(days) < len(plan.runs))


@pytest.mark.parametrize(
    "airflow",
    [
        {"partitioned": True},
        {"by_api": True},
        {"dag": {"allowed_run_types": ["backfill"]}},
        {"dag": {"start_date": day(1)}},
        {"dag": {"catchup": True, "next_dagrun_logical_date": day(-40)}},
    ],
)
def test_ordered_is_not_offered_where_it_would_be_blocked(request, airflow):
    rig = arranged(request, version="3.2.1", **airflow)

    plan = rig.plan(**LONG)

    assert remark(plan, "early_closing_risk").offer is None and not plan.can_be_ordered
    assert rig.blockers(mode="ordered", **LONG)


def test_native_is_not_offered_where_backfills_are_not_allowed(request):
    rig = arranged(request, dag={"allowed_run_types": ["manual"], "start_date": day(3)})
    (blocker,) = rig.blockers(mode="ordered")
    assert blocker.offer is None and "allowed_run_types" in blocker.text


def test_a_dag_that_cannot_be_marked_offers_no_change_of_range(request):
    rig = arranged(request, dag=LAGGING, tasks=[{"task_id": "stop", "trigger_rule": "all_done_setup_success"}])
    assert codes(rig.plan(mode="mark_success")) == ["has_teardown"]
