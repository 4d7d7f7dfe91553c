"""Puts letters in the outbox."""

import uuid
from dataclasses import asdict
from datetime import datetime, timedelta
from email.utils import parseaddr

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet

from backfills.alerts import letters
from backfills.alerts.letters import Letter
from backfills.alerts.recipients import Recipient, subscriptions_by_address
from backfills.models import Mail, Telling
from backfills.models.mail import MailState

LONGEST_SUBJECT = 250
MOST_TESTS_AN_HOUR = 3


def queue(letter: Letter, recipient: Recipient, now: datetime, *, needs_subscription: bool) -> Mail:
    thread = Mail.objects.filter(recipient=recipient.key, thread=letter.thread).exclude(thread="")
    domain = parseaddr(settings.DEFAULT_FROM_EMAIL)[1].rpartition("@")[2]
    return Mail.objects.create(
        recipient=recipient.key,
        is_for_webhook=recipient.webhook is not None,
        webhook=recipient.webhook,
        subject=_one_line(letter.subject),
        content=asdict(letter),
        thread=letter.thread,
        # Fixed now, so that a mail sent twice around a crash is known as one.
        message_id=f"<{uuid.uuid4().hex}@{domain if domain.isascii() else 'backfillwatch'}>",
        in_reply_to=thread.order_by("pk").values_list("message_id", flat=True).first() or "",
        needs_subscription=needs_subscription and recipient.webhook is None,
        created_at=now,
        due_at=now,
    )


def _one_line(text: str) -> str:
    """A line break would start a header, and a mail reader would decode what follows "=?"."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split()).replace("=?", "= ?")
    return line if len(line) <= LONGEST_SUBJECT else line[: LONGEST_SUBJECT - 1] + "…"


@transaction.atomic
def queue_test(recipient: Recipient, *, user: str, now: datetime, needs_subscription: bool = True) -> Mail:
    """Earlier mail goes first, so that is tried again at once."""
    Mail.objects.pending().filter(recipient=recipient.key).update(due_at=now)
    return queue(letters.trial(user), recipient, now, needs_subscription=needs_subscription)


def has_had_enough_tests(address: str, now: datetime) -> bool:
    tests = Mail.objects.filter(recipient=address, thread="", subject=letters.TRIAL_SUBJECT)
    return tests.filter(created_at__gt=now - timedelta(hours=1)).count() >= MOST_TESTS_AN_HOUR


def drop_unwanted(mails: QuerySet[Mail]) -> None:
    """Waiting mail whose address has lost its last subscription, in whatever way. A new one hears afresh."""
    waiting = mails.filter(state=MailState.PENDING, needs_subscription=True)
    if addresses := set(waiting.values_list("recipient", flat=True).distinct()):
        for address in addresses - subscriptions_by_address().keys():
            with transaction.atomic():
                Telling.objects.filter(mail__in=waiting.filter(recipient=address)).delete()
                waiting.filter(recipient=address).delete()


def resend(mails: QuerySet[Mail], now: datetime) -> int:
    afresh = {"attempts": 0, "error": "", "deferred_since": None, "needs_subscription": False}
    return mails.update(state=MailState.PENDING, due_at=now, **afresh)
