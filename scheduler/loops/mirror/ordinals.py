"""Keeps each backfill's ordinals in step with the runs behind them."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from operator import attrgetter

from django.db.models import QuerySet

from backfills.models import Backfill, BackfillRun, DagRun, Deployment
from backfills.models.backfill_run import TIME_FIELDS, history_entry, times_seen
from backfills.progress.outcomes import LOST, Outcome, latest_marks, outcome_of
from backfills.progress.summary import events_of
from backfills.records import OrdinalRecord, RunRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.loops.mirror import store
from scheduler.loops.mirror.tries import FirstTries


def unlinked_runs(deployment: Deployment) -> QuerySet[BackfillRun]:
    """Ordered runs that have been released, and whose DagRun we have not met yet."""
    unlinked = BackfillRun.objects.filter(backfill__deployment=deployment, run_id__gt="", dag_run=None)
    return unlinked.exclude(queued_at=None).exclude(outcome__in=LOST)


def link_ordered_runs(deployment: Deployment, run_ids: Mapping[store.RunKey, int]) -> set[int]:
    """Link released runs of ordered backfills to their mirrored runs. Returns the ids of the runs linked."""
    linked = set()
    for pk, dag_id, run_id in unlinked_runs(deployment).values_list("pk", "backfill__dag__name", "run_id"):
        if run := run_ids.get((dag_id, run_id)):
            BackfillRun.objects.filter(pk=pk).update(dag_run=run)
            DagRun.objects.filter(pk=run).update(tries_due=True)
            linked.add(run)
    return linked


def follow_runs(dag_run_ids: Collection[int], now: datetime, *, but_for: Backfill | None = None) -> set[int]:
    """Update the ordinals that point at these runs. Returns the ids of their backfills."""
    if not dag_run_ids:
        return set()
    backfill_runs = BackfillRun.objects.filter(Among("dag_run", dag_run_ids), backfill__removed_at=None)
    # The release loop alone writes an ordered run's outcome, so it is asked to look for itself.
    backfill_runs.filter(backfill__is_ordered=True, sent_at__isnull=False).update(recheck_due=True)
    backfill_runs = backfill_runs.filter(backfill__is_ordered=False)
    if but_for:
        backfill_runs = backfill_runs.exclude(backfill=but_for)
    by_backfill = defaultdict(list)
    for backfill_run in backfill_runs.select_related("dag_run"):
        by_backfill[backfill_run.backfill_id].append(backfill_run)
    for backfill in Backfill.objects.filter(pk__in=by_backfill).select_related("dag"):
        run_pks = [backfill_run.dag_run_id for backfill_run in by_backfill[backfill.pk] if backfill_run.dag_run_id]
        outcome_for, changed = _outcomes_in(backfill, run_pks), []
        for backfill_run in by_backfill[backfill.pk]:
            run = _as_record(backfill_run.dag_run, backfill.dag.name)
            if backfill_run.observe(outcome_for(run, backfill_run.skip_reason), run, now):
                changed.append(backfill_run)
        _save(changed)
        backfill.mark_changed()
    return set(by_backfill)


def retire_runs(deployment: Deployment, keys: Collection[store.RunKey], now: datetime) -> set[int]:
    """Mark stored runs as gone from Airflow. Returns the ids of their backfills."""
    return follow_runs(store.store_runs(deployment, dict.fromkeys(keys), now).changed_ids, now) if keys else set()


def store_ordinals(backfill: Backfill, records: Sequence[OrdinalRecord], now: datetime, tasks: FirstTries) -> set[int]:
    """Store consecutive ordinals of a whole read. Returns the ids of other backfills that this affected."""
    seen = {(record.run.dag_id, record.run.run_id): record.run for record in records if record.run}
    runs = store.store_runs(backfill.deployment, seen, now, versions=tasks.versions)
    tasks.store(runs)
    backfill_runs = backfill.runs.filter(ordinal__range=(records[0].ordinal, records[-1].ordinal))
    stored = {row[0]: row[1:] for row in bulk.select(backfill_runs, "ordinal", "dag_run", "outcome", *TIME_FIELDS)}
    outcome_for = _outcomes_in(backfill, set(runs.ids.values()) - runs.new_ids)
    histories = {outcome: bulk.JsonText(json.dumps([history_entry(outcome, now)])) for outcome in Outcome}

    new, differing, unlinked_ids = [], {}, []
    for record in records:
        run = record.run
        run_pk = runs.ids[run.dag_id, run.run_id] if run else None
        outcome = outcome_for(run, record.skip_reason)
        if (was := stored.get(record.ordinal)) is None:
            times = times_seen(outcome, run)
            new.append((backfill.pk, *record[:4], run_pk, outcome.value, *times, histories[outcome]))
            continue
        if run is None and was[0]:
            unlinked_ids.append(was[0])
        if was != (run_pk or was[0], outcome, *times_seen(outcome, run, was[2:])):
            differing[record.ordinal] = (run_pk or was[0], outcome, run)

    bulk.insert(
        BackfillRun, ("backfill", *OrdinalRecord._fields[:4], "dag_run", "outcome", *TIME_FIELDS, "history"), new
    )
    changed = list(backfill_runs.filter(Among("ordinal", differing))) if differing else []
    for backfill_run in changed:
        backfill_run.dag_run_id, outcome, run = differing[backfill_run.ordinal]
        backfill_run.observe(outcome, run, now)
    _save(changed)
    if new or changed:
        backfill.mark_changed()

    # Airflow empties a link only when its run is deleted.
    deleted = DagRun.objects.filter(Among("id", unlinked_ids), removed_at=None)
    deleted_ids = set(deleted.values_list("pk", flat=True))
    deleted.update(removed_at=now)
    return follow_runs(runs.changed_ids | deleted_ids, now, but_for=backfill)


def renumber(backfill: Backfill, records: Sequence[OrdinalRecord]) -> None:
    """Move each stored date to its new ordinal, with its history. Inferred ordinals can change."""
    wanted = {(record.logical_date, record.partition_key): (record.ordinal, record.skip_reason) for record in records}
    stored = backfill.runs.values_list("logical_date", "partition_key", "ordinal", "skip_reason")
    if all(wanted.get(row[:2]) == row[2:] for row in stored):
        return
    kept = [
        backfill_run
        for backfill_run in backfill.runs.all()
        if (backfill_run.logical_date, backfill_run.partition_key) in wanted
    ]
    for backfill_run in kept:
        backfill_run.ordinal, backfill_run.skip_reason = wanted[backfill_run.logical_date, backfill_run.partition_key]
    # Updated in place, two would share an ordinal on the way.
    backfill.runs.all().delete()
    BackfillRun.objects.bulk_create({backfill_run.ordinal: backfill_run for backfill_run in kept}.values())
    backfill.mark_changed()


def _outcomes_in(backfill: Backfill, run_pks: Collection[int]) -> Callable[[RunRecord | None, str], Outcome]:
    """Gives the outcome of one of a native backfill's ordinals, from its run and its skip reason."""
    marks = latest_marks(events_of(backfill))
    # An ordered backfill re-runs by clearing, so in Airflow the run still names the native one.
    cleared = BackfillRun.objects.filter(
        Among("dag_run", run_pks), sent_at__isnull=False, queued_before__gte=backfill.created_at
    )
    landed = cleared.exclude(outcome__in=[Outcome.SKIPPED, Outcome.CANCELLED]).exclude(stage=BackfillRun.Stage.IN_DOUBT)
    taken = set(landed.values_list("run_id", flat=True)) if run_pks else set()

    def outcome_for(run: RunRecord | None, skip_reason: str) -> Outcome:
        if run and run.run_id in taken:
            return Outcome.TAKEN_OVER
        mark = marks.get(run.run_id) if run else None
        return outcome_of(run, backfill_id=backfill.airflow_id, skip_reason=skip_reason, mark=mark)

    return outcome_for


def _save(backfill_runs: Sequence[BackfillRun]) -> None:
    observed = attrgetter(*BackfillRun.OBSERVED_FIELDS, "dag_run_id", "pk")
    bulk.update(
        BackfillRun,
        (*BackfillRun.OBSERVED_FIELDS, "dag_run"),
        [observed(backfill_run) for backfill_run in backfill_runs],
    )


def _as_record(run: DagRun | None, dag_id: str) -> RunRecord | None:
    return run.as_record(dag_id) if run and not run.removed_at else None
