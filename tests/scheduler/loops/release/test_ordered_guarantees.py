"""The five guarantees of docs/ordered.md, under crashes, lost replies, rival workers and outside edits."""

import copy
from contextlib import suppress
from datetime import datetime, timedelta

import httpx
import pytest
from django.db import transaction
from django.utils import timezone
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from backfills.errors import PlainError
from backfills.models import Backfill
from scheduler import leases
from scheduler.loops import release
from scheduler.loops.act import once
from tests.support.fake_airflow import Crash, FakeAirflow, day
from tests.support.fake_tasks import REPORT
from tests.support.rig import outcomes

DATES = 5
WRITE = "POST /dags/orders/(dagRuns|clearTaskInstances$)"
FAULTS = st.sampled_from([Crash(), httpx.ReadTimeout("slow"), httpx.ReadError("cut"), 500])


class Guarantees(RuleBasedStateMachine):
    rig = monkeypatch = None

    selection, chosen = {}, None

    @initialize(cap=st.integers(1, 3), reverse=st.booleans(), existing=st.sets(st.integers(1, DATES)))
    def launch(self, cap, reverse, existing):
        self.savepoint = transaction.savepoint()
        self.airflow = self.rig.airflow
        type(self.airflow).__init__(self.airflow)
        self.old = {day(number): copy.copy(self.airflow.add_run(day(number))) for number in sorted(existing)}
        self.order = sorted((day(number) for number in range(1, DATES + 1)), reverse=reverse)
        self.cap, self.released, self.is_held = cap, [], False
        self.watch_releases()
        typed = {"max_active_runs": str(cap), "direction": "reverse" if reverse else "forward"}
        action = self.rig.request_launch(mode="ordered", reprocess="completed", **typed, **self.selection)
        self.rig.work()
        action.refresh_from_db()
        self.backfill = action.backfill

    def teardown(self):
        if hasattr(self, "backfill"):
            self.can_still_finish()
        if hasattr(self, "savepoint"):
            transaction.savepoint_rollback(self.savepoint)

    def watch_releases(self):
        """Judge each release at the moment that Airflow carries it out. The loop would swallow an assertion."""
        airflow = self.airflow

        def check(date, task_ids=None):
            ours = [run for each in self.released if (run := airflow.run_on(each))]
            if task_ids and date in self.released:
                self.check_later_step(date, task_ids, ours)
                return
            problems = {
                "once": date in self.released,
                "clear of a run at work": (there := airflow.run_on(date)) and there.state in ("queued", "running"),
                "order": any(self.order.index(each) > self.order.index(date) for each in self.released),
                "gate": any(run.state == "queued" for run in ours),
                "cap": sum(run.state == "running" for run in ours) >= self.cap,
                "stop on failure": self.cap == 1 and any(map(self.has_failed, ours)),
                "pause or cancel": self.is_held and date not in self.may_still_go,
            }
            self.broken = [*getattr(self, "broken", []), *(name for name, is_so in problems.items() if is_so)]
            self.released.append(date)

        def trigger(body):
            date = datetime.fromisoformat(body["logical_date"])
            if not (airflow.run_on(date) or self.selection):
                check(date)
            return FakeAirflow._trigger(airflow, body)

        def clear(run, *task_ids, **options):
            check(run.logical_date, *task_ids)
            return type(airflow).clear(airflow, run, *task_ids, **options)

        airflow._trigger, airflow.clear = trigger, clear

    def has_failed(self, run):
        return run.state == "failed"

    def is_true(self, outcome, run):
        return outcome.endswith(run.state)

    def step(self):
        Backfill.objects.filter(completed_at=None).update(due_at=timezone.now())
        with suppress(Crash):
            release.step(self.backfill.pk)
        self.backfill.refresh_from_db()

    @rule()
    def a_worker_takes_a_step(self):
        self.step()

    @rule(fault=FAULTS, request=st.sampled_from([WRITE, "GET"]), landed=st.booleans())
    def a_call_goes_wrong(self, fault, request, landed):
        self.airflow.fail(request, **{"after" if landed else "before": fault})
        self.step()
        self.airflow.faults.clear()

    @rule(fault=FAULTS, landed=st.booleans())
    def the_next_release_goes_wrong(self, fault, landed):
        """By chance alone, a fault seldom meets a release."""
        for run in self.airflow.in_state("running") + self.airflow.in_state("queued"):
            self.airflow.end(run, "success")
        self.a_call_goes_wrong(fault, WRITE, landed)

    @rule(commits=st.integers(0, 3))
    def the_worker_dies_before_a_commit(self, commits):
        update, left = leases.Lease.update, iter(range(commits))

        def update_or_die(lease, **values):
            if next(left, None) is None:
                raise Crash
            update(lease, **values)

        with self.monkeypatch.context() as patch:
            patch.setattr(leases.Lease, "update", update_or_die)
            self.step()

    @rule(request=st.sampled_from([WRITE, "GET"]), landed=st.booleans(), has_expired=st.booleans())
    def a_second_worker_comes_during_a_call(self, request, landed, has_expired):
        def rival():
            if has_expired:
                Backfill.objects.update(leased_until=timezone.now() - timedelta(seconds=1))
            for _ in range(2):
                self.step()
                self.the_scheduler_starts_the_worst_one()

        self.airflow.fail(request, **{"after" if landed else "before": rival})
        self.step()
        self.airflow.faults.clear()

    @rule()
    def the_scheduler_starts_the_worst_one(self):
        if queued := self.airflow.in_state("queued"):
            self.airflow.start(max(queued, key=lambda run: self.order.index(run.logical_date)))

    @rule(index=st.integers(0, 2), state=st.sampled_from(["success", "success", "failed"]))
    def a_run_ends_or_is_marked(self, index, state):
        for run in (self.airflow.in_state("running") + self.airflow.in_state("queued"))[index : index + 1]:
            self.airflow.end(run, state)

    @rule()
    def every_run_fails_and_a_worker_looks(self):
        for run in self.airflow.in_state("running") + self.airflow.in_state("queued"):
            self.airflow.end(run, "failed")
        self.step()

    @rule(number=st.integers(1, DATES))
    def another_run_takes_a_date(self, number):
        if not self.airflow.run_on(day(number)):
            self.airflow.add_run(day(number))

    @rule()
    def a_cache_serves_a_cleared_runs_old_success(self):
        cleared = self.backfill.runs.filter(outcome__in=["queued", "running"], logical_date__in=self.old)
        before = dict(cleared.values_list("logical_date", "outcome"))
        stale = {self.old[date].run_id: self.old[date] for date in before}
        self.airflow._run = lambda run_id: stale.get(run_id) or FakeAirflow._run(self.airflow, run_id)
        self.step()
        del self.airflow._run
        assert dict(self.backfill.runs.filter(logical_date__in=before).values_list("logical_date", "outcome")) == before

    @rule(kind=st.sampled_from(["pause", "resume", "cancel"]))
    def a_person_uses_a_control(self, kind):
        self.is_held = self.is_held and kind != "resume"
        with suppress(PlainError):
            self.rig.control(self.backfill, kind)
        self.may_still_go = set(self.backfill.runs.exclude(stage="").values_list("logical_date", flat=True))
        self.step()
        self.is_held = self.backfill.is_paused or self.backfill.is_cancelled

    @invariant()
    def no_release_broke_a_rule(self):
        assert getattr(self, "broken", []) == []

    @invariant()
    def outcomes_are_true_and_completion_waits_for_them(self):
        for place in self.backfill.runs.all():
            if place.outcome.endswith(("success", "failed")):
                assert place.logical_date in self.released
                assert self.is_true(place.outcome, self.airflow.run_on(place.logical_date))
            elif place.outcome == "cancelled":
                assert place.logical_date not in self.released
        if self.backfill.completed_at:
            assert not {"waiting", "queued", "running"} & set(outcomes(self.backfill))

    def can_still_finish(self):
        """Left alone it completes, or stops for a person; it never hangs."""
        self.a_person_uses_a_control("resume")
        # By chance alone, a failure seldom meets a cap of one.
        self.every_run_fails_and_a_worker_looks()
        with self.monkeypatch.context() as patch:
            patch.setattr(once, "CLEAR_SETTLES_IN", timedelta(seconds=-1))
            for _ in range(6 * DATES):
                if self.backfill.completed_at or self.backfill.halt_reason:
                    break
                self.airflow.schedule()
                self.step()
        assert self.backfill.completed_at or self.backfill.halt_reason
        self.no_release_broke_a_rule()
        self.outcomes_are_true_and_completion_waits_for_them()


