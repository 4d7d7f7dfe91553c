"""The parts of Airflow's schema that we read, and which release a database belongs to."""

from collections import defaultdict
from dataclasses import dataclass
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
)
from sqlalchemy.exc import DBAPIError

from scheduler.airflow.db.causes import MYSQL_DENIALS, DatabaseUnreadable, mysql_number


class Moment(TypeDecorator[datetime]):
    """A time column, read in UTC. SQLite and MySQL give Airflow's times with no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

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
    "dag_id max_active_runs timetable_summary relative_fileloc bundle_name",
    "next_dagrun",
    "is_paused is_stale has_import_errors",
)
dag_run = _table(
    "dag_run",
    "id dag_id run_id state run_type backfill_id partition_key clear_number conf",
    "logical_date run_after queued_at start_date end_date last_scheduling_decision",
)
task_instance = _table(
    "task_instance", f"{_TRY_COLUMNS} pool pool_slots operator dag_version_id", "start_date end_date"
)
task_history = _table("task_instance_history", _TRY_COLUMNS, "start_date end_date")
log = _table("log", "id event dag_id run_id task_id map_index try_number owner extra", "dttm")
serialized_dag = _table("serialized_dag", "dag_id data data_compressed", "created_at last_updated")
job = _table("job", "job_type state", "latest_heartbeat")
slot_pool = _table("slot_pool", "pool slots", flags="include_deferred")
import_error = _table("import_error", "filename bundle_name stacktrace")
dag_version = _table("dag_version", "id version_number")

TABLES = (backfill, link, dag, dag_run, task_instance, task_history, log)
# Without a grant on these, a feature is missing but the mirror works.
OPTIONAL_TABLES = (serialized_dag, job, slot_pool, import_error, dag_version)
_ADDED_AFTER_3_0 = {"triggering_user_name", "partition_key"}
# Newest first: a release, and a column that it was the first to have.
_RELEASE_MARKS = (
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

    @property
    def release(self) -> str:
        marks = (release for release, name, mark in _RELEASE_MARKS if mark in self.columns.get(name, ()))
        return next(marks, "3.0")

    def can_read(self, source: TableClause) -> bool:
        return set(source.c.keys()) <= self.columns.get(source.name, set())

    def optional(self, source: TableClause, name: str) -> ColumnElement[Any]:
        """The column, or NULL in a release that lacks it."""
        return source.c[name] if name in self.columns[source.name] else null()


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
        for source in TABLES:
            unseen = set(source.c.keys()) - present.get(source.name, set()) - _ADDED_AFTER_3_0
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
    for source in TABLES:
        if missing := sorted(set(source.c.keys()) - present[source.name] - _ADDED_AFTER_3_0):
            lack = f"column {source.name}.{missing[0]}" if present[source.name] else f"table {source.name}"
            raise DatabaseUnreadable(f"This is not a complete Airflow 3 database: it has no {lack}.")
    if denied := [source.name for source in TABLES if forbidden[source.name] & set(source.c.keys())]:
        raise DatabaseUnreadable(f"Missing grant: this user needs SELECT on {', '.join(denied)}.")
    return Schema({name: columns - forbidden[name] for name, columns in present.items()})


def _is_denied(connection: Connection, source: TableClause, names: set[str]) -> bool:
    """MySQL's catalogue hides what a user has no grant on. Only a query tells hidden from absent."""
    try:
        connection.execute(select(*source.c[tuple(sorted(names))]).limit(0))
    except DBAPIError as error:
        if mysql_number(error.orig) not in (*MYSQL_DENIALS, *_MYSQL_ABSENCES):
            raise
        return mysql_number(error.orig) in MYSQL_DENIALS
    return False
