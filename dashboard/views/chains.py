"""A chain's page and its controls."""

from typing import Any

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_safe

from backfills import actions
from backfills.errors import PlainError
from backfills.linking import chain_report, chains
from backfills.models import Action, BackfillRun, Chain, Finding
from backfills.models.action import ActionKind
from backfills.pacing import trials
from backfills.progress import at_work
from dashboard.presenters import strips
from dashboard.presenters.progress import segments
from dashboard.views import rerun_options
from dashboard.views.live import live_page
from dashboard.views.pace import change_pace
from dashboard.views.requests import whole_number

MOST_FINDINGS = 10


@require_safe
def chain_page(request: HttpRequest, pk: int) -> HttpResponse:
    chain = _chain(pk)
    return live_page(request, "chain.html", [chain.deployment], lambda: _context(request, chain), is_shared=True)


def _context(request: HttpRequest, chain: Chain) -> dict[str, Any]:
    shown = chain.shown_members
    runs = BackfillRun.objects.filter(backfill__in=shown).select_related("backfill__dag")
    picked, now = runs.filter(pk=whole_number(request, "date") or 0).first(), chain.deployment.airflow_now()
    for member in chain.members:
        member.ask_for_tasks()
    findings = Finding.objects.unresolved().filter(backfill__in=shown).select_related("dag", "backfill", "deployment")
    is_foreseen = chain.likely_end and not chain.deployment.is_stale
    return {
        "chain": chain,
        "controls": {kind.value for kind in chains.CONTROLS if not chains.refusal(chain, kind)},
        "actions": Action.objects.filter(backfill__in=shown, finished_at=None).select_related("dag").order_by("pk"),
        "segments": segments(chain.counts),
        "remaining": sum(each.remaining for each in chain.members),
        "total": sum(each.total for each in chain.members),
        "time_left": chain.likely_end - now if is_foreseen and chain.likely_end else None,
        "trial": trials.lines(chain.root) if chain.root in shown and trials.awaits_consent(chain.root) else [],
        "held": chain_report.held_lines(chain),
        "triggered": chain_report.triggered_lines(chain),
        "findings": findings.worst_first()[:MOST_FINDINGS],
        "picture": strips.strips_of(shown, picked),
        "panel": strips.panel_of(picked) if picked else None,
    }


@require_http_methods(["GET", "HEAD", "POST"])
def control(request: HttpRequest, pk: int, kind: str) -> HttpResponse:
    """GET asks for confirmation, saying what will happen; POST accepts the actions."""
    chain = _chain(pk)
    if kind not in chains.CONTROLS:
        raise Http404
    chosen, user = ActionKind(kind), request.user.get_username()
    try:
        if chosen == ActionKind.SET_PACE and not chains.refusal(chain, chosen):
            return change_pace(request, chain, lambda pace: chains.control(chain, chosen, user=user, pace=pace))
        if request.method == "POST":
            options = rerun_options.options_in(request.POST) if chosen == ActionKind.RETRY else None
            chains.control(chain, chosen, user=user, options=options)
        elif reason := chains.refusal(chain, chosen):
            raise PlainError(reason)
        else:
            return _confirmation(request, chain, chosen)
    except PlainError as error:
        messages.error(request, str(error))
    return redirect("chain", pk)


def _confirmation(request: HttpRequest, chain: Chain, kind: ActionKind) -> HttpResponse:
    owed = ((each, list(actions.retryable(each).values_list("ordinal", flat=True))) for each in chain.members)
    stoppable = chains.takers(chain, ActionKind.STOP) if kind in (ActionKind.CANCEL, ActionKind.STOP) else []
    context = {
        "chain": chain,
        "kind": kind,
        "dates": [(each.dag.name, each.dates_of(ordinals)) for each, ordinals in owed if ordinals],
        "at_work": [line for each in stoppable for line in at_work.lines(each)],
        "stop_url": reverse("chain_control", args=[chain.pk, "stop"]),
    }
    return render(request, "chain_control.html", context)


def _chain(pk: int) -> Chain:
    return get_object_or_404(Chain.objects.select_related("deployment", "root__dag"), pk=pk)
