"""Keeps wake-ups from piling up while workers are away or stuck. Dropping one is always safe."""

import logging
import threading
from contextlib import suppress
from typing import Any

from celery import Task
from celery.beat import Scheduler
from django.db import InterfaceError, OperationalError

logger = logging.getLogger(__name__)

LONGEST_QUEUE = 1000

_running: set[tuple[Any, ...]] = set()
_lock = threading.Lock()


class WakeUp(Task):  # type: ignore[type-arg]
    """A worker runs one of a kind at a time, so work that is stuck takes one thread and not all of them."""

    # Logged below in a line. Celery would add a traceback for each, every second.
    throws = (InterfaceError, OperationalError)

    def __call__(self, *arguments: Any) -> None:
        key = (self.name, *arguments)
        with _lock:
            if key in _running:
                return
            _running.add(key)
        try:
            super().__call__(*arguments)
        except self.throws as error:
            logger.warning("Our database broke off a step of %s: %s", self.name, str(error).partition("\n")[0])
            raise
        finally:
            _running.remove(key)


class Beat(Scheduler):
    """Adds no tick to a long queue. A message expires only when a worker takes it."""

    def apply_entry(self, entry: Any, producer: Any = None) -> None:
        # If the broker is away, sending is what reconnects.
        with suppress(*producer.connection.connection_errors, *producer.connection.channel_errors):
            if producer.channel.queue_declare(self.app.conf.task_default_queue).message_count >= LONGEST_QUEUE:
                return
        super().apply_entry(entry, producer)
