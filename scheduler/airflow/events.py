"""Reads the rows of Airflow's log that matter to us."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from backfills.records import FAILED, EventKind, EventRecord

MISMATCH = "state mismatch"
BULK = "bulk_dag_runs"
BULK_OF_DAGS = "bulk_dags"
BULK_CLEAR = "clear_dag_runs"
PARTITIONS_CLEAR = "clear_dag_run_partitions"
PAUSED_BY_AIRFLOW = "paused"
CREATIONS = ("create_backfill", "cli_create_backfill")
KINDS = {
    MISMATCH: EventKind.MISMATCH,
    "clear_dag_run": EventKind.CLEARED,
    BULK_CLEAR: EventKind.CLEARED,
    PARTITIONS_CLEAR: EventKind.CLEARED,
    "post_clear_task_instances": EventKind.CLEARED,
    "cli_task_clear": EventKind.CLEARED,
    "cli_dag_clear": EventKind.CLEARED,
    "patch_dag_run": EventKind.MARKED,
    BULK: EventKind.MARKED,
    "delete_dag_run": EventKind.DELETED,
    "patch_dag": EventKind.DAG_PAUSED,
    "patch_dags": EventKind.DAG_PAUSED,
    BULK_OF_DAGS: EventKind.DAG_PAUSED,
    "drain_completed": EventKind.DAG_PAUSED,
    "cli_dag_pause": EventKind.DAG_PAUSED,
    "cli_dag_unpause": EventKind.DAG_RESUMED,
    "pause_backfill": EventKind.PAUSED,
    "unpause_backfill": EventKind.RESUMED,
    "cancel_backfill": EventKind.CANCELLED,
    PAUSED_BY_AIRFLOW: EventKind.DAG_PAUSED,
    "patch_task_instance": EventKind.TASK_EDITED,
    "patch_task_group_instances": EventKind.TASK_EDITED,
    "bulk_task_instances": EventKind.TASK_EDITED,
    "heartbeat timeout": EventKind.HEARTBEAT_LOST,
    "stuck in queued tries exceeded": EventKind.STUCK_IN_QUEUE,
}

LONGEST_REASON = 300
SIGNATURE = {"sent_by": "backfillwatch"}
"""The query of our own clears. Airflow ignores it but logs it, and a person may use the same account as we do."""

_BOTH_STATES = re.compile(r"with state (\w{1,50}), but .*? attribute is (\w{1,50})\.", re.DOTALL)
_AIRFLOW_ID = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,250}")
_MARKABLE = ("success", "failed", "queued")


def parse(row: Any) -> list[EventRecord]:
    if row.event == BULK:
        return list({(event.dag_id, event.run_id): event for event in _bulk(row)}.values())
    if row.event == BULK_OF_DAGS:
        return list({event.dag_id: event for event in _bulk_of_dags(row)}.values())
    event = _single(row)
    if event and row.event == BULK_CLEAR:
        return _bulk_clear(event, _json_object(row.extra))
    return [event] if event else []


def _bulk_clear(event: EventRecord, request: dict[str, Any]) -> list[EventRecord]:
    """Airflow 3.3 logs one row for a request that clears a list of runs, which may be of several DAGs."""
    listed = request.get("dag_runs")
    if not (isinstance(listed, list) and listed):
        return [event]
    keys = ((run.get("dag_id") or event.dag_id, run.get("dag_run_id")) for run in listed if isinstance(run, dict))
    named = dict.fromkeys(key for key in keys if all(map(_is_id, key)))
    return [event._replace(dag_id=dag_id, run_id=str(run_id)) for dag_id, run_id in named]


def _entities(row: Any) -> Iterator[tuple[Any, Any]]:
    """Each entity of a bulk request, with the action that was asked for it."""
    actions = _json_object(row.extra).get("actions")
    for action in actions if isinstance(actions, list) else ():
        if isinstance(action, dict) and isinstance(action.get("entities"), list):
            yield from ((action.get("action"), entity) for entity in action["entities"])


def _is_id(name: Any) -> bool:
    return isinstance(name, str) and bool(_AIRFLOW_ID.fullmatch(name))


def _bulk_of_dags(row: Any) -> Iterator[EventRecord]:
    """Airflow 3.4 logs one row for a request that pauses, unpauses or drains many DAGs."""
    for action, dag in _entities(row):
        if action == "update" and isinstance(dag, dict) and _is_id(dag.get("dag_id")):
            yield EventRecord(row.id, row.dttm, _toggle(dag), dag["dag_id"], user=row.owner or "")


def _toggle(request: dict[str, Any]) -> str:
    """Whether a request pauses a DAG or lets its runs go on, as draining it does too."""
    resumes = request.get("is_paused") is False or request.get("scheduling_state") in ("active", "draining")
    return (EventKind.DAG_RESUMED if resumes else EventKind.DAG_PAUSED).value


def _bulk(row: Any) -> Iterator[EventRecord]:
    """Airflow 3.3 logs one row for a request that marks or deletes many runs."""
    for action, entity in _entities(row):
        run = entity if isinstance(entity, dict) else {"dag_run_id": entity}
        dag_id, run_id = run.get("dag_id") or row.dag_id, run.get("dag_run_id", "")
        if not (_is_id(dag_id) and _is_id(run_id)):
            continue
        event = EventRecord(row.id, row.dttm, EventKind.DELETED.value, dag_id, run_id, user=row.owner or "")
        if action == "delete":
            yield event
        elif run.get("state") in _MARKABLE:
            yield event._replace(kind=EventKind.MARKED.value, state=run["state"])


def _single(row: Any) -> EventRecord | None:
    """None for a row that changed nothing: a dry run, or an edit of a run's note."""
    event = EventRecord(
        airflow_id=row.id,
        at=row.dttm,
        kind=KINDS[row.event].value,
        dag_id=row.dag_id or "",
        run_id=row.run_id or "",
        task_id=row.task_id or "",
        map_index=-1 if row.map_index is None else row.map_index,
        try_number=row.try_number or 0,
        user=row.owner or "",
    )
    if event.kind == EventKind.MISMATCH:
        states = _BOTH_STATES.search(row.extra or "")
        event = event._replace(executor_state=states[1], state=states[2]) if states else event
        reason = " ".join((row.extra or "").partition(" Extra info: ")[2].split())[:LONGEST_REASON]
        return event._replace(executor_reason=reason) if event.executor_state == FAILED else event
    if row.event == PAUSED_BY_AIRFLOW:
        return event._replace(state=FAILED) if row.owner == "scheduler" else event

    # The request's own body, logged before Airflow checks it: it may hold anything.
    request = _json_object(row.extra)
    if event.kind == EventKind.MARKED:
        return event._replace(state=request["state"]) if request.get("state") in _MARKABLE else None
    if event.kind == EventKind.DAG_PAUSED:
        return event._replace(kind=_toggle(request))
    if row.event == PARTITIONS_CLEAR:  # By default it runs nothing again.
        return event if (request.get("clear_task_instances"), request.get("dry_run")) == (True, False) else None
    if event.kind == EventKind.CLEARED:
        return None if request.get("dry_run") is True else _clear(event, request)
    backfill_id = str(request.get("backfill_id", ""))
    is_id = re.fullmatch("[0-9]{1,18}", backfill_id)
    return event._replace(airflow_backfill_id=int(backfill_id)) if is_id else event


def _clear(event: EventRecord, request: dict[str, Any]) -> EventRecord:
    # Airflow's grid clears a range by naming one run with its past or its future.
    is_range = any(request.get(name) is True for name in ("include_past", "include_future"))
    return event._replace(
        run_id="" if is_range else event.run_id,
        is_ours=SIGNATURE.items() <= request.items(),
        first_date=None if is_range else _time(request.get("start_date")),
        last_date=None if is_range else _time(request.get("end_date")),
    )


def _time(text: Any) -> datetime | None:
    with suppress(TypeError, ValueError):
        at = datetime.fromisoformat(text)
        return at if at.tzinfo and 1 < at.year < 9999 else None
    return None


def _json_object(text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def asks_for_reverse(creation_request: str) -> bool:
    """Whether a backfill was requested newest first. From the body of an API request, or a command line."""
    return _json_object(creation_request).get("run_backwards") is True or "--run-backwards" in creation_request
