import sys
from http import HTTPStatus

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.utils import timezone
from django.views import defaults
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from dashboard.api.errors import error_response
from dashboard.runtime import disk, liveness


def healthz(request: HttpRequest) -> HttpResponse:
    return HttpResponse("ok\n", content_type="text/plain")


@never_cache
@require_safe
def readyz(request: HttpRequest) -> HttpResponse:
    """Say whether our database and the loops work.

    An Airflow that cannot be read does not count: restarting us would not cure it.
    """
    try:
        problem = liveness.loops(timezone.now()).problem
    except DatabaseError as error:
        problem = disk.problem(error) or "backfillwatch's own database cannot be read."
    return JsonResponse({"ready": not problem, "problem": problem or None}, status=503 if problem else 200)


@never_cache
@require_safe
def loops_banner(request: HttpRequest) -> HttpResponse:
    return render(request, "parts/loops.html", {"loops": liveness.loops(timezone.now())})


def server_error(request: HttpRequest) -> HttpResponse:
    """Django's page for a crash, unless a full disk is the cause."""
    if not (problem := disk.problem(sys.exception())):
        return defaults.server_error(request)
    if request.path.startswith("/api/"):
        return error_response(HTTPStatus.INSUFFICIENT_STORAGE, problem)
    return HttpResponse(render_to_string("507.html", {"problem": problem}), status=HTTPStatus.INSUFFICIENT_STORAGE)
