"""An ordered backfill has stopped, and releases nothing until a person decides."""

from datetime import datetime

from backfills.detectors.fault import Fault, Kind, Severity
from backfills.progress.halt import Halt
from backfills.records import BackfillSnapshot

ADVICE = "On the backfill's page, retry and continue, skip and continue, or cancel."


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    if whole.ordered is None or not whole.ordered.halt_reason:
        return None
    halt = Halt.from_stored(whole.ordered.halt_reason)
    evidence = list(filter(None, [halt.detail, "No later date is released while it is stopped."]))
    return Fault(
        kind=Kind.ORDERED_STOPPED, severity=Severity.CRITICAL, summary=halt.summary, evidence=evidence, advice=ADVICE
    )
