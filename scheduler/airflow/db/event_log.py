"""Reads the events that matter to us from Airflow's log table."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from sqlalchemy import Select, select

from backfills.records import EventKind, EventRecord
from scheduler.airflow import events
from scheduler.airflow.db import tries
from scheduler.airflow.db.schema import Schema, log, task_instance
from scheduler.airflow.db.statements import Statements

_try_of = attrgetter("dag_id", "run_id", "task_id", "map_index", "try_number", "task_instance_id")


def page(ask: Statements, schema: Schema, after_id: int, limit: int) -> tuple[list[EventRecord], int | None]:
    """A page of events, and the id to go on from if there may be more."""
    query = _rows(schema).where(log.c.id > after_id, log.c.event.in_(events.KINDS))
    rows = ask.rows(query.order_by(log.c.id).limit(limit))
    # MySQL matches names whatever their case.
    known = [row for row in rows if row.event in events.KINDS]
    mismatches = [row for row in known if row.event == events.MISMATCH]
    deferrals, regions = _deferrals(ask, schema, mismatches), _regions(ask, schema, mismatches)
    found = []
    for row in known:
        for event in events.parse(row):
            if event.kind == EventKind.MISMATCH:
                earlier = (each.dttm for each in deferrals[_try_of(row)] if each.id < row.id)
                region = regions.get(row.task_instance_id, "")
                event = event._replace(deferred_at=max(earlier, default=None), region=region)
            found.append(event)
    return found, rows[-1].id if len(rows) == limit else None


def _rows(schema: Schema) -> Select[Any]:
    columns = (schema.optional(log, column.name).label(column.name) for column in log.c)
    return select(*columns).where(log.c.dttm.is_not(None))


def _deferrals(ask: Statements, schema: Schema, mismatches: Sequence[Any]) -> dict[tuple[Any, ...], list[Any]]:
    """The log rows of deferrals in the runs of these, by try."""
    query = _rows(schema).where(log.c.event == "deferred", log.c.task_id.in_({row.task_id for row in mismatches}))
    found = defaultdict(list)
    for row in ask.rows_of_runs(query, {(row.dag_id or "", row.run_id or "") for row in mismatches}):
        found[_try_of(row)].append(row)
    return found


def _regions(ask: Statements, schema: Schema, mismatches: Sequence[Any]) -> dict[Any, str]:
    if not (schema.has_tasks and schema.has_row_per_try):
        return {}
    try_ids = {row.task_instance_id for row in mismatches} - {None}
    rows = ask.rows_in(tries.regions(schema), task_instance.c.id, try_ids)
    return {try_id: tries.region(*coordinates) for try_id, *coordinates in rows}
