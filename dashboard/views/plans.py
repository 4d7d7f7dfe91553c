"""A plan's page, and its launch."""

from collections import Counter
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST, require_safe

from backfills import actions
from backfills.alerts.recipients import audience_of
from backfills.errors import PlainError
from backfills.models import Action, Plan
from backfills.models.plan import PlanState
from backfills.planning import preview
from backfills.rights import Role, rights_of
from dashboard.presenters import plan_text
from dashboard.presenters.grid import period_name, preview_of
from dashboard.views.live import live_page
from dashboard.views.requests import go_to

MOST_STRETCHES = 12
MOST_FOLDED_STRETCHES = 1000


@require_safe
def plan_page(request: HttpRequest, pk: int) -> HttpResponse:
    plan = get_object_or_404(Plan.objects.select_related("deployment").defer("rows"), pk=pk)
    rights = rights_of(request.user)
    own_dag = plan.deployment.dags.operable_by(request.user).filter(name=plan.typed.get("dag", "").strip())
    is_planner = rights.holds_everywhere(Role.OPERATOR) or own_dag.exists()
    if plan.state == PlanState.BLOCKED and is_planner:
        return go_to(request, f"{reverse('new_backfill')}?plan={pk}")
    user, action = request.user.get_username(), Action.objects.filter(plan=plan).first()
    revision = (plan.state, plan.progress, action and (action.state, action.message))

    def context() -> dict[str, Any]:
        return _preview(plan, action, user) | {"is_planner": is_planner, "barred": plan.barred_dags(rights)}

    return live_page(request, "plan.html", [plan.deployment], context, revision)


def _preview(plan: Plan, action: Action | None, launcher: str) -> dict[str, Any]:
    runs, wanted, zone = plan.runs, plan.request, plan.zone
    stretches = preview.stretches(runs, wanted)
    rows = [
        ([period_name(period, zone) for period in stretch.ends], stretch)
        for stretch in stretches[: MOST_STRETCHES + MOST_FOLDED_STRETCHES]
    ]
    kinds = Counter((run.step, preview.label(run, wanted.mode)) for run in runs)
    return {
        "plan": plan,
        "wanted": wanted,
        "to_run": [(task_id, role) for task_id, role in plan.tasks.roles if task_id in plan.tasks.to_run],
        "grid": preview_of(runs, zone, wanted.mode),
        "legend": [(*kind, number) for kind, number in kinds.items()],
        "stretches": rows[:MOST_STRETCHES],
        "folded_stretches": rows[MOST_STRETCHES:],
        "more_stretches": len(stretches) - len(rows),
        "has_ds": bool(runs and runs[0].period.ds),
        "has_other_ds": any(preview.has_other_ds(run.period, zone) for run in runs),
        "stop_rule": plan_text.on_failure(plan),
        "takes": None if plan.seconds is None else timedelta(seconds=plan.seconds),
        "ends": plan.ends if wanted.pace.start_at or wanted.pace.window else None,
        "action": action,
        "replacement": Plan.objects.filter(replaces=plan).only("pk").first(),
        "audience": audience_of(plan, launcher),
        "is_sending": bool(settings.EMAIL_HOST),
    }


@require_POST
def launch(request: HttpRequest, pk: int) -> HttpResponse:
    plan = get_object_or_404(Plan.objects.defer("rows"), pk=pk)
    try:
        action = actions.launch(plan, user=request.user.get_username(), accepts_risk="accepts_risk" in request.POST)
    except PlainError as error:
        messages.error(request, str(error))
        return redirect("plan", pk)
    return redirect(f"{reverse('action', args=[action.pk])}?launching")
