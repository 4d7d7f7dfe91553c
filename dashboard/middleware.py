from collections.abc import Callable
from urllib.parse import unquote

from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.utils import timezone

from backfills.planning.dates import zone_names

Handler = Callable[[HttpRequest], HttpResponse]

ZONE_COOKIE = "backfillwatch_zone"


def chosen_time_zone(get_response: Handler) -> Handler:
    def handle(request: HttpRequest) -> HttpResponse:
        name = unquote(request.COOKIES.get(ZONE_COOKIE, ""))
        with timezone.override(name if name in zone_names() else "UTC"):
            return get_response(request)

    return handle


def refuse_nul(get_response: Handler) -> Handler:
    """PostgreSQL cannot even be asked about text that holds NUL."""

    def handle(request: HttpRequest) -> HttpResponse:
        if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
            return HttpResponseBadRequest("The address holds a NUL character.", content_type="text/plain")
        return get_response(request)

    return handle
