"""How many runs an ordered backfill may have in flight, given what it shares with others."""

from datetime import UTC, datetime
from typing import NamedTuple

from django.db.models import Max, Q

from backfills.models import Backfill, BackfillRun
from backfills.planning.mode_checks import usable_slots
from backfills.progress.outcomes import IN_FLIGHT

SHARING = "sharing"
_TAKES_A_SLOT = Q(outcome__in=IN_FLIGHT) | Q(stage=BackfillRun.Stage.SENDING)


class Share(NamedTuple):
    slots: int
    siblings: list[Backfill]
    """The DAG's other ordered backfills that have the rest."""


def share_of(backfill: Backfill) -> Share:
    """Its cap, within what its siblings leave of the DAG's own limit. One that waits with none goes first."""
    cap, limit = backfill.max_active_runs, max(backfill.dag.max_active_runs or 0, 0)
    if not limit:
        return Share(cap, [])
    sharers, taken = [backfill], 0
    siblings: list[Backfill] = []
    for other in backfill.dag.backfills.filter(is_ordered=True, completed_at=None).exclude(pk=backfill.pk):
        # A paused one does not repeat a release that was lost.
        theirs = other.runs.filter(Q(outcome__in=IN_FLIGHT) if other.is_paused else _TAKES_A_SLOT).count()
        if not theirs and other.hold and other.hold.cause == SHARING and _turn(other) < _turn(backfill):
            theirs, sharers = 1, [*sharers, other]  # Its slot must be one that it may use.
        taken, siblings = taken + theirs, siblings + [other] * bool(theirs)
    left = usable_slots(limit, limit, use_all_slots=all(each.use_all_slots for each in sharers)) - taken
    return Share(min(cap, left), siblings if left < cap else [])


def _turn(backfill: Backfill) -> tuple[bool, datetime, int]:
    last_release = backfill.runs.aggregate(last=Max("sent_at"))["last"] or datetime.min.replace(tzinfo=UTC)
    return backfill.runs.filter(_TAKES_A_SLOT).exists(), last_release, backfill.pk
