"""Posts a mail's text to a webhook, in the form that Slack takes."""

import html
from typing import Any

import httpx
from django.template.loader import render_to_string

from backfills.models import Mail
from scheduler.loops.notify.channels.base import Deferred, Refused, template_context

HTTP_TIMEOUT_SECONDS = 10
# Slack cuts a message off at 40,000.
LONGEST_WEBHOOK_TEXT = 30_000


def is_set_up() -> bool:
    return True


def deliver(mail: Mail) -> None:
    if mail.webhook is None:
        raise Refused("The webhook was removed.")
    call("The webhook", mail.webhook.url, payload_of(mail))


def payload_of(mail: Mail) -> dict[str, Any]:
    """The JSON to post. Slack reads <...> as a mention or a link even with its markup off, so those are escaped."""
    text = html.escape(render_to_string("mail/alert.txt", template_context(mail)).strip(), quote=False)
    return {"text": text[:LONGEST_WEBHOOK_TEXT], "mrkdwn": False, "unfurl_links": False}


def call(name: str, url: str, payload: dict[str, Any] | None = None) -> None:
    """POST a payload, or GET. The address is a secret, so errors hold neither it nor the answer's body."""
    method = "GET" if payload is None else "POST"
    try:
        with httpx.stream(method, url, json=payload, timeout=HTTP_TIMEOUT_SECONDS) as response:
            status = response.status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Deferred(f"{name} cannot be reached ({type(error).__name__}).") from None
    if not response.is_success:
        raise failure_of(name, status)


def failure_of(name: str, status: int) -> Deferred | Refused:
    return (Deferred if status >= 500 or status in (408, 429) else Refused)(f"{name} answered {status}.")
