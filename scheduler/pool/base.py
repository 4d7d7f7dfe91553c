"""Django's PostgreSQL backend on SQLAlchemy's pool, which reconnects on demand and so as soon as the server is back."""

from typing import Any

import psycopg
from django.db import connections
from django.db.backends.postgresql import base
from sqlalchemy import PoolProxiedConnection, QueuePool, event, exc

from scheduler.airflow.db.engines import BoundedConnection

# Five workers and two web processes then fit into PostgreSQL's default of 100.
CONNECTIONS = 16
LONGEST_WAIT_SECONDS = 30
PING_SECONDS = 5
STATEMENT_SECONDS = 120
# A worker that freezes, or whose host vanishes, would otherwise keep its row locks for hours.
IDLE_IN_TRANSACTION_SECONDS = 60


def _connect() -> Any:
    options = {"connect_timeout": 10, **connections["default"].get_connection_params()}
    connection = BoundedConnection.connect(**options, autocommit=True)
    connection.patience = PING_SECONDS
    connection.execute(f"SET idle_in_transaction_session_timeout = {round(IDLE_IN_TRANSACTION_SECONDS * 1000)}")
    return connection


def _ping(connection: BoundedConnection, *details: Any) -> None:
    connection.patience = PING_SECONDS
    try:
        connection.execute("")
    except psycopg.Error as error:
        raise exc.InvalidatePoolError from error  # The others are as old, and as dead.
    connection.patience = STATEMENT_SECONDS


POOL = QueuePool(
    _connect, CONNECTIONS, max_overflow=0, timeout=LONGEST_WAIT_SECONDS, use_lifo=True, reset_on_return=None
)
event.listen(POOL, "checkout", _ping)


class DatabaseWrapper(base.DatabaseWrapper):
    _loan: PoolProxiedConnection

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        try:
            self._loan = POOL.connect()
        except exc.SQLAlchemyError as error:
            raise psycopg.OperationalError(f"None of this worker's {CONNECTIONS} connections was free.") from error
        return self._loan.dbapi_connection

    def _close(self) -> None:
        connection, self.connection = self.connection, None
        if connection.autocommit and connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            self._loan.close()
        else:
            self._loan.invalidate()
