"""Reads Airflow's database into typed records.

Runs, ordinals and tries are built by position, from columns selected in their fields' order: a first read makes
hundreds of thousands of them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import psycopg
from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Select,
    Text,
    and_,
    any_,
    bindparam,
    case,
    cast,
    exists,
    func,
    literal_column,
    or_,
    select,
    true,
    type_coerce,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.types import NullType

from backfills import wording
from backfills.detectors import missing_runs
from backfills.planning.definition import Definition
from backfills.records import (
    QUEUED,
    RUNNING,
    RUNS_IN_HISTORY,
    SUCCESS,
    BackfillRecord,
    DagRecord,
    EventKind,
    EventRecord,
    Expectation,
    OrderSource,
    OrdinalRecord,
    QueueDigest,
    RunRecord,
    TryRecord,
)
from backfills.storage.batches import batched
from scheduler.airflow import events
from scheduler.airflow.db import definitions, schema, tries
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.causes import explain
from scheduler.airflow.db.engines import engine_for
from scheduler.airflow.db.schema import backfill, dag, dag_run, link, log, serialized_dag, task_instance
from scheduler.airflow.db.wait_evidence import DatabaseWaitEvidence
from scheduler.airflow.reading import Gaps, OrdinalPage

DEFAULT_TIMEOUT_SECONDS = 30.0


@contextmanager
def open_database(address: DatabaseAddress, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Iterator["Database"]:
    """Connect to Airflow's database and check its tables. Driver failures in the block become DatabaseUnreadable."""
    try:
        with engine_for(address.url, timeout).connect() as connection:
            database = Database(connection)
            database.inspect()
            yield database
    except (DBAPIError, psycopg.Error) as error:
        # Not chained: a driver's own message may quote the address.
        raise explain(getattr(error, "orig", None) or error, address, timeout) from None


