"""Each reason for not starting a task. Times are seconds after the backfill was requested."""

from dataclasses import replace
from datetime import timedelta

import pytest

from backfills.detectors import blocked
from backfills.following.state import Following
from backfills.planning.definition import Definition
from backfills.planning.task_graph import TaskShape
from backfills.progress.task_waits import unexplained_tasks
from backfills.progress.wait_evidence import (
    AirflowHealth,
    BusyTasks,
    Crowd,
    OpenTask,
    Pool,
    Predecessor,
    RunAtWork,
    Upstream,
    UpstreamRun,
    WaitEvidence,
    pauses_for_failures,
)
from backfills.progress.waiting import reason_of
from tests.support.fake_airflow import day
from tests.support.records import at, event

NOW = at(1000)
POOLS = {"default_pool": Pool(128, 0), "slim": Pool(2, 0), "full": Pool(2, 2), "closed": Pool(0, 0)}
HEALTH = AirflowHealth({"scheduler": NOW, "triggerer": NOW}, POOLS)
WORKING = OpenTask("other", "running")
SENSOR = OpenTask("wait", "up_for_reschedule", is_sensor=True, since=at(10), has_started=True)


def task(state, since=10, **fields):
    return OpenTask(**{"task_id": "load", "state": state, "pool": "default_pool", "since": at(since), **fields})


def run(*tasks, ordinal=2, **fields):
    return RunAtWork(
        **{"ordinal": ordinal, "examined_at": NOW, "started_at": at(5), "date": day(2), **fields}, tasks=tasks
    )


def shaped(**fields):
    return Definition(tasks=[TaskShape("load", **fields).to_json()])


def evidence(*runs, **fields):
    known = {"cap": len(runs), "not_started": 5, "quiet_since": at(0), "machinery": HEALTH, "dag_id": "orders"}
    return WaitEvidence("running", running=runs, **known | fields)


def before(run_state, task_state, ordinal=1, **fields):
    return Predecessor("load", "earlier", run_state, task_state, ordinal, since=at(4), **fields)


def awaiting(*runs, sensor=SENSOR, **upstream):
    runs = [UpstreamRun("theirs", day(number), state, at(end)) for number, state, end in runs]
    return evidence(run(sensor, upstreams={"wait": Upstream("staging", runs=runs, **upstream)}))


def crowded(predecessor, size=22, served=22, of_backfills=0):
    health = replace(HEALTH, ordinary_being_served=served, backfills_being_served=of_backfills)
    passed_over = run(task("", since=None), examined_at=at(5))
    return evidence(passed_over, machinery=health, crowds=[Crowd("orders", size, predecessor)])


def busy(state="running", task_id="load", queue="default"):
    return [BusyTasks("orders", task_id, state, queue, 2)]


