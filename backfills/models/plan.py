from datetime import datetime, tzinfo
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from django.db import models
from django.db.models.fields.json import KT
from django.db.models.functions import Trim

from backfills.hiding import HIDDEN, screen
from backfills.linking.reach import Member, Reach
from backfills.models.deployment import Deployment
from backfills.models.leased import Leased
from backfills.models.scoped import ScopedQuerySet
from backfills.pacing.estimate import Estimate
from backfills.planning.date_list import MOST_DATES
from backfills.planning.dates import parse_zone
from backfills.planning.facts import Draft, PlanIssue, PlannedRun, Step
from backfills.planning.request import Blocked, Request, parse_request
from backfills.planning.selection import ChosenTasks
from backfills.planning.stored_request import StoredRequest
from backfills.rights import Rights, Role


class PlanState(StrEnum):
    BUILDING = "building"
    READY = "ready"
    BLOCKED = "blocked"


class PlanQuerySet(ScopedQuerySet["Plan"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        """A plan is seen by its own DAG, and launched by all of its chain. That reads each, so narrow them first."""
        own = rights.dags(role).filter(deployment=models.OuterRef("deployment"), name=models.OuterRef("dag_name"))
        rows: Self = self.alias(dag_name=Trim(KT("typed__dag"))).filter(models.Exists(own))
        if role < Role.OPERATOR:
            return rows
        return rows.filter(pk__in=[plan.pk for plan in rows.defer("rows") if not plan.barred_dags(rights)])


class Plan(Leased):
    """A checked request with its exact list of runs. It blocks nothing, and never changes once built."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="plans")
    typed = models.JSONField(help_text="The request's fields, as typed.")
    stored_request = models.JSONField(default=dict, help_text="What they were read as; use it through `request`.")
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField()
    replaces = models.OneToOneField("self", models.SET_NULL, null=True, related_name="replacement")

    state = models.CharField(max_length=20, default=PlanState.BUILDING.value)
    progress = models.CharField(max_length=200, blank=True)
    blockers = models.JSONField(default=list)
    warnings = models.JSONField(default=list)
    counts = models.JSONField(default=dict)
    task_count = models.IntegerField(default=0)
    seconds = models.FloatField(null=True)
    dag_zone = models.CharField(max_length=100, blank=True, default="", help_text="Blank where it is not known.")
    is_zone_inferred = models.BooleanField(default=False)
    can_be_ordered = models.BooleanField(default=False)
    range_start = models.DateTimeField(null=True, help_text="Set where Airflow reads the bounds as wall time.")
    range_end = models.DateTimeField(null=True)
    reprocess = models.CharField(max_length=20, default="none")
    rows = models.JSONField(default=list, help_text="One per ordinal; read them through `runs`.")
    stored_tasks = models.JSONField(default=dict, help_text="What it does with each task; read it through `tasks`.")
    code = models.TextField(blank=True, default="", help_text="A sentence on the DAG version that re-runs will use.")
    stored_estimate = models.JSONField(default=dict, help_text="Read it through `estimate`.")
    besides = models.TextField(blank=True, default="", help_text="What its launch makes the scheduler do besides.")
    stored_reach = models.JSONField(default=dict, help_text="What it means for other DAGs; read it through `reach`.")

    objects = PlanQuerySet.as_manager()

    def __str__(self) -> str:
        return f"plan {self.pk} for {self.typed.get('dag', '')}"

    @cached_property
    def request(self) -> Request:
        return StoredRequest.from_stored(self.stored_request).request(self.typed) or self._read_again()

    def _read_again(self) -> Request:
        """Read the text of a plan from before requests were stored. For dates refused today, the planned stand in."""
        try:
            return parse_request(self.typed, self.created_at)
        except Blocked:
            if self.state == PlanState.BUILDING:
                raise
        # A plan that was blocked before it had dates is never launched, so any date will do.
        dates = sorted(date for date, *_ in self.rows) or ["2000-01-01"]
        if self.typed.get("dates", "").strip():
            return parse_request(self.typed | {"dates": "\n".join(dates[:MOST_DATES])}, self.created_at)
        return parse_request(self.typed | {"from_date": dates[0], "to_date": dates[-1]}, self.created_at)

    @property
    def zone(self) -> tzinfo:
        """The zone that its dates are shown in: the DAG's, or failing that the request's."""
        return parse_zone(self.dag_zone or self.typed.get("zone", ""))

    @property
    def zone_note(self) -> str:
        """Names that zone, and says what it has to do with the DAG."""
        if not self.dag_zone:
            return f"Dates are in {self.zone}. The DAG's own time zone is not known here."
        whose = (
            "which fits the dates that Airflow lists for the DAG" if self.is_zone_inferred else "the DAG's time zone"
        )
        return f"Dates are in {self.zone}, {whose}."

    @property
    def runs(self) -> list[PlannedRun]:
        return [PlannedRun.from_row(row) for row in self.rows]

    @cached_property
    def reach(self) -> Reach:
        """A DAG of its chain that the reader may not see keeps only its dates, so that it is counted."""
        reach = Reach.from_stored(screen().data(self.stored_reach))
        if screen():
            reach.members = [Member(dag_id=HIDDEN, rows=m.rows) if m.dag_id == HIDDEN else m for m in reach.members]
        return reach

    def barred_dags(self, rights: Rights) -> int:
        """How many of the DAGs that it runs may not be operated with these rights."""
        if rights.holds_everywhere(Role.OPERATOR):
            return 0
        names = {self.typed.get("dag", "").strip(), *Reach.from_stored(self.stored_reach).order}
        return len(names) - rights.dags(Role.OPERATOR).filter(deployment=self.deployment_id, name__in=names).count()

    @property
    def estimate(self) -> Estimate | None:
        if self.seconds and not self.stored_estimate:  # An earlier release stored only one figure.
            return Estimate(low=self.seconds, likely=self.seconds, high=self.seconds)
        return Estimate.from_stored(self.stored_estimate) if self.stored_estimate else None

    @property
    def ends(self) -> tuple[datetime, datetime] | None:
        """The earliest and the latest end, were it launched now and never kept waiting for a person or a DAG."""
        if (estimate := self.estimate) is None:
            return None
        now, pace = self.deployment.airflow_now(), self.request.pace
        return pace.end_of(now, estimate.low, estimate.run_seconds), pace.end_of(
            now, estimate.high, estimate.run_seconds
        )

    @property
    def estimate_json(self) -> dict[str, Any] | None:
        if (estimate := self.estimate) is None or (ends := self.ends) is None:
            return None
        return {
            "low_seconds": estimate.low,
            "high_seconds": estimate.high,
            "earliest_end": ends[0].isoformat(),
            "latest_end": ends[1].isoformat(),
            "task_hours": estimate.task_hours,
            "limit": estimate.limit,
            "other_caps": [{"max_active_runs": cap, "seconds": seconds} for cap, seconds in estimate.other_caps],
        }

    @cached_property
    def tasks(self) -> ChosenTasks:
        return ChosenTasks.from_stored(self.stored_tasks)

    @property
    def task_total(self) -> int:
        return self.task_count * self.runs_to_do - sum(self.tasks.spared.values())

    @property
    def runs_to_do(self) -> int:
        return int(self.counts.get(Step.CREATE, 0) + self.counts.get(Step.RERUN, 0))

    @property
    def runs_in_all(self) -> int:
        """With those of its chain's other DAGs."""
        return self.runs_to_do + sum(len(each.rows) for each in self.reach.members)

    @property
    def blocker_remarks(self) -> list[PlanIssue]:
        return [PlanIssue(**blocker) for blocker in screen().data(self.blockers)]

    @property
    def warning_remarks(self) -> list[PlanIssue]:
        return [PlanIssue(**warning) for warning in screen().data(self.warnings)]

    @property
    def risk(self) -> str:
        """What must be confirmed before the launch, if anything."""
        return next((each.text for each in self.warning_remarks if each.code == "early_closing_risk"), "")

    @staticmethod
    def fields_of(draft: Draft) -> dict[str, Any]:
        return {
            "state": (PlanState.BLOCKED if draft.blockers else PlanState.READY).value,
            "due_at": None,
            "progress": "",
            "blockers": [issue._asdict() for issue in draft.blockers],
            "warnings": [issue._asdict() for issue in draft.warnings],
            "counts": draft.counts,
            "task_count": draft.task_count,
            "seconds": draft.seconds,
            "dag_zone": str(draft.dag_zone or ""),
            "is_zone_inferred": draft.is_zone_inferred,
            "can_be_ordered": draft.can_be_ordered,
            "range_start": draft.range_start,
            "range_end": draft.range_end,
            "reprocess": draft.reprocess,
            "stored_tasks": draft.tasks.to_stored(),
            "code": draft.code,
            "rows": [run.to_row() for run in draft.runs],
            "stored_reach": draft.stored_reach,
            "stored_estimate": draft.stored_estimate,
            "besides": draft.besides,
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.pk,
            "state": self.state,
            "dag_id": self.typed.get("dag", "").strip(),
            "mode": self.request.mode.value,
            "mode_reason": self.request.mode_reason,
            "blockers": [each.as_json() for each in self.blocker_remarks],
            "warnings": [each.as_json() for each in self.warning_remarks],
            "counts": {step.value: self.counts.get(step, 0) for step in Step},
            "task_count": self.task_total,
            "tasks": self.tasks.to_run or None,
            "kept_tasks": self.tasks.not_to_run,
            "spared_tasks": self.tasks.spared,
            "code": self.code,
            "estimated_seconds": self.seconds,
            "estimate": self.estimate_json,
            "besides": self.besides,
            "dag_zone": self.dag_zone or None,
            "is_zone_inferred": self.is_zone_inferred,
            "stop_after_failures": self.request.failure_limit,
            "needs": [each.as_json() for each in self.reach.needs],
            "makes_stale": [each.as_json() for each in self.reach.stale],
            "triggers": [each.as_json() for each in self.reach.triggered],
            "chain": [each.as_json() for each in self.reach.members],
            "runs": [run.as_json(ordinal) for ordinal, run in enumerate(self.runs, start=1)],
        }
