from datetime import datetime
from typing import Any, Literal

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from ninja import Field, Router, Schema
from ninja.pagination import paginate

from backfills import repairs
from backfills.detectors.fault import Kind, Severity
from backfills.findings import acknowledge as mark_acknowledged
from backfills.findings import unacknowledge as undo_acknowledging
from backfills.linking import rebuilding
from backfills.models import Action, Finding, Plan
from backfills.models.finding import FindingQuerySet
from dashboard.api.actions import ActionOut
from dashboard.api.common import Accepted, Id, Paging, RerunIn, Text, accepted, narrowed, one, reads, writes
from dashboard.api.plans import PlanOut
from scheduler.loops.act import repair_preview

router = Router(tags=["findings"])


class FindingOut(Schema):
    id: int
    kind: Kind
    severity: Severity
    deployment: str = Field(validation_alias="deployment.name")
    dag_id: str = Field(validation_alias="dag.name")
    backfill: int | None = Field(validation_alias="backfill_id")
    summary: str
    evidence: list[str]
    advice: str
    facts: dict[str, Any] = Field(description="The kind's own fields, such as `ordinals`.")
    opened_at: datetime
    acknowledged_at: datetime | None
    acknowledged_by: str
    resolved_at: datetime | None
    repaired_at: datetime | None = Field(None, description="Set if a repair is what resolved it.")


class RepairOut(Schema):
    calls: list[str] = Field(description="The calls to Airflow's API that it will make.")
    notes: list[str]
    refusal: str = Field(description="Why there is no repair now, or empty.")


def _findings() -> FindingQuerySet:
    return Finding.objects.select_related("dag", "deployment", "backfill").worst_first()


@router.get("/findings", response=reads(list[FindingOut]), summary="List findings, worst first")
@paginate(Paging)
def findings(
    request: HttpRequest,
    show: Literal["unresolved", "needs_attention", "resolved", "all"] = "unresolved",
    deployment: Text | None = None,
    dag_id: Text | None = None,
    backfill: Id | None = None,
    kind: Kind | None = None,
    severity: Severity | None = None,
) -> QuerySet[Finding]:
    every = _findings().visible_to(request.user)
    shown = {
        "unresolved": every.unresolved(),
        "needs_attention": every.needing_attention(),
        "resolved": every.exclude(resolved_at=None),
        "all": every,
    }[show]
    return narrowed(
        shown, deployment__name=deployment, dag__name=dag_id, backfill=backfill, kind=kind, severity=severity
    )


@router.get("/findings/{int:id}", response=reads(FindingOut), summary="Get a finding")
def finding(request: HttpRequest, id: int) -> Finding:
    return one(_findings(), pk=id)


@router.post("/findings/{int:id}/acknowledge", response=writes(FindingOut, 200), summary="Acknowledge")
def acknowledge(request: HttpRequest, id: int) -> Finding:
    mark_acknowledged(one(_findings(), pk=id), user=request.user.get_username(), now=timezone.now())
    return one(_findings(), pk=id)


@router.post("/findings/{int:id}/unacknowledge", response=writes(FindingOut, 200), summary="Undo acknowledging")
def unacknowledge(request: HttpRequest, id: int) -> Finding:
    undo_acknowledging(one(_findings(), pk=id))
    return one(_findings(), pk=id)


# Django gives a path one name, whatever the method.
@router.get("/findings/{int:id}/repair", response=reads(RepairOut), url_name="repair", summary="Preview its repair")
def preview_repair(request: HttpRequest, id: int, run_on_latest_version: bool | None = None) -> repairs.Repair:
    finding, options = one(_findings(), pk=id), RerunIn(run_on_latest_version=run_on_latest_version).as_options()
    return repair_preview.preview(finding, options)


@router.post("/findings/{int:id}/repair", response=writes(ActionOut), url_name="repair", summary="Repair")
def repair(request: HttpRequest, id: int, body: RerunIn = RerunIn()) -> Accepted[Action]:  # noqa: B008
    finding, user = one(_findings(), pk=id), request.user.get_username()
    return accepted(repairs.request_repair(finding, user=user, options=body.as_options()))


@router.post("/findings/{int:id}/plan", response=writes(PlanOut), summary="Ask for the plan that rebuilds stale dates")
def plan_rebuild(request: HttpRequest, id: int, body: RerunIn = RerunIn()) -> Accepted[Plan]:  # noqa: B008
    finding, user = one(_findings(), pk=id), request.user.get_username()
    return accepted(rebuilding.request_plan(finding, user=user, options=body.as_options()))
