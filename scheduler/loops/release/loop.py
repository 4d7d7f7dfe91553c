"""The release loop: starts an ordered backfill's runs one by one. docs/ordered.md has its guarantees."""

import logging
import time
from datetime import datetime, timedelta

from celery.worker import state as worker
from django.db.models import Q, QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Action, Backfill, BackfillRun
from scheduler import leases, polling, pool
from scheduler.access import client_of
from scheduler.loops.release.releaser import Releaser

logger = logging.getLogger(__name__)

# While runs come and go quickly a worker stays with the backfill: waiting for the next tick would add a
# second to every run. The pause between looks grows with the time since anything last changed.
SHORTEST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5.0
PAUSE_PER_QUIET_SECOND = 0.02
LONGEST_STAY_SECONDS = 300
AFTER_FAILURE = timedelta(seconds=3)
WHILE_HELD, LONGEST_REST = timedelta(seconds=3), timedelta(minutes=1)


def _due(now: datetime) -> QuerySet[Backfill]:
    """A waiting action or recheck makes it due by itself, so no wake-up can be lost."""
    wanted = Q(pk__in=Action.objects.filter(finished_at=None, plan=None, finding=None).values("backfill"))
    wanted |= Q(pk__in=BackfillRun.objects.filter(recheck_due=True).values("backfill"), release_error="")
    return leases.unclaimed(Backfill.objects.filter(Q(due_at__lte=now) | wanted, is_ordered=True), now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def step(backfill_id: int, *, stay: bool = False) -> None:
    """Claim the backfill, and only then choose its next run."""
    with leases.claim(_due(timezone.now()), backfill_id) as lease:
        if lease is None:
            return
        releaser = Releaser(backfill_id, lease)
        error = ""
        try:
            pause = _work(releaser, stay)
        except leases.INTERRUPTIONS:
            raise
        except PlainError as failure:
            error, pause = str(failure), AFTER_FAILURE
        except Exception as failure:
            logger.exception("Releasing %s failed.", releaser.backfill)
            error, pause = (
                f"Releasing failed with {type(failure).__name__}; the worker's log has more.",
                AFTER_FAILURE,
            )
        releaser.reload()
        if error != releaser.backfill.release_error:
            releaser.backfill.release_error = error
            releaser.backfill.mark_changed()
        releaser.sum_up()
        is_over = releaser.backfill.completed_at and not error
        lease.update(release_error=error, due_at=None if is_over else timezone.now() + pause)


def _work(releaser: Releaser, stay: bool) -> timedelta:
    """Returns how long to leave the backfill alone."""
    deadline = time.monotonic() + LONGEST_STAY_SECONDS
    releaser.obey()
    if releaser.has_nothing_to_ask():
        return timedelta()
    with client_of(releaser.backfill.deployment) as client:
        while True:
            releaser.advance(client)
            quiet = releaser.quiet_for().total_seconds()
            pause = min(max(quiet * PAUSE_PER_QUIET_SECOND, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
            backfill = releaser.backfill
            must_leave = not stay or time.monotonic() > deadline or worker.should_stop is not None
            if releaser.is_at_rest():
                return _rest(backfill)
            if must_leave or pause >= 1 or backfill.completed_at or backfill.release_error:
                return timedelta(seconds=pause)
            releaser.sum_up(unless_recent=True)
            pool.give_back()
            time.sleep(pause)


def _rest(backfill: Backfill) -> timedelta:
    """A control wakes it, and so does a date that it waits for."""
    until = backfill.hold and backfill.hold.until
    return min(until - backfill.deployment.airflow_now(), LONGEST_REST) if until else WHILE_HELD
