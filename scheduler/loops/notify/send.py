"""The send loop: empties the outbox. A mail is marked sent only after the server has accepted it."""

import logging
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Min
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Mail
from backfills.models.mail import MailState
from scheduler import leases
from scheduler.loops.notify import channels

logger = logging.getLogger(__name__)

FIRST_RETRY = timedelta(seconds=5)
LONGEST_RETRY = timedelta(minutes=5)
# For mail and for webhooks each, so that a server that hangs cannot take every worker thread.
MOST_AT_ONCE = 4


def due_ids() -> list[int]:
    """Only each recipient's oldest, so that their mail arrives in order and holds up nobody else's."""
    found: list[int] = []
    for is_for_webhook in (False, True):
        pending = Mail.objects.pending().filter(is_for_webhook=is_for_webhook)
        oldest = pending.filter(pk__in=pending.values("recipient").annotate(first=Min("pk")).values("first"))
        if due := list(leases.due(oldest).order_by("due_at").values_list("pk", flat=True)[:MOST_AT_ONCE]):
            found += due[: max(0, MOST_AT_ONCE - pending.filter(leased_until__gte=timezone.now()).count())]
    return found


def step(mail_id: int, now: datetime | None = None) -> None:
    with leases.claim(leases.due(Mail.objects.pending()), mail_id) as lease:
        if lease:
            lease.update(**_attempt(Mail.objects.select_related("webhook").get(pk=mail_id), now))


def _attempt(mail: Mail, now: datetime | None) -> dict[str, object]:
    """The fields to store."""
    if not (mail.is_for_webhook or settings.EMAIL_HOST):
        return {"state": MailState.KEPT, "due_at": None, "error": ""}
    tried = {"attempts": mail.attempts + 1, "due_at": None}
    try:
        channels.deliver(mail)
    except channels.Refused as error:
        logger.warning("Gave up on mail %s: %s", mail.pk, error)
        return {**tried, "state": MailState.FAILED, "error": str(error)}
    except PlainError as error:
        cause = str(error)
    except Exception as error:
        logger.exception("Could not send mail %s.", mail.pk)
        cause = f"Sending failed with {type(error).__name__}; the worker's log has more."
        return {**tried, "state": MailState.FAILED, "error": cause}
    else:
        return {**tried, "state": MailState.SENT, "error": "", "sent_at": now or timezone.now()}
    if cause != mail.error:
        logger.warning("Will try mail %s again: %s", mail.pk, cause)
    wait = min(FIRST_RETRY * 2 ** min(mail.attempts, 10), LONGEST_RETRY)
    return {**tried, "error": cause, "due_at": (now or timezone.now()) + wait}
