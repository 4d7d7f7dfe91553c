"""Puts messages in the outbox, and says which of them must not leave it."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from email.utils import parseaddr

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q, QuerySet

from backfills.alerts import messages
from backfills.alerts.messages import Message
from backfills.alerts.recipients import Recipient, accounts_of, has_unsubscribed, subscriptions_by_address
from backfills.hiding import Screen
from backfills.models import Alert, Deployment, Mail, Silence, Telling
from backfills.models.alert import ENDED
from backfills.models.audience import may_hear
from backfills.models.mail import MailState, Purpose
from backfills.storage.batches import batched

LONGEST_SUBJECT = 250
MOST_TESTS_AN_HOUR = 3
# A mail can go out between the two requests of a double click.
SAME_REQUEST_WITHIN = timedelta(seconds=10)


def queue(
    letter: Message,
    recipient: Recipient,
    now: datetime,
    *,
    needs_subscription: bool,
    purpose: Purpose = Purpose.ALERT,
    alerts: Sequence[Alert] = (),
) -> Mail:
    """Add a message to the outbox. `alerts` are those that it tells of."""
    thread = Mail.objects.filter(recipient=recipient.key, thread=letter.thread).exclude(thread="")
    domain = parseaddr(settings.DEFAULT_FROM_EMAIL)[1].rpartition("@")[2]
    content = Screen(recipient.readers).data(asdict(letter))
    return Mail.objects.create(
        recipient=recipient.key,
        is_for_webhook=recipient.webhook is not None,
        webhook=recipient.webhook,
        subject=_one_line(content["subject"]),
        content=content,
        purpose=purpose,
        alert_ids=[alert.pk for alert in alerts],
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
    """Queue a test, unless one is under way. Earlier mail goes first, so that is tried again at once."""
    Mail.objects.pending().filter(recipient=recipient.key).update(due_at=now)
    return _test_under_way(recipient.key, now) or queue(
        messages.trial(user), recipient, now, needs_subscription=needs_subscription, purpose=Purpose.TEST
    )


def _test_under_way(recipient: str, now: datetime) -> Mail | None:
    tests = Mail.objects.filter(recipient=recipient, purpose=Purpose.TEST).exclude(state=MailState.FAILED)
    return tests.filter(Q(state=MailState.PENDING) | Q(created_at__gt=now - SAME_REQUEST_WITHIN)).first()


def has_had_enough_tests(address: str, now: datetime) -> bool:
    tests = Mail.objects.filter(recipient=address, purpose=Purpose.TEST, created_at__gt=now - timedelta(hours=1))
    return tests.count() >= MOST_TESTS_AN_HOUR and not _test_under_way(address, now)


@transaction.atomic
def record_failed_reset(user: User, error: str, now: datetime) -> None:
    """Show admins that a password reset was not mailed. Anyone can ask for one, so a user's tries share a row."""
    message, recipient = messages.failed_reset(user), Recipient(user.email.lower())
    earlier = Mail.objects.filter(purpose=Purpose.PASSWORD_RESET, recipient=recipient.key, thread=message.thread)
    mail = earlier.first() or queue(message, recipient, now, needs_subscription=False, purpose=Purpose.PASSWORD_RESET)
    mail.state, mail.error, mail.is_mended = MailState.FAILED, error, False
    mail.attempts, mail.created_at, mail.due_at = mail.attempts + 1, now, None
    mail.save()


def reason_to_withhold(mail: Mail, now: datetime) -> str:
    """Why this mail must not be sent now, if that is so. The send loop asks before every try."""
    if mail.purpose == Purpose.PASSWORD_RESET:
        return "A reset link is never stored, so its user must ask for a new one."
    if has_unsubscribed(mail.recipient):
        return f"{mail.recipient} has unsubscribed."
    if reason := _why_gone(mail):
        return reason
    if silences := list(Silence.objects.in_force(now)):
        # No silence keeps a person from hearing how their own request ended.
        is_own = not (mail.needs_subscription or mail.is_for_webhook)
        alerts = [alert for alert in _alerts_of(mail) if not (is_own and alert.kind == ENDED)]
        for silence in silences:
            if any(map(silence.covers, alerts)):
                return f"The silence “{silence.reason}” covered it."
    return ""


