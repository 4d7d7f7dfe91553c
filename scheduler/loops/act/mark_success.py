"""Marks a range successful without running it.

The runs come from a native backfill, because catch-up goes on from the newest scheduled or backfilled date;
it would have to step over triggered runs one by one, and stalls if there are many. The DAG stays paused from
before the runs exist until none is queued, so a crash at any point starts no task.
"""

from datetime import datetime, timedelta

from backfills import wording
from backfills.errors import PlainError
from backfills.models import Plan
from backfills.planning.facts import DagFacts, ExistingRun, Step
from backfills.records import QUEUED, SUCCESS
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.act import launch, once, pausing
from scheduler.loops.act.job import Job, RetryLater

RUNS_BETWEEN_CHECKS = 50
LONGEST_WAIT_FOR_PARSE = timedelta(minutes=15)


def mark_success(job: Job) -> str:
    plan = launch.plan_of(job)
    if ending := launch.pass_on(job, plan):
        return ending
    if job.typed_memory.was_paused is None:
        launch.require_unchanged(job, plan)
        job.typed_memory.was_paused = _dag(job).is_paused
        job.save()
    if not job.typed_memory.is_safe_to_unpause:
        try:
            _mark_while_paused(job, plan)
        except PlainError as error:
            if not (isinstance(error, ApiError) and error.is_transient) and not once.has_sent(job, launch.CREATION):
                pausing.restore(job)
            raise
        job.typed_memory.is_safe_to_unpause = True
        job.save()
    pausing.restore(job)
    if started := [run.run_id for run in _planned_runs(job, plan) if run.start_date]:
        raise PlainError(
            f"Someone unpaused the DAG meanwhile, so these ran instead of being marked: {wording.names(started)}."
        )
    still = f" DAG {job.dag_id} is still paused, as it was." if job.typed_memory.was_paused else ""
    return f"Marked {wording.count(plan.runs_to_do, 'run')} successful; no task ran.{still}"


def _mark_while_paused(job: Job, plan: Plan) -> None:
    _keep_paused(job)
    native = once.create_backfill(job, launch.CREATION, launch.native_order(plan))
    queued = _planned_runs(job, plan, QUEUED)
    # A second lock, in case someone unpauses the DAG. It comes off before the last mark, since a backfill
    # that is closed while paused would never start a run that someone clears later.
    if queued and not native.is_paused:
        _control(job, native.airflow_id, "pause")
    for done, run in enumerate(queued):
        if done % RUNS_BETWEEN_CHECKS == 0:
            _keep_paused(job)
            job.action.message = f"Marking runs: {len(queued) - done:,} left."
            job.before_write()
        if run is queued[-1]:
            _keep_paused(job)
            _control(job, native.airflow_id, "resume")
        job.client.mark(job.dag_id, run.run_id, SUCCESS)
        job.client.sign(job.dag_id, run, "Marked successful")
    if queued:
        job.save(f"Marked {wording.count(len(queued), 'run')} successful.")

    backfill = launch.create_native(job, plan)
    if _planned_runs(job, plan, QUEUED):
        raise RetryLater("Some runs are still queued.")
    dag, last = _dag(job), max(_dates(plan))
    if dag.catchup and dag.next_date and dag.next_date <= last:
        if job.time_since("marking") > LONGEST_WAIT_FOR_PARSE:
            job.require_consent(
                "The DAG's next run has not moved past the range. Is the DAG processor running? Keep waiting?",
                code="keep_waiting_for_parse",
            )
            job.reset_clock("marking")
        raise RetryLater(
            f"The runs of backfill {backfill.number} are marked. Waiting for Airflow to parse the DAG again."
        )


def _dates(plan: Plan) -> set[datetime]:
    return {run.period.date for run in plan.runs if run.step != Step.SKIP}


def _planned_runs(job: Job, plan: Plan, *states: str) -> list[ExistingRun]:
    dates = _dates(plan)
    runs = job.client.runs(job.dag_id, min(dates), max(dates), states)
    return [run for run in runs if run.logical_date in dates and run.run_type == "backfill"]


def _keep_paused(job: Job) -> None:
    pausing.keep_paused(job, "unpausing it runs any date that is not marked.")


def _control(job: Job, backfill_id: int, verb: str) -> None:
    job.before_write()
    try:
        job.client.control_backfill(backfill_id, verb)
    except ApiError as error:
        if error.status != 409:  # Closed early. The paused DAG still holds its runs.
            raise


def _dag(job: Job) -> DagFacts:
    if dag := job.client.dag(job.dag_id):
        return dag
    raise PlainError(f"Airflow no longer has DAG {job.dag_id}.")
