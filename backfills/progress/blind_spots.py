"""What cannot be judged of a backfill, and why. Through the database of a release that we know, that is nothing."""

from backfills.detectors.fault import UNDONE, Kind
from backfills.detectors.needs import without_the_log
from backfills.models import Backfill
from backfills.records import OrderSource

# Nobody promised a catch-up or a clear an order, a cap, a conf or a set of dates.
_OF_PROMISES = frozenset(
    {Kind.OUT_OF_ORDER, Kind.CAP_EXCEEDED, Kind.CONF_DRIFT, Kind.MISSING_RUNS}
    | {Kind.STRANDED_RUNS, Kind.ORPHAN_BACKFILL, Kind.UNWANTED_RERUN}
)


def inapplicable(backfill: Backfill) -> frozenset[Kind]:
    """The kinds of finding that mean nothing for a backfill of its origin."""
    return _OF_PROMISES if backfill.is_followed else frozenset()


def blind_spots(backfill: Backfill) -> dict[Kind, str]:
    deployment = backfill.deployment
    found: dict[Kind, str] = {}
    if deployment.lacks_tasks:
        found = dict.fromkeys((Kind.STATE_MISMATCH, *UNDONE), "backfillwatch cannot read tasks")
    if deployment.is_log_forbidden:
        may_strand = not (backfill.is_ordered or backfill.is_paused)
        found |= without_the_log(by_api=deployment.is_api_only, may_strand=may_strand)
    if not (backfill.is_native and deployment.is_api_only):
        return {kind: why for kind, why in found.items() if kind not in inapplicable(backfill)}
    if not (backfill.order_source == OrderSource.PLAN or backfill.expectation):
        found[Kind.MISSING_RUNS] = "the API does not give the timetable"
    if backfill.order_source == OrderSource.UNKNOWN:
        found[Kind.OUT_OF_ORDER] = "nothing shows its direction"
        found[Kind.ORPHAN_BACKFILL] = "its runs may have been purged, or all its dates skipped"
    return found
