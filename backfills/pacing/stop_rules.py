"""Whether an ordered backfill's failures are to stop it."""

from django.db.models import F, Q

from backfills import wording
from backfills.models import Backfill, BackfillRun
from backfills.progress.halt import Halt
from backfills.progress.outcomes import FAILURES, Outcome

_COUNTS = (Q(outcome__in=FAILURES) | BackfillRun.DELETED_UNFINISHED) & Q(is_excused=False)


def halt_for(backfill: Backfill) -> Halt | None:
    """By their number, or by their rate. Failures that a person has skipped do not count."""
    limit, rate = backfill.failure_limit, backfill.pace.stop_rate
    failed = list(backfill.runs.filter(_COUNTS).values_list("ordinal", flat=True)) if limit or rate else []
    if not (failed and backfill.runs.filter(outcome=Outcome.WAITING).exists()):
        return None
    if 0 < limit <= len(failed):
        detail = f"{backfill.dates_of(failed)} did not succeed, and the limit is {limit}."
        return Halt(f"Stopped after {wording.count(len(failed), 'failure')}", detail)
    if rate is None:
        return None
    ended = backfill.runs.filter(_COUNTS | Q(outcome__in=[*FAILURES, Outcome.SUCCESS, Outcome.MARKED_SUCCESS]))
    last = list(ended.order_by(F("end_date").desc(nulls_first=True)).values_list("ordinal", flat=True)[: rate.last])
    # Of the whole number even before so many have ended, or the first failure would be all of them.
    if 100 * len(recent := set(failed).intersection(last)) <= rate.percent * rate.last:
        return None
    detail = f"{backfill.dates_of(recent)} did not succeed, and the limit is {rate}."
    return Halt(f"Stopped after {len(recent):,} of its last {wording.count(len(last), 'run')} failed", detail)
