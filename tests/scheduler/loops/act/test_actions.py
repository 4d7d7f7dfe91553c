"""Launching, controlling and marking, with answers lost and crashes at the worst moments."""

from datetime import timedelta

import httpx
import pytest
import time_machine
from django.utils import timezone

from backfills import actions
from backfills.errors import PlainError
from backfills.models import Action, Backfill, Deployment
from scheduler.loops.act import controls, once
from tests.support.fake_airflow import Crash, day
from tests.support.rig import outcomes

CREATE = "POST /backfills$"
LOST_ANSWERS = [httpx.ReadTimeout("slow"), 500, 504, Crash()]


@pytest.fixture
def impatient(monkeypatch):
    for module, name in ((once, "CREATE_SETTLES_IN"), (once, "CLEAR_SETTLES_IN"), (controls, "QUIET_AFTER_CREATION")):
        monkeypatch.setattr(module, name, timedelta(seconds=-1))


class TestLaunch:
    def test_it_sends_the_plan_with_its_last_date_as_the_end(self, fake):
        backfill = fake.launch(direction="reverse", max_active_runs="3", conf='{"a": 1}')

        (made,) = fake.airflow.backfills
        assert (made.to_date, made.max_active_runs, made.dag_run_conf) == (day(5), 3, {"a": 1})
        assert backfill.is_reversed and backfill.total == 5

    def test_a_double_click_makes_one_backfill(self, fake):
        plan = fake.plan()
        first, second = (actions.launch(plan, user="admin") for _ in range(2))

        assert fake.finish(first).state == "done" and second == first == actions.launch(plan, user="admin")
        assert fake.airflow.writes == ["POST /backfills"]

    def test_two_plans_for_one_dag_are_not_launched_together(self, fake):
        first, second = fake.plan(), fake.plan()
        actions.launch(first, user="admin")
        with pytest.raises(PlainError, match="Another launch"):
            actions.launch(second, user="admin")

    def test_a_large_one_needs_its_risk_accepted(self, fake):
        with pytest.raises(PlainError, match="over 2 minutes"):
            actions.launch(fake.plan(from_date="2011-01-01"), user="admin")

    @pytest.mark.parametrize("mode", ["native", "ordered", "mark_success"])
    def test_it_asks_again_if_airflow_has_changed(self, fake, mode):
        action = fake.request_launch(mode=mode)
        fake.airflow.add_run(day(2))

        assert "Airflow has changed" in fake.finish(action).message
        assert fake.airflow.writes == []
        assert action.plan.replacement.counts == {"create": 4, "skip": 1}

    def test_a_difference_is_reported_afterwards(self, fake):
        action = fake.request_launch()
        fake.airflow.fail(CREATE, before=lambda: fake.airflow.add_run(day(2)))

        assert "differs from the plan on 1 date: 2025-01-02" in fake.finish(action).message

    @pytest.mark.parametrize("fault", LOST_ANSWERS, ids=repr)
    def test_a_lost_answer_is_looked_up_and_adopted(self, fake, fault):
        fake.airflow.fail(CREATE, after=fault)

        backfill = fake.launch()

        assert fake.airflow.writes == ["POST /backfills"]
        assert "adopted" in backfill.actions.get().steps[-1]["text"]

    def test_a_request_that_may_have_been_lost_is_sent_again_only_when_a_person_says_so(self, fake, impatient):
        fake.airflow.fail(CREATE, before=httpx.ReadTimeout("slow"))
        action = fake.finish(fake.request_launch())
        assert (action.state, fake.airflow.writes) == ("asking", [])

        actions.answer(action.pk, user="admin", go_on=True)

        assert fake.finish(action).state == "done"
        assert fake.airflow.writes == ["POST /backfills"]

    def test_a_request_that_never_left_is_simply_tried_again(self, fake):
        fake.airflow.fail(CREATE, before=httpx.ConnectError("refused"))
        assert fake.launch().total == 5

    def test_a_refusal_fails_it(self, fake):
        fake.airflow.fail(CREATE, before=403)
        assert "forbids" in fake.finish(fake.request_launch()).message

    def test_switching_to_watch_only_stops_an_accepted_action(self, fake):
        action = fake.request_launch()
        Deployment.objects.update(is_watch_only=True)

        assert "watch-only" in fake.finish(action).message
        assert fake.airflow.writes == []


