"""Frees a place for a run that was cleared, where later runs hold them all and wait for it (apache/airflow#29524)."""

from backfills.models import Backfill
from backfills.progress.outcomes import LOST, Outcome
from backfills.records import QUEUED, RUNNING
from scheduler.airflow.api.tasks import Tasks
from scheduler.loops.act.job import Job, RetryLater


def make_room(job: Job, backfill: Backfill, ordinal: int) -> str:
    """Sees to it that a queued run can start. Returns an ending for the action's message, if that took a step.

    It goes on watching while the later runs are at work, since they may come to wait for the run yet.
    """
    if not backfill.dag.definition.past_dependent_tasks:
        return ""
    ours = backfill.runs.exclude(outcome__in=[Outcome.SKIPPED, *LOST])
    cleared_id = ours.filter(ordinal=ordinal).values_list("dag_run__run_id", flat=True).first()
    cleared = job.client.run(job.dag_id, cleared_id) if cleared_id else None
    at_work = [run.run_id for run in job.client.runs(job.dag_id, states=[RUNNING])]
    run_ids = dict(ours.filter(dag_run__run_id__in=at_work).values_list("ordinal", "dag_run__run_id"))
    running = sorted(run_ids)
    places = backfill.dag.max_active_runs if backfill.shares_dag_limit else backfill.max_active_runs
    if not (cleared and cleared.state == QUEUED) or len(running) < max(places or 1, 1) or running[0] <= ordinal:
        return job.typed_memory.room_note or ""
    tasks = Tasks(job.client).open_tasks(job.dag_id, [run_ids[number] for number in running])
    idle = [
        number
        for number in running
        if run_ids[number] in tasks and not any(each.state for each in tasks[run_ids[number]])
    ]
    if len(idle) < len(running):
        raise RetryLater(f"{backfill.dates_of([ordinal])} starts when a place is free. Watching that one comes free.")
    # The last in turn makes way, so that the others keep their order.
    date = backfill.dates_of(idle[-1:])
    job.typed_memory.room_note = f" {date} was waiting for it, and went back into the queue to free a place."
    job.before_write(f"Marking {date} queued, to free a place for {backfill.dates_of([ordinal])}.")
    job.client.mark(job.dag_id, run_ids[idle[-1]], QUEUED)
    return job.typed_memory.room_note or ""
