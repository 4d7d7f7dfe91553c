from datetime import UTC, datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Self

from django.db import models
from django.utils import timezone

from backfills.models.deployment import Deployment
from backfills.models.scoped import ScopedQuerySet
from backfills.planning.definition import Definition
from backfills.progress.status import Status
from backfills.progress.versions import Versions, versions_of
from backfills.records import FAILED, RUNS_IN_HISTORY, SUCCESS, UNFINISHED, DagRecord
from backfills.rights import Rights, Role

if TYPE_CHECKING:
    from backfills.models import BackfillRun
    from backfills.models.backfill import Backfill
    from backfills.models.dag_run import DagRun

FRESH_FOR = timedelta(minutes=1)


class DagQuerySet(ScopedQuerySet["Dag"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        return self.filter(pk__in=rights.dags(role))

    def named(self, typed: str) -> "Dag | None":
        """The DAG of a name as it was typed or pasted."""
        return self.filter(name=typed.replace("\0", "").strip()).first()


class Dag(models.Model):
    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="dags")
    # Airflow's dag_id. That name would clash with the column of each foreign key to this model.
    name = models.CharField("DAG id", max_length=250)
    is_paused = models.BooleanField(default=False)
    is_stale = models.BooleanField(default=True)
    max_active_runs = models.IntegerField(null=True)
    schedule = models.TextField(blank=True)
    next_date = models.DateTimeField(null=True, help_text="The logical date of the next scheduled run.")
    bundle_version = models.CharField(max_length=250, blank=True, default="")
    owners = models.TextField(blank=True, default="", db_default="", help_text="One to a line.")
    tags = models.TextField(blank=True, default="", db_default="", help_text="One to a line.")
    stored_definition = models.JSONField(default=dict)
    defined_at = models.DateTimeField(null=True)
    wants_definition = models.BooleanField(default=False, db_default=False, help_text="A page has asked for it anew.")
    late_date = models.DateTimeField(null=True, help_text="The date of a new run that may be part of a catch-up.")

    objects = DagQuerySet.as_manager()

    class Meta:
        verbose_name = "DAG"
        constraints = [models.UniqueConstraint(fields=["deployment", "name"], name="one_dag_per_name")]
        indexes = [models.Index(fields=["deployment"], condition=models.Q(late_date__isnull=False), name="late_dags")]

    def __str__(self) -> str:
        return self.name

    def as_record(self) -> DagRecord:
        return DagRecord(self.name, *(getattr(self, name) for name in DagRecord._fields[1:]))

    @property
    def definition(self) -> Definition:
        return Definition.from_json(self.stored_definition)

    @property
    def zone(self) -> tzinfo:
        """The time zone of its schedule, or UTC if that is not known."""
        return self.definition.zone or UTC

    @property
    def is_unread(self) -> bool:
        """Whether only a run or a backfill has named it so far. Until it is read, such a row is marked stale."""
        return self.is_stale and self.max_active_runs is None

    def ask_for_definition(self) -> bool:
        """Have the mirror read its definition soon, since by the API alone that can take hours. True if it has none."""
        if not self.deployment.is_api_only or self.is_stale:
            return False
        if not self.wants_definition and not (self.defined_at and timezone.now() - self.defined_at < FRESH_FOR):
            Dag.objects.filter(pk=self.pk).update(wants_definition=True)
        return self.defined_at is None

    def open_backfill(self, but_for: "Backfill | None" = None) -> "Backfill | None":
        return self.open_backfills(but_for).first()

    def open_backfills(self, but_for: "Backfill | None" = None) -> "models.QuerySet[Backfill]":
        """Its native and ordered backfills that are still open, newest first.

        One that Airflow closed early is open in truth. A stranded one holds nothing up.
        """
        is_open = models.Q(completed_at=None) | models.Q(status__in=[Status.QUEUED, Status.RUNNING, Status.PAUSED])
        others = self.backfills.exclude(pk=but_for.pk) if but_for else self.backfills.all()
        return others.requested().filter(is_open, removed_at=None).order_by("-pk")

    def tick_of(self, logical_date: datetime) -> datetime:
        """What a backfill's range must name to select this logical date."""
        timetable = self.definition.timetable
        return timetable.tick_of(logical_date) if timetable else logical_date

    def versions_of(self, runs: "models.QuerySet[DagRun]") -> Versions:
        found = set(runs.values_list("bundle_version", "dag_versions").distinct())
        return versions_of(found, self.bundle_version, self.definition.version_number)

    def run_seconds(self) -> list[float]:
        """How long its latest successful runs took."""
        return seconds_of(self.runs.filter(state=SUCCESS, start_date__isnull=False).order_by("-start_date"))

    def scheduled_run_seconds(self) -> list[float]:
        """The same for the runs that its schedule made."""
        others = self.runs.filter(airflow_backfill_id=None, run_type="scheduled", clear_number=0)
        # Said so that SQLite takes the index of runs outside backfills, and not that of states.
        return seconds_of(others.exclude(state__in=[*UNFINISHED, FAILED]).order_by("-airflow_id"))


def seconds_of(runs: "models.QuerySet[DagRun] | models.QuerySet[BackfillRun]") -> list[float]:
    """How long the first of these runs took, as many as count as history."""
    spans = runs.values_list("start_date", "end_date")[:RUNS_IN_HISTORY]
    return [(end - start).total_seconds() for start, end in spans if start and end]
