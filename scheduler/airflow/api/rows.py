"""Turns the API's rows into the records that the database reader gives."""

import json
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from backfills.records import (
    QUEUED,
    RUNNING,
    BackfillRecord,
    DagRecord,
    EventRecord,
    OrdinalRecord,
    RunRecord,
    TaskRecord,
    TryRecord,
    as_lines,
)
from scheduler.airflow import events
from scheduler.airflow.api.client import optional_time, required_time
from scheduler.airflow.api.release import last_try_begun, region_of


def dag(row: Any) -> DagRecord:
    return DagRecord(
        dag_id=row["dag_id"],
        is_paused=bool(row["is_paused"]),
        is_stale=bool(row["is_stale"]),
        max_active_runs=row.get("max_active_runs"),
        schedule=row.get("timetable_summary") or "",
        next_date=optional_time(row.get("next_dagrun_logical_date")),
        bundle_version=row.get("bundle_version") or "",
        owners=as_lines(row.get("owners") or ()),
        tags=as_lines(tag["name"] for tag in row.get("tags") or ()),
    )


def backfill(row: Any) -> BackfillRecord:
    return BackfillRecord(
        airflow_id=row["id"],
        dag_id=row["dag_id"],
        from_date=required_time(row["from_date"]),
        to_date=required_time(row["to_date"]),
        is_paused=bool(row["is_paused"]),
        max_active_runs=row["max_active_runs"],
        reprocess=row["reprocess_behavior"],
        conf=json.dumps(row.get("dag_run_conf")),
        created_by=row.get("triggering_user_name") or "",
        created_at=required_time(row["created_at"]),
        completed_at=optional_time(row["completed_at"]),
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
        airflow_id=0,
        dag_id=row["dag_id"],
        run_id=row["dag_run_id"],
        state=state,
        run_type=row["run_type"],
        airflow_backfill_id=None,
        logical_date=optional_time(row["logical_date"]),
        partition_key=row.get("partition_key") or "",
        # A partition's date is what a backfill's range selects.
        run_after=required_time(row.get("partition_date") or row["run_after"]),
        queued_at=optional_time(row["queued_at"]),
        start_date=start,
        end_date=end,
        clear_number=0,
        was_scheduled=start is not None or (row["state"] == QUEUED and row.get("last_scheduling_decision") is not None),
        rerun_conf=json.dumps(row.get("conf")),
        bundle_version=row.get("bundle_version") or "",
    )


def ordinal(link: Any, run: RunRecord | None) -> OrdinalRecord:
    """One of Airflow's own ordinals. Its run is this backfill's, unless a later one has taken it over."""
    owner = run and max(run.airflow_backfill_id or 0, link["backfill_id"])
    return OrdinalRecord(
        ordinal=link["sort_ordinal"],
        logical_date=optional_time(link["logical_date"]),
        partition_key=link["partition_key"] or "",
        skip_reason=link["exception_reason"] or "",
        run=run and run._replace(airflow_backfill_id=owner),
    )


def event_records(row: Any) -> list[EventRecord]:
    fields = {
        name: row.get(name)
        for name in ("event", "dag_id", "run_id", "task_id", "map_index", "try_number", "owner", "extra")
    }
    return events.parse(SimpleNamespace(id=row["event_log_id"], dttm=required_time(row["when"]), **fields))


def task_try(row: Any, *, is_current: bool) -> TryRecord:
    return TryRecord(
        run_id=row["dag_run_id"],
        task_id=row["task_id"],
        map_index=row["map_index"],
        try_number=row["try_number"],
        state=row["state"] or "",
        start_date=optional_time(row["start_date"]),
        end_date=optional_time(row["end_date"]),
        is_current=is_current,
        region=region_of(row),
        note=row.get("note") or "",
    )


def task(row: Any) -> TaskRecord:
    names = ("scheduled_when", "queued_when", "start_date", "end_date")
    scheduled, queued, start, end = (optional_time(row.get(name)) for name in names)
    awaited = (row.get("rendered_fields") or {}).get("external_dag_id")
    return TaskRecord(
        task_id=row["task_id"],
        state=row["state"] or "",
        try_number=last_try_begun(row),
        map_index=row["map_index"],
        operator=row.get("operator") or "",
        pool=row["pool"],
        queue=row.get("queue") or "",
        pool_slots=row["pool_slots"],
        scheduled_at=scheduled,
        queued_at=queued,
        start_date=start,
        end_date=end,
        seconds=_seconds(start, end),
        queued_seconds=_seconds(queued, start),
        scheduled_seconds=_seconds(scheduled, queued),
        awaited_dag=awaited if isinstance(awaited, str) else "",
    )


def _seconds(start: datetime | None, end: datetime | None) -> float:
    return max((end - start).total_seconds(), 0) if start and end else 0
