"""The parts of Airflow's schema that we read, and which release a database belongs to."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    DateTime,
    Dialect,
    TableClause,
    TypeDecorator,
    bindparam,
    column,
    literal_column,
    null,
    select,
    table,
    text,
    true,
    type_coerce,
)
from sqlalchemy.exc import DBAPIError

from scheduler.airflow import releases
from scheduler.airflow.db.causes import MYSQL_DENIALS, DatabaseUnreadable, mysql_number


class Moment(TypeDecorator[datetime]):
    """A time column, read in UTC. SQLite and MySQL give Airflow's times with no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def result_processor(self, dialect: Dialect, coltype: Any) -> Any:
        """PostgreSQL's transactions are set to UTC, which spares a call for each of millions of values."""
        return None if dialect.name == "postgresql" else super().result_processor(dialect, coltype)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


def _table(name: str, plain: str, moments: str = "", flags: str = "") -> TableClause:
    return table(
        name,
        *(column(each) for each in plain.split()),
        *(column(each, Moment()) for each in moments.split()),
        *(column(each, Boolean()) for each in flags.split()),
    )


_TRY_COLUMNS = "dag_id run_id task_id map_index try_number state"

backfill = _table(
    "backfill",
    "id dag_id max_active_runs reprocess_behavior dag_run_conf triggering_user_name",
    "from_date to_date created_at completed_at",
    "is_paused",
)
link = _table("backfill_dag_run", "backfill_id dag_run_id sort_ordinal exception_reason partition_key", "logical_date")
dag = _table(
    "dag",
    "dag_id max_active_runs timetable_summary relative_fileloc bundle_name bundle_version owners",
    "next_dagrun",
    "is_paused is_stale has_import_errors",
)
dag_run = _table(
    "dag_run",
    "id dag_id run_id state run_type backfill_id partition_key clear_number conf bundle_version",
    "logical_date partition_date run_after queued_at start_date end_date last_scheduling_decision",
)
task_instance = _table(
    "task_instance",
    f"{_TRY_COLUMNS} pool pool_slots queue operator dag_version_id id region_id region_index",
    "scheduled_dttm queued_dttm start_date end_date",
    "working_set",
)
task_history = _table("task_instance_history", _TRY_COLUMNS, "start_date end_date")
task_note = _table("task_instance_note", "ti_id content")
log = _table("log", "id event dag_id run_id task_id map_index try_number owner extra task_instance_id", "dttm")
serialized_dag = _table("serialized_dag", "dag_id data data_compressed dag_version_id", "created_at last_updated")
job = _table("job", "job_type state", "latest_heartbeat")
slot_pool = _table("slot_pool", "pool slots", flags="include_deferred")
import_error = _table("import_error", "filename bundle_name stacktrace")
dag_version = _table("dag_version", "id dag_id version_number", "last_updated")
dynamic_region = _table("dynamic_region", "id node_id parent_region_id")
alembic_version = _table("alembic_version", "version_num")

TABLES = (backfill, link, dag, dag_run, task_instance, task_history, log)
# Without a grant on these, a feature is missing but the mirror works.
OPTIONAL_TABLES = (
    *(serialized_dag, job, slot_pool, import_error),
    *(dag_version, dynamic_region, alembic_version, task_note),
)
# They were added after 3.0, or only refine a sentence.
_OPTIONAL = {"triggering_user_name", "partition_key", "task_instance_id", "operator"}
# These may also be forbidden: a grant on chosen columns may be older than our need of them.
_DETAILS = {"queue", "scheduled_dttm", "queued_dttm", "bundle_version", "partition_date", "owners"}
# From 3.4 on, each try is a row of task_instance, and these tell them apart. They replace map_index and the history.
_OF_TRY_ROWS = {"id", "region_id", "region_index", "working_set"}
# A release that we do not know may lack these, and all of task_instance or log, and still be mirrored.
_DISPENSABLE = {"timetable_summary", "next_dagrun", "has_import_errors", "relative_fileloc", "bundle_name"}
# The last migration of each release that has one.
_KNOWN_REVISIONS = {
    "29ce7909c52b": "3.0.0",
    "fe199e1abd77": "3.0.3",
    "cc92b33c6709": "3.1.0",
    "509b94a1042d": "3.1.8",
    "1d6611b6ab7c": "3.2.0",
    "d2f4e1b3c5a7": "3.3.0",
    "b4f1a7d2c903": "3.4.0",
}
# Newest first: a release, and a column that it was the first to have.
_RELEASE_MARKS = (
    ("3.4", "task_instance", "working_set"),
    ("3.4", "task_instance", "region_index"),
    ("3.4", "dag", "is_draining"),
    ("3.3", "task_instance", "retry_reason"),
    ("3.2", "backfill_dag_run", "partition_key"),
    ("3.1", "backfill", "triggering_user_name"),
)

