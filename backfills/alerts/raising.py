"""Raises alerts. Callers hold the transaction that saves the cause, so neither is ever saved alone."""

from datetime import datetime, timedelta

from django.db.models import F, Q
from django.utils import timezone

from backfills.detectors.facts import MismatchFacts
from backfills.detectors.fault import Severity
from backfills.models import Action, Alert, Backfill, Deployment, Finding, Notifier
from backfills.models.action import ActionState
from backfills.models.alert import ENDED, UNREADABLE
from backfills.progress.status import ACTIVE, Status

# What ended this shortly before a deployment was connected is likely why it was connected.
STILL_RECENT = timedelta(days=1)


def finding_opened(finding: Finding, *, was_acknowledged: bool, restarts_grace: bool) -> None:
    """Raise the alert of a finding that has opened, come back, got worse or spread.

    Spreading restarts nothing, or it could wait for ever.
    """
    alert = Alert.objects.filter(finding=finding).first()
    if alert is None:
        if not _is_history(finding):
            finding.deployment.alerts.create(
                finding=finding, kind=finding.kind, dag=finding.dag, backfill=finding.backfill
            )
    elif was_acknowledged:
        Alert.objects.filter(pk=alert.pk).update(raised_at=timezone.now(), round=F("round") + 1)
    elif restarts_grace:
        Alert.objects.filter(pk=alert.pk).update(raised_at=timezone.now())


def _is_history(finding: Finding) -> bool:
    """Long over when the deployment was connected, and with nothing left undone."""
    if finding.severity == Severity.CRITICAL:
        return False
    if backfill := finding.backfill:
        over_at = backfill.completed_at and backfill.ended_at
    else:
        run = finding.dag.runs.filter(run_id=MismatchFacts.from_stored(finding.facts).run_id).order_by("pk").last()
        over_at = run.end_date if run else None
    return over_at is not None and over_at < _connected_at(finding.deployment_id) - STILL_RECENT


def status_found(backfill: Backfill, status: Status, ended_at: datetime) -> None:
    """Raise an alert if a backfill's new status is an ending. Call it while the backfill still has its old one."""
    if status == backfill.status or status in ACTIVE or status == Status.EMPTY:
        return
    is_first_read = backfill.status == Status.READING
    if not is_first_read or ended_at >= _connected_at(backfill.deployment_id):
        _ended(backfill, status)


def backfill_removed(backfill: Backfill) -> None:
    if backfill.remaining and not backfill.completed_at:
        _ended(backfill, Status.REMOVED)


def _ended(backfill: Backfill, status: Status) -> None:
    """A retried backfill is summed up again only if it ends in another way."""
    defaults = {"deployment_id": backfill.deployment_id, "dag_id": backfill.dag_id}
    backfill.alerts.get_or_create(kind=ENDED, detail=status.value, defaults=defaults)


def note_stopped_launches(deployment: Deployment, now: datetime) -> None:
    """Raise an alert for each action, of any kind, that has failed or asks. Its person may have left long ago.

    The stored action is the record until this runs. What failed well before the last round is history.
    One that a person stopped is no news, unless it is a launch, whose backfill others may be waiting for.
    """
    failed = Q(state=ActionState.FAILED)
    if last_round := Notifier.objects.filter(deployment=deployment).values_list("ran_at", flat=True).first():
        failed &= Q(finished_at__gt=last_round - STILL_RECENT)
    stopped = deployment.actions.filter(failed | Q(state=ActionState.ASKING))
    stopped = stopped.exclude(Action.STOPPED_BY_HAND, plan=None)
    for action in stopped.exclude(alerts__detail=ActionState.FAILED.value):
        defaults = {"kind": ENDED, "dag_id": action.dag_id, "raised_at": action.finished_at or now}
        deployment.alerts.get_or_create(launch=action, detail=stop_of(action), defaults=defaults)


def stop_of(action: Action) -> str:
    """A key for this stop of an action. Each answer adds a step, which tells the next question from the last."""
    if action.state == ActionState.ASKING and action.steps:
        return f"{action.state} after {action.steps[-1]['at']}"
    return action.state


def note_health(deployment: Deployment, now: datetime) -> None:
    """Keep the deployment's one outage alert in line with the mirror's last cycle."""
    outages = deployment.alerts.filter(kind=UNREADABLE)
    if not deployment.error:
        outages.filter(closed_at=None).update(closed_at=now)
    elif not outages.filter(closed_at=None).update(detail=deployment.error):
        values = {"detail": deployment.error, "raised_at": now, "closed_at": None}
        deployment.alerts.update_or_create(kind=UNREADABLE, defaults=values)


def _connected_at(deployment_id: int) -> datetime:
    """On Airflow's clock."""
    notifier, _ = Notifier.objects.select_related("deployment").get_or_create(deployment_id=deployment_id)
    return notifier.connected_at + notifier.deployment.clock_offset
