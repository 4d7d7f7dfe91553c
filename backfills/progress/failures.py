"""A backfill's failures, grouped by task and cause."""

import re
from collections import defaultdict
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from django.db.models import Q, QuerySet

from backfills import wording
from backfills.detectors.facts import MismatchFacts
from backfills.detectors.fault import Kind
from backfills.models import Backfill, BackfillRun, ErrorSearch, TaskTry
from backfills.progress import inquiries, stored_tasks
from backfills.progress.outcomes import Outcome
from backfills.progress.task_matrix import RunState, TaskMatrix
from backfills.progress.task_states import KILLED, TaskState
from backfills.records import FAILED, EventKind
from backfills.storage.bulk import Among

MOST_LOGS = 500
MISMATCH = "State mismatch: Airflow lost track of the task"
NEVER_RAN = "Set to failed without having run"
READ_UNASKED_FOR = timedelta(days=1)
_NAMED = {
    EventKind.HEARTBEAT_LOST: "Lost heartbeat: its worker died or stopped answering, so Airflow ended the try",
    EventKind.STUCK_IN_QUEUE: "Stuck in queued: no worker took it, so Airflow gave up",
}
_FOLDS = (
    (r"\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?", "<date>"),
    (r"(?<![0-9a-z])(?:19|20)\d\d[01]\d[0-3]\d(?:T\d{6})?(?![0-9])", "<date>"),
    (r"(?<=year=)\d{4}|(?<=month=)\d\d?|(?<=day=)\d\d?|(?<=hour=)\d\d?", "<date>"),
    (r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b(?:0x)?(?=[a-f]*\d)[0-9a-f]{8,}\b", "<id>"),
    # Shorter numbers are often codes, such as 404 and 500, that do tell errors apart.
    (r"\d+\.\d+|\d{4,}|(?:(?<=id[ =])|(?<=id: )|(?<=row )|(?<=line )|(?<=#))\d+", "<n>"),
)


TryKey = tuple[str, str, int, str, int]
"""A run's id, and a try's task id, map index, region and number."""


class Group(NamedTuple):
    task_id: str
    error: str
    """Empty while the logs have not been read."""
    ordinals: list[int]


class Retries(NamedTuple):
    real: int
    from_mismatches: int


@lru_cache(maxsize=2 * MOST_LOGS)
def fold(line: str) -> str:
    """Replaces the dates, ids and long numbers in an error line, so that like errors compare equal."""
    for pattern, stand_in in _FOLDS:
        line = re.sub(pattern, stand_in, line, flags=re.IGNORECASE)
    return line


def failed_tries(backfill: Backfill) -> QuerySet[TaskTry]:
    """The tries that made its runs fail."""
    tries = _latest_failures(backfill.runs.filter(outcome=Outcome.FAILED))
    if backfill.task_ids is None:
        return tries
    return tries.filter(
        Among("task_id", {*backfill.task_ids, *backfill.dag.definition.graph.ancestors(backfill.task_ids)})
    )


def _latest_failures(runs: QuerySet[BackfillRun]) -> QuerySet[TaskTry]:
    return TaskTry.objects.filter(dag_run__in=runs.values("dag_run"), is_current=True, state=FAILED)


def all_failed_tries(backfill: Backfill) -> QuerySet[TaskTry]:
    """Every try that failed while its run was this backfill's, whatever became of the run."""
    runs = backfill.runs.exclude(outcome__in=[Outcome.TAKEN_OVER, Outcome.WAITING, Outcome.SKIPPED]).values("dag_run")
    is_ours = Q(is_current=True, state=FAILED) | Q(end_date__gte=backfill.created_at, start_date__isnull=False)
    return TaskTry.objects.filter(is_ours, dag_run__in=runs, state__in=[FAILED, "up_for_retry"])


def unread_tries(backfill: Backfill) -> QuerySet[TaskTry]:
    """The failed tries whose logs are still to be fetched, latest tries first.

    Up to `MOST_LOGS` of those are read, and as many of the tries that a retry has followed.
    """
    tries = all_failed_tries(backfill).exclude(try_number=0)
    for kind in (tries.filter(is_current=True), tries.filter(is_current=False)):
        unread = kind.filter(error="", dag_run__removed_at=None).order_by("pk")
        if unread.exists() and (room := MOST_LOGS - kind.exclude(error="").count()) > 0:
            return unread[:room]
    return tries.none()


def ask_for_errors(backfill: Backfill) -> ErrorSearch | None:
    """Asks for the logs of failed tries, now that someone wants them. Returns the search while one is needed."""
    if not (backfill.deployment.has_usable_api and unread_tries(backfill).exists()):
        return None
    return inquiries.wake(backfill)


def is_being_read(backfill: Backfill) -> bool:
    """Whether its tasks or its error lines are about to come in, and could change what is said of it."""
    if backfill.removed_at or backfill.deployment.lacks_tasks:
        return False
    backfill.ask_for_tasks()
    return not backfill.are_tasks_read or ErrorSearch.objects.filter(backfill=backfill, problem="").exists()


def ask_for_recent_errors(backfill: Backfill, now: datetime) -> None:
    """The same when a task has failed. The logs of a backfill that ended long ago wait until someone looks."""
    if backfill.ended_at is None or now - backfill.ended_at < READ_UNASKED_FOR:
        ask_for_errors(backfill)


def _mismatches(backfill: Backfill) -> set[TryKey]:
    """The tries that were lost to Airflow's bookkeeping. One that its executor gave a reason for has really failed."""
    found = backfill.findings.filter(kind=Kind.STATE_MISMATCH).values_list("facts", flat=True)
    return {
        (each.run_id, each.task_id, each.map_index, each.region, each.try_number)
        for each in map(MismatchFacts.from_stored, found)
        if not each.executor_reason
    }


_TRY = ("dag_run__run_id", "task_id", "map_index", "region", "try_number")


class Causes:
    """Names why each of a backfill's tries failed. Airflow's event log knows of deaths that a task's own log cannot."""

    def __init__(self, backfill: Backfill) -> None:
        events = backfill.deployment.events.filter(dag_id=backfill.dag.name, at__gte=backfill.created_at)
        rows = events.filter(kind__in=[EventKind.MISMATCH, *_NAMED]).exclude(state="restarting")
        self._logged: dict[tuple[str, str, int, int], dict[str, str]] = defaultdict(dict)
        for row in rows.values_list("run_id", "task_id", "map_index", "try_number", "kind", "executor_reason"):
            self._logged[row[:4]][row[4]] = row[5]

    def __call__(self, key: TryKey, error: str) -> str:
        """`error` is the line from the try's log. The answer is empty while that is needed and has not been read."""
        run_id, task_id, map_index, _, try_number = key
        logged = self._logged.get((run_id, task_id, map_index, try_number), {})
        if named := next((text for kind, text in _NAMED.items() if kind in logged), ""):
            return named
        if reason := logged.get(EventKind.MISMATCH):
            return f"Its executor reported: {reason}"
        if logged and not error.startswith(KILLED):
            return MISMATCH
        return error if try_number else NEVER_RAN


def groups(backfill: Backfill, matrix: TaskMatrix | None = None) -> list[Group]:
    """Groups the failed runs by task and cause, largest first. A run with two failed tasks is in two groups."""
    matrix = matrix or stored_tasks.matrix_of(backfill)
    failed = backfill.runs.filter(outcome=Outcome.FAILED)
    found = _grouped(backfill, failed, failed_tries(backfill)) + _timeouts(backfill, matrix, failed)
    return sorted(found, key=lambda group: (-len(group.ordinals), group.task_id, group.error))


def hidden_groups(backfill: Backfill, matrix: TaskMatrix) -> list[Group]:
    """The same for the tasks that failed in green runs."""
    ordinals = {
        ordinal
        for task_id in matrix.having(TaskState.FAILED)
        for ordinal in matrix.ordinals(task_id, TaskState.FAILED, of_runs=[RunState.GREEN])
    }
    runs = backfill.runs.filter(Among("ordinal", ordinals))
    return _grouped(backfill, runs, _latest_failures(runs)) if ordinals else []


def hidden_errors(backfill: Backfill, matrix: TaskMatrix) -> dict[str, str]:
    """For each task that failed in green runs, its commonest cause."""
    return {group.task_id: group.error for group in reversed(hidden_groups(backfill, matrix)) if group.error}


def retried_groups(backfill: Backfill) -> list[Group]:
    """The same for the failed tries that a retry, a clear or a person's mark has followed."""
    tries = all_failed_tries(backfill).exclude(is_current=True, state=FAILED)
    return _grouped(backfill, backfill.runs.filter(dag_run__in=tries.values("dag_run")), tries)


def _grouped(backfill: Backfill, runs: QuerySet[BackfillRun], tries: QuerySet[TaskTry]) -> list[Group]:
    ordinal_of, cause_of = dict(runs.values_list("dag_run", "ordinal")), Causes(backfill)
    members: dict[tuple[str, str], set[int]] = defaultdict(set)
    examples: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in tries.values_list("dag_run", "error", *_TRY):
        line = cause_of(row[2:], row[1])
        if row[0] in ordinal_of:
            members[row[3], fold(line)].add(ordinal_of[row[0]])
            examples[row[3], fold(line)].add(line)
    found = [
        Group(task, error if len(examples[task, error]) > 1 else min(examples[task, error]), sorted(ordinals))
        for (task, error), ordinals in members.items()
    ]
    return sorted(found, key=lambda group: (-len(group.ordinals), group.task_id, group.error))


def _timeouts(backfill: Backfill, matrix: TaskMatrix, failed: QuerySet[BackfillRun]) -> list[Group]:
    """Airflow fails such a run, and no task of it."""
    if not matrix.having(TaskState.TIMED_OUT, TaskState.CUT_OFF):
        return []
    definition, found = backfill.dag.definition, []
    took = {
        ordinal: end - start
        for ordinal, start, end in failed.values_list("ordinal", "start_date", "end_date")
        if start and end
    }
    left = set(took)
    for state, when in ((TaskState.TIMED_OUT, "during"), (TaskState.CUT_OFF, "before")):
        for task_id in definition.graph.in_order(matrix.having(state)):
            of_runs = took.keys() if state == TaskState.TIMED_OUT else left
            if ordinals := sorted(of_runs & set(matrix.ordinals(task_id, state))):
                limit = timedelta(seconds=definition.run_timeout_seconds or 0)
                # The limit may have been raised since.
                is_known = timedelta() < limit <= min(map(took.__getitem__, ordinals))
                size = f" of {wording.duration(limit)}" if is_known else ""
                found.append(
                    Group(task_id, f"The run passed the DAG's dagrun_timeout{size}, {when} this task", ordinals)
                )
                left -= set(ordinals)
    return found


def retries(backfill: Backfill) -> Retries:
    """Counts a backfill's task retries.

    A try lost to a mismatch usually leaves no history row, so those are counted from the findings.
    """
    ours = backfill.runs.exclude(outcome=Outcome.TAKEN_OVER).values("dag_run")
    tries = TaskTry.objects.filter(dag_run__in=ours)
    earlier = tries.filter(
        is_current=False, is_kept=False, state__in=[FAILED, "up_for_retry"], end_date__gte=backfill.created_at
    )
    earlier = earlier.exclude(start_date=None)  # Airflow also files a task that is cleared before it starts as failed.
    mismatches = _mismatches(backfill)
    latest = {row[:-1]: row[-1] for row in tries.filter(is_current=True).values_list(*_TRY)} if mismatches else {}
    retried = [lost for lost in mismatches if latest.get(lost[:-1], 0) > lost[-1]]
    return Retries(len(set(earlier.values_list(*_TRY)) - mismatches), len(retried))
