"""Small things that many views need from a request, or say in a response."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect

from backfills import wording
from backfills.planning.checks import MOST_RUNS
from dashboard.roles import user_of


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


def ordinals_in(text: str) -> set[int] | None:
    """Read a selection of ordinals. From "1-3,7". None if that is not what it is."""
    matches = [re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part) for part in text.split(",") if part]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    if len(spans) < len(matches) or sum(map(len, spans)) > MOST_RUNS:
        return None
    return {ordinal for span in spans for ordinal in span}


def pick_text(ordinals: Iterable[int]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in wording.stretches(ordinals))


@contextmanager
def one_at_a_time(request: HttpRequest) -> Iterator[None]:
    """A transaction that waits for the user's others, so that a double click's second request sees the first's work."""
    with transaction.atomic():
        User.objects.select_for_update(no_key=True).get(pk=user_of(request).pk)
        yield
