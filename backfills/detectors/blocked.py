"""A backfill waits for something that only a person can change. `backfills.progress.waiting` works out what."""

from datetime import datetime

from backfills.detectors.facts import BlockedFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.progress.reasons import WATCHED_FOR, Reason


def detect(reason: Reason, now: datetime, open_cause: str = "", seen_at: datetime | None = None) -> Fault | None:
    """The fault, once the reason has lasted.

    `open_cause` is that of the finding that is open already. `seen_at` is since when the reason has been seen without
    a break; a one-off check has no such time.
    """
    if reason.alarm_at is None:
        return None
    has_lasted = now >= reason.alarm_at and not (reason.must_last and seen_at and now - seen_at < WATCHED_FOR)
    if not has_lasted and reason.cause != open_cause:
        return None
    summary, _, rest = reason.sentence.partition(". ")
    certainty = "That this needs a person is inferred." if reason.is_inferred else "It cannot end unless a person acts."
    return Fault(
        kind=Kind.BLOCKED,
        severity=Severity.WARNING if reason.is_inferred else Severity.CRITICAL,
        summary=summary.removesuffix("."),
        evidence=[*filter(None, [rest]), certainty],
        advice=reason.remedy,
        facts=BlockedFacts(cause=reason.cause, ordinals=list(reason.ordinals)).to_stored(),
    )
