from datetime import timedelta
from itertools import accumulate
from typing import Any

from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone
from django.views.decorators.http import require_safe

from backfills import actions
from backfills.detectors.fault import Kind
from backfills.models import Backfill, ErrorSearch, Outline
from backfills.models.action import ActionState
from backfills.pacing import trials
from backfills.progress import failures, outlines, stored_tasks
from backfills.progress.blind_spots import blind_spots
from backfills.progress.outcomes import Outcome
from backfills.progress.task_matrix import TaskMatrix
from backfills.progress.time_spent import timing_of
from backfills.storage.bulk import Among
from dashboard.presenters import grid, matrix
from dashboard.presenters.chart import chart_of
from dashboard.presenters.progress import Progress
from dashboard.presenters.run_panel import panel_of
from dashboard.presenters.task_panel import task_panel_of
from dashboard.views import controls
from dashboard.views.live import live_page
from dashboard.views.requests import ordinals_in, pick_text, whole_number
from scheduler.airflow.api import links

MOST_FINDINGS = 5
MOST_GROUPS = 10
FAILURE_SHOWN_FOR = timedelta(minutes=10)


@require_safe
def backfill_page(request: HttpRequest, pk: int) -> HttpResponse:
    backfill = get_object_or_404(Backfill.objects.select_related("dag", "deployment"), pk=pk)
    return live_page(
        request,
        "backfill.html",
        [backfill.deployment],
        lambda: _context(request, backfill),
        (backfill.created_at, backfill.revision),
        is_shared=True,
    )


def _context(request: HttpRequest, backfill: Backfill) -> dict[str, Any]:
    selected = whole_number(request, "run")
    first, last = _window(request, backfill, selected)
    every = backfill.findings.worst_first()
    on_record = [f for f in every if f.resolved_at is None or f.is_past_event or f.is_closed_by_hand or f.repaired_at]
    on_record.sort(key=lambda finding: bool(finding.acknowledged_at or finding.resolved_at))
    flagging = [f for f in reversed(on_record) if f.is_past_event or not f.repaired_at]
    flags = {ordinal: f.kind_label.lower() for f in flagging for ordinal in f.flagged_ordinals}
    jumpers = {ordinal for f in on_record if f.kind == Kind.OUT_OF_ORDER for ordinal in f.flagged_ordinals}
    api_url = backfill.deployment.api_url
    allowed = {kind.value for kind in controls.KINDS if not actions.refusal(backfill, kind)}
    picked = ordinals_in(request.GET.get("pick", "")) or set()
    asked = actions.retryable(backfill).filter(Among("ordinal", {*picked, selected or 0}))
    can_retry = set(asked.values_list("ordinal", flat=True)) if "retry" in allowed else set()
    picked &= can_retry
    outline = outlines.outline_of(backfill)
    lately = Q(finished_at=None) | Q(finished_at__gt=timezone.now() - FAILURE_SHOWN_FOR, state=ActionState.FAILED)
    backfill.ask_for_tasks()
    tasks = stored_tasks.matrix_of(backfill)
    return {
        **_failures(backfill, tasks),
        **_tasks(request, backfill, tasks, matrix.Choice(first, last, selected, *_task_choice(request))),
        "blind_spots": blind_spots(backfill).items(),
        "versions": _versions(backfill, outline),
        "retries": failures.Retries(*outline.retries),
        "controls": allowed,
        "can_retry": "retry" in allowed,
        "picked": picked,
        "pick": pick_text(picked),
        "can_pick": selected in can_retry,
        "pick_toggled": pick_text(picked ^ {selected or 0}) or None,
        "actions": backfill.actions.filter(lately).select_related("dag").order_by("pk"),
        "note": backfill.launch_note,
        "trial": trials.lines(backfill) if trials.awaits_consent(backfill) else [],
        "backfill": backfill,
        "progress": Progress.of(backfill),
        "findings": on_record[:MOST_FINDINGS],
        "more_findings": max(len(on_record) - MOST_FINDINGS, 0),
        # Called only if the template's cache lacks them, so that many open tabs share one drawing.
        "draw_grid": timezone.override(backfill.dag.zone)(
            lambda: grid.grid_of(outline, first, last, flags, selected, picked)
        ),
        "draw_chart": lambda: chart_of(outline, first, last, jumpers),
        "drawing": (backfill.pk, backfill.created_at, backfill.revision, first, last, selected, sorted(picked)),
        "is_wait_below": backfill.wait and any(f.advice == backfill.wait.remedy for f in on_record[:MOST_FINDINGS]),
        "is_out_of_order": bool(jumpers),
        "has_flags": bool(flags),
        "is_zoomed": (first, last) != (1, backfill.total),
        "panel": panel_of(backfill, selected) if selected else None,
        "airflow_link": links.backfills_page(api_url, backfill.dag.name) if api_url and backfill.is_native else "",
    }


def _task_choice(request: HttpRequest) -> tuple[str, frozenset[str]]:
    return request.GET.get("task", ""), frozenset(request.GET.getlist("open"))


def _tasks(request: HttpRequest, backfill: Backfill, tasks: TaskMatrix, choice: matrix.Choice) -> dict[str, Any]:
    timing = timing_of(tasks, backfill.dag.scheduled_run_seconds() if tasks.rows else ())
    lefts = accumulate((share.percent for share in timing.shares), initial=0.0)
    unusual = (("longer", timing.longer), ("shorter", timing.shorter))
    panel = None
    if choice.ordinal and choice.task_id in tasks.rows:
        panel = task_panel_of(backfill, choice.ordinal, choice.task_id, whole_number(request, "try"))
    return {
        "matrix": timezone.override(backfill.dag.zone)(matrix.matrix_of)(backfill, tasks, choice),
        "timing": timing,
        "time_bar": [
            (each, f"{left:.2f}%", f"{each.percent:.2f}%") for each, left in zip(timing.shares, lefts, strict=False)
        ],
        "unusual": [(word, found[0], backfill.dates_of(found)) for word, found in unusual if found],
        "task_panel": panel,
        "log_problem": panel
        and ErrorSearch.objects.filter(backfill=backfill).values_list("problem", flat=True).first(),
    }


def _failures(backfill: Backfill, tasks: TaskMatrix) -> dict[str, Any]:
    groups = failures.groups(backfill, tasks) if backfill.counts.get(Outcome.FAILED) else []
    return {
        "failure_groups": [
            (each, pick_text(each.ordinals), backfill.dates_of(each.ordinals)) for each in groups[:MOST_GROUPS]
        ],
        "more_groups": max(len(groups) - MOST_GROUPS, 0),
        "error_search": failures.ask_for_errors(backfill) if groups or backfill.caveat else None,
    }


def _versions(backfill: Backfill, outline: Outline) -> list[tuple[str, int, str, str]]:
    """Each DAG version with its number of runs and its first and last date, if there was more than one."""
    if len(outline.versions) < 2:
        return []
    dates = backfill.date_names([ordinal for _, _, *ends in outline.versions for ordinal in ends])
    return [(version, runs, dates.of([first]), dates.of([last])) for version, runs, first, last in outline.versions]


def _window(request: HttpRequest, backfill: Backfill, selected: int | None) -> tuple[int, int]:
    first, last = whole_number(request, "from") or 1, whole_number(request, "to") or backfill.total
    if selected and grid.group_size(last - first + 1) > 1:
        first, last = grid.window_around(selected)
    last = min(last, backfill.total)
    return (first, last) if first <= last else (1, backfill.total)