def _why_gone(mail: Mail) -> str:
    """Why its address gets such mail no longer, if that is so. Mail about one's own request needs no subscription."""
    if mail.is_for_webhook:
        return ""
    if theirs := subscriptions_by_address().get(mail.recipient):
        alerts = _alerts_of(mail) if mail.needs_subscription else ()
        is_allowed = all(any(may_hear(each.reader, alert) for each in theirs) for alert in alerts)
        return "" if is_allowed else f"{mail.recipient} may no longer see what it tells of."
    accounts = accounts_of(mail.recipient)
    if accounts and not any(user.is_active for user in accounts):
        return f"The user of {mail.recipient} has been deactivated."
    return f"{mail.recipient} is no longer subscribed." if mail.needs_subscription else ""


def _alerts_of(mail: Mail) -> list[Alert]:
    """Mail that an older release queued has no `alert_ids`, and is known by its tellings alone."""
    ids = mail.alert_ids or Telling.objects.filter(mail=mail).values_list("alert", flat=True)
    alerts = Alert.objects.select_related("dag").defer("dag__stored_definition")
    return [alert for batch in batched(ids) for alert in alerts.filter(pk__in=batch)]


def take_back(mail: Mail) -> None:
    """Count a mail that did not go out as untold, so that a later round writes afresh what is still so."""
    Telling.objects.filter(mail=mail).update(round=Telling.UNTOLD)
    if mail.purpose == Purpose.RECOVERY:
        for alert in _alerts_of(mail):
            heard = {"was_heard": True}
            new = {**heard, "round": Telling.UNTOLD, "severity": alert.severity.value, "told_at": mail.created_at}
            alert.tellings.update_or_create(recipient=mail.recipient, defaults=heard, create_defaults=new)


@transaction.atomic
def note_mended(recipient: str) -> None:
    """Mark a recipient's failed mail as mended.

    An address or webhook takes mail again, or has a new URL: it hears of the open findings that it missed.
    """
    missed = Mail.objects.filter(recipient=recipient, state=MailState.FAILED, is_mended=False)
    for mail in missed.defer("content"):
        take_back(mail)
    missed.update(is_mended=True)


def drop_unwanted(mails: QuerySet[Mail]) -> None:
    """Delete mail that nobody wants any more.

    Waiting mail whose address has lost its last subscription, in whatever way. A new one hears afresh.

    Mail that is being sent again is a record, so it is withheld instead.
    """
    waiting = mails.filter(state=MailState.PENDING, needs_subscription=True, resent_at=None)
    if addresses := set(waiting.values_list("recipient", flat=True).distinct()):
        for address in addresses - subscriptions_by_address().keys():
            with transaction.atomic():
                Telling.objects.filter(mail__in=waiting.filter(recipient=address)).delete()
                waiting.filter(recipient=address).delete()


def withhold_about(deployment: Deployment, reason: str) -> None:
    """Keep back the waiting mail that tells of this deployment's alerts. Call it while they still exist."""
    alerts, waiting = set(deployment.alerts.values_list("pk", flat=True)), Mail.objects.pending()
    ids = {pk for pk, told in waiting.values_list("pk", "alert_ids") if alerts.intersection(told)}
    ids.update(Telling.objects.filter(alert__deployment=deployment, mail__in=waiting).values_list("mail", flat=True))
    for batch in batched(ids):
        waiting.filter(pk__in=batch).update(state=MailState.KEPT, due_at=None, error=reason)


def reason_not_to_resend(mail: Mail, now: datetime) -> str:
    if mail.state == MailState.SENT and mail.resent_at and now - mail.resent_at < SAME_REQUEST_WITHIN:
        return "That was done a moment ago."
    if reason := reason_to_withhold(mail, now):
        return reason
    if not (mail.is_for_webhook or accounts_of(mail.recipient) or mail.recipient in subscriptions_by_address()):
        return f"{mail.recipient} is no longer subscribed, and is no user's address."
    return ""


def resend(mails: QuerySet[Mail], now: datetime) -> int:
    afresh = {"attempts": 0, "error": "", "deferred_since": None, "is_mended": False}
    return mails.update(state=MailState.PENDING, due_at=now, resent_at=now, **afresh)
