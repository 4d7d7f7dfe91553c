"""The act loop: store the intent, call Airflow, store the outcome. After a crash, look at Airflow first."""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta

from django.db.models import QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Action
from backfills.models.action import ActionKind, ActionState
from scheduler import leases, polling
from scheduler.access import client_of
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.act import controls, launch, mark_success, repair, retry
from scheduler.loops.act.job import Job, NeedsAnswer, RetryLater

logger = logging.getLogger(__name__)

HANDLERS: dict[str, Callable[[Job], str]] = {
    ActionKind.LAUNCH: launch.launch,
    ActionKind.MARK_SUCCESS: mark_success.mark_success,
    ActionKind.PAUSE: controls.pause_or_resume,
    ActionKind.RESUME: controls.pause_or_resume,
    ActionKind.CANCEL: controls.cancel,
    ActionKind.STOP: controls.stop,
    ActionKind.RETRY: retry.retry,
    ActionKind.REPAIR: repair.repair,
}
# After this long, what a person asked for may no longer be what they want.
LONGEST_OUTAGE = timedelta(minutes=10)
LONGEST_PAUSE = timedelta(seconds=10)


def _due(now: datetime) -> QuerySet[Action]:
    return leases.due(Action.objects.filter(finished_at=None), now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def step(action_id: int) -> None:
    """Claims an action, and takes it as far as it can go now."""
    with leases.claim(_due(timezone.now()), action_id) as lease:
        if lease is None:
            return
        action = Action.objects.select_related("deployment", "dag", "backfill").get(pk=action_id)
        try:
            with client_of(action.deployment) as client:
                client.api.person = action.created_by
                _advance(Job(action, lease, client))
        except leases.INTERRUPTIONS:
            raise
        except PlainError as error:
            action.finish(ActionState.FAILED, str(error))
        except Exception as error:
            logger.exception("%s failed.", action)
            _ask(action, f"It broke off with {type(error).__name__}; the worker's log has more. Try again?")
        action.typed_memory.consent = None
        with lease.transaction():
            action.store()


def _advance(job: Job) -> None:
    action = job.action
    try:
        if action.deployment.write_refusal:
            raise PlainError(action.deployment.write_refusal)
        action.finish(ActionState.DONE, HANDLERS[action.kind](job))
    except RetryLater as wait:
        job.reset_clock("outage")
        _come_back(action, str(wait))
    except NeedsAnswer as question:
        _ask(action, str(question), question.code)
    except ApiError as error:
        if not error.is_transient:
            raise
        if job.time_since("outage") < LONGEST_OUTAGE:
            _come_back(action, f"{error} Trying again.")
        else:
            job.reset_clock("outage")
            _ask(action, f"{error} Keep trying?")


def _come_back(action: Action, message: str) -> None:
    """The longer an action has taken, the less often it looks."""
    now = timezone.now()
    action.message, action.due_at = message, now + min((now - action.created_at) / 30, LONGEST_PAUSE)


def _ask(action: Action, question: str, code: str | None = None) -> None:
    action.typed_memory.question = code
    action.state, action.message, action.due_at = ActionState.ASKING.value, question, None
