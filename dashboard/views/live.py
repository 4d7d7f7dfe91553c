"""Pages that keep themselves current: the browser polls with a revision, and gets 204 while it holds."""

import gzip
import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from django.core.cache import caches
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.cache import add_never_cache_headers

from backfills.models import Backfill, Deployment
from backfills.progress.status import Status
from backfills.rights import rights_of

SHARED_FOR_SECONDS = 5
# No reader's own goes into a shared answer. static/forms.js puts it in as a form is sent.
_NO_TOKEN = {"csrf_token": "from-the-cookie"}
_drawing = threading.Lock()


def live_page(
    request: HttpRequest,
    template: str,
    deployments: Sequence[Deployment],
    context: Callable[[], dict[str, Any]],
    revision: object = None,
    *,
    is_shared: bool = False,
) -> HttpResponse:
    """Render a page, or answer its poll.

    `context` is called only if the page has changed. By default any change to `deployments` counts.
    `is_shared` says that the live part is the same for all readers with the same rights and time zone.
    """
    if revision is None:
        revision = [(deployment.pk, deployment.revision) for deployment in deployments]
    health = [(each.is_stale, each.error, each.starting_note, bool(each.mirrored_at)) for each in deployments]
    state = (revision, health, [each.unread_note for each in deployments], request.GET.urlencode(), _minute())
    token = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    read_times = [deployment.mirrored_at for deployment in deployments if deployment.mirrored_at]
    age = f"{(timezone.now() - min(read_times)).total_seconds():.0f}" if read_times else ""

    is_poll = "X-Revision" in request.headers

    def values() -> dict[str, Any]:
        is_current = all(each.mirrored_at and not (each.is_stale or each.unread_note) for each in deployments)
        is_current = is_current and not Backfill.objects.visible_to(request.user).filter(status=Status.READING).exists()
        frame = {"layout": "poll.html" if is_poll else "base.html", "revision": token, "data_age": age}
        return {**frame, "deployments": deployments, "is_current": is_current, **context()}

    if is_poll and request.headers["X-Revision"] == token:
        response = HttpResponse(status=204)
    elif is_poll and is_shared and "gzip" in request.headers.get("Accept-Encoding", ""):
        response = _shared_answer(request, token, lambda: render_to_string(template, values() | _NO_TOKEN, request))
    else:
        response = render(request, template, values())
    response["X-Revision"], response["X-Data-Age"] = token, age
    add_never_cache_headers(response)
    return response


def _shared_answer(request: HttpRequest, token: str, draw: Callable[[], str]) -> HttpResponse:
    """Draw and compress a poll's answer once for all the tabs that are open on it."""
    rights = hashlib.sha256(repr(rights_of(request.user)).encode()).hexdigest()
    key = f"poll:{request.path}:{token}:{rights}:{timezone.get_current_timezone_name()}"
    cache = caches["template_fragments"]
    if (content := cache.get(key)) is None:
        with _drawing:
            content = cache.get_or_set(key, lambda: gzip.compress(draw().encode(), 4), SHARED_FOR_SECONDS)
    return HttpResponse(content, headers={"Content-Encoding": "gzip", "Vary": "Accept-Encoding"})


def _minute() -> int:
    """Part of every revision, because "5 min ago" goes out of date by itself."""
    return int(time.time() // 60)
