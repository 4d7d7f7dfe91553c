"""Decides which tasks of a run are to run again, and how a date has ended of which only some did."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from backfills import wording
from backfills.planning.facts import ALL_TASKS, ExistingRun, TaskFacts
from backfills.planning.task_graph import TaskGraph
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
    only: str = ""
    """As `PlannedRun.only`."""
    is_stopped: bool = False
    """A person has had its run stopped, so no further step is sent."""
    retried_by: str = ""
    """Who last had it retried. Airflow is given that name instead of the launcher's."""
    from_failed: bool = False
    overruled: list[str] = []
    spared: list[Instance] = []
    """Left out, as marked "never re-run"."""
    owed: list[Instance] = []
    """Still to be cleared, once the tasks before them have run."""
    queued_at: datetime | None = None
    """When our last clear queued the run."""
    sending: list[Instance] = []
    """Those of the owed whose clear has been sent, and is not yet known to have landed."""

    def chosen(self, usual: Collection[str] | None) -> Collection[str] | None:
        """The tasks that may run on its date, given those of its backfill. None allows all."""
        return None if self.only == ALL_TASKS else self.only.split() or usual


def undone(
    tasks: Sequence[TaskRecord], run: ExistingRun, timeout_seconds: float | None, *, may_be_marked: bool = True
) -> set[Instance]:
    """The tasks of an ended run that failed, or never got to do their work.

    A run that timed out or was marked may have no failed task: Airflow skips what it had not finished.
    """
    span = RunSpan(run.state == FAILED, run.start_date, run.end_date, timeout_seconds)
    cut = (TaskState.TIMED_OUT, TaskState.CUT_OFF)
    timed_out = {task_id for task_id, cell in cells_of(tasks, span).items() if cell.state in cut}

    def is_undone(task: TaskRecord) -> bool:
        if task.state != SKIPPED:
            return task.state not in (SUCCESS, REMOVED)
        if task.task_id in timed_out or not (may_be_marked and run.state == FAILED and run.end_date):
            return task.task_id in timed_out
        # A branch skips in the midst of a run. A mark does at its end, but keeps the end that a task had before.
        return not (task.end_date and (run.queued_at or task.end_date) <= task.end_date < run.end_date - SAME_REQUEST)

    return {(task.task_id, task.map_index) for task in tasks if is_undone(task)}


def skipped_for_nothing(tasks: Sequence[TaskRecord], chosen: Collection[str], graph: TaskGraph) -> set[str]:
    """The chosen tasks that were skipped behind kept ones of which none has ever run, so that no branch chose that."""
    skipped = {task.task_id for task in tasks if task.state == SKIPPED and task.task_id in chosen}
    has_run = {task.task_id for task in tasks if task.state == SUCCESS or (task.state == SKIPPED and task.try_number)}
    before = {task_id: graph.ancestors([task_id]) for task_id in skipped - has_run}
    return {task_id for task_id, each in before.items() if each - set(chosen) and not each & has_run}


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


def starts_too_early(new_tasks: Sequence[str], where: str) -> str:
    """Why tasks that a run lacks cannot wait for a later step."""
    return (
        f"Task {wording.names(new_tasks)} is newer than {where}, so Airflow would add it and start it at once, before "
        "the chosen tasks upstream of it. Choose the tasks in between too."
    )
