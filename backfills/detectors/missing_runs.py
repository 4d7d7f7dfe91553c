"""A backfill has fewer ordinals than its range gives (apache/airflow#68721 had 896 of 1,096).

Only the timetable in force when it was created counts, and only if every ordinal is one of its dates.
"""

from datetime import datetime, timedelta

from backfills import wording
from backfills.detectors.facts import MissingRunsFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.planning.checks import MOST_RUNS
from backfills.planning.timetable import Timetable
from backfills.records import BackfillRecord, BackfillSnapshot, Expectation

# Airflow lists the dates around the time that it stamps the backfill, and leaves out unfinished periods.
LISTING_ALLOWANCE = timedelta(minutes=15)
# On SQLite the runs appear one by one, many a second, while the backfill is being created.
QUIET_AFTER_CREATION = timedelta(seconds=15)
ADVICE = "Backfill the same range again with reprocess set to none, which adds only the missing dates."


def expectation(backfill: BackfillRecord, timetable: Timetable | None) -> Expectation | None:
    """Works out how many runs a backfill's range certainly gives. Callers keep it, since listing dates is slow."""
    last = min(backfill.to_date, backfill.created_at)
    if timetable is None or timetable.roughly_count(backfill.from_date, last) > MOST_RUNS:
        return None
    return Expectation(timetable, len(_dates(backfill, timetable, -LISTING_ALLOWANCE)))


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    backfill, expected = whole.backfill, whole.expectation
    if expected is None or not 0 < len(whole.ordinals) < expected.runs:
        return None
    queued = [each.run.queued_at for each in whole.ordinals if each.run and each.run.queued_at]
    if on_record is None and now - max([backfill.created_at, *queued]) <= QUIET_AFTER_CREATION:
        return None
    present = {each.logical_date for each in whole.ordinals}
    if not present <= set(_dates(backfill, expected.timetable, LISTING_ALLOWANCE)):
        return None
    missing = [date for date in _dates(backfill, expected.timetable, -LISTING_ALLOWANCE) if date not in present]
    # Releases differ in how they treat a clock change.
    if all(_is_near_clock_change(date, expected.timetable) for date in missing):
        return None
    total = len(whole.ordinals) + len(missing)
    ends = " to ".join(dict.fromkeys(wording.moment(date) for date in (missing[0], missing[-1])))
    return Fault(
        kind=Kind.MISSING_RUNS,
        severity=Severity.WARNING,
        summary=f"Only {len(whole.ordinals):,} of its {wording.count(total, 'date')} were created",
        evidence=[
            f"The schedule in force when it was created gives {wording.count(len(missing), 'more date')}: {ends}."
        ],
        advice=ADVICE,
        facts=MissingRunsFacts(expected=total, missing=len(missing)).to_stored(),
    )


def _dates(backfill: BackfillRecord, timetable: Timetable, allowance: timedelta) -> list[datetime]:
    intervals = timetable.intervals(backfill.from_date, backfill.to_date, backfill.created_at + allowance)
    return [interval.start for interval in intervals]


def _is_near_clock_change(date: datetime, timetable: Timetable) -> bool:
    before, after = ((date + timedelta(days=days)).astimezone(timetable.zone) for days in (-1, 1))
    return before.utcoffset() != after.utcoffset()
