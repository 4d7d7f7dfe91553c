"""Keeps each backfill's ordinals in step with the runs behind them."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any

from django.db.models import Q, QuerySet

from backfills.models import Backfill, BackfillRun, DagRun, Deployment
from backfills.models.backfill_run import TIME_FIELDS, history_entry, times_seen
from backfills.progress import stored_tasks
from backfills.progress.outcomes import LOST, Outcome, latest_marks, outcome_of
from backfills.progress.status import Status
from backfills.progress.stored_rows import events_by_backfill
from backfills.records import OrdinalRecord, RunRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among, AmongPairs
from scheduler.loops.mirror import store
from scheduler.loops.mirror.tries import FinishedTries

CLOCK_SLACK = timedelta(seconds=10)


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
    return _follow_runs(dag_run_ids, now, [but_for] if but_for else [])


def _follow_runs(dag_run_ids: Collection[int], now: datetime, but_for: Collection[Backfill]) -> set[int]:
    if not dag_run_ids:
        return set()
    backfill_runs = BackfillRun.objects.filter(Among("dag_run", dag_run_ids), backfill__removed_at=None)
    # The release loop alone writes an ordered run's outcome, so it is asked to look for itself.
    backfill_runs.filter(backfill__is_ordered=True, sent_at__isnull=False).update(recheck_due=True)
    # A catch-up or a clear never gets back a run that it has given up.
    ours = backfill_runs.filter(backfill__is_ordered=False).exclude(backfill__followed_as__gt="", outcome__in=LOST)
    mirrored = list(ours.exclude(backfill__in=but_for).select_related("dag_run"))
    if not mirrored:
        return set()
    backfills = Backfill.objects.select_related("dag", "deployment").in_bulk({each.backfill_id for each in mirrored})
    outcome_in, changed = _Outcomes(backfills.values(), dag_run_ids), []
    for backfill_run in mirrored:
        backfill = backfills[backfill_run.backfill_id]
        run = _as_record(backfill_run.dag_run, backfill.dag.name)
        if run and run.queued_at and _is_later_work(backfill, backfill_run, run.queued_at):
            backfill_run.hand_over(run.queued_at, now)
            changed.append(backfill_run)
        elif backfill_run.observe(outcome_in(backfill, run, backfill_run.skip_reason), run, now):
            changed.append(backfill_run)
    save_observed(changed)
    backfill.deployment.mark_backfills_changed(backfills)
    return set(backfills)


def _is_later_work(backfill: Backfill, backfill_run: BackfillRun, queued_at: datetime) -> bool:
    """Whether someone else has cleared a run that had succeeded in a catch-up or a clear that has ended."""
    if not (backfill.is_followed and backfill.completed_at and backfill_run.outcome == Outcome.SUCCESS):
        return False
    if queued_at <= backfill.completed_at or queued_at == backfill_run.queued_at:
        return False
    is_ours = Q(finished_at=None) | Q(finished_at__gte=queued_at - backfill.deployment.clock_offset - CLOCK_SLACK)
    return not backfill.actions.filter(is_ours).exists()


def retire_runs(deployment: Deployment, keys: Collection[store.RunKey], now: datetime) -> set[int]:
    """Mark stored runs as gone from Airflow. Returns the ids of their backfills."""
    return follow_runs(store.store_runs(deployment, dict.fromkeys(keys), now).changed_ids, now) if keys else set()


def store_pages(
    deployment: Deployment, pages: Mapping[Backfill, Sequence[OrdinalRecord]], now: datetime, tasks: FinishedTries
) -> set[int]:
    """Store consecutive ordinals of each of these backfills. Returns the ids of others that this affected."""
    if not (pages := {backfill: records for backfill, records in pages.items() if records}):
        return set()
    seen = {(run.dag_id, run.run_id): run for records in pages.values() for *_, run in records if run}
    runs = store.store_runs(deployment, seen, now, versions=tasks.versions)
    tasks.store(runs)
    span = min(each[0].ordinal for each in pages.values()), max(each[-1].ordinal for each in pages.values())
    backfill_runs = BackfillRun.objects.filter(backfill__in=pages, ordinal__range=span)
    stored = {
        row[:2]: row[2:]
        for row in bulk.select(backfill_runs, "backfill", "ordinal", "dag_run", "outcome", *TIME_FIELDS)
    }
    outcome_in = _Outcomes(pages, set(runs.ids.values()) - runs.new_ids)
    histories = {outcome: bulk.JsonText(json.dumps([history_entry(outcome, now)])) for outcome in Outcome}

    new: list[tuple[Any, ...]] = []
    differing, unlinked_ids = {}, []
    for backfill, records in pages.items():
        pk = backfill.pk
        for record in records:
            run = record.run
            run_pk = runs.ids[run.dag_id, run.run_id] if run else None
            outcome = outcome_in(backfill, run, record.skip_reason)
            if (was := stored.get((pk, record.ordinal))) is None:
                new.append((pk, *record[:4], run_pk, outcome.value, *times_seen(outcome, run), histories[outcome]))
                continue
            if run is None and was[0]:
                unlinked_ids.append(was[0])
            if was != (run_pk or was[0], outcome, *times_seen(outcome, run, was[2:])):
                differing[pk, record.ordinal] = (run_pk or was[0], outcome, run)

    bulk.insert(
        BackfillRun,
        ("backfill", *OrdinalRecord._fields[:4], "dag_run", "outcome", *TIME_FIELDS, "history"),
        new,
    )
    # The tasks of a first read are swept later.
    if met_before := {backfill.pk for backfill in pages if backfill.status != Status.READING}:
        late = AmongPairs(("backfill", "ordinal"), [row[:2] for row in new if row[0] in met_before])
        BackfillRun.objects.filter(late, start_date__isnull=False).update(tasks_due=True)
    changed = list(BackfillRun.objects.filter(AmongPairs(("backfill", "ordinal"), differing)))
    for backfill_run in changed:
        backfill_run.dag_run_id, outcome, run = differing[backfill_run.backfill_id, backfill_run.ordinal]
        backfill_run.observe(outcome, run, now)
    save_observed(changed)
    deployment.mark_backfills_changed({row[0] for row in (*new, *differing)})

    # Airflow empties a link only when its run is deleted.
    deleted = DagRun.objects.filter(Among("id", unlinked_ids), removed_at=None)
    if deleted_ids := set(deleted.values_list("pk", flat=True) if unlinked_ids else ()):
        deleted.update(removed_at=now)
    return _follow_runs(runs.changed_ids | deleted_ids, now, pages)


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
    stored_tasks.forget(backfill)
    backfill.mark_changed()


class _Outcomes:
    """Gives the outcome of an ordinal of one of these mirrored backfills, from its run and its skip reason."""

    def __init__(self, backfills: Collection[Backfill], run_pks: Collection[int]) -> None:
        self._marks = {pk: latest_marks(events) for pk, events in events_by_backfill(backfills).items()}
        # An ordered backfill re-runs by clearing, so in Airflow the run still names the native one.
        cleared = BackfillRun.objects.filter(
            Among("dag_run", run_pks), sent_at__isnull=False, queued_before__isnull=False
        )
        landed = cleared.exclude(outcome__in=[Outcome.SKIPPED, Outcome.CANCELLED]).exclude(
            stage=BackfillRun.Stage.IN_DOUBT
        )
        rows = (
            landed.order_by("queued_before").values_list("backfill__dag", "run_id", "queued_before") if run_pks else ()
        )
        self._cleared_after = {(dag, run_id): queued_at for dag, run_id, queued_at in rows}
        followed = {each.dag_id for each in backfills if each.is_followed}
        natives = Backfill.objects.in_airflow().filter(dag__in=followed).values_list("dag", "airflow_id", "created_at")
        self._created_at = {(dag, number): at for dag, number, at in natives}

    def __call__(self, backfill: Backfill, run: RunRecord | None, skip_reason: str) -> Outcome:
        mark = None
        if run:
            if (
                queued_at := self._cleared_after.get((backfill.dag_id, run.run_id))
            ) and queued_at >= backfill.created_at:
                return Outcome.TAKEN_OVER
            mark = self._marks[backfill.pk].get(run.run_id)
        owner = backfill.airflow_id
        if run and backfill.is_followed:
            # A cleared run goes on naming the native backfill that once ran it.
            taken_at = self._created_at.get((backfill.dag_id, run.airflow_backfill_id))
            owner = None if taken_at and taken_at > backfill.created_at else run.airflow_backfill_id
        return outcome_of(run, backfill_id=owner, skip_reason=skip_reason, mark=mark)


def save_observed(backfill_runs: Sequence[BackfillRun]) -> None:
    """Write what `BackfillRun.observe` has changed."""
    observed = attrgetter(*BackfillRun.OBSERVED_FIELDS, "dag_run_id", "pk")
    bulk.update(
        BackfillRun,
        (*BackfillRun.OBSERVED_FIELDS, "dag_run"),
        [observed(backfill_run) for backfill_run in backfill_runs],
    )


def _as_record(run: DagRun | None, dag_id: str) -> RunRecord | None:
    return run.as_record(dag_id) if run and not run.removed_at else None
