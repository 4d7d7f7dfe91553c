from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from django.core.paginator import Page, Paginator
from django.db.models import Max
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import get_object_or_404
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from backfills import findings
from backfills.detectors.fault import Kind, Severity
from backfills.models import Backfill, Deployment, Finding
from backfills.models.finding import FindingQuerySet
from dashboard.presenters import attention
from dashboard.views.live import live_page
from dashboard.views.requests import go_back, whole_number

PAGE_SIZE = 20
UNDO_OFFERED_FOR = timedelta(minutes=2)
SHOWN = {"": "Needs attention", "open": "Open", "acknowledged": "Acknowledged", "resolved": "Resolved", "all": "All"}
_TEXT_FILTERS = {
    "q": "dag__name__icontains",
    "deployment": "deployment__name",
    "kind": "kind",
    "severity": "severity",
    "status": "backfill__status",
}
_NUMBER_FILTERS = {"backfill": "backfill", "id": "pk", "newest": "pk__lte"}


@require_safe
def finding_list(request: HttpRequest) -> HttpResponse:
    return live_page(
        request, "findings.html", list(Deployment.objects.visible_to(request.user)), lambda: _context(request)
    )


def _context(request: HttpRequest) -> dict[str, Any]:
    everything = Finding.objects.visible_to(request.user)
    found = {
        "open": everything.unresolved(),
        "acknowledged": everything.exclude(acknowledged_at=None),
        "resolved": everything.exclude(resolved_at=None),
        "all": everything,
    }.get(request.GET.get("show", ""), everything.needing_attention())
    lookups, span = _lookups(request), _span(request)
    found = (found.between(*span) if span else found).filter(**lookups)
    number = request.GET.get("page")
    page: Page[Any]
    if span or request.GET.get("show"):
        page = Paginator(found.select_related("dag", "backfill", "deployment").worst_first(), PAGE_SIZE).get_page(
            number
        )
        rows: Sequence[object] = list(page)
    else:
        page = Paginator(attention.entries_of(found), PAGE_SIZE).get_page(number)
        rows = attention.rows_of(list(page), filters_of(request))
    return {
        "page": page,
        "rows": rows,
        "finding_count": found.count(),
        "span": span,
        "storm_query": _storm_query(request, found) if span else "",
        "shown": SHOWN.items(),
        "kinds": list(Kind),
        "severities": list(reversed(Severity)),
        "of_backfill": Backfill.objects.visible_to(request.user)
        .select_related("dag")
        .filter(pk=lookups.get("backfill", 0))
        .first(),
        **({} if request.GET.get("show") else undo_offer(request)),
        "is_filtered": bool(lookups or span or request.GET.get("show")),
    }


def _storm_query(request: HttpRequest, listed: FindingQuerySet) -> str:
    """The query that acknowledges a storm as its own page lists it. Empty if none of it needs attention."""
    newest = listed.needing_attention().aggregate(newest=Max("pk"))["newest"]
    return urlencode({**request.GET.dict(), "newest": newest}) if newest and request.GET.get("kind") else ""


def filters_of(request: HttpRequest) -> dict[str, str]:
    """The parameters of a page that narrow a list of findings."""
    return {name: text for name in (*_TEXT_FILTERS, *_NUMBER_FILTERS) if (text := request.GET.get(name, "").strip())}


def _lookups(request: HttpRequest) -> dict[str, Any]:
    texts = {lookup: request.GET.get(name, "").strip() for name, lookup in _TEXT_FILTERS.items()}
    numbers = {lookup: whole_number(request, name) for name, lookup in _NUMBER_FILTERS.items()}
    return {lookup: value for lookup, value in {**texts, **numbers}.items() if value}


def _span(request: HttpRequest) -> tuple[datetime, datetime] | None:
    first, last = (_time(request.GET.get(name, "")) for name in ("since", "until"))
    return (first, last) if first and last else None


def _time(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (OverflowError, ValueError):
        return None


@require_POST
def acknowledge(request: HttpRequest, pk: int) -> HttpResponse:
    finding = get_object_or_404(Finding, pk=pk)
    findings.acknowledge(finding, user=request.user.get_username(), now=timezone.now())
    request.session["acknowledged"] = pk
    request.session.pop("acknowledged_together", None)
    return go_back(request)


@require_POST
def acknowledge_storm(request: HttpRequest) -> HttpResponse:
    """Acknowledge a storm as it was shown. What has joined it since stays."""
    lookups, span, now = _lookups(request), _span(request), timezone.now()
    if not (span and {"kind", "pk__lte"} <= lookups.keys()):
        return HttpResponseBadRequest("A storm is named by kind, since, until and newest.", content_type="text/plain")
    shown = Finding.objects.operable_by(request.user).needing_attention().between(*span).filter(**lookups)
    if storm := list(shown.prefetch_related("backfill__deployment")):
        findings.acknowledge_all(storm, user=request.user.get_username(), now=now)
        request.session["acknowledged_together"] = now.isoformat()
        request.session.pop("acknowledged", None)
    return go_back(request)


@require_POST
def unacknowledge_storm(request: HttpRequest) -> HttpResponse:
    findings.unacknowledge_all(list(_acknowledged_together(request)))
    return go_back(request)


@require_POST
def unacknowledge(request: HttpRequest, pk: int) -> HttpResponse:
    findings.unacknowledge(get_object_or_404(Finding, pk=pk))
    return go_back(request)


def _acknowledged_together(request: HttpRequest) -> FindingQuerySet:
    at = _time(request.session.get("acknowledged_together", ""))
    if at is None or timezone.now() - at > UNDO_OFFERED_FOR:
        return Finding.objects.none()
    return Finding.objects.operable_by(request.user).filter(
        acknowledged_at=at, acknowledged_by=request.user.get_username()
    )


def undo_offer(request: HttpRequest) -> dict[str, Any]:
    """What a page needs to offer undoing the reader's latest acknowledgement."""
    return {
        "just_acknowledged": just_acknowledged(request),
        "acknowledged_together": _acknowledged_together(request).count(),
    }


def just_acknowledged(request: HttpRequest) -> Finding | None:
    """The reader's latest acknowledgement, while it is fresh enough to have been a slip."""
    if "acknowledged" not in request.session:
        return None
    recent = Finding.objects.visible_to(request.user).filter(acknowledged_at__gt=timezone.now() - UNDO_OFFERED_FOR)
    latest = recent.filter(pk=request.session["acknowledged"]).first()
    return latest if latest and latest.can_be_reopened else None
