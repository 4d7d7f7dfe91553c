"""Hands a mail to the mail server or to a webhook. A PlainError is worth another try; Refused is not."""

import html
import smtplib
from contextlib import suppress
from email.utils import format_datetime
from typing import Any

import httpx
from django.conf import settings
from django.core.mail import EmailMultiAlternatives, get_connection
from django.template.loader import render_to_string
from django.urls import reverse

from backfills.alerts.recipients import unsubscribe_token
from backfills.errors import PlainError
from backfills.models import Mail

HTTP_TIMEOUT_SECONDS = 10
# Slack cuts a message off at 40,000.
LONGEST_WEBHOOK_TEXT = 30_000


class Refused(PlainError):
    pass


def deliver(mail: Mail) -> None:
    if not mail.is_for_webhook:
        _send(message_of(mail))
    elif mail.webhook:
        call("The webhook", mail.webhook.url, payload_of(mail))
    else:
        raise Refused("The webhook was removed.")


def _context(mail: Mail) -> dict[str, Any]:
    site = settings.BACKFILLWATCH_URL or settings.BACKFILLWATCH_LOCAL_URL
    return {"subject": mail.subject, "letter": mail.content, "site": site}


def message_of(mail: Mail) -> EmailMultiAlternatives:
    context = _context(mail)
    context["unsubscribe"] = context["site"] + reverse("unsubscribe", args=[unsubscribe_token(mail.recipient)])
    headers = {
        "Message-ID": mail.message_id,
        "Date": format_datetime(mail.created_at),
        "Auto-Submitted": "auto-generated",
        "List-Unsubscribe": f"<{context['unsubscribe']}>",
        "List-Unsubscribe-Post": "List-Unsubscribe=One-Click",
    }
    if mail.in_reply_to:
        headers |= {"In-Reply-To": mail.in_reply_to, "References": mail.in_reply_to}
    text = render_to_string("mail/alert.txt", context)
    message = EmailMultiAlternatives(mail.subject, text, to=[mail.recipient], headers=headers)
    message.attach_alternative(render_to_string("mail/alert.html", context), "text/html")
    return message


def payload_of(mail: Mail) -> dict[str, Any]:
    """Slack reads <...> as a mention or a link even with its markup off, so those are escaped."""
    text = html.escape(render_to_string("mail/alert.txt", _context(mail)).strip(), quote=False)
    return {"text": text[:LONGEST_WEBHOOK_TEXT], "mrkdwn": False, "unfurl_links": False}


def _send(message: EmailMultiAlternatives) -> None:
    connection = get_connection()
    try:
        connection.open()
        connection.send_messages([message])
    except smtplib.SMTPRecipientsRefused as error:
        raise _answer(*next(iter(error.recipients.values())), is_about_this_mail=True) from None
    except smtplib.SMTPResponseException as error:
        # A refused login or sender is our set-up's fault: the mail waits until that is put right.
        is_about_this_mail = isinstance(error, smtplib.SMTPDataError)
        raise _answer(error.smtp_code, error.smtp_error, is_about_this_mail=is_about_this_mail) from None
    except OSError as error:
        raise PlainError(f"Cannot use the mail server: {str(error.strerror or error).rstrip('.')}.") from None
    finally:
        # A server that hangs up badly has accepted the mail all the same.
        with suppress(OSError):
            connection.close()


def _answer(code: int, words: bytes | str, *, is_about_this_mail: bool) -> PlainError:
    text = words.decode(errors="replace") if isinstance(words, bytes) else words
    kind = Refused if is_about_this_mail and code >= 500 else PlainError
    return kind(f"The mail server answered {code}: " + " ".join(text.replace("\0", " ").split())[:300])


def call(name: str, url: str, payload: dict[str, Any] | None = None) -> None:
    """POST a payload, or GET. The address is a secret, so errors hold neither it nor the answer's body."""
    method = "GET" if payload is None else "POST"
    try:
        with httpx.stream(method, url, json=payload, timeout=HTTP_TIMEOUT_SECONDS) as response:
            status = response.status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise PlainError(f"{name} cannot be reached ({type(error).__name__}).") from None
    if not response.is_success:
        kind = PlainError if status >= 500 or status in (408, 429) else Refused
        raise kind(f"{name} answered {status}.")
