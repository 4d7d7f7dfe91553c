"""What the API does not say: which backfill a run belongs to, and a backfill's ordinals and direction.

A run id's prefix is no evidence, since a reprocessing backfill keeps the old id.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.records import QUEUED, BackfillRecord, EventKind, EventRecord, OrdinalRecord, RunRecord
from scheduler.airflow.api import partitions

# A request is logged just before it takes effect.
LOGGED_WITHIN = timedelta(minutes=2)
CLEAR_MAJORITY = 0.8


class KnownRun(NamedTuple):
    """What we last knew of a run."""

    backfill_id: int | None
    queued_at: datetime | None


class Slot(NamedTuple):
    """An ordinal without its run."""

    date: datetime | None
    partition_key: str = ""
    skip_reason: str = ""

    @property
    def key(self) -> datetime | str:
        return self.date or self.partition_key


def was_requeued_by_hand(run: RunRecord, events: Sequence[EventRecord], backfills: Sequence[BackfillRecord]) -> bool:
    """Whether a person queued this run again.

    Not so if a reprocessing backfill came between their request and the queueing.
    """
    queued_at = run.queued_at
    if queued_at is None:
        return False
    requests = [
        event.at
        for event in events
        if (event.run_id == run.run_id or (not event.run_id and event.may_cover(run)))
        and (event.kind == EventKind.CLEARED or (event.kind == EventKind.MARKED and event.state == QUEUED))
        and event.at <= queued_at < event.at + LOGGED_WITHIN
    ]
    return bool(requests) and not any(
        can_take(each, run) and covers(each, run) and max(requests) < each.created_at <= queued_at for each in backfills
    )


def covers(backfill: BackfillRecord, run: RunRecord) -> bool:
    """Whether a run lies in a backfill's range.

    A range names ticks: logical dates, or with a trigger timetable's interval the times that runs are due.
    """
    if partitions.is_partition(run):
        return partitions.is_covered(backfill, run)
    return any(at and backfill.from_date <= at <= backfill.to_date for at in (run.logical_date, run.run_after))


def can_take(backfill: BackfillRecord, run: RunRecord) -> bool:
    """Whether it re-runs a run that exists. A partition gets a new run instead."""
    return backfill.reprocess != "none" and not partitions.is_partition(run)


def maker_anew(run: RunRecord, backfills: Sequence[BackfillRecord], held: KnownRun) -> BackfillRecord | None:
    """The backfill that was creating its runs when this one was queued again, if it takes none that exist.

    Unless a person queued it, the run that we hold was deleted, and this is another with the same id.
    """
    if run.run_type != "backfill" or run.queued_at is None or held.queued_at is None:
        return None
    latest = _latest_before(run.queued_at, backfills)
    if latest is None or latest.created_at <= held.queued_at or can_take(latest, run) or not covers(latest, run):
        return None
    return latest if _was_creating(latest, run.queued_at) else None


def _latest_before(moment: datetime, backfills: Sequence[BackfillRecord]) -> BackfillRecord | None:
    return max((each for each in backfills if each.created_at <= moment), key=attrgetter("created_at"), default=None)


def owner(run: RunRecord, backfills: Sequence[BackfillRecord], held: KnownRun | None, *, by_hand: bool) -> int | None:
    """The id of the backfill that a run belongs to, if any.

    A backfill queues each run that it takes, so the owner is the last one that could have queued it.
    """
    if run.run_type != "backfill" or run.queued_at is None:
        return None
    before = [each for each in backfills if each.created_at <= run.queued_at and covers(each, run)]
    before.sort(key=lambda each: each.created_at)
    if held and held.backfill_id and held.queued_at:
        takers = [each for each in before if each.created_at > held.queued_at and can_take(each, run)]
        return takers[-1].airflow_id if takers and not by_hand else held.backfill_id
    if partitions.is_partition(run):
        # Its range may have been read in any zone, but a DAG has only one backfill in creation at a time.
        near = [each for each in backfills if partitions.is_near(each, run)]
        latest = _latest_before(run.queued_at, near)
        if latest and (not before or (not by_hand and _was_creating(latest, run.queued_at))):
            return latest.airflow_id
    if by_hand:
        # Its queued_at is a person's. After the first, only a backfill that re-runs everything surely took it.
        before = before[:1] + [each for each in before[1:] if each.reprocess == "completed"]
    return before[-1].airflow_id if before else None


def _was_creating(backfill: BackfillRecord, moment: datetime) -> bool:
    return moment <= min(backfill.completed_at or moment, backfill.created_at + LONGEST_CREATION)


def is_reversed(own_runs: Sequence[RunRecord]) -> bool | None:
    """Whether a backfill runs newest first, or None if its runs do not show that.

    Airflow queues the runs one by one in ordinal order, so their queued_at is the evidence.
    """
    by_date = sorted((run.logical_date or run.run_after, run.queued_at) for run in own_runs if run.queued_at)
    falls = [later < earlier for (_, earlier), (_, later) in pairwise(by_date)]
    if not falls or max(sum(falls), len(falls) - sum(falls)) < CLEAR_MAJORITY * len(falls):
        return None
    return sum(falls) > len(falls) / 2


def slots(backfill: BackfillRecord, runs: Sequence[RunRecord], ticks: Sequence[datetime] | None) -> list[Slot]:
    """A backfill's dates, oldest first.

    `ticks` are the schedule's dates if they can be worked out, and show deleted runs.
    """
    number = backfill.airflow_id

    def in_range(run: RunRecord) -> bool:
        return backfill.from_date <= (run.logical_date or run.run_after) <= backfill.to_date

    members = [run for run in runs if run.airflow_backfill_id == number or in_range(run)]
    dates = {run.logical_date for run in members if run.run_type != "manual"}
    if ticks is None or not dates <= set(ticks):
        ticks = [run.logical_date for run in members if run.logical_date and _is_on_the_beat(run, dates)]
    # A data interval that had not ended was left out.
    lengths = (run.run_after - run.logical_date for run in members if run.logical_date and run.run_type != "manual")
    length = min(lengths, default=timedelta())
    found = {tick: Slot(tick) for tick in sorted(ticks) if tick in dates or tick + length < backfill.created_at}
    for run in members:
        if run.logical_date and run.logical_date in found:
            found[run.logical_date] = Slot(
                date=run.logical_date, partition_key=run.partition_key, skip_reason=_skip_reason(backfill, run)
            )
    return list(found.values())


def partition_slots(backfill: BackfillRecord, members: Sequence[RunRecord]) -> list[Slot]:
    """A backfill's partitions, oldest first.

    Of a partition's runs its own decides, or else one that came before the backfill.
    """

    def weight(run: RunRecord) -> tuple[datetime, bool, bool]:
        return run.run_after, run.airflow_backfill_id == backfill.airflow_id, bool(_skip_reason(backfill, run))

    reasons = {run.partition_key: _skip_reason(backfill, run) for run in sorted(members, key=weight)}
    return [Slot(date=None, partition_key=key, skip_reason=reason) for key, reason in reasons.items()]


def _skip_reason(backfill: BackfillRecord, run: RunRecord) -> str:
    if (run.airflow_backfill_id or 0) >= backfill.airflow_id:
        return ""
    had_ended = run.end_date is not None and run.end_date < backfill.created_at
    is_cancelled = run.state != QUEUED and run.start_date is None
    return "already exists" if had_ended or is_cancelled else "in flight"


def _is_on_the_beat(run: RunRecord, dates: set[datetime | None]) -> bool:
    """A manual run is taken for one of the schedule's dates if it has the time of day of another."""
    return run.logical_date is not None and run.logical_date.time() in {date.time() for date in dates if date}


def ordinals(
    layout: Sequence[Slot], runs: Mapping[datetime | str, RunRecord], backfill_id: int, makers: Collection[int] = ()
) -> list[OrdinalRecord]:
    """Number a layout's slots, and give each its run.

    `makers` are the backfills that only make new runs, and so cannot have taken one over.
    """
    found = []
    for ordinal, slot in enumerate(layout, start=1):
        run = runs.get(slot.key)
        # A run that is neither this backfill's nor a later one's has replaced a deleted one.
        number = (run.airflow_backfill_id or 0) if run else 0
        is_ours = number == backfill_id
        is_linked = is_ours or (number > backfill_id and number not in makers and slot.date)
        reason = "" if is_ours else slot.skip_reason
        found.append(
            OrdinalRecord(
                ordinal=ordinal,
                logical_date=slot.date,
                partition_key=slot.partition_key,
                skip_reason=reason,
                run=run if is_linked and not reason else None,
            )
        )
    return found
