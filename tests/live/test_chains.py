"""Links, stale dates and chains on a real Airflow."""

from collections import Counter
from datetime import timedelta

import pytest

from backfills.linking import chain_report, chains
from backfills.models import Action, Chain
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from backfills.planning.facts import Period
from scheduler.airflow.api.calls import clear_tasks_call
from scheduler.loops.act import once
from tests.support.contract import check_what_a_sensor_shows
from tests.support.fake_airflow import DAY, day
from tests.support.killing import Killing
from tests.support.real_airflow import LiveLoops
from tests.support.waiting import wait_for

HOUR = timedelta(hours=1)
MONDAYS, BAD_DAYS = (day(6), day(13)), (day(14), day(15))
DAILY = ("day_total", "day_peak")
BAD_HOURS = (day(14) + 3 * HOUR, day(14) + 23 * HOUR, day(15))


def name(dag, date):
    return f"{dag}_{date:%Y-%m-%dT%H}"


def history(airflow, values):
    """Two weeks with three wrong hours. What the test does not run again is marked successful, with its values."""
    client = airflow.client

    def run(dag, date, value=None):
        client.trigger(dag, name(dag, date), Period(date), {})
        if value is not None:
            client.mark(dag, name(dag, date), "success")
            (values / name(dag, date)).write_text(str(value))

    for hour in (BAD_DAYS[0] + number * HOUR for number in range(48)):
        (values / name("source", hour)).write_text(str(hour.hour + 1))
        run("hours", hour, 9000 if hour in BAD_HOURS else hour.hour + 1)
    for date in map(day, range(6, 20)):
        run("day_total", date, None if date in BAD_DAYS else 300)
        run("day_peak", date + 26 * HOUR, None if date in BAD_DAYS else 24)
    # Marking a run only skips its tasks.
    airflow.sql("UPDATE task_instance SET state = 'success' WHERE state = 'skipped' AND run_id LIKE dag_id || '_2025%'")
    for dag in ("hours", "day_total", "day_peak", "week"):
        airflow.unpause(dag)
    wait_for("the days", lambda: all(len(client.runs(each, states=["success"])) == 14 for each in DAILY), 180)
    for date in MONDAYS:
        run("week", date)
    wait_for("the weeks", lambda: len(client.runs("week", states=["success"])) == 2, 180)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_one_plan_mends_three_hours_up_to_the_week_through_worker_kills(airflow, tmp_path, monkeypatch):
    monkeypatch.setattr(once, "CLEAR_SETTLES_IN", timedelta(seconds=2))
    (values := airflow.home / "values").mkdir()
    airflow.wait_for("the pipeline", lambda: airflow.client.dag("week"))
    history(airflow, values)
    figure, right = values / name("week", MONDAYS[1]), 7 * 300 + 7 * 24
    assert int(figure.read_text()) > right
    weeks = {date: [date + number * DAY for number in range(7)] for date in MONDAYS}
    check_what_a_sensor_shows(airflow.client, "week", "wait_day_total", "day_total", weeks)

    loops = LiveLoops(airflow)
    loops.follow_links()
    rules = {str(each): str(each.strands[0].rule) for each in loops.deployment.links.filter(upstream__name="hours")}
    assert rules == {
        "hours → day_total": "24 dates, from the same date to 23 hours later",
        "hours → day_peak": "24 dates, from 1 day 2 hours earlier to 3 hours earlier",
    }
    before, killing = len(airflow.executed("pipeline")), Killing(loops, tmp_path)
    listed = ",".join(each.isoformat() for each in BAD_HOURS)
    loops.request_launch(dag="hours", dates=listed, reprocess="completed", with_downstream="yes")

    def has_succeeded():
        killing.work()
        assert not list(Action.objects.filter(state="failed").values_list("message"))
        chain = Chain.objects.first()
        # A kill just before a clear leaves it unknown whether that landed, so a person decides.
        if chain and chain.status == "stopped" and not chains.refusal(chain, ActionKind.RETRY):
            chains.control(chain, ActionKind.RETRY, user="admin", options=RerunOptions(start_from="failed_tasks"))
        return chain and chain.status == "success"

    wait_for("the chain", has_succeeded, 300)
    ran = airflow.executed("pipeline")[before:]
    hours = [f"hours.compute@{each:%Y-%m-%dT%H}" for each in BAD_HOURS]
    inputs = {
        "day_total.{}@2025-01-14T00": hours[:2],
        "day_total.{}@2025-01-15T00": hours[2:],
        "day_peak.{}@2025-01-15T02": hours[:2],
        "day_peak.{}@2025-01-16T02": hours[2:],
    }
    after = {run.format(task): found for run, found in inputs.items() for task in ("wait_hours", "compute")}
    days = [run.format("compute") for run in inputs]
    after |= {f"week.{task}@2025-01-13T00": days for task in ("wait_day_total", "wait_day_peak", "compute")}
    assert int(figure.read_text()) == right
    assert Counter(ran) == Counter([*hours, *after]) and len(killing.steps) == 2 * 4
    assert all(ran.index(each) < ran.index(reader) for reader, found in after.items() for each in found)

    def stale():
        loops.follow_links()
        found = loops.deployment.findings.unresolved().filter(kind="stale_downstream")
        return {(each.key, each.dag.name, *each.facts["stale_dates"]) for each in found}

    loops.sync()
    assert stale() == set()
    airflow.client.send(clear_tasks_call("hours", name("hours", BAD_HOURS[2]), [("compute", -1)]))
    loops.until("the findings", lambda: len(stale()) == 4)
    assert stale() == {
        ("hours", "day_total", day(15).isoformat()),
        ("hours", "day_peak", (day(16) + 2 * HOUR).isoformat()),
        *((each, "week", day(13).isoformat()) for each in ("day_total", "day_peak")),
    }


def test_the_runs_that_a_trigger_and_an_asset_start_are_followed_and_not_repeated(airflow, loops):
    for dag in ("by_trigger", "by_asset", "source_of_triggers"):
        airflow.unpause(dag)
    loops.follow_links()
    chain = loops.launch(dag="source_of_triggers", dates="2025-01-01", with_downstream="yes").chain
    loops.run_to(chain, "success")

    assert sorted(chain_report.triggered_lines(chain)) == [
        f"Airflow triggers {dag} from the runs of source_of_triggers. Of their dates, 1 led to a run that succeeded."
        for dag in ("by_asset", "by_trigger")
    ]
    assert [len(airflow.client.runs(dag)) for dag in ("by_asset", "by_trigger")] == [1, 1]
