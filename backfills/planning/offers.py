"""Offers to change the mode. A request that is right for one mode needs more than the mode changed for another."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import takewhile

from backfills.planning import checks, mode_checks, steps
from backfills.planning.checks import USE_NATIVE, Proposal
from backfills.planning.dates import Span, day_start
from backfills.planning.facts import DagFacts, Draft, Period, PlanIssue, Step
from backfills.planning.request import Mode, Request
from backfills.planning.timetable import from_summary
from backfills.records import UNFINISHED


def can_be_ordered(proposal: Proposal) -> bool:
    """Whether a native backfill's request would pass as an ordered one."""
    ordered = replace(proposal, request=replace(proposal.request, mode=Mode.ORDERED))
    is_blocked = any(checks.dag_blockers(ordered.request, ordered.dag)) or any(mode_checks.blockers(ordered))
    return proposal.request.mode == Mode.NATIVE and _has_certain_intervals(proposal) and not is_blocked


def _has_certain_intervals(proposal: Proposal) -> bool:
    dag = proposal.dag
    if not dag.is_partitioned and all(run.step != Step.CREATE for run in proposal.runs):
        return True  # None is needed.
    if dag.is_partitioned or dag.is_custom_timetable:
        return False
    if dag.timetable:
        return all(run.period.interval_end for run in proposal.runs)
    hides_a_date = any(run.state in UNFINISHED and run.run_type == "manual" for run in proposal.existing)
    return bool(from_summary(dag.schedule) and dag.next_date and dag.next_interval_end) and not hides_a_date


def complete_native_offers(draft: Draft, request: Request, dag: DagFacts, proposal: Proposal | None) -> None:
    """Makes each offer of a native backfill one that can be taken up, or withdraws it.

    `proposal` is None if planning was blocked before the dates were listed.
    """
    if not any(issue.offer == USE_NATIVE for issue in (*draft.blockers, *draft.warnings)):
        return
    offer = dict(USE_NATIVE) | ({"stop_after_failures": ""} if request.stop_after_failures else {})
    is_whole, caveat = True, ""
    if request.dates:
        fields, is_whole = _first_range(request, dag, proposal)
        offer |= {"dates": "", **fields}
    if not is_whole:
        first = f"{offer['from_date']} to {offer['to_date']}"
        caveat = f" As ranges, this list needs several backfills, the first from {first}."

    def completed(issue: PlanIssue, *, is_blocker: bool) -> PlanIssue:
        if issue.offer != USE_NATIVE:
            return issue
        if request.is_chain:
            return issue._replace(text=f"{issue.text} That cannot be part of a chain, though.", offer=None)
        if request.pace.given:
            return issue._replace(text=f"{issue.text} That could not be paced, though.", offer=None)
        if request.selection.is_partial:
            return issue._replace(text=f"{issue.text} That would run every task, though.", offer=None)
        if not dag.allows("backfill"):
            return issue._replace(text=f"{issue.text} That needs backfill in its allowed_run_types.", offer=None)
        if is_whole or is_blocker:
            return issue._replace(text=issue.text + caveat, offer=offer)
        return issue._replace(offer=None)

    draft.blockers = [completed(issue, is_blocker=True) for issue in draft.blockers]
    draft.warnings = [completed(issue, is_blocker=False) for issue in draft.warnings]


def _first_range(request: Request, dag: DagFacts, proposal: Proposal | None) -> tuple[dict[str, str], bool]:
    """The fields of a range that runs the first of a list's dates and no others, and whether that is all of them."""
    timetable = dag.timetable or from_summary(dag.schedule)
    if proposal:
        dates = _first_stretch(proposal, proposal.schedule)
        is_whole, span = len(dates) == len(proposal.dates_to_run), Span(dates[0], dates[-1])
        # A timedelta schedule counts from the range's start, so that must be the very date.
        if timetable and timetable.cron:
            first, last = (next(each for each in request.dates if each.first <= at <= each.last) for at in span)
            span = Span(first.first, last.last)
    else:
        span, *others = steps.joined(request.dates)
        is_whole = not others
    first_tick, last_tick = map(timetable.tick_of, span) if timetable else span
    return _range_fields(request, first_tick, last_tick), is_whole


def _first_stretch(proposal: Proposal, schedule: Sequence[Period]) -> list[datetime]:
    """The dates to run, up to the first that a range would run although the list leaves it out."""
    runs = steps.lay_out(schedule, proposal.existing, proposal.request.reprocess, is_reversed=False)
    wanted, first = set(proposal.dates_to_run), proposal.dates_to_run[0]
    would_run = (run.period.date for run in runs if run.step != Step.SKIP and run.period.date >= first)
    return list(takewhile(wanted.__contains__, would_run))


def _range_fields(request: Request, first: datetime, last: datetime) -> dict[str, str]:
    """Whole days are written as dates alone."""
    zone = request.zone
    first_day, last_day = first.astimezone(zone).date(), last.astimezone(zone).date()
    ends_its_day = last + timedelta.resolution == day_start(last_day + timedelta(days=1), zone)
    if first == day_start(first_day, zone) and ends_its_day:
        return {"from_date": str(first_day), "to_date": str(last_day)}
    return {"from_date": request.show(first), "to_date": request.show(last)}
