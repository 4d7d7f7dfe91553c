"""The two faults that the demo cannot provoke through the API, staged in its own throwaway SQLite file.

Nothing else writes to an Airflow database, and no connected deployment can reach this module.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path


@contextmanager
def hidden_from_scheduler(database: Path, backfill_id: int, *, up_to_ordinal: int) -> Iterator[None]:
    """Keep a backfill's first runs from starting during the block.

    SQLite has no row locks, but the scheduler also passes over runs that are not yet due.
    """
    runs = "id IN (SELECT dag_run_id FROM backfill_dag_run WHERE backfill_id = ? AND sort_ordinal <= ?)"
    values = (backfill_id, up_to_ordinal)
    _write(database, f"UPDATE dag_run SET run_after = '9999-01-01 00:00:00.000000' WHERE {runs}", values)
    try:
        yield
    finally:
        _write(database, f"UPDATE dag_run SET run_after = data_interval_end WHERE {runs}", values)


def leave_empty_backfill(database: Path, dag_id: str, from_date: datetime, to_date: datetime) -> None:
    now = datetime.now(UTC)
    _write(
        database,
        "INSERT INTO backfill (dag_id, from_date, to_date, created_at, updated_at,"
        " dag_run_conf, is_paused, reprocess_behavior, max_active_runs)"
        " VALUES (?, ?, ?, ?, ?, '{}', 0, 'none', 10)",
        (dag_id, *(f"{time:%Y-%m-%d %H:%M:%S.%f}" for time in (from_date, to_date, now, now))),
    )


def _write(database: Path, statement: str, values: Sequence[object]) -> None:
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        connection.execute(statement, values)
