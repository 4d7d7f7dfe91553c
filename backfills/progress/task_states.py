"""What became of one task on one date, and where its time went."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from backfills.records import FAILED, SKIPPED, SUCCESS, TASK_ENDINGS, TaskRecord, TryRecord


class TaskState(StrEnum):
    """Worst first: a cell that stands for many shows the first that occurs. The letters are stored."""

    FAILED = "f"
    TIMED_OUT = "T"
    """It was at work when its run passed the DAG's dagrun_timeout. Airflow calls that skipped, like the next."""
    CUT_OFF = "t"
    UPSTREAM_FAILED = "u"
    RETRYING = "y"
    RUNNING = "r"
    WAITING = "w"
    QUEUED = "q"
    NOT_STARTED = "n"
    RETRIED = "R"
    SKIPPED = "k"
    SUCCESS = "s"
    KEPT = "p"
    """It is marked "never re-run", and was left out."""
    REMOVED = "d"

    @property
    def code(self) -> str:
        """Its name in JSON and in style sheets."""
        return self.name.lower()

    @property
    def label(self) -> str:
        return _LABELS.get(self, self.code.replace("_", " "))


_LABELS = {
    TaskState.TIMED_OUT: "stopped by dagrun_timeout",
    TaskState.CUT_OFF: "not reached before dagrun_timeout",
    TaskState.RETRYING: "waiting for its retry",
    TaskState.RETRIED: "succeeded on a retry",
    TaskState.SUCCESS: "succeeded",
    TaskState.KEPT: "left out, as “never re-run”",
}
_OF_AIRFLOW = {
    "": TaskState.NOT_STARTED,
    "scheduled": TaskState.QUEUED,
    "queued": TaskState.QUEUED,
    "running": TaskState.RUNNING,
    "restarting": TaskState.RUNNING,
    "up_for_retry": TaskState.RETRYING,
    "upstream_failed": TaskState.UPSTREAM_FAILED,
    "removed": TaskState.REMOVED,
    FAILED: TaskState.FAILED,
    SKIPPED: TaskState.SKIPPED,
    SUCCESS: TaskState.SUCCESS,
}
# Of a mapped task, one instance that did its work says more than one that was skipped.
_WORST_INSTANCE_FIRST = sorted(TaskState, key=lambda state: state in (TaskState.SKIPPED, TaskState.REMOVED))
# How the error line of a try begins whose process a signal ended.
KILLED = "Its process was killed"
SUCCEEDED = (TaskState.SUCCESS, TaskState.RETRIED)


class TimeSpent(NamedTuple):
    """Milliseconds, which can be added and taken away again exactly."""

    running: int = 0
    in_sensors: int = 0
    queued: int = 0
    in_pools: int = 0
    """Scheduled, and not yet queued: waiting for its pool or for another limit."""
    in_retries: int = 0
    """From the start of a try that failed to the start of the next."""


class TaskCell(NamedTuple):
    """One task on one date, with the instances of a mapped task folded. It is stored by position."""

    state: str
    try_number: int = 0
    map_index: int = -1
    """That of the first instance in `state`."""
    instances: int = 1
    in_state: int = 1
    started: int | None = None
    ended: int | None = None
    """Both in seconds since 1970."""
    spent: Sequence[int] = TimeSpent()


class RunSpan(NamedTuple):
    """What folding a run's tasks needs to know of the run."""

    has_failed: bool = False
    start_date: datetime | None = None
    end_date: datetime | None = None
    timeout_seconds: float | None = None


def cells_of(tasks: Sequence[TaskRecord], run: RunSpan, failed_tries: Iterable[TryRecord] = ()) -> dict[str, TaskCell]:
    """One run's cells by task id. `failed_tries` are those of this backfill that a later try has followed."""
    has_timed_out = _has_timed_out(tasks, run)
    by_task, failures = defaultdict(list), defaultdict(list)
    for task in tasks:
        state = _OF_AIRFLOW.get(task.state, TaskState.WAITING)
        if has_timed_out and task.state == SKIPPED and (state := _at_timeout(task, run)) == TaskState.TIMED_OUT:
            task = _stopped_with(run, task)
        by_task[task.task_id].append((state, task))
    for each in failed_tries:
        failures[each.task_id].append(each)
    return {task_id: _cell(parts, failures.get(task_id, ())) for task_id, parts in by_task.items()}


