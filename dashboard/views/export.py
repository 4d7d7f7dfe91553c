"""A backfill's runs as a file."""

import csv
import re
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
    rows = [[_plain(value) for value in (*row[:-2], row[-1] or row[-2])] for row in stored.iterator()]
    response: HttpResponse
    if extension == "json":
        runs = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
        response = JsonResponse({"dag_id": backfill.dag.name, "backfill_id": backfill.airflow_id, "runs": runs})
    elif extension == "csv":
        response = HttpResponse(content_type="text/csv; charset=utf-8")
        csv.writer(response).writerows([COLUMNS, *(map(_never_a_formula, row) for row in rows)])
    else:
        raise Http404
    name = f"{slugify(str(backfill))}.{extension}"
    response["Content-Disposition"] = content_disposition_header(as_attachment=True, filename=name) or ""
    return response


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value or None


def _never_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", value) else value
