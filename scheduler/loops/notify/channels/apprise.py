"""Sends a mail's text through Apprise, to Teams, PagerDuty, Opsgenie or any other of its services."""

import logging
import re
from typing import TYPE_CHECKING
from urllib.parse import unquote

from django.template.loader import render_to_string

from backfills.errors import PlainError
from backfills.models import Mail
from backfills.models.mail import Purpose
from scheduler.loops.notify.channels.base import Deferred, Refused, template_context
from scheduler.loops.notify.channels.webhook import LONGEST_WEBHOOK_TEXT, failure_of

if TYPE_CHECKING:
    from apprise import NotifyBase

TIMEOUT_SECONDS = 30
# These reach the desktop, the log, the devices or the printers of the machine that the worker runs on.
LOCAL_SCHEMES = frozenset(
    {"blink1", "cups", "cupss", "dbus", "gio", "glib", "gnome", "kde", "macosx", "qt", "syslog", "windows"}
)
# These would have Apprise read that machine's files, and send them or sign with them.
_NAMES_A_FILE = re.compile(r"[?&;]\s*(template|keyfile|subfile|pgp\w*)\s*=", re.IGNORECASE)
_STATUS = re.compile(r"error=(\d{3})\b")

# What Apprise logs can hold an address, which is a secret.
logging.getLogger("apprise").propagate = False


def is_set_up() -> bool:
    return True


def refusal(url: str) -> str:
    """Why this address may not be used, if that is so. It repeats nothing of it."""
    try:
        _service(url)
    except PlainError as error:
        return str(error)
    return ""


def _service(url: str) -> "NotifyBase":
    from apprise import Apprise  # Importing it takes long, and most installations never need it.

    if url.strip().partition(":")[0].lower() in LOCAL_SCHEMES:
        raise Refused("That service acts on the machine that backfillwatch runs on, so it is switched off.")
    if _NAMES_A_FILE.search(unquote(url)):
        raise Refused("An address may not name a file of the machine that backfillwatch runs on, as template= does.")
    service = Apprise.instantiate(url.strip())
    if service is None or not service.enabled:
        raise Refused("Apprise cannot use that address. Its service is unknown, or it lacks a part or a library.")
    return service


def deliver(mail: Mail) -> None:
    from apprise import Apprise

    assert mail.webhook is not None
    text = render_to_string("mail/alert.txt", template_context(mail)).strip()[:LONGEST_WEBHOOK_TEXT]
    result = Apprise(_service(mail.webhook.url)).notify(
        text, mail.subject, notify_type=_kind(mail), body_format="text", timeout=TIMEOUT_SECONDS
    )
    if result:
        return
    # It tells why only in words. Without a status there, the failure is taken to be one that may pass.
    statuses = [int(status) for entry in result.logs() for status in _STATUS.findall(entry.message)]
    raise failure_of("The service", statuses[-1]) if statuses else Deferred("The service cannot be reached.")


def _kind(mail: Mail) -> str:
    """Apprise's word for how bad it is, which pagers turn into a severity. Some ignore a test that is no warning."""
    tones = {item["tone"] for item in mail.content.get("items", ())}
    if "critical" in tones:
        return "failure"
    if "warning" in tones or mail.purpose == Purpose.TEST:
        return "warning"
    return "success" if tones == {"success"} else "info"
