"""Plans that reach other DAGs, and the chains that they launch."""

import httpx
import pytest

from backfills import actions
from backfills.errors import PlainError
from backfills.linking import chain_report, chains, links, waves
from backfills.models import Backfill, Chain, Finding, Plan
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from backfills.planning import checks
from scheduler.loops.act import once
from tests.support.fake_airflow import DAY, day
from tests.support.fake_pipeline import HOUR, shop
from tests.support.rig import outcomes

both_ways = pytest.mark.parametrize("by_api", [False, True], ids=["by database", "by API"])
FROM_FAILED = RerunOptions(start_from="failed_tasks")


def steer(chain, kind, **options):
    return chains.control(chain, ActionKind(kind), user="admin", **options)


def days_of(rig, name, task_id="build"):
    return [date.day for dag, date in rig.airflow.built(task_id) if dag == name]


def texts(touched):
    return [each.text for each in touched]


class TestPlans:
    @both_ways
    def test_every_plan_says_what_it_makes_stale_and_offers_to_include_it(self, pipeline, by_api):
        rig = pipeline(by_api=by_api)
        stale = rig.plan(to_date="2025-01-02").reach.stale

        assert texts(stale) == ["mart on 2 dates: 2-3 January 2025.", "report on 2 dates: 2-3 January 2025."]
        with_mart = rig.plan(to_date="2025-01-02", **stale[0].offer).reach
        assert (with_mart.order, [each.dag_id for each in with_mart.stale]) == (["staging", "mart"], ["report"])
        with_report = rig.plan(to_date="2025-01-02", **stale[1].offer).reach
        assert (with_report.order, with_report.stale) == (["staging", "mart", "report"], [])

    def test_a_selection_that_writes_nothing_that_is_read_reaches_no_other_dag(self, pipeline):
        plan = pipeline().plan(tasks="tidy", with_downstream="yes")

        assert (plan.reach.stale, plan.reach.order) == ([], [])
        assert "nothing_downstream" in [each.code for each in plan.warning_remarks]

    @both_ways
    def test_missing_and_failed_inputs_are_needs_and_are_run_first_if_included(self, pipeline, by_api):
        def build(airflow):
            shop(airflow)
            staging = airflow.dags["staging"]
            del staging.runs[staging.run_on(day(2)).run_id]
            staging.run_on(day(3)).instances["publish"].state = "failed"

        rig = pipeline(build, by_api=by_api)
        asked = {"dag": "mart", "from_date": "2025-01-02"}
        (need,) = rig.plan(**asked).reach.needs
        assert need.text == "staging, which mart reads, is missing on 2 January 2025; failed on 3 January 2025."
        assert rig.plan(**asked, tasks="prepare").reach.needs == []

        rig.run_to(rig.launch(**asked, **need.offer).chain, "success")
        assert days_of(rig, "staging", "prepare") == [2, 3]
        assert (sorted(days_of(rig, "mart")), days_of(rig, "report")) == ([2, 3, 4, 5], [])

    def test_a_busy_dag_blocks_and_a_paused_one_warns_and_both_name_the_link(self, pipeline):
        rig = pipeline()
        rig.airflow.dags["report"].dag["is_paused"] = True
        assert "Link mart → report: DAG report is paused." in " ".join(
            texts(rig.plan(with_downstream="yes").warning_remarks)
        )

        other = rig.launch(dag="report", mode="ordered")
        (blocker,) = rig.blockers(with_downstream="yes")
        assert blocker.text.startswith(f"Link mart → report: Backfill #{other.pk} ") and blocker.backfill_pk == other.pk

    def test_a_cycle_blocks_a_chain_by_name_but_no_ordinary_plan(self, pipeline):
        rig = pipeline()
        links.declare(rig.deployment, "report", "mart", "1d", user="admin")

        (blocker,) = rig.blockers(with_downstream="yes")
        assert blocker.code == "cycle" and "mart → report" in blocker.text and "report → mart" in blocker.text
        assert [each.dag_id for each in rig.plan().reach.stale] == ["mart", "report"]

    @pytest.mark.parametrize(
        ("typed", "error"),
        [
            ({"with_dags": "mrat"}, "Did you mean mart?"),
            ({"dag": "mart", "with_dags": "staging"}, "No link leads from mart to staging."),
            ({"with_downstream": "yes", "mode": "native"}, "Only an ordered backfill can take other DAGs along."),
            ({"with_dags": " ".join(f"d{number}" for number in range(50))}, "That is 51 DAGs; a chain can have 50."),
        ],
    )
    def test_a_wrong_request_names_its_fault(self, pipeline, typed, error):
        assert error in " ".join(texts(pipeline().blockers(**typed)))

    def test_too_many_dags_are_refused_before_any_of_them_is_read(self, pipeline):
        rig = pipeline()
        for number in range(48):
            rig.deployment.dags.create(name=f"reader_{number}", is_stale=False)
            links.declare(rig.deployment, "report", f"reader_{number}", "0", user="admin")
        rig.airflow.requests.clear()

        assert texts(rig.blockers(with_downstream="yes")) == [
            "This chain has 51 DAGs; the limit is 50. Name those to include."
        ]
        assert not any("/dags/mart" in each or "reader" in each for each in rig.airflow.requests)

    def test_the_limit_on_runs_is_for_the_whole_chain(self, pipeline, monkeypatch):
        monkeypatch.setattr(checks, "MOST_RUNS", 14)

        assert [each.code for each in pipeline().blockers(with_downstream="yes")] == ["too_many_runs"]

    def test_so_is_that_on_pairs_of_dates(self, pipeline, monkeypatch):
        monkeypatch.setattr(waves, "MOST_NEEDS", 9)

        assert [each.code for each in pipeline().blockers(with_downstream="yes")] == ["too_many_needs"]

    def test_needs_that_lead_around_a_cycle_are_refused(self, pipeline):
        rig = pipeline()
        links.declare(rig.deployment, "mart", "staging", "0", user="admin")

        assert [each.code for each in rig.blockers(with_missing_upstream="yes")] == ["cycle"]

    def test_a_change_in_another_dag_launches_nothing_and_offers_a_new_plan(self, pipeline):
        rig = pipeline()
        plan = rig.plan(with_downstream="yes")
        links.switch_off(rig.deployment, "mart", "report", user="admin")
        action = rig.finish(actions.launch(plan, user="admin"))

        assert "What is to run in report is different now." in action.message and not Backfill.objects.exists()
        assert Plan.objects.get(replaces=plan).reach.order == ["staging", "mart"]

    def test_the_estimate_lets_the_dags_overlap(self, pipeline):
        rig = pipeline()
        typed = {"max_active_runs": "1", "tasks": "build publish"}
        alone, chained = rig.plan(**typed).seconds, rig.plan(**typed, with_downstream="yes").seconds

        assert alone < chained < 3 * alone