class GuaranteesOfASelection(Guarantees):
    """The same, and each chosen task runs at most once for a date, after those before it. No other task changes."""

    @initialize(
        cap=st.integers(1, 3),
        reverse=st.booleans(),
        existing=st.sets(st.integers(1, DATES)),
        chosen=st.sets(st.sampled_from(list(REPORT)), min_size=1, max_size=3),
    )
    def launch(self, cap, reverse, existing, chosen):
        self.chosen, self.selection = chosen, {"tasks": " ".join(chosen)}
        can_do_without_runs = chosen == set(list(REPORT)[: len(chosen)])
        super().launch(cap, reverse, existing if can_do_without_runs else range(1, DATES + 1))
        self.kept = self.others()

    def others(self):
        tasks = ((run, task) for run in self.airflow.runs.values() for task in run.instances.values())
        return {(run.id, task.task_id): task.state for run, task in tasks if task.task_id not in self.chosen}

    def check_later_step(self, date, task_ids, ours):
        cleared = {each for number, task_ids in self.airflow.clears if number == date.day for each in task_ids}
        problems = {
            "once": cleared & task_ids,
            "clear of a run at work": self.airflow.run_on(date).state in ("queued", "running"),
            "gate": any(run.state == "queued" for run in ours),
            "after a failure": self.has_failed(self.airflow.run_on(date)),
        }
        self.broken += [name for name, is_so in problems.items() if is_so]

    def has_failed(self, run):
        was_marked = run.start_date is None and run.state == "failed"
        return was_marked or any(run.instances[each].state == "failed" for each in self.chosen)

    def is_true(self, outcome, run):
        if outcome == "success":
            return all(f"{each}@{run.logical_date.day}" in self.airflow.executed for each in self.chosen)
        if outcome == "failed":  # Or the answer to a later step's clear was lost.
            return not all(f"{each}@{run.logical_date.day}" in self.airflow.executed for each in self.chosen) or (
                self.has_failed(run)
            )
        return outcome.endswith(run.state)

    @invariant()
    def only_the_chosen_tasks_ran_once_and_in_their_order(self):
        assert self.others() == self.kept
        in_order = [each for each in REPORT if each in self.chosen]
        for number in range(1, DATES + 1):
            ran = [each.partition("@")[0] for each in self.airflow.executed if each.endswith(f"@{number}")]
            assert ran == in_order[: len(ran)]

    def can_still_finish(self):
        super().can_still_finish()
        self.only_the_chosen_tasks_ran_once_and_in_their_order()


