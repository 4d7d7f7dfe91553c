"""The life of a finding: it opens, changes, is acknowledged and resolves. Callers hold a transaction."""

from datetime import datetime

from django.db import transaction

from backfills import detectors
from backfills.alerts import raising
from backfills.detectors.fault import PAST_EVENTS, Fault, Kind, Severity
from backfills.models import Backfill, Dag, Finding
from backfills.records import WholeBackfill


def review_backfill(backfill: Backfill, whole: WholeBackfill, now: datetime) -> bool:
    """Bring a backfill's findings in line with a whole, consistent view of it. True if any changed."""
    rows = backfill.findings.select_for_update().filter(kind__in=list(detectors.BACKFILL_DETECTORS))
    stored = {Kind(finding.kind): finding for finding in rows}
    on_record = {kind: finding.as_fault() for kind, finding in stored.items()}
    changed = False
    for fault in detectors.detect(whole, now, on_record):
        changed |= record(fault, stored.pop(fault.kind, None), dag=backfill.dag, backfill=backfill, now=now)
    for finding in stored.values():
        if finding.resolved_at is None and not finding.is_past_event:
            finding.resolved_at = now
            finding.save(update_fields=["resolved_at"])
            changed = True
    return changed


def resolve_conditions(backfill: Backfill, now: datetime) -> None:
    """For a backfill that has left Airflow: nothing of it is waiting or blocking any more."""
    backfill.findings.unresolved().exclude(kind__in=PAST_EVENTS).update(resolved_at=now)
    raising.backfill_removed(backfill)


def record(fault: Fault, finding: Finding | None, *, dag: Dag, backfill: Backfill | None, now: datetime) -> bool:
    """Store a fault in its finding, or in a new one. True if anything changed."""
    is_news = finding is None or _is_news(fault, finding)
    was_acknowledged = finding is not None and finding.acknowledged_at is not None
    restarts_grace = finding is not None and (finding.resolved_at is not None or finding.severity != fault.severity)
    if finding is None:
        finding = Finding(deployment_id=dag.deployment_id, dag=dag, backfill=backfill, opened_at=now)
    elif is_news:
        if finding.resolved_at:
            finding.opened_at = now
        finding.resolved_at = finding.acknowledged_at = None
        finding.acknowledged_by = ""
    elif fault == finding.as_fault():
        return False
    finding.kind, finding.key, finding.severity = fault.kind.value, fault.key, fault.severity.value
    finding.summary, finding.evidence, finding.advice = fault.summary, fault.evidence, fault.advice
    finding.facts = fault.facts
    finding.save()
    if is_news:
        raising.finding_opened(finding, was_acknowledged=was_acknowledged, restarts_grace=restarts_grace)
    return True


def _is_news(fault: Fault, finding: Finding) -> bool:
    """Whether a person who has already dealt with this finding must look again."""
    came_back = finding.resolved_at is not None and not finding.is_past_event
    got_worse = fault.severity.rank > Severity(finding.severity).rank
    spread = not set(fault.facts.get("ordinals", ())) <= set(finding.facts.get("ordinals", ()))
    return came_back or got_worse or spread


@transaction.atomic
def acknowledge(finding: Finding, *, user: str, now: datetime) -> None:
    """Take a finding off "needs attention". That also closes a past event, which nothing else can."""
    (finding.backfill or finding.deployment).touch()
    Finding.objects.needing_attention().filter(pk=finding.pk).update(
        acknowledged_at=now, acknowledged_by=user, resolved_at=now if finding.is_past_event else None
    )
