"""The life of a finding: it opens, changes, is acknowledged and resolves. Callers hold a transaction."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import datetime

from django.db import transaction
from django.db.models import F, Q

from backfills import detectors
from backfills.alerts import raising
from backfills.detectors.facts import Facts, StaleFacts, UndoneFacts
from backfills.detectors.fault import PAST_EVENTS, UNDONE, Fault, Kind, Severity
from backfills.detectors.work import Habits, Work
from backfills.models import Backfill, Dag, Deployment, Finding
from backfills.models.action import ActionState
from backfills.models.changes import assign
from backfills.progress import failures, stored_tasks
from backfills.progress.blind_spots import blind_spots
from backfills.progress.outcomes import Outcome
from backfills.progress.task_matrix import RunState
from backfills.records import BackfillSnapshot
from backfills.storage import bulk
from backfills.storage.bulk import Among

REPAIRED = "Nothing more: it has been repaired."
_RECORDED = (
    *("severity", "summary", "evidence", "advice", "facts"),
    *("opened_at", "occurred_at", "resolved_at", "repaired_at", "acknowledged_at", "acknowledged_by"),
)


def review_backfill(backfill: Backfill, whole: BackfillSnapshot, now: datetime) -> bool:
    """Bring a backfill's findings in line with a whole, consistent view of it. True if any changed."""
    judged = [kind for kind in detectors.BACKFILL_DETECTORS if kind not in whole.unjudged]
    stored = _stored(backfill, judged if backfill.is_active else [*judged, Kind.BLOCKED])
    faults = detectors.detect(whole, now, {kind: finding.as_fault() for kind, finding in stored.items()})
    return _reconcile(backfill, stored, faults, now, lambda finding: _was_repaired(finding, backfill, whole))


def review_block(backfill: Backfill, fault: Fault | None, now: datetime) -> bool:
    """The same for its `blocked` finding, with the verdict on its wait."""
    return _reconcile(backfill, _stored(backfill, [Kind.BLOCKED]), [fault] if fault else [], now, _has_repair)


def review_work(backfill: Backfill, now: datetime, *, is_first_read: bool = False) -> bool:
    """The same for the findings on its tasks, once those have all been read. It also sets the backfill's caveat."""
    stored, matrix = _stored(backfill, detectors.WORK_DETECTORS), stored_tasks.matrix_of(backfill)
    work = Work(
        matrix=matrix,
        graph=backfill.dag.definition.graph,
        dates_of=backfill.date_names,
        habits=Habits.from_stored(backfill.stored_habits),
        errors=failures.hidden_errors(backfill, matrix),
        size=backfill.total,
    )
    on_record = {
        kind: each.as_fault() for kind, each in stored.items() if each.resolved_at is None or each.is_closed_by_hand
    }
    faults = detectors.detect_undone(work, on_record)
    # That a later backfill has done the work ends the finding, but does not mean that this one did it.
    in_hindsight = replace(work, green=(RunState.GREEN, RunState.SUPERSEDED))
    undone = faults or (detectors.detect_undone(in_hindsight) if RunState.SUPERSEDED in matrix.runs else [])
    backfill.save(update_fields=assign(backfill, {"caveat": undone[0].kind.value if undone else ""}))

    def is_mended(finding: Finding) -> bool:
        ordinals = Facts.from_stored(finding.facts).ordinals
        return _has_repair(finding) and all(matrix.runs[each - 1 : each] == RunState.GREEN for each in ordinals)

    has_news = _reconcile(backfill, stored, faults, now, is_mended)
    if is_first_read and faults and not backfill.is_active:
        # Faults of different months are no storm for being found together.
        backfill.findings.filter(kind__in=UNDONE, occurred_at=None).update(occurred_at=backfill.ended_at)
    return has_news


def _stored(backfill: Backfill, kinds: Collection[Kind]) -> dict[Kind, Finding]:
    return {Kind(each.kind): each for each in backfill.findings.select_for_update().filter(kind__in=list(kinds))}


def _reconcile(
    backfill: Backfill,
    stored: dict[Kind, Finding],
    faults: Sequence[Fault],
    now: datetime,
    was_repaired: Callable[[Finding], bool],
) -> bool:
    """Record these faults, and resolve the `stored` findings that are not among them."""
    changed = False
    for fault in faults:
        finding = stored.pop(fault.kind, None)
        changed |= record(fault, finding, dag=backfill.dag, backfill=backfill, now=now)
        if finding and finding.acknowledged_at and finding.resolved_at is None and finding.cannot_end:
            finding.resolved_at = finding.acknowledged_at  # It could still end when it was acknowledged.
            finding.save(update_fields=["resolved_at"])
            changed = True
    for finding in stored.values():
        if (finding.resolved_at is None and not finding.is_past_event) or (
            finding.kind in UNDONE and finding.is_closed_by_hand
        ):
            finding.resolved_at = now
            finding.save(update_fields=["resolved_at"])
            if was_repaired(finding):
                note_repaired(finding, now)
            changed = True
    return changed


