"""What can be done about a finding: whether it can be repaired now, and which runs a repair takes on."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from backfills import actions, admission
from backfills.detectors.facts import BlockedFacts, Facts, MismatchFacts, OutOfOrderFacts, StrandedFacts
from backfills.detectors.fault import Kind
from backfills.errors import PlainError
from backfills.linking import rebuilding
from backfills.models import Action, Backfill, BackfillRun, Dag, DagRun, Finding, TaskTry
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from backfills.planning.request import TYPED_ON_LATEST
from backfills.progress.outcomes import Outcome
from backfills.records import FAILED, Instance
from backfills.storage.bulk import Among

MOST_CALLS_SHOWN = 200
# A repair that stopped half way has marked some failed already.
STILL_STRANDED = (Outcome.QUEUED, Outcome.MARKED_FAILED)
_REPAIRABLE = (Kind.STRANDED_RUNS, Kind.STATE_MISMATCH, Kind.OUT_OF_ORDER, Kind.HIDDEN_FAILURE)
_NO_PARTITIONS = "An ordered backfill cannot re-run partitions."


@dataclass(frozen=True)
class Repair:
    """The preview of a repair: its calls with notes on them, or why there is none."""

    calls: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusal: str = ""


class StrandedRun(NamedTuple):
    logical_date: datetime
    run_id: str


def refusal(finding: Finding) -> str:
    """Why there is no repair now, with what to do instead. Cheap enough to ask of each finding on a page."""
    backfill = finding.backfill
    if finding.kind == Kind.STALE_DOWNSTREAM:
        return rebuilding.refusal(finding) or "Its repair is a chain, so it begins with a plan. Ask for that instead."
    is_deadlock = finding.kind == Kind.BLOCKED and _is_between_its_own_runs(finding)
    if not (finding.kind in _REPAIRABLE or is_deadlock) or StrandedFacts.from_stored(finding.facts).will_start:
        return f"This finding has no repair. {finding.advice}"
    if finding.repaired_at:
        return "This finding has been repaired."
    if finding.resolved_at and not (finding.is_past_event or finding.is_closed_by_hand):
        return "This finding has resolved."
    if finding.deployment.write_refusal:
        return finding.deployment.write_refusal
    if backfill and backfill.removed_at:
        return "Its backfill is no longer in Airflow."
    if is_deadlock:
        return ""
    if finding.kind == Kind.HIDDEN_FAILURE and backfill:
        if backfill.holds_runs:
            way_out = "Backfill those dates again." if backfill.completed_at else "Resume it first."
            return f"The backfill is cancelled or paused, so a cleared task would not start. {way_out}"
        if backfill.is_ordered and not backfill.completed_at:
            return "Let the backfill finish first, so that its order and its cap hold."
    if finding.kind == Kind.STATE_MISMATCH:
        facts = MismatchFacts.from_stored(finding.facts)
        if facts.outcome != "lost":
            return f"The task was not lost, so there is nothing to repair. {finding.advice}"
        if (holder := holder_of(finding)) and holder.holds_runs:
            way_out = "Use Retry on its page." if holder.completed_at else "Resume it first."
            return f"Backfill {holder.number} is cancelled or paused, so a cleared task would not start. {way_out}"
        return admission.refusal(finding.dag, is_ordered=False, own=backfill, run_id=facts.run_id)
    if finding.kind == Kind.OUT_OF_ORDER and backfill:
        if backfill.is_paused or backfill.holds_runs:
            return "The backfill is paused or was cancelled, so its runs cannot be cleared in order."
        if backfill.is_active or backfill.completed_at is None:
            return "Let the backfill finish first. Then its dates can be re-run in order, from the first one bypassed."
        return admission.refusal(finding.dag, is_ordered=True)
    return admission.refusal(finding.dag, is_ordered=False, own=backfill)


def _is_between_its_own_runs(finding: Finding) -> bool:
    facts = BlockedFacts.from_stored(finding.facts)
    is_first_queued = finding.backfill and finding.backfill.runs.filter(
        ordinal=min(facts.ordinals, default=0), outcome=Outcome.QUEUED
    )
    return facts.cause == "deadlock" and bool(finding.resolved_at or is_first_queued)


def hidden_failures(finding: Finding) -> dict[int, list[Instance]]:
    """By ordinal and in order, the tasks that a repair of hidden failures would clear."""
    assert finding.backfill is not None
    green = finding.backfill.runs.filter(
        Among("ordinal", Facts.from_stored(finding.facts).ordinals), outcome=Outcome.SUCCESS
    )
    ordinal_of, failed = dict(green.values_list("dag_run", "ordinal")), defaultdict(list)
    tries = TaskTry.objects.filter(dag_run__in=green.values("dag_run"), is_current=True, state=FAILED)
    for run, task_id, map_index in tries.values_list("dag_run", "task_id", "map_index"):
        failed[ordinal_of[run]].append((task_id, map_index))
    return dict(sorted(failed.items()))


def runs_of(finding: Finding) -> QuerySet[DagRun]:
    """The runs that a repair would run again."""
    runs, backfill = finding.dag.runs.filter(removed_at=None), finding.backfill
    if finding.kind == Kind.STATE_MISMATCH:
        return runs.filter(run_id=MismatchFacts.from_stored(finding.facts).run_id)
    if backfill is None or finding.kind == Kind.BLOCKED:
        return runs.none()
    if finding.kind == Kind.OUT_OF_ORDER:
        return runs.filter(pk__in=runs_to_reorder(finding).values("dag_run"))
    named = backfill.runs.filter(Among("ordinal", Facts.from_stored(finding.facts).ordinals))
    return runs.filter(pk__in=named.values("dag_run"))


def why_it_would_not_start(dag: Dag, run_id: str) -> str:
    """Why a cleared run would stay queued, if it would: it keeps the native backfill that it once had."""
    holder = _holder(dag, run_id)
    return (
        f"Backfill {holder.number} holds {run_id}, and is cancelled or paused." if holder and holder.holds_runs else ""
    )


def holder_of(finding: Finding) -> Backfill | None:
    """The native backfill that a mismatched task's run belongs to now."""
    return _holder(finding.dag, MismatchFacts.from_stored(finding.facts).run_id)


