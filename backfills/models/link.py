from datetime import datetime
from functools import cached_property
from typing import Self

from django.db import models

from backfills.linking.ends import End
from backfills.linking.strands import Strand
from backfills.models.dag import Dag
from backfills.models.deployment import Deployment
from backfills.models.leased import Leased
from backfills.models.scoped import ScopedQuerySet
from backfills.rights import Rights, Role


class LinkEnd(models.Model):
    """An `End` of a DAG's definition, with what its past runs have shown."""

    dag = models.ForeignKey(Dag, models.CASCADE, related_name="link_ends")
    kind = models.CharField(max_length=20)
    task_id = models.CharField(max_length=250, blank=True)
    target = models.TextField(blank=True)
    target_tasks = models.JSONField(default=list)
    is_same_date = models.BooleanField(default=False)
    stored_study = models.JSONField(default=dict)
    is_settled = models.BooleanField(default=False, help_text="More runs would not tell more, unless it changes.")
    studied_at = models.DateTimeField(null=True, help_text="On Airflow's clock.")

    def __str__(self) -> str:
        return f"{self.kind} {self.task_id}"

    def as_end(self) -> End:
        return End(self.kind, self.task_id, self.target, tuple(self.target_tasks), self.is_same_date)


class LinkQuerySet(ScopedQuerySet["Link"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        """A link says what its downstream DAG reads, and so is that one's to change."""
        return self.filter(upstream__in=rights.dags(Role.VIEWER), downstream__in=rights.dags(role))

    def in_use(self) -> Self:
        return self.filter(is_off=False).select_related("upstream", "downstream").order_by("pk")


class Link(models.Model):
    """One DAG reads another's output."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="links")
    upstream = models.ForeignKey(Dag, models.CASCADE, related_name="read_by", db_index=False)
    downstream = models.ForeignKey(Dag, models.CASCADE, related_name="reads")
    found = models.JSONField(default=list, help_text="The strands that were found in Airflow.")
    declared = models.JSONField(null=True, help_text="The strand that a person has put in their place.")
    is_off = models.BooleanField(default=False)
    review_due = models.BooleanField(default=True, help_text="It has changed since its dates were judged.")

    objects = LinkQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["upstream", "downstream"], name="one_link_per_pair")]

    def __str__(self) -> str:
        return f"{self.upstream.name} → {self.downstream.name}"

    @cached_property
    def strands(self) -> list[Strand]:
        """A declared rule replaces those that were found. It keeps their tasks, unless it names its own."""
        found = [Strand.from_stored(each) for each in self.found]
        if self.declared is None:
            return found
        declared, dated = Strand.from_stored(self.declared), [each for each in found if not each.is_triggered]
        given = {name: value for name, value in declared if value and name != "kind"}
        corrected = [each.model_copy(update=given) for each in dated] or [declared]
        return [*corrected, *(each for each in found if each.is_triggered)]

    @property
    def dated_strands(self) -> list[Strand]:
        return [each for each in self.strands if not each.is_triggered]

    @property
    def has_unknown_rule(self) -> bool:
        return any(each.rule is None for each in self.dated_strands)

    @property
    def declared_offsets(self) -> str:
        """As they may be typed back in."""
        rule = Strand.from_stored(self.declared).rule
        return ", ".join(map(str, rule.offsets)) if rule else ""

    @property
    def is_declared(self) -> bool:
        return self.declared is not None


class LinkWatch(Leased):
    """The links loop's work on one deployment. It exists once that has a link, or an end of one."""

    deployment = models.OneToOneField(Deployment, models.CASCADE, related_name="link_watch")
    relink_due = models.BooleanField(default=True, help_text="Some DAG's ends have changed.")
    looked_at = models.DateTimeField(null=True, help_text="When runs were last asked for after a clear of many.")
    last_clear_at = models.DateTimeField(null=True, help_text="The last such clear that was known then.")
    error = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"links of {self.deployment.name}"


class ChangedDate(models.Model):
    """A date of a linked DAG whose run has changed, and whose readers are yet to be judged."""

    dag = models.ForeignKey(Dag, models.CASCADE, related_name="changed_dates")
    logical_date = models.DateTimeField()

    def __str__(self) -> str:
        return self.logical_date.isoformat()


class StaleDate(models.Model):
    """A date of a link's downstream DAG that was built before its input last was, or from a stale input."""

    link = models.ForeignKey(Link, models.CASCADE, related_name="stale_dates", db_index=False)
    logical_date = models.DateTimeField()
    read_at = models.DateTimeField()
    rebuilt_at = models.DateTimeField()
    path = models.JSONField(default=list, help_text="The DAGs from the one that was rebuilt to the link's upstream.")
    is_reported = models.BooleanField(default=False, help_text="Until then, work under way may still mend it.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["link", "logical_date"], name="one_verdict_per_date")]

    def __str__(self) -> str:
        return self.logical_date.isoformat()

    @property
    def verdict(self) -> tuple[datetime, datetime, list[str]]:
        return self.read_at, self.rebuilt_at, self.path