@pytest.fixture
def machine(fake, monkeypatch):
    Guarantees.rig, Guarantees.monkeypatch = fake, monkeypatch
    return Guarantees


@pytest.mark.both_databases
def test_the_guarantees_hold(machine):
    run_state_machine_as_test(machine, settings=settings(max_examples=30, stateful_step_count=25))


def test_they_hold_for_a_task_selection(with_tasks, monkeypatch):
    GuaranteesOfASelection.rig, GuaranteesOfASelection.monkeypatch = with_tasks(days=0), monkeypatch
    run_state_machine_as_test(GuaranteesOfASelection, settings=settings(max_examples=20, stateful_step_count=25))


@pytest.mark.both_databases
class TestWhatChanceMayMiss:
    @pytest.fixture
    def rerunning(self, machine):
        """Dates 1 and 2 had succeeded, and the first has just been cleared."""
        steps = machine()
        steps.launch(cap=1, reverse=False, existing={1, 2})
        assert outcomes(steps.backfill)[:2] == ["queued", "waiting"]
        return steps

    def test_an_old_success_from_a_cache_is_not_believed(self, rerunning):
        rerunning.a_cache_serves_a_cleared_runs_old_success()
        assert rerunning.released == [day(1)]

    def test_a_run_that_someone_else_has_restarted_is_not_cleared(self, rerunning):
        for number in (1, 2):
            rerunning.airflow.start(rerunning.airflow.run_on(day(number)))
        rerunning.airflow.end(rerunning.airflow.run_on(day(1)))
        rerunning.step()

        rerunning.no_release_broke_a_rule()
        assert outcomes(rerunning.backfill)[:3] == ["success", "skipped", "queued"]
