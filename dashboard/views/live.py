"""Pages that keep themselves current: the browser polls with a revision, and gets 204 while it holds."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.utils.cache import add_never_cache_headers

from backfills.models import Backfill, Deployment
from backfills.progress.status import Status


def live_page(
    request: HttpRequest,
    template: str,
    deployments: Sequence[Deployment],
    context: Callable[[], dict[str, Any]],
    revision: object = None,
) -> HttpResponse:
    """Render a page, or answer its poll.

    `context` is called only if the page has changed. By default any change to `deployments` counts.
    """
    if revision is None:
        revision = [(deployment.pk, deployment.revision) for deployment in deployments]
    health = [(each.is_stale, each.error, each.starting_note, bool(each.mirrored_at)) for each in deployments]
    state = (revision, health, [each.unread_note for each in deployments], request.GET.urlencode(), _minute())
    token = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    read_times = [deployment.mirrored_at for deployment in deployments if deployment.mirrored_at]
    age = f"{(timezone.now() - min(read_times)).total_seconds():.0f}" if read_times else ""

    is_poll = "X-Revision" in request.headers
    if is_poll and request.headers["X-Revision"] == token:
        response = HttpResponse(status=204)
    else:
        shared = {"layout": "poll.html" if is_poll else "base.html", "revision": token, "data_age": age}
        is_current = all(each.mirrored_at and not (each.is_stale or each.unread_note) for each in deployments)
        is_current = is_current and not Backfill.objects.filter(status=Status.READING).exists()
        values = {**shared, "deployments": deployments, "is_current": is_current, **context()}
        response = render(request, template, values)
    response["X-Revision"], response["X-Data-Age"] = token, age
    add_never_cache_headers(response)
    return response


def _minute() -> int:
    """Part of every revision, because "5 min ago" goes out of date by itself."""
    return int(time.time() // 60)
