"""The fake Airflow, mirrored by its API alone."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace as Row

from django.utils import timezone

from backfills.models import Backfill, Deployment
from scheduler.airflow.api import reader
from scheduler.airflow.api.client import CreateBackfill
from scheduler.connecting import Connection, connect
from scheduler.loops import mirror
from tests.support.fake_airflow import URL, FakeAirflow, day
from tests.support.rig import Loops


class ByApi(Loops):
    def __init__(self, monkeypatch, airflow=None):
        monkeypatch.setattr(reader, "CUT_MARGIN", timedelta())
        self.airflow = (airflow or FakeAirflow()).install(monkeypatch)
        super().__init__(connect(Connection("production", None, URL, "admin", "password")))

    def create(self, first=1, last=3, reprocess="none"):
        """In Airflow, behind our back."""
        return self.airflow.create_backfill(CreateBackfill("orders", day(first), day(last), reprocess).body())

    def run_all(self):
        while any(backfill.completed_at is None for backfill in self.airflow.backfills):
            self.airflow.schedule()

    def step(self, read_took=timedelta()):
        """One cycle as a worker runs it: no survey, no catching up."""
        Deployment.objects.update(due_at=timezone.now())
        Backfill.objects.update(read_took=read_took)
        mirror.step(self.deployment.pk)
        self.deployment.refresh_from_db()

    def sweep(self):
        """A cycle in which it is the DAG's turn."""
        Deployment.objects.update(cursor=Deployment.objects.get().cursor | {"dag_swept_at": 0})
        self.step()

    def mirrored(self, made):
        return Backfill.objects.get(airflow_id=made.id, created_at=made.created_at)

    def places(self, made, *fields):
        return list(self.mirrored(made).runs.order_by("ordinal").values_list(*fields, flat=len(fields) == 1))


class ScriptedAirflow(FakeAirflow):
    """For other schedules than the fake knows: the test says which runs a backfill made."""

    def add_backfill(self, first, last, *, reprocess="none", is_logged=False):
        now = datetime.now(UTC)
        backfill = Row(id=len(self.backfills) + 1, dag_id="orders", is_paused=False, completed_at=None)
        vars(backfill).update(from_date=first.astimezone(UTC), to_date=last.astimezone(UTC), created_at=now)
        vars(backfill).update(reprocess_behavior=reprocess, max_active_runs=10, dag_run_conf=None, updated_at=now)
        self.backfills.append(backfill)
        if is_logged:
            request = json.dumps({"from_date": first.isoformat(), "to_date": last.isoformat()})
            self.record("create_backfill", Row(run_id=None), when=now, extra=request)
        return backfill

    def add_run_of(self, backfill, date, **fields):
        run_id = f"backfill__{date.isoformat()}__{backfill.id}"
        return self.add_run(date, "queued", run_id=run_id, run_type="backfill", backfill_id=backfill.id, **fields)

    def _show(self, run):
        shown = super()._show(run) | {"run_after": vars(run).get("run_after", run.logical_date)}
        is_partition = "partition_key" in vars(run)
        return shown | ({"logical_date": None, "partition_date": run.logical_date} if is_partition else {})
