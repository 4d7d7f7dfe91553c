"""Green runs that did not do their work, and waits that cannot end. Each test runs its cases side by side."""

from datetime import timedelta
from functools import partial

import pytest

from backfills import repairs
from backfills.models import Backfill
from backfills.planning.facts import Period
from backfills.progress import failures, report_text, stored_tasks
from backfills.progress.report import report_of
from scheduler import checking
from scheduler.access import database_of
from scheduler.airflow import releases
from scheduler.airflow.api.calls import task_path
from scheduler.loops import errors
from tests.support.fake_airflow import day
from tests.support.real_airflow import LiveLoops
from tests.support.rig import outcomes

THREE_DAYS = {"from_date": "2025-01-01", "to_date": "2025-01-03", "max_active_runs": "1"}


class Watchers:
    """One Airflow, watched by its database and by its API alone."""

    def __init__(self, airflow, loops):
        self.airflow, self.loops, self.by_api = airflow, loops, LiveLoops(airflow, "hosted", by_api=True)

    def until(self, what, probe):
        def after_a_turn():
            self.by_api.sync()
            for each in (self.loops, self.by_api):
                errors.catch_up(each.deployment)
            return probe()

        self.loops.until(what, after_a_turn)

    def both(self, dag):
        return list(Backfill.objects.filter(dag__name=dag).order_by("deployment"))


def start(airflow, loops, dag, **typed):
    backfill = loops.launch(dag=dag, **THREE_DAYS | typed)
    airflow.unpause(dag)
    return backfill


def open_finding(backfill, kind):
    return backfill.findings.unresolved().filter(kind=kind).first()


def checked(loops, dag, **options):
    with database_of(loops.deployment) as database:
        found = checking.check(database, history=timedelta(days=1), **options)
    return {each["kind"]: each for each in found if each["dag_id"] == dag}


def test_each_case_gets_its_answer_by_database_and_by_api(airflow, loops):
    airflow.client.api.call("POST", "/pools", json={"name": "slim", "slots": 2})
    airflow.failure_switch("hiding", "2025-01-02").touch()
    airflow.failure_switch("hiding", "2025-01-03").write_text("kill")
    airflow.failure_switch("failing_in_a_row", "2025-01-03").touch()
    warned = {"without_its_pool": "pool_missing", "wider_than_its_pool": "pool_too_small"}
    for dag, code in (warned | {"only_latest": "latest_only_skips"}).items():
        assert code in [each.code for each in loops.plan(dag=dag, **THREE_DAYS).warning_remarks]
    causes = warned | {"awaiting_the_retired": "upstream_missing", "failing_in_a_row": "paused_by_airflow"}
    for dag in (*causes, "hiding", "only_latest"):
        start(airflow, loops, dag, direction="reverse" if dag == "failing_in_a_row" else "forward")
    start(airflow, loops, "timing_out", to_date="2025-01-01")
    for dag in ("hiding", "only_latest", "timing_out"):
        loops.run_to(Backfill.objects.get(dag__name=dag), "success", "failed")
    watchers = Watchers(airflow, loops)

    def are_all_found():
        blocks = [open_finding(each, "blocked") for dag in causes for each in watchers.both(dag)]
        hidden = [open_finding(each, "hidden_failure") for each in watchers.both("hiding")]
        are_certain = all(each and each.severity == "critical" for each in blocks)
        return len(blocks) == 8 and are_certain and all(each and ": " in each.evidence[0] for each in hidden)

    watchers.until("every finding", are_all_found)

    for dag, cause in causes.items():
        assert [open_finding(each, "blocked").facts["cause"] for each in watchers.both(dag)] == [cause] * 2
        assert checked(loops, dag)["blocked"]["cause"] == cause
    for backfill in watchers.both("awaiting_the_retired"):
        assert open_finding(backfill, "blocked").advice == "Backfill retired for 30 December 2024."
    for dag, kind, facts in (
        ("hiding", "hidden_failure", {"ordinals": [2, 3], "task_ids": ["transform"]}),
        ("only_latest", "nothing_ran", {"ordinals": [1, 2, 3], "task_ids": ["load"]}),
    ):
        for backfill in watchers.both(dag):
            assert open_finding(backfill, kind).facts == facts and backfill.status_label != "Succeeded"
        assert checked(loops, dag)[kind].items() >= facts.items()
    for backfill in watchers.both("hiding"):
        assert {tuple(each.ordinals): each.error for each in report_of(backfill).hidden_failures} == {
            (2,): "ValueError: no rows for 2025-01-02",
            (3,): "Its process was killed by SIGKILL, most likely for lack of memory",
        }
        assert backfill.dag.definition.graph["cluster.warm"][1:3] == (["extract"], ["cluster"])
    by_database, by_api = (stored_tasks.matrix_of(each) for each in watchers.both("hiding"))
    assert by_database.rows == by_api.rows
    assert by_database.spent["extract"] == pytest.approx(by_api.spent["extract"], abs=5)
    for backfill in watchers.both("timing_out"):
        (group,) = failures.groups(backfill)
        assert group.task_id == "crunch" and "dagrun_timeout of 10 s" in group.error
    assert "stalled" in checked(loops, "without_its_pool", now=airflow.client.api.now() + timedelta(hours=7))

    # The cures. A note and the error lines outlive the repair.
    hiding = watchers.both("hiding")[0]
    path = task_path("hiding", hiding.runs.get(ordinal=2).dag_run.run_id, "transform")
    airflow.client.api.call("PATCH", path, json={"note": "The export was late."})
    watchers.until("the note", lambda: all(report_of(each).notes for each in watchers.both("hiding")))
    for date in ("2025-01-02", "2025-01-03"):
        airflow.failure_switch("hiding", date).unlink()
    before, finding = len(airflow.executed("hiding")), open_finding(hiding, "hidden_failure")
    assert loops.finish(repairs.request_repair(finding, user="admin")).state == "done"
    airflow.client.api.call("POST", "/pools", json={"name": "nowhere", "slots": 1})
    mended = ("hiding", "without_its_pool")
    watchers.until(
        "the cures",
        lambda: all(each.status_label == "Succeeded" for dag in mended for each in watchers.both(dag)),
    )

    assert airflow.executed("hiding")[before:] == ["transform@2025-01-02", "transform@2025-01-03"]
    assert hiding.findings.get(pk=finding.pk).repaired_at
    for backfill in watchers.both("hiding"):
        text = report_text.markdown(report_of(backfill))
        assert "ValueError: no rows for 2025-01-02" in text and text.count("The export was late.") == 1
    assert not any(open_finding(each, "blocked") for each in watchers.both("without_its_pool"))
    for dag in ("wider_than_its_pool", "awaiting_the_retired"):
        airflow.client.set_dag_paused(dag, True)