def _has_timed_out(tasks: Sequence[TaskRecord], run: RunSpan) -> bool:
    if not (run.has_failed and run.start_date and run.end_date):
        return False
    # Nothing else skips a task without giving it an end, and that holds even if the timeout has been changed since.
    is_cut = any(task.state == SKIPPED and task.end_date is None for task in tasks)
    return is_cut or 0 < (run.timeout_seconds or 0) <= (run.end_date - run.start_date).total_seconds()


def _at_timeout(task: TaskRecord, run: RunSpan) -> TaskState:
    """A skipped task of a run that timed out. Its times may be those of a try before the run was cleared."""
    assert run.start_date and run.end_date
    has_started = task.start_date is not None and task.start_date >= run.start_date
    if has_started and task.end_date and task.start_date and task.start_date <= task.end_date < run.end_date:
        # A sensor that reschedules has an end between two looks.
        return TaskState.TIMED_OUT if task.is_sensor and task.try_number else TaskState.SKIPPED
    was_sent = task.scheduled_at is not None and task.scheduled_at >= run.start_date
    return TaskState.TIMED_OUT if was_sent or (has_started and task.try_number) else TaskState.CUT_OFF


def _stopped_with(run: RunSpan, task: TaskRecord) -> TaskRecord:
    """Airflow gives such a task no end of its own."""
    if not (run.start_date and run.end_date and task.start_date and task.start_date >= run.start_date):
        return task._replace(start_date=None, end_date=None, seconds=0)
    return task._replace(
        end_date=run.end_date, seconds=(run.end_date - task.start_date).total_seconds() * task.instances
    )


def _cell(parts: list[tuple[TaskState, TaskRecord]], failures: Sequence[TryRecord]) -> TaskCell:
    if len(parts) > 1:
        parts.sort(key=lambda part: (_WORST_INSTANCE_FIRST.index(part[0]), part[1].map_index))
    state, first = parts[0]
    ended = [task for _, task in parts if task.state in TASK_ENDINGS]
    begun = [task for its_state, task in parts if its_state not in (TaskState.NOT_STARTED, TaskState.CUT_OFF)]
    start = min((task.start_date for task in begun if task.start_date), default=None)
    end = max((task.end_date for task in ended if task.end_date), default=None) if len(ended) == len(parts) else None
    seconds = sum(task.seconds for task in ended)
    spent = (
        0 if first.is_sensor else seconds,
        seconds if first.is_sensor else 0,
        sum(task.queued_seconds for task in ended),
        sum(task.scheduled_seconds for task in ended),
        _in_retries(failures, start if first.map_index < 0 else None) if failures else 0,
    )
    return TaskCell(
        state=(TaskState.RETRIED if failures and state == TaskState.SUCCESS else state).value,
        try_number=first.try_number,
        map_index=first.map_index,
        instances=sum(task.instances for _, task in parts),
        in_state=sum(task.instances for its_state, task in parts if its_state == state),
        started=int(start.timestamp()) if start else None,
        ended=int(end.timestamp()) if end and not (start and end < start) else None,
        spent=[round(each * 1000) for each in spent],
    )


def _in_retries(failures: Sequence[TryRecord], last_start: datetime | None) -> float:
    """The time in failed tries, and in the delays after them where it is known which try came next."""
    spans = sorted((each.start_date, each.end_date) for each in failures if each.start_date and each.end_date)
    seconds = sum((end - start).total_seconds() for start, end in spans)
    return max(seconds, (last_start - spans[0][0]).total_seconds()) if spans and last_start else seconds
