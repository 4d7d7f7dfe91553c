"""Reads task tries, from either of the two ways in which Airflow has stored them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, FromClause, Select, and_, case, false, func, literal, null, or_, select, true

from backfills import wording
from backfills.records import SUCCESS, RunKey, RunTasks, Successes, TryRecord
from scheduler.airflow.db.schema import Schema, dag_version, dynamic_region, task_history, task_instance, task_note
from scheduler.airflow.db.statements import Statements


def read(ask: Statements, schema: Schema, keys: Collection[RunKey], *, every_task: bool) -> dict[RunKey, RunTasks]:
    """The tasks of these runs. Unless `every_task`, only the tries that had trouble, came later or have a note."""
    if not keys:
        return {}
    versions, with_notable_tries = _overview(ask, schema, keys)
    found: dict[RunKey, dict[tuple[Any, ...], TryRecord]] = defaultdict(dict)
    for table, query in _queries(schema, every_task=every_task):
        is_narrow = table is task_instance and not every_task
        for dag_id, *fields, is_current, region_id, index, note in ask.rows_of_runs(
            query, with_notable_tries if is_narrow else keys
        ):
            each = TryRecord._make((*fields, bool(is_current), region(region_id, index), note or ""))
            found[dag_id, each.run_id][each.identity] = each
    return {
        key: RunTasks(tries=[*found[key].values()] if key in found else [], versions=versions.get(key, ""))
        for key in keys
    }


def successes(
    ask: Statements, schema: Schema, keys: Collection[RunKey], task_ids: Collection[str]
) -> dict[RunKey, Successes]:
    """Which of these tasks have ever succeeded in each run."""
    found: dict[RunKey, Successes] = defaultdict(dict)
    for table, query in _queries(schema, every_task=True) if keys and schema.has_tasks else ():
        query = query.where(table.c.task_id.in_(task_ids), table.c.state == SUCCESS)
        for dag_id, run_id, task_id, map_index, _, _, _, end, *_ in ask.rows_of_runs(query, keys):
            known = found[dag_id, run_id].get((task_id, map_index))
            found[dag_id, run_id][task_id, map_index] = max(filter(None, (known, end)), default=None)
    return found


def _overview(ask: Statements, schema: Schema, keys: Collection[RunKey]) -> tuple[dict[RunKey, str], set[RunKey]]:
    """In one pass over their tasks: the DAG versions that each run has run on, and the runs with a notable try."""
    task = task_instance.c
    source: FromClause = task_instance
    version: ColumnElement[Any] = null()
    if schema.can_read(dag_version):
        has_run_on = and_(dag_version.c.id == task.dag_version_id, task.start_date.is_not(None), schema.is_live_task)
        source, version = task_instance.outerjoin(dag_version, has_run_on), dag_version.c.version_number
    query = select(task.dag_id, task.run_id, version, case((_is_notable(schema), 1), else_=0)).select_from(source)
    numbers: dict[RunKey, frozenset[int]] = defaultdict(frozenset)
    notable = set()
    for dag_id, run_id, number, is_notable in ask.rows_of_runs(query.distinct(), keys):
        if number is not None:
            numbers[dag_id, run_id] |= {number}
        if is_notable:
            notable.add((dag_id, run_id))
    texts = {each: wording.names([str(number) for number in sorted(each)]) for each in set(numbers.values())}
    return {key: texts[each] for key, each in numbers.items()}, notable


def _is_notable(schema: Schema) -> ColumnElement[bool]:
    task = task_instance.c
    is_earlier = task.working_set.is_(None) if schema.has_row_per_try else false()
    has_note = task.id.in_(select(task_note.c.ti_id)) if _has_notes(schema) else false()
    return or_(is_earlier, task.try_number > 1, task.state.not_in((SUCCESS, "skipped")), has_note)


def _has_notes(schema: Schema) -> bool:
    return schema.can_read(task_note) and "id" in schema.columns[task_instance.name]


def _queries(schema: Schema, *, every_task: bool) -> Iterator[tuple[FromClause, Select[Any]]]:
    """A later row replaces an earlier one of the same try."""
    task = task_instance.c
    is_wanted = true() if every_task else _is_notable(schema)
    note: ColumnElement[Any] = null()
    if _has_notes(schema):
        note = select(task_note.c.content).where(task_note.c.ti_id == task.id).scalar_subquery()
    if schema.has_row_per_try:
        is_live = case((schema.is_live_task, 1), else_=0)
        source, map_index, region_id = coordinates(schema)
        query = _select(task_instance, map_index, is_live, region_id, task.region_index, note)
        yield task_instance, query.select_from(source).where(is_wanted).order_by(task.working_set.is_not(None))
    else:
        # A cleared task is in both tables until its next try begins.
        yield task_history, _select(task_history, task_history.c.map_index, false(), null(), null(), null())
        yield task_instance, _select(task_instance, task.map_index, true(), null(), null(), note).where(is_wanted)


def regions(schema: Schema) -> Select[Any]:
    """A query for the id of each try, and what `region` needs of it."""
    source, _, region_id = coordinates(schema)
    return select(task_instance.c.id, region_id, task_instance.c.region_index).select_from(source)


def region(region_id: UUID | bytes | str | None, index: int | None) -> str:
    """A region as the API reader words it. Each kind of database has another form for its id."""
    if region_id is None:
        return ""
    return f"{region_id.hex() if isinstance(region_id, bytes) else UUID(str(region_id)).hex}/{index}"


def coordinates(schema: Schema) -> tuple[FromClause, ColumnElement[Any], ColumnElement[Any]]:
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
