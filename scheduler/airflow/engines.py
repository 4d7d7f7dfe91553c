"""Read-only connections to Airflow's database. Every wait on them has a limit."""

import sqlite3
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import psycopg
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event

CONNECT_TIMEOUT_SECONDS = 5


@lru_cache(maxsize=128)
def engine_for(url: URL, timeout: float) -> Engine:
    """Engines hold no connection between uses; they are cached for their compiled statements."""
    return _sqlite(url, timeout) if url.drivername == "sqlite" else _postgresql(url, timeout)


def _postgresql(url: URL, timeout: float) -> Engine:
    class BoundedConnection(psycopg.Connection[Any]):
        """statement_timeout is the server's promise, which a frozen server does not keep."""

        def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = timeout + 2) -> Any:
            try:
                return super().wait(gen, interval, timeout)
            except psycopg.OperationalError:
                if self.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                    self.close()  # Given up on half way through a statement, it is of no more use.
                raise

    engine = create_engine(url, poolclass=NullPool, hide_parameters=True, use_native_hstore=False)

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, args: Any, options: dict[str, Any]) -> BoundedConnection:
        options.setdefault("connect_timeout", CONNECT_TIMEOUT_SECONDS)
        options.setdefault("application_name", "backfillwatch")
        return BoundedConnection.connect(*args, **options, prepare_threshold=None)

    # Per transaction, with no prepared statements, so that all of it holds behind PgBouncer.
    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY;"
            f"SET LOCAL statement_timeout = {max(round(timeout * 1000), 1)}"
        )

    return engine


def _sqlite(url: URL, timeout: float) -> Engine:
    location = f"{Path(url.database or '').as_uri()}?mode=ro"
    engine = create_engine(
        url,
        creator=lambda: sqlite3.connect(location, uri=True, timeout=timeout, isolation_level=None),
        poolclass=NullPool,
    )

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    @event.listens_for(engine, "before_cursor_execute")
    def start_clock(connection: Connection, cursor: sqlite3.Cursor, *statement: Any) -> None:
        deadline = time.monotonic() + timeout
        cursor.connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)

    return engine