def _holder(dag: Dag, run_id: str) -> Backfill | None:
    run = dag.runs.filter(run_id=run_id, removed_at=None).first()
    if run is None or run.airflow_backfill_id is None:
        return None
    return dag.backfills.filter(airflow_id=run.airflow_backfill_id, removed_at=None).first()


def full_refusal(finding: Finding) -> str:
    """Why there is no repair now, with the reasons that take a read of the backfill's runs."""
    if reason := refusal(finding):
        return reason
    if finding.kind == Kind.STRANDED_RUNS and not stranded_runs(finding):
        return "Stranded partitions cannot be repaired here. Delete their runs, and backfill them again."
    if finding.kind == Kind.OUT_OF_ORDER and not runs_to_reorder(finding).exists():
        return _NO_PARTITIONS
    if finding.kind == Kind.HIDDEN_FAILURE and not hidden_failures(finding):
        return "Its runs are being run again, or have left Airflow."
    return ""


def stranded_runs(finding: Finding) -> dict[int, StrandedRun]:
    """The dated runs that a repair of stranded runs would take on, by ordinal and in order."""
    assert finding.backfill is not None
    ordinals = set(StrandedFacts.from_stored(finding.facts).ordinals)
    left = finding.backfill.runs.filter(outcome__in=STILL_STRANDED).order_by("ordinal")
    return {
        ordinal: StrandedRun(logical_date=date, run_id=str(run_id))
        for ordinal, date, run_id in left.values_list("ordinal", "logical_date", "dag_run__run_id")
        if ordinal in ordinals and date
    }


def first_bypassed(finding: Finding) -> int:
    """The ordinal from which a repair of the order re-runs the backfill."""
    return min(OutOfOrderFacts.from_stored(finding.facts).bypassed_ordinals)


def runs_to_reorder(finding: Finding) -> QuerySet[BackfillRun]:
    """The dated runs that a repair of the order would re-run, in order."""
    assert finding.backfill is not None
    later = finding.backfill.runs.filter(ordinal__gte=first_bypassed(finding))
    return later.filter(logical_date__isnull=False).order_by("ordinal")


def request_repair(finding: Finding, *, user: str, options: RerunOptions | None = None) -> Action:
    """Stores the action that repairs a finding. Asked for again while it is under way, it gives the same action."""
    unfinished = finding.repairs.filter(finished_at=None)
    if existing := unfinished.first():
        return existing
    try:
        with transaction.atomic():
            finding.deployment.lock()
            if reason := full_refusal(finding):
                raise PlainError(reason)
            (finding.backfill or finding.deployment).mark_changed()
            action = Action(
                deployment=finding.deployment,
                finding=finding,
                dag=finding.dag,
                backfill=finding.backfill,
                kind=ActionKind.REPAIR.value,
                arguments=finding.facts | actions.stored_options(finding.dag, options),
                created_by=user,
            )
            action.add_overruling(action.typed_arguments.overruled)
            action.save()
            return action
    except IntegrityError:
        if existing := unfinished.first():
            return existing
        raise PlainError("Another repair of this backfill is under way. Wait for it; see Activity.") from None


def ordered_rerun(finding: Finding, options: RerunOptions | None = None) -> dict[str, str]:
    """The request that re-runs a backfill in order, from its first bypassed ordinal."""
    backfill = finding.backfill
    assert backfill is not None
    dates = sorted(date for date in runs_to_reorder(finding).values_list("logical_date", flat=True) if date)
    if not dates:
        raise PlainError(_NO_PARTITIONS)
    return {
        "dag": finding.dag.name,
        "mode": "ordered",
        "from_date": finding.dag.tick_of(dates[0]).isoformat(),
        "to_date": finding.dag.tick_of(dates[-1]).isoformat(),
        "direction": "reverse" if backfill.is_reversed else "forward",
        "max_active_runs": str(max(backfill.max_active_runs, 1)),
        "reprocess": "completed",
        "conf": backfill.conf if backfill.has_conf else "",
        "note": f"Repair of finding {finding.pk}",
    } | {name: text for name, text in _carried_over(backfill, options or RerunOptions()).items() if text}


def _carried_over(backfill: Backfill, options: RerunOptions) -> dict[str, str]:
    return {
        "tasks": " ".join(backfill.task_ids or ()),
        "except_tasks": backfill.typed_request.get("except_tasks", ""),
        "run_on_latest": TYPED_ON_LATEST[options.run_on_latest],
        "overrule_never_rerun": " ".join(options.overruled),
    }
