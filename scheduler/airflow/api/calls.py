"""The routes of DAGs, runs and tasks, and the requests that change runs and tasks."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode

from backfills.records import Instance
from scheduler.airflow.api.release import region_query


class Call(NamedTuple):
    """A request that changes Airflow. It is a value so that a preview can show just what the client sends."""

    method: str
    path: str
    body: dict[str, Any] | None

    @property
    def is_clear(self) -> bool:
        return self.method == "POST" and self.path.endswith(("/clear", "/clearTaskInstances"))

    def __str__(self) -> str:
        route = f"{self.method} {unquote(self.path)}"
        return route if self.body is None else f"{route} {json.dumps(self.body)}"


def trigger_call(dag_id: str, body: dict[str, Any] | None) -> Call:
    return Call(method="POST", path=f"{dag_path(dag_id)}/dagRuns", body=body)


def clear_call(dag_id: str, run_id: str, *, run_on_latest: bool | None = None) -> Call:
    body = {"dry_run": False} | ({} if run_on_latest is None else {"run_on_latest_version": run_on_latest})
    return Call(method="POST", path=f"{run_path(dag_id, run_id)}/clear", body=body)


def mark_call(dag_id: str, run_id: str, state: str) -> Call:
    return Call(method="PATCH", path=run_path(dag_id, run_id), body={"state": state})


def clear_task_call(dag_id: str, run_id: str, task_id: str, map_index: int, try_id: str = "") -> Call:
    """The call that clears a task and all that is downstream of it."""
    return clear_tasks_call(dag_id, run_id, [(task_id, map_index)], downstream=True, try_id=try_id)


def clear_tasks_call(
    dag_id: str,
    run_id: str,
    tasks: Iterable[Instance],
    *,
    downstream: bool = False,
    upstream: bool = False,
    try_id: str = "",
    run_on_latest: bool | None = None,
) -> Call:
    """The call that clears tasks in one run. A map index of -1 stands for every instance of a task.

    One pass of a loop can be named only by `try_id`, which then takes the place of `tasks`.
    """
    named = [task_id if map_index < 0 else [task_id, map_index] for task_id, map_index in sorted(set(tasks))]
    body: dict[str, Any] = {"dag_run_id": run_id} | ({"task_instance_ids": [try_id]} if try_id else {"task_ids": named})
    body |= {"include_downstream": downstream, "only_failed": False, "reset_dag_runs": True, "dry_run": False}
    body |= {"include_upstream": True} if upstream else {}
    body |= {} if run_on_latest is None else {"run_on_latest_version": run_on_latest}
    return Call(method="POST", path=f"{dag_path(dag_id)}/clearTaskInstances", body=body)


def sparing_running_tasks(call: Call) -> Call:
    """A `clear_tasks_call` that Airflow refuses if one of its tasks is running."""
    return call._replace(body={**(call.body or {}), "prevent_running_task": True})


def add_new_tasks_call(dag_id: str, run_id: str) -> Call:
    """The call that moves a run to the DAG's latest version, and runs only the tasks that it lacked."""
    return Call(method="POST", path=f"{run_path(dag_id, run_id)}/clear", body={"dry_run": False, "only_new": True})


def dag_path(dag_id: str) -> str:
    return f"/dags/{quote(dag_id, safe='~')}"


def run_path(dag_id: str, run_id: str) -> str:
    return f"{dag_path(dag_id)}/dagRuns/{quote(run_id, safe='')}"


def task_path(dag_id: str, run_id: str, task_id: str) -> str:
    return f"{run_path(dag_id, run_id)}/taskInstances/{quote(task_id, safe='')}"


def instance_path(dag_id: str, run_id: str, task_id: str, map_index: int, region: str, part: str = "") -> str:
    """The route of one task instance, or of a `part` of it such as "/tries"."""
    index = f"/{map_index}" if map_index >= 0 else ""
    return f"{task_path(dag_id, run_id, task_id)}{index}{part}?{urlencode(region_query(region))}".removesuffix("?")
