from datetime import datetime
from typing import Any, Self

from django.db import models
from django.db.models.functions import Coalesce

from backfills.detectors.facts import MismatchFacts, StrandedFacts
from backfills.detectors.fault import PAST_EVENTS, UNDONE, Fault, Kind, Severity
from backfills.models.backfill import Backfill
from backfills.models.dag import Dag
from backfills.models.deployment import Deployment
from backfills.models.scoped import ScopedQuerySet
from backfills.progress.storms import Strike


class FindingQuerySet(ScopedQuerySet["Finding"]):
    def unresolved(self) -> Self:
        return self.filter(resolved_at=None)

    def needing_attention(self) -> Self:
        return self.filter(resolved_at=None, acknowledged_at=None)

    def between(self, first: datetime, last: datetime) -> Self:
        """Those that occurred in this span or, where that is not known, were opened in it."""
        return self.alias(at=Coalesce("occurred_at", "opened_at")).filter(at__range=(first, last))

    def worst_first(self) -> Self:
        rank = models.Case(*(models.When(severity=level, then=level.rank) for level in Severity))
        return self.order_by(rank.desc(), "-opened_at", "-pk")


class Finding(models.Model):
    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="findings")
    dag = models.ForeignKey(Dag, models.CASCADE, related_name="findings")
    backfill = models.ForeignKey(Backfill, models.CASCADE, null=True, related_name="findings")
    kind = models.CharField(max_length=40)
    key = models.CharField(max_length=600, blank=True)
    severity = models.CharField(max_length=10)
    summary = models.TextField()
    evidence = models.JSONField(default=list)
    advice = models.TextField()
    facts = models.JSONField(default=dict)
    opened_at = models.DateTimeField()
    occurred_at = models.DateTimeField(null=True, help_text="When it happened, if that is known to be earlier.")
    resolved_at = models.DateTimeField(null=True, db_index=True)
    repaired_at = models.DateTimeField(null=True, help_text="Set if a repair is what resolved it.")
    acknowledged_at = models.DateTimeField(null=True)
    acknowledged_by = models.CharField(max_length=150, blank=True)

    objects = FindingQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["backfill", "kind", "key"], name="one_finding_per_fault"),
            models.UniqueConstraint(
                fields=["dag", "kind", "key"],
                condition=models.Q(backfill=None),
                name="one_finding_per_fault_outside_backfills",
            ),
        ]
        indexes = [models.Index(fields=["dag", "key"], name="findings_by_key")]

    def __str__(self) -> str:
        return self.summary

    @property
    def kind_label(self) -> str:
        if self.kind == Kind.STATE_MISMATCH and MismatchFacts.from_stored(self.facts).executor_reason:
            return "Failed by its executor"
        return Kind(self.kind).label

    @property
    def is_past_event(self) -> bool:
        return self.kind in PAST_EVENTS

    @property
    def cannot_end(self) -> bool:
        """Whether acknowledging resolves it: nothing done in Airflow would, or it may be just what was meant."""
        if self.kind == Kind.ORPHAN_BACKFILL:
            return self.backfill is not None and self.backfill.completed_at is not None
        return self.is_past_event or self.kind in (Kind.MISSING_RUNS, Kind.STALE_DOWNSTREAM, *UNDONE)

    @property
    def is_closed_by_hand(self) -> bool:
        """Whether it was acknowledging that resolved it. What it says is then still true."""
        return self.resolved_at is not None and self.resolved_at == self.acknowledged_at

    @property
    def can_be_reopened(self) -> bool:
        """Whether it was acknowledged, and would need attention otherwise."""
        return self.acknowledged_at is not None and (self.resolved_at is None or self.is_closed_by_hand)

    @property
    def flagged_ordinals(self) -> list[int]:
        """The cells to mark. Runs that will start after all are fine in themselves."""
        facts = StrandedFacts.from_stored(self.facts)  # Any other kind's `ordinals` read the same.
        return [] if facts.will_start else facts.ordinals

    def as_strike(self) -> Strike:
        return Strike._make(getattr(self, name) for name in Strike._fields)

    def as_fault(self) -> Fault:
        kind, severity = Kind(self.kind), Severity(self.severity)
        return Fault(
            kind=kind,
            severity=severity,
            summary=self.summary,
            evidence=self.evidence,
            advice=self.advice,
            facts=self.facts,
            key=self.key,
        )

    def as_json(self) -> dict[str, Any]:
        backfill_id = self.backfill.airflow_id if self.backfill else None
        return self.as_fault().as_json(finding_id=self.pk, dag_id=self.dag.name, backfill_id=backfill_id)
