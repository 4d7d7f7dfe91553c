"""Finds and reads DAG definitions. Up to 3.3, serialized_dag has no index on dag_id, so asking by DAG scans it."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime

from sqlalchemy import func, null, or_, select

from backfills.planning.definition import Definition
from scheduler.airflow.db import definitions
from scheduler.airflow.db.schema import Schema, dag_version, serialized_dag
from scheduler.airflow.db.statements import Statements

Wanted = tuple[str, datetime | None]
"""A DAG's id, and the time at which its definition was in force. None stands for now."""

stored, version = serialized_dag.c, dag_version.c


def times(ask: Statements, schema: Schema) -> dict[str, datetime]:
    """When each DAG's definition last changed. It takes one scan, and is empty without the grant."""
    if not schema.can_read(serialized_dag):
        return {}
    return dict(ask.rows(select(stored.dag_id, func.max(stored.last_updated)).group_by(stored.dag_id)))


def some_times(ask: Statements, schema: Schema, dag_ids: Collection[str], since: datetime) -> dict[str, datetime]:
    """The same for these DAGs and for those with a version newer than `since`, found through an index."""
    if not (schema.can_read(serialized_dag) and schema.can_read(dag_version)):
        return times(ask, schema)
    written_at = select(stored.last_updated).where(stored.dag_version_id == version.id).scalar_subquery()
    query = select(version.dag_id, func.max(written_at)).group_by(version.dag_id)
    rows = ask.rows(query.where(or_(version.dag_id.in_(dag_ids), version.last_updated > since)))
    return {dag_id: time for dag_id, time in rows if time}


def read(ask: Statements, schema: Schema, wanted: Collection[Wanted]) -> dict[Wanted, Definition | None]:
    """Definitions, in two scans. A past one that has been rewritten since is not known."""
    found: dict[Wanted, Definition | None] = dict.fromkeys(wanted)
    if not schema.can_read(serialized_dag):
        return found
    written = defaultdict(list)
    query = select(*stored["dag_id", "created_at", "last_updated"])
    for dag_id, *its_times in ask.rows_in(query, stored.dag_id, {dag_id for dag_id, _ in wanted}):
        written[dag_id].append(its_times)
    chosen = {}
    for dag_id, as_of in wanted:
        in_force = max((each for each in written[dag_id] if as_of is None or each[0] <= as_of), default=None)
        if in_force and (as_of is None or in_force[1] <= as_of):
            chosen[dag_id, as_of] = (dag_id, in_force[0])
    number = select(version.version_number).where(version.id == stored.dag_version_id).scalar_subquery()
    query = select(
        *stored["dag_id", "created_at", "data", "data_compressed"], number if schema.can_read(dag_version) else null()
    )
    query = query.where(stored.created_at.in_({created_at for _, created_at in chosen.values()}))
    texts = {row[:2]: row[2:] for row in ask.rows_in(query, stored.dag_id, {dag_id for dag_id, _ in chosen})}
    return found | {each: definitions.parse(*texts[row]) for each, row in chosen.items() if row in texts}
