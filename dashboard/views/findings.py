from datetime import timedelta
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from backfills import findings
from backfills.detectors.fault import Kind, Severity
from backfills.models import Backfill, Deployment, Finding
from dashboard.views.live import live_page
from dashboard.views.requests import go_back, whole_number

PAGE_SIZE = 20
UNDO_OFFERED_FOR = timedelta(minutes=2)
SHOWN = {"": "Needs attention", "open": "Open", "acknowledged": "Acknowledged", "resolved": "Resolved", "all": "All"}


@require_safe
def finding_list(request: HttpRequest) -> HttpResponse:
    return live_page(request, "findings.html", list(Deployment.objects.all()), lambda: _context(request))


def _context(request: HttpRequest) -> dict[str, Any]:
    everything = Finding.objects.all()
    found = {
        "open": everything.unresolved(),
        "acknowledged": everything.exclude(acknowledged_at=None),
        "resolved": everything.exclude(resolved_at=None),
        "all": everything,
    }.get(request.GET.get("show", ""), everything.needing_attention())
    filters = {
        "dag__name__icontains": request.GET.get("q", "").strip(),
        "deployment__name": request.GET.get("deployment"),
        "kind": request.GET.get("kind"),
        "severity": request.GET.get("severity"),
        "backfill": whole_number(request, "backfill"),
        "pk": whole_number(request, "id"),
    }
    chosen = {lookup: value for lookup, value in filters.items() if value}
    found = found.filter(**chosen).select_related("dag", "backfill", "deployment").worst_first()
    return {
        "page": Paginator(found, PAGE_SIZE).get_page(request.GET.get("page")),
        "shown": SHOWN.items(),
        "kinds": list(Kind),
        "severities": list(reversed(Severity)),
        "of_backfill": Backfill.objects.select_related("dag").filter(pk=filters["backfill"] or 0).first(),
        "just_acknowledged": None if request.GET.get("show") else just_acknowledged(request),
        "is_filtered": bool(chosen or request.GET.get("show")),
    }


@require_POST
def acknowledge(request: HttpRequest, pk: int) -> HttpResponse:
    finding = get_object_or_404(Finding, pk=pk)
    findings.acknowledge(finding, user=request.user.get_username(), now=timezone.now())
    request.session["acknowledged"] = pk
    return go_back(request)


@require_POST
def unacknowledge(request: HttpRequest, pk: int) -> HttpResponse:
    findings.unacknowledge(get_object_or_404(Finding, pk=pk))
    return go_back(request)


def just_acknowledged(request: HttpRequest) -> Finding | None:
    """The reader's latest acknowledgement, while it is fresh enough to have been a slip."""
    if "acknowledged" not in request.session:
        return None
    recent = Finding.objects.filter(acknowledged_at__gt=timezone.now() - UNDO_OFFERED_FOR)
    latest = recent.filter(pk=request.session["acknowledged"]).first()
    return latest if latest and latest.can_be_reopened else None
