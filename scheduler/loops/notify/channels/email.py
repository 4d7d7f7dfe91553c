"""Sends a mail through the SMTP server."""

import re
import smtplib
import ssl
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import format_datetime

from django.conf import settings
from django.core.mail import EmailMessage, EmailMultiAlternatives, get_connection
from django.core.mail.backends.base import BaseEmailBackend
from django.template.loader import render_to_string
from django.urls import reverse

from backfills.alerts.recipients import unsubscribe_token
from backfills.errors import PlainError
from backfills.models import Mail
from scheduler.loops.notify.channels.base import Barred, Deferred, Refused, template_context

# Many servers hold their verdict on the sender back until the recipient is named, or the message is in.
_OUR_SET_UP = re.compile(r"^[45]\.1\.[78]\b|\b(sender|relay|authenticat)", re.IGNORECASE)
_POLICY = re.compile(r"5\.7\.\d")
_THEIR_MAILBOX = re.compile(r"[45]\.1\.(1|2|3|6|10)\b")


def is_set_up() -> bool:
    return bool(settings.EMAIL_HOST)


def deliver(mail: Mail) -> None:
    with mail_server() as connection:
        send(connection, message_of(mail))


def message_of(mail: Mail) -> EmailMultiAlternatives:
    context = template_context(mail)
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
