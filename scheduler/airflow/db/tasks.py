"""Reads how the tasks of runs stand. The database folds a mapped task's instances, of which there can be thousands."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import (
    ColumnElement,
    DateTime,
    Float,
    FromClause,
    case,
    cast,
    extract,
    func,
    literal_column,
    select,
)

from backfills.records import RunKey, TaskRecord
from scheduler.airflow.db import tries
from scheduler.airflow.db.schema import Schema, task_instance
from scheduler.airflow.db.statements import Statements


def read(ask: Statements, schema: Schema, keys: Collection[RunKey]) -> dict[RunKey, list[TaskRecord]]:
    """The latest try of each task of these runs. A run that Airflow does not have has none."""
    found: dict[RunKey, list[TaskRecord]] = defaultdict(list)
    if not schema.has_tasks:
        return found
    task = task_instance.c
    operator, queue, scheduled_at, queued_at = (
        schema.optional(task_instance, name) for name in ("operator", "queue", "scheduled_dttm", "queued_dttm")
    )
    source, map_index = _source(schema)
    # From 3.4 on, a pending retry already carries the next try's number.
    is_pending = case((task.state == "up_for_retry", int(schema.has_row_per_try)), else_=0)
    spans = ((task.start_date, task.end_date), (queued_at, task.start_date), (scheduled_at, queued_at))
    query = select(
        *task["dag_id", "run_id", "task_id"],
        func.coalesce(task.state, ""),
        func.count(),
        func.max(task.try_number - is_pending),
        func.min(map_index),
        *(func.coalesce(func.max(each), "") for each in (operator, task.pool, queue)),
        func.max(task.pool_slots),
        *(func.min(each) for each in (scheduled_at, queued_at, task.start_date)),
        func.max(task.end_date),
        *(func.sum(case((end > start, _seconds(ask.dialect, start, end)), else_=0.0)) for start, end in spans),
    )
    query = query.select_from(source).where(schema.is_live_task).group_by(*task["dag_id", "run_id", "task_id", "state"])
    for row in ask.rows_of_runs(query, keys):
        found[row[0], row[1]].append(TaskRecord(*row[2:]))
    return found


def _source(schema: Schema) -> tuple[FromClause, ColumnElement[Any]]:
    """What to select from, and a task's map index."""
    source: FromClause = task_instance
    map_index: ColumnElement[Any] = task_instance.c.map_index
    if schema.has_row_per_try:
        source, map_index, _ = tries.coordinates(schema)
    return source, map_index


def _seconds(dialect: str, start: ColumnElement[Any], end: ColumnElement[Any]) -> ColumnElement[float]:
    if dialect == "postgresql":
        return cast(extract("epoch", cast(end, DateTime(True)) - cast(start, DateTime(True))), Float)
    if dialect == "mysql":
        return func.timestampdiff(literal_column("MICROSECOND"), start, end) * literal_column("1e-6", Float)
    return (func.julianday(end, type_=Float) - func.julianday(start, type_=Float)) * 86_400
