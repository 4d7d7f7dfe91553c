"""Pause, resume, cancel and stop of a backfill that Airflow runs. Each is safe to send again."""

from datetime import timedelta

from django.db.models import Max

from backfills import wording
from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.errors import PlainError
from backfills.models.action import ActionKind
from backfills.progress.outcomes import LOST
from backfills.progress.status import Status
from backfills.records import FAILED, RUNNING
from backfills.storage.bulk import Among
from scheduler.airflow.api.client import NativeBackfill
from scheduler.loops.act.job import Job, RetryLater

# On SQLite a backfill's runs appear one by one. When none has for this long, the creation is over.
QUIET_AFTER_CREATION = timedelta(seconds=5)


def current(job: Job) -> NativeBackfill:
    """Reads the job's native backfill from Airflow."""
    native = job.client.backfill(job.backfill.as_record().airflow_id)
    if native.created_at != job.backfill.created_at:
        raise PlainError("Airflow's database was reset, and this id now belongs to another backfill.")
    return native


def holds_runs(native: NativeBackfill) -> bool:
    """Whether Airflow leaves its runs queued, whoever clears them."""
    return native.is_paused or native.cap < 1


def pause_or_resume(job: Job) -> str:
    if job.backfill.is_followed:
        return _pause_or_resume_dag(job)
    if current(job).is_closed:
        raise PlainError("Airflow has closed this backfill, and no longer lets it be paused or resumed.")
    job.before_write()
    job.client.control_backfill(job.backfill.as_record().airflow_id, job.action.kind)
    return "Paused. Runs that had started go on." if job.action.kind == ActionKind.PAUSE else "Resumed."


def _pause_or_resume_dag(job: Job) -> str:
    job.before_write()
    job.client.set_dag_paused(job.dag_id, job.action.kind == ActionKind.PAUSE)
    if job.action.kind == ActionKind.PAUSE:
        return f"Paused DAG {job.dag_id}, and with it all its runs and its schedule. Tasks that had started go on."
    return f"Unpaused DAG {job.dag_id}."


def cancel(job: Job) -> str:
    native = current(job)
    if native.is_closed and not (native.is_paused and job.typed_memory.has_sent):
        raise PlainError("Airflow had already closed this backfill, and no longer lets it be cancelled.")
    if not native.is_closed:
        _require_created(job)
        job.require_writes()
        job.typed_memory.has_sent = True
        job.save()
        job.client.control_backfill(native.airflow_id, "cancel")
    return "Cancelled. Queued runs will not start; runs that had started go on."


def stop(job: Job) -> str:
    """Cancels it, and then marks its running runs failed, which kills their tasks."""
    if not (current(job).is_closed and job.backfill.status == Status.CANCELLING):
        cancel(job)
    at_work = [run.run_id for run in job.client.runs(job.dag_id, states=[RUNNING])]
    ours = job.backfill.runs.exclude(outcome__in=LOST).filter(Among("dag_run__run_id", at_work))
    for run_id in ours.order_by("ordinal").values_list("dag_run__run_id", flat=True):
        run = job.client.run(job.dag_id, run_id)  # One that has succeeded meanwhile must stay so.
        if run and run.state == RUNNING and run_id not in job.typed_memory.stopped:
            job.before_write()
            job.client.mark(job.dag_id, run_id, FAILED)
            job.typed_memory.stopped = [*job.typed_memory.stopped, run_id]
            job.save(f"Stopped {run_id}.")
    return f"Cancelled, and stopped {wording.count(len(job.typed_memory.stopped), 'running run')}."


def _require_created(job: Job) -> None:
    """Runs that are committed after a cancel stay queued for ever."""
    backfill = job.backfill
    if backfill.status == Status.EMPTY:
        raise PlainError("It has no runs and may still be being created, so it was not cancelled.")
    if backfill.read_error:
        if job.deployment.airflow_now() - backfill.created_at > LONGEST_CREATION:
            return
        raise RetryLater(f"It may still be being created, and its runs cannot be read. {backfill.read_error}")
    last = backfill.runs.exclude(queued_at=None).aggregate(time=Max("queued_at"))["time"] or backfill.created_at
    mirrored_at = job.deployment.mirrored_at
    is_quiet = mirrored_at and mirrored_at + job.deployment.clock_offset - last > QUIET_AFTER_CREATION
    if backfill.read_due or not backfill.total or not is_quiet:
        raise RetryLater("Waiting until Airflow has finished creating the runs: cancelling sooner would strand them.")
