"""What a backfill that has tried its first dates has to show for them."""

import statistics
from datetime import timedelta

from backfills import wording
from backfills.models import Backfill
from backfills.progress.outcomes import FAILURES, Outcome
from backfills.progress.reasons import AWAITING_CONSENT


def awaits_consent(backfill: Backfill) -> bool:
    return bool(backfill.is_active and backfill.hold and backfill.hold.cause == AWAITING_CONSENT)


def lines(backfill: Backfill) -> list[str]:
    """Their results, their times, and the new estimate."""
    tried = backfill.runs.exclude(outcome__in=[Outcome.WAITING, Outcome.SKIPPED, Outcome.CANCELLED])
    rows = list(tried.values_list("ordinal", "outcome", "start_date", "end_date"))
    failed = [ordinal for ordinal, outcome, *_ in rows if outcome in FAILURES]
    succeeded = sum(outcome in (Outcome.SUCCESS, Outcome.MARKED_SUCCESS) for _, outcome, *_ in rows)
    caveat = ", but not all their work was done" * bool(backfill.caveat)
    found = [f"{succeeded:,} of {wording.count(len(rows), 'date')} succeeded{caveat}."]
    found += [f"Failed: {backfill.dates_of(failed)}."] if failed else []
    if seconds := [(end - start).total_seconds() for *_, start, end in rows if start and end]:
        usual, longest = (
            wording.duration(timedelta(seconds=each)) for each in (statistics.mean(seconds), max(seconds))
        )
        found.append(f"A date took {usual} on average, and {longest} at most.")
    if forecast := backfill.forecast:
        ends = f"between {wording.moment(forecast.earliest)} and {wording.moment(forecast.latest)}"
        found.append(f"If it goes on now, the other {wording.count(backfill.remaining, 'date')} will end {ends}.")
    return found
