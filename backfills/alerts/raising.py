"""Raises alerts. Callers hold the transaction that saves the cause, so neither is ever saved alone."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Exists, F, OuterRef, Q
from django.utils import timezone

from backfills.detectors.facts import MismatchFacts
from backfills.detectors.fault import Severity
from backfills.following.state import FEWEST_RUNS_FOR_MAIL
from backfills.models import Action, Alert, Backfill, BackfillRun, Chain, DagRun, Deployment, Finding, Notifier
from backfills.models.action import ActionState
from backfills.models.alert import ENDED, TRIED, UNREADABLE
from backfills.progress.outcomes import LOST
from backfills.progress.status import ACTIVE, Status
from backfills.records import Origin
from backfills.storage import bulk
from backfills.storage.bulk import Among, AmongPairs

# What ended this shortly before a deployment was connected is likely why it was connected.
STILL_RECENT = timedelta(days=1)


class Opening(NamedTuple):
    """A finding that has opened, come back, got worse or spread."""

    finding: Finding
    was_acknowledged: bool
    restarts_grace: bool
    """Spreading restarts nothing, or it could wait for ever."""


def finding_opened(finding: Finding, *, was_acknowledged: bool, restarts_grace: bool) -> None:
    """Raise the alert of one finding."""
    findings_opened([Opening(finding, was_acknowledged, restarts_grace)])


def findings_opened(openings: Sequence[Opening]) -> None:
    """Raise the alerts of one deployment's findings."""
    if not openings:
        return
    alerts = Alert.objects.filter(Among("finding", [each.finding.pk for each in openings]))
    raised = dict(alerts.values_list("finding", "pk"))
    again = [each for each in openings if each.finding.pk in raised]
    if heard := [raised[each.finding.pk] for each in again if each.was_acknowledged]:
        Alert.objects.filter(Among("id", heard)).update(raised_at=timezone.now(), round=F("round") + 1)
    if restarted := [raised[each.finding.pk] for each in again if each.restarts_grace]:
        Alert.objects.filter(Among("id", restarted)).update(raised_at=timezone.now())
    new = _without_history([each.finding for each in openings if each.finding.pk not in raised])
    rows = [(each.pk, each.deployment_id, each.dag_id, each.backfill_id, each.kind) for each in new]
    bulk.insert(Alert, ("finding", "deployment", "dag", "backfill", "kind"), rows)


def _without_history(findings: list[Finding]) -> list[Finding]:
    """Leaves out what was long over when the deployment was connected, and left nothing undone."""
    mild = [each for each in findings if each.severity != Severity.CRITICAL]
    if not mild:
        return findings
    closed = Backfill.objects.filter(Among("id", {each.backfill_id or 0 for each in mild}), completed_at__isnull=False)
    ends = dict(closed.values_list("pk", "ended_at"))
    runs = {
        each.pk: (each.dag_id, MismatchFacts.from_stored(each.facts).run_id) for each in mild if not each.backfill_id
    }
    run_ends = {
        (dag, run_id): end
        for is_present in (False, True)  # Each has an index of its own.
        for dag, run_id, end in DagRun.objects.filter(
            AmongPairs(("dag", "run_id"), list(runs.values())), removed_at__isnull=is_present
        ).values_list("dag", "run_id", "end_date")
    }
    long_ago = connected_at(mild[0].deployment_id) - STILL_RECENT
    over_at = {
        each.pk: ends.get(each.backfill_id) if each.backfill_id else run_ends.get(runs[each.pk]) for each in mild
    }
    return [each for each in findings if (over_at.get(each.pk) or long_ago) >= long_ago]


def status_found(backfill: Backfill, status: Status, ended_at: datetime) -> None:
    """Raise an alert if a backfill's new status is an ending. Call it while the backfill still has its old one."""
    if status == backfill.status or status in ACTIVE or status == Status.EMPTY or backfill.chain_id:
        return
    is_first_read = backfill.status == Status.READING
    if not is_first_read or ended_at >= _connected_at_of(backfill.deployment):
        _ended(backfill, status)


def ends_with_a_clear(backfill: Backfill) -> bool:
    """Whether all that has run since it closed was run by clears whose own endings are mailed."""
    if backfill.is_followed or backfill.chain_id or backfill.completed_at is None:
        return False
    since = backfill.dag.backfills.of_origin(Origin.CLEAR).filter(created_at__gte=backfill.completed_at)
    mailed = [each for each in since if each.total >= FEWEST_RUNS_FOR_MAIL]
    theirs = BackfillRun.objects.filter(backfill__in=mailed, dag_run=OuterRef("dag_run")).exclude(outcome__in=LOST)
    again = backfill.runs.filter(end_date__gt=backfill.completed_at)
    return bool(mailed) and again.exists() and not again.exclude(Exists(theirs)).exists()


def trial_ended(backfill: Backfill) -> None:
    _ended(backfill, TRIED)


def chain_ended(chain: Chain, status: Status) -> None:
    """A chain has one ending, whose alert is its root's."""
    _ended(chain.root, status)


def backfill_removed(backfill: Backfill) -> None:
    if backfill.remaining and not backfill.completed_at:
        _ended(backfill, Status.REMOVED)


def _ended(backfill: Backfill, how: str) -> None:
    """A retried backfill is summed up again only if it ends in another way."""
    defaults = {"deployment_id": backfill.deployment_id, "dag_id": backfill.dag_id}
    backfill.alerts.get_or_create(kind=ENDED, detail=str(how), defaults=defaults)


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


def _connected_at_of(deployment: Deployment) -> datetime:
    """The same, asked once for all the backfills that share this instance."""
    if not hasattr(deployment, "notifier"):
        return connected_at(deployment.pk)
    return deployment.notifier.connected_at + deployment.clock_offset


def connected_at(deployment_id: int) -> datetime:
    """When a deployment was connected, on Airflow's clock."""
    notifier, _ = Notifier.objects.select_related("deployment").get_or_create(deployment_id=deployment_id)
    return notifier.connected_at + notifier.deployment.clock_offset
