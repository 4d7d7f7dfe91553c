"""A backfill's tasks, and the report on it."""

from collections import defaultdict

from django.http import HttpRequest
from ninja import Field, Router, Schema

from backfills.progress import failures, stored_tasks
from backfills.progress.report import Report, report_of
from backfills.progress.task_states import TaskState
from dashboard.api.common import one_backfill, reads

router = Router(tags=["backfills"])


class FailureOut(Schema):
    error: str = Field(description="Empty until its log has been read.")
    ordinals: list[int]
    is_hidden: bool = Field(description="Whether those runs are green.")


class TaskOut(Schema):
    task_id: str
    groups: list[str] = Field(description="The task groups that hold it, outermost first.")
    downstream: list[str]
    counts: dict[str, int] = Field(description=f"Dates by state: {', '.join(state.code for state in TaskState)}.")
    ordinals: dict[str, list[int]] = Field(description="By state. Those in `success` are left out.")
    seconds: dict[str, float] = Field(description="Where its time went, over all dates.")
    failures: list[FailureOut]


class TasksOut(Schema):
    items: list[TaskOut] = Field(description="In dependency order. A mapped task is one, in its worst state.")
    count: int
    is_complete: bool = Field(description="False while tasks are still to be read. Asking has them read.")


@router.get("/backfills/{int:id}/tasks", response=reads(TasksOut), summary="List its tasks, with their dates by state")
def tasks(request: HttpRequest, id: int) -> TasksOut:
    backfill = one_backfill(id)
    backfill.ask_for_tasks()
    failures.ask_for_errors(backfill)
    matrix, graph, failed = stored_tasks.matrix_of(backfill), backfill.dag.definition.graph, defaultdict(list)
    for is_hidden, groups in (
        (False, failures.groups(backfill, matrix)),
        (True, failures.hidden_groups(backfill, matrix)),
    ):
        for group in groups:
            failed[group.task_id].append(FailureOut(error=group.error, ordinals=group.ordinals, is_hidden=is_hidden))
    items = []
    for task_id in graph.in_order(matrix.rows):
        states = [state for state in TaskState if state in matrix.rows[task_id]]
        items.append(
            TaskOut(
                task_id=task_id,
                groups=list(graph[task_id].groups),
                downstream=list(graph[task_id].downstream),
                counts={state.code: matrix.rows[task_id].count(state) for state in states},
                ordinals={
                    state.code: matrix.ordinals(task_id, state) for state in states if state != TaskState.SUCCESS
                },
                seconds={name: time / 1000 for name, time in matrix.spent[task_id]._asdict().items()},
                failures=failed[task_id],
            )
        )
    return TasksOut(items=items, count=len(items), is_complete=backfill.are_tasks_read)


@router.get("/backfills/{int:id}/report", response=reads(Report), summary="Get the report on it")
def report(request: HttpRequest, id: int) -> Report:
    return report_of(one_backfill(id))
