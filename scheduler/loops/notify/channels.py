"""Hands a mail to the mail server or to a webhook. A PlainError is worth another try; Refused is not."""

import html
import re
import smtplib
import ssl
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import format_datetime
from typing import Any

import httpx
from django.conf import settings
from django.core.mail import EmailMessage, EmailMultiAlternatives, get_connection
from django.core.mail.backends.base import BaseEmailBackend
from django.template.loader import render_to_string
from django.urls import reverse

from backfills.alerts.recipients import unsubscribe_token
from backfills.errors import PlainError
from backfills.models import Mail

HTTP_TIMEOUT_SECONDS = 10
# Slack cuts a message off at 40,000.
LONGEST_WEBHOOK_TEXT = 30_000

# Many servers hold their verdict on the sender back until the recipient is named, or the message is in.
_OUR_SET_UP = re.compile(r"^[45]\.1\.[78]\b|\b(sender|relay|authenticat)", re.IGNORECASE)
_POLICY = re.compile(r"5\.7\.\d")
_THEIR_MAILBOX = re.compile(r"[45]\.1\.(1|2|3|6|10)\b")


class Refused(PlainError):
    pass


class Deferred(PlainError):
    """This recipient cannot take it now."""


class Barred(PlainError):
    """The server blames our set-up, or itself. That may hold for every recipient, or for this one alone."""


def deliver(mail: Mail) -> None:
    if not mail.is_for_webhook:
        with mail_server() as connection:
            send(connection, message_of(mail))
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


@contextmanager
def mail_server() -> Iterator[BaseEmailBackend]:
    """Connect to the mail server and log in, for `send`."""
    user, password = settings.EMAIL_HOST_USER, settings.EMAIL_HOST_PASSWORD
    needs_utf8 = bool(user and password) and not (user + password).isascii()
    connection = get_connection(password="" if needs_utf8 else password)
    try:
        with _in_plain_words():
            connection.open()
            if needs_utf8:
                _log_in(connection.connection, user, password)  # type: ignore[attr-defined]
        yield connection
    finally:
        # A server that hangs up badly has accepted the mail all the same.
        with suppress(OSError):
            connection.close()


def send(connection: BaseEmailBackend, message: EmailMessage) -> None:
    with _in_plain_words():
        connection.send_messages([message])


def _log_in(server: smtplib.SMTP, user: str, password: str) -> None:
    """Log in with UTF-8, as RFC 4616 asks. smtplib's own login takes only ASCII."""
    server.ehlo_or_helo_if_needed()
    offered = server.esmtp_features.get("auth", "").upper().split()
    answers = {"PLAIN": [f"\0{user}\0{password}"], "LOGIN": [user, password]}
    mechanism = next((name for name in answers if name in offered), None)
    if mechanism is None:
        raise smtplib.SMTPNotSupportedError("it offers neither AUTH PLAIN nor LOGIN, which a non-ASCII login needs")
    code, words = server.docmd("AUTH", mechanism)
    for answer in answers[mechanism]:
        if code == 334:
            code, words = server.docmd(b64encode(answer.encode(errors="surrogateescape")).decode())
    if code != 235:
        raise smtplib.SMTPAuthenticationError(code, words)


@contextmanager
def _in_plain_words() -> Iterator[None]:
    try:
        yield
    except smtplib.SMTPRecipientsRefused as error:
        code, words = next(iter(error.recipients.values()))
        raise _verdict(code, _text(words), is_on_address=True) from None
    except smtplib.SMTPDataError as error:
        raise _verdict(error.smtp_code, _text(error.smtp_error), is_on_address=False) from None
    except smtplib.SMTPResponseException as error:
        # A refused login or sender is our set-up's fault: the mail waits until that is put right.
        raise PlainError(f"The mail server answered {error.smtp_code}: {_text(error.smtp_error)}") from None
    except ssl.SSLCertVerificationError as error:
        raise PlainError(
            f"The mail server's certificate is not trusted: {error.verify_message.rstrip('.')}. "
            "It must name the host in EMAIL_URL, and a private CA must be in SSL_CERT_FILE."
        ) from None
    except OSError as error:
        raise PlainError(f"Cannot use the mail server: {str(error.strerror or error).rstrip('.')}.") from None


def _verdict(code: int, text: str, *, is_on_address: bool) -> PlainError:
    """On a message, a policy code alone is no sign of our set-up: it is also how spam is refused."""
    message = f"The mail server answered {code}: {text}"
    if code == 421:  # It is closing down.
        return PlainError(message)
    words = " ".join(word for word in text.split() if "@" not in word)
    is_ours = code == 530 or _OUR_SET_UP.search(words) or (is_on_address and _POLICY.match(words))
    if is_ours and not _THEIR_MAILBOX.match(words):
        return Barred(message)
    if code >= 500:
        return Refused(message)
    return Deferred(message) if is_on_address else Barred(message)


def _text(words: bytes | str) -> str:
    text = words.decode(errors="replace") if isinstance(words, bytes) else words
    return " ".join(text.replace("\0", " ").split())[:300]


def call(name: str, url: str, payload: dict[str, Any] | None = None) -> None:
    """POST a payload, or GET. The address is a secret, so errors hold neither it nor the answer's body."""
    method = "GET" if payload is None else "POST"
    try:
        with httpx.stream(method, url, json=payload, timeout=HTTP_TIMEOUT_SECONDS) as response:
            status = response.status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Deferred(f"{name} cannot be reached ({type(error).__name__}).") from None
    if not response.is_success:
        kind = Deferred if status >= 500 or status in (408, 429) else Refused
        raise kind(f"{name} answered {status}.")
