"""Builds typed records by hand. Times are seconds after the backfill was requested."""

from datetime import UTC, datetime, timedelta

from backfills.records import BackfillRecord, BackfillSnapshot, DagRecord, EventRecord, OrdinalRecord, RunRecord

START = datetime(2026, 5, 13, 14, 0, tzinfo=UTC)
FIRST_DAY = datetime(2025, 1, 1, tzinfo=UTC)
DAG = DagRecord("orders", is_paused=False, is_stale=False, max_active_runs=16, schedule="0 0 * * *")


def at(seconds):
    return None if seconds is None else START + timedelta(seconds=seconds)


def run(queued=1, start=None, end=None, state=None, **fields):
    state = state or ("success" if end is not None else "running" if start is not None else "queued")
    record = RunRecord(
        *(0, "orders", "", state, "backfill", 7, FIRST_DAY, "", FIRST_DAY),
        *(at(queued), at(start), at(end), 0, start is not None),
    )
    return record._replace(**fields)


def event(kind, seconds, **fields):
    return EventRecord(1, at(seconds), kind, **{"dag_id": "orders", **fields})


def whole(*runs, completed=None, dag=DAG, events=(), **fields):
    """The run at ordinal n gets the run id "run-n". None stands for a skipped date."""
    backfill = BackfillRecord(
        *(7, "orders", FIRST_DAY, FIRST_DAY + timedelta(days=9), False, 1, "none", "{}", ""),
        *(START, at(completed)),
    )
    ordinals = [
        OrdinalRecord(
            *(n, FIRST_DAY + timedelta(days=n - 1), "", "" if each else "already exists"),
            each and each._replace(airflow_id=n, run_id=f"run-{n}"),
        )
        for n, each in enumerate(runs, start=1)
    ]
    return BackfillSnapshot(backfill._replace(**fields), dag, ordinals, events)
