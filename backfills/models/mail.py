from datetime import datetime, timedelta
from typing import Self

from django.contrib.auth.models import User
from django.db import models
from django.utils import timezone

from backfills.models.alert import Alert
from backfills.models.audience import Webhook
from backfills.models.backfill import Backfill
from backfills.models.leased import Leased
from backfills.rights import Role, rights_of
from backfills.storage.bulk import Among

MOST_SHOWN_OF_OWN = 300


class MailState(models.TextChoices):
    PENDING = "pending", "Waiting"
    SENT = "sent", "Sent"
    KEPT = "kept", "Kept, not sent"
    FAILED = "failed", "Failed"


class Purpose(models.TextChoices):
    ALERT = "alert"
    RECOVERY = "recovery"
    TEST = "test"
    # The record of one that failed, for admins. It has no link, and is never sent.
    PASSWORD_RESET = "password_reset"


class MailQuerySet(models.QuerySet["Mail"]):
    def visible_to(self, user: User) -> Self:
        """A failed password reset would tell others which addresses have users.

        One who may see only some DAGs gets the latest mail to their own addresses, if it tells of no other.
        """
        rights = rights_of(user)
        rows = self if rights.role == Role.ADMIN else self.exclude(purpose=Purpose.PASSWORD_RESET)
        if rights.holds_everywhere(Role.VIEWER):
            return rows
        addresses = {user.email.lower(), *(each.recipient for each in user.subscriptions.all())}
        own = rows.filter(recipient__in=addresses).order_by("-pk")
        latest = list(own.values_list("pk", "purpose", "alert_ids")[:MOST_SHOWN_OF_OWN])
        alerts = Alert.objects.filter(Among("id", {pk for *_, ids in latest for pk in ids}))
        # A chain's mail may have been written for someone who sees all of it.
        alerts = alerts.exclude(backfill__in=Backfill.objects.in_chains_beyond(rights, Role.VIEWER))
        seen = set(alerts.filter(dag__in=rights.dags(Role.VIEWER)).values_list("pk", flat=True))
        shown = [pk for pk, purpose, ids in latest if seen.issuperset(ids) and (ids or purpose == Purpose.TEST)]
        return rows.filter(pk__in=shown)

    def pending(self) -> Self:
        return self.filter(state=MailState.PENDING)

    def in_trouble(self, now: datetime) -> Self:
        """Mail that could not be delivered.

        A failure stays in the outbox, but is no news once it is old, or its recipient is mended or removed.
        """
        failed = models.Q(state=MailState.FAILED, is_mended=False, created_at__gt=now - timedelta(days=7))
        troubled = self.filter(failed | models.Q(state=MailState.PENDING)).exclude(error="")
        return troubled.exclude(is_for_webhook=True, webhook=None)


class Mail(Leased):
    """The outbox: one message to one address or webhook."""

    recipient = models.CharField(max_length=254)
    is_for_webhook = models.BooleanField("webhook post", default=False)
    webhook = models.ForeignKey(Webhook, models.SET_NULL, null=True, related_name="mails")
    subject = models.CharField(max_length=250)
    content = models.JSONField(help_text="A Message. Text, HTML and the webhook's payload are made from it.")
    purpose = models.CharField(max_length=20, choices=Purpose, default=Purpose.ALERT)
    alert_ids = models.JSONField(default=list, help_text="A silence of any of these alerts withholds it.")
    thread = models.CharField(max_length=60, blank=True)
    message_id = models.CharField(max_length=320)
    in_reply_to = models.CharField(max_length=320, blank=True)
    needs_subscription = models.BooleanField(default=False, help_text="It is dropped unsent if its address has none.")
    created_at = models.DateTimeField(default=timezone.now)

    state = models.CharField(max_length=10, choices=MailState, default=MailState.PENDING, db_index=True)
    attempts = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True, help_text="Why it was not sent.")
    is_mended = models.BooleanField(default=False, help_text="It failed, and its recipient has been mended since.")
    deferred_since = models.DateTimeField(null=True, help_text="Set while the trouble is this recipient's alone.")
    sent_at = models.DateTimeField(null=True)
    resent_at = models.DateTimeField(null=True, help_text="When an admin last put it back in the queue.")

    objects = MailQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "outbox mails"
        indexes = [models.Index(fields=["recipient", "thread"], name="mail_threads")]

    def __str__(self) -> str:
        return self.subject

    @property
    def channel(self) -> str:
        """The name of the channel that delivers it."""
        return self.webhook.channel if self.webhook else "webhook" if self.is_for_webhook else "email"

    @property
    def to(self) -> str:
        return f"webhook {self.webhook.name}" if self.webhook else self.recipient

    @property
    def is_pending(self) -> bool:
        return self.state == MailState.PENDING
