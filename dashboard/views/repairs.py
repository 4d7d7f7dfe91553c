from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST

from backfills import repairs
from backfills.detectors.fault import Kind
from backfills.errors import PlainError
from backfills.linking import rebuilding
from backfills.models import Finding
from backfills.models.action_json import RerunOptions
from dashboard.views import rerun_options
from scheduler.loops.act import repair_preview


@require_http_methods(["GET", "HEAD", "POST"])
def repair(request: HttpRequest, pk: int) -> HttpResponse:
    finding = get_object_or_404(Finding.objects.select_related("dag", "backfill", "deployment"), pk=pk)
    options = RerunOptions(run_on_latest=True)
    try:
        if request.method == "POST":
            given = rerun_options.options_in(request.POST)
            action = repairs.request_repair(finding, user=request.user.get_username(), options=given)
            return redirect("action", action.pk)
        if request.GET:
            options = rerun_options.options_in(request.GET)
    except PlainError as error:
        messages.error(request, str(error))
    context = {"finding": finding, "repair": (preview := repair_preview.preview(finding, options)), "options": options}
    if not preview.refusal and finding.kind != Kind.BLOCKED:
        context |= rerun_options.context_for(finding.dag, repairs.runs_of(finding))
        context |= {"reruns_tasks": True, "has_failed": finding.kind == Kind.HIDDEN_FAILURE}
    return render(request, "repair.html", context)


@require_POST
def rebuild(request: HttpRequest, pk: int) -> HttpResponse:
    """Asks for the plan that rebuilds a finding's stale dates. Nothing is launched yet."""
    finding = get_object_or_404(Finding.objects.select_related("dag", "deployment"), pk=pk)
    try:
        plan = rebuilding.request_plan(
            finding, user=request.user.get_username(), options=RerunOptions(run_on_latest=True)
        )
    except PlainError as error:
        messages.error(request, str(error))
        return redirect("dag", finding.dag_id)
    return redirect("plan", plan.pk)
