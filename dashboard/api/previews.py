"""Plans as the command line asks for them and shows them: from typed text, and in sentences."""

from typing import Annotated, Any

from django.conf import settings
from django.db.models import Q
from django.http import HttpRequest
from ninja import Field, Router, Schema

from backfills import actions, wording
from backfills.alerts.recipients import audience_of
from backfills.errors import PlainError
from backfills.models import Action, Deployment, Plan
from backfills.models.action import ActionState
from backfills.models.plan import PlanState
from backfills.planning.facts import PlanIssue
from backfills.planning.request import FIELDS, Blocked
from backfills.progress.status import ACTIVE
from backfills.rights import rights_of
from dashboard.api.common import Body, Text, one, reads, writes
from dashboard.api.plans import KEY, deployment_for, key_owner
from dashboard.models import LaunchKey
from dashboard.presenters import plan_text

router = Router(tags=["plans"])


class TypedPlan(Body):
    deployment: Text
    typed: dict[str, str] = Field(description=f"As the form sends them: {', '.join(FIELDS)}.")
    key: Annotated[str, Field(pattern=KEY)] | None = Field(None, description="The `Idempotency-Key` of its launch.")
    joins: bool = Field(False, description="Look for your own launch of the same request that has not ended.")


class Preview(Schema):
    state: PlanState
    plan: int | None = None
    earlier_action: int | None = Field(default=None, description="If set, this has launched the same request already.")
    lines: list[str] = []
    risk: str = ""
    refusal: str = Field(default="", description="Why it is blocked.")
    is_empty: bool = Field(default=False, description="It is blocked only because nothing is left to run.")
    document: dict[str, Any] = Field(default={}, description="What `create --format json` prints.")


@router.post("/plans/typed", response=writes(Preview, 200), summary="Ask for a plan in the form's own fields")
def typed_plan(request: HttpRequest, body: TypedPlan) -> Preview:
    typed = {name: text.replace("\0", "") for name, text in body.typed.items() if text}
    try:
        if unknown := sorted(typed.keys() - set(FIELDS)):
            raise Blocked(PlanIssue("unknown_field", "typed", f"This server knows no option {unknown[0][:50]!r}."))
        deployment = deployment_for(request, body.deployment, typed)
        if (earlier := _earlier_launch(request, deployment, typed, body)) and earlier.plan:
            return _preview(request, earlier.plan).model_copy(update={"earlier_action": earlier.pk})
        return _preview(request, actions.request_plan(deployment, typed, user=request.user.get_username()))
    except Blocked as blocked:
        return _blocked(blocked)


@router.get("/plans/{int:id}/preview", response=reads(Preview), summary="Get a plan in sentences")
def plan_preview(request: HttpRequest, id: int) -> Preview:
    return _preview(request, one(Plan.objects.select_related("deployment").defer("rows"), pk=id))


def _earlier_launch(
    request: HttpRequest, deployment: Deployment, typed: dict[str, str], body: TypedPlan
) -> Action | None:
    launches = deployment.actions.exclude(plan=None).select_related("plan").order_by("-pk")
    if stored := LaunchKey.objects.filter(user=key_owner(request), key=body.key or "").select_related("plan").first():
        if (stored.plan.deployment_id, stored.plan.typed) != (deployment.pk, typed):
            raise PlainError(f"This key has launched plan {stored.plan_id}, which is another request.")
        # A launch that failed before it made anything must not stand in the way of another try.
        if found := launches.filter(plan=stored.plan).exclude(state=ActionState.FAILED, backfill=None).first():
            return found
        stored.delete()
    if not body.joins:
        return None
    is_open = Q(finished_at=None) | Q(backfill__status__in=ACTIVE) | Q(backfill__chain__status__in=ACTIVE)
    own = launches.filter(is_open, created_by=request.user.get_username(), dag__name=typed.get("dag", "").strip())
    joined = next((each for each in own if each.plan and each.plan.typed == typed), None)
    if joined and joined.plan and body.key:
        LaunchKey.objects.get_or_create(user=key_owner(request), key=body.key, defaults={"plan": joined.plan})
    return joined


def _preview(request: HttpRequest, plan: Plan) -> Preview:
    if plan.state == PlanState.BUILDING:
        return Preview(state=PlanState.BUILDING, plan=plan.pk)
    blockers = plan.blocker_remarks
    if not blockers and (barred := plan.barred_dags(rights_of(request.user))):
        text = f"It would run {wording.count(barred, 'DAG')} that you may not operate."
        blockers = [PlanIssue(actions.NOT_ALLOWED, "dag", text)]
    if blockers:
        return _blocked(Blocked(*blockers, warnings=plan.warning_remarks))
    lines = [*plan_text.lines(plan), *_who_hears(request, plan)]
    return Preview(state=PlanState.READY, plan=plan.pk, lines=lines, risk=plan.risk, document=plan.as_json())


def _blocked(blocked: Blocked) -> Preview:
    issues = {"blockers": blocked.blockers, "warnings": blocked.warnings}
    may_queue = any("queue" in (each.offer or {}) for each in blocked.blockers)
    return Preview(
        state=PlanState.BLOCKED,
        lines=[plan_text.warning(each) for each in blocked.warnings],
        refusal=f"{blocked}{' To wait for it, use --queue' * may_queue}",
        is_empty=all(each.code == "nothing_to_run" for each in blocked.blockers),
        document={"state": "blocked", **{name: [each.as_json() for each in found] for name, found in issues.items()}},
    )


def _who_hears(request: HttpRequest, plan: Plan) -> list[str]:
    audience = audience_of(plan, request.user.get_username())
    if request.user.pk:
        return [str(audience)]
    # It is the server's own shell, which has no account and may have other settings than the worker.
    hint = f" To hear, run: backfillwatch subscribe EMAIL --dag {plan.request.dag_id} --severity info"
    unset = "EMAIL_URL is not set here. Unless the worker has it, mail is kept in the dashboard and not sent."
    return [f"{audience}{hint * (not audience.always)}", *[unset] * (not settings.EMAIL_HOST)]
