"""A plan in words that its reader can check. The page and the command line say the same."""

from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime, tzinfo
from itertools import groupby
from typing import NamedTuple

from backfills.planning import steps
from backfills.planning.facts import Period, PlannedRun, Step
from backfills.planning.request import Mode, Request


class Stretch(NamedTuple):
    """Consecutive dates to which the same happens."""

    label: str
    length: int
    first: Period
    last: Period

    @property
    def ends(self) -> list[Period]:
        return [self.first] if self.length == 1 else [self.first, self.last]

    @property
    def ds(self) -> str:
        return " to ".join(dict.fromkeys(period.ds for period in self.ends if period.ds))


def label(run: PlannedRun, mode: Mode) -> str:
    """What happens to a date."""
    if mode != Mode.MARK_SUCCESS or run.step == Step.SKIP:
        return run.label
    return "mark successful" if run.step == Step.CREATE else f"mark successful (had {run.existing_outcome})"


def stretches(runs: Sequence[PlannedRun], request: Request) -> list[Stretch]:
    """A plan's dates, grouped by what happens to them.

    In ordinal order. None reaches over a gap in a list, or it would seem to hold the dates in the gap.
    """
    starts = [span.first for span in steps.joined(request.dates)]
    found = []
    for (text, _), group in groupby(
        runs, lambda run: (label(run, request.mode), bisect_right(starts, run.period.date))
    ):
        periods = [run.period for run in group]
        found.append(Stretch(text, len(periods), periods[0], periods[-1]))
    return found


def has_other_ds(period: Period, zone: tzinfo) -> bool:
    """Whether its `ds` is another day than the one that it falls on in `zone`."""
    return period.ds not in (None, _day(period.date, zone))


def _day(at: datetime, zone: tzinfo) -> str:
    return at.astimezone(zone).date().isoformat()
