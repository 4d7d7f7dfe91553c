"""A backfill's runs as a file."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404
from django.utils.http import content_disposition_header
from django.utils.text import slugify
from django.views.decorators.http import require_safe

from backfills.models import Backfill

COLUMNS = (
    *("ordinal", "logical_date", "partition_key", "outcome", "kept_outcome", "skip_reason"),
    *("queued_at", "start_date", "end_date", "run_id"),
)


@require_safe
def export(request: HttpRequest, pk: int, extension: str) -> HttpResponse:
    backfill = get_object_or_404(Backfill.objects.select_related("dag"), pk=pk)
    stored = backfill.runs.order_by("ordinal").values_list(*COLUMNS, "dag_run__run_id")
    rows = ((*row[:-2], row[-1] or row[-2]) for row in stored.iterator())
    about = {"dag_id": backfill.dag.name, "backfill_id": backfill.airflow_id}
    return table_file(slugify(str(backfill)), extension, COLUMNS, rows, "runs", about)


def table_file(
    name: str,
    extension: str,
    columns: Sequence[str],
    rows: Iterable[Sequence[Any]],
    key: str,
    about: dict[str, Any] | None = None,
) -> HttpResponse:
    """A table to save, as CSV or JSON. In JSON the rows are under `key`, after what is said `about` them."""
    plain = [[_plain(value) for value in row] for row in rows]
    response: HttpResponse
    if extension == "json":
        response = JsonResponse({**(about or {}), key: [dict(zip(columns, row, strict=True)) for row in plain]})
    elif extension == "csv":
        response = HttpResponse(content_type="text/csv; charset=utf-8")
        csv.writer(response).writerows([columns, *(map(_never_a_formula, row) for row in plain)])
    else:
        raise Http404
    response["Content-Disposition"] = (
        content_disposition_header(as_attachment=True, filename=f"{name}.{extension}") or ""
    )
    return response


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value or None


def _never_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", value) else value
