import copy
from contextlib import contextmanager
from datetime import timedelta

import time_machine
from django.utils import timezone

from backfills.models import (
    Alert,
    Backfill,
    BackfillRun,
    Dag,
    DagRun,
    Deployment,
    Finding,
    LogEvent,
    Subscription,
    TaskBlock,
    TaskColumn,
    TaskTry,
)
from scheduler.connecting import Connection, connect
from scheduler.loops import mirror
from tests.support.airflow_database import backfill_id

SCORED = ("kind", "backfill_id", "ordinals", "bypassed_ordinals", "will_start")
SCORED_IN_MISMATCHES = (
    "kind",
    "backfill_id",
    "run_id",
    "task_id",
    "map_index",
    "try_number",
    "after_deferral",
)


def comparable(findings):
    """The facts of findings in JSON form that the fixtures have labels for."""
    return sorted(
        repr([finding.get(key) for key in (SCORED_IN_MISMATCHES if "task_id" in finding else SCORED)])
        for finding in findings
    )


class Watched:
    """A connected deployment, and the database that it mirrors."""

    def __init__(self, airflow, name="production"):
        self.airflow = airflow
        self.deployment = connect(Connection(name, airflow.url))

    def sync(self, full=False):
        mirror.sync(self.deployment, full=full)

    def step(self):
        """One cycle as a worker runs it: no survey, no catching up."""
        Deployment.objects.filter(pk=self.deployment.pk).update(due_at=timezone.now())
        Backfill.objects.update(read_took=timedelta())
        mirror.step(self.deployment.pk)
        self.deployment.refresh_from_db()

    def backfill(self, which):
        number = backfill_id(which) if isinstance(which, str) else which
        return self.deployment.backfills.get(airflow_id=number, removed_at=None)

    def outcomes(self, which):
        return list(self.backfill(which).runs.order_by("ordinal").values_list("outcome", flat=True))

    def findings(self):
        return [finding.as_json() for finding in Finding.objects.unresolved().filter(deployment=self.deployment)]


class SharedMirrors:
    """A first mirror takes seconds, so tests share its rows. The clock goes back to then, so that none has aged."""

    def __init__(self):
        self._made = {}

    @contextmanager
    def restore(self, airflow, snapshot):
        is_first_step = not (airflow.shift or Deployment.objects.exists() or Subscription.objects.exists())
        assert is_first_step, "What is already set up would not show in restored rows. Use `watch`."
        is_made = snapshot in self._made
        made_at, tables = self._made.get(snapshot, (timezone.now(), None))
        with time_machine.travel(made_at.timestamp(), tick=False):
            if is_made:
                self._restore(tables)
                before = Deployment.objects.values("mirrored_at", "cursor").get()
            watched = Watched(airflow.load(snapshot))
            if is_made:
                Deployment.objects.update(**before)
            else:
                watched.sync()
                self._made[snapshot] = (made_at, self._dump())
            watched.deployment.refresh_from_db()
        with time_machine.travel(made_at.timestamp() + 0.01):
            yield watched

    def _dump(self):
        mirrored = (Deployment, Dag, Backfill, DagRun, BackfillRun, TaskTry, LogEvent, Finding, Alert)
        mirrored += (TaskColumn, TaskBlock)
        return {model: list(model.objects.values_list()) for model in mirrored}

    def _restore(self, tables):
        for model, rows in tables.items():
            model.objects.bulk_create(model(*copy.deepcopy(row)) for row in rows)
