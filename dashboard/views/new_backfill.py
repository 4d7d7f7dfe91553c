"""The New backfill form, from its first answer to a plan."""

from typing import Any

from django.db.models import Case, When
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from backfills import actions, never_rerun
from backfills.hiding import screen
from backfills.models import Backfill, Dag, Deployment, Plan
from backfills.planning import params
from backfills.planning.dates import zone_names
from backfills.planning.facts import PlanIssue
from backfills.planning.request import DEFAULT_CAP, FIELDS, NAME_FIELDS, Blocked
from backfills.planning.selection import parse_names
from dashboard.presenters.form_links import request_of
from dashboard.presenters.task_picker import Picker
from dashboard.views.forms import BackfillForm, default_cap, default_zone
from dashboard.views.requests import whole_number

MOST_NAMES = 50
FORM_FIELDS = (*FIELDS, "deployment", "is_zone_typed")


@require_http_methods(["GET", "HEAD", "POST"])
def new_backfill(request: HttpRequest) -> HttpResponse:
    user = request.user
    deployments = list(Deployment.objects.operable_by(user))
    if not deployments:
        return redirect("deployments" if Deployment.objects.exists() else "connect")
    # An offer's button sends the form as it stands, to an address that holds the offered values.
    typed, is_sent = _typed(request.POST) | _typed(request.GET), request.method == "POST"
    if days := request.GET.getlist("day"):
        typed["dates"] = ", ".join(days)
    blockers: list[PlanIssue] = []
    warnings: list[PlanIssue] = []
    plan = Plan.objects.visible_to(user).defer("rows").filter(pk=whole_number(request, "plan") or 0).first()
    if plan and not is_sent:
        # Values in the address are an offer that was taken up, so the old blockers no longer apply.
        if plan.blockers and not typed:
            blockers, warnings = plan.blocker_remarks, plan.warning_remarks
        earlier_fields = {"zone": "UTC", "run_on_latest": "", **_without_hidden_dags(plan.typed)}
        typed = {**earlier_fields, "deployment": plan.deployment.name, **typed}
    elif not is_sent and (
        earlier := Backfill.objects.visible_to(user).filter(pk=whole_number(request, "again") or 0).first()
    ):
        typed = _without_hidden_dags(request_of(earlier)) | typed

    writable = [each for each in deployments if not each.write_refusal]
    named = next((each for each in deployments if each.name == typed.get("deployment")), None)
    deployment = named or (writable or deployments)[0]
    dag = _dag_named(deployment, typed.get("dag", ""))
    described = dag.definition.described_params if dag else {}
    if not typed.get("zone", "").strip():
        typed["zone"] = default_zone(dag)
    if is_sent:
        try:
            if named is None and (len(deployments) > 1 or typed.get("deployment")):
                raise Blocked(PlanIssue("unknown_deployment", "deployment", "Choose a deployment."))
            actions.require_rights(user, deployment, typed)
            whole = _with_its_cap(typed, dag) | {"conf": params.merged(described, typed)}
            return redirect("plan", actions.request_plan(deployment, whole, user=request.user.get_username()).pk)
        except Blocked as blocked:
            blockers, plan = blocked.blockers, None
    else:
        typed |= params.split(described, typed.get("conf", ""))

    context = _context(deployment, dag, typed, deployments, blockers, warnings)
    context["dag_names"] = _names_like(user, deployment, typed.get("dag", ""))
    context |= {"plan": plan, "has_choice": len(deployments) > 1, "zones": sorted(zone_names())}
    return render(request, "new_backfill.html", context)


def _without_hidden_dags(typed: dict[str, str]) -> dict[str, str]:
    if not screen():
        return typed
    return typed | {
        "with_dags": " ".join(each for each in parse_names(typed.get("with_dags", "")) if each not in screen().names)
    }


def _typed(fields: QueryDict) -> dict[str, str]:
    """A field of names comes as its ticked boxes and its pattern."""
    return {
        name: " ".join(fields.getlist(name)).strip() if name in NAME_FIELDS else fields.get(name, "")
        for name in fields
        if name in FORM_FIELDS or name.startswith(params.PREFIX)
    }


def _with_its_cap(typed: dict[str, str], dag: Dag | None) -> dict[str, str]:
    is_settled = typed.get("max_active_runs", "").strip() or default_cap(dag) == DEFAULT_CAP
    return typed if is_settled else typed | {"max_active_runs": str(default_cap(dag))}


def _dag_named(deployment: Deployment, name: str) -> Dag | None:
    dag = deployment.dags.named(name)
    return None if dag is None or screen().hides(dag.pk) else dag


def _context(
    deployment: Deployment,
    dag: Dag | None,
    typed: dict[str, str],
    deployments: list[Deployment],
    blockers: list[PlanIssue],
    warnings: list[PlanIssue],
) -> dict[str, Any]:
    picker = Picker(_with_its_cap(typed, dag), never_rerun.known_dag(dag))
    initial = {"deployment": deployment.name, "run_on_latest": "yes", **typed, **picker.patterns(typed)}
    return {
        "deployment": deployment,
        "dag": dag,
        "awaits_tasks": dag is not None and dag.ask_for_definition(),
        "default_zone": default_zone(dag),
        "default_cap": default_cap(dag),
        "form": BackfillForm(initial, deployments, blockers, warnings, dag),
        "picker": picker,
        "marks": dag.never_rerun.all() if dag else (),
    }


def _names_like(user: object, deployment: Deployment, text: str) -> list[str]:
    """The names that hold this text, those that begin with it first."""
    wanted = text.strip().replace("\0", "")[:250]
    dags = deployment.dags.operable_by(user).filter(is_stale=False, name__icontains=wanted)
    dags = dags.order_by(Case(When(name__istartswith=wanted, then=0), default=1), "name")
    return list(dags.values_list("name", flat=True)[:MOST_NAMES])


@require_safe
def dag_names(request: HttpRequest) -> HttpResponse:
    """The choices that the form offers for what has been typed of a DAG's name."""
    deployment = get_object_or_404(Deployment.objects.visible_to(request.user), name=request.GET.get("deployment", ""))
    return render(
        request,
        "parts/dag_names.html",
        {"dag_names": _names_like(request.user, deployment, request.GET.get("dag", ""))},
    )


@require_safe
def dag_details(request: HttpRequest) -> HttpResponse:
    """The parts of the form that depend on the DAG which has just been chosen."""
    return _part(request, "parts/dag_chosen.html", _typed(request.GET))


@require_POST
def answers(request: HttpRequest) -> HttpResponse:
    """What the answers so far come to: the tasks that run, and the kind of backfill. It stores nothing."""
    return _part(request, "parts/answers.html", _typed(request.POST))


def _part(request: HttpRequest, template: str, typed: dict[str, str]) -> HttpResponse:
    deployment = get_object_or_404(Deployment.objects.visible_to(request.user), name=typed.get("deployment", ""))
    dag = _dag_named(deployment, typed.get("dag", ""))
    return render(request, template, _context(deployment, dag, typed, [], [], []))
