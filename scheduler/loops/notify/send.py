"""The send loop: empties the outbox. A mail is marked sent only after the server has accepted it."""

import logging
from datetime import datetime, timedelta

from django.db.models import Min, QuerySet
from django.utils import timezone

from backfills.alerts import outbox
from backfills.errors import PlainError
from backfills.models import Mail, Telling
from backfills.models.mail import MailState
from scheduler import leases, polling
from scheduler.loops.notify import channels

logger = logging.getLogger(__name__)

FIRST_RETRY = timedelta(seconds=5)
LONGEST_RETRY = timedelta(minutes=5)
LONGEST_DEFERRAL = timedelta(days=3)
# For mail and for webhooks each, so that a server that hangs cannot take every worker thread.
MOST_AT_ONCE = 4


def _pending(now: datetime) -> QuerySet[Mail]:
    return Mail.objects.pending()[:1]


def due_ids() -> list[int]:
    """The mail to try now.

    Only each recipient's oldest, so that their mail arrives in order and holds up nobody else's.
    """
    if not polling.ids(_pending):
        return []
    outbox.drop_unwanted(leases.unclaimed(Mail.objects.all()))
    found: list[int] = []
    for is_for_webhook in (False, True):
        pending = Mail.objects.pending().filter(is_for_webhook=is_for_webhook)
        oldest = pending.filter(pk__in=pending.values("recipient").annotate(first=Min("pk")).values("first"))
        if due := list(leases.due(oldest).order_by("due_at").values_list("pk", flat=True)[:MOST_AT_ONCE]):
            found += due[: max(0, MOST_AT_ONCE - pending.filter(leased_until__gte=timezone.now()).count())]
    return found


def step(mail_id: int, now: datetime | None = None) -> None:
    with leases.claim(leases.due(Mail.objects.pending()), mail_id) as lease:
        if lease is None:
            return
        mail = Mail.objects.select_related("webhook").get(pk=mail_id)
        if reason := outbox.reason_to_withhold(mail, now or timezone.now()):
            with lease.transaction():
                lease.update(state=MailState.KEPT, due_at=None, error=reason)
                outbox.take_back(mail)
            return
        outcome = _attempt(mail, now)
        lease.update()  # This waits out a restart of our database, which a transaction cannot.
        with lease.transaction():
            lease.update(**outcome)
            # With no mail server, the dashboard is where mail goes.
            if outcome.get("state") in (MailState.SENT, MailState.KEPT):
                Telling.objects.filter(mail=mail).update(was_heard=True)
            elif outcome.get("deferred_since"):
                behind = Mail.objects.pending().filter(recipient=mail.recipient, deferred_since=None)
                behind.update(deferred_since=now or timezone.now())
        # Apart from that transaction: if this fails, the mail must not be sent again.
        if outcome.get("state") == MailState.SENT:
            outbox.note_mended(mail.recipient)


def _attempt(mail: Mail, now: datetime | None) -> dict[str, object]:
    """The fields to store."""
    if not channels.CHANNELS[mail.channel].is_set_up():
        return {"state": MailState.KEPT, "due_at": None, "error": ""}
    tried = {"attempts": mail.attempts + 1, "due_at": None}
    try:
        channels.deliver(mail)
    except PlainError as error:
        return tried | _after_failure(mail, error, now or timezone.now())
    except Exception as error:
        logger.exception("Could not send mail %s.", mail.pk)
        cause = f"Sending failed with {type(error).__name__}; the worker's log has more."
        return {**tried, "state": MailState.FAILED, "error": cause}
    return {**tried, "state": MailState.SENT, "error": "", "sent_at": now or timezone.now()}


def _after_failure(mail: Mail, error: PlainError, now: datetime) -> dict[str, object]:
    deferred_since = (mail.deferred_since or now) if _is_the_recipients_trouble(mail, error) else None
    has_expired = deferred_since is not None and now - deferred_since > LONGEST_DEFERRAL
    if has_expired or isinstance(error, channels.Refused):
        cause = f"Given up after {LONGEST_DEFERRAL.days} days. {error}" if has_expired else str(error)
        logger.warning("Mail %s failed: %s", mail.pk, cause)
        return {"state": MailState.FAILED, "error": cause}
    if str(error) != mail.error:
        logger.warning("Will try mail %s again: %s", mail.pk, error)
    wait = min(FIRST_RETRY * 2 ** min(mail.attempts, 10), LONGEST_RETRY)
    return {"error": str(error), "due_at": now + wait, "deferred_since": deferred_since}


def _is_the_recipients_trouble(mail: Mail, error: PlainError) -> bool:
    """A server that has taken other people's mail since this was written does not bar us altogether."""
    if isinstance(error, channels.Barred):
        since = Mail.objects.filter(is_for_webhook=False, sent_at__gte=mail.created_at)
        return since.exclude(recipient=mail.recipient).exists()
    return isinstance(error, channels.Deferred)
