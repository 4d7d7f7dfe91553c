"""What the API tells of links between DAGs: their ends, what a sensor looked for, and the runs that were triggered."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from backfills.linking.ends import End, EndKind, end_of, kind_of
from backfills.planning.facts import TaskFacts
from backfills.records import FAILED, RUNNING, SUCCESS
from scheduler.airflow.api import logs
from scheduler.airflow.api.calls import dag_path, task_path
from scheduler.airflow.api.client import Client, optional_time, required_time
from scheduler.airflow.api.release import last_try_begun
from scheduler.airflow.api.rest import ApiError

_BEGUN = (SUCCESS, FAILED, RUNNING, "up_for_reschedule", "deferred")
MOST_XCOM_RUNS = 200


class PastTry(NamedTuple):
    """The latest try of a task in one run."""

    run_id: str
    logical_date: datetime | None
    map_index: int
    try_number: int
    rendered: dict[str, Any]


def ends_of(client: Client, dag_id: str, tasks: Sequence[TaskFacts]) -> Iterator[End]:
    """A DAG's ends. The API names no task's target, and a user who may not read assets sees none."""
    yield from (End(kind.value, task.task_id) for task in tasks if (kind := kind_of(task.operator)))
    try:
        assets = list(client.api.pages("/assets", "assets", dag_ids=dag_id))
    except ApiError as error:
        if error.status != 403:
            raise
        return
    for asset in assets:
        name = asset.get("name") or asset.get("uri", "")
        for task in (each for each in asset["producing_tasks"] if each["dag_id"] == dag_id):
            yield End(EndKind.OUTLET.value, task.get("task_id", ""), name)
        if any(each["dag_id"] == dag_id for each in asset.get("scheduled_dags", asset.get("consuming_dags", ()))):
            yield End(EndKind.INLET.value, target=name)


def past_tries(client: Client, dag_id: str, task_id: str, most: int, until: datetime | None = None) -> list[PastTry]:
    """Those that began last or, with `until`, those of the last logical dates up to then."""
    # More are listed, since one that a person has marked never ran.
    query = {"task_id": task_id, "state": _BEGUN, "limit": 5 * most, "order_by": "-start_date"}
    query |= {"logical_date_lte": until.isoformat(), "order_by": "-logical_date"} if until else {}
    rows = client.api.call("GET", f"{dag_path(dag_id)}/dagRuns/~/taskInstances", params=query)["task_instances"]
    return [
        PastTry(
            run_id=row["dag_run_id"],
            logical_date=optional_time(row.get("logical_date")),
            map_index=row["map_index"],
            try_number=last_try_begun(row),
            rendered=row.get("rendered_fields") or {},
        )
        for row in rows
        if row["task_id"] == task_id and row["try_number"]
    ][:most]


def shown_by(client: Client, dag_id: str, end: End, past: PastTry) -> End:
    """An end with the target that a try had. Airflow 3.0 may give no rendered fields, but a sensor logs it."""
    found = end_of(EndKind(end.kind), end.task_id, past.rendered)
    if found.target or end.kind != EndKind.SENSOR:
        return found
    lines = client.log(dag_id, past.run_id, end.task_id, past.map_index, past.try_number) or ()
    awaited = logs.awaited(lines)
    return found._replace(target=awaited.dag_id, target_tasks=logs.awaited_tasks(lines)) if awaited else found


def looked_for(client: Client, dag_id: str, task_id: str, past: PastTry, target: str) -> list[datetime]:
    """The dates of `target` that a sensor looked for, by its log. One that defers logs none, but may leave an XCom."""
    awaited = logs.awaited(client.log(dag_id, past.run_id, task_id, past.map_index, past.try_number) or ())
    if awaited:
        return sorted(awaited.dates) if awaited.dag_id == target else []
    run_ids = _xcom(client, dag_id, past.run_id, task_id, "external_run_ids")
    if not isinstance(run_ids, list) or len(run_ids) > MOST_XCOM_RUNS:
        return []
    dates = [run.logical_date for each in run_ids if (run := client.run(target, str(each))) and run.logical_date]
    return sorted(dates) if len(dates) == len(run_ids) else []


def triggered_by_task(client: Client, dag_id: str, run_id: str, task_id: str) -> str:
    """The id of the run that a TriggerDagRunOperator started, if it has left one."""
    found = _xcom(client, dag_id, run_id, task_id, "trigger_run_id")
    return found if isinstance(found, str) else ""


def triggered_by_assets(client: Client, dag_id: str, run_id: str, since: datetime) -> dict[str, str]:
    """By DAG, the id of the run that a run's asset events have so far started."""
    events = client.api.pages("/assets/events", "asset_events", source_dag_id=dag_id, source_run_id=run_id)
    recent = (event for event in events if required_time(event["timestamp"]) >= since)
    return {run["dag_id"]: run["run_id"] for event in recent for run in event["created_dagruns"]}


def _xcom(client: Client, dag_id: str, run_id: str, task_id: str, key: str) -> object:
    try:
        return (client.find(f"{task_path(dag_id, run_id, task_id)}/xcomEntries/{key}") or {}).get("value")
    except ApiError as error:
        if error.status != 403:
            raise
        return None
