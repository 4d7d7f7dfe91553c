"""Reads the rows of Airflow's log that matter to us."""

import json
import re
from collections.abc import Iterator
from typing import Any

from backfills.records import EventKind, EventRecord

MISMATCH = "state mismatch"
BULK = "bulk_dag_runs"
CREATIONS = ("create_backfill", "cli_create_backfill")
KINDS = {
    MISMATCH: EventKind.MISMATCH,
    "clear_dag_run": EventKind.CLEARED,
    "clear_dag_runs": EventKind.CLEARED,
    "post_clear_task_instances": EventKind.CLEARED,
    "cli_task_clear": EventKind.CLEARED,
    "patch_dag_run": EventKind.MARKED,
    BULK: EventKind.MARKED,
    "delete_dag_run": EventKind.DELETED,
    "patch_dag": EventKind.DAG_PAUSED,
    "cli_dag_pause": EventKind.DAG_PAUSED,
    "cli_dag_unpause": EventKind.DAG_RESUMED,
    "pause_backfill": EventKind.PAUSED,
    "unpause_backfill": EventKind.RESUMED,
    "cancel_backfill": EventKind.CANCELLED,
}

_BOTH_STATES = re.compile(r"with state (\w{1,50}), but .*? attribute is (\w{1,50})\.", re.DOTALL)
_AIRFLOW_ID = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,250}")
_MARKABLE = ("success", "failed", "queued")


def parse(row: Any) -> list[EventRecord]:
    if row.event == BULK:
        return list({(event.dag_id, event.run_id): event for event in _bulk(row)}.values())
    return list(filter(None, [_single(row)]))


def _bulk(row: Any) -> Iterator[EventRecord]:
    """Airflow 3.3 logs one row for a request that marks or deletes many runs."""
    actions = _json_object(row.extra).get("actions")
    for action in actions if isinstance(actions, list) else ():
        if not (isinstance(action, dict) and isinstance(action.get("entities"), list)):
            continue
        for entity in action["entities"]:
            run = entity if isinstance(entity, dict) else {"dag_run_id": entity}
            dag_id, run_id = run.get("dag_id") or row.dag_id, run.get("dag_run_id", "")
            if not all(isinstance(name, str) and _AIRFLOW_ID.fullmatch(name) for name in (dag_id, run_id)):
                continue
            event = EventRecord(row.id, row.dttm, EventKind.DELETED.value, dag_id, run_id, user=row.owner or "")
            if action.get("action") == "delete":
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
        return event._replace(executor_state=states[1], state=states[2]) if states else event

    # The request's own body, logged before Airflow checks it: it may hold anything.
    request = _json_object(row.extra)
    if event.kind == EventKind.MARKED:
        return event._replace(state=request["state"]) if request.get("state") in _MARKABLE else None
    if event.kind in (EventKind.DAG_PAUSED, EventKind.DAG_RESUMED):
        return event._replace(kind=EventKind.DAG_RESUMED.value) if request.get("is_paused") is False else event
    if event.kind == EventKind.CLEARED:
        return None if request.get("dry_run") is True else event
    backfill_id = str(request.get("backfill_id", ""))
    is_id = re.fullmatch("[0-9]{1,18}", backfill_id)
    return event._replace(airflow_backfill_id=int(backfill_id)) if is_id else event


def _json_object(text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def asks_for_reverse(creation_request: str) -> bool:
    """Whether a backfill was requested newest first. From the body of an API request, or a command line."""
    return _json_object(creation_request).get("run_backwards") is True or "--run-backwards" in creation_request
