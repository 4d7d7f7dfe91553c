"""Keeps wake-ups from piling up behind work that is stuck. Dropping one is always safe."""

import logging
import threading
from typing import Any

from celery import Task
from django.db import InterfaceError, OperationalError

logger = logging.getLogger(__name__)

_running: set[tuple[Any, ...]] = set()
_lock = threading.Lock()


class WakeUp(Task):  # type: ignore[type-arg]
    """The base of our Celery tasks.

    A worker runs one of a kind at a time, so work that is stuck takes one thread and not all of them.
    """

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