class Database:
    """An open connection to Airflow's database."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._schema: schema.Schema | None = None

    def inspect(self) -> schema.Schema:
        """Find out, once, which tables and columns can be read. It raises if a required one cannot."""
        if self._schema is None:
            with self._connection.begin():
                self._schema = schema.inspect(self._connection)
        return self._schema

    @property
    def release(self) -> str:
        return self.inspect().release

    @property
    def gaps(self) -> Gaps:
        found = self.inspect()
        return Gaps(note=found.unread_note, lacks_tasks=not found.has_tasks, lacks_log=not found.has_log)

    @contextmanager
    def snapshot(self) -> Iterator["Snapshot"]:
        found = self.inspect()
        with self._connection.begin():
            yield Snapshot(self._connection, found)


class Snapshot:
    """Airflow as of one moment: all its answers agree with each other."""

    def __init__(self, connection: Connection, found: schema.Schema) -> None:
        self._connection = connection
        self._schema = found

    def now(self) -> datetime:
        if self._connection.dialect.name == "sqlite":
            return datetime.now(UTC)
        # MySQL's clock gives whole seconds unless asked for more.
        digits: list[Any] = [literal_column("6")] if self._connection.dialect.name == "mysql" else []
        clock = type_coerce(func.now(*digits), schema.Moment())
        return self._connection.execute(select(clock)).scalar_one()

    def dags(self, dag_ids: Collection[str] | None = None) -> list[DagRecord]:
        query = select(
            *dag.c["dag_id", "is_paused", "is_stale", "max_active_runs"],
            *(self._schema.optional(dag, name) for name in ("timetable_summary", "next_dagrun")),
        )
        rows = self._rows(query) if dag_ids is None else self._rows_in(query, dag.c.dag_id, dag_ids)
        return [
            DagRecord(
                dag_id=name,
                is_paused=bool(paused),
                is_stale=bool(stale),
                max_active_runs=cap,
                schedule=schedule or "",
                next_date=next_date,
            )
            for name, paused, stale, cap, schedule, next_date in rows
        ]

    def definition_times(self) -> dict[str, datetime]:
        """When each DAG's definition last changed. Empty without the grant."""
        if not self._schema.can_read(serialized_dag):
            return {}
        query = select(serialized_dag.c.dag_id, func.max(serialized_dag.c.last_updated))
        return dict(self._rows(query.group_by(serialized_dag.c.dag_id)))

    def definition(self, dag_id: str, as_of: datetime | None = None) -> Definition | None:
        """A DAG's newest definition, or the one in force at `as_of` if that has not been rewritten since."""
        if not self._schema.can_read(serialized_dag):
            return None
        stored = serialized_dag.c
        # Not ORDER BY: MySQL would sort the definitions themselves, and a large one overflows its sort buffer.
        newest = select(func.max(stored.created_at)).where(stored.dag_id == dag_id).correlate(None)
        newest = newest.where(stored.created_at <= as_of) if as_of else newest
        query = select(*stored["data", "data_compressed", "last_updated"]).where(
            stored.dag_id == dag_id, stored.created_at == newest.scalar_subquery()
        )
        for data, compressed, rewritten_at in self._rows(query.limit(1)):
            if as_of is None or rewritten_at <= as_of:
                return definitions.parse(data, compressed)
        return None

    def expectation(self, record: BackfillRecord) -> Expectation | None:
        definition = self.definition(record.dag_id, as_of=record.created_at)
        return missing_runs.expectation(record, definition.timetable if definition else None)

    def wait_evidence(self) -> DatabaseWaitEvidence:
        return DatabaseWaitEvidence(self._connection, self._schema)

    surroundings = wait_evidence  # Its released name.

    def run_seconds(self, dag_id: str) -> list[float]:
        """How long the latest successful runs of a DAG took."""
        query = select(*dag_run.c["start_date", "end_date"]).where(
            dag_run.c.dag_id == dag_id, dag_run.c.state == SUCCESS
        )
        spans = self._rows(query.order_by(dag_run.c.id.desc()).limit(RUNS_IN_HISTORY))
        return [(end - start).total_seconds() for start, end in spans if start and end]

    def dag_versions(self, dag_id: str, run_ids: Collection[str]) -> dict[str, str]:
        """The versions that each run's tasks have run on, such as "1, 2"."""
        if not (self._schema.has_tasks and self._schema.can_read(schema.dag_version)):
            return {}
        task, version = task_instance.c, schema.dag_version.c
        query = select(task.run_id, version.version_number).distinct().order_by(version.version_number)
        query = query.where(task.dag_id == dag_id, task.start_date.is_not(None), version.id == task.dag_version_id)
        query = query.where(self._schema.is_live_task)
        found = defaultdict(list)
        for run_id, number in self._rows_in(query, task.run_id, run_ids):
            found[run_id].append(str(number))
        texts = {numbers: wording.names(numbers) for numbers in set(map(tuple, found.values()))}
        return {run_id: texts[tuple(numbers)] for run_id, numbers in found.items()}

    def backfills(self, ids: Collection[int] | None = None) -> list[BackfillRecord]:
        query = select(
            backfill.c.id.label("airflow_id"),
            *backfill.c["dag_id", "from_date", "to_date", "max_active_runs", "created_at", "completed_at"],
            func.coalesce(backfill.c.is_paused, False).label("is_paused"),
            backfill.c.reprocess_behavior.label("reprocess"),
            _or_blank(cast(backfill.c.dag_run_conf, Text)).label("conf"),
            _or_blank(self._schema.optional(backfill, "triggering_user_name")).label("created_by"),
        ).order_by(backfill.c.id)
        rows = self._rows(query) if ids is None else self._rows_in(query, backfill.c.id, ids)
        return [BackfillRecord(**row._mapping) for row in rows]

    def open_or_new_backfill_ids(self, after_id: int) -> set[int]:
        query = select(backfill.c.id).where(or_(backfill.c.completed_at.is_(None), backfill.c.id > after_id))
        return set(self._connection.scalars(query))

    def ordinals(self, backfill_id: int, after: int = 0, last: int | None = None) -> list[OrdinalRecord]:
        query = (
            select(
                *link.c["sort_ordinal", "logical_date"],
                _or_blank(self._schema.optional(link, "partition_key")),
                _or_blank(link.c.exception_reason),
                *self._run_columns(),
            )
            .select_from(link.outerjoin(dag_run, dag_run.c.id == link.c.dag_run_id))
            .where(link.c.backfill_id == backfill_id, link.c.sort_ordinal > after)
            .where(true() if last is None else link.c.sort_ordinal <= last)
            .order_by(link.c.sort_ordinal)
        )
        return [
            OrdinalRecord._make((*row[:4], None if row[4] is None else RunRecord._make(row[4:])))
            for row in self._rows(query)
        ]

    def ordinal_page(self, backfill: BackfillRecord, *, after: int, size: int) -> OrdinalPage:
        ordinals = self.ordinals(backfill.airflow_id, after, after + size)
        is_last = self.last_ordinal(backfill.airflow_id) <= after + size
        unlisted = self.unlisted_queue(backfill) if is_last else None
        return OrdinalPage(ordinals=ordinals, after=after, is_last=is_last, unlisted_queue=unlisted)

    def last_ordinal(self, backfill_id: int) -> int:
        query = select(func.max(link.c.sort_ordinal)).where(link.c.backfill_id == backfill_id)
        return self._connection.scalar(query) or 0

    def order_source(self, backfill_id: int) -> OrderSource:
        return OrderSource.AIRFLOW

    def having_ordinals(self, backfill_ids: Collection[int]) -> set[int]:
        query = select(link.c.backfill_id).distinct()
        return {row[0] for row in self._rows_in(query, link.c.backfill_id, backfill_ids)}

    def queue_digests(self) -> dict[int, QueueDigest]:
        query = (
            select(dag_run.c.backfill_id, func.count(), func.sum(dag_run.c.id))
            .where(schema.in_state(QUEUED), dag_run.c.backfill_id.is_not(None))
            .group_by(dag_run.c.backfill_id)
        )
        return {
            backfill_id: QueueDigest(size=size, id_sum=int(total)) for backfill_id, size, total in self._rows(query)
        }

    def unlisted_queue(self, backfill: BackfillRecord) -> QueueDigest:
        """The digest of the queued runs that name this backfill, but that it has no ordinal for."""
        number = backfill.airflow_id
        is_listed = exists().where(link.c.backfill_id == number, link.c.dag_run_id == dag_run.c.id)
        query = select(func.count(), func.sum(dag_run.c.id)).where(
            schema.in_state(QUEUED), dag_run.c.dag_id == backfill.dag_id, dag_run.c.backfill_id == number, ~is_listed
        )
        ((size, total),) = self._rows(query)
        return QueueDigest(size=size, id_sum=int(total or 0))

    def running_runs(self) -> list[RunRecord]:
        return self._runs(schema.in_state(RUNNING))

    def runs(self, dag_id: str, run_ids: Collection[str]) -> list[RunRecord]:
        query = select(*self._run_columns()).where(dag_run.c.dag_id == dag_id)
        return [RunRecord._make(row) for row in self._rows_in(query, dag_run.c.run_id, run_ids)]

    def other_runs(self, after_id: int, last_id: int, since: datetime) -> list[RunRecord]:
        """Runs of no backfill, in a span of ids, that were due, queued or at work after `since`."""
        times = dag_run.c["run_after", "queued_at", "start_date", "end_date"]
        return self._runs(
            dag_run.c.id > after_id,
            dag_run.c.id <= last_id,
            dag_run.c.backfill_id.is_(None),
            or_(*(each >= since for each in times)),
        )

    def newest_runs(self, limit: int) -> list[RunRecord]:
        query = select(*self._run_columns()).order_by(dag_run.c.id.desc()).limit(limit)
        return [RunRecord._make(row) for row in self._rows(query)]

    def first_run_queued_at(self) -> datetime | None:
        query = select(dag_run.c.queued_at, dag_run.c.run_after).order_by(dag_run.c.id).limit(1)
        return next((queued_at or run_after for queued_at, run_after in self._rows(query)), None)

    def last_run_id(self) -> int:
        return self._connection.scalar(select(func.max(dag_run.c.id))) or 0

    def tries(self, dag_id: str, run_ids: Collection[str], *, every_task: bool = False) -> list[TryRecord]:
        """The task tries of these runs. Unless `every_task`, not those yet to begin or that succeeded first time."""
        found: dict[tuple[Any, ...], TryRecord] = {}
        for query in tries.queries(self._schema, every_task=every_task):
            dag_column, run_column = query.selected_columns[:2]
            for each in map(tries.record, self._rows_in(query.where(dag_column == dag_id), run_column, run_ids)):
                found[each.identity] = each
        return list(found.values())

    def backfills_of(self, dag_id: str, run_id: str) -> list[tuple[int, int]]:
        """The id of each backfill that has held a run, with the run's ordinal in it."""
        query = (
            select(link.c.backfill_id, link.c.sort_ordinal)
            .select_from(backfill)
            .join(link, link.c.backfill_id == backfill.c.id)
            .join(dag_run, dag_run.c.id == link.c.dag_run_id)
            .where(backfill.c.dag_id == dag_id, dag_run.c.dag_id == dag_id, dag_run.c.run_id == run_id)
        )
        return [(backfill_id, ordinal) for backfill_id, ordinal in self._rows(query)]

    def events(self, after_id: int, limit: int) -> tuple[list[EventRecord], int | None]:
        """A page of events, and the id to go on from if there may be more."""
        if not self._schema.has_log:
            return [], None
        query = select(*(self._schema.optional(log, name).label(name) for name in log.c.keys()))  # noqa: SIM118
        query = query.where(log.c.id > after_id, log.c.event.in_(events.KINDS), log.c.dttm.is_not(None))
        rows = self._rows(query.order_by(log.c.id).limit(limit))
        # MySQL matches names whatever their case.
        known = [row for row in rows if row.event in events.KINDS]
        regions = self._regions({row.task_instance_id for row in known if row.event == events.MISMATCH} - {None})
        found = [
            self._with_deferral(event, row.task_instance_id)._replace(region=regions.get(row.task_instance_id, ""))
            for row in known
            for event in events.parse(row)
        ]
        return found, rows[-1].id if len(rows) == limit else None

    def last_log_id_before(self, moment: datetime) -> int:
        if not self._schema.has_log:
            return 0
        query = select(log.c.id).where(log.c.dttm < moment).order_by(log.c.dttm.desc()).limit(1)
        return self._connection.scalar(query) or 0

    def log_time(self, log_id: int) -> datetime | None:
        if not self._schema.has_log:
            return None
        time: datetime | None = self._connection.scalar(select(log.c.dttm).where(log.c.id == log_id))
        return time

    def _regions(self, try_ids: Collection[Any]) -> dict[Any, str]:
        if not (self._schema.has_tasks and self._schema.has_row_per_try):
            return {}
        rows = self._rows_in(tries.regions(self._schema), task_instance.c.id, try_ids)
        return {try_id: tries.region(*coordinates) for try_id, *coordinates in rows}

    def _with_deferral(self, event: EventRecord, try_id: Any) -> EventRecord:
        if event.kind != EventKind.MISMATCH:
            return event
        same_try = ("dag_id", "task_id", "run_id", "map_index", "try_number")
        query = select(log.c.dttm).where(
            *(log.c[name] == getattr(event, name) for name in same_try),
            log.c.event == "deferred",
            log.c.id < event.airflow_id,
            true() if try_id is None else log.c.task_instance_id == try_id,
        )
        return event._replace(deferred_at=max(self._connection.scalars(query), default=None))

    def _run_columns(self) -> list[ColumnElement[Any]]:
        return [
            *dag_run.c["id", "dag_id", "run_id"],
            _or_blank(dag_run.c.state),
            *dag_run.c["run_type", "backfill_id", "logical_date"],
            _or_blank(self._schema.optional(dag_run, "partition_key")),
            *dag_run.c["run_after", "queued_at", "start_date", "end_date", "clear_number"],
            dag_run.c.last_scheduling_decision.is_not(None),
            _or_blank(case((and_(dag_run.c.clear_number > 0, dag_run.c.backfill_id > 0), cast(dag_run.c.conf, Text)))),
        ]

    def _runs(self, *conditions: ColumnElement[bool]) -> list[RunRecord]:
        return [RunRecord._make(row) for row in self._rows(select(*self._run_columns()).where(*conditions))]

    def _rows(self, query: Executable) -> Sequence[Any]:
        return self._connection.execute(query).all()

    def _rows_in(self, query: Select[Any], key: ColumnElement[Any], values: Collection[Any]) -> list[Any]:
        if values and self._connection.dialect.name == "postgresql":
            # One parameter, of no type, which the server reads as an array like the column.
            return list(self._rows(query.where(key == any_(bindparam("among", list(values), type_=NullType())))))
        return [row for batch in batched(values) for row in self._rows(query.where(key.in_(batch)))]


def _or_blank(text: ColumnElement[Any]) -> ColumnElement[str]:
    return func.coalesce(text, "")
