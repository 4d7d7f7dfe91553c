"""A run is green although one of its tasks failed (apache/airflow#15468)."""

from backfills import wording
from backfills.detectors.facts import UndoneFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.detectors.work import Work
from backfills.progress.task_states import TaskState

MOST_EVIDENCE_LINES = 5
ADVICE = (
    "Mend the cause, then let Repair run those dates again from the failed task. "
    "If the DAG is meant to go on without that task, acknowledge this."
)


def detect(work: Work, on_record: Fault | None = None) -> Fault | None:
    matrix, pending = work.matrix, work.being_run_again(on_record)
    failed = {
        task_id: ordinals
        for task_id in work.graph.in_order(matrix.having(TaskState.FAILED))
        if (ordinals := matrix.ordinals(task_id, TaskState.FAILED, of_runs=work.green))
    }
    if not failed:
        return on_record if pending else None
    green = sorted(set().union(*failed.values()))
    dates = work.dates_of(green)
    evidence = [
        f"Task {task_id} failed on {dates.of(ordinals)}{f': {error}' if (error := work.errors.get(task_id)) else '.'}"
        for task_id, ordinals in list(failed.items())[:MOST_EVIDENCE_LINES]
    ]
    which = wording.names(list(failed), 3)
    return Fault(
        kind=Kind.HIDDEN_FAILURE,
        severity=Severity.WARNING,
        summary=f"{dates.briefly(green)} {'is' if len(green) == 1 else 'are'} green although {which} failed",
        evidence=[*evidence, "Airflow judges a run by its last tasks alone, and those did not fail."],
        advice=ADVICE,
        facts=UndoneFacts(ordinals=sorted({*green, *pending}), task_ids=list(failed)).to_stored(),
    )
