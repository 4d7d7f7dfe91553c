"""What there is to tell, and who has been told."""

from datetime import datetime
from typing import Any

from django.db import models
from django.db.models.signals import post_save
from django.dispatch import receiver
from django.utils import timezone

from backfills.detectors.fault import Severity
from backfills.models.action import Action
from backfills.models.backfill import Backfill
from backfills.models.dag import Dag
from backfills.models.deployment import Deployment
from backfills.models.finding import Finding
from backfills.models.leased import Leased
from backfills.progress.status import Status

# The kinds of alert that are not findings.
ENDED = "backfill_ended"
UNREADABLE = "deployment_unreadable"
# The detail of an ending that is only that of a backfill's trial.
TRIED = "tried"


class Alert(models.Model):
    """Pending mail, saved in the transaction that saves its cause. Its times are on our clock."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="alerts")
    dag = models.ForeignKey(Dag, models.CASCADE, null=True, related_name="alerts")
    backfill = models.ForeignKey(Backfill, models.CASCADE, null=True, related_name="alerts")
    finding = models.OneToOneField(Finding, models.CASCADE, null=True, related_name="alert")
    launch = models.ForeignKey(Action, models.CASCADE, null=True, related_name="alerts", help_text="One that stopped.")
    kind = models.CharField(max_length=40)
    detail = models.TextField(blank=True, help_text="How a backfill or a launch ended, or a deployment's error.")
    round = models.PositiveIntegerField(default=1, help_text="Goes up when those who were told must hear again.")
    raised_at = models.DateTimeField(default=timezone.now, help_text="When it last opened or got worse.")
    closed_at = models.DateTimeField(null=True, help_text="Not for a finding, which knows when it resolved.")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["backfill", "detail"], condition=models.Q(kind=ENDED), name="one_summary_per_ending"
            ),
            models.UniqueConstraint(fields=["launch", "detail"], name="one_alert_per_stop"),
            models.UniqueConstraint(
                fields=["deployment"], condition=models.Q(kind=UNREADABLE), name="one_outage_per_deployment"
            ),
        ]
        indexes = [models.Index(fields=["deployment", "kind", "closed_at"], name="alerts_by_kind")]

    def __str__(self) -> str:
        return f"{self.kind} ({self.pk})"

    @property
    def severity(self) -> Severity:
        if self.finding:
            return Severity(self.finding.severity)
        if self.kind == UNREADABLE:
            return Severity.CRITICAL
        is_unwell = self.detail in (Status.FAILED, Status.REMOVED) or (self.backfill and self.backfill.has_undone_work)
        return Severity.WARNING if self.launch_id or is_unwell else Severity.INFO

    @property
    def place(self) -> tuple[int | None, int | None]:
        """Its DAG and backfill. Alerts of one place share a mail and a thread."""
        return self.dag_id, self.backfill_id


class Telling(models.Model):
    """A recipient has been told of an alert, and not yet that it is over."""

    # The round of one whose mail never went out, so that the alert is told again.
    UNTOLD = 0

    alert = models.ForeignKey(Alert, models.CASCADE, related_name="tellings")
    recipient = models.CharField(max_length=254)
    round = models.PositiveIntegerField()
    severity = models.CharField(max_length=10)
    told_at = models.DateTimeField(db_index=True)
    mail = models.ForeignKey("Mail", models.SET_NULL, null=True, related_name="+", help_text="The latest.")
    was_heard = models.BooleanField(default=False, help_text="A mail went out. This outlives the mail's row.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["alert", "recipient"], name="one_telling_per_recipient")]

    def __str__(self) -> str:
        return f"{self.alert} to {self.recipient}"

    @property
    def is_on_its_way(self) -> bool:
        return self.mail is not None and self.mail.is_pending

    @property
    def last_at(self) -> datetime:
        return (self.mail and self.mail.sent_at) or self.told_at


class Notifier(Leased):
    """The notify loop's row for one deployment, whose own lease is the mirror's."""

    deployment = models.OneToOneField(Deployment, models.CASCADE, related_name="notifier")
    connected_at = models.DateTimeField(default=timezone.now)
    caught_up_at = models.DateTimeField(null=True, help_text="When the first read of its history was over.")
    ran_at = models.DateTimeField(null=True)
    compared_at = models.DateTimeField(null=True, help_text="When a round last went through every open finding.")

    def __str__(self) -> str:
        return f"Notifier of {self.deployment}"


class Heartbeat(Leased):
    """The heartbeat loop's work. One row, so that one worker pings."""

    pinged_at = models.DateTimeField(null=True)
    error = models.TextField(blank=True)

    def __str__(self) -> str:
        return "Heartbeat"


@receiver(post_save, sender=Deployment)
def _note_connection(instance: Deployment, created: bool, raw: bool, **signal: Any) -> None:
    """What ended before this moment is history."""
    if created and not raw:
        Notifier.objects.create(deployment=instance)
