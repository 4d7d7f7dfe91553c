"""What cannot be judged of a backfill that is mirrored through the API alone, and why."""

from backfills.detectors.fault import Kind
from backfills.models import Backfill
from backfills.records import OrderSource


def blind_spots(backfill: Backfill) -> dict[Kind, str]:
    deployment = backfill.deployment
    if not deployment.is_api_only:
        return {}
    found = {}
    if deployment.is_log_forbidden:
        found[Kind.STATE_MISMATCH] = "the API user may not read the event log"
    if backfill.is_ordered:
        return found
    if backfill.order_source != OrderSource.PLAN:
        found[Kind.MISSING_RUNS] = "the API does not give the timetable"
    if deployment.is_log_forbidden and not backfill.is_paused:
        found[Kind.STRANDED_RUNS] = "without the event log, an early closing looks like a person's clear"
    if backfill.order_source == OrderSource.UNKNOWN:
        found[Kind.OUT_OF_ORDER] = "nothing shows its direction"
        found[Kind.ORPHAN_BACKFILL] = "its runs may have been purged, or all its dates skipped"
    return found
