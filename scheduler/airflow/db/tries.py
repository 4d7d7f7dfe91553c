"""Reads task tries, from either of the two ways in which Airflow has stored them."""

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, FromClause, Select, and_, case, false, func, literal, null, or_, select, true

from backfills.records import SUCCESS, TryRecord
from scheduler.airflow.db.schema import Schema, dynamic_region, task_history, task_instance


def queries(schema: Schema, *, every_task: bool) -> Iterator[Select[Any]]:
    """Queries for tries, to be narrowed by `dag_id` and `run_id`. A later row replaces an earlier one of its try.

    Unless `every_task`, they leave out tasks that are yet to begin or that succeeded first time.
    """
    task = task_instance.c
    is_wanted = true() if every_task else or_(task.try_number > 1, task.state.not_in((SUCCESS, "skipped")))
    if schema.has_row_per_try:
        is_live = schema.is_live_task
        source, map_index, region_id = _coordinates(schema)
        query = _select(task_instance, map_index, case((is_live, True), else_=False), region_id, task.region_index)
        yield query.select_from(source).where(or_(task.working_set.is_(None), is_wanted)).order_by(is_live)
    else:
        # A cleared task is in both tables until its next try begins.
        yield _select(task_history, task_history.c.map_index, false(), null(), null())
        yield _select(task_instance, task.map_index, true(), null(), null()).where(is_wanted)


def record(row: Any) -> TryRecord:
    """The try in a row of one of the `queries`."""
    return TryRecord._make((*row[1:8], bool(row[8]), region(*row[9:])))


def regions(schema: Schema) -> Select[Any]:
    """A query for the id of each try, and what `region` needs of it."""
    source, _, region_id = _coordinates(schema)
    return select(task_instance.c.id, region_id, task_instance.c.region_index).select_from(source)


def region(region_id: UUID | bytes | str | None, index: int | None) -> str:
    """A region as the API reader words it. Each kind of database has another form for its id."""
    if region_id is None:
        return ""
    return f"{region_id.hex() if isinstance(region_id, bytes) else UUID(str(region_id)).hex}/{index}"


def _coordinates(schema: Schema) -> tuple[FromClause, ColumnElement[Any], ColumnElement[Any]]:
    """What to select from, a try's map index, and its region's id if it is in a loop.

    `region_index` counts a loop's passes as well as a mapped task's indexes. Only the region tells which.
    """
    task, of = task_instance.c, dynamic_region.c
    if not schema.can_read(dynamic_region):
        return task_instance, task.region_index, null()
    is_pass = and_(of.id.is_not(None), of.node_id != task.task_id)
    return (
        task_instance.outerjoin(dynamic_region, of.id == task.region_id),
        case((is_pass, literal(-1)), else_=task.region_index),
        case((or_(is_pass, of.parent_region_id.is_not(None)), task.region_id)),
    )


def _select(source: FromClause, map_index: ColumnElement[Any], *last: ColumnElement[Any]) -> Select[Any]:
    return select(
        *source.c["dag_id", "run_id", "task_id"],
        map_index,
        source.c.try_number,
        func.coalesce(source.c.state, ""),
        *source.c["start_date", "end_date"],
        *last,
    )
