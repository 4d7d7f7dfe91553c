"""The one place that decides whether an ordered backfill may release a date now, and if not, why."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta

from backfills import wording
from backfills.linking import inputs
from backfills.models import Backfill
from backfills.models.dag import seconds_of
from backfills.pacing.pace import Pace
from backfills.pacing.sharing import SHARING
from backfills.progress.forecast import slow_end
from backfills.progress.halt import Halt
from backfills.progress.outcomes import IN_FLIGHT, Outcome
from backfills.progress.reasons import AWAITING_CONSENT, BEFORE_START, OUTSIDE_WINDOW, Hold

YIELDING = "yielding"
# Production may be waiting for the very dates that yield to it.
LONGEST_YIELD = timedelta(hours=6)


def hold_of(
    backfill: Backfill, now: datetime, yields_to: Callable[[], str] = str, shares_with: Sequence[Backfill] = ()
) -> Hold | None:
    """The first reason to release nothing. `yields_to` names what production is waiting for, and is asked last."""
    if backfill.is_cancelled or backfill.completed_at:
        return None
    return next(filter(None, _holds(backfill, backfill.pace, now, yields_to, shares_with)), None)


def _holds(
    backfill: Backfill, pace: Pace, now: datetime, yields_to: Callable[[], str], shares_with: Sequence[Backfill]
) -> Iterator[Hold | None]:
    if backfill.halt_reason:
        yield Hold(cause="stopped", sentence=f"{Halt.from_stored(backfill.halt_reason).summary}.")
    if backfill.is_paused:
        yield Hold(cause="backfill_paused", sentence="The backfill is paused.")
    if not ((pace.given or backfill.is_fed or shares_with) and backfill.runs.filter(outcome=Outcome.WAITING).exists()):
        return
    yield _of_the_trial(backfill, pace.try_first) if pace.try_first else None
    yield _of_the_clock(backfill, pace, now) if pace.start_at or pace.window else None
    yield inputs.wanting(backfill, now)
    if shares_with:
        others = wording.names([f"backfill {each.number}" for each in shares_with], 3)
        yield Hold(cause=SHARING, sentence=f"It shares the DAG's max_active_runs with {others}, and waits for a slot.")
    if pace.yield_to_schedule and (cause := yields_to()):
        yield _of_yielding(backfill.hold, cause, now)


def _of_yielding(before: Hold | None, cause: str, now: datetime) -> Hold:
    since = (before and before.cause == YIELDING and before.since) or now
    hold = Hold(cause=YIELDING, sentence=f"It is yielding to {cause}.", since=since)
    if now - since < LONGEST_YIELD:
        return hold
    remedy = (
        f"It has done so since {wording.moment(since)}. If that waits for these dates, change the pace not to yield."
    )
    return hold.model_copy(update={"remedy": remedy, "stuck_since": since})


def _of_the_trial(backfill: Backfill, dates: int) -> Hold | None:
    """A date of the trial that is retried is still part of it."""
    waiting = backfill.runs.filter(outcome=Outcome.WAITING)
    tried = backfill.runs.exclude(outcome__in=[Outcome.SKIPPED, Outcome.WAITING, Outcome.CANCELLED]).count()
    if tried < dates or waiting.filter(sent_at__isnull=False).exists():
        return None
    first = f"its first {wording.count(tried, 'date')}"
    if backfill.runs.filter(outcome__in=IN_FLIGHT).exists():
        return Hold(cause="trying_first", sentence=f"It is trying {first}, and will then ask.")
    return Hold(
        cause=AWAITING_CONSENT, sentence=f"It has tried {first}, and waits for your word.", remedy="Continue or cancel."
    )


def _of_the_clock(backfill: Backfill, pace: Pace, now: datetime) -> Hold | None:
    takes = _likely_run(backfill) if pace.finish_in_window else timedelta()
    if (opens_at := pace.opens_at(now, takes)) is None:
        sentence = f"A run can take {wording.duration(takes)}, and no window is as long."
        since = (backfill.hold and backfill.hold.stuck_since) or now
        remedy = "Widen the window, or let runs pass its end."
        return Hold(cause="window_too_short", sentence=sentence, remedy=remedy, stuck_since=since)
    if opens_at <= now:
        return None
    if pace.start_at and now < pace.start_at:
        return Hold(cause=BEFORE_START, sentence=f"It starts at {wording.moment(opens_at)}.", until=opens_at)
    why = "It is outside its window" if pace.opens_at(now) != now else "Another run would end too late for its window"
    return Hold(cause=OUTSIDE_WINDOW, sentence=f"{why}. It resumes at {wording.moment(opens_at)}.", until=opens_at)


def _likely_run(backfill: Backfill) -> timedelta:
    """As long as nine in ten of its runs have taken or, before it has any, of its DAG's."""
    own = seconds_of(backfill.runs.filter(outcome=Outcome.SUCCESS).order_by("-ordinal"))
    return timedelta(seconds=slow_end(own or backfill.dag.run_seconds() or [0]))