def _has_repair(finding: Finding) -> bool:
    """Whether a repair has been made since it last opened."""
    since = finding.opened_at - finding.deployment.clock_offset
    return finding.repairs.filter(created_at__gte=since).exclude(state=ActionState.FAILED).exists()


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
    backfill.findings.unresolved().exclude(kind__in=[*PAST_EVENTS, *UNDONE]).update(resolved_at=now)
    raising.backfill_removed(backfill)


def record(fault: Fault, finding: Finding | None, *, dag: Dag, backfill: Backfill | None, now: datetime) -> bool:
    """Store a fault in its finding, or in a new one. True if anything changed."""
    return bool(
        record_all([(fault, finding or Finding(deployment_id=dag.deployment_id, dag=dag, backfill=backfill))], now)
    )


def record_all(faults: Sequence[tuple[Fault, Finding]], now: datetime) -> list[Finding]:
    """Store each fault in its finding, which may be one that is not saved yet. Returns those that changed."""
    changed, openings = [], []
    for fault, finding in faults:
        is_new = finding.pk is None
        if is_new or _is_news(fault, finding):
            restarts_grace = not is_new and (finding.resolved_at is not None or finding.severity != fault.severity)
            openings.append(raising.Opening(finding, finding.acknowledged_at is not None, restarts_grace))
            if is_new or finding.resolved_at:
                finding.opened_at = now
            if finding.resolved_at and finding.kind != Kind.STATE_MISMATCH:
                finding.occurred_at = None
            finding.resolved_at = finding.repaired_at = finding.acknowledged_at = None
            finding.acknowledged_by = ""
        elif fault == finding.as_fault():
            continue
        finding.kind, finding.key, finding.severity = fault.kind.value, fault.key, fault.severity.value
        finding.summary, finding.evidence, finding.advice = fault.summary, fault.evidence, fault.advice
        finding.facts = fault.facts
        changed.append(finding)
    bulk.save([each for each in changed if each.pk], _RECORDED)
    Finding.objects.bulk_create([each for each in changed if each.pk is None])
    raising.findings_opened(openings)
    return changed


def _is_news(fault: Fault, finding: Finding) -> bool:
    """Whether a person who has already dealt with this finding must look again."""
    came_back = finding.resolved_at is not None and not (finding.is_past_event or _stays_closed(finding))
    got_worse = fault.severity.rank > Severity(finding.severity).rank
    spread = not set(Facts.from_stored(fault.facts).ordinals) <= set(Facts.from_stored(finding.facts).ordinals)
    if finding.kind in UNDONE:  # What a person has accepted of a task holds for its later dates too.
        new, old = (set(UndoneFacts.from_stored(facts).task_ids) for facts in (fault.facts, finding.facts))
        spread = not new <= old
    if finding.kind == Kind.STALE_DOWNSTREAM:
        new, old = (set(StaleFacts.from_stored(facts).stale_dates) for facts in (fault.facts, finding.facts))
        spread = not new <= old
    has_new_cause = fault.facts.get("cause") != finding.facts.get("cause")
    return came_back or got_worse or spread or has_new_cause


def _stays_closed(finding: Finding) -> bool:
    return finding.is_closed_by_hand and finding.cannot_end


def acknowledge(finding: Finding, *, user: str, now: datetime) -> None:
    """Take a finding off "needs attention". That also closes one that cannot end, or can no longer be judged."""
    acknowledge_all([finding], user=user, now=now)


@transaction.atomic
def acknowledge_all(findings: Sequence[Finding], *, user: str, now: datetime) -> None:
    """Acknowledge each of these findings."""
    _mark_changed(findings)
    rows = Finding.objects.needing_attention().filter(Among("id", [each.pk for each in findings]))
    closing = [
        each.pk for each in findings if each.cannot_end or (each.backfill and each.kind in blind_spots(each.backfill))
    ]
    rows.filter(Among("id", closing)).update(acknowledged_at=now, acknowledged_by=user, resolved_at=now)
    rows.update(acknowledged_at=now, acknowledged_by=user)


def unacknowledge(finding: Finding) -> None:
    """Put a finding back on "needs attention", unless it has ended meanwhile."""
    unacknowledge_all([finding])


@transaction.atomic
def unacknowledge_all(findings: Sequence[Finding]) -> None:
    """Undo acknowledging each of these findings."""
    _mark_changed(findings)
    still_true = Q(resolved_at=None) | Q(resolved_at=F("acknowledged_at"))
    rows = Finding.objects.filter(still_true, Among("id", [each.pk for each in findings]))
    rows.update(acknowledged_at=None, acknowledged_by="", resolved_at=None)


def _mark_changed(findings: Sequence[Finding]) -> None:
    for deployment in Deployment.objects.filter(pk__in={each.deployment_id for each in findings}):
        deployment.mark_changed()
        deployment.mark_backfills_changed({each.backfill_id for each in findings if each.backfill_id})
