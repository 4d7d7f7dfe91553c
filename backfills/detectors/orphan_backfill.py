"""A backfill with no ordinals at all. One whose dates were all skipped has ordinals, and is no orphan."""

from datetime import datetime, timedelta

from backfills import wording
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.progress.status import is_being_created
from backfills.records import BackfillSnapshot

# 10,000 runs take Airflow over 3 minutes to create, and none is visible until the last is written.
LONGEST_CREATION = timedelta(hours=1)
# Airflow 3.3 spares an empty backfill for 2 minutes, and looks for such every 30 seconds.
CLOSED_WITHIN = timedelta(seconds=150)


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    backfill = whole.backfill
    if whole.ordinals or is_being_created(backfill, now):
        return None

    evidence = [f"It was requested at {wording.moment(backfill.created_at)} and has no runs."]
    if backfill.from_date > backfill.to_date:
        summary = "No runs: its date range is reversed"
        evidence.append(
            f"From ({wording.moment(backfill.from_date)}) is after to ({wording.moment(backfill.to_date)})."
        )
        advice = "Nothing ran. Request it again with the dates swapped."
    elif now - backfill.created_at < LONGEST_CREATION:
        summary = "No runs yet: it may still be being created"
        advice = (
            "Wait, and do not cancel it: cancelling during creation strands every run. This finding clears "
            "when the runs appear. If none do, the range holds no schedule tick or the request failed."
        )
    else:
        summary = "No runs were ever created"
        advice = "Nothing ran: the range holds no schedule tick, or the request failed. Request it again."

    if backfill.completed_at:
        evidence.append(f"Airflow marked it complete at {wording.moment(backfill.completed_at)}.")
    else:
        evidence.append("It is still open, so Airflow refuses new backfills of this DAG.")
        closed_by = wording.moment(backfill.created_at + CLOSED_WITHIN)
        advice += f" A running scheduler closes it by {closed_by}."
    return Fault(
        kind=Kind.ORPHAN_BACKFILL, severity=Severity.WARNING, summary=summary, evidence=evidence, advice=advice
    )
