from datetime import datetime
from typing import Any

from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django.views.decorators.http import require_POST, require_safe

from backfills import actions
from backfills.hiding import screen
from backfills.models import Action, Deployment, Plan
from backfills.models.action import ActionKind, ActionState
from dashboard.views.export import table_file
from dashboard.views.live import live_page
from dashboard.views.requests import go_back, go_to

PAGE_SIZE = 30
COLUMNS = (
    "id",
    "created_at",
    "created_by",
    "kind",
    "deployment",
    "dag_id",
    "backfill",
    "state",
    "finished_at",
    "message",
)


@require_safe
def activity(request: HttpRequest) -> HttpResponse:
    def context() -> dict[str, Any]:
        return {"page": Paginator(_actions(request), PAGE_SIZE).get_page(request.GET.get("page"))}

    return live_page(request, "activity.html", list(Deployment.objects.visible_to(request.user)), context)


@require_safe
def activity_file(request: HttpRequest, extension: str) -> HttpResponse:
    """The actions that the page lists with the same filters."""
    rows = [
        (
            *(each.pk, each.created_at, each.created_by, each.kind, each.deployment_name, each.dag_name),
            *(each.backfill_id, each.state, each.finished_at, screen().text(each.message)),
        )
        for each in _actions(request).defer("steps", "memory", "dag__stored_definition").iterator()
    ]
    return table_file("activity", extension, COLUMNS, rows, "actions")


def _actions(request: HttpRequest) -> QuerySet[Action]:
    rows = Action.objects.visible_to(request.user).with_dag_like(request.GET.get("q", "").strip())
    if deployment := request.GET.get("deployment"):
        rows = rows.of_deployment(deployment)
    rows = rows.filter(created_by__icontains=request.GET.get("person", "").strip())
    return rows.select_related("dag", "backfill", "deployment").order_by("-pk")


@require_safe
def action_page(request: HttpRequest, pk: int) -> HttpResponse:
    action = get_object_or_404(Action.objects.select_related("dag", "backfill", "deployment"), pk=pk)
    has_launched = action.kind == ActionKind.LAUNCH and action.state == ActionState.DONE
    if has_launched and action.backfill and "launching" in request.GET:
        chain_id = action.backfill.chain_id
        return go_to(request, reverse("chain" if chain_id else "backfill", args=[chain_id or action.backfill.pk]))

    def context() -> dict[str, Any]:
        replacement = Plan.objects.filter(replaces=action.plan_id).only("pk").first() if action.plan_id else None
        steps = [(datetime.fromisoformat(step["at"]), step["text"]) for step in action.steps]
        return {"action": action, "steps": steps, "replacement": replacement}

    return live_page(request, "action.html", [] if action.is_of_removed_deployment else [action.deployment], context)


@require_POST
def answer(request: HttpRequest, pk: int) -> HttpResponse:
    action = get_object_or_404(Action, pk=pk)
    if not action.is_of_removed_deployment:
        user, after_step = request.user.get_username(), request.POST.get("after_step")
        actions.answer(action.pk, user=user, go_on="go_on" in request.POST, after_step=after_step)
    return go_back(request)
