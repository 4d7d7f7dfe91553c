from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest, HttpResponseBase
from django.utils import timezone

from backfills.planning.dates import zone_names

Handler = Callable[[HttpRequest], HttpResponse]

ZONE_COOKIE = "backfillwatch_zone"


class LoginRequired(LoginRequiredMiddleware):
    def process_view(self, request: HttpRequest, *view: Any, **options: Any) -> HttpResponseBase | None:
        refusal = super().process_view(request, *view, **options)
        # A redirect would put the login form inside the page. The page says "signed out" instead.
        return HttpResponse(status=401) if refusal and getattr(request, "htmx", False) else refusal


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
