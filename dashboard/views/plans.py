"""From the form to a plan, and from the plan to its launch."""

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from itertools import groupby
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from backfills import actions
from backfills.alerts.recipients import audience_of
from backfills.errors import PlainError
from backfills.models import Action, Dag, Deployment, Plan
from backfills.models.plan import PlanState
from backfills.planning.dates import zone_names
from backfills.planning.facts import Remark
from backfills.planning.request import FIELDS, Blocked
from dashboard.forms import BackfillForm, default_conf
from dashboard.presenters.grid import preview_of
from dashboard.views.live import live_page
from dashboard.views.requests import go_to, whole_number

MOST_STRETCHES = 12


@require_http_methods(["GET", "HEAD", "POST"])
def new_backfill(request: HttpRequest) -> HttpResponse:
    deployments = list(Deployment.objects.all())
    if not deployments:
        return redirect("connect")
    fields = request.POST if request.method == "POST" else request.GET
    typed = {name: fields[name] for name in (*FIELDS, "deployment") if name in fields}
    if days := request.GET.getlist("day"):
        typed |= {"dates": ", ".join(days), "mode": "ordered"}
    blockers: list[Remark] = []
    plan = Plan.objects.defer("rows").filter(pk=whole_number(request, "plan") or 0).first()
    if plan and request.method != "POST":
        # Values in the address are an offer that was taken up, so the old blockers no longer apply.
        blockers = [] if typed else plan.blocker_remarks
        typed = {**plan.typed, "deployment": plan.deployment.name, **typed}

    writable = [each for each in deployments if not each.write_refusal]
    named = next((each for each in deployments if each.name == typed.get("deployment")), None)
    deployment = named or (writable or deployments)[0]
    if request.method == "POST":
        try:
            if named is None and (len(deployments) > 1 or typed.get("deployment")):
                raise Blocked(Remark("unknown_deployment", "deployment", "Choose a deployment."))
            return redirect("plan", actions.request_plan(deployment, typed, user=request.user.get_username()).pk)
        except Blocked as blocked:
            blockers, plan = blocked.blockers, None
    return _form_page(request, typed, deployment, deployments, blockers, plan)


def _form_page(
    request: HttpRequest,
    typed: dict[str, str],
    deployment: Deployment,
    deployments: list[Deployment],
    blockers: Iterable[Remark],
    plan: Plan | None,
) -> HttpResponse:
    context = _dag_context(deployment, typed.get("dag", ""))
    initial = {"zone": timezone.get_current_timezone_name(), "deployment": deployment.name}
    if plan is None and request.method != "POST":
        initial["conf"] = context["default_conf"]
    form = BackfillForm(initial | typed, deployments, blockers)
    context |= {"form": form, "plan": plan, "has_choice": len(deployments) > 1, "zones": sorted(zone_names())}
    return render(request, "new_backfill.html", context)


def _dag_context(deployment: Deployment, name: str) -> dict[str, Any]:
    dag = Dag.objects.filter(deployment=deployment, name=name.strip().replace("\0", "")).first()
    return {
        "deployment": deployment,
        "dag": dag,
        "dag_names": deployment.dags.filter(is_stale=False).order_by("name").values_list("name", flat=True),
        "default_conf": default_conf(dag),
    }


@require_safe
def dag_details(request: HttpRequest) -> HttpResponse:
    """What the form shows about the DAG that has just been chosen."""
    deployment = get_object_or_404(Deployment, name=request.GET.get("deployment", ""))
    return render(request, "parts/dag_details.html", _dag_context(deployment, request.GET.get("dag", "")))


@require_safe
def plan_page(request: HttpRequest, pk: int) -> HttpResponse:
    plan = get_object_or_404(Plan.objects.select_related("deployment").defer("rows"), pk=pk)
    if plan.state == PlanState.BLOCKED:
        return go_to(request, f"{reverse('new_backfill')}?plan={pk}")
    user, revision = request.user.get_username(), (plan.state, plan.progress)
    return live_page(request, "plan.html", [plan.deployment], lambda: _preview(plan, user), revision)


def _preview(plan: Plan, launcher: str) -> dict[str, Any]:
    runs = plan.runs
    stretches = [(label, list(group)) for label, group in groupby(runs, lambda run: run.label)]
    return {
        "plan": plan,
        "wanted": plan.request,
        "grid": preview_of(runs),
        "legend": [(*kind, number) for kind, number in Counter((run.step, run.label) for run in runs).items()],
        "stretches": [
            (label, len(group), group[0].period, group[-1].period) for label, group in stretches[:MOST_STRETCHES]
        ],
        "more_stretches": max(len(stretches) - MOST_STRETCHES, 0),
        "takes": None if plan.seconds is None else timedelta(seconds=plan.seconds),
        "action": Action.objects.filter(plan=plan).first(),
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
