"""Which dates a backfill has, in which order. Once stored, a layout changes only for a reason."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from backfills.detectors.missing_runs import QUIET_AFTER_CREATION
from backfills.planning.timetable import Timetable
from backfills.records import Expectation, OrderSource, RunRecord
from scheduler.airflow.api.inference import Slot

Key = datetime | str


class Layout(NamedTuple):
    """A backfill's dates in their order, and how that order is known."""

    slots: Sequence[Slot] = ()
    source: OrderSource = OrderSource.EVIDENCE
    expectation: Expectation | None = None
    """What we planned, where the slots do not show that."""

    def holds(self, runs: Sequence[RunRecord]) -> bool:
        return bool(self.slots) and {key_of(run) for run in runs} <= {slot.key for slot in self.slots}


def key_of(run: RunRecord) -> Key:
    return run.logical_date or run.partition_key


def as_created(plan: Layout, seen: Collection[Key], own: Sequence[RunRecord], now: datetime) -> Layout | None:
    """The plan without the dates that never got a run. None while more runs may yet appear."""
    created = [slot for slot in plan.slots if slot.skip_reason or not slot.date or slot.date in seen]
    if len(created) == len(plan.slots):
        return plan
    if any(run.queued_at and now - run.queued_at < QUIET_AFTER_CREATION for run in own):
        return None
    return Layout(slots=created, source=plan.source, expectation=expected(plan, len(created)))


def expected(plan: Layout, created: int) -> Expectation | None:
    """What our plan had a backfill create. Unless Airflow created fewer, the first date stands for them all."""
    planned = sorted(slot.date.isoformat() for slot in plan.slots if slot.date)
    if not planned:
        return None
    is_short = created < len(planned)
    return Expectation(timetable=Timetable(listed=planned if is_short else planned[:1]), runs=len(planned))


def merged(inferred: Sequence[Slot], stored: Sequence[Slot]) -> Sequence[Slot]:
    """The inferred dates, oldest first, with those that we knew of and whose runs have gone since."""
    if not all(slot.date for slot in (*stored, *inferred)):
        return inferred or stored
    return sorted({slot.key: slot for slot in (*inferred, *stored)}.values(), key=lambda slot: slot.key)
