"""Small things that many views need from a request, or say in a response."""

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect


def is_htmx(request: HttpRequest) -> bool:
    return bool(getattr(request, "htmx", False))


def whole_number(request: HttpRequest, name: str) -> int | None:
    text = request.GET.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def go_to(request: HttpRequest, url: str) -> HttpResponse:
    return HttpResponseClientRedirect(url) if is_htmx(request) else HttpResponseRedirect(url)


def go_back(request: HttpRequest) -> HttpResponse:
    """After a form in a live page: have it refresh itself or, without JavaScript, load it again."""
    if is_htmx(request):
        return HttpResponse(status=204, headers={"HX-Trigger": "changed"})
    return HttpResponseRedirect(own_url(request, request.headers.get("Referer", "")))


def own_url(request: HttpRequest, url: str) -> str:
    return url if url_has_allowed_host_and_scheme(url, request.get_host()) else "/"
