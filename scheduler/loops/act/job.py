"""What an action's handler works with. A handler may be run again from its start at any moment."""

from datetime import timedelta
from typing import Any

from django.utils import timezone

from backfills import admission
from backfills.errors import PlainError
from backfills.models import Action, Backfill, Deployment
from backfills.models.action_json import ActionMemory
from scheduler.airflow.api.client import Client, NativeBackfill
from scheduler.leases import Lease
from scheduler.loops.clearing import Clearer


class RetryLater(Exception):
    """Nothing more can be done yet. The handler is run again shortly."""


class NeedsAnswer(Exception):
    """Going on would be a guess, so a person must decide. `code` identifies the question, however it is worded."""

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class Job:
    """One turn at an action, with the lease on it and a client of its Airflow."""

    def __init__(self, action: Action, lease: Lease, client: Client) -> None:
        self.action, self.lease, self.client = action, lease, client
        self.deployment, self.dag_id, self.memory = action.deployment, action.dag.name, action.memory
        self.clearer = Clearer(client, self.dag_id)

    @property
    def backfill(self) -> Backfill:
        assert self.action.backfill is not None
        return self.action.backfill

    @property
    def typed_memory(self) -> ActionMemory:
        """The action's memory as it is now. What is assigned to it is stored by the next `save`."""
        return self.action.typed_memory

    def save(self, step: str = "", **memory: Any) -> None:
        """Store progress. Done before each write to Airflow, it also proves that we may still write.

        Keywords are stored as plain JSON, for programs that do not use `typed_memory`.
        """
        self.memory.update(memory)
        if step:
            self.action.add_step(step)
        with self.lease.transaction():
            self.action.store()

    def require_writes(self) -> None:
        """Check that the deployment may still be written to. Call it before noting a write as sent."""
        if refusal := Deployment.objects.get(pk=self.deployment.pk).write_refusal:
            raise PlainError(refusal)

    def before_write(self, step: str = "", **memory: Any) -> None:
        """Check that the deployment may still be written to, then store progress."""
        self.require_writes()
        self.save(step, **memory)

    def time_since(self, name: str) -> timedelta:
        """Returns the time since the first call with this name, or the first since its clock was reset."""
        now = timezone.now()
        return now - self.typed_memory.start_clock(name, now)

    def reset_clock(self, name: str) -> None:
        self.typed_memory.reset_clock(name)

    def require_consent(self, question: str, *, code: str = "") -> None:
        """Uses up a person's "go on" to the question with this code, or else stops the turn to ask it.

        A code is stored, so it must never change. A question that is given none serves as its own.
        """
        code = code or question
        consent, self.typed_memory.consent = self.typed_memory.consent, None
        if consent != code:
            raise NeedsAnswer(question, code=code)

    def idle_note(self, backfill: Backfill | None = None) -> str:
        """Returns an ending for a message, on why the runs that were sent will not start yet. Empty if they will."""
        return f" {admission.idle_note(self.action.dag, backfill)}".rstrip()

    def mirrored(self, native: NativeBackfill) -> Backfill | None:
        rows = self.deployment.backfills.filter(airflow_id=native.airflow_id, created_at=native.created_at)
        return rows.first()

    def name_of(self, native: NativeBackfill) -> str:
        """What a sentence calls a native backfill. It has no number until the mirror has met it."""
        backfill = self.mirrored(native)
        return f"backfill {backfill.number}" if backfill else "a new backfill"
