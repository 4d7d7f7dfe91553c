"""Read-only connections to Airflow's database. Every wait on them has a limit."""

import math
import re
import sqlite3
import ssl
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import psycopg
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event

from scheduler.airflow.db.causes import DatabaseUnreadable

CONNECT_TIMEOUT_SECONDS = 5
_SEARCH_PATH = re.compile(r"(?:-c\s*|--)search[_-]path=((?:\\.|\S)+)")
_FOUR_BYTE_CHARACTER = re.compile("[\U00010000-\U0010ffff]")


@lru_cache(maxsize=128)
def engine_for(url: URL, timeout: float) -> Engine:
    """The engine for a database.

    Engines hold no connection between uses; they are cached for their compiled statements.
    """
    return {"postgresql": _postgresql, "mysql": _mysql, "sqlite": _sqlite}[url.get_backend_name()](url, timeout)


class BoundedConnection(psycopg.Connection[Any]):
    """A PostgreSQL connection that stops waiting by itself.

    statement_timeout is the server's promise, which a frozen server does not keep.
    """

    patience: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.patience if timeout is None else timeout)
        except psycopg.OperationalError:
            if self.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self.close()  # Given up on half way through a statement, it is of no more use.
            raise


def _postgresql(url: URL, timeout: float) -> Engine:
    url, schemas = _for_libpq(url)
    engine = create_engine(url, poolclass=NullPool, hide_parameters=True, use_native_hstore=False)

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, args: Any, options: dict[str, Any]) -> BoundedConnection:
        options.setdefault("connect_timeout", CONNECT_TIMEOUT_SECONDS)
        options.setdefault("application_name", "backfillwatch")
        connection = BoundedConnection.connect(*args, **options, prepare_threshold=None)
        connection.patience = timeout + 2
        return connection

    # Per transaction, with no prepared statements, so that all of it holds behind PgBouncer.
    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SET LOCAL TIME ZONE 'UTC';"
            f"SET LOCAL statement_timeout = {max(round(timeout * 1000), 1)}"
        )
        if schemas:
            connection.exec_driver_sql("SELECT set_config('search_path', %s, true)", (schemas,))

    return engine


def _for_libpq(url: URL) -> tuple[URL, str]:
    """An address without what only Airflow's own drivers take, and the search path, which PgBouncer refuses there."""
    options = " ".join(url.normalized_query.get("options", ()))
    schemas, others = _SEARCH_PATH.findall(options), _SEARCH_PATH.sub("", options).strip()
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()} - {"options"}
    # A misspelt TLS option stays, for libpq to refuse: without it the connection could be less safe than was meant.
    kept = {name: value for name, value in url.query.items() if name in known or name.startswith("ssl")}
    search_path = schemas[-1].replace("\\", "") if schemas else ""
    return url.set(query=kept | ({"options": others} if others else {})), search_path


def _mysql(url: URL, timeout: float) -> Engine:
    try:
        import pymysql
    except ImportError:
        raise DatabaseUnreadable("Reading MySQL needs an extra. Install backfillwatch again as '.[mysql]'.") from None

    options = {name: str(value) for name, value in url.query.items()}
    patience = int(options.get("connect_timeout", CONNECT_TIMEOUT_SECONDS))

    def connect() -> Any:
        connection: Any = pymysql.connect(
            host=url.host,
            port=url.port or 3306,
            unix_socket=options.get("unix_socket"),
            user=url.username,
            password=(url.password or "").encode(),  # PyMySQL would encode text as Latin-1.
            database=url.database,
            charset="utf8mb4",
            program_name="backfillwatch",
            connect_timeout=patience,
            read_timeout=patience,  # connect_timeout does not cover the greeting.
            write_timeout=timeout + 2,
            ssl=_mysql_tls(options),
            ssl_disabled=options.get("ssl_mode") == "DISABLED",
            # Airflow's times are TIMESTAMPs, which MySQL gives and takes in the session's zone.
            init_command=(
                "SET SESSION time_zone = '+00:00', transaction_isolation = 'REPEATABLE-READ',"
                f" transaction_read_only = ON, max_execution_time = {max(round(timeout * 1000), 1)},"
                f" lock_wait_timeout = {max(math.ceil(timeout), 1)}"
            ),
        )
        # max_execution_time is the server's promise, which a frozen server does not keep.
        connection._read_timeout = timeout + 2
        return connection

    engine = create_engine("mysql+pymysql://", creator=connect, poolclass=NullPool, hide_parameters=True)

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    # Airflow's id columns are utf8mb3. Comparing one with an emoji is an error, where it should match nothing.
    @event.listens_for(engine, "before_cursor_execute", retval=True)
    def narrow(connection: Connection, cursor: Any, statement: str, values: Any, *rest: Any) -> tuple[str, Any]:
        if isinstance(values, dict):
            return statement, {name: _in_three_bytes(value) for name, value in values.items()}
        return statement, tuple(map(_in_three_bytes, values))

    return engine


def _in_three_bytes(value: Any) -> Any:
    return _FOUR_BYTE_CHARACTER.sub("\ufffd", value) if isinstance(value, str) else value


def _mysql_tls(options: dict[str, str]) -> ssl.SSLContext | None:
    """With None, PyMySQL uses TLS if the server offers it. With a context, it insists."""
    mode = options.get("ssl_mode", "PREFERRED")
    if mode == "DISABLED" or (mode == "PREFERRED" and "ssl_cert" not in options):
        return None
    try:
        context = ssl.create_default_context(cafile=options.get("ssl_ca"))
        if "ssl_cert" in options:
            context.load_cert_chain(options["ssl_cert"], options.get("ssl_key"), password="")
    except (OSError, ValueError):
        raise DatabaseUnreadable("Cannot load the files that ssl_ca, ssl_cert and ssl_key name.") from None
    # The certificates that MySQL makes for itself fail the strict checks of Python 3.13.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = mode == "VERIFY_IDENTITY"
    context.verify_mode = ssl.CERT_REQUIRED if mode.startswith("VERIFY") else ssl.CERT_NONE
    return context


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
