from typing import Any

from django.core.paginator import Paginator
from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.urls import reverse
from django.views.decorators.http import require_POST, require_safe

from backfills import actions
from backfills.models import Action, Backfill, Deployment, Finding
from backfills.models.action import ActionState
from backfills.progress.outcomes import FAILURES
from backfills.progress.status import ACTIVE, Status
from backfills.records import Origin
from backfills.rights import Role, dags_in, rights_of
from backfills.storage.bulk import Among
from dashboard.presenters import attention
from dashboard.presenters.progress import Progress
from dashboard.views.findings import undo_offer
from dashboard.views.live import live_page
from dashboard.views.requests import go_back, go_to

MOST_FINDINGS = 6
MOST_FAILED = 4
PAGE_SIZE = 25
# In the filter, a blank is all of the reader's teams, and one team is its name after "=".
EVERY_TEAM = "all"


@require_safe
def overview(request: HttpRequest) -> HttpResponse:
    deployments = list(Deployment.objects.visible_to(request.user))
    if not (deployments or Deployment.objects.exists()):
        return go_to(request, reverse("connect"))
    return live_page(request, "overview.html", deployments, lambda: _context(request))


@require_POST
def dismiss(request: HttpRequest, undo: bool = False) -> HttpResponse:
    """Take backfills that ended with failures off "Needs attention", or put them back."""
    texts = request.POST.get("backfills", "").split(",")
    if not all(text.isdecimal() and len(text) < 16 for text in texts):
        return HttpResponseBadRequest("Name the backfills by their ids, such as 3,7.", content_type="text/plain")
    named = Backfill.objects.operable_by(request.user).filter(Among("id", {int(text) for text in texts}))
    actions.dismiss(list(named.values_list("pk", flat=True)), user=request.user.get_username(), undo=undo)
    return go_back(request)


def _context(request: HttpRequest) -> dict[str, Any]:
    user, grants = request.user, rights_of(request.user).grants
    team = request.GET.get("team", "") if grants else EVERY_TEAM
    areas = [each.area for each in grants if team in ("", f"={each.team}")]
    scope = of_teams = Q() if team == EVERY_TEAM else Q(dag__in=dags_in(areas))
    if search := request.GET.get("q", "").strip():
        scope &= Q(dag__name__icontains=search)
    if deployment := request.GET.get("deployment"):
        scope &= Q(deployment__name=deployment)
    findings = Finding.objects.visible_to(user).unresolved().filter(scope)
    backfills = Backfill.objects.visible_to(user).filter(scope).select_related("dag", "deployment")
    if status := request.GET.get("status"):
        backfills, findings = backfills.filter(status=status), findings.filter(backfill__status=status)
    if origin := next((each for each in Origin if each == request.GET.get("origin")), None):
        backfills = backfills.of_origin(origin)
        findings = findings.filter(backfill__in=Backfill.objects.of_origin(origin))

    at_work = backfills.filter(status__in=ACTIVE)
    active = Paginator((at_work if origin else at_work.without_echoes()).order_by("-created_at", "-pk"), PAGE_SIZE)
    finished = Paginator(backfills.for_a_list().exclude(status__in=ACTIVE).order_by("-ended_at", "-pk"), PAGE_SIZE)
    pages = active.get_page(request.GET.get("active_page")), finished.get_page(request.GET.get("page"))
    shown = Finding.objects.unresolved().filter(backfill__in=[backfill for page in pages for backfill in page])
    flags = dict(shown.values_list("backfill").annotate(tally=Count("*")))
    active_rows, finished_rows = (
        [(backfill, Progress.of(backfill), flags.get(backfill.pk, 0)) for backfill in page] for page in pages
    )
    entries = attention.entries_of(findings.needing_attention())
    failed = (backfills if origin else backfills.without_echoes()).with_failures_left().order_by("-ended_at", "-pk")
    failed_ids = list(failed.values_list("pk", flat=True))
    return {
        "failed": [(each, sum(each.counts.get(outcome, 0) for outcome in FAILURES)) for each in failed[:MOST_FAILED]],
        "failed_count": len(failed_ids),
        "every_failed": ",".join(map(str, failed_ids)),
        "findings": attention.rows_of(entries[:MOST_FINDINGS], {"q": search, "status": status or ""}),
        "has_more_findings": len(entries) > MOST_FINDINGS,
        **findings.aggregate(
            finding_count=Count("pk", filter=Q(acknowledged_at=None)), acknowledged_count=Count("acknowledged_at")
        ),
        **undo_offer(request),
        "asking": Action.objects.visible_to(user)
        .filter(of_teams, Q(state=ActionState.ASKING) | Q(is_queued=True), finished_at=None)
        .select_related("dag")
        .order_by("is_queued", "pk")[:MOST_FINDINGS],
        "active": pages[0],
        "active_rows": active_rows,
        "ends": sorted(row.forecast.latest for _, row, _ in active_rows if row.forecast and row.time_left is not None),
        "finished": pages[1],
        "finished_rows": finished_rows,
        "teams": [each.team for each in grants],
        "sees_all": rights_of(user).holds_everywhere(Role.VIEWER),
        "statuses": list(Status),
        "origins": list(Origin),
        "is_filtered": bool(search or deployment or status or origin),
    }
