"""What cannot be judged of a backfill, and why. Through the database, that is nothing unless its log is unreadable."""

from backfills.detectors.fault import Kind
from backfills.models import Backfill
from backfills.records import OrderSource


def blind_spots(backfill: Backfill) -> dict[Kind, str]:
    deployment = backfill.deployment
    found = {}
    if deployment.is_log_forbidden:
        cause = "the API user may not" if deployment.is_api_only else "backfillwatch cannot"
        found[Kind.STATE_MISMATCH] = f"{cause} read the event log"
    if backfill.is_ordered:
        return found
    is_planned = backfill.order_source == OrderSource.PLAN or backfill.expectation
    if deployment.is_api_only and not is_planned:
        found[Kind.MISSING_RUNS] = "the API does not give the timetable"
    if deployment.is_log_forbidden and not backfill.is_paused:
        found[Kind.STRANDED_RUNS] = "without the event log, an early closing looks like a person's clear"
    if deployment.is_api_only and backfill.order_source == OrderSource.UNKNOWN:
        found[Kind.OUT_OF_ORDER] = "nothing shows its direction"
        found[Kind.ORPHAN_BACKFILL] = "its runs may have been purged, or all its dates skipped"
    return found
