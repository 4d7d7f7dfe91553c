from datetime import datetime
from enum import StrEnum
from typing import Any

from django.db import models

from backfills.models.deployment import Deployment
from backfills.models.leased import Leased
from backfills.planning.facts import Draft, Period, PlannedRun, Remark, Step
from backfills.planning.request import Blocked, Request, parse_request


class PlanState(StrEnum):
    BUILDING = "building"
    READY = "ready"
    BLOCKED = "blocked"


class Plan(Leased):
    """A checked request with its exact list of runs. It blocks nothing, and never changes once built."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="plans")
    typed = models.JSONField(help_text="The request's fields, as typed.")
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
    range_end = models.DateTimeField(null=True)
    reprocess = models.CharField(max_length=20, default="none")
    rows = models.JSONField(default=list, help_text="One per ordinal; read them through `runs`.")

    def __str__(self) -> str:
        return f"plan {self.pk} for {self.typed.get('dag', '')}"

    @property
    def request(self) -> Request:
        try:
            return parse_request(self.typed, self.created_at)
        except Blocked:
            # A stored plan may hold dates in a form that is refused today. It opens with the dates that it planned.
            dates = sorted(run.period.date.isoformat() for run in self.runs)
            if not dates:
                raise
            is_list = self.typed.get("dates", "").strip()
            planned = {"dates": "\n".join(dates)} if is_list else {"from_date": dates[0], "to_date": dates[-1]}
            return parse_request(self.typed | planned, self.created_at)

    @property
    def runs(self) -> list[PlannedRun]:
        return [
            PlannedRun(
                Period(datetime.fromisoformat(date), key, end and datetime.fromisoformat(end)),
                Step(step),
                *rest,
            )
            for date, key, end, step, *rest in self.rows
        ]

    @property
    def task_total(self) -> int:
        return self.task_count * self.runs_to_do

    @property
    def runs_to_do(self) -> int:
        return int(self.counts.get(Step.CREATE, 0) + self.counts.get(Step.RERUN, 0))

    @property
    def blocker_remarks(self) -> list[Remark]:
        return [Remark(**blocker) for blocker in self.blockers]

    @property
    def warning_remarks(self) -> list[Remark]:
        return [Remark(**warning) for warning in self.warnings]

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
            "blockers": [remark._asdict() for remark in draft.blockers],
            "warnings": [remark._asdict() for remark in draft.warnings],
            "counts": draft.counts,
            "task_count": draft.task_count,
            "seconds": draft.seconds,
            "range_end": draft.range_end,
            "reprocess": draft.reprocess,
            "rows": [
                [date.isoformat(), key, end and end.isoformat(), step.value, *rest]
                for (date, key, end), step, *rest in draft.runs
            ],
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.pk,
            "state": self.state,
            "dag_id": self.typed.get("dag", "").strip(),
            "mode": self.typed.get("mode") or "native",
            "blockers": [each.as_json() for each in self.blocker_remarks],
            "warnings": [each.as_json() for each in self.warning_remarks],
            "counts": {step.value: self.counts.get(step, 0) for step in Step},
            "task_count": self.task_total,
            "estimated_seconds": self.seconds,
            "runs": [
                {
                    "ordinal": ordinal,
                    "logical_date": None if run.period.partition_key else run.period.date.isoformat(),
                    "partition_key": run.period.partition_key or None,
                    "step": run.step.value,
                    "reason": run.skip_reason or None,
                }
                for ordinal, run in enumerate(self.runs, start=1)
            ],
        }
