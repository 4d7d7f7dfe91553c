"""Clears a run or some of its tasks for a retry or a repair, as its options and the DAG's marks say."""

from collections import Counter
from functools import partial
from typing import Any

from backfills import never_rerun, wording
from backfills.planning.facts import ExistingRun
from scheduler.loops.act import once
from scheduler.loops.act.job import Job, RetryLater
from scheduler.loops.clearing import Clearer, StillAtWork, Wish


def wish_of(job: Job, **fields: Any) -> Wish:
    """What the action's options and its backfill ask for. `fields` say where to start, and may say more."""
    options, backfill = job.action.typed_arguments, job.action.backfill
    given: dict[str, Any] = {
        "task_ids": backfill.task_ids if backfill else None,
        "marks": never_rerun.marks(job.action.dag, backfill, options.overruled),
        "run_on_latest": options.run_on_latest,
    }
    return Wish(**given | fields)


def clear(job: Job, run: ExistingRun, wish: Wish, what: str, marker: str) -> bool:
    """As `once.clear`. False if there was nothing to clear."""
    # Where only some tasks may run, the DAG is read for each run, so that one just added to it is not missed.
    clearer = job.clearer if wish.task_ids is None else Clearer(job.client, job.dag_id)
    try:
        found = clearer.work_out(run, wish)
    except StillAtWork as error:
        raise RetryLater(str(error)) from None
    if found.spared or wish.task_ids:
        _ask_about_order(job, {task_id for task_id, _ in found.tasks})
    if job.typed_memory.clearing is None:
        job.typed_memory.spared = Counter(job.typed_memory.spared) + Counter(found.spared_ids)
    if found.call:
        once.clear(job, what, marker, partial(job.client.send, found.call))
        job.client.sign(job.dag_id, run, "Cleared")
    job.typed_memory.clearing = None
    return found.call is not None


def _ask_about_order(job: Job, task_ids: set[str]) -> None:
    """Only an ordered backfill's own loop can clear a run in steps."""
    graph = job.action.dag.definition.graph
    if (
        early := [each for each in graph.in_order(graph.too_early(task_ids)) if not graph[each].is_teardown]
    ) and not job.typed_memory.accepts_early_start:
        job.require_consent(
            f"Task {wording.names(early)} would start at once, without waiting for the tasks before it, because one "
            "between them is left out. “Run again” on the backfill keeps their order. Go on all the same?",
            code="early_start",
        )
        job.typed_memory.accepts_early_start = True


def spared_note(job: Job) -> str:
    """An ending for the action's message."""
    return never_rerun.left_out(job.typed_memory.spared)