class TestRunning:
    @both_ways
    def test_a_date_goes_as_soon_as_its_own_inputs_are_new_and_only_from_the_link_onward(self, pipeline, by_api):
        rig = pipeline(by_api=by_api)
        rig.mark("tidy", "it mails the board", dag="report")
        rig.airflow.fix("staging", *map(day, range(1, 6)))
        chain = rig.run_to(rig.chain(max_active_runs="1"), "success")

        built = rig.airflow.built()
        assert rig.airflow.wrong() == {} and len(built) == len(set(built)) == 15
        assert built.index(("report", day(2))) < built.index(("staging", day(5)))
        assert {name for name, _ in rig.airflow.built("prepare")} == {"staging"}
        assert days_of(rig, "report", "tidy") == [] and chain.ended_at and not Finding.objects.exists()

    def test_a_day_waits_for_all_of_its_hours_that_are_rebuilt(self, pipeline):
        def build(airflow):
            airflow.add("staging", HOUR, until=2)
            airflow.add("mart", until=2, reads={"staging": [-number * HOUR for number in range(24)]})

        rig = pipeline(build)
        hours = [day(2) + number * HOUR for number in (0, 5, 23)]
        rig.run_to(rig.chain(dates=",".join(each.isoformat() for each in hours), max_active_runs="1"), "success")

        assert rig.airflow.built() == [*(("staging", each) for each in hours), ("mart", day(2))]

    def test_a_downstream_date_that_never_ran_gets_a_whole_run(self, pipeline):
        rig = pipeline()
        rig.run_to(rig.chain(from_date="2025-01-05", to_date="2025-01-07", reprocess="none"), "success")

        assert rig.airflow.built("prepare") == [("staging", day(7)), ("mart", day(8)), ("report", day(8))]

    def test_a_failed_input_holds_just_the_dates_that_need_it_until_a_retry(self, pipeline, time_machine):
        rig = pipeline()
        rig.airflow.breaking = {("staging", day(2), "build")}
        chain = rig.run_to(rig.chain(max_active_runs="1"), "stopped")

        assert days_of(rig, "report") == [2, 4, 5, 6] and chain.likely_end is None
        sentence = "mart is held on 3 January 2025, because staging on 2 January 2025 did not succeed."
        assert chain_report.held_lines(Chain.objects.get()) == [sentence]
        time_machine.move_to(later := rig.deployment.airflow_now() + HOUR)
        rig.database.insert("job", job_type="SchedulerJob", state="running", latest_heartbeat=later)
        rig.turn()
        assert [(each.kind, each.dag.name, each.facts) for each in Finding.objects.all()] == [
            ("blocked", "mart", {"cause": "input_failed", "ordinals": [2]})
        ]

        rig.airflow.breaking = set()
        steer(chain, "retry", options=FROM_FAILED)
        rig.run_to(chain, "success")
        assert days_of(rig, "report") == [2, 4, 5, 6, 3] and days_of(rig, "staging", "prepare") == [1, 2, 3, 4, 5]
        assert not Finding.objects.unresolved().exists()

    def test_a_failure_in_a_green_run_holds_its_readers(self, pipeline):
        def build(airflow):
            airflow.add("staging", tidy={"trigger_rule": "all_done"})
            airflow.add("mart", reads={"staging": [DAY]})

        rig = pipeline(build)
        rig.airflow.breaking = {("staging", day(1), "build")}
        chain = rig.run_to(rig.chain(to_date="2025-01-02"), "stopped")

        assert rig.airflow.dags["staging"].run_on(day(1)).state == "success"
        assert [outcomes(each) for each in chain.members] == [["failed", "success"], ["waiting", "success"]]

    def test_with_depends_on_past_no_date_passes_a_held_one(self, pipeline):
        def build(airflow):
            airflow.add("staging")
            airflow.add("mart", reads={"staging": [DAY]}, build={"depends_on_past": True})

        rig = pipeline(build)
        rig.airflow.breaking = {("staging", day(2), "build")}
        rig.run_to(rig.chain(), "stopped")

        assert days_of(rig, "mart") == [2]

    def test_a_run_that_someone_else_has_made_meanwhile_is_waited_for_and_run_again(self, pipeline):
        rig = pipeline()
        chain = rig.chain(from_date="2025-01-07", to_date="2025-01-07")
        rig.airflow.dags["mart"].has_run(day(8))
        rig.run_to(chain, "success")

        assert rig.airflow.wrong() == {} and days_of(rig, "mart") == [8]

    def test_a_downstream_run_that_has_yet_to_read_is_left_to_airflow(self, pipeline):
        rig = pipeline()
        rig.airflow.dags["mart"].add_run(day(8), "running")
        rig.sync()
        typed = {"from_date": "2025-01-06", "to_date": "2025-01-07"}
        assert "mart is at work on 8 January 2025" in " ".join(
            texts(rig.plan(**typed, with_downstream="yes").warning_remarks)
        )

        rig.run_to(rig.chain(**typed), "success")
        assert sorted(days_of(rig, "mart")) == [7, 8]

    def test_a_date_that_is_at_work_runs_again_and_holds_up_no_other(self, pipeline):
        rig = pipeline()
        staging, mart = (rig.airflow.dags[name] for name in ("staging", "mart"))
        staging.clear(staging.run_on(day(2)))
        busy = mart.run_on(day(2))
        busy.state, busy.instances["tidy"].state = "running", None
        mart._verdict = lambda run, task, usual=mart._verdict: None if run is busy else usual(run, task)
        rig.sync()
        chain = rig.chain(to_date="2025-01-03")
        rig.until("the other dates", lambda: days_of(rig, "report") == [3, 4])

        del mart._verdict
        rig.run_to(chain, "success")
        assert days_of(rig, "report") == [3, 4, 2]

    def test_a_date_that_had_failed_before_the_link_runs_as_a_whole(self, pipeline):
        rig = pipeline()
        rig.airflow.breaking = {("mart", day(2), "prepare")}
        rig.rerun("mart", day(2))
        rig.airflow.breaking = set()
        rig.run_to(rig.chain(to_date="2025-01-02"), "success")

        assert days_of(rig, "mart", "prepare") == [2]

    def test_a_cancelled_chain_ends_well_if_each_backfill_is_retried_by_itself(self, pipeline):
        rig = pipeline()
        steer(chain := rig.chain(to_date="2025-01-01"), "cancel")
        rig.run_to(chain, "cancelled")
        for member in chain.members[1:]:
            rig.control(member, "retry")

        assert rig.run_to(chain, "success").ended_at

    def test_a_clear_that_was_in_doubt_and_skipped_can_still_be_retried(self, pipeline, monkeypatch):
        monkeypatch.setattr(once, "CLEAR_SETTLES_IN", 0 * DAY)
        rig = pipeline()
        rig.airflow.fail("POST /dags/staging/.*clear$", before=httpx.ReadTimeout("slow"))
        chain = rig.run_to(rig.chain(to_date="2025-01-01"), "stopped")
        steer(chain, "skip")
        rig.turn()
        assert rig.airflow.built() == []

        steer(chain, "retry")
        rig.run_to(chain, "success")
        assert len(rig.airflow.built()) == 3

    def test_it_is_paused_resumed_cancelled_and_retried_as_one(self, pipeline):
        rig = pipeline()
        chain = rig.chain(max_active_runs="1")
        assert len(steer(chain, "pause")) == 3
        rig.run_to(chain, "paused")
        with pytest.raises(PlainError, match="This chain is already paused"):
            steer(chain, "pause")
        steer(chain, "resume")
        rig.until("a mart", lambda: days_of(rig, "mart"))
        assert Chain.objects.get().likely_end > rig.deployment.airflow_now()
        steer(chain, "cancel")
        rig.run_to(chain, "cancelled")
        assert len(rig.airflow.built()) < 15

        steer(chain, "retry")
        rig.run_to(chain, "success")
        assert len(rig.airflow.built()) == len(set(rig.airflow.built())) == 15


