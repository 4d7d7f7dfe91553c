"""Who hears of what: subscriptions, webhooks, and the silences and opt-outs that overrule them."""

from datetime import datetime
from fnmatch import fnmatchcase
from typing import Self

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models
from django.utils import timezone

from backfills.detectors.fault import Kind, Severity
from backfills.models.alert import ENDED, UNREADABLE, Alert
from backfills.models.deployment import Deployment
from backfills.storage import sealing


def kind_labels() -> dict[str, str]:
    return {kind.value: kind.label for kind in Kind} | {ENDED: "Backfill ended", UNREADABLE: "Cannot be read"}


class Scope(models.Model):
    """A choice of alerts. A part left empty leaves nothing out."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, null=True, blank=True, related_name="+")
    dag_pattern = models.CharField(
        "DAG pattern", max_length=250, blank=True, help_text="Such as orders_*. Blank: every DAG."
    )
    kinds = models.JSONField(default=list, blank=True)

    class Meta:
        abstract = True

    def covers(self, alert: Alert) -> bool:
        return (
            self.deployment_id in (None, alert.deployment_id)
            and (not self.kinds or alert.kind in self.kinds)
            # A deployment that cannot be read concerns each of its DAGs.
            and (alert.dag is None or fnmatchcase(alert.dag.name, self.dag_pattern or "*"))
        )

    @property
    def scope_text(self) -> str:
        labels = kind_labels()
        kinds = ", ".join(labels.get(kind, kind) for kind in self.kinds) or "Every kind"
        return f"{kinds} · {self.dag_pattern or 'every DAG'} · {self.deployment or 'every deployment'}"


class Interest(Scope):
    least_severity = models.CharField(
        "severity",
        max_length=10,
        default=Severity.WARNING.value,
        choices=[("info", "Info and up"), ("warning", "Warning and up"), ("critical", "Critical only")],
    )
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        abstract = True

    def wants(self, alert: Alert) -> bool:
        return alert.severity.rank >= Severity(self.least_severity).rank and self.covers(alert)


class Subscription(Interest):
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.CASCADE, null=True, blank=True, related_name="subscriptions"
    )
    address = models.EmailField(blank=True, help_text="Blank: the address of the user's account.")

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=models.Q(user__isnull=False) | ~models.Q(address=""),
                name="subscription_has_a_recipient",
                violation_error_message="Give a user, an address, or both.",
            )
        ]

    def __str__(self) -> str:
        return self.recipient or str(self.user)

    def clean(self) -> None:
        if self.user and not self.recipient:
            raise ValidationError({"address": "The account has no address, so one is needed here."})

    @property
    def recipient(self) -> str:
        return (self.address or (self.user.email if self.user else "")).lower()


class Webhook(Interest):
    name = models.CharField(max_length=100, unique=True)
    sealed_url = models.TextField(editable=False)

    def __str__(self) -> str:
        return self.name

    @property
    def recipient(self) -> str:
        return f"webhook {self.pk}"

    @property
    def url(self) -> str:
        return sealing.unseal(self.sealed_url)["url"]

    @url.setter
    def url(self, value: str) -> None:
        self.sealed_url = sealing.seal({"url": value})


class OptOut(models.Model):
    """An address that unsubscribed. It gets no alert or test, whatever its subscriptions and launches."""

    address = models.EmailField(unique=True)

    def __str__(self) -> str:
        return self.address


class SilenceQuerySet(models.QuerySet["Silence"]):
    def in_force(self, now: datetime) -> Self:
        return self.filter(expires_at__gt=now)


class Silence(Scope):
    reason = models.CharField(max_length=500)
    created_by = models.CharField("author", max_length=150, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)
    expires_at = models.DateTimeField(db_index=True)

    objects = SilenceQuerySet.as_manager()

    def __str__(self) -> str:
        return self.reason

    def covers(self, alert: Alert) -> bool:
        """Whether it silences this alert.

        Silencing some DAGs does not hide that their whole deployment cannot be read.
        """
        return super().covers(alert) and not (alert.dag is None and self.dag_pattern)
