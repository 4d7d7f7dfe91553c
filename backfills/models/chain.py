from collections import Counter
from datetime import datetime
from functools import cached_property
from typing import Self

from django.db import models
from django.utils import timezone

from backfills.hiding import screen
from backfills.linking.reach import Triggered
from backfills.models.backfill import Backfill
from backfills.models.backfill_run import BackfillRun
from backfills.models.deployment import Deployment
from backfills.models.leased import Leased
from backfills.models.scoped import ScopedQuerySet
from backfills.pacing.pace import Pace
from backfills.progress.status import ACTIVE, Status
from backfills.records import UNFINISHED
from backfills.rights import Rights, Role


class ChainQuerySet(ScopedQuerySet["Chain"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        """A chain is seen by any one of its DAGs, and operated by all of them."""
        members = Backfill.objects.filter(chain=models.OuterRef("pk"))
        if role < Role.OPERATOR:
            return self.filter(models.Exists(members.scoped(rights, role)))
        return self.exclude(models.Exists(members.exclude(dag__in=rights.dags(role))))


class Chain(Leased):
    """Ordered backfills of linked DAGs, followed as one. Its lease is the chains loop's, which sums it up."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="chains")
    root = models.OneToOneField(Backfill, models.CASCADE, related_name="led_chain", help_text="What was asked for.")
    stored_triggers = models.JSONField(default=list, help_text="What Airflow triggers; read it through `triggers`.")
    status = models.CharField(max_length=20, default=Status.QUEUED.value)
    likely_end = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    is_cancelled = models.BooleanField(default=False)
    error = models.TextField(blank=True, help_text="Why the runs that Airflow triggers cannot be followed.")

    objects = ChainQuerySet.as_manager()

    def __str__(self) -> str:
        return f"chain {self.pk} from {self.root_name}"

    @property
    def root_name(self) -> str:
        return screen().text(self.root.dag.name)

    @property
    def shown_members(self) -> list[Backfill]:
        """Those that the reader may see. The others count towards its status all the same."""
        return [each for each in self.members if not screen().hides(each.dag_id)]

    @property
    def hidden_dags(self) -> int:
        return len(self.members) - len(self.shown_members)

    @cached_property
    def members(self) -> list[Backfill]:
        """Each after those that it reads."""
        return list(self.backfills.for_a_list().select_related("dag", "deployment").order_by("pk"))

    @property
    def counts(self) -> dict[str, int]:
        """The runs of all its backfills, by outcome."""
        return dict(sum((Counter(each.counts) for each in self.members), Counter[str]()))

    @property
    def pace(self) -> Pace:
        """That of its root or, once that has ended, of the first backfill that has not."""
        return next((each for each in (self.root, *self.members) if not each.completed_at), self.root).pace

    @property
    def triggers(self) -> list[Triggered]:
        return [Triggered.from_stored(each) for each in self.stored_triggers]

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def has_undone_work(self) -> bool:
        return self.status == Status.SUCCESS and any(each.has_undone_work for each in self.members)

    @property
    def are_tasks_read(self) -> bool:
        return all(each.are_tasks_read for each in self.members)

    @property
    def status_label(self) -> str:
        undone = [each.status_label for each in self.members if each.has_undone_work] if self.has_undone_work else []
        return undone[0] if undone else Status(self.status).label

    @property
    def created_at(self) -> datetime:
        return self.root.created_at


class Need(models.Model):
    """A date of a chain is not released before this other one has succeeded."""

    waiter = models.ForeignKey(BackfillRun, models.CASCADE, related_name="needs")
    input = models.ForeignKey(BackfillRun, models.CASCADE, related_name="needed_by")

    def __str__(self) -> str:
        return f"{self.waiter_id} needs {self.input_id}"


class TriggeredRun(models.Model):
    """A run that Airflow itself starts because of a date of a chain."""

    AWAITED, UNTOLD = "awaited", "untold"
    OPEN = (AWAITED, *UNFINISHED)

    chain = models.ForeignKey(Chain, models.CASCADE, related_name="triggered_runs")
    source = models.ForeignKey(BackfillRun, models.CASCADE, related_name="triggered_runs")
    source_ended_at = models.DateTimeField(help_text="A date that runs again triggers again.")
    dag_name = models.CharField("DAG id", max_length=250)
    run_id = models.CharField(max_length=250, blank=True)
    state = models.CharField(max_length=50, default=AWAITED, help_text="The run's, once it is known.")
    looked_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.run_id or self.state
