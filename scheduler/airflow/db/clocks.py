"""Tells the time that a database's data is of. On a replica that is earlier than its clock says."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Connection, false, func, literal_column, select, type_coerce
from sqlalchemy.exc import DBAPIError

from scheduler.airflow.db.schema import Moment


class Clock(NamedTuple):
    now: datetime
    replica_lag: timedelta = timedelta()
    """How far `now` lies behind the server's own time."""


def read(connection: Connection) -> Clock:
    dialect = connection.dialect.name
    if dialect == "sqlite":
        return Clock(datetime.now(UTC))
    # MySQL's clock gives whole seconds unless asked for more.
    digits: list[Any] = [literal_column("6")] if dialect == "mysql" else []
    in_recovery = func.pg_is_in_recovery() if dialect == "postgresql" else false()
    now, is_replica = connection.execute(select(type_coerce(func.now(*digits), Moment()), in_recovery)).one()
    replayed_at = min(_last_replayed_at(connection) or now, now) if is_replica else now
    return Clock(now=replayed_at, replica_lag=now - replayed_at)


def _last_replayed_at(connection: Connection) -> datetime | None:
    # Aurora refuses this function. Its readers share the writer's storage, and so hardly lag.
    with suppress(DBAPIError), connection.begin_nested():
        return connection.scalar(select(type_coerce(func.pg_last_xact_replay_timestamp(), Moment())))
    return None
