"""Downstream dates that were built before their input was last rebuilt."""

from datetime import UTC, datetime

import pytest
from django.utils import timezone

from backfills import actions, findings
from backfills.linking import links, rebuilding
from backfills.models import Alert, Finding, Plan
from scheduler.loops import plan
from tests.support.fake_airflow import DAY, day
from tests.support.fake_pipeline import shop

both_ways = pytest.mark.parametrize("by_api", [False, True], ids=["by database", "by API"])


def repair(rig, downstream):
    finding = Finding.objects.get(dag__name=downstream, key="mart" if downstream == "report" else "staging")
    requested = rebuilding.request_plan(finding, user="admin")
    plan.step(requested.pk)
    launch = rig.finish(actions.launch(Plan.objects.get(pk=requested.pk), user="admin"))
    rig.run_to(launch.backfill.chain, "success")
    rig.sync()


@both_ways
def test_a_rerun_in_airflow_is_flagged_through_further_links_until_each_is_rebuilt(pipeline, by_api):
    rig = pipeline(by_api=by_api)
    rig.rerun("staging", day(2), day(3))

    assert rig.stale() == {"staging → mart": [3, 4], "mart → report": [3, 4]}
    direct, further = Finding.objects.order_by("pk")
    read = rig.airflow.dags["mart"].run_on(day(3)).instances["build"].start_date
    rebuilt = rig.airflow.dags["staging"].run_on(day(2)).instances["publish"].end_date
    assert direct.summary == "mart was built from old data of staging on 3-4 January 2025"
    assert direct.evidence[0] == (
        f"3 January 2025 read its input at {read:%F %T} UTC. staging was rebuilt at {rebuilt:%F %T} UTC."
    )
    assert further.evidence[0].endswith("and mart has not caught up.")
    assert Alert.objects.filter(kind="stale_downstream").count() == 2

    rig.rerun("mart", day(3))
    assert rig.stale() == {"staging → mart": [4], "mart → report": [3, 4]}
    rig.rerun("mart", day(4))
    rig.rerun("report", day(3), day(4))
    assert rig.stale() == {}


def test_a_sensor_that_passes_on_an_old_success_is_caught(pipeline):
    rig = pipeline()
    rig.rerun("mart", day(3))
    rig.rerun("staging", day(2))

    assert rig.stale()["staging → mart"] == [3]


def test_running_only_the_sensor_or_only_a_later_task_again_mends_nothing(pipeline):
    rig = pipeline()
    rig.rerun("staging", day(2))
    rig.rerun("mart", day(3), tasks={"wait_staging", "tidy"})

    assert rig.stale()["staging → mart"] == [3]


def test_a_rebuild_that_fails_leaves_the_date_stale(pipeline):
    rig = pipeline()
    rig.rerun("staging", day(2))
    rig.airflow.breaking = {("mart", day(3), "build")}
    rig.rerun("mart", day(3))

    assert rig.stale()["staging → mart"] == [3]


def test_a_task_that_the_reader_does_not_wait_for_makes_nothing_stale(pipeline):
    rig = pipeline()
    rig.rerun("staging", day(2), tasks={"tidy"})

    assert rig.stale() == {}


@both_ways
def test_the_schedule_and_retries_in_the_right_order_raise_nothing(pipeline, by_api):
    rig = pipeline(by_api=by_api)
    rig.airflow.breaking = {("staging", day(7), "build")}
    for name, number in (("staging", 7), ("mart", 8), ("report", 8)):
        rig.airflow.dags[name].add_run(day(number), "queued")
    rig.until("the failure", lambda: rig.airflow.dags["staging"].run_on(day(7)).state == "failed")
    rig.airflow.breaking = set()
    rig.rerun("staging", day(7))
    rig.until("the report", lambda: ("report", day(8)) in rig.airflow.built())
    rig.sync()

    assert not Finding.objects.exists()


def test_history_from_before_the_connection_raises_nothing(pipeline):
    def build(airflow):
        shop(airflow)
        staging = airflow.dags["staging"]
        staging.clear(staging.run_on(day(2)))
        staging.schedule()
        staging.schedule()

    rig = pipeline(build)
    rig.rerun("staging", day(2), tasks={"tidy"})

    assert not Finding.objects.exists()


def test_it_waits_until_the_upstream_backfill_has_ended(pipeline):
    rig = pipeline()
    backfill = rig.launch(mode="ordered", max_active_runs="1")
    rig.until("most of it", lambda: len(rig.airflow.built()) == 4)
    assert rig.stale() == {}

    rig.run_to(backfill, "success")
    assert rig.stale()["staging → mart"] == [2, 3, 4, 5, 6]


def test_a_chain_raises_nothing_for_what_it_covers_but_does_once_it_is_cancelled(pipeline):
    rig = pipeline()
    chain = rig.chain(to_date="2025-01-02")
    rig.control(chain.members[1], "pause")
    rig.run_to(chain.root, "success")
    rig.turn()
    assert not Finding.objects.exists()

    rig.control(chain.members[1], "cancel")
    rig.turn()
    assert rig.stale() == {"staging → mart": [2, 3]}


