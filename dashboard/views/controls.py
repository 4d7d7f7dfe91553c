"""A backfill's controls. GET asks for confirmation, saying what will happen; POST accepts the action."""

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods

from backfills import actions, admission, wording
from backfills.errors import PlainError
from backfills.models import Backfill
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from backfills.planning.request import parse_cap, parse_failure_limit
from backfills.progress import at_work
from backfills.storage.bulk import Among
from dashboard.views import rerun_options
from dashboard.views.pace import change_pace
from dashboard.views.requests import ordinals_in, pick_text

KINDS = (
    *(ActionKind.PAUSE, ActionKind.RESUME, ActionKind.CANCEL),
    *(ActionKind.RETRY, ActionKind.SKIP, ActionKind.SET_CAP, ActionKind.SET_STOP_RULE),
    *(ActionKind.SET_PACE, ActionKind.CONTINUE, ActionKind.STOP),
)


@require_http_methods(["GET", "HEAD", "POST"])
def control(request: HttpRequest, pk: int, kind: str) -> HttpResponse:
    backfill = get_object_or_404(Backfill.objects.select_related("dag", "deployment"), pk=pk)
    if kind not in KINDS:
        raise Http404
    chosen, fields = ActionKind(kind), request.POST if request.method == "POST" else request.GET
    user = request.user.get_username()
    try:
        if chosen == ActionKind.SET_PACE and not actions.refusal(backfill, chosen):
            return change_pace(request, backfill, lambda pace: actions.control(backfill, chosen, user=user, pace=pace))
        ordinals = ordinals_in(fields["pick"]) if fields.get("pick") else None
        if fields.get("pick") and ordinals is None:
            raise PlainError("The selection should look like 1-3,7.")
        if request.method != "POST":
            return _confirmation(request, backfill, chosen, ordinals)
        cap = parse_cap(fields.get("cap", "")) if chosen == ActionKind.SET_CAP else None
        is_rule = chosen == ActionKind.SET_STOP_RULE
        limit = parse_failure_limit(fields.get("stop_after_failures", "")) if is_rule else None
        options = rerun_options.options_in(fields) if chosen == ActionKind.RETRY else None
        actions.control(
            backfill, chosen, user=user, ordinals=ordinals, cap=cap, stop_after_failures=limit, options=options
        )
        if chosen == ActionKind.RETRY and (note := admission.idle_note(backfill.dag, backfill)):
            messages.warning(request, note)
    except PlainError as error:
        messages.error(request, str(error))
    return redirect("backfill", pk)


def _confirmation(request: HttpRequest, backfill: Backfill, kind: ActionKind, picked: set[int] | None) -> HttpResponse:
    if reason := actions.refusal(backfill, kind):
        raise PlainError(reason)
    ordinals = set(actions.retryable(backfill).values_list("ordinal", flat=True)) if picked is None else picked
    context = {
        "backfill": backfill,
        "kind": kind,
        "pick": pick_text(ordinals),
        "number": len(ordinals),
        "dates": backfill.dates_of(ordinals),
        "idle_note": admission.idle_note(backfill.dag, backfill),
        "stretches": len(wording.stretches(ordinals)),
    }
    if kind in (ActionKind.CANCEL, ActionKind.STOP) and not actions.refusal(backfill, ActionKind.STOP):
        context |= {"at_work": at_work.lines(backfill), "stop_url": reverse("control", args=[backfill.pk, "stop"])}
    if kind == ActionKind.RETRY:
        runs = backfill.runs.filter(Among("ordinal", ordinals)).values("dag_run")
        context |= rerun_options.context_for(backfill.dag, backfill.dag.runs.filter(pk__in=runs))
        context["options"] = RerunOptions(run_on_latest=backfill.run_on_latest)
    return render(request, "control.html", context)
