"""Waits that come from depends_on_past: behind an earlier run, or behind a crowd of runs that wait for one."""

from collections.abc import Iterator

from backfills import wording
from backfills.progress.reasons import Reason, later
from backfills.progress.wait_evidence import Predecessor, RunAtWork, WaitEvidence
from backfills.records import FAILED, QUEUED, UPSTREAM_FAILED

MAKING_ROOM = "making_room"
_FATES = {FAILED: "failed", UPSTREAM_FAILED: "did not run, since an upstream task failed"}


def reasons(run: RunAtWork, evidence: WaitEvidence) -> Iterator[Reason]:
    """How a run stands to the earlier run that it waits for, if there is one."""
    before = run.predecessor
    if before is None:
        return
    name, subject = _name(before, evidence), evidence.subject(before.held_task_id or before.task_id, run)
    if before.held_task_id:
        waits = f"{subject} has wait_for_downstream, and waits for task {before.task_id} of {name}"
    else:
        way = f", through run {before.through}," if before.through else ""
        waits = f"{subject} has depends_on_past, and waits{way} for {name}"
    alarm_at = later(
        before.since, run.started_at or run.examined_at, *(task.since for task in run.tasks if not task.state)
    )
    ordinals = [*filter(None, [before.ordinal]), run.ordinal]
    if before.is_unreleased:
        yield Reason(MAKING_ROOM, f"{waits}, which is about to run again.", is_blocked=False, ordinals=ordinals)
    elif before.is_stuck:
        yield Reason(
            "depends_on_past", f"{waits}, {_fate(before)}.", _cure(before, run, evidence), True, alarm_at, ordinals
        )
    elif before.run_state == QUEUED and _has_no_place(before, evidence):
        # The last in turn makes way, so that the others keep their order.
        holder = max(each.ordinal for each in evidence.running)
        date, room = evidence.dates.briefly([holder]), "the only place" if len(evidence.running) == 1 else "a place"
        sentence = f"Deadlock: {wording.lower_first(waits)}, which cannot start while {date} holds {room}."
        remedy = f"In Airflow, mark the run of {date} queued."
        yield Reason("deadlock", sentence, remedy, True, alarm_at, sorted({*ordinals, holder}))
    else:
        yield Reason("depends_on_past", f"{waits}, which is {before.run_state}.", is_blocked=False)


def _has_no_place(before: Predecessor, evidence: WaitEvidence) -> bool:
    """Whether the runs that wait hold every place that the earlier run could take."""
    places = _places_for(before, evidence)
    waiting = [each.predecessor for each in evidence.running if each.predecessor]
    return places is not None and len(waiting) == len(evidence.running) >= places


def _places_for(before: Predecessor, evidence: WaitEvidence) -> int | None:
    """The limit that Airflow applies to the earlier run and this backfill's together, if there is one."""
    if evidence.has_ordinary_runs and evidence.dag_limit:
        return evidence.dag_limit  # Once released, a run is held back only by the DAG's own limit.
    return None if before.ordinal is None else evidence.cap


def _fate(before: Predecessor) -> str:
    if before.lacks_task:
        return "which does not have that task"
    return f"where it {_FATES.get(before.task_state, 'never ran')}"


def _cure(before: Predecessor, run: RunAtWork, evidence: WaitEvidence) -> str:
    name = _name(before, evidence)
    if before.lacks_task:
        return f"Clear {name} on the latest DAG version, or give the task ignore_first_depends_on_past."
    if before.ordinal is None:
        return f"In Airflow, clear {name} once its fault is mended, or mark that task successful."
    cure = f"Retry {name} here, or mark that task successful."
    places = _places_for(before, evidence)
    if not places or len(evidence.running) < places:
        return cure
    holder = evidence.dates.briefly([max(each.ordinal for each in evidence.running)])
    return f"{cure} If you clear it in Airflow instead, then mark the run of {holder} queued, to free a place for it."


def behind_crowds(evidence: WaitEvidence, batch: int) -> Reason | None:
    """For a backfill that the scheduler does not get to: whether the ordinary runs ahead of it can never end."""
    stuck = [each for each in evidence.crowds if each.predecessor.is_of_backfill or each.predecessor.is_stuck]
    size = sum(each.size for each in stuck)
    health = evidence.machinery
    # While any backfill is served, they do not fill the batch, whatever its size.
    if not size or size < min(batch, health.ordinary_being_served) or (size < batch and health.backfills_being_served):
        return None
    crowd = max(stuck, key=lambda each: each.size)
    before, is_ours = crowd.predecessor, crowd.predecessor.ordinal is not None
    target = f"{_name(before, evidence)}{' of this backfill' if is_ours else ''}"
    sentence = (
        f"{wording.count(crowd.size, 'ordinary run')} of {crowd.dag_id} wait, through depends_on_past, for {target}"
        f"{f', {_fate(before)}' if before.is_stuck else ''}. Airflow serves ordinary runs first, and they fill its "
        "batch, so it never gets to a backfill's runs."
    )
    remedy = (
        f"Waiting does not help. Raise the scheduler's max_dagruns_per_loop_to_schedule above {size:,}, "
        f"or keep fewer than {min(batch, size)} of those runs running: mark the latest failed, and clear them later."
    )
    alarm_at = later(*(run.examined_at for run in evidence.running))
    ordinals = [run.ordinal for run in evidence.running]
    if is_ours and not before.is_stuck:
        return Reason("batch_deadlock", f"Deadlock: {sentence}", remedy, True, alarm_at, ordinals)
    return Reason("behind_ordinary_runs", sentence, remedy, True, alarm_at, ordinals)


def _name(before: Predecessor, evidence: WaitEvidence) -> str:
    return f"run {before.run_id}" if before.ordinal is None else evidence.dates.briefly([before.ordinal])
