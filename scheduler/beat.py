"""The tick that starts every step. It needs neither our database nor the loops, which keeps beat's process small."""

from contextlib import suppress
from typing import Any

from celery.beat import Scheduler

TICK_SECONDS = 1
WAKE_UP_EXPIRES_SECONDS = 10
LONGEST_QUEUE = 1000
SCHEDULE = {"tick": {"task": "tick", "schedule": TICK_SECONDS, "options": {"expires": WAKE_UP_EXPIRES_SECONDS}}}


class Beat(Scheduler):
    """Celery's scheduler, which sends the tick.

    Adds no tick to a long queue. A message expires only when a worker takes it.
    """

    def adjust(self, n: Any, drift: float = 0) -> Any:
        """The time to sleep, unchanged.

        Celery would wake 10 ms early and spin until the tick is due, which costs 1% of a core.
        """
        return n

    def apply_entry(self, entry: Any, producer: Any = None) -> None:
        # If the broker is away, sending is what reconnects.
        with suppress(*producer.connection.connection_errors, *producer.connection.channel_errors):
            if producer.channel.queue_declare(self.app.conf.task_default_queue).message_count >= LONGEST_QUEUE:
                return
        super().apply_entry(entry, producer)