_POSTGRESQL_COLUMNS = text(
    "SELECT relname, attname, has_column_privilege(c.oid, attnum, 'SELECT')"
    " FROM pg_class c JOIN pg_attribute ON attrelid = c.oid"
    " WHERE relname IN :names AND pg_table_is_visible(c.oid) AND attnum > 0 AND NOT attisdropped"
).bindparams(bindparam("names", expanding=True))
_SQLITE_COLUMNS = text(
    "SELECT m.name, p.name, 1 FROM sqlite_master m, pragma_table_info(m.name) p WHERE m.name IN :names"
).bindparams(bindparam("names", expanding=True))
_MYSQL_COLUMNS = text(
    "SELECT table_name, column_name, FIND_IN_SET('select', privileges) FROM information_schema.columns"
    " WHERE table_schema = DATABASE() AND table_name IN :names"
).bindparams(bindparam("names", expanding=True))
_MYSQL_ABSENCES = (1054, 1146)  # No such column, no such table.
_COLUMNS = {"postgresql": _POSTGRESQL_COLUMNS, "mysql": _MYSQL_COLUMNS, "sqlite": _SQLITE_COLUMNS}
_HIDDEN_SCHEMA = text(
    "SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relname = 'dag_run'"
)


def in_state(state: str) -> ColumnElement[bool]:
    # Written into the statement, so that the planner may use Airflow's partial index for that state.
    return dag_run.c.state == literal_column(f"'{state}'")


@dataclass(frozen=True)
class Schema:
    """The tables and columns that we can read in one Airflow's database."""

    columns: dict[str, set[str]]
    is_newer: bool = False
    """It is of a release after the newest that we know."""
    lacking: dict[str, str] = field(default_factory=dict)
    """By table, what such a release lacks of it."""

    @property
    def release(self) -> str:
        return releases.NEWER if self.is_newer else _marked_release(self.columns)

    @property
    def has_row_per_try(self) -> bool:
        """Whether earlier tries stay in task_instance. A pending retry then already carries the next try's number."""
        return _has_row_per_try(self.columns)

    @property
    def stores_whole_path_of_import_errors(self) -> bool:
        return self.release == "3.0"

    @property
    def has_tasks(self) -> bool:
        return not self.lacking.keys() & {task_instance.name, task_history.name}

    @property
    def has_log(self) -> bool:
        return log.name not in self.lacking

    @property
    def unread_note(self) -> str:
        """What cannot be read of a newer release, and why. It is empty if all can be."""
        parts = {"dag": "some details of DAGs", "log": "the event log"}
        return " ".join(
            f"Cannot read {parts.get(name, 'tasks')}: this release of Airflow has no {lack}."
            for name, lack in self.lacking.items()
        )

    def can_read(self, source: TableClause) -> bool:
        return set(source.c.keys()) - _DETAILS <= self.columns.get(source.name, set())

    def optional(self, source: TableClause, name: str) -> ColumnElement[Any]:
        """The column, or NULL in a release that lacks it."""
        return source.c[name] if name in self.columns[source.name] else type_coerce(null(), source.c[name].type)

    @property
    def is_live_task(self) -> ColumnElement[bool]:
        """Whether a row of task_instance is its task's latest try."""
        return task_instance.c.working_set.is_(true()) if self.has_row_per_try else true()


def _marked_release(columns: Mapping[str, set[str]]) -> str:
    return next((release for release, name, mark in _RELEASE_MARKS if mark in columns.get(name, ())), "3.0")


