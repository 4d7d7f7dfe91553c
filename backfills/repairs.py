"""What can be done about a finding: the exact calls, shown before a person confirms them."""

import json
from dataclasses import dataclass, field

from django.db import IntegrityError, transaction

from backfills import admission, wording
from backfills.detectors.fault import Kind
from backfills.errors import PlainError
from backfills.models import Action, Backfill, Finding
from backfills.models.action import ActionKind
from backfills.progress.outcomes import Outcome

MOST_CALLS_SHOWN = 200
# A repair that stopped half way has marked some failed already.
STILL_STRANDED = (Outcome.QUEUED, Outcome.MARKED_FAILED)


@dataclass(frozen=True)
class Repair:
    calls: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusal: str = ""


def refusal(finding: Finding) -> str:
    """Why there is no repair now, with what to do instead. Cheap enough to ask of each finding on a page."""
    backfill = finding.backfill
    if finding.kind not in _PREVIEWS or finding.facts.get("will_start"):
        return f"This finding has no repair. {finding.advice}"
    if finding.repaired_at:
        return "This finding has been repaired."
    if finding.resolved_at and not (finding.is_past_event or finding.is_closed_by_hand):
        return "This finding has resolved."
    if finding.deployment.write_refusal:
        return finding.deployment.write_refusal
    if backfill and backfill.removed_at:
        return "Its backfill is no longer in Airflow."
    if finding.kind == Kind.STATE_MISMATCH:
        if finding.facts["outcome"] != "lost":
            return f"The task was not lost, so there is nothing to repair. {finding.advice}"
        if (holder := holder_of(finding)) and holder.holds_runs:
            way_out = "Use Retry on its page." if holder.completed_at else "Resume it first."
            return f"Backfill {holder.number} is cancelled or paused, so a cleared task would not start. {way_out}"
    if finding.kind == Kind.OUT_OF_ORDER and backfill:
        if backfill.is_paused or backfill.holds_runs:
            return "The backfill is paused or was cancelled, so its runs cannot be cleared in order."
        if backfill.is_active or backfill.completed_at is None:
            return "Let the backfill finish first. Then its dates can be re-run in order, from the first one bypassed."
        return admission.refusal(finding.dag, is_ordered=True)
    return admission.refusal(finding.dag, is_ordered=False, own=backfill, run_id=finding.facts.get("run_id", ""))


def holder_of(finding: Finding) -> Backfill | None:
    """The native backfill that a mismatched task's run belongs to now."""
    run = finding.dag.runs.filter(run_id=finding.facts["run_id"], removed_at=None).first()
    if run is None or run.airflow_backfill_id is None:
        return None
    return finding.dag.backfills.filter(airflow_id=run.airflow_backfill_id, removed_at=None).first()


def preview(finding: Finding) -> Repair:
    if reason := refusal(finding):
        return Repair(refusal=reason)
    repair = _PREVIEWS[Kind(finding.kind)](finding)
    if (note := admission.idle_note(finding.dag)) and not repair.refusal:
        repair = Repair(repair.calls, [note, *repair.notes])
    if (more := len(repair.calls) - MOST_CALLS_SHOWN) > 0:
        half = MOST_CALLS_SHOWN // 2
        return Repair([*repair.calls[:half], f"… {more:,} more like these …", *repair.calls[-half:]], repair.notes)
    return repair


def request_repair(finding: Finding, *, user: str) -> Action:
    """Asked for again while it is under way, it gives the same action."""
    unfinished = finding.repairs.filter(finished_at=None)
    if existing := unfinished.first():
        return existing
    try:
        with transaction.atomic():
            (finding.backfill or finding.deployment).touch()
            if reason := preview(finding).refusal:
                raise PlainError(reason)
            return finding.repairs.create(
                deployment=finding.deployment,
                dag=finding.dag,
                backfill=finding.backfill,
                kind=ActionKind.REPAIR.value,
                arguments=finding.facts,
                created_by=user,
            )
    except IntegrityError:
        if existing := unfinished.first():
            return existing
        raise PlainError("Another repair of this backfill is under way. Wait for it; see Activity.") from None


