from datetime import timedelta

from django.utils import timezone

from backfills.models import Backfill, Deployment, Finding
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