def _has_row_per_try(columns: Mapping[str, set[str]]) -> bool:
    return _marked_release(columns) == "3.4"


def _required(columns: Mapping[str, set[str]]) -> dict[TableClause, set[str]]:
    """The columns that the mirror needs of each table, in a database that has these."""
    required = {source: set(source.c.keys()) - _OPTIONAL - _DETAILS for source in TABLES}
    if _has_row_per_try(columns):
        required[task_instance].remove("map_index")
        del required[task_history]
    else:
        required[task_instance] -= _OF_TRY_ROWS
    return required


def inspect(connection: Connection) -> Schema:
    """Find out which tables and columns can be read.

    It is done on every connection, so that an Airflow upgraded under us keeps working.
    """
    dialect = connection.dialect.name
    present: dict[str, set[str]] = defaultdict(set)
    forbidden: dict[str, set[str]] = defaultdict(set)
    for table_name, column_name, allowed in connection.execute(
        _COLUMNS[dialect], {"names": [t.name for t in TABLES + OPTIONAL_TABLES]}
    ):
        present[table_name].add(column_name)
        if not allowed:
            forbidden[table_name].add(column_name)
    if dialect == "mysql":
        for source, names in _required(present).items():
            unseen = names - present.get(source.name, set())
            if unseen and _is_denied(connection, source, unseen):
                present[source.name] |= unseen
                forbidden[source.name] |= unseen

    if "dag_run" not in present:
        if dialect == "postgresql" and (hidden := connection.scalar(_HIDDEN_SCHEMA)):
            raise DatabaseUnreadable(
                f"Airflow's tables are in schema {hidden}, which this user cannot see. "
                "Grant USAGE on it, and put it on the user's search_path."
            )
        raise DatabaseUnreadable("This is not an Airflow database: it has no dag_run table.")
    if "execution_date" in present["dag_run"]:
        raise DatabaseUnreadable("This is the database of Airflow 2 or older. backfillwatch needs Airflow 3.")
    readable = {name: columns - forbidden[name] for name, columns in present.items()}
    required = _required(present)
    missing = {source: names - present[source.name] for source, names in required.items()}
    lacking = {
        source: f"column {source.name}.{min(names)}" if present[source.name] else f"table {source.name}"
        for source, names in missing.items()
        if names
    }
    # On an older schema, an unknown revision is a patch's or a vendor's.
    is_newer = _marked_release(present) == releases.NEWEST and bool(
        lacking or _has_unknown_revision(connection, readable)
    )
    for source, lack in lacking.items():
        if not is_newer:
            raise DatabaseUnreadable(f"This is not a complete Airflow 3 database: it has no {lack}.")
        if source not in (task_instance, task_history, log) and not missing[source] <= _DISPENSABLE:
            raise DatabaseUnreadable(
                f"This Airflow is newer than {releases.NEWEST}, and has no {lack}. "
                "Upgrade backfillwatch, or connect it by its API alone."
            )
    if denied := [source.name for source in required if forbidden[source.name] & set(source.c.keys()) - _DETAILS]:
        raise DatabaseUnreadable(f"Missing grant: this user needs SELECT on {', '.join(denied)}.")
    return Schema(readable, is_newer=is_newer, lacking={source.name: lack for source, lack in lacking.items()})


def _has_unknown_revision(connection: Connection, readable: Mapping[str, set[str]]) -> bool:
    if "version_num" not in readable.get(alembic_version.name, ()):
        return False
    revisions = set(connection.scalars(select(alembic_version.c.version_num)))
    return bool(revisions) and revisions.isdisjoint(_KNOWN_REVISIONS)


def _is_denied(connection: Connection, source: TableClause, names: set[str]) -> bool:
    """MySQL's catalogue hides what a user has no grant on. Only a query tells hidden from absent."""
    try:
        connection.execute(select(*source.c[tuple(sorted(names))]).limit(0))
    except DBAPIError as error:
        if mysql_number(error.orig) not in (*MYSQL_DENIALS, *_MYSQL_ABSENCES):
            raise
        return mysql_number(error.orig) in MYSQL_DENIALS
    return False
