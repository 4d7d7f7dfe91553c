"""Work is claimed by a conditional UPDATE, for a limited time. A holder that lost its lease cannot commit."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, TypeVar

from django.db import InterfaceError, OperationalError, connection, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from backfills.models import Deployment
from backfills.models.leased import Leased
from scheduler import pool

logger = logging.getLogger(__name__)

Work = TypeVar("Work", bound=Leased)

# Short, so that a killed worker's work is soon taken up; a living holder keeps renewing it.
TERM = timedelta(seconds=20)


class LeaseLost(Exception):
    pass


DATABASE_TROUBLE = (InterfaceError, OperationalError)
# These say nothing about the work, so no loop may store them as its outcome. It is taken up again, as after a crash.
INTERRUPTIONS = (LeaseLost, *DATABASE_TROUBLE)


def unclaimed(rows: QuerySet[Work], now: datetime | None = None) -> QuerySet[Work]:
    return rows.filter(Q(leased_until=None) | Q(leased_until__lt=now or timezone.now()))


def due(rows: QuerySet[Work], now: datetime | None = None) -> QuerySet[Work]:
    return unclaimed(rows, now).filter(due_at__lte=now or timezone.now())


class Lease:
    def __init__(self, row: QuerySet[Any]) -> None:
        self._row = row

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction that only the lease's holder can commit.

        Renewing first locks the row, so the lease cannot change hands before the commit.
        """
        with transaction.atomic():
            self._lock_deployment()
            self.update()
            yield

    def _lock_deployment(self) -> None:
        """The mirror locks its deployment and then backfills. Locking them the other way round would deadlock."""
        if connection.features.has_select_for_update and hasattr(self._row.model, "deployment"):
            deployment = Deployment.objects.filter(pk__in=self._row.values("deployment"))
            list(deployment.select_for_update(no_key=True).values("pk"))

    def update(self, **values: Any) -> None:
        """Write fields of the leased row, and renew the lease."""
        if not _patiently(lambda: self._row.update(leased_until=timezone.now() + TERM, **values)):
            raise LeaseLost

    def _keep_alive(self, finished: threading.Event) -> None:
        while not finished.wait(TERM.total_seconds() / 4):
            try:
                self._row.update(leased_until=timezone.now() + TERM)  # If it is lost, the holder finds out.
            except DATABASE_TROUBLE as error:
                logger.warning("Could not renew a lease: %s", str(error).partition("\n")[0])
            finally:
                connection.close()


def _patiently(write: Callable[[], int]) -> int:
    """Waits out a restart of our database, so that what was done meanwhile, such as sending a mail, is done once."""
    deadline = time.monotonic() + TERM.total_seconds()
    while True:
        try:
            return write()
        except DATABASE_TROUBLE:
            if connection.in_atomic_block or time.monotonic() > deadline:
                raise
            connection.close()
            time.sleep(0.2)


@contextmanager
def claim(rows: QuerySet[Work], pk: int) -> Iterator[Lease | None]:
    """The lease on row `pk`, or None if it is not among `rows` or someone else holds it."""
    token = uuid.uuid4()
    if not unclaimed(rows).filter(pk=pk).update(lease_token=token, leased_until=timezone.now() + TERM):
        yield None
        return
    row = rows.model._default_manager.filter(pk=pk, lease_token=token)
    lease, finished = Lease(row), threading.Event()
    renewer = threading.Thread(target=lease._keep_alive, args=[finished], daemon=True)
    renewer.start()
    try:
        yield lease
    except LeaseLost:
        logger.info("Lost the lease on %s %s; its new holder carries on.", rows.model.__name__, pk)
    finally:
        finished.set()
        _patiently(lambda: row.update(lease_token=None, leased_until=None))
        pool.give_back()  # The renewer may be waiting for one.
        renewer.join()
