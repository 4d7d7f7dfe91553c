"""What the API does not say: which backfill a run belongs to, and a backfill's ordinals and direction.

A run id's prefix is no evidence, since a reprocessing backfill keeps the old id.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from backfills.records import QUEUED, BackfillRecord, EventKind, EventRecord, OrdinalRecord, RunRecord

# A request is logged just before it takes effect.
LOGGED_WITHIN = timedelta(minutes=2)
CLEAR_MAJORITY = 0.8


class Held(NamedTuple):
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
    """Not if a reprocessing backfill came between the person's request and the queueing."""
    queued_at = run.queued_at
    if queued_at is None:
        return False
    requests = [
        event.at
        for event in events
        if event.run_id in (run.run_id, "")
        and (event.kind == EventKind.CLEARED or (event.kind == EventKind.MARKED and event.state == QUEUED))
        and event.at <= queued_at < event.at + LOGGED_WITHIN
    ]
    return bool(requests) and not any(
        each.reprocess != "none" and covers(each, run) and max(requests) < each.created_at <= queued_at
        for each in backfills
    )


def covers(backfill: BackfillRecord, run: RunRecord) -> bool:
    """A range names ticks: logical dates, or with a trigger timetable's interval the times that runs are due."""
    return any(at and backfill.from_date <= at <= backfill.to_date for at in (run.logical_date, run.run_after))


def owner(run: RunRecord, backfills: Sequence[BackfillRecord], held: Held | None, *, by_hand: bool) -> int | None:
    """A backfill queues each run that it takes, so the owner is the last one that could have queued it."""
    if run.run_type != "backfill" or run.queued_at is None:
        return None
    before = [each for each in backfills if each.created_at <= run.queued_at and covers(each, run)]
    before.sort(key=lambda each: each.created_at)
    if held and held.backfill_id and held.queued_at:
        takers = [each for each in before if each.created_at > held.queued_at and each.reprocess != "none"]
        return takers[-1].airflow_id if takers and not by_hand else held.backfill_id
    if by_hand:
        # Its queued_at is a person's. After the first, only a backfill that re-runs everything surely took it.
        before = before[:1] + [each for each in before[1:] if each.reprocess == "completed"]
    return before[-1].airflow_id if before else None


def is_reversed(own_runs: Sequence[RunRecord]) -> bool | None:
    """Airflow queues the runs one by one in ordinal order, so their queued_at shows it. None if it does not."""
    by_date = sorted((run.logical_date or run.run_after, run.queued_at) for run in own_runs if run.queued_at)
    falls = [later < earlier for (_, earlier), (_, later) in pairwise(by_date)]
    if not falls or max(sum(falls), len(falls) - sum(falls)) < CLEAR_MAJORITY * len(falls):
        return None
    return sum(falls) > len(falls) / 2


def slots(backfill: BackfillRecord, runs: Sequence[RunRecord], ticks: Sequence[datetime] | None) -> list[Slot]:
    """Oldest first. `ticks` are the schedule's dates if they can be worked out, and show deleted runs."""
    number = backfill.airflow_id

    def was_ours(run: RunRecord) -> bool:
        return (run.airflow_backfill_id or 0) >= number

    def in_range(run: RunRecord) -> bool:
        return backfill.from_date <= (run.logical_date or run.run_after) <= backfill.to_date

    members = [run for run in runs if run.airflow_backfill_id == number or in_range(run)]
    dates = {run.logical_date for run in members if run.run_type != "manual"}
    if ticks is None or not dates <= set(ticks):
        ticks = [run.logical_date for run in members if run.logical_date and _is_on_the_beat(run, dates)]
    found: dict[datetime | str, Slot] = {tick: Slot(tick) for tick in ticks}
    for run in sorted(members, key=lambda run: run.airflow_backfill_id == number):
        if run.logical_date in found or (run.partition_key and not run.logical_date):
            had_ended = run.end_date is not None and run.end_date < backfill.created_at
            is_cancelled = run.state != QUEUED and run.start_date is None
            reason = "" if was_ours(run) else "already exists" if had_ended or is_cancelled else "in flight"
            found[run.logical_date or run.partition_key] = Slot(run.logical_date, run.partition_key, reason)
    due = {run.partition_key: run.run_after for run in members}
    return sorted(found.values(), key=lambda slot: slot.date or due[slot.partition_key])


def _is_on_the_beat(run: RunRecord, dates: set[datetime | None]) -> bool:
    """A manual run is taken for one of the schedule's dates if it has the time of day of another."""
    return run.logical_date is not None and run.logical_date.time() in {date.time() for date in dates if date}


def ordinals(layout: Sequence[Slot], runs: Mapping[datetime | str, RunRecord], backfill_id: int) -> list[OrdinalRecord]:
    found = []
    for ordinal, slot in enumerate(layout, start=1):
        run = runs.get(slot.key)
        # A run that is neither this backfill's nor a later one's has replaced a deleted one.
        is_linked = run and (run.airflow_backfill_id or 0) >= backfill_id
        is_ours = run and run.airflow_backfill_id == backfill_id
        reason = "" if is_ours else slot.skip_reason
        found.append(
            OrdinalRecord(ordinal, slot.date, slot.partition_key, reason, run if is_linked and not reason else None)
        )
    return found
