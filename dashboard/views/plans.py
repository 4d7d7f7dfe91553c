"""From the form to a plan, and from the plan to its launch."""

from collections import Counter
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.db.models import Case, When
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from backfills import actions, wording
from backfills.alerts.recipients import audience_of
from backfills.errors import PlainError
from backfills.models import Action, Dag, Deployment, Plan
from backfills.models.plan import PlanState
from backfills.planning import preview
from backfills.planning.dates import zone_names
from backfills.planning.facts import PlanIssue
from backfills.planning.request import FIELDS, Blocked
from dashboard.auth.access import may_use
from dashboard.presenters.grid import period_name, preview_of
from dashboard.views.forms import BackfillForm, default_conf, default_zone
from dashboard.views.live import live_page
from dashboard.views.requests import go_to, whole_number

MOST_NAMES = 50
MOST_STRETCHES = 12
MOST_FOLDED_STRETCHES = 1000
FORM_FIELDS = (*FIELDS, "deployment", "is_zone_typed")


@require_http_methods(["GET", "HEAD", "POST"])
def new_backfill(request: HttpRequest) -> HttpResponse:
    deployments = list(Deployment.objects.all())
    if not deployments:
        return redirect("connect")
    # An offer's button sends the form as it stands, to an address that holds the offered values.
    typed = {name: fields[name] for fields in (request.POST, request.GET) for name in FORM_FIELDS if name in fields}
    if days := request.GET.getlist("day"):
        typed |= {"dates": ", ".join(days), "mode": "ordered"}
    blockers: list[PlanIssue] = []
    warnings: list[PlanIssue] = []
    plan = Plan.objects.defer("rows").filter(pk=whole_number(request, "plan") or 0).first()
    if plan and request.method != "POST":
        # Values in the address are an offer that was taken up, so the old blockers no longer apply.
        if plan.blockers and not typed:
            blockers, warnings = plan.blocker_remarks, plan.warning_remarks
        typed = {"zone": "UTC", **plan.typed, "deployment": plan.deployment.name, **typed}

    writable = [each for each in deployments if not each.write_refusal]
    named = next((each for each in deployments if each.name == typed.get("deployment")), None)
    deployment = named or (writable or deployments)[0]
    context = _dag_context(deployment, typed.get("dag", ""))
    if not typed.get("zone", "").strip():
        typed["zone"] = context["default_zone"]
    if request.method == "POST":
        try:
            if named is None and (len(deployments) > 1 or typed.get("deployment")):
                raise Blocked(PlanIssue("unknown_deployment", "deployment", "Choose a deployment."))
            return redirect("plan", actions.request_plan(deployment, typed, user=request.user.get_username()).pk)
        except Blocked as blocked:
            blockers, plan = blocked.blockers, None

    initial = {"deployment": deployment.name}
    if plan is None and request.method != "POST":
        initial["conf"] = context["default_conf"]
    form = BackfillForm(initial | typed, deployments, blockers, warnings)
    context["dag_names"] = _names_like(deployment, typed.get("dag", ""))
    context |= {"form": form, "plan": plan, "has_choice": len(deployments) > 1, "zones": sorted(zone_names())}
    return render(request, "new_backfill.html", context)


def _dag_context(deployment: Deployment, name: str) -> dict[str, Any]:
    dag = Dag.objects.filter(deployment=deployment, name=name.strip().replace("\0", "")).first()
    return {
        "deployment": deployment,
        "dag": dag,
        "default_conf": default_conf(dag),
        "default_zone": default_zone(dag),
    }


def _names_like(deployment: Deployment, text: str) -> list[str]:
    """The names that hold this text, those that begin with it first."""
    wanted = text.strip().replace("\0", "")[:250]
    dags = deployment.dags.filter(is_stale=False, name__icontains=wanted)
    dags = dags.order_by(Case(When(name__istartswith=wanted, then=0), default=1), "name")
    return list(dags.values_list("name", flat=True)[:MOST_NAMES])


@require_safe
def dag_names(request: HttpRequest) -> HttpResponse:
    """The choices that the form offers for what has been typed of a DAG's name."""
    deployment = get_object_or_404(Deployment, name=request.GET.get("deployment", ""))
    return render(request, "parts/dag_names.html", {"dag_names": _names_like(deployment, request.GET.get("dag", ""))})


@require_safe
def dag_details(request: HttpRequest) -> HttpResponse:
    """What the form shows about the DAG that has just been chosen."""
    deployment = get_object_or_404(Deployment, name=request.GET.get("deployment", ""))
    return render(request, "parts/dag_details.html", _dag_context(deployment, request.GET.get("dag", "")))


@require_safe
def plan_page(request: HttpRequest, pk: int) -> HttpResponse:
    plan = get_object_or_404(Plan.objects.select_related("deployment").defer("rows"), pk=pk)
    if plan.state == PlanState.BLOCKED and may_use(request.user, "new_backfill"):
        return go_to(request, f"{reverse('new_backfill')}?plan={pk}")
    user, action = request.user.get_username(), Action.objects.filter(plan=plan).first()
    revision = (plan.state, plan.progress, action and (action.state, action.message))
    return live_page(request, "plan.html", [plan.deployment], lambda: _preview(plan, action, user), revision)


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
        "grid": preview_of(runs, zone, wanted.mode),
        "legend": [(*kind, number) for kind, number in kinds.items()],
        "stretches": rows[:MOST_STRETCHES],
        "folded_stretches": rows[MOST_STRETCHES:],
        "more_stretches": len(stretches) - len(rows),
        "has_ds": bool(runs and runs[0].period.ds),
        "has_other_ds": any(preview.has_other_ds(run.period, zone) for run in runs),
        "stop_rule": wording.stop_rule(wanted.failure_limit),
        "takes": None if plan.seconds is None else timedelta(seconds=plan.seconds),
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
