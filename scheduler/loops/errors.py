"""The errors loop: reads the error line from the logs of failed tasks, for someone who is looking."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import ErrorSearch, TaskTry
from backfills.progress import failures
from scheduler import leases, polling
from scheduler.access import client_of
from scheduler.airflow.api.client import Client, dag_path
from scheduler.airflow.api.rest import ApiError

LOGS_PER_STEP = 25
AFTER_FAILURE = timedelta(minutes=1)


def _due(now: datetime) -> QuerySet[ErrorSearch]:
    return leases.due(ErrorSearch.objects.all(), now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def step(search_id: int) -> None:
    with leases.claim(_due(timezone.now()), search_id) as lease:
        if lease is None:
            return
        search = ErrorSearch.objects.select_related("backfill__dag", "backfill__deployment").get(pk=search_id)
        backfill = search.backfill
        tries = list(failures.unread_tries(backfill).select_related("dag_run")[:LOGS_PER_STEP])
        try:
            with client_of(backfill.deployment, settings.BACKFILLWATCH_API_BUDGET) as client:
                for each in tries:
                    TaskTry.objects.filter(pk=each.pk).update(error=_error_line(client, backfill.dag.name, each))
        except PlainError as error:
            lease.update(problem=str(error), due_at=timezone.now() + AFTER_FAILURE)
        else:
            if len(tries) < LOGS_PER_STEP:
                search.delete()
        backfill.mark_changed()


def _error_line(client: Client, dag_id: str, task_try: TaskTry) -> str:
    """A log that fails twice while the API answers is given up on, so that it holds up no other."""
    task = (dag_id, task_try.dag_run.run_id, task_try.task_id, task_try.map_index, task_try.try_number)
    for _ in range(2):
        try:
            return client.error_line(*task, region=task_try.region)
        except ApiError as error:
            if error.status in (401, 403, 429):  # These are about us, not about this log.
                raise
            client.find(dag_path(dag_id))
            reason = str(error)
    return f"Its log could not be read. {reason}"
