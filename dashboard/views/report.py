from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_safe

from backfills.models import Backfill
from backfills.progress import report_text
from backfills.progress.report import report_of
from dashboard.views.live import live_page


@require_safe
def report_page(request: HttpRequest, pk: int) -> HttpResponse:
    backfill = _backfill(pk)

    def context() -> dict[str, Any]:
        report = report_of(backfill)
        return {
            "backfill": backfill,
            "counts": report_text.counts(report),
            "sections": report_text.sections(report),
            "markdown": report_text.markdown(report),
        }

    return live_page(request, "report.html", [backfill.deployment], context, (backfill.created_at, backfill.revision))


@require_safe
def report_file(request: HttpRequest, pk: int, extension: str) -> HttpResponse:
    if extension not in ("md", "json"):
        raise Http404
    report = report_of(_backfill(pk))
    if extension == "json":
        content, content_type = report.model_dump_json(), "application/json"
    else:
        content, content_type = report_text.markdown(report), "text/markdown; charset=utf-8"
    disposition = f'attachment; filename="backfill-{report.id}-report.{extension}"'
    return HttpResponse(content, content_type=content_type, headers={"Content-Disposition": disposition})


def _backfill(pk: int) -> Backfill:
    return get_object_or_404(Backfill.objects.select_related("dag", "deployment"), pk=pk)
