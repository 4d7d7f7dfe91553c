"""Work is claimed by a conditional UPDATE, for a limited time. A holder that lost its lease cannot commit."""

import logging
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from django.db import DatabaseError, connection, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from backfills.models.leased import Leased

logger = logging.getLogger(__name__)

Work = TypeVar("Work", bound=Leased)

# Short, so that a killed worker's work is soon taken up; a living holder keeps renewing it.
TERM = timedelta(seconds=20)


class LeaseLost(Exception):
    pass


def unclaimed(rows: QuerySet[Work]) -> QuerySet[Work]:
    return rows.filter(Q(leased_until=None) | Q(leased_until__lt=timezone.now()))


def due(rows: QuerySet[Work]) -> QuerySet[Work]:
    return unclaimed(rows).filter(due_at__lte=timezone.now())


class Lease:
    def __init__(self, row: QuerySet[Any]) -> None:
        self._row = row

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Renewing first locks the row, so the lease cannot change hands before the commit."""
        with transaction.atomic():
            self.update()
            yield

    def update(self, **values: Any) -> None:
        """Write fields of the leased row, and renew the lease."""
        if not self._row.update(leased_until=timezone.now() + TERM, **values):
            raise LeaseLost

    def _keep_alive(self, finished: threading.Event) -> None:
        try:
            while not finished.wait(TERM.total_seconds() / 4):
                self.update()
        except LeaseLost:
            pass  # The holder finds out at its next write.
        except DatabaseError as error:
            logger.warning("Could not renew a lease: %s", error)
        finally:
            connection.close()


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
        renewer.join()
        row.update(lease_token=None, leased_until=None)
