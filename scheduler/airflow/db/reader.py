"""Reads Airflow's database into typed records.

Runs, ordinals and tries are built by position, from columns selected in their fields' order: a first read makes
hundreds of thousands of them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from itertools import accumulate
from typing import Any

import psycopg
from sqlalchemy import (
    ColumnElement,
    Connection,
    Text,
    and_,
    case,
    cast,
    exists,
    func,
    or_,
    select,
    true,
)
from sqlalchemy.exc import DBAPIError

from backfills.detectors import missing_runs
from backfills.planning.definition import Definition
from backfills.records import (
    QUEUED,
    RUNNING,
    RUNS_IN_HISTORY,
    SUCCESS,
    BackfillRecord,
    DagRecord,
    EventRecord,
    Expectation,
    OrderSource,
    OrdinalRecord,
    QueueDigest,
    RunKey,
    RunRecord,
    RunTasks,
    Successes,
    TaskRecord,
    TryRecord,
    as_lines,
)
from scheduler.airflow.db import clocks, event_log, schema, serialized_dags, tasks, tries
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.causes import explain
from scheduler.airflow.db.engines import engine_for
from scheduler.airflow.db.schema import backfill, dag, dag_run, link, log
from scheduler.airflow.db.statements import Statements
from scheduler.airflow.db.wait_evidence import DatabaseWaitEvidence
from scheduler.airflow.reading import Gaps, OrdinalPage

DEFAULT_TIMEOUT_SECONDS = 30.0
_QUEUES = (
    select(dag_run.c.backfill_id, func.count(), func.sum(dag_run.c.id))
    .where(schema.in_state(QUEUED), dag_run.c.backfill_id.is_not(None))
    .group_by(dag_run.c.backfill_id)
)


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
        self._ask = Statements(connection)
        self._rows, self._rows_in = self._ask.rows, self._ask.rows_in

    def now(self) -> datetime:
        return self.clock().now

    def clock(self) -> clocks.Clock:
        return clocks.read(self._connection)

    def dags(self, dag_ids: Collection[str] | None = None) -> list[DagRecord]:
        query = select(
            *dag.c["dag_id", "is_paused", "is_stale", "max_active_runs"],
            *(
                self._schema.optional(dag, name)
                for name in ("timetable_summary", "next_dagrun", "bundle_version", "owners")
            ),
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
                bundle_version=bundle or "",
                owners=_owners(owners or ""),
            )
            for name, paused, stale, cap, schedule, next_date, bundle, owners in rows
        ]

    def definition_times(self) -> dict[str, datetime]:
        return serialized_dags.times(self._ask, self._schema)

    def some_definition_times(self, dag_ids: Collection[str], since: datetime) -> dict[str, datetime]:
        return serialized_dags.some_times(self._ask, self._schema, dag_ids, since)

    def definitions(self, dag_ids: Collection[str]) -> dict[str, Definition | None]:
        found = serialized_dags.read(self._ask, self._schema, [(dag_id, None) for dag_id in dag_ids])
        return {dag_id: definition for (dag_id, _), definition in found.items()}

    def definition(self, dag_id: str, as_of: datetime | None = None) -> Definition | None:
        """A DAG's newest definition, or the one in force at `as_of` if that has not been rewritten since."""
        return serialized_dags.read(self._ask, self._schema, [(dag_id, as_of)])[dag_id, as_of]

    def expectations(self, records: Sequence[BackfillRecord]) -> list[Expectation | None]:
        found = serialized_dags.read(self._ask, self._schema, {(each.dag_id, each.created_at) for each in records})
        in_force = (found[each.dag_id, each.created_at] for each in records)
        return [
            missing_runs.expectation(record, definition.timetable if definition else None)
            for record, definition in zip(records, in_force, strict=True)
        ]

    def expectation(self, record: BackfillRecord) -> Expectation | None:
        return self.expectations([record])[0]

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
        found = self.tasks_of([(dag_id, run_id) for run_id in run_ids if self._schema.has_tasks])
        return {run_id: each.versions for (_, run_id), each in found.items() if each.versions}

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
        return self._ordinals([backfill_id], after, last)[backfill_id]

    def _ordinals(self, backfill_ids: Collection[int], after: int, last: int | None) -> dict[int, list[OrdinalRecord]]:
        query = (
            select(
                *link.c["backfill_id", "sort_ordinal", "logical_date"],
                _or_blank(self._schema.optional(link, "partition_key")),
                _or_blank(link.c.exception_reason),
                *self._run_columns(),
            )
            .select_from(link.outerjoin(dag_run, dag_run.c.id == link.c.dag_run_id))
            .where(link.c.sort_ordinal > after, true() if last is None else link.c.sort_ordinal <= last)
            .order_by(link.c.sort_ordinal)
        )
        found = defaultdict(list)
        for row in self._rows_in(query, link.c.backfill_id, backfill_ids):
            found[row[0]].append(OrdinalRecord._make((*row[1:5], None if row[5] is None else RunRecord._make(row[5:]))))
        return found

    def ordinal_pages(self, backfills: Sequence[BackfillRecord], *, after: int, size: int) -> list[OrdinalPage]:
        # Finding the last ordinal visits all of them, so a long read does that only when a page is not full.
        if after and len(page := self.ordinals(backfills[0].airflow_id, after, after + size)) == size:
            return [OrdinalPage(ordinals=page, after=after, is_last=False)]
        last = self._last_ordinals([each.airflow_id for each in backfills])
        totals = accumulate(max(last.get(each.airflow_id, 0) - after, 0) for each in backfills)
        chosen = backfills[: max(sum(total <= size for total in totals), 1)]
        ordinals = self._ordinals([each.airflow_id for each in chosen], after, after + size)
        ending = {each.airflow_id for each in chosen if last.get(each.airflow_id, 0) <= after + size}
        unlisted = self._unlisted_queues(ending)
        return [
            OrdinalPage(
                ordinals=ordinals[number], after=after, is_last=number in ending, unlisted_queue=unlisted.get(number)
            )
            for number in (each.airflow_id for each in chosen)
        ]

    def last_ordinal(self, backfill_id: int) -> int:
        return self._last_ordinals([backfill_id]).get(backfill_id, 0)

    def _last_ordinals(self, backfill_ids: Collection[int]) -> dict[int, int]:
        query = select(link.c.backfill_id, func.max(link.c.sort_ordinal)).group_by(link.c.backfill_id)
        return dict(self._rows_in(query, link.c.backfill_id, backfill_ids))

    def order_source(self, backfill_id: int) -> OrderSource:
        return OrderSource.AIRFLOW

    def having_ordinals(self, backfill_ids: Collection[int]) -> set[int]:
        query = select(link.c.backfill_id).distinct()
        return {row[0] for row in self._rows_in(query, link.c.backfill_id, backfill_ids)}

    def queue_digests(self) -> dict[int, QueueDigest]:
        return _digests(self._rows(_QUEUES))

    def unlisted_queue(self, backfill: BackfillRecord) -> QueueDigest:
        """The digest of the queued runs that name this backfill, but that it has no ordinal for."""
        return self._unlisted_queues([backfill.airflow_id])[backfill.airflow_id]

    def _unlisted_queues(self, backfill_ids: Collection[int]) -> dict[int, QueueDigest]:
        is_listed = exists().where(link.c.backfill_id == dag_run.c.backfill_id, link.c.dag_run_id == dag_run.c.id)
        rows = self._rows_in(_QUEUES.where(~is_listed), dag_run.c.backfill_id, backfill_ids)
        return dict.fromkeys(backfill_ids, QueueDigest()) | _digests(rows)

    def running_runs(self) -> list[RunRecord]:
        return self._runs(schema.in_state(RUNNING))

    def runs(self, dag_id: str, run_ids: Collection[str]) -> list[RunRecord]:
        return self.runs_of([(dag_id, run_id) for run_id in run_ids])

    def runs_of(self, keys: Collection[RunKey]) -> list[RunRecord]:
        return [RunRecord._make(row) for row in self._ask.rows_of_runs(select(*self._run_columns()), keys)]

    def dated_runs(self, dag_id: str, first: datetime, last: datetime) -> list[RunRecord]:
        """A DAG's runs with logical dates from `first` to `last`."""
        return self._runs(dag_run.c.dag_id == dag_id, dag_run.c.logical_date.between(first, last))

    def runs_ended_since(self, dag_id: str, since: datetime) -> list[RunRecord]:
        return self._runs(dag_run.c.dag_id == dag_id, dag_run.c.end_date >= since)

    def runs_queued_since(self, dag_id: str, since: datetime) -> list[RunRecord]:
        return self._runs(dag_run.c.dag_id == dag_id, dag_run.c.queued_at >= since)

    def run_id_after(self, after_id: int, runs: int) -> int | None:
        """The id that is so many runs after this one, or None if there are fewer. Ids can have gaps of any size."""
        query = select(dag_run.c.id).where(dag_run.c.id > after_id).order_by(dag_run.c.id).offset(runs - 1).limit(1)
        found: int | None = self._connection.scalar(query)
        return found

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

    def tasks_of(self, keys: Collection[RunKey], *, every_task: bool = False) -> dict[RunKey, RunTasks]:
        return tries.read(self._ask, self._schema, keys, every_task=every_task)

    def task_states(self, keys: Collection[RunKey]) -> dict[RunKey, list[TaskRecord]]:
        return tasks.read(self._ask, self._schema, keys)

    def successes(self, keys: Collection[RunKey], task_ids: Collection[str]) -> dict[RunKey, Successes]:
        return tries.successes(self._ask, self._schema, keys, task_ids)

    def scheduled_successes(self, dag_id: str, most: int) -> list[str]:
        run = dag_run.c
        query = select(run.run_id).where(run.dag_id == dag_id, run.run_type == "scheduled", run.state == SUCCESS)
        return list(self._connection.scalars(query.order_by(run.logical_date.desc()).limit(most)))

    def tries(self, dag_id: str, run_ids: Collection[str], *, every_task: bool = False) -> list[TryRecord]:
        found = self.tasks_of([(dag_id, run_id) for run_id in run_ids], every_task=every_task)
        return [each for of_run in found.values() for each in of_run.tries]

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
        return event_log.page(self._ask, self._schema, after_id, limit) if self._schema.has_log else ([], None)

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

    def _run_columns(self) -> list[ColumnElement[Any]]:
        return [
            *dag_run.c["id", "dag_id", "run_id"],
            _or_blank(dag_run.c.state),
            *dag_run.c["run_type", "backfill_id", "logical_date"],
            _or_blank(self._schema.optional(dag_run, "partition_key")),
            func.coalesce(self._schema.optional(dag_run, "partition_date"), dag_run.c.run_after),
            *dag_run.c["queued_at", "start_date", "end_date", "clear_number"],
            dag_run.c.last_scheduling_decision.is_not(None),
            _or_blank(case((and_(dag_run.c.clear_number > 0, dag_run.c.backfill_id > 0), cast(dag_run.c.conf, Text)))),
            _or_blank(self._schema.optional(dag_run, "bundle_version")),
        ]

    def _runs(self, *conditions: ColumnElement[bool]) -> list[RunRecord]:
        return [RunRecord._make(row) for row in self._rows(select(*self._run_columns()).where(*conditions))]


@lru_cache(maxsize=1024)
def _owners(joined: str) -> str:
    return as_lines(joined.split(","))


def _digests(rows: Sequence[Any]) -> dict[int, QueueDigest]:
    return {backfill_id: QueueDigest(size=size, id_sum=int(total)) for backfill_id, size, total in rows}


def _or_blank(text: ColumnElement[Any]) -> ColumnElement[str]:
    return func.coalesce(text, "")
