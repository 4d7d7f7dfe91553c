"""The page on which the pace of a backfill or of a chain is changed."""

from collections.abc import Callable

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from backfills import actions
from backfills.models import Backfill, Chain
from backfills.pacing.pace import FIELDS, Pace
from backfills.planning.request import Blocked
from dashboard.views.forms import PaceForm


def change_pace(request: HttpRequest, target: Backfill | Chain, apply: Callable[[Pace], object]) -> HttpResponse:
    """Times are read in the DAG's zone, as in the form that made it."""
    route, zone = ("chain", target.root.dag.zone) if isinstance(target, Chain) else ("backfill", target.dag.zone)
    typed, blockers = target.pace.as_typed(zone), []
    if request.method == "POST":
        typed = {name: request.POST.get(name, "") for name in FIELDS}
        try:
            apply(actions.changed_pace(target.pace, typed, zone, target.deployment.airflow_now()))
        except Blocked as blocked:
            blockers = blocked.blockers
        else:
            return redirect(route, target.pk)
    return render(
        request, "pace.html", {"target": target, "route": route, "zone": zone, "form": PaceForm(typed, blockers)}
    )
