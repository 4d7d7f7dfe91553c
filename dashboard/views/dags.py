from collections import Counter
from datetime import date, timedelta
from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST, require_safe

from backfills import never_rerun
from backfills.errors import PlainError
from backfills.hiding import screen
from backfills.linking import date_rules, links
from backfills.models import Dag, Deployment, LinkWatch
from backfills.planning.dates import YEARS, day_start
from backfills.progress import coverage, purged
from backfills.progress.coverage import Absence
from dashboard.presenters.calendar import WORST_FIRST, hours_of, months_of
from dashboard.presenters.form_links import FormLinks
from dashboard.presenters.progress import Progress
from dashboard.views.live import live_page
from dashboard.views.requests import is_htmx, whole_number

PAGE_SIZE = 50
MOST_ROWS = 20
LINK_FIELDS = ("side", "other", "offsets", "upstream_tasks", "downstream_tasks")
# A denser schedule is shown a month at a time.
MOST_PERIODS_A_YEAR = 10_000
MOST_PERIODS_OF_A_DAY = 1500


@require_safe
def dag_list(request: HttpRequest) -> HttpResponse:
    def context() -> dict[str, Any]:
        dags = (
            Dag.objects.visible_to(request.user)
            .filter(name__icontains=request.GET.get("q", "").strip())
            .select_related("deployment")
        )
        if deployment := request.GET.get("deployment"):
            dags = dags.filter(deployment__name=deployment)
        return {"page": Paginator(dags.order_by("is_stale", "name", "pk"), PAGE_SIZE).get_page(request.GET.get("page"))}

    return live_page(request, "dags.html", list(Deployment.objects.visible_to(request.user)), context)


@require_safe
def dag_page(request: HttpRequest, pk: int) -> HttpResponse:
    dag = get_object_or_404(Dag.objects.select_related("deployment"), pk=pk)
    if not is_htmx(request):
        dag.ask_for_definition()
    return live_page(request, "dag.html", [dag.deployment], lambda: _context(request, dag))


@require_POST
def mark_task(request: HttpRequest, pk: int, *, undo: bool = False) -> HttpResponse:
    """Marks a task "never re-run", or takes its mark away."""
    dag, user = get_object_or_404(Dag.objects.select_related("deployment"), pk=pk), request.user.get_username()
    try:
        if undo:
            never_rerun.unmark(dag, request.POST.get("task", ""), user=user)
        else:
            never_rerun.mark(dag, request.POST.get("task", ""), request.POST.get("reason", ""), user=user)
    except PlainError as error:
        messages.error(request, str(error))
        return redirect("dag", pk)
    return redirect(f"{reverse('dag', args=[pk])}#never-rerun")


@require_POST
def change_link(request: HttpRequest, pk: int) -> HttpResponse:
    """Declares a link from a DAG's page, switches one off, or forgets what was said of it."""
    dag, user = get_object_or_404(Dag.objects.select_related("deployment"), pk=pk), request.user.get_username()
    typed = {name: request.POST.get(name, "") for name in LINK_FIELDS}
    other = typed["other"]
    pair = (dag.name, other) if typed["side"] == "read_by" else (other, dag.name)
    try:
        links.require_rights(request.user, dag.deployment, *pair)
        if change := {"off": links.switch_off, "reset": links.reset}.get(request.POST.get("change", "")):
            change(dag.deployment, *pair, user=user)
        else:
            tasks = {name: typed[name] for name in ("upstream_tasks", "downstream_tasks")}
            links.declare(dag.deployment, *pair, typed["offsets"], user=user, **tasks)
    except PlainError as error:
        messages.error(request, str(error))
        return redirect(reverse("dag", args=[pk], query={name: text[:1000] for name, text in typed.items() if text}))
    return redirect(reverse("dag", args=[pk], fragment="links"))


