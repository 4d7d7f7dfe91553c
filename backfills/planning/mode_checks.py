"""Blockers and warnings of ordered backfills, and of marking a range successful."""

from collections.abc import Iterator

from backfills import wording
from backfills.planning import checks
from backfills.planning.checks import USE_NATIVE, Proposal
from backfills.planning.facts import DagFacts, PlanIssue, Step
from backfills.planning.request import Mode, Request
from backfills.records import UNFINISHED

# Catch-up steps over one existing date a second, and starts again at each parse, every 30 seconds.
MOST_DATES_AHEAD_OF_CATCHUP = 10


def dag_blockers(request: Request, dag: DagFacts) -> Iterator[PlanIssue]:
    """What rules the mode out, whatever the dates."""
    if request.mode != Mode.MARK_SUCCESS:
        return
    if teardowns := [task.task_id for task in dag.tasks if task.is_teardown]:
        text = (
            f"Airflow would still run teardown task {wording.names(teardowns)} of a run marked successful. "
            "Move the DAG's start_date past the range instead."
        )
        yield PlanIssue("has_teardown", "mode", text)
    if dag.is_partitioned:
        yield PlanIssue("partitioned", "mode", "A partitioned DAG's runs cannot be marked by range.")


def blockers(proposal: Proposal) -> Iterator[PlanIssue]:
    if proposal.request.mode == Mode.ORDERED:
        yield from _ordered_blockers(proposal)
    elif proposal.request.mode == Mode.MARK_SUCCESS:
        yield from _marking_blockers(proposal)


def warnings(proposal: Proposal) -> Iterator[PlanIssue]:
    if proposal.request.mode == Mode.ORDERED:
        yield from _ordered_warnings(proposal)
    elif proposal.request.mode == Mode.MARK_SUCCESS:
        yield from _marking_warnings(proposal)


def uncertain_intervals(why: str) -> PlanIssue:
    text = f"An ordered backfill must send each run's exact data interval, and {why}. Use a native backfill."
    return PlanIssue("uncertain_intervals", "mode", text, USE_NATIVE)


def usable_slots(cap: int, dag_limit: int | None, *, use_all_slots: bool) -> int:
    """How many runs an ordered backfill may have in flight.

    Ordered runs are manual ones, and share the DAG's own limit with its scheduled runs.
    """
    if not dag_limit or dag_limit < 1:
        return cap
    return min(cap, dag_limit if use_all_slots else max(dag_limit - 1, 1))


def _ordered_blockers(proposal: Proposal) -> Iterator[PlanIssue]:
    request, dag = proposal.request, proposal.dag
    ranges = [(f"DAG {dag.dag_id}", dag.start_date, dag.end_date)]
    ranges += [(f"task {task.task_id}", task.start_date, task.end_date) for task in dag.tasks]
    ends = (proposal.dates_to_run[0], proposal.dates_to_run[-1])
    if broken := next((each for each in ranges if checks.outside_dates(ends, *each[1:])), None):
        owner, start, end = broken
        outside = checks.outside_dates(proposal.dates_to_run, start, end)
        text = (
            f"The plan has {proposal.describe(outside)} outside the range of {owner}, which "
            f"{checks.describe_bounds(request, start, end)}. A manual run silently leaves such tasks out. "
            "Narrow the range, or use a native backfill."
        )
        yield PlanIssue("outside_task_dates", proposal.range_field, text, USE_NATIVE)
    if (ahead := _ahead_of_catchup(proposal)) > MOST_DATES_AHEAD_OF_CATCHUP:
        text = (
            f"Catch-up has not reached {ahead:,} of these dates. It cannot step over that many manual runs, so "
            "the DAG's schedule would stall. Let it catch up first, or use a native backfill."
        )
        yield PlanIssue("stalls_catchup", "mode", text, USE_NATIVE)
    held = [run.period.date for run in proposal.reruns() if run.existing_run_id in proposal.paused_backfill_run_ids]
    if held:
        text = (
            f"A cancelled native backfill holds the runs of {proposal.describe(held)}. Cleared, they would stay "
            "queued for ever. Re-run them with a native backfill."
        )
        yield PlanIssue("cancelled_backfill_runs", "reprocess", text, USE_NATIVE)
    if dag.catchup and dag.past_dependent_tasks:
        text = (
            f"Task {wording.names(dag.past_dependent_tasks)} has depends_on_past, and with catchup on it ignores "
            "manual runs: a date could pass a failed one, or wait for ever on an older one. Use a native backfill."
        )
        yield PlanIssue("past_with_catchup", "mode", text, USE_NATIVE)


def _ahead_of_catchup(proposal: Proposal) -> int:
    next_date = proposal.dag.next_date
    if not (proposal.dag.catchup and next_date):
        return 0
    return sum(1 for run in proposal.runs if run.step == Step.CREATE and run.period.date >= next_date)


def _ordered_warnings(proposal: Proposal) -> Iterator[PlanIssue]:
    request, dag = proposal.request, proposal.dag
    if dag.is_draining:
        text = (
            f"DAG {dag.dag_id} is draining: Airflow pauses it when no run is unfinished, which can be between two "
            "of these. The rest then wait until it is unpaused. A native backfill would run to its end first."
        )
        yield PlanIssue("dag_draining", "dag", text, USE_NATIVE)
    if ahead := _ahead_of_catchup(proposal):
        text = f"Catch-up has not reached {ahead} of these dates. Whichever gets to a date first runs it."
        yield PlanIssue("ahead_of_catchup", "mode", text)
    if latest_only := [task.task_id for task in dag.tasks if task.is_latest_only]:
        text = (
            f"LatestOnlyOperator {wording.names(latest_only)} does not hold back manual runs: the tasks after it "
            "will run for old dates, where a native backfill skips them."
        )
        yield PlanIssue("latest_only", "mode", text, USE_NATIVE)
    slots = usable_slots(request.cap, dag.max_active_runs, use_all_slots=request.use_all_slots)
    if slots >= dag.max_active_runs:
        text = f"It takes all of the DAG's max_active_runs ({dag.max_active_runs}), so scheduled runs may start late."
        yield PlanIssue("no_slot_free", "max_active_runs", text)
    elif slots < request.cap:
        text = (
            f"At most {slots} will run at once, not {request.cap}: the DAG's max_active_runs is "
            f"{dag.max_active_runs}, and one is left free for scheduled runs."
        )
        yield PlanIssue("slot_left_free", "max_active_runs", text)


def _marking_blockers(proposal: Proposal) -> Iterator[PlanIssue]:
    dag = proposal.dag
    if lost := checks.catchup_loss(proposal):
        yield lost
    if dag.past_dependent_tasks and proposal.request.reprocess == "none":
        failed = [run.period.date for run in proposal.runs if run.existing_state == "failed"]
        if failed:
            text = (
                f"With depends_on_past, Airflow cannot leave out the failed runs of {proposal.describe(failed)}. "
                "Set reprocess to failed to mark them too."
            )
            yield PlanIssue("past_without_reprocess", "reprocess", text, {"reprocess": "failed"})


def _marking_warnings(proposal: Proposal) -> Iterator[PlanIssue]:
    dag = proposal.dag
    if not dag.is_paused:
        text = f"DAG {dag.dag_id} will be paused while its runs are marked, and unpaused afterwards."
        yield PlanIssue("will_pause", "dag", text)
    if in_flight := [run.period.date for run in proposal.runs if run.existing_state in UNFINISHED]:
        text = f"Runs are already queued or running for {proposal.describe(in_flight)}. They are left to run."
        yield PlanIssue("in_flight", "from_date", text)
