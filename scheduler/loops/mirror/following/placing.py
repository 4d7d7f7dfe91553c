"""Gives runs their ordinals in a catch-up or a clear. Callers hold the mirror's lease and a transaction."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from django.db.models import Max, Min
from django.utils import timezone

from backfills.models import Backfill, BackfillRun, Dag, Deployment
from backfills.models.changes import assign
from backfills.progress.outcomes import UNSETTLED, latest_marks, outcome_of_own
from backfills.progress.summary import events_of
from backfills.records import Origin, RunRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.loops.mirror import ordinals, store

_PLACED = ("logical_date", "partition_key", "skip_reason", "run_id", "dag_run", *BackfillRun.OBSERVED_FIELDS)


def open_backfill(dag: Dag, origin: Origin, began_at: datetime, user: str = "") -> Backfill:
    """A backfill that has no runs yet. `finish` gives it its range."""
    return Backfill.objects.create(
        deployment=dag.deployment,
        dag=dag,
        followed_as=origin.value,
        from_date=began_at,
        to_date=began_at,
        max_active_runs=dag.max_active_runs or 0,
        reprocess="completed" if origin == Origin.CLEAR else "none",
        created_by=user,
        created_at=began_at,
        read_due=False,
        due_at=None,
    )


def mirror_runs(deployment: Deployment, runs: Collection[RunRecord], now: datetime) -> dict[str, int]:
    """Stores runs of one DAG, and returns the ids of their rows by run id."""
    stored = store.store_runs(deployment, {(run.dag_id, run.run_id): run for run in runs}, now)
    sum_again(deployment, ordinals.follow_runs(stored.changed_ids, now))
    return {run_id: pk for (_, run_id), pk in stored.ids.items()}


def sum_again(deployment: Deployment, backfill_pks: Collection[int]) -> None:
    if backfill_pks:
        deployment.backfills.filter(Among("id", backfill_pks)).update(sum_due=True)


def link(
    backfill: Backfill, places: Sequence[tuple[BackfillRun, RunRecord]], pks: Mapping[str, int], now: datetime
) -> None:
    """Points ordinals at their runs, without saving. `pks` is what `mirror_runs` gave."""
    marks = latest_marks(events_of(backfill)) if places else {}
    for backfill_run, run in places:
        backfill_run.logical_date, backfill_run.partition_key = run.logical_date, run.partition_key
        backfill_run.run_id, backfill_run.dag_run_id = run.run_id, pks[run.run_id]
        backfill_run.observe(outcome_of_own(run, marks.get(run.run_id)), run, now)
    backfill.dag.runs.filter(Among("id", [pks[run.run_id] for _, run in places if run.start_date])).update(
        tries_due=True
    )


def save(backfill_runs: Sequence[BackfillRun]) -> None:
    bulk.save([each for each in backfill_runs if each.pk], _PLACED)
    BackfillRun.objects.bulk_create([each for each in backfill_runs if each.pk is None], batch_size=500)


def last_ordinal(backfill: Backfill) -> int:
    return int(backfill.runs.aggregate(last=Max("ordinal", default=0))["last"])


def finish(backfill: Backfill, **following: object) -> None:
    """Stores its range and these changes to `following`, and has it summed up."""
    ends = backfill.runs.filter(ordinal__in=[1, last_ordinal(backfill)])
    span = ends.aggregate(from_date=Min("logical_date"), to_date=Max("logical_date"))
    if span["from_date"] is None:
        span = ends.aggregate(from_date=Min("dag_run__run_after"), to_date=Max("dag_run__run_after"))
    news = {"stored_following": backfill.following_with(**following), "sum_due": True, "read_at": timezone.now()}
    backfill.save(update_fields=assign(backfill, span | news))
    backfill.mark_changed()


def cap_of(backfill: Backfill) -> dict[str, object]:
    """The fields for the limit that Airflow applies to its runs. A cleared run stays under its native backfill's."""
    dag = backfill.dag
    if backfill.origin == Origin.CATCHUP:
        return {"max_active_runs": dag.max_active_runs or 0}
    unsettled = backfill.runs.filter(outcome__in=UNSETTLED)
    if not (numbers := set(unsettled.values_list("dag_run__airflow_backfill_id", flat=True).distinct())):
        return {}
    holders = [] if None in numbers else list(dag.backfills.in_airflow().filter(airflow_id__in=numbers))
    caps = [each.max_active_runs for each in holders if not each.holds_runs]
    stranded_by = holders[0].number if holders and not caps else ""
    return {
        "max_active_runs": sum(caps) or dag.max_active_runs or 0,
        "stored_following": backfill.following_with(is_under_native=bool(holders), stranded_by=stranded_by),
    }
