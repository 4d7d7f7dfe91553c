"""Turns the API's rows into the records that the database reader gives."""

import json
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from backfills.records import QUEUED, RUNNING, BackfillRecord, DagRecord, EventRecord, RunRecord, TryRecord
from scheduler.airflow import events
from scheduler.airflow.api.client import optional_time, required_time


def dag(row: Any) -> DagRecord:
    return DagRecord(
        row["dag_id"],
        bool(row["is_paused"]),
        bool(row["is_stale"]),
        row.get("max_active_runs"),
        row.get("timetable_summary") or "",
        optional_time(row.get("next_dagrun_logical_date")),
    )


def backfill(row: Any) -> BackfillRecord:
    return BackfillRecord(
        *(row["id"], row["dag_id"], required_time(row["from_date"]), required_time(row["to_date"])),
        *(bool(row["is_paused"]), row["max_active_runs"], row["reprocess_behavior"]),
        json.dumps(row.get("dag_run_conf")),
        row.get("triggering_user_name") or "",
        required_time(row["created_at"]),
        optional_time(row["completed_at"]),
    )


def run(row: Any, cut: datetime) -> RunRecord:
    """The run as it was at `cut`.

    Requests are answered at different moments. Taking back what happened after one moment before them all
    makes their answers agree, so that no run seems to have passed one that had in fact started.
    """
    state, start, end = row["state"] or "", optional_time(row["start_date"]), optional_time(row["end_date"])
    if start and start > cut:
        state, start, end = QUEUED, None, None
    elif start and end and end > cut:
        state, end = RUNNING, None
    return RunRecord(
        *(0, row["dag_id"], row["dag_run_id"], state, row["run_type"], None),
        *(optional_time(row["logical_date"]), row.get("partition_key") or ""),
        # A partition's date is what a backfill's range selects.
        required_time(row.get("partition_date") or row["run_after"]),
        *(optional_time(row["queued_at"]), start, end),
        0,
        start is not None or (row["state"] == QUEUED and row.get("last_scheduling_decision") is not None),
        json.dumps(row.get("conf")),
    )


def event_records(row: Any) -> list[EventRecord]:
    fields = {
        name: row.get(name)
        for name in ("event", "dag_id", "run_id", "task_id", "map_index", "try_number", "owner", "extra")
    }
    return events.parse(SimpleNamespace(id=row["event_log_id"], dttm=required_time(row["when"]), **fields))


def task_try(row: Any, *, is_current: bool) -> TryRecord:
    return TryRecord(
        *(row["dag_run_id"], row["task_id"], row["map_index"], row["try_number"], row["state"] or ""),
        *(optional_time(row["start_date"]), optional_time(row["end_date"]), is_current),
    )
