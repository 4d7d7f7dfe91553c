"""Gives each date of a task selection that has no run an empty one, in which the chosen tasks can then be cleared.

No call creates a run with only some tasks. So the DAG is paused, and each run is triggered and marked failed, which
skips all its tasks. The DAG stays paused while any is queued, so a crash at any point starts no task.
"""

from backfills import wording
from backfills.errors import PlainError
from backfills.models import Plan
from backfills.planning.facts import ExistingRun, Period, Step
from backfills.planning.selection_checks import EMPTY_RUNS_PER_PAUSE
from backfills.progress import reruns
from backfills.records import FAILED, UNFINISHED, own_run_id
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.act import pausing
from scheduler.loops.act.job import Job, RetryLater


def run_id_for(plan: Plan, period: Period) -> str:
    return own_run_id(f"plan{plan.pk}", plan.created_at, period.date)


def has_begun(job: Job) -> bool:
    return job.typed_memory.was_paused is not None or bool(job.typed_memory.emptied)


def make(job: Job, plan: Plan) -> None:
    """Returns once every such date has its run. Between batches the DAG's schedule gets its turn."""
    periods = [run.period for run in plan.runs if run.step == Step.CREATE and not run.only] if plan.tasks.roles else []
    batch = periods[job.typed_memory.emptied :][:EMPTY_RUNS_PER_PAUSE]
    if batch and job.typed_memory.was_paused is None:
        job.typed_memory.was_paused = job.client.is_dag_paused(job.dag_id)
        job.save()
    for period in batch:
        _make_one(job, plan, period)
        job.typed_memory.emptied += 1
        job.save()
    if job.typed_memory.was_paused is not None:
        pausing.restore(job)
        job.typed_memory.was_paused = None
        job.save(f"{wording.count(job.typed_memory.emptied, 'date')} with no run got an empty one.")
    if (left := len(periods) - job.typed_memory.emptied) > 0:
        raise RetryLater(f"Making empty runs for the dates that have none: {left:,} to go.")


def _make_one(job: Job, plan: Plan, period: Period) -> None:
    run_id = run_id_for(plan, period)
    pausing.keep_paused(job, f"unpausing it would run every task of {run_id}, unless that run is marked failed first.")
    job.before_write()
    run = _trigger(job, run_id, period, plan)
    if run and run.state in UNFINISHED:
        run = job.client.mark(job.dag_id, run_id, FAILED)
    if run and run.state in UNFINISHED:
        # Airflow leaves the run open for its teardowns.
        tasks = job.clearer.tasks_of(run)
        for task_id, map_index in sorted(reruns.unfinished(tasks)):
            job.client.skip_task(job.dag_id, run_id, task_id, map_index)
        run = job.client.mark(job.dag_id, run_id, FAILED)
    if run and run.state in UNFINISHED:
        raise PlainError(f"Airflow would not mark {run_id} failed, so nothing was launched.")
    if run and run.start_date:
        job.typed_memory.if_it_fails = f"Look at which of its tasks ran, and at whether {job.dag_id} is paused."
        raise PlainError(f"Someone unpaused the DAG while {run_id} was queued, so it started. Nothing was launched.")


def _trigger(job: Job, run_id: str, period: Period, plan: Plan) -> ExistingRun | None:
    """None if another run has taken the date."""
    try:
        return job.client.trigger(job.dag_id, run_id, period, plan.request.conf)
    except ApiError as error:
        if error.is_transient:
            raise
        run = job.client.run(job.dag_id, run_id)
        if run is None and error.status != 409:
            pausing.restore(job)
            raise
        return run
