from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Field, Router, Schema
from ninja.pagination import paginate

from backfills.actions import answer as settle
from backfills.errors import PlainError
from backfills.models import Action, Plan
from backfills.models.action import ActionKind, ActionQuerySet, ActionState
from dashboard.api.common import Body, Id, Paging, Text, narrowed, one, reads, writes

router = Router(tags=["actions"])


class StepOut(Schema):
    at: datetime
    text: str


class ActionOut(Schema):
    id: int
    kind: ActionKind
    state: ActionState
    message: str = Field(description="What it is waiting for, what it asks, or how it ended.")
    deployment: str = Field(validation_alias="deployment_name")
    is_of_removed_deployment: bool = Field(
        False, description="Its backfill, plan and finding are then gone, and null here."
    )
    dag_id: str = Field(validation_alias="dag_name")
    backfill: int | None = Field(validation_alias="backfill_id")
    plan: int | None = Field(validation_alias="plan_id")
    finding: int | None = Field(validation_alias="finding_id")
    arguments: dict[str, Any]
    steps: list[StepOut]
    can_be_stopped: bool
    is_queued: bool = Field(False, description="A launch that waits for its DAG to be free.")
    created_by: str
    created_at: datetime
    finished_at: datetime | None


class ActionDetail(ActionOut):
    replacement_plan: int | None = Field(description="Made instead of a launch, if Airflow had changed meanwhile.")

    replacement_action: int | None = Field(None, description="The launch of that plan, once it has one.")

    @staticmethod
    def resolve_replacement_action(action: Action) -> int | None:
        launches = Action.objects.filter(plan__replaces=action.plan_id or 0)
        return launches.values_list("pk", flat=True).first()

    @staticmethod
    def resolve_replacement_plan(action: Action) -> int | None:
        if action.plan_id is None:
            return None
        return Plan.objects.filter(replaces=action.plan_id).values_list("pk", flat=True).first()


class Answer(Body):
    go_on: bool


def _actions() -> ActionQuerySet:
    return Action.objects.select_related("dag", "deployment").order_by("-pk")


@router.get("/actions", response=reads(list[ActionOut]), summary="List actions, newest first")
@paginate(Paging)
def actions(
    request: HttpRequest,
    deployment: Text | None = None,
    backfill: Id | None = None,
    state: ActionState | None = None,
    person: Text | None = None,
) -> QuerySet[Action]:
    rows = _actions() if deployment is None else _actions().of_deployment(deployment)
    return narrowed(rows.visible_to(request.user), backfill=backfill, state=state, created_by__icontains=person)


@router.get("/actions/{int:id}", response=reads(ActionDetail), summary="Get an action")
def action(request: HttpRequest, id: int) -> Action:
    return one(_actions(), pk=id)


@router.post("/actions/{int:id}/answer", response=writes(ActionOut, 200), summary="Let an action go on, or stop it")
def answer(request: HttpRequest, id: int, body: Answer) -> Action:
    asked = one(_actions(), pk=id)
    if not (asked.state == ActionState.ASKING if body.go_on else asked.can_be_stopped):
        raise PlainError("This action is not waiting for an answer.")
    settle(id, user=request.user.get_username(), go_on=body.go_on)
    return one(_actions(), pk=id)
