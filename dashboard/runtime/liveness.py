"""Whether the loops are alive. A tick that ends proves beat, the broker, a worker and the database at once."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db import DatabaseError, connection, transaction
from django.db.models import F, Value
from django.db.models.functions import Coalesce
from django.utils import timezone

from backfills import wording
from dashboard.models import Pulse
from dashboard.runtime import disk
from scheduler.leases import DATABASE_TROUBLE

TICK = "tick"
START = "start"
DISK_FULL = "disk full"
NOTED_EVERY_SECONDS = 5
DEAD_AFTER = timedelta(seconds=30)
START_ALLOWANCE = timedelta(seconds=60)

_noted: dict[str, float] = {}


@dataclass(frozen=True)
class LoopStatus:
    ticked_at: datetime | None
    problem: str
    is_starting: bool
    is_ticking: bool = False
    is_disk_full: bool = False


def note_start() -> None:
    """Record that `up` is starting. Keeps the banner away while the worker and beat come up."""
    Pulse.objects.update_or_create(task=START, defaults={"at": timezone.now()})


def after_task(sender: Any, state: str | None = None, args: Sequence[object] = (), **details: Any) -> None:
    """Record that a tick has ended, or that a task has crashed.

    Receives Celery's task_postrun. Only a tick's success counts: another task also succeeds if it finds no work.
    """
    has_failed, clock = state == "FAILURE", time.monotonic()
    if not has_failed and sender.name != TICK:
        return
    task = " ".join(map(str, [sender.name, *args]))
    if isinstance(error := details.get("retval"), DatabaseError) and disk.problem(error):
        task = DISK_FULL
    last = _noted.get(task)
    if last is None or clock - last >= NOTED_EVERY_SECONDS:
        _noted[task] = clock
        with suppress(*DATABASE_TROUBLE):  # The task has logged it.
            note(task, timezone.now(), has_failed=has_failed)


def note(task: str, now: datetime, *, has_failed: bool = False) -> None:
    # After a quiet spell, a crash starts a new streak: two crashes a day apart are no dead loop.
    recent = Pulse.objects.filter(task=task, at__gte=now - DEAD_AFTER)
    if not recent.update(at=now, failing_since=Coalesce("failing_since", Value(now)) if has_failed else None):
        Pulse.objects.update_or_create(task=task, defaults={"at": now, "failing_since": now if has_failed else None})
        Pulse.objects.filter(at__lt=now - timedelta(days=1)).exclude(task=TICK).delete()


def loops(now: datetime) -> LoopStatus:
    statuses = {status.task: status for status in Pulse.objects.order_by("task")}
    tick, start = statuses.get(TICK), statuses.get(START)
    is_ticking = tick is not None and now - tick.at <= DEAD_AFTER
    if full := disk.problem() or _full_database(
        statuses.get(DISK_FULL), now, has_stopped=bool(tick) and not is_ticking
    ):
        return LoopStatus(tick.at if tick else None, full, is_starting=False, is_ticking=is_ticking, is_disk_full=True)
    if tick is None or not is_ticking:
        since = f"for {wording.duration(now - tick.at)}" if tick else "yet"
        is_starting = start is not None and now - start.at < START_ALLOWANCE and (tick is None or tick.at < start.at)
        return LoopStatus(tick.at if tick else None, f"No worker has answered beat {since}.", is_starting)
    crashing = [
        status.task
        for status in statuses.values()
        if status.failing_since and status.at - status.failing_since > DEAD_AFTER > now - status.at
    ]
    problem = f"The task {wording.names(crashing)} keeps crashing; the worker's log says why." if crashing else ""
    return LoopStatus(tick.at, problem, is_starting=False, is_ticking=True)


def _full_database(noted: Pulse | None, now: datetime, *, has_stopped: bool) -> str:
    """A database on another disk shows that it is full only by refusing a write, perhaps even the note of that."""
    if noted and now - noted.at < DEAD_AFTER:
        return disk.DATABASE_IS_FULL
    if has_stopped and connection.vendor != "sqlite":
        try:
            with transaction.atomic():
                Pulse.objects.filter(task=TICK).update(at=F("at"))
        except DatabaseError as error:
            return disk.problem(error)
    return ""