def _links(request: HttpRequest, dag: Dag) -> dict[str, Any]:
    seen = dag.deployment.links.visible_to(request.user).select_related("upstream", "downstream")
    sides = {
        "reads": [(each, each.upstream) for each in seen.filter(downstream=dag).order_by("upstream__name")],
        "read_by": [(each, each.downstream) for each in seen.filter(upstream=dag).order_by("downstream__name")],
    }
    problem = LinkWatch.objects.filter(deployment=dag.deployment).values_list("error", flat=True).first()
    notes = [*links.loose_ends(dag), *[f"Links cannot be followed just now. {problem}"] * bool(problem)]
    return {
        "links": {side: rows for side, rows in sides.items() if rows},
        "hidden_links": dag.reads.count() + dag.read_by.count() - sum(map(len, sides.values())) if screen() else 0,
        "link_notes": notes,
        "may_lack_links": links.BY_API_ALONE if dag.deployment.is_api_only else "",
        "typed_link": {name: request.GET[name] for name in LINK_FIELDS if name in request.GET},
        "offset_help": date_rules.EXAMPLE,
    }


def _context(request: HttpRequest, dag: Dag) -> dict[str, Any]:
    now, timetable = dag.deployment.airflow_now(), dag.definition.timetable
    zone = timetable.zone if timetable else dag.zone
    latest = min(now, dag.definition.end_date or now).astimezone(zone)
    year = number if (number := whole_number(request, "year")) and number in YEARS else latest.year
    in_a_year = timetable.roughly_count(now - timedelta(days=365), now) if timetable else 0
    is_dense = in_a_year > MOST_PERIODS_A_YEAR or dag.runs.filter(logical_date=None)[MOST_PERIODS_A_YEAR:].exists()
    month = number if (number := whole_number(request, "month")) and number <= 12 else latest.month
    months = [month] if is_dense else range(1, 13)
    first = day_start(date(year, months[0], 1), zone)
    following = date(year + months[-1] // 12, months[-1] % 12 + 1, 1)
    previous = date(year, months[0], 1) - timedelta(days=1)
    periods = coverage.coverage(dag, first, day_start(following, zone) - timedelta.resolution, now)

    form, definition = FormLinks(dag, zone), dag.definition
    states = Counter(period.state for period in periods)
    hours = hours_of(periods, request.GET.get("open", ""), zone)
    backlog = coverage.catchup_backlog(dag, now)
    backfills = dag.backfills.select_related("dag", "deployment").order_by("-created_at")[:MOST_ROWS]
    return {
        "dag": dag,
        **_links(request, dag),
        "definition": definition,
        "marks": dag.never_rerun.all(),
        "task_ids": definition.graph.in_order(definition.graph.shapes),
        "zone": zone,
        "shown": f"{date(year, month, 1):%B %Y}" if is_dense else year,
        "previous": previous,
        "following": following,
        "months": months_of(periods, year, months, zone),
        "opened": request.GET.get("open"),
        "hours": hours[:MOST_PERIODS_OF_A_DAY],
        "more_hours": len(hours[MOST_PERIODS_OF_A_DAY:]),
        "has_partitions": any(period.partition_key for period in periods),
        "has_undated_runs": not all(period.has_date or period.partition_key for period in periods),
        "states": [(state, states[state]) for state in WORST_FIRST if states[state]],
        "origins": sorted(Counter(period.origin for period in periods if period.origin).items()),
        "gaps": form.fill(periods, Absence.GAP),
        "maybe_purged": form.fill(periods, Absence.MAYBE_PURGED),
        "before_live": form.fill(periods, Absence.BEFORE_LIVE),
        "live_since": coverage.went_live(dag) if states[Absence.BEFORE_LIVE] else None,
        "history_start": purged.history_start(dag) if states[Absence.MAYBE_PURGED] else None,
        "new_link": form.form(),
        "mark_link": form.form(mode="mark_success"),
        "backlog": backlog,
        "skip_link": form.mark(backlog, now) if backlog else "",
        "findings": dag.findings.unresolved().filter(backfill=None).select_related("dag").worst_first()[:MOST_ROWS],
        "rows": [(backfill, Progress.of(backfill), 0) for backfill in backfills],
    }
