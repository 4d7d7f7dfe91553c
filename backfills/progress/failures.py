"""A backfill's failures, grouped by task and error line."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from django.db.models import QuerySet

from backfills.detectors.facts import MismatchFacts
from backfills.detectors.fault import Kind
from backfills.models import Backfill, ErrorSearch, TaskTry
from backfills.progress.outcomes import Outcome
from backfills.records import FAILED

MOST_LOGS = 500
MISMATCH = "State mismatch: Airflow lost track of the task"
NEVER_RAN = "Set to failed without having run"
_FOLDS = (
    (r"\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?", "<date>"),
    (r"(?<![0-9a-z])(?:19|20)\d\d[01]\d[0-3]\d(?:T\d{6})?(?![0-9])", "<date>"),
    (r"(?<=year=)\d{4}|(?<=month=)\d\d?|(?<=day=)\d\d?|(?<=hour=)\d\d?", "<date>"),
    (r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b(?:0x)?(?=[a-f]*\d)[0-9a-f]{8,}\b", "<id>"),
    # Shorter numbers are often codes, such as 404 and 500, that do tell errors apart.
    (r"\d+\.\d+|\d{4,}|(?:(?<=id[ =])|(?<=id: )|(?<=row )|(?<=line )|(?<=#))\d+", "<n>"),
)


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
    runs = backfill.runs.filter(outcome=Outcome.FAILED).values("dag_run")
    return TaskTry.objects.filter(dag_run__in=runs, is_current=True, state=FAILED)


def unread_tries(backfill: Backfill) -> QuerySet[TaskTry]:
    """The failed tries whose logs are still to be fetched, up to `MOST_LOGS` in all."""
    tries = failed_tries(backfill).exclude(try_number=0)
    return tries.filter(error="").order_by("pk")[: max(MOST_LOGS - tries.exclude(error="").count(), 0)]


def ask_for_errors(backfill: Backfill) -> ErrorSearch | None:
    """Asks for the logs of failed tries, now that someone wants them. Returns the search while one is needed."""
    if not (backfill.deployment.api_url and unread_tries(backfill).exists()):
        return None
    return ErrorSearch.objects.get_or_create(backfill=backfill)[0]


def _mismatches(backfill: Backfill) -> set[tuple[str, str, int, str, int]]:
    found = backfill.findings.filter(kind=Kind.STATE_MISMATCH).values_list("facts", flat=True)
    return {
        (each.run_id, each.task_id, each.map_index, each.region, each.try_number)
        for each in map(MismatchFacts.from_stored, found)
    }


_TRY = ("dag_run__run_id", "task_id", "map_index", "region", "try_number")


def groups(backfill: Backfill) -> list[Group]:
    """Groups the failures by task and error line, largest first. A run with two failed tasks is in two groups."""
    ordinal_of = dict(backfill.runs.filter(outcome=Outcome.FAILED).values_list("dag_run", "ordinal"))
    mismatches, members = _mismatches(backfill), defaultdict(set)
    examples: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run, error, *identity in failed_tries(backfill).values_list("dag_run", "error", *_TRY):
        line = MISMATCH if tuple(identity) in mismatches else error if identity[-1] else NEVER_RAN
        key = (identity[1], fold(line))
        if run in ordinal_of:
            members[key].add(ordinal_of[run])
            examples[key].add(line)
    found = [
        Group(task, error if len(examples[task, error]) > 1 else min(examples[task, error]), sorted(ordinals))
        for (task, error), ordinals in members.items()
    ]
    return sorted(found, key=lambda group: (-len(group.ordinals), group.task_id, group.error))


def retries(backfill: Backfill) -> Retries:
    """Counts a backfill's task retries.

    A try lost to a mismatch usually leaves no history row, so those are counted from the findings.
    """
    ours = backfill.runs.exclude(outcome=Outcome.TAKEN_OVER).values("dag_run")
    tries = TaskTry.objects.filter(dag_run__in=ours)
    earlier = tries.filter(is_current=False, state__in=[FAILED, "up_for_retry"], end_date__gte=backfill.created_at)
    earlier = earlier.exclude(start_date=None)  # Airflow also files a task that is cleared before it starts as failed.
    mismatches = _mismatches(backfill)
    latest = {row[:-1]: row[-1] for row in tries.filter(is_current=True).values_list(*_TRY)} if mismatches else {}
    retried = [lost for lost in mismatches if latest.get(lost[:-1], 0) > lost[-1]]
    return Retries(len(set(earlier.values_list(*_TRY)) - mismatches), len(retried))
