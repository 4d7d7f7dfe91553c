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
    left, siblings = usable_slots(limit, limit, use_all_slots=backfill.use_all_slots), list[Backfill]()
    for other in backfill.dag.backfills.filter(is_ordered=True, completed_at=None).exclude(pk=backfill.pk):
        is_waiting = bool(other.hold and other.hold.cause == SHARING)
        if taken := other.runs.filter(_TAKES_A_SLOT).count() or int(is_waiting and _turn(other) < _turn(backfill)):
            left, siblings = left - taken, [*siblings, other]
    return Share(min(cap, left), siblings if left < cap else [])


def _turn(backfill: Backfill) -> tuple[bool, datetime, int]:
    last_release = backfill.runs.aggregate(last=Max("sent_at"))["last"] or datetime.min.replace(tzinfo=UTC)
    return backfill.runs.filter(_TAKES_A_SLOT).exists(), last_release, backfill.pk
