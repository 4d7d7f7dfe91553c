"""Runs the loops by hand, in the test's own process."""

from contextlib import suppress

from django.utils import timezone

from backfills import actions, never_rerun
from backfills.models import Action, Backfill, Chain, LinkWatch, Plan
from backfills.models.action import ActionKind
from backfills.planning.request import Blocked
from scheduler.connecting import Connection, connect
from scheduler.loops import act, chains, links, mirror, plan, release
from tests.support.fake_airflow import URL, Crash


class Loops:
    def __init__(self, deployment):
        self.deployment = deployment

    def plan(self, **typed):
        requested = actions.request_plan(self.deployment, typed, user="admin")
        plan.step(requested.pk)
        return Plan.objects.get(pk=requested.pk)

    def blockers(self, **typed):
        try:
            return self.plan(**typed).blocker_remarks
        except Blocked as blocked:
            return blocked.blockers

    def request_launch(self, **typed):
        made = self.plan(**typed)
        assert made.blockers == []
        return actions.launch(made, user="admin")

    def launch(self, **typed):
        action = self.finish(self.request_launch(**typed))
        assert action.state == "done", action.message
        return action.backfill

    def control(self, backfill, kind, **arguments):
        backfill = Backfill.objects.get(pk=backfill.pk)
        return actions.control(backfill, ActionKind(kind), user="admin", **arguments)

    def mark(self, task_id="notify", reason="it mails customers", *, dag="orders"):
        never_rerun.mark(self.deployment.dags.get(name=dag), task_id, reason, user="ada")

    def sync(self):
        mirror.sync(self.deployment, full=False)

    def follow_links(self):
        LinkWatch.objects.update(looked_at=None)
        links.catch_up(self.deployment)

    def work(self):
        """One step of every action, ordered backfill and chain, due or not."""
        Action.objects.exclude(due_at=None).update(due_at=timezone.now())
        Backfill.objects.exclude(due_at=None).update(due_at=timezone.now())
        Chain.objects.exclude(due_at=None).update(due_at=timezone.now())
        for loop in (act, release, chains):
            for pk in loop.due_ids():
                with suppress(Crash):
                    loop.step(pk)

    def turn(self):
        self.work()
        self.sync()

    def finish(self, action):
        def has_stopped():
            action.refresh_from_db()
            return action.state != "working"

        self.until(f"{action} to stop", has_stopped)
        return action

    def run_to(self, backfill, *statuses):
        def has_arrived():
            backfill.refresh_from_db()
            return backfill.status in statuses

        self.until(f"{backfill} to be {statuses}", has_arrived)
        return backfill

    def until(self, what, probe):
        for _ in range(60):
            self.turn()
            if probe():
                return
        raise AssertionError(f"Waited for {what}: {list(Action.objects.values_list('message', flat=True))}")


class Rig(Loops):
    """With the fake Airflow, whose scheduler takes a step in each turn unless `failing` is None."""

    def __init__(self, airflow, database, *, by_api=False):
        self.airflow, self.database, self.failing = airflow, database, ()
        database.load("af332_6_natural_two_schedulers", rows=False)
        airflow.publish(database)
        super().__init__(connect(Connection("production", None if by_api else database.url, URL, "admin", "password")))
        self.sync()

    def plan(self, **typed):
        dates = {} if "dates" in typed else {"from_date": "2025-01-01", "to_date": "2025-01-05"}
        return super().plan(**{"dag": "orders", **dates, **typed})

    def sync(self):
        self.airflow.publish(self.database)
        super().sync()

    def turn(self):
        self.work()
        if self.failing is not None:
            self.airflow.schedule(self.failing)
        self.sync()


def outcomes(backfill):
    return list(backfill.runs.order_by("ordinal").values_list("outcome", flat=True))