class TestControls:
    def test_pause_resume_and_cancel(self, fake, impatient):
        fake.failing = None
        backfill = fake.launch()
        for kind, status in (("pause", "paused"), ("resume", "queued"), ("cancel", "cancelled")):
            assert fake.finish(fake.control(backfill, kind)).state == "done"
            fake.run_to(backfill, status)
        with pytest.raises(PlainError, match="closed"):
            fake.control(backfill, "resume")

    def test_a_cancel_waits_until_the_runs_exist(self, fake, impatient):
        fake.failing = None
        fake.launch()
        links, runs = fake.airflow.links, fake.airflow.runs
        fake.airflow.links, fake.airflow.runs = [], {}
        Backfill.objects.all().delete()
        fake.sync()
        action = fake.control(Backfill.objects.get(status="creating"), "cancel")

        fake.turn()
        assert "finished creating" in Action.objects.get(pk=action.pk).message
        assert not fake.airflow.backfills[0].completed_at

        fake.airflow.links, fake.airflow.runs = links, runs
        assert fake.finish(action).state == "done"

    def test_a_cancel_whose_answer_is_lost_still_ends_well(self, fake, impatient):
        fake.failing = None
        backfill = fake.launch()
        fake.airflow.fail("cancel", after=500)
        assert fake.finish(fake.control(backfill, "cancel")).state == "done"


class TestRetry:
    def failed_backfill(self, fake):
        fake.failing = (day(2), day(4))
        backfill = fake.run_to(fake.launch(), "failed")
        fake.failing, fake.airflow.started = (), []
        return backfill

    def cancelled_backfill(self, fake):
        """Ordinals 1, 2, 4 and 5 are cancelled, and 3 was skipped for its older failure."""
        fake.failing = None
        fake.airflow.add_run(day(3), "failed")
        backfill = fake.launch(conf='{"a": 1}')
        fake.airflow.control(1, "cancel")
        fake.failing = ()
        return fake.run_to(backfill, "cancelled")

    def test_selected_runs_only(self, fake):
        backfill = self.failed_backfill(fake)
        with pytest.raises(PlainError, match="not 1 January 2025"):
            fake.control(backfill, "retry", ordinals=[1, 4])

        fake.finish(fake.control(backfill, "retry", ordinals=[4]))

        assert fake.airflow.started == [day(4)]

    @pytest.mark.parametrize("fault", LOST_ANSWERS, ids=repr)
    def test_a_clear_that_landed_is_not_repeated_even_if_the_run_fails_again(self, fake, fault):
        backfill = self.failed_backfill(fake)

        def land_and_fail_again():
            fake.airflow.end(fake.airflow.run_on(day(2)), "failed")

        fake.airflow.fail("clear", after=fault)
        action = fake.control(backfill, "retry")
        fake.work()
        land_and_fail_again()

        assert fake.finish(action).message == "Sent 2 runs to run again."
        assert [fake.airflow.run_on(day(n)).clear_number for n in (2, 4)] == [1, 1]

    def test_a_clear_in_doubt_asks(self, fake, impatient):
        backfill = self.failed_backfill(fake)
        fake.airflow.fail("clear", before=httpx.ReadTimeout("slow"))

        action = fake.finish(fake.control(backfill, "retry"))

        assert (action.state, fake.airflow.started) == ("asking", [])
        actions.answer(action.pk, user="admin", go_on=False)
        assert fake.finish(action).state == "failed"

    def test_a_cancelled_backfill_is_rerun_stretch_by_stretch_and_never_cleared(self, fake):
        backfill = self.cancelled_backfill(fake)
        fake.airflow.fail(CREATE, after=Crash())

        fake.finish(fake.control(backfill, "retry"))
        fake.run_to(Backfill.objects.latest("pk"), "success")

        made = [(b.from_date.day, b.to_date.day, b.dag_run_conf) for b in fake.airflow.backfills[1:]]
        assert made == [(1, 2, {"a": 1}), (4, 5, {"a": 1})]
        assert [date.day for date in fake.airflow.started] == [1, 2, 4, 5]
        assert not any("clear" in write for write in fake.airflow.writes)
        assert outcomes(backfill) == ["taken_over", "taken_over", "skipped", "taken_over", "taken_over"]

    def test_a_date_that_has_succeeded_since_is_left_alone(self, fake):
        backfill = self.cancelled_backfill(fake)
        action = fake.control(backfill, "retry")
        fake.airflow.end(fake.airflow.run_on(day(1)))

        assert "1 had changed since" in fake.finish(action).message
        assert fake.airflow.backfills[1].from_date == day(2)

    def test_a_backfill_cancelled_after_the_click_is_not_cleared_either(self, fake):
        fake.failing = (day(1),)
        backfill = fake.launch(max_active_runs="1")
        fake.until("a failure", lambda: "failed" in outcomes(backfill))
        action = fake.control(backfill, "retry", ordinals=[1])
        fake.airflow.control(1, "cancel")

        assert fake.finish(action).state == "done"
        assert not any("clear" in write for write in fake.airflow.writes)

    def test_a_cancel_that_lands_just_before_the_clear_strands_nothing(self, fake):
        fake.failing = (day(1),)
        backfill = fake.launch(max_active_runs="1")
        fake.until("a failure", lambda: "failed" in outcomes(backfill))
        fake.failing = ()
        fake.airflow.fail("clear", before=lambda: fake.airflow.control(1, "cancel"))

        fake.finish(fake.control(backfill, "retry", ordinals=[1]))

        fake.until("the re-run", lambda: fake.airflow.run_on(day(1)).state == "success")


