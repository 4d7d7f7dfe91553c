"""Decides which tasks of a run are to run again, and how a date has ended of which only some did."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from backfills.planning.facts import ExistingRun, TaskFacts
from backfills.progress.task_states import RunSpan, TaskState, cells_of
from backfills.records import FAILED, SKIPPED, SUCCESS, TASK_ENDINGS, Instance, Successes, TaskRecord
from backfills.storage.stored_json import StoredJson

REMOVED = "removed"
AT_WORK = ("queued", "running", "restarting")
# Marking a run skips its pending tasks within the request that ends it.
SAME_REQUEST = timedelta(seconds=1)

Marks = Mapping[str, datetime | None]
"""The tasks that must not run again. One with a time has been overruled for its successes before then."""


class Rerun(StoredJson):
    """How one date of an ordered backfill runs again, where that is not simply as a whole run."""

    is_empty: bool = False
    """Its run was made for this backfill, with every task skipped."""
    is_refused: bool = False
    """The backfill has stopped at it, since its run cannot be cleared as it should be."""
    from_failed: bool = False
    run_on_latest: bool | None = None
    overruled: list[str] = []
    spared: list[Instance] = []
    """Left out, as marked "never re-run"."""
    owed: list[Instance] = []
    """Still to be cleared, once the tasks before them have run."""
    sending: list[Instance] = []
    """Those among them whose clear has been sent, and is not yet known to have landed."""


def undone(tasks: Sequence[TaskRecord], run: ExistingRun, timeout_seconds: float | None) -> set[Instance]:
    """The tasks of an ended run that failed, or never got to do their work.

    A run that timed out or was marked may have no failed task: Airflow skips what it had not finished.
    """
    span = RunSpan(run.state == FAILED, run.start_date, run.end_date, timeout_seconds)
    cut = (TaskState.TIMED_OUT, TaskState.CUT_OFF)
    timed_out = {task_id for task_id, cell in cells_of(tasks, span).items() if cell.state in cut}
    has_failure = any(task.state == FAILED for task in tasks)

    def is_undone(task: TaskRecord) -> bool:
        if task.state != SKIPPED:
            return task.state not in (SUCCESS, REMOVED)
        if run.state != FAILED or run.end_date is None:
            return False
        if task.task_id in timed_out or task.end_date is None or task.end_date >= run.end_date - SAME_REQUEST:
            return True
        # A clear leaves a task's old times in place. Beside a failure, such a skip is likelier to be a branch's.
        return not has_failure and task.end_date < (run.queued_at or task.end_date)

    return {(task.task_id, task.map_index) for task in tasks if is_undone(task)}


def already_done(successes: Successes, marks: Marks) -> set[Instance]:
    """The instances of marked tasks that must be left out."""
    return {
        (task_id, map_index)
        for (task_id, map_index), end in successes.items()
        if task_id in marks and not ((since := marks[task_id]) and (end is None or end < since))
    }


def lacking(
    run: ExistingRun, tasks: Sequence[TaskRecord], of_the_dag: Iterable[TaskFacts], run_on_latest: bool | None
) -> list[str]:
    """The tasks that Airflow adds to a run when it is cleared, since the DAG has gained them."""
    if is_pinned(run, run_on_latest):
        return []
    present = {task.task_id for task in tasks if task.state != REMOVED}
    return [
        task.task_id
        for task in of_the_dag
        if task.task_id not in present
        and (run.run_type == "backfill" or run.logical_date is None or task.is_due_on(run.logical_date))
    ]


def is_pinned(run: ExistingRun, run_on_latest: bool | None) -> bool:
    """Whether it is certain to stay on its own version. Left unsaid, that is up to Airflow's settings."""
    return bool(run.bundle_version) and run_on_latest is False


def unfinished(tasks: Sequence[TaskRecord]) -> set[Instance]:
    """The tasks that run as soon as their run is queued again, cleared or not."""
    return {(task.task_id, task.map_index) for task in tasks if task.state not in TASK_ENDINGS}


def whole_tasks(wanted: Collection[Instance], tasks: Sequence[TaskRecord]) -> set[Instance]:
    """The same instances, but a task is named as a whole where all of its own are wanted, so that it expands anew."""
    partly = {each.task_id for each in tasks if each.state != REMOVED and (each.task_id, each.map_index) not in wanted}
    return {(task_id, map_index if task_id in partly else -1) for task_id, map_index in wanted}


def is_among(instance: Instance, named: Collection[Instance]) -> bool:
    """Whether it is named, by itself or with its whole task."""
    return instance in named or (instance[0], -1) in named
