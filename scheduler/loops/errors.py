"""The errors loop: reads the logs of failed tasks, and answers the other inquiries on a backfill's tasks."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Backfill, Deployment, ErrorSearch, Inquiry, TaskTry
from backfills.models.inquiry import Answer
from backfills.progress import failures
from backfills.progress.outcomes import Outcome
from scheduler import leases, polling
from scheduler.access import client_of
from scheduler.airflow.api import logs
from scheduler.airflow.api.calls import dag_path
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError

LOGS_PER_STEP = 25
AFTER_FAILURE = ErrorSearch.AFTER_FAILURE
# A worker reports a failure first, and may upload the log a little later.
LOG_COMPLETE_WITHIN, LOOK_AGAIN_AFTER = timedelta(seconds=20), timedelta(seconds=5)


def _due(now: datetime) -> QuerySet[ErrorSearch]:
    return leases.due(ErrorSearch.objects.all(), now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def catch_up(deployment: Deployment) -> bool:
    """Do what is due for one deployment now, as the running loops would. True if anything was answered."""
    due, has_answers = ErrorSearch.objects.filter(backfill__deployment=deployment), False
    while search := leases.due(due, timezone.now()).first():
        step(search.pk)
        if due.filter(pk=search.pk).exclude(problem="").exists():
            break
        has_answers = True
    return has_answers


def step(search_id: int) -> None:
    with leases.claim(_due(timezone.now()), search_id) as lease:
        if lease is None:
            return
        search = ErrorSearch.objects.select_related("backfill__dag", "backfill__deployment").get(pk=search_id)
        backfill = search.backfill
        try:
            with client_of(backfill.deployment, settings.BACKFILLWATCH_API_BUDGET) as client:
                for inquiry in _due_inquiries(backfill)[:LOGS_PER_STEP]:
                    _answer(client, backfill, inquiry)
                tries = list(failures.unread_tries(backfill).select_related("dag_run")[:LOGS_PER_STEP])
                is_read = [_read_error(client, backfill, each) for each in tries]
        except PlainError as error:
            # Asking for ever what this user may not see would only load Airflow.
            is_refused = isinstance(error, ApiError) and error.status in (401, 403)
            lease.update(problem=str(error), due_at=None if is_refused else timezone.now() + AFTER_FAILURE)
        else:
            lease.update(problem="", due_at=timezone.now() + (timedelta() if all(is_read) else LOOK_AGAIN_AFTER))
            with lease.transaction():
                if not (failures.unread_tries(backfill).exists() or _due_inquiries(backfill).exists()):
                    search.delete()
        backfill.mark_changed()


def _due_inquiries(backfill: Backfill) -> QuerySet[Inquiry]:
    return backfill.inquiries.filter(is_due=True).select_related("dag_run").order_by("-pk")


def _answer(client: Client, backfill: Backfill, inquiry: Inquiry) -> None:
    if inquiry.topic == Inquiry.Topic.LOG:
        answer = _log_answer(*_log(client, backfill, inquiry))
    else:
        task = (backfill.dag.name, inquiry.dag_run.run_id, inquiry.task_id, inquiry.map_index)
        lines, problem = _patiently(client, backfill, partial(client.unmet_dependencies, *task))
        answer = Answer(lines=lines or [], problem=problem)
    Inquiry.objects.filter(pk=inquiry.pk).update(**_answered(answer))


def _read_error(client: Client, backfill: Backfill, task_try: TaskTry) -> bool:
    """Store a failed try's error line and the end of its log. False if the log is to be read again shortly."""
    lines, problem = _log(client, backfill, task_try)
    error = problem or logs.error_line(lines or ())
    is_fresh = task_try.end_date and backfill.deployment.airflow_now() - task_try.end_date < LOG_COMPLETE_WITHIN
    if is_fresh and error in (logs.GONE, logs.NO_ERROR):
        return False
    question = {name: getattr(task_try, name) for name in ("dag_run", "task_id", "map_index", "region", "try_number")}
    backfill.inquiries.update_or_create(
        defaults=_answered(_log_answer(lines, problem)), topic=Inquiry.Topic.LOG, **question
    )
    TaskTry.objects.filter(pk=task_try.pk).update(error=error)
    # A hidden failure's finding quotes the error.
    backfill.runs.filter(dag_run=task_try.dag_run, outcome=Outcome.SUCCESS).update(tasks_due=True)
    return True


def _log(client: Client, backfill: Backfill, of: TaskTry | Inquiry) -> tuple[list[str] | None, str]:
    """The lines of a try's log, or else why there are none."""
    task = (backfill.dag.name, of.dag_run.run_id, of.task_id, of.map_index, of.try_number, of.region)
    lines, problem = _patiently(client, backfill, partial(client.log, *task))
    return lines, f"Its log could not be read. {problem}" if problem else logs.GONE if lines is None else ""


def _log_answer(lines: list[str] | None, problem: str) -> Answer:
    dag_id, dates = logs.awaited(lines or ()) or ("", ())
    return Answer(lines=logs.ending(lines or ()), problem=problem, awaited_dag=dag_id, awaited_dates=list(dates))


def _answered(answer: Answer) -> dict[str, object]:
    return {"is_due": False, "answered_at": timezone.now(), "stored_answer": answer.to_stored()}


def _patiently(client: Client, backfill: Backfill, ask: Callable[[], list[str] | None]) -> tuple[list[str] | None, str]:
    """An answer, or why there is none. What fails twice while the API answers is given up on, to hold up no other."""
    for _ in range(2):
        try:
            return ask(), ""
        except ApiError as error:
            if error.status in (401, 403, 429):  # These are about us, not about this task.
                raise
            client.find(dag_path(backfill.dag.name))
            reason = str(error)
    return None, reason
