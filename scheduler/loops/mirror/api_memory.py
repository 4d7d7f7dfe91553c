"""Tells the API reader what we have stored, so that its inferences stay the same from cycle to cycle."""

from collections.abc import Collection

from django.db.models import Q

from backfills.models import Backfill, BackfillRun, DagRun, Deployment, Plan
from backfills.records import BackfillRecord, EventKind, EventRecord, OrderSource
from backfills.storage.batches import batched
from scheduler.airflow.api.inference import KnownRun, Slot
from scheduler.airflow.api.layouts import Key, Layout


class StoredMemory:
    """The API reader's `Memory`, answered from our own database."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._native = deployment.backfills.in_airflow().select_related("dag")

    def backfills(self, dag_id: str) -> list[BackfillRecord]:
        return [backfill.as_record() for backfill in self._native.filter(dag__name=dag_id)]

    def dag_of(self, backfill_id: int) -> str | None:
        return self._native.filter(airflow_id=backfill_id).values_list("dag__name", flat=True).first()

    def events(self, dag_id: str) -> list[EventRecord]:
        kinds = [EventKind.CLEARED, EventKind.MARKED, EventKind.DELETED]
        by_hand = self._deployment.events.filter(dag_id=dag_id, kind__in=kinds)
        return [event.as_record() for event in by_hand.exclude(state__in=["success", "failed"])]

    def held(self, dag_id: str, run_ids: Collection[str]) -> dict[str, KnownRun]:
        runs = DagRun.objects.filter(dag__deployment=self._deployment, dag__name=dag_id, removed_at=None)
        return {
            run_id: KnownRun(backfill_id=backfill_id, queued_at=queued_at)
            for batch in batched(run_ids)
            for run_id, backfill_id, queued_at in runs.filter(run_id__in=batch).values_list(
                "run_id", "airflow_backfill_id", "queued_at"
            )
        }

    def _stored(self, backfill: BackfillRecord) -> Backfill:
        return self._native.get(airflow_id=backfill.airflow_id, created_at=backfill.created_at)

    def layout(self, backfill: BackfillRecord) -> Layout:
        stored = self._stored(backfill)
        rows = stored.runs.order_by("ordinal").values_list("logical_date", "partition_key", "skip_reason")
        slots = [Slot(date=date, partition_key=key, skip_reason=reason) for date, key, reason in rows]
        return Layout(slots=slots, source=OrderSource(stored.order_source)) if slots else Layout()

    def plan(self, backfill: BackfillRecord) -> Layout:
        """The layout that we planned for a backfill. It is empty unless we launched it."""
        stored = self._stored(backfill)
        launches = Plan.objects.filter(action__dag=stored.dag, action__memory__creation__id=backfill.airflow_id)
        # A backfill that has left Airflow may have had the same id.
        launches = launches.filter(action__backfill__removed_at=None)
        plan = launches.filter(Q(range_end=backfill.to_date) | Q(action__backfill=stored)).last()
        slots = [
            Slot(
                date=None if run.period.partition_key else run.period.date,
                partition_key=run.period.partition_key,
                skip_reason=run.skip_reason,
            )
            for run in (plan.runs if plan else ())
        ]
        return Layout(slots=slots, source=OrderSource.PLAN)

    def skipped(self, backfill: BackfillRecord) -> set[Key]:
        stored = self._native.filter(airflow_id=backfill.airflow_id, created_at=backfill.created_at)
        backfill_runs = BackfillRun.objects.filter(backfill__in=stored).exclude(skip_reason="")
        return {date or key for date, key in backfill_runs.values_list("logical_date", "partition_key")}

    def had_runs(self, backfill: BackfillRecord) -> set[Key]:
        backfill_runs = self._stored(backfill).runs.exclude(queued_at=None)
        return {date or key for date, key in backfill_runs.values_list("logical_date", "partition_key")}