def test_no_retry_makes_a_deadlock_and_one_made_in_airflow_is_repaired(airflow, loops):
    ordered = {"mode": "ordered", "stop_after_failures": "0"}
    modes = {"retried_here": {}, "cleared_there": {}, "retried_in_order": ordered, "retried_at_the_dags_limit": ordered}
    backfills = {}
    for dag, mode in modes.items():
        airflow.failure_switch(dag, "2025-01-01").touch()
        backfills[dag] = start(airflow, loops, dag, reprocess="failed", **mode)
    switches = [airflow.failure_switch("retried_twice_at_the_limit", f"2025-01-0{number}") for number in (1, 2)]
    for switch in switches:
        switch.touch()
    twice = start(airflow, loops, "retried_twice_at_the_limit", reprocess="failed", **ordered)
    loops.until("the failures", lambda: all(outcomes(each)[:2] == ["failed", "running"] for each in backfills.values()))
    loops.until("two failures", lambda: outcomes(twice) == ["failed", "failed", "running"])
    for switch in switches:
        switch.unlink()
    loops.control(twice, "retry")

    cleared = backfills["cleared_there"]
    for dag, backfill in backfills.items():
        airflow.failure_switch(dag, "2025-01-01").unlink()
        if backfill == cleared:
            airflow.client.clear(dag, backfill.runs.get(ordinal=1).dag_run.run_id)
        else:
            loops.control(backfill, "retry")
    deadlock = cleared.findings.unresolved().filter(kind="blocked", facts__cause="deadlock")
    loops.until("the deadlock", deadlock.exists)
    assert deadlock.get().facts["ordinals"] == [1, 2]
    assert loops.finish(repairs.request_repair(deadlock.get(), user="admin")).state == "done"

    for dag, backfill in backfills.items():
        loops.run_to(backfill, "success")
        assert airflow.executed(dag) == [f"transform@2025-01-0{number}" for number in (1, 1, 2, 3)]
        assert not backfill.findings.unresolved().exists()
    assert not loops.run_to(twice, "success").findings.unresolved().exists()


def test_ordinary_runs_that_wait_for_the_backfill_that_they_starve(airflow, loops):
    dag = "starving_itself"
    backfill = loops.launch(dag=dag, reprocess="failed", **THREE_DAYS)
    later = [airflow.client.trigger(dag, f"later_{number}", Period(day(number)), {}) for number in range(4, 26)]
    airflow.unpause(dag)
    try:
        if releases.examines_ordinary_runs_first(loops.deployment.airflow_version):
            loops.until("the deadlock", lambda: open_finding(backfill, "blocked"))
            finding = open_finding(backfill, "blocked")
            assert finding.summary.startswith("Deadlock: 22 ordinary runs of starving_itself wait")
            assert "fewer than 20" in finding.advice
    finally:
        for run in later[1:]:
            # Airflow answers 500 if the request deadlocks with its scheduler.
            airflow.wait_for("the mark", partial(airflow.client.mark, dag, run.run_id, "failed"))
    loops.run_to(backfill, "success")
    assert not open_finding(backfill, "blocked")


def test_runs_cleared_together_in_airflow_exceed_an_ordered_backfills_cap(airflow, loops):
    dag = "cleared_past_its_cap"
    backfill = loops.run_to(start(airflow, loops, dag, mode="ordered", to_date="2025-01-02"), "success")

    everything = {"only_failed": False, "reset_dag_runs": True, "dry_run": False}
    airflow.client.api.call("POST", f"/dags/{dag}/clearTaskInstances", json=everything)

    loops.until("the finding", lambda: open_finding(backfill, "cap_exceeded"))
    assert open_finding(backfill, "cap_exceeded").facts == {"ordinals": [1, 2], "peak": 2, "cap": 1}
