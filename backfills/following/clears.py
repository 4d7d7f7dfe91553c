"""Tells from Airflow's log which runs were cleared together, and which of their tasks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from backfills.planning.task_graph import TaskGraph
from backfills.records import FAILED, SKIPPED, TASK_ENDINGS, UPSTREAM_FAILED, EventRecord, RunRecord, TaskRecord

LONGEST_GAP = timedelta(minutes=2)
"""One person's clears that are further apart than this are not together."""
# A request is logged before it acts. A range takes a while, and the command line first asks for confirmation.
NAMED_ACTS_WITHIN, RANGE_ACTS_WITHIN = timedelta(seconds=30), timedelta(minutes=5)
LONGEST_GAP_IN_A_CALL = timedelta(seconds=5)


class Cleared(NamedTuple):
    """A run, and the logged request that queued it again."""

    event: EventRecord
    run: RunRecord


def acts_until(event: EventRecord) -> datetime:
    return event.at + (NAMED_ACTS_WITHIN if event.run_id else RANGE_ACTS_WITHIN)


def attribute(runs: Iterable[RunRecord], events: Sequence[EventRecord], *, knows_clears: bool) -> list[Cleared]:
    """Pairs each run with the last of one DAG's clears that can have queued it, in the order of the requests.

    `knows_clears` says that a run's `clear_number` is Airflow's own. The API has none, so there a run that was created
    just after the clear of a range is told apart by its times.
    """
    naming = defaultdict(list)
    for event in events:
        naming[event.run_id].append(event)
    by_event = defaultdict(list)
    for run in runs:
        ranges = (each for each in naming[""] if each.may_cover(run) and (run.clear_number or not knows_clears))
        causes = [each for each in (*naming[run.run_id], *ranges) if each.at <= _queued_at(run) <= acts_until(each)]
        if causes:
            by_event[max(causes, key=lambda event: event.at)].append(run)
    return [
        Cleared(event, run)
        for event in sorted(by_event, key=lambda event: event.at)
        for run in (by_event[event] if knows_clears else _queued_in_one_go(by_event[event]))
    ]


def _queued_at(run: RunRecord) -> datetime:
    return run.queued_at or run.run_after


def _queued_in_one_go(runs: list[RunRecord]) -> list[RunRecord]:
    runs = sorted(runs, key=_queued_at)
    gaps = (_queued_at(later) - _queued_at(earlier) for earlier, later in pairwise(runs))
    return runs[: next((n for n, gap in enumerate(gaps, start=1) if gap > LONGEST_GAP_IN_A_CALL), None)]


def bursts(cleared: Iterable[Cleared]) -> list[list[Cleared]]:
    """Groups runs that come in the order of their requests by person, for as long as that person kept at it."""
    found: list[list[Cleared]] = []
    latest: dict[str, list[Cleared]] = {}
    for each in cleared:
        burst = latest.get(each.event.user)
        if burst is None or each.event.at - burst[-1].event.at > LONGEST_GAP:
            burst = latest[each.event.user] = []
            found.append(burst)
        burst.append(each)
    return found


def is_one_by_one(burst: Collection[Cleared]) -> bool:
    return len({each.event.airflow_id for each in burst}) == len(burst)


def left_alone(tasks: Sequence[TaskRecord], graph: TaskGraph, cleared_at: datetime) -> set[str]:
    """The tasks of a cleared run that still have the result that they had before the clear."""
    states = defaultdict(set)
    for task in tasks:
        states[task.task_id].add(task.state)
    old = (task.state in TASK_ENDINGS and not (task.end_date and task.end_date >= cleared_at) for task in tasks)
    cleared = {task.task_id for task, is_old in zip(tasks, old, strict=True) if not is_old}
    # A task that only takes over its upstream's fate keeps the times of its last try.
    for task_id in graph.in_order(states.keys() - cleared):
        upstream = graph.parents(task_id) & cleared if graph.shapes else cleared
        has_cause = any(states[each] & {FAILED, UPSTREAM_FAILED, SKIPPED} for each in upstream)
        if has_cause and states[task_id] & {UPSTREAM_FAILED, SKIPPED}:
            cleared.add(task_id)
    return states.keys() - cleared
