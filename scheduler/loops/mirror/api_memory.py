"""Tells the API reader what we have stored, so that its inferences stay the same from cycle to cycle."""

from collections.abc import Collection

from backfills.batches import batched
from backfills.models import DagRun, Deployment, Plan
from backfills.records import BackfillRecord, EventKind, EventRecord, OrderSource
from scheduler.airflow.api_reader.inference import Held, Slot


class StoredMemory:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._native = deployment.backfills.filter(is_ordered=False, removed_at=None).select_related("dag")

    def backfills(self, dag_id: str) -> list[BackfillRecord]:
        return [backfill.as_record() for backfill in self._native.filter(dag__name=dag_id)]

    def events(self, dag_id: str) -> list[EventRecord]:
        requeues = self._deployment.events.filter(dag_id=dag_id, kind__in=[EventKind.CLEARED, EventKind.MARKED])
        return [event.as_record() for event in requeues.exclude(state__in=["success", "failed"])]

    def held(self, dag_id: str, run_ids: Collection[str]) -> dict[str, Held]:
        runs = DagRun.objects.filter(dag__deployment=self._deployment, dag__name=dag_id, removed_at=None)
        return {
            run_id: Held(backfill_id, queued_at)
            for batch in batched(run_ids)
            for run_id, backfill_id, queued_at in runs.filter(run_id__in=batch).values_list(
                "run_id", "airflow_backfill_id", "queued_at"
            )
        }

    def layout(self, backfill: BackfillRecord) -> tuple[list[Slot], OrderSource] | None:
        """Our own plan where we launched it, or else the ordinals as we first worked them out."""
        stored = self._native.filter(airflow_id=backfill.airflow_id, created_at=backfill.created_at).first()
        if stored is None:
            return None
        launches = Plan.objects.filter(action__dag=stored.dag, action__memory__creation__id=backfill.airflow_id)
        if plan := launches.filter(range_end=backfill.to_date).last():
            slots = [
                Slot(None if r.period.partition_key else r.period.date, r.period.partition_key, r.skip_reason)
                for r in plan.runs
            ]
            return slots, OrderSource.PLAN
        rows = stored.runs.order_by("ordinal").values_list("logical_date", "partition_key", "skip_reason")
        if rows and stored.order_source != OrderSource.UNKNOWN:
            return [Slot(*row) for row in rows], OrderSource(stored.order_source)
        return None