@both_ways
def test_a_clear_of_a_range_is_seen_although_no_run_was_seen_running(pipeline, by_api):
    rig = pipeline(by_api=by_api)
    staging = rig.airflow.dags["staging"]
    staging.clear(staging.run_on(day(2)))
    staging.schedule()
    staging.schedule()
    rig.deployment.events.create(airflow_id=1, at=datetime.now(UTC), kind="cleared", dag_id="staging", map_index=-1)
    rig.airflow.publish(rig.database)
    rig.follow_links()

    assert rig.stale()["staging → mart"] == [3]


def test_a_link_that_is_declared_later_finds_what_went_stale_and_one_switched_off_forgets_it(pipeline):
    def build(airflow):
        airflow.add("staging")
        airflow.add("mart", unseen={"staging": [DAY]})

    rig = pipeline(build)
    rig.rerun("staging", day(2))
    assert rig.stale() == {}

    for offsets, days in (("1d", [3]), ("0, 2d", [2, 4])):
        links.declare(rig.deployment, "staging", "mart", offsets, user="admin")
        rig.sync()
        assert rig.stale() == {"staging → mart": days}
    links.switch_off(rig.deployment, "staging", "mart", user="admin")
    rig.sync()
    assert rig.stale() == {}


def test_acknowledging_closes_it_until_another_date_goes_stale(pipeline):
    rig = pipeline()
    rig.rerun("staging", day(2))
    findings.acknowledge_all(list(Finding.objects.all()), user="admin", now=timezone.now())
    rig.rerun("staging", day(2), tasks={"tidy"})
    assert rig.stale() == {}

    rig.rerun("staging", day(4))
    assert rig.stale()["staging → mart"] == [3, 5]


@pytest.mark.parametrize("downstream", ["mart", "report"])
def test_the_repair_of_any_finding_rebuilds_a_whole_diamond_once(pipeline, downstream):
    def build(airflow):
        airflow.add("staging")
        airflow.add("mart", reads={"staging": [DAY]})
        airflow.add("audit", reads={"staging": [DAY]})
        airflow.add("report", reads={"mart": [0 * DAY], "audit": [0 * DAY]})

    rig = pipeline(build)
    rig.mark("tidy", "it mails the board", dag="report")
    rig.airflow.fix("staging", day(2))
    rig.rerun("staging", day(2))
    rig.airflow.executed.clear()
    repair(rig, downstream)

    assert sorted(rig.airflow.built()) == [("audit", day(3)), ("mart", day(3)), ("report", day(3))]
    assert rig.airflow.built("prepare") == [] and ("report", day(3)) not in rig.airflow.built("tidy")
    assert (rig.airflow.wrong(), rig.stale()) == ({}, {})


def test_links_that_form_a_cycle_do_not_keep_each_other_stale(pipeline):
    rig = pipeline()
    links.declare(
        rig.deployment, "report", "mart", "0", user="admin", upstream_tasks="prepare", downstream_tasks="tidy"
    )
    rig.rerun("staging", day(2))
    assert rig.stale() == {"staging → mart": [3], "mart → report": [3]}

    rig.rerun("mart", day(3))
    rig.rerun("report", day(3), tasks={"build", "publish"})
    assert rig.stale() == {}


def test_a_reader_that_was_at_work_while_its_input_was_rebuilt_is_stale_once_it_ends(pipeline):
    rig = pipeline()
    mart = rig.airflow.dags["mart"]
    run = mart.clear(mart.run_on(day(3)))
    mart.start(run)
    began = datetime.now(UTC)
    rig.rerun("staging", day(2))
    mart.end(run)
    run.instances["build"].start_date = began
    rig.sync()

    assert rig.stale()["staging → mart"] == [3]


def test_a_first_run_that_reads_a_stale_date_is_stale(pipeline):
    rig = pipeline()
    report = rig.airflow.dags["report"]
    del report.runs[report.run_on(day(3)).run_id]
    rig.rerun("staging", day(2))
    assert rig.stale() == {"staging → mart": [3]}

    report.has_run(day(3))
    rig.sync()
    assert rig.stale()["mart → report"] == [3]


def test_staleness_is_not_passed_on_by_tasks_that_come_before_the_stale_ones(pipeline):
    rig = pipeline()
    links.declare(rig.deployment, "staging", "mart", "1d", user="admin", downstream_tasks="tidy")
    rig.rerun("staging", day(2))

    assert rig.stale() == {"staging → mart": [3]}


def test_a_stopped_chain_keeps_nothing_quiet_that_it_does_not_cover(pipeline):
    rig = pipeline()
    rig.airflow.breaking = {("staging", day(1), "build")}
    rig.run_to(rig.chain(to_date="2025-01-01"), "stopped")
    rig.rerun("mart", day(5))

    assert rig.stale() == {"mart → report": [5]}
