from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_safe
from pydantic import BaseModel

from backfills.linking.chain_report import report_on
from backfills.models import Backfill, Chain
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
            "name": (backfill.dag.name, backfill.number),
            "routes": ("backfill", "report_file"),
            "counts": report_text.counts(report),
            "sections": report_text.sections(report),
            "markdown": report_text.markdown(report),
        }

    return live_page(request, "report.html", [backfill.deployment], context, (backfill.created_at, backfill.revision))


@require_safe
def report_file(request: HttpRequest, pk: int, extension: str) -> HttpResponse:
    report = report_of(_backfill(pk))
    return _file(f"backfill-{pk}", extension, report, report_text.markdown(report))


@require_safe
def chain_report_page(request: HttpRequest, pk: int) -> HttpResponse:
    chain = get_object_or_404(Chain, pk=pk)

    def context() -> dict[str, Any]:
        report = report_on(chain)
        return {
            "backfill": chain,
            "name": (f"chain {pk}", f"from {report.dag_id}"),
            "routes": ("chain", "chain_report_file"),
            "counts": report_text.counts_of(report.counts),
            "sections": report.sections,
            "markdown": report.markdown(),
        }

    return live_page(request, "report.html", [chain.deployment], context)


@require_safe
def chain_report_file(request: HttpRequest, pk: int, extension: str) -> HttpResponse:
    report = report_on(get_object_or_404(Chain, pk=pk))
    return _file(f"chain-{pk}", extension, report, report.markdown())


def _file(name: str, extension: str, report: BaseModel, markdown: str) -> HttpResponse:
    if extension not in ("md", "json"):
        raise Http404
    if extension == "json":
        content, content_type = report.model_dump_json(), "application/json"
    else:
        content, content_type = markdown, "text/markdown; charset=utf-8"
    disposition = f'attachment; filename="{name}-report.{extension}"'
    return HttpResponse(content, content_type=content_type, headers={"Content-Disposition": disposition})


def _backfill(pk: int) -> Backfill:
    return get_object_or_404(Backfill.objects.select_related("dag", "deployment"), pk=pk)
