"""Joins a backfill's dates with the runs that exist: what is created, re-run and skipped."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from backfills.planning.dates import Span
from backfills.planning.facts import ExistingRun, Period, PlannedRun, Step
from backfills.records import FAILED, SUCCESS

MOST_STRETCHES = 20


def step_for(state: str | None, reprocess: str) -> Step:
    """Whether a date is created, re-run or skipped.

    Airflow's own rule, for a date whose run is in `state`, or that has none.
    """
    if state is None:
        return Step.CREATE
    reruns = {"none": (), "failed": (FAILED,), "completed": (FAILED, SUCCESS)}[reprocess]
    return Step.RERUN if state in reruns else Step.SKIP


def by_identity(existing: Iterable[ExistingRun]) -> dict[datetime | str | None, ExistingRun]:
    """The runs by their date or partition.

    A partition can have several runs. Airflow goes by the one that started last.
    """
    oldest_first = sorted(existing, key=lambda run: run.start_date.timestamp() if run.start_date else 0)
    return {run.logical_date or run.partition_date or run.partition_key: run for run in oldest_first}


def lay_out(
    periods: Sequence[Period], existing: Iterable[ExistingRun], reprocess: str, *, is_reversed: bool
) -> list[PlannedRun]:
    """What happens to each period. In ordinal order."""
    runs, planned = by_identity(existing), []
    for period in reversed(periods) if is_reversed else periods:
        if run := runs.get(period.date) or runs.get(period.identity):
            planned.append(PlannedRun(period, step_for(run.state, reprocess), run.state, run.run_id))
        else:
            planned.append(PlannedRun(period, Step.CREATE))
    return planned


def joined(spans: Iterable[Span]) -> list[Span]:
    """Sorted spans, with those that touch or overlap made one."""
    found: list[Span] = []
    for span in spans:
        if found and span.first <= found[-1].last + timedelta.resolution:
            found[-1] = Span(found[-1].first, max(found[-1].last, span.last))
        else:
            found.append(span)
    return found


def pick(periods: Sequence[Period], spans: Iterable[Span]) -> tuple[list[Period], list[Span]]:
    """The periods that a list of dates names, and the entries that name none."""
    dates = [period.date for period in periods]
    chosen: set[int] = set()
    unmatched = []
    for span in spans:
        within = range(bisect_left(dates, span.first), bisect_right(dates, span.last))
        chosen.update(within)
        if not within:
            unmatched.append(span)
    return [periods[index] for index in sorted(chosen)], unmatched


def few_stretches(spans: Iterable[Span]) -> list[Span]:
    """Spans that cover these, parted only at their widest gaps."""
    whole = joined(sorted(spans))
    gaps = {place: whole[place].first - whole[place - 1].last for place in range(1, len(whole))}
    widest = sorted(gaps, key=gaps.__getitem__, reverse=True)[: MOST_STRETCHES - 1]
    starts = [0, *sorted(place for place in widest if gaps[place] > timedelta(days=7))]
    ends = [*starts[1:], len(whole)]
    return [Span(whole[start].first, whole[end - 1].last) for start, end in zip(starts, ends, strict=True) if whole]
