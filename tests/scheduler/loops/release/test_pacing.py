"""Starts, windows, trials, yielding, failure rates and "Stop now", on a simulated clock."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from backfills.errors import PlainError
from backfills.linking import chains
from backfills.models import Action, Backfill, Chain, Finding
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from backfills.pacing.pace import Pace
from backfills.progress import at_work
from scheduler.loops import release
from tests.support.fake_airflow import day
from tests.support.fake_tasks import AROUND, CLUSTER
from tests.support.rig import outcomes

NIGHTS = {"window": "20:00-06:00 Europe/Berlin", "max_active_runs": "1"}
MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


def at(text):
    return datetime.fromisoformat(text).astimezone(UTC)


def rest(rig, backfill, turns=2):
    for _ in range(turns):
        rig.turn()
    return Backfill.objects.get(pk=backfill.pk)


def with_a_scheduler(rig):
    rig.database.insert("job", id=1, job_type="SchedulerJob", state="running", latest_heartbeat=timezone.now() + HOUR)
    rig.database.insert("slot_pool", id=1, pool="default_pool", slots=128, include_deferred=False)


class TestTheClock:
    @pytest.mark.parametrize(
        ("opens", "closes", "reopens"),
        [
            ("2027-03-27 20:00+01:00", "2027-03-28 06:00+02:00", "2027-03-28 20:00+02:00"),
            ("2027-10-30 20:00+02:00", "2027-10-31 06:00+01:00", "2027-10-31 20:00+01:00"),
        ],
        ids=["clocks go forward", "clocks go back"],
    )
    def test_dates_are_released_only_in_the_window_and_waiting_is_calm(
        self, fake, time_machine, opens, closes, reopens
    ):
        time_machine.move_to(at(opens) - 8 * HOUR)
        backfill = fake.launch(**NIGHTS)
        time_machine.move_to(at(opens) - MINUTE)
        backfill = rest(fake, backfill)
        assert (backfill.status, backfill.wait.cause, backfill.wait.is_blocked) == ("waiting", "outside_window", False)
        assert f"It resumes at {at(opens):%F %T} UTC." in backfill.wait.sentence and fake.airflow.writes == []

        time_machine.move_to(at(opens))
        fake.until("two dates", lambda: len(fake.airflow.runs) == 2)
        fake.control(backfill, "pause")
        rest(fake, backfill)
        time_machine.move_to(at(closes) - MINUTE)
        fake.control(backfill, "resume")
        fake.until("a third", lambda: len(fake.airflow.runs) == 3)
        time_machine.move_to(at(closes))
        fake.run_to(backfill, "waiting")
        time_machine.move_to(at(reopens) - MINUTE)
        backfill = rest(fake, backfill)
        assert outcomes(backfill) == [*["success"] * 3, "waiting", "waiting"]
        assert backfill.forecast.earliest > at(reopens) and not Finding.objects.filter(kind="stalled").exists()

        time_machine.move_to(at(reopens))
        fake.run_to(backfill, "success")

    def test_a_held_backfill_asks_nothing_of_airflow_and_is_due_when_its_start_comes(self, fake, time_machine):
        time_machine.move_to(at("2027-01-04 12:00+00:00"))
        backfill = rest(fake, fake.launch(start_at="12:30"))
        assert (backfill.is_ordered, backfill.wait.cause) == (True, "before_start")

        time_machine.move_to(at("2027-01-04 12:29:50+00:00"))
        fake.airflow.requests.clear()
        release.step(backfill.pk)
        due_at = Backfill.objects.get().due_at
        assert fake.airflow.requests == [] and abs(due_at - at("2027-01-04 12:30+00:00")) < timedelta(seconds=2)

    def test_a_run_that_would_pass_the_windows_end_waits_for_the_next(self, fake, time_machine):
        time_machine.move_to(at("2027-01-04 04:30+01:00"))
        fake.airflow.add_run(day(20), start_date=timezone.now() - 2 * HOUR)
        fake.sync()
        (blocker,) = fake.blockers(window="05:00-06:00", finish_in_window="yes")
        assert blocker.text.startswith("A run takes about 2 h, and no window is as long")

        backfill = rest(fake, fake.launch(**NIGHTS, finish_in_window="yes"))
        assert backfill.wait.sentence.endswith("too late for its window. It resumes at 2027-01-04 19:00:00 UTC.")
        fake.control(backfill, "set_pace", pace=Pace(window=backfill.pace.window))
        fake.run_to(backfill, "success")

    def test_a_run_that_hangs_is_still_called_stalled_outside_the_window(self, fake, time_machine):
        time_machine.move_to(at("2027-01-04 05:50+01:00"))
        backfill, fake.failing = fake.launch(**NIGHTS), None
        time_machine.shift(8 * HOUR)

        assert rest(fake, backfill).findings.filter(kind="stalled").exists()

    def test_a_native_backfill_cannot_be_paced(self, fake):
        assert [each.field for each in fake.blockers(mode="native", try_first="2")] == ["try_first"]
        with pytest.raises(PlainError, match="Only an ordered backfill"):
            fake.control(fake.launch(), "set_pace", pace=Pace())


class TestTryingFirst:
    def test_it_stops_tells_its_creator_and_goes_on_at_their_word(self, fake, post, admin_user):
        post.run(minutes=5)
        backfill = fake.run_to(fake.launch(try_first="2"), "waiting")
        assert outcomes(rest(fake, backfill)) == ["success", "success", *["waiting"] * 3]

        (mail,) = post.run(minutes=10)
        assert mail["Subject"].endswith("waits for your word: 2 of 2 dates succeeded.")
        text = " ".join(mail.get_body(["plain"]).get_content().split())
        assert "A date took under 1 s on average" in text and "the other 3 dates will end between" in text
        fake.control(backfill, "continue")
        fake.run_to(backfill, "success")
        assert ["ended: Succeeded" in each for each in post.subjects(minutes=20)] == [True]

    def test_a_failed_date_of_the_trial_can_be_retried_without_letting_the_others_go(self, fake):
        fake.failing = [day(1)]
        backfill = fake.run_to(fake.launch(try_first="2"), "waiting")
        fake.failing = ()
        fake.control(backfill, "retry")

        assert outcomes(rest(fake, backfill, 5)) == ["success", "success", *["waiting"] * 3]

    def test_a_new_pace_that_is_asked_for_just_after_their_word_does_not_undo_it(self, fake):
        backfill = fake.run_to(fake.launch(try_first="2"), "waiting")
        fake.control(backfill, "continue")
        action = fake.control(backfill, "set_pace", pace=Pace(try_first=2, stop_rate=(50, 10)))

        assert fake.run_to(backfill, "success").pace == Pace(stop_rate=(50, 10))
        assert "Going by their number, it" in fake.finish(action).message

    def test_a_plan_names_the_inputs_that_no_trial_holds_back(self, pipeline):
        plan = pipeline().plan(
            dag="mart", dates="2025-01-08", with_missing_upstream="yes", with_downstream="yes", try_first="1"
        )

        (warning,) = (each for each in plan.warning_remarks if each.code == "beyond_trial")
        assert warning.text.endswith("All the dates of staging run unasked.")

    def test_a_chain_tries_its_first_dates_all_the_way_down(self, pipeline):
        rig = pipeline()
        chain = rig.run_to(rig.chain(try_first="1"), "waiting")
        rig.until("the report", lambda: len(rig.airflow.built()) == 3)
        rig.run_to(chain, "waiting")

        assert len(chains.control(Chain.objects.get(), ActionKind.CONTINUE, user="admin")) == 1
        rig.run_to(chain, "success")


class TestYielding:
    def test_nothing_goes_while_a_scheduled_run_is_due_or_waits(self, fake):
        fake.airflow.dag["next_dagrun_run_after"] = timezone.now()
        with_a_scheduler(fake)
        backfill = rest(fake, fake.launch(yield_to_schedule="yes"))
        assert backfill.wait.sentence == "It is yielding to a scheduled run of orders, which is due."

        fake.airflow.dag["next_dagrun_run_after"], fake.failing = None, None
        fake.airflow.add_run(day(30), "queued")
        assert rest(fake, backfill).wait.sentence.endswith("which is waiting to start.") and fake.airflow.writes == []
        fake.failing = ()
        fake.run_to(backfill, "success")

    def test_yielding_without_end_is_called_blocked(self, fake, time_machine):
        fake.airflow.dag["next_dagrun_run_after"] = timezone.now()
        time_machine.move_to(timezone.now() + 8 * HOUR)
        with_a_scheduler(fake)
        time_machine.shift(-7 * HOUR)
        backfill = rest(fake, fake.launch(yield_to_schedule="yes"))
        time_machine.shift(5 * HOUR)
        assert not rest(fake, backfill).findings.exists()

        time_machine.shift(HOUR + MINUTE)
        assert [(each.kind, each.facts["cause"]) for each in rest(fake, backfill).findings.all()] == [
            ("blocked", "yielding")
        ]

    def test_it_keeps_within_its_pool_and_gives_way_to_ordinary_tasks_there(self, with_tasks):
        with_a_scheduler(rig := with_tasks(days=5))
        rig.airflow.pools[0]["slots"], rig.failing = 2, None
        backfill = rig.launch(reprocess="completed", yield_to_schedule="yes")
        for _ in range(4):
            [rig.airflow.start(run) for run in rig.airflow.in_state("queued")]
            rig.turn()
        assert outcomes(backfill) == ["running", "running", *["waiting"] * 3]

        # Its own re-runs look like scheduled ones, and are nothing to yield to.
        first, second = rig.airflow.in_state("running")
        second.instances["extract"].state, rig.airflow.pools[0]["occupied_slots"] = "scheduled", 1
        ordinary = rig.airflow.add_run(day(30), "running", tasks={"extract": "scheduled"})
        rig.airflow.end(first)
        assert rest(rig, backfill).wait.sentence == (
            "It is yielding to ordinary tasks of orders, which wait for pool default_pool."
        )
        ordinary.instances["extract"].state = "running"
        assert outcomes(rest(rig, backfill))[2] == "queued"


def test_a_rate_of_failures_stops_it_where_as_many_spread_out_do_not(fake):
    fake.failing = [day(number) for number in (1, 6, 7)]
    backfill = fake.run_to(fake.launch(to_date="2025-01-09", max_active_runs="1", stop_rate="25% of 4"), "stopped")

    assert backfill.halt_reason.splitlines() == [
        "Stopped after 2 of its last 4 runs failed",
        "6-7 January 2025 did not succeed, and the limit is 25% of the last 4.",
    ]
    fake.control(backfill, "skip")
    fake.run_to(backfill, "failed")


class TestStopNow:
    @pytest.mark.parametrize("mode", ["native", "ordered"])
    @pytest.mark.parametrize("was_cancelled", [False, True])
    def test_it_kills_only_the_backfills_own_running_runs(self, fake, time_machine, mode, was_cancelled):
        fake.failing = None
        backfill = fake.launch(mode=mode, max_active_runs="1")
        fake.airflow.schedule()
        ordinary = fake.airflow.add_run(day(30), "running")
        time_machine.move_to(timezone.now() + MINUTE)
        backfill = rest(fake, backfill)
        if was_cancelled:
            fake.finish(fake.control(backfill, "cancel"))
            fake.run_to(backfill, "cancelling")
        assert at_work.lines(backfill) == ["orders, 1 January 2025"]

        assert fake.finish(fake.control(backfill, "stop")).state == "done"
        fake.run_to(backfill, "cancelled")
        assert (fake.airflow.run_on(day(1)).state, ordinary.state) == ("failed", "running")

    def test_a_stopped_date_goes_no_step_further_and_can_be_retried(self, with_tasks):
        rig = with_tasks(days=1)
        rig.failing = None
        backfill = rig.launch(to_date="2025-01-01", tasks="extract load")
        rig.control(backfill, "stop")
        rig.run_to(backfill, "cancelled")
        rig.failing = ()
        rig.turn()
        assert rig.airflow.executed == []

        rig.control(backfill, "retry", options=RerunOptions(start_from="failed_tasks"))
        rig.run_to(backfill, "success")
        assert rig.airflow.executed == ["extract@1", "load@1"]

    def test_a_run_that_someone_clears_later_is_left_alone(self, fake):
        backfill = fake.launch(mode="ordered", max_active_runs="1")
        fake.until("a success", lambda: outcomes(backfill)[0] == "success")
        fake.control(backfill, "stop")
        fake.run_to(backfill, "cancelled")
        fake.airflow.record("clear_dag_run", fake.airflow.clear(fake.airflow.run_on(day(1))))
        fake.failing = None

        assert outcomes(rest(fake, backfill, 3))[0] == "queued"

    def test_a_teardown_that_was_still_to_be_cleared_runs(self, with_tasks):
        rig = with_tasks(CLUSTER, days=1, **AROUND)
        rig.failing = None
        backfill = rig.launch(to_date="2025-01-01", tasks="extract transform")
        rig.control(backfill, "stop")
        rig.turn()
        rig.failing = ()
        rig.run_to(backfill, "cancelled")

        assert rig.airflow.executed == ["down@1"]

    def test_it_needs_the_right_to_write(self, fake):
        backfill = fake.launch(mode="ordered")
        fake.deployment.is_watch_only = True
        fake.deployment.save()

        with pytest.raises(PlainError, match="watch-only"):
            fake.control(backfill, "stop")
        assert not Action.objects.filter(kind="stop").exists()
