from collections.abc import Callable
from urllib.parse import unquote

from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.template.loader import render_to_string
from django.utils import timezone

from backfills.planning.dates import zone_names
from dashboard.api.errors import error_response
from dashboard.config.environment import LARGEST_INPUT

Handler = Callable[[HttpRequest], HttpResponse]

ZONE_COOKIE = "backfillwatch_zone"


def chosen_time_zone(get_response: Handler) -> Handler:
    def handle(request: HttpRequest) -> HttpResponse:
        name = unquote(request.COOKIES.get(ZONE_COOKIE, ""))
        with timezone.override(name if name in zone_names() else "UTC"):
            return get_response(request)

    return handle


def refuse_large_body(get_response: Handler) -> Handler:
    """Middleware that refuses a body past the size limit.

    Judged by the headers, before the body is read or the database asked.
    """

    def handle(request: HttpRequest) -> HttpResponse:
        length = request.META.get("CONTENT_LENGTH") or ""
        if length.isdecimal() and int(length) > LARGEST_INPUT:
            status, reason = 413, f"The request is {int(length):,} bytes long; the limit is {LARGEST_INPUT:,}."
        elif not length and "Transfer-Encoding" in request.headers:
            # Django would take such a body for an empty one.
            status, reason = 411, "Send the body with a Content-Length, not in chunks."
        else:
            return get_response(request)
        if request.path.startswith("/api/"):
            return error_response(status, reason)
        return HttpResponse(render_to_string("413.html", {"reason": reason}), status=status)

    return handle


def refuse_nul(get_response: Handler) -> Handler:
    """Middleware that refuses an address with NUL in it. PostgreSQL cannot even be asked about text that holds NUL."""

    def handle(request: HttpRequest) -> HttpResponse:
        if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
            return HttpResponseBadRequest("The address holds a NUL character.", content_type="text/plain")
        return get_response(request)

    return handle
