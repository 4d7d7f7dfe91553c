"""Lets the demo's Airflow create backfills on SQLite while its scheduler runs.

Airflow creates each run in a savepoint that reads before it writes. SQLite refuses that write at once if
anyone else wrote in between, and the request ends in "database is locked". So take the lock first.
"""

from sqlalchemy import create_engine, event


def create_metadata_engine(sql_alchemy_conn, *, engine_args, connect_args):
    engine = create_engine(sql_alchemy_conn, connect_args={**connect_args, "timeout": 120}, **engine_args)

    @event.listens_for(engine, "savepoint")
    def lock_first(connection, name):
        sqlite = connection.connection.dbapi_connection
        if not sqlite.in_transaction:
            sqlite.execute("BEGIN IMMEDIATE")

    return engine