class TestMarkSuccess:
    def catch_up(self, fake, **dag):
        fake.airflow.dag |= {"catchup": True, "next_dagrun_logical_date": day(1), **dag}
        return fake.request_launch(mode="mark_success")

    def parse(self, fake):
        fake.airflow.dag["next_dagrun_logical_date"] = day(6)

    @pytest.mark.parametrize("crash", [None, "PATCH /dags/orders$", CREATE, "pause", "dagRuns/.*01-03", "unpause"])
    def test_no_task_starts_wherever_we_crash(self, fake, crash):
        action = self.catch_up(fake)
        if crash:
            fake.airflow.fail(crash, after=Crash())

        fake.until("the marks", lambda: "parse the DAG" in Action.objects.get().message)
        assert fake.airflow.dag["is_paused"]
        self.parse(fake)

        assert fake.finish(action).message == "Marked 5 runs successful; no task ran."
        assert (fake.airflow.started, fake.airflow.dag["is_paused"]) == ([], False)
        assert outcomes(action.backfill) == ["marked_success"] * 5
        assert not fake.airflow.backfills[0].is_paused

    def test_a_dag_that_was_paused_stays_paused(self, fake):
        action = self.catch_up(fake, is_paused=True)
        fake.turn()
        self.parse(fake)

        assert fake.finish(action).state == "done" and fake.airflow.dag["is_paused"]

    def test_someone_unpausing_half_way_starts_nothing(self, fake):
        action = self.catch_up(fake)
        fake.airflow.fail(
            "dagRuns/.*01-02", after=lambda: (fake.airflow.dag.update(is_paused=False), fake.airflow.schedule())
        )
        fake.turn()
        self.parse(fake)

        assert (fake.finish(action).state, fake.airflow.started) == ("done", [])

    def test_runs_that_did_start_are_owned_up_to(self, fake):
        action = self.catch_up(fake)
        fake.airflow.fail(CREATE, after=lambda: fake.airflow.start(fake.airflow.run_on(day(1))))
        fake.turn()
        self.parse(fake)

        assert "ran instead of being marked: backfill__2025-01-01" in fake.finish(action).message

    def test_a_range_that_ends_on_a_manual_run(self, fake):
        fake.airflow.add_run(day(5), run_type="manual")
        action = self.catch_up(fake)
        fake.turn()
        fake.airflow.dag["next_dagrun_logical_date"] = day(5)

        assert fake.finish(action).state == "done"

    def test_a_refusal_half_way_leaves_the_dag_paused_and_says_so(self, fake):
        action = self.catch_up(fake)
        fake.airflow.fail("PATCH .*dagRuns/.*01-02", before=403)

        assert "is left paused" in fake.finish(action).message
        assert fake.airflow.dag["is_paused"]

    def test_a_refused_creation_unpauses_the_dag_again(self, fake):
        action = self.catch_up(fake)
        fake.airflow.fail(CREATE, before=403)

        assert fake.finish(action).state == "failed" and not fake.airflow.dag["is_paused"]


def test_a_cancel_says_why_it_waits_for_a_backfill_that_cannot_be_read(fake):
    fake.failing = None
    backfill = fake.launch()
    Backfill.objects.update(read_due=True, read_error="The server is on fire.")
    action = fake.control(backfill, "cancel")

    fake.work()
    action.refresh_from_db()
    assert action.message.endswith("its runs cannot be read. The server is on fire.")

    with time_machine.travel(timezone.now() + timedelta(hours=2)):
        fake.work()
    assert fake.airflow.backfills[0].completed_at


def test_a_marking_whose_pause_is_refused_does_not_say_that_the_dag_is_left_paused(fake):
    fake.airflow.refused["PATCH /dags/orders$"] = 403
    action = fake.finish(fake.request_launch(mode="mark_success"))
    assert action.state == "failed" and "left paused" not in action.message
