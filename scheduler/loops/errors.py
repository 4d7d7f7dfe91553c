"""The errors loop: reads the error line from the logs of failed tasks, for someone who is looking."""

from datetime import timedelta

from django.utils import timezone

from backfills import failures
from backfills.errors import PlainError
from backfills.models import ErrorSearch, TaskTry
from scheduler import leases
from scheduler.access import client_of

LOGS_PER_STEP = 25
AFTER_FAILURE = timedelta(minutes=1)


def due_ids() -> list[int]:
    return list(leases.due(ErrorSearch.objects.all()).values_list("pk", flat=True))


def step(search_id: int) -> None:
    with leases.claim(leases.due(ErrorSearch.objects.all()), search_id) as lease:
        if lease is None:
            return
        search = ErrorSearch.objects.select_related("backfill__dag", "backfill__deployment").get(pk=search_id)
        backfill = search.backfill
        tries = list(failures.unread_tries(backfill).select_related("dag_run")[:LOGS_PER_STEP])
        try:
            with client_of(backfill.deployment) as client:
                for each in tries:
                    task = (each.dag_run.run_id, each.task_id, each.map_index, each.try_number)
                    TaskTry.objects.filter(pk=each.pk).update(error=client.error_line(backfill.dag.name, *task))
        except PlainError as error:
            lease.update(problem=str(error), due_at=timezone.now() + AFTER_FAILURE)
        else:
            if len(tries) < LOGS_PER_STEP:
                search.delete()
        backfill.touch()
