"""Keeps each backfill's ordinals in step with the runs behind them."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from django.db.models import QuerySet

from backfills.batches import batched
from backfills.models import Backfill, BackfillRun, DagRun, Deployment
from backfills.outcomes import LOST, latest_marks, outcome_of
from backfills.records import EventRecord, OrdinalRecord, RunRecord
from backfills.summary import events_of
from scheduler.loops.mirror import store


def unlinked_places(deployment: Deployment) -> QuerySet[BackfillRun]:
    """Ordered runs that have been released, and whose DagRun we have not met yet."""
    unlinked = BackfillRun.objects.filter(backfill__deployment=deployment, run_id__gt="", dag_run=None)
    return unlinked.exclude(queued_at=None).exclude(outcome__in=LOST)


def link_ordered_runs(deployment: Deployment, runs: Mapping[tuple[str, str], DagRun]) -> set[int]:
    """Returns the ids of the runs that were linked."""
    linked = set()
    for pk, dag_id, run_id in unlinked_places(deployment).values_list("pk", "backfill__dag__name", "run_id"):
        if run := runs.get((dag_id, run_id)):
            BackfillRun.objects.filter(pk=pk).update(dag_run=run)
            DagRun.objects.filter(pk=run.pk).update(tries_due=True)
            linked.add(run.pk)
    return linked


def follow_runs(dag_run_ids: Collection[int], now: datetime, *, but_for: Backfill | None = None) -> set[int]:
    """Update the ordinals that point at these runs. Returns the ids of their backfills."""
    marks: dict[int, Mapping[str, EventRecord]] = {}
    for batch in batched(dag_run_ids):
        places = BackfillRun.objects.filter(dag_run_id__in=batch, backfill__removed_at=None)
        # The release loop alone writes an ordered run's outcome, so it is asked to look for itself.
        places.filter(backfill__is_ordered=True, sent_at__isnull=False).update(recheck_due=True)
        places = places.filter(backfill__is_ordered=False)
        if but_for:
            places = places.exclude(backfill=but_for)
        for place in places.select_related("backfill__dag", "dag_run"):
            backfill = place.backfill
            if backfill.pk not in marks:
                marks[backfill.pk] = latest_marks(events_of(backfill))
                backfill.touch()
            run = _as_record(place.dag_run, backfill.dag.name)
            if _observe(place, backfill, run, marks[backfill.pk], now):
                place.save(update_fields=BackfillRun.OBSERVED_FIELDS)
    return set(marks)


def store_ordinals(backfill: Backfill, records: Sequence[OrdinalRecord], now: datetime) -> set[int]:
    """Store consecutive ordinals of a whole read. Returns the ids of other backfills that this affected."""
    span = (records[0].ordinal, records[-1].ordinal)
    places = {place.ordinal: place for place in backfill.runs.filter(ordinal__range=span)}
    runs = store.store_runs(backfill.deployment, {(r.run.dag_id, r.run.run_id): r.run for r in records if r.run}, now)
    marks = latest_marks(events_of(backfill))
    new: list[BackfillRun] = []
    unlinked_ids, has_news = [], False
    for record in records:
        place = places.get(record.ordinal) or BackfillRun(
            backfill=backfill,
            ordinal=record.ordinal,
            logical_date=record.logical_date,
            partition_key=record.partition_key,
            skip_reason=record.skip_reason,
        )
        linked_id = place.dag_run_id
        if record.run:
            place.dag_run = runs.by_key[record.run.dag_id, record.run.run_id]
        elif linked_id:
            unlinked_ids.append(linked_id)
        is_news = _observe(place, backfill, record.run, marks, now)
        has_news |= is_news
        if place.pk is None:
            new.append(place)
        elif is_news or place.dag_run_id != linked_id:
            place.save(update_fields=[*BackfillRun.OBSERVED_FIELDS, "dag_run"])
    BackfillRun.objects.bulk_create(new)
    if has_news:
        backfill.touch()

    # Airflow empties a link only when its run is deleted.
    deleted = DagRun.objects.filter(pk__in=unlinked_ids, removed_at=None)
    deleted_ids = set(deleted.values_list("pk", flat=True))
    deleted.update(removed_at=now)
    return follow_runs(runs.changed_ids | deleted_ids, now, but_for=backfill)


def _observe(
    place: BackfillRun,
    backfill: Backfill,
    run: RunRecord | None,
    marks: Mapping[str, EventRecord],
    now: datetime,
) -> bool:
    mark = marks.get(run.run_id) if run else None
    outcome = outcome_of(run, backfill_id=backfill.airflow_id, skip_reason=place.skip_reason, mark=mark)
    return place.observe(outcome, run, now)


def _as_record(run: DagRun | None, dag_id: str) -> RunRecord | None:
    return run.as_record(dag_id) if run and not run.removed_at else None