def ordered_rerun(finding: Finding) -> dict[str, str]:
    """The request that re-runs a backfill in order, from its first bypassed ordinal."""
    backfill = finding.backfill
    assert backfill is not None
    places = backfill.runs.filter(ordinal__gte=min(finding.facts["bypassed_ordinals"]))
    dates = sorted(date for date in places.values_list("logical_date", flat=True) if date)
    if not dates:
        raise PlainError("An ordered backfill cannot re-run partitions.")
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
    }


def _stranded(finding: Finding) -> Repair:
    backfill, dag, ordinals = finding.backfill, finding.dag, set(finding.facts["ordinals"])
    assert backfill is not None
    left = backfill.runs.filter(outcome__in=STILL_STRANDED).order_by("ordinal")
    rows = left.values_list("ordinal", "logical_date", "dag_run__run_id")
    places = {ordinal: (date, run_id) for ordinal, date, run_id in rows if ordinal in ordinals and date}
    if not places:
        return Repair(
            refusal="Stranded partitions cannot be repaired here. Delete their runs, and backfill them again."
        )
    calls = [f'PATCH /dags/{dag.name}/dagRuns/{run_id} {{"state": "failed"}}' for _, run_id in places.values()]
    for ends in wording.stretches(places):
        first, last = sorted(dag.tick_of(places[ordinal][0]).isoformat() for ordinal in ends)
        body = {"dag_id": dag.name, "from_date": first, "to_date": last, "reprocess_behavior": "failed"}
        rest = {"max_active_runs": max(backfill.max_active_runs, 1), "run_backwards": backfill.is_reversed}
        conf = {"dag_run_conf": json.loads(backfill.conf)} if backfill.has_conf else {}
        calls.append(f"POST /backfills {json.dumps(body | rest | conf)}")
    notes = [
        f"The runs of {backfill.dates_of(places)} are marked failed, then re-run with the same conf.",
        "No other date is touched.",
        "Each unbroken stretch gets a backfill of its own, in turn, and its first date skips depends_on_past.",
    ]
    return Repair(calls, notes)


def _lost_task(finding: Finding) -> Repair:
    facts = finding.facts
    task = facts["task_id"] if facts["map_index"] < 0 else [facts["task_id"], facts["map_index"]]
    body = {"dag_run_id": facts["run_id"], "task_ids": [task], "include_downstream": True}
    body |= {"only_failed": False, "reset_dag_runs": True, "dry_run": False}
    note = f"Task {facts['task_id']} and all that is downstream of it run again, in that one run."
    return Repair([f"POST /dags/{finding.dag.name}/clearTaskInstances {json.dumps(body)}"], [note])


def _out_of_order(finding: Finding) -> Repair:
    assert finding.backfill is not None
    first = min(finding.facts["bypassed_ordinals"])
    places = finding.backfill.runs.filter(ordinal__gte=first, logical_date__isnull=False).order_by("ordinal")
    dates = list(places.values_list("logical_date", flat=True))
    if not dates:
        return Repair(refusal="An ordered backfill cannot re-run partitions.")
    runs = finding.dag.runs.filter(logical_date__in=places.values("logical_date"), removed_at=None)
    run_ids, path = dict(runs.values_list("logical_date", "run_id")), f"POST /dags/{finding.dag.name}/dagRuns"
    calls = [
        f'{path}/{run_ids[date]}/clear {{"dry_run": false}}' if date in run_ids else f"{path} for {date}"
        for date in dates
    ]
    notes = [
        f"An ordered backfill re-runs {wording.count(len(dates), 'date')}, from {finding.backfill.dates_of([first])} "
        "on, with the same cap.",
        "Each call is made only once the run before has started. Successful runs are overwritten.",
    ]
    return Repair(calls, notes)


_PREVIEWS = {Kind.STRANDED_RUNS: _stranded, Kind.STATE_MISMATCH: _lost_task, Kind.OUT_OF_ORDER: _out_of_order}
