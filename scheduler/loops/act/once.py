"""The two calls that must never be repeated on a guess: creating a backfill, and clearing a run."""

from collections.abc import Callable
from datetime import timedelta

from backfills.models import Backfill
from backfills.models.action_json import Creation
from scheduler.airflow.api.client import CreateBackfill, NativeBackfill
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.act.job import Job, RetryLater

# Airflow lists the dates before it commits the backfill, which takes long for a long range.
CREATE_SETTLES_IN = timedelta(minutes=3)
CLEAR_SETTLES_IN = timedelta(minutes=1)


def has_sent(job: Job, name: str) -> bool:
    """Whether the creation of this name has been sent, and so may have landed."""
    return job.typed_memory.creation(name) is not None


def has_ended(job: Job, name: str) -> bool:
    """Whether Airflow is known to have finished with the creation of this name."""
    creation = job.typed_memory.creation(name)
    return creation is not None and creation.has_ended


def create_backfill(job: Job, name: str, order: CreateBackfill) -> NativeBackfill:
    """Creates a backfill, or finds the one that an earlier turn created.

    `name` tells this creation from any other of the same action.
    """
    attempt = job.typed_memory.creation(name)
    if attempt and attempt.id is not None:
        return job.client.backfill(attempt.id)
    existing = job.client.backfills(job.dag_id)
    if attempt:
        wanted = (order.first, order.last, order.reprocess, order.cap)
        for each in existing:
            if each.airflow_id > attempt.newest_before and (each.first, each.last, each.reprocess, each.cap) == wanted:
                _note(job, each, "Found the backfill in Airflow, and adopted it.", name, attempt)
                return each
        if job.time_since(name) < CREATE_SETTLES_IN:
            raise RetryLater("The answer to the request was lost. Looking for the backfill in Airflow.")
        job.require_consent(
            "The answer to the request was lost, and no such backfill has appeared in Airflow. Send it again?",
            code="create_again",
        )

    job.reset_clock(name)
    attempt = Creation(newest_before=max((each.airflow_id for each in existing), default=0))
    job.action.message = "Airflow is creating the runs. That can take a second for every 50."
    job.require_writes()
    job.typed_memory.note_creation(name, attempt)
    job.save("Asked Airflow to create the backfill.")
    try:
        created = job.client.create_backfill(order)
    except ApiError as error:
        if error.had_no_effect:
            job.typed_memory.forget_creation(name)
            raise
        # Only Airflow's own 500 proves that it has stopped creating; a gateway's timeout does not.
        answered = Creation(newest_before=attempt.newest_before, has_ended=error.status in (500, 503))
        job.typed_memory.note_creation(name, answered)
        job.save(str(error))
        raise RetryLater("The answer to the request was lost. Looking for the backfill in Airflow.") from None
    _note(job, created, "Airflow created the backfill.", name, Creation(has_ended=True))
    return created


def _note(job: Job, native: NativeBackfill, step: str, name: str, attempt: Creation) -> None:
    """Remember a backfill as this action's. If the mirror has not met it yet, its first summary finds the person."""
    memory = job.typed_memory
    memory.created = [*memory.created, native.airflow_id]
    memory.note_creation(name, attempt.model_copy(update={"id": native.airflow_id}))
    with job.lease.transaction():
        job.save(step)
        if backfill := job.mirrored(native):
            Backfill.objects.filter(pk=backfill.pk).update(launched_by=job.action.created_by)
            backfill.mark_changed()


def clear(job: Job, what: str, marker: str, send: Callable[[], object]) -> None:
    """Clears with `send`. Call `clear_has_landed` first.

    `what` names the run or task, and ties a consent to it. `marker` is something that a clear changes.
    """
    if job.typed_memory.clearing is not None:
        if job.time_since("clearing") < CLEAR_SETTLES_IN:
            raise RetryLater(f"The answer to clearing {what} was lost. Watching whether it landed.")
        job.require_consent(
            f"The answer to clearing {what} was lost, and it has not moved. Clear it again?", code=f"clear_again:{what}"
        )
    job.reset_clock("clearing")
    job.require_writes()
    job.typed_memory.clearing = marker
    job.save()
    try:
        send()
    except ApiError as error:
        if error.had_no_effect:
            job.typed_memory.clearing = None
        raise
    job.typed_memory.clearing = None


def clear_has_landed(job: Job, marker: str) -> bool:
    """Whether a clear whose answer was lost has taken effect."""
    if job.typed_memory.clearing not in (None, marker):
        job.typed_memory.clearing = None
        return True
    return False