CASES = {
    "no pool": (evidence(run(task("scheduled", pool="nowhere"), WORKING)), "pool_missing", "critical"),
    "pools unreadable": (evidence(run(task("scheduled", 999, pool="x")), machinery=AirflowHealth()), "at_cap", None),
    "small pool": (evidence(run(task("scheduled", pool="slim", pool_slots=3))), "pool_too_small", "critical"),
    "closed pool": (evidence(run(task("scheduled", pool="closed"))), "pool_too_small", "critical"),
    "full pool": (evidence(run(task("scheduled", pool="full"))), "pool_full", None),
    "just scheduled": (evidence(run(task("scheduled", 995))), "at_cap", None),
    "limit in the DAG": (
        evidence(run(task("scheduled")), definition=shaped(most_per_dag=2), busy=busy()),
        "task_limit",
        None,
    ),
    "limit of zero": (evidence(run(task("scheduled")), definition=shaped(most_per_run=0)), "task_limit", "critical"),
    "limit held by work": (
        evidence(run(task("scheduled"), WORKING), definition=Definition(max_active_tasks=1)),
        "at_cap",
        None,
    ),
    "limit held by a sensor": (
        evidence(run(task("scheduled"), SENSOR._replace(state="running")), definition=Definition(max_active_tasks=1)),
        *("sensor", None),
    ),
    "limit held by deferrals": (
        evidence(run(task("scheduled")), definition=shaped(most_per_dag=2), busy=busy("deferred")),
        "task_limit",
        None,
    ),
    "deferrals, and an unknown limit": (evidence(run(task("scheduled")), busy=busy("deferred")), "no_slot", None),
    "the older of two blocks": (
        evidence(run(task("queued", 970), ordinal=1), run(task("scheduled", pool="nowhere")), busy=[]),
        "pool_missing",
        "critical",
    ),
    "its upstream task has just ended": (
        evidence(run(task("", 999), predecessor=before("success", "", lacks_task=True))),
        "depends_on_past",
        None,
    ),
    "one stuck run beside other backfills": (
        crowded(before("failed", "failed", None), 1, 1, 19),
        "behind_other_backfills",
        None,
    ),
    "a date that ended green in vain": (awaiting((1, "success", -99), dates=[day(1)]), "upstream_failed", "warning"),
    "a date that succeeded long ago, after its last look": (
        awaiting((1, "success", 100), dates=[day(1)]),
        "sensor",
        None,
    ),
    "full executor": (evidence(run(task("scheduled")), busy=busy(task_id="other")), "no_slot", None),
    "idle executor": (evidence(run(task("scheduled")), busy=[]), "no_slot", "warning"),
    "Airflow's words": (
        evidence(run(task("scheduled"), unmet={"load": ["Wrong team"]}), busy=busy()),
        "dependency",
        None,
    ),
    "no worker": (evidence(run(task("queued", queue="gpu")), busy=busy()), "no_worker", "warning"),
    "a worker may be starting": (evidence(run(task("queued", 960, queue="gpu")), busy=[]), "no_worker", None),
    "queued anew": (evidence(run(task("queued", 999)), busy=[], blocked_by="no_worker"), "no_worker", "warning"),
    "busy workers": (evidence(run(task("queued", queue="default")), busy=busy()), "workers_busy", None),
    "a person's answer": (evidence(run(task("awaiting_input", needs_answer=True))), "needs_answer", "warning"),
    "one of two places waits": (evidence(run(WORKING, ordinal=1), run(task("up_for_retry"))), "retry", None),
    "between two tasks": (evidence(run(task("", 999))), "at_cap", None),
    "nothing explains it": (evidence(run(task(""))), "not_scheduled", None),
    "future date": (evidence(run(task(""), date=NOW + timedelta(days=1))), "future_date", None),
    "failed before": (evidence(run(task(""), predecessor=before("failed", "failed"))), "depends_on_past", "critical"),
    "cancelled before": (evidence(run(task(""), predecessor=before("failed", ""))), "depends_on_past", "critical"),
    "absent before": (
        evidence(run(task(""), predecessor=before("success", "", None, lacks_task=True))),
        *("depends_on_past", "critical"),
    ),
    "running before": (
        evidence(run(task(""), predecessor=before("running", "running", None))),
        "depends_on_past",
        None,
    ),
    "cleared before": (evidence(run(task(""), predecessor=before("queued", ""))), "deadlock", "critical"),
    "just cleared": (
        evidence(run(task(""), predecessor=before("queued", "")._replace(since=at(995)))),
        "deadlock",
        None,
    ),
    "about to be released": (
        evidence(run(task(""), predecessor=before("failed", "failed", is_unreleased=True)), is_ordered=True),
        *("making_room", None),
    ),
    "released beside it": (
        evidence(run(task(""), predecessor=before("queued", "")), is_ordered=True, dag_limit=16),
        *("depends_on_past", None),
    ),
    "starved by its followers": (crowded(before("queued", "", is_of_backfill=True)), "batch_deadlock", "critical"),
    "starved by another's": (
        crowded(before("queued", "", None, is_of_backfill=True)),
        "behind_ordinary_runs",
        "critical",
    ),
    "behind a moving catch-up": (crowded(before("running", "running", None)), "behind_ordinary_runs", None),
    "behind a few stuck and many moving": (
        crowded(before("failed", "failed", None), size=5),
        "behind_ordinary_runs",
        None,
    ),
    "behind other backfills": (
        evidence(run(task(""), examined_at=at(5)), machinery=replace(HEALTH, backfills_being_served=20)),
        *("behind_other_backfills", None),
    ),
    "a date with no run": (awaiting(dates=[day(1)]), "upstream_missing", "critical"),
    "a date behind the schedule": (awaiting(dates=[day(1)], next_date=day(90)), "upstream_missing", "critical"),
    "a date that is coming": (awaiting(dates=[day(1)], next_date=day(1)), "sensor", None),
    "a date under way": (awaiting((1, "running", None), dates=[day(1)]), "sensor", None),
    "a date that failed": (awaiting((1, "failed", -99), dates=[day(1)]), "upstream_failed", "critical"),
    "a date that has just succeeded": (awaiting((1, "success", 900), dates=[day(1)]), "sensor", None),
    "no such DAG": (awaiting(exists=False), "upstream_missing", "critical"),
    "an unknown date, and no runs": (awaiting(), "upstream_missing", "warning"),
    "an unknown date, and runs under way": (awaiting((7, "queued", None)), "sensor", None),
    "an unknown date, and a run since it looked": (awaiting((7, "success", 900)), "sensor", None),
    "an unknown date, and a schedule nearby": (awaiting(next_date=day(8)), "sensor", None),
    "a sensor's first look": (awaiting(sensor=SENSOR._replace(state="running", since=at(999))), "sensor", None),
    "paused by Airflow": (
        evidence(dag_is_paused=True, cap=1, paused_for_failures_at=at(9)),
        "paused_by_airflow",
        "critical",
    ),
    "paused by a person": (evidence(run(task("scheduled", pool="nowhere")), dag_is_paused=True), "dag_paused", None),
    "backfill paused": (evidence(run(task("scheduled", pool="nowhere")), is_paused=True), "backfill_paused", None),
    "a scheduler restarts": (evidence(cap=1, machinery=AirflowHealth({"scheduler": at(950)})), "no_scheduler", None),
    "a scheduler is dead": (
        evidence(cap=1, machinery=AirflowHealth({"scheduler": at(900)})),
        "no_scheduler",
        "critical",
    ),
}


