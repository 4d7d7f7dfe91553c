import copy
import time
from datetime import timedelta

from django.utils import timezone

from backfills.models import Alert, Backfill, BackfillRun, Dag, DagRun, Deployment, Finding, LogEvent, TaskTry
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


class RecentMirrors:
    """A first mirror takes seconds, so tests share its rows for as long as their ages are still about right."""

    FRESH_FOR = timedelta(seconds=25)

    def __init__(self):
        self._made = {}

    def watch(self, airflow, snapshot):
        made_at, shift, tables = self._made.get(snapshot, (None, None, None))
        if made_at is None or timezone.now() - made_at > self.FRESH_FOR:
            made_at, watched = timezone.now(), Watched(airflow.load(snapshot))
            watched.sync()
            self._made[snapshot] = (made_at, airflow.shift, self._dump())
            return watched
        airflow.shift = shift
        self._restore(tables)
        cursor = Deployment.objects.get().cursor
        watched = Watched(airflow.load(snapshot))
        Deployment.objects.update(mirrored_at=timezone.now(), cursor=cursor | {"surveyed_at": time.time()})
        watched.deployment.refresh_from_db()
        return watched

    def _dump(self):
        mirrored = (Deployment, Dag, Backfill, DagRun, BackfillRun, TaskTry, LogEvent, Finding, Alert)
        return {model: list(model.objects.values_list()) for model in mirrored}

    def _restore(self, tables):
        for model, rows in tables.items():
            model.objects.bulk_create(model(*copy.deepcopy(row)) for row in rows)
