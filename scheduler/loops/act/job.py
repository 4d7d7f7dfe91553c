"""What an action's handler works with. A handler may be run again from its start at any moment."""

from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone

from backfills import admission
from backfills.errors import PlainError
from backfills.models import Action, Backfill, Deployment
from scheduler.airflow.api.client import Client, NativeBackfill
from scheduler.leases import Lease


class RetryLater(Exception):
    """Nothing more can be done yet. The handler is run again shortly."""


class NeedsAnswer(Exception):
    """Going on would be a guess, so a person must decide."""


class Job:
    def __init__(self, action: Action, lease: Lease, client: Client) -> None:
        self.action, self.lease, self.client = action, lease, client
        self.deployment, self.dag_id, self.memory = action.deployment, action.dag.name, action.memory

    @property
    def backfill(self) -> Backfill:
        assert self.action.backfill is not None
        return self.action.backfill

    def save(self, step: str = "", **memory: Any) -> None:
        """Store progress. Done before each write to Airflow, it also proves that we may still write."""
        self.memory.update(memory)
        if step:
            self.action.add_step(step)
        with self.lease.transaction():
            self.action.store()

    def before_write(self, step: str = "", **memory: Any) -> None:
        if refusal := Deployment.objects.get(pk=self.deployment.pk).write_refusal:
            raise PlainError(refusal)
        self.save(step, **memory)

    def time_since(self, name: str) -> timedelta:
        """Since the first call with this name."""
        since = self.memory.setdefault(f"since {name}", timezone.now().isoformat())
        return timezone.now() - datetime.fromisoformat(since)

    def reset_clock(self, name: str) -> None:
        self.memory.pop(f"since {name}", None)

    def require_consent(self, question: str) -> None:
        """Returns only once a person has answered "go on"."""
        if self.memory.pop("consent", "") != question:
            raise NeedsAnswer(question)

    def idle_note(self, backfill: Backfill | None = None) -> str:
        """To end a message with, if the runs that were sent will not start yet."""
        return f" {admission.idle_note(self.action.dag, backfill)}".rstrip()

    def mirrored(self, native: NativeBackfill) -> Backfill | None:
        rows = self.deployment.backfills.filter(airflow_id=native.airflow_id, created_at=native.created_at)
        return rows.first()
