"""What "Stop now" would kill."""

from backfills import wording
from backfills.models import Backfill
from backfills.progress import stored_tasks
from backfills.progress.outcomes import IN_FLIGHT, Outcome
from backfills.progress.task_states import TaskState

MOST_LINES = 50
_AT_WORK = (TaskState.RUNNING, TaskState.QUEUED, TaskState.WAITING)


def lines(backfill: Backfill) -> list[str]:
    """One for each run, with the tasks that were last seen at work in it."""
    outcomes = IN_FLIGHT if backfill.is_ordered else [Outcome.RUNNING]
    ordinals = list(backfill.runs.filter(outcome__in=outcomes).order_by("ordinal").values_list("ordinal", flat=True))
    if not ordinals:
        return []
    matrix, dates, found = stored_tasks.matrix_of(backfill), backfill.date_names(ordinals[:MOST_LINES]), []
    for ordinal in ordinals[:MOST_LINES]:
        tasks = wording.names([task_id for task_id in matrix.rows if matrix.state(task_id, ordinal) in _AT_WORK])
        found.append(f"{backfill.dag.name}, {dates.of([ordinal])}{tasks and f': task {tasks}'}")
    more = len(ordinals) - MOST_LINES
    return [*found, *[f"And {wording.count(more, 'more run')} of {backfill.dag.name}"] * (more > 0)]
