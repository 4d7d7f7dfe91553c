"""The life of a finding: it opens, changes, is acknowledged and resolves. Callers hold a transaction."""

from datetime import datetime

from django.db import transaction
from django.db.models import F, Q

from backfills import detectors
from backfills.alerts import raising
from backfills.detectors.facts import Facts
from backfills.detectors.fault import PAST_EVENTS, Fault, Kind, Severity
from backfills.models import Backfill, Dag, Finding
from backfills.progress.blind_spots import blind_spots
from backfills.progress.outcomes import Outcome
from backfills.records import BackfillSnapshot
from backfills.storage.bulk import Among

REPAIRED = "Nothing more: it has been repaired."


def review_backfill(backfill: Backfill, whole: BackfillSnapshot, now: datetime) -> bool:
    """Bring a backfill's findings in line with a whole, consistent view of it. True if any changed."""
    judged = [kind for kind in detectors.BACKFILL_DETECTORS if kind not in whole.unjudged]
    rows = backfill.findings.select_for_update().filter(kind__in=judged)
    stored = {Kind(finding.kind): finding for finding in rows}
    on_record = {kind: finding.as_fault() for kind, finding in stored.items()}
    changed = False
    for fault in detectors.detect(whole, now, on_record):
        finding = stored.pop(fault.kind, None)
        changed |= record(fault, finding, dag=backfill.dag, backfill=backfill, now=now)
        if finding and finding.acknowledged_at and finding.resolved_at is None and finding.cannot_end:
            finding.resolved_at = finding.acknowledged_at  # It could still end when it was acknowledged.
            finding.save(update_fields=["resolved_at"])
            changed = True
    for finding in stored.values():
        if finding.resolved_at is None and not finding.is_past_event:
            finding.resolved_at = now
            finding.save(update_fields=["resolved_at"])
            if _was_repaired(finding, backfill, whole):
                note_repaired(finding, now)
            changed = True
    return changed


def _was_repaired(finding: Finding, backfill: Backfill, whole: BackfillSnapshot) -> bool:
    """Whether a repair took on each of its stranded runs, and a new backfill now has each."""
    ordinals = set(Facts.from_stored(finding.facts).ordinals)
    if finding.kind != Kind.STRANDED_RUNS or not ordinals <= whole.under_repair:
        return False
    return not backfill.runs.filter(Among("ordinal", ordinals)).exclude(outcome=Outcome.TAKEN_OVER).exists()


def note_repaired(finding: Finding, now: datetime) -> None:
    """Resolve a finding whose repair has worked. Its summary and evidence stay as the record of what was wrong."""
    Finding.objects.filter(pk=finding.pk, repaired_at=None).update(resolved_at=now, repaired_at=now, advice=REPAIRED)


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
        finding.resolved_at = finding.repaired_at = finding.acknowledged_at = None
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
    came_back = finding.resolved_at is not None and not (finding.is_past_event or _stays_closed(finding))
    got_worse = fault.severity.rank > Severity(finding.severity).rank
    spread = not set(Facts.from_stored(fault.facts).ordinals) <= set(Facts.from_stored(finding.facts).ordinals)
    return came_back or got_worse or spread


def _stays_closed(finding: Finding) -> bool:
    return finding.is_closed_by_hand and finding.cannot_end


@transaction.atomic
def acknowledge(finding: Finding, *, user: str, now: datetime) -> None:
    """Take a finding off "needs attention". That also closes one that cannot end, or can no longer be judged."""
    (finding.backfill or finding.deployment).mark_changed()
    closes = finding.cannot_end or (finding.backfill is not None and finding.kind in blind_spots(finding.backfill))
    Finding.objects.needing_attention().filter(pk=finding.pk).update(
        acknowledged_at=now, acknowledged_by=user, resolved_at=now if closes else None
    )


@transaction.atomic
def unacknowledge(finding: Finding) -> None:
    """Put a finding back on "needs attention", unless it has ended meanwhile."""
    (finding.backfill or finding.deployment).mark_changed()
    still_true = Q(resolved_at=None) | Q(resolved_at=F("acknowledged_at"))
    Finding.objects.filter(still_true, pk=finding.pk).update(acknowledged_at=None, acknowledged_by="", resolved_at=None)
