"""Brings setups and teardowns along on Airflow 3.1 and 3.2, whose clears may take only the tasks that they name."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from backfills.planning.facts import DagFacts
from backfills.records import Instance, TaskRecord
from scheduler.airflow.api.calls import clear_tasks_call
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError

ROUTE = "/ui/grid/structure"


def with_setups(client: Client, dag: DagFacts) -> DagFacts:
    """The DAG with its setups marked, where `to_name` needs that.

    The public API does not tell them, so this asks the route of Airflow's own grid.
    """
    if dag.clears_bring_setups:
        return dag
    try:
        nodes = client.api.call("GET", f"{ROUTE}/{quote(dag.dag_id, safe='')}", params={"limit": 0})
    except ApiError as error:
        raise ApiError(f"Cannot read the setup tasks of {dag.dag_id} from {ROUTE}. {error}", error.status) from None
    return dag.with_setups(set(_setups_among(nodes)))


def _setups_among(nodes: Sequence[Any]) -> Iterator[str]:
    for node in nodes:
        if node.get("setup_teardown_type") == "setup":
            yield node["id"]
        yield from _setups_among(node.get("children") or ())


def to_name(dag: DagFacts, tasks: Collection[Instance]) -> set[Instance]:
    """What a clear must name for these tasks to run between their setups and teardowns.

    Those are named whole, so that each index that is set up is also torn down.
    """
    if dag.clears_bring_setups:
        return set(tasks)
    brought = dag.graph.setups_and_teardowns({task_id for task_id, _ in tasks})
    return {each for each in tasks if each[0] not in brought} | {(task_id, -1) for task_id in brought}


def of_older_version(
    client: Client, dag: DagFacts, run_id: str, tasks: Sequence[TaskRecord], named: Collection[Instance]
) -> set[Instance]:
    """The setups and teardowns that a pinned run has for the named tasks, and that the DAG has since lost.

    They are what Airflow clears both with a task's upstream and with its downstream.
    """
    lost = set() if dag.clears_bring_setups else {task.task_id for task in tasks} - dag.graph.shapes.keys()
    whole = [(task_id, -1) for task_id, _ in named]
    for upstream in (True, False):
        if lost:
            call = clear_tasks_call(dag.dag_id, run_id, whole, upstream=upstream, downstream=not upstream)
            lost &= {task_id for task_id, _ in client.cleared_by(call).get((dag.dag_id, run_id), ())}
    return {(task_id, -1) for task_id in lost - {task_id for task_id, _ in named}}
