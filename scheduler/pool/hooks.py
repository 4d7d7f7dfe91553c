"""A worker's many threads share a few connections to our PostgreSQL, and hold none while they wait for Airflow."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection, connections
from sqlalchemy import Engine, event

ENGINE = "scheduler.pool"


def install(**signal: Any) -> None:
    database = connections.settings[DEFAULT_DB_ALIAS]
    if database["ENGINE"] == "django.db.backends.postgresql":
        database["ENGINE"] = ENGINE
        # Only Airflow's database is read through an Engine.
        for name in ("before_cursor_execute", "commit", "rollback"):
            event.listen(Engine, name, give_back)


def give_back(*details: Any) -> None:
    """Return this thread's connection to the pool.

    Call before a wait. The thread's next query borrows a connection again.
    """
    if connection.settings_dict["ENGINE"] == ENGINE and not connection.in_atomic_block:
        connection.close()
