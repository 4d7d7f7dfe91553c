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
from backfills.models.dag import Dag
from backfills.models.deployment import Deployment
from backfills.models.scoped import ScopedQuerySet
from backfills.rights import Rights, Role, rights_of
from backfills.storage import sealing


def kind_labels() -> dict[str, str]:
    return {kind.value: kind.label for kind in Kind} | {ENDED: "Backfill ended", UNREADABLE: "Cannot be read"}


class Scope(models.Model):
    """A choice of alerts. A part left empty leaves nothing out."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, null=True, blank=True, related_name="+")
    dag_pattern = models.CharField(
        "DAG pattern", max_length=250, blank=True, help_text="Such as orders_*. Blank: every DAG."
    )
    dag_tag = models.CharField("DAG tag", max_length=100, blank=True, default="", help_text="Blank: with any tags.")
    dag_owner = models.CharField("DAG owner", max_length=250, blank=True, default="", help_text="Blank: anyone's.")
    kinds = models.JSONField(default=list, blank=True)

    CHOICES = ("deployment", "dag_pattern", "dag_tag", "dag_owner", "kinds")

    class Meta:
        abstract = True

    def covers(self, alert: Alert) -> bool:
        return (
            self.deployment_id in (None, alert.deployment_id)
            and (not self.kinds or alert.kind in self.kinds)
            # A deployment that cannot be read concerns each of its DAGs.
            and (alert.dag is None or self.covers_dag(alert.dag))
        )

    def covers_dag(self, dag: Dag) -> bool:
        return (
            self.deployment_id in (None, dag.deployment_id)
            and fnmatchcase(dag.name, self.dag_pattern or "*")
            and self.dag_tag in ("", *dag.tags.split("\n"))
            and self.dag_owner in ("", *dag.owners.split("\n"))
        )

    @property
    def scope_text(self) -> str:
        labels = kind_labels()
        kinds = ", ".join(labels.get(kind, kind) for kind in self.kinds) or "Every kind"
        parts = (self.dag_pattern, self.dag_tag and f"tag {self.dag_tag}", self.dag_owner and f"owner {self.dag_owner}")
        return f"{kinds} · {', '.join(filter(None, parts)) or 'every DAG'} · {self.deployment or 'every deployment'}"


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

    @property
    def reader(self) -> Rights:
        """What may be told for its sake. One that is no user's was set by an admin."""
        return Rights(Role.ADMIN)


def may_hear(reader: Rights, alert: Alert) -> bool:
    if alert.dag_id or reader.holds_everywhere(Role.VIEWER):
        return reader.holds(Role.VIEWER, alert.dag_id)
    return Deployment.objects.filter(pk=alert.deployment_id).scoped(reader, Role.VIEWER).exists()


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

    def wants(self, alert: Alert) -> bool:
        return super().wants(alert) and may_hear(self.reader, alert)

    @property
    def reader(self) -> Rights:
        return rights_of(self.user) if self.user else super().reader

    @property
    def recipient(self) -> str:
        return (self.address or (self.user.email if self.user else "")).lower()


class Webhook(Interest):
    name = models.CharField(max_length=100, unique=True)
    sealed_url = models.TextField(editable=False)
    channel = models.CharField(max_length=20, default="webhook", editable=False, help_text="Set with its address.")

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
        self.channel = self.channel_of(value)

    @staticmethod
    def channel_of(url: str) -> str:
        return "webhook" if url.lower().startswith(("http://", "https://")) else "apprise"


class OptOut(models.Model):
    """An address that unsubscribed. It gets no alert or test, whatever its subscriptions and launches."""

    address = models.EmailField(unique=True)

    def __str__(self) -> str:
        return self.address


class SilenceQuerySet(ScopedQuerySet["Silence"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        """A silence is seen if it covers a visible DAG, and ended by one who may operate all that it is held to."""
        if role >= Role.OPERATOR:
            own = rights.dag_pks(role)
            return self.filter(pk__in=[each.pk for each in self if each.dag_pks and own.issuperset(each.dag_pks)])
        dags = list(rights.dags(role).defer("stored_definition"))
        return self.filter(pk__in=[each.pk for each in self if any(map(each.covers_dag, dags))])

    def in_force(self, now: datetime) -> Self:
        return self.filter(expires_at__gt=now)


class Silence(Scope):
    reason = models.CharField(max_length=500)
    created_by = models.CharField("author", max_length=150, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)
    expires_at = models.DateTimeField(db_index=True)
    dag_pks = models.JSONField(
        null=True, editable=False, help_text="All that it covers, if its author's rights were few."
    )

    objects = SilenceQuerySet.as_manager()

    def __str__(self) -> str:
        return self.reason

    def covers(self, alert: Alert) -> bool:
        """Whether it silences this alert.

        Silencing some DAGs does not hide that their whole deployment cannot be read.
        """
        is_of_some = self.dag_pattern or self.dag_tag or self.dag_owner or self.dag_pks is not None
        return super().covers(alert) and not (alert.dag is None and is_of_some)

    def covers_dag(self, dag: Dag) -> bool:
        return (self.dag_pks is None or dag.pk in self.dag_pks) and super().covers_dag(dag)