class TestTriggers:
    @staticmethod
    def build(airflow):
        airflow.add("staging", tidy={"task_type": "TriggerDagRunOperator", "trigger_dag_id": "mart"})
        airflow.add("mart", unseen={"staging": [0 * DAY]})

    @both_ways
    def test_a_dag_that_airflow_triggers_is_followed_and_not_run_again(self, pipeline, by_api):
        rig = pipeline(self.build, by_api=by_api)
        links.declare(rig.deployment, "staging", "mart", "0", user="admin")
        assert texts(rig.plan().reach.triggered) == ["Airflow triggers mart when task tidy of staging runs."]
        rig.airflow.dags["mart"].dag["is_paused"] = True
        chain = rig.chain(to_date="2025-01-02")
        rig.run_to(chain.root, "success")
        rig.turn()
        assert Chain.objects.get().status == "running" and len(chain.members) == 1

        rig.airflow.dags["mart"].dag["is_paused"] = False
        rig.run_to(chain, "success")
        assert len(days_of(rig, "mart")) == 2
        assert chain_report.triggered_lines(chain) == [
            "Airflow triggers mart from the runs of staging. Of their dates, 2 led to a run that succeeded."
        ]

    def test_a_triggered_run_that_fails_keeps_the_chain_from_being_green(self, pipeline):
        rig = pipeline(self.build)
        chain, mart = rig.chain(to_date="2025-01-01"), rig.airflow.dags["mart"]
        rig.until("the trigger", lambda: mart.in_state("queued"))
        mart.end(mart.in_state("queued")[0], "failed")

        assert rig.run_to(chain, "failed", "success").status == "failed"

    def test_without_the_triggering_task_it_is_an_ordinary_part_of_the_chain(self, pipeline):
        rig = pipeline(self.build)
        links.declare(rig.deployment, "staging", "mart", "0", user="admin")
        reach = rig.plan(except_tasks="tidy", with_downstream="yes").reach

        assert (reach.triggered, reach.order) == ([], ["staging", "mart"])

    def test_what_reads_a_triggered_dag_is_left_out_and_a_paused_one_is_named(self, pipeline):
        def build(airflow):
            self.build(airflow)
            airflow.add("report", reads={"staging": [0 * DAY], "mart": [0 * DAY]})
            airflow.dags["mart"].dag["is_paused"] = True

        plan = pipeline(build).plan(with_downstream="yes")

        assert (plan.reach.order, [each.dag_id for each in plan.reach.stale]) == (["staging"], ["report"])
        warnings = {each.code: each.text.partition(":")[0] for each in plan.warning_remarks}
        assert (warnings["beyond_trigger"], warnings["trigger_paused"]) == ("Link mart → report", "Link staging → mart")

    @pytest.mark.parametrize("dag", ["mart", "report"])
    def test_an_input_that_triggers_the_dag_which_needs_it_is_blocked(self, pipeline, dag):
        def build(airflow):
            self.build(airflow)
            airflow.add("report", reads={"mart": [0 * DAY]})

        rig = pipeline(build)
        links.declare(rig.deployment, "staging", "mart", "0", user="admin")
        (blocker,) = rig.blockers(dag=dag, dates="2025-01-07", with_missing_upstream="yes")

        assert blocker.code == "runs_twice" and "Backfill staging by itself first." in blocker.text

    def test_a_trigger_whose_run_cannot_be_found_is_no_success(self, pipeline):
        rig = pipeline(self.build)
        rig.airflow.refused["xcomEntries"] = 403

        assert rig.run_to(rig.chain(to_date="2025-01-01"), "finished", "success").status == "finished"