@pytest.mark.parametrize(("known", "cause", "severity"), CASES.values(), ids=CASES)
def test_the_cause_and_whether_it_is_a_finding(known, cause, severity):
    reason = reason_of(known, NOW)
    fault = blocked.detect(reason, NOW, known.blocked_by)

    assert (reason.cause, fault and fault.severity) == (cause, severity)
    assert not fault or (fault.facts["cause"] == cause and fault.advice)


def test_sensors_that_hold_the_pool_which_their_upstream_needs():
    sensor = task("running", task_id="wait", is_sensor=True, pool="full", instances=2)
    known = awaiting((1, "running", None), sensor=sensor, dates=[day(1)], tasks=[task("scheduled", pool="full")])
    assert reason_of(known, NOW).cause == "pool_deadlock"

    with_a_slot_of_another = replace(known.running[0], tasks=[sensor._replace(instances=1)])
    assert reason_of(replace(known, running=[with_a_slot_of_another]), NOW).cause == "sensor"


def test_the_advice_on_a_failed_predecessor_gives_the_order_that_works():
    waiting = [run(task(""), ordinal=n, predecessor=before("failed", "failed")) for n in (2, 3)]
    assert reason_of(evidence(*waiting), NOW).remedy.endswith(
        "mark the run of ordinal 3 queued, to free a place for it."
    )
    assert "queued" not in reason_of(evidence(*waiting, cap=3), NOW).remedy


@pytest.mark.parametrize(
    ("known", "needs_room"),
    [
        ({"following": Following(), "cap": 2, "dag_limit": 2}, True),
        ({"following": Following(), "cap": 2, "dag_limit": 16}, False),
        ({"following": Following(is_under_native=True), "cap": 2, "dag_limit": 16}, True),
        ({"is_ordered": True, "cap": 2, "dag_limit": 3}, False),
        ({"is_ordered": True, "cap": 2, "dag_limit": 2}, True),
    ],
)
def test_that_advice_goes_by_the_limit_that_airflow_applies_to_the_cleared_run(known, needs_room):
    waiting = [run(task(""), ordinal=n, predecessor=before("failed", "failed")) for n in (2, 3)]
    assert ("to free a place" in reason_of(evidence(*waiting, **known), NOW).remedy) == needs_room


def test_airflow_is_asked_only_about_the_tasks_that_are_next():
    idle = run(task(""), task("", task_id="publish"))
    known = evidence(idle, definition=shaped(downstream=["publish"]))
    assert [each.task_id for each in unexplained_tasks(idle, known, NOW)] == ["load"]


def test_a_persons_later_pause_is_not_airflows():
    by_airflow = event("dag_paused", 10, state="failed")
    assert pauses_for_failures([by_airflow, event("dag_resumed", 5)]) == {"orders": at(10)}
    assert pauses_for_failures([by_airflow, event("dag_resumed", 11), event("dag_paused", 12)]) == {}


@pytest.mark.parametrize("fields", [{"import_error": ""}, {"dag_is_stale": True}, {"machinery": AirflowHealth({})}])
def test_what_has_no_time_in_airflow_must_be_seen_to_last(fields):
    reason = reason_of(evidence(run(WORKING), **fields), NOW)
    assert [bool(blocked.detect(reason, NOW, seen_at=at(seconds))) for seconds in (990, 930)] == [False, True]
