"""Reads what is stored of backfills' ordinals and of their circumstances, for many backfills at once."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from backfills.models import Action, Backfill, BackfillRun, LogEvent
from backfills.progress.outcomes import LOST
from backfills.records import EventKind, EventRecord, OrdinalRecord, RunRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among

CLOCK_ALLOWANCE = timedelta(seconds=30)

Row = tuple[str, str, datetime | None, datetime | None, OrdinalRecord]
"""An ordinal's outcome, kept outcome, start and end, and its record."""
_OBSERVED = ("backfill", "outcome", "kept_outcome", "start_date", "end_date")
_DATE = ("ordinal", "logical_date", "partition_key", "skip_reason")


class Circumstances(NamedTuple):
    """What a backfill's summary needs beside its ordinals."""

    events: list[EventRecord]
    steps: list[tuple[str, datetime | None, Any, Any]]
    """The kind, end, arguments and memory of each control and repair."""
    launcher: str
    """Who had us create it in Airflow, if anyone did."""


def circumstances_of(backfills: Collection[Backfill]) -> dict[int, Circumstances]:
    events, launchers, steps = events_by_backfill(backfills), launchers_of(backfills), defaultdict(list)
    controls = Action.objects.filter(Among("backfill", events), plan=None)
    for row in controls.values_list("backfill", "kind", "finished_at", "arguments", "memory"):
        steps[row[0]].append(row[1:])
    return {pk: Circumstances(events=events[pk], steps=steps[pk], launcher=launchers.get(pk, "")) for pk in events}


def events_by_backfill(backfills: Collection[Backfill]) -> dict[int, list[EventRecord]]:
    """What people did to each of one deployment's backfills, or to any run of its DAG, since it was created."""
    first = min(backfills, key=lambda backfill: backfill.created_at)
    about_them = Q(dag_id="") & Q(Among("airflow_backfill_id", {each.airflow_id or 0 for each in backfills}))
    rows = LogEvent.objects.filter(
        Among("dag_id", {"", *(each.dag.name for each in backfills)}),
        about_them | ~Q(dag_id=""),
        deployment_id=first.deployment_id,
        at__gte=first.created_at,
    ).exclude(kind=EventKind.MISMATCH)
    about = defaultdict(list)
    for event in map(EventRecord._make, bulk.select(rows, *EventRecord._fields)):
        about[event.dag_id or event.airflow_backfill_id].append(event)
    return {
        each.pk: sorted(
            (event for event in (*about[each.dag.name], *about[each.airflow_id]) if event.at >= each.created_at),
            key=lambda event: event.at,
        )
        for each in backfills
    }


def launchers_of(backfills: Collection[Backfill]) -> dict[int, str]:
    """Who had us create each native backfill, where anyone did."""
    native = [each for each in backfills if each.is_native]
    if not native:
        return {}
    # An older action may know its id from before a reset of Airflow's database.
    earliest = {each.pk: each.created_at - each.deployment.clock_offset - CLOCK_ALLOWANCE for each in native}
    actions = Action.objects.filter(Among("dag", {each.dag_id for each in native})).exclude(
        finished_at__lt=min(earliest.values())
    )
    by_id, found = {(each.dag_id, each.airflow_id): each.pk for each in native}, {}
    for action in actions.only("dag", "created_by", "memory", "finished_at").order_by("-pk"):
        for pk in filter(
            None, (by_id.get((action.dag_id or 0, number)) for number in action.typed_memory.backfill_ids)
        ):
            if action.finished_at is None or action.finished_at >= earliest[pk]:
                found[pk] = action.created_by
    return found


def rows_of(backfills: Collection[Backfill], only: Q | Among | None = None) -> Iterator[tuple[int, Row]]:
    """The ordinals of each of these backfills, in order, each with its backfill's id."""
    for is_native, read in ((True, _native), (False, _as_observed)):
        if dag_ids := {each.pk: each.dag.name for each in backfills if each.is_native == is_native}:
            rows = BackfillRun.objects.filter(only or Q(), backfill__in=dag_ids).order_by("backfill", "ordinal")
            yield from read(rows, dag_ids)


def _native(ordinals: QuerySet[BackfillRun], dag_ids: dict[int, str]) -> Iterator[tuple[int, Row]]:
    """Builds records by position, which is faster: a backfill has up to 200,000 ordinals."""
    run_fields = (f"dag_run__{name}" for name in RunRecord._fields if name != "dag_id")
    rows = bulk.select(ordinals, *_OBSERVED, "dag_run__removed_at", *_DATE, *run_fields)
    for row in rows:
        pk, outcome, kept, start, end, gone, ordinal, date, key, reason, number, run_id, state, kind = row[:14]
        run = None
        if number is not None and gone is None:
            run = RunRecord(number, dag_ids[pk], run_id, sys.intern(state), sys.intern(kind), *row[14:])
            # Equal values are kept once.
            date = run.logical_date if date == run.logical_date else date
            if (start, end) == (run.start_date, run.end_date):
                start, end = run.start_date, run.end_date
        yield pk, (outcome, kept, start, end, OrdinalRecord(ordinal, date, key, reason, run))


def _as_observed(ordinals: QuerySet[BackfillRun], dag_ids: dict[int, str]) -> Iterator[tuple[int, Row]]:
    """From what was seen of each run as this backfill's. The mirror's copy of it may be older, or newer."""
    rows = bulk.select(ordinals, *_OBSERVED, "run_id", "queued_at", *_DATE)
    for pk, outcome, kept, start, end, run_id, queued_at, ordinal, date, key, reason in rows:
        run = None
        if queued_at and outcome not in LOST:
            run = RunRecord(
                airflow_id=0,
                dag_id=dag_ids[pk],
                run_id=run_id,
                state=outcome.removeprefix("marked_"),
                run_type="manual",
                airflow_backfill_id=0,
                logical_date=date,
                partition_key="",
                run_after=queued_at,
                queued_at=queued_at,
                start_date=start,
                end_date=end,
                clear_number=0,
                was_scheduled=start is not None,
            )
        record = OrdinalRecord(ordinal=ordinal, logical_date=date, partition_key=key, skip_reason=reason, run=run)
        yield pk, (outcome, kept, start, end, record)
