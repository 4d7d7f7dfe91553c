"""Blockers and warnings on a plan's pace, and on what its launch does to the DAG's schedule."""

from collections.abc import Iterator
from datetime import timedelta

from backfills import wording
from backfills.pacing.estimate import Estimate
from backfills.planning.checks import Proposal
from backfills.planning.facts import PlanIssue
from backfills.planning.request import Mode


def blockers(proposal: Proposal, estimate: Estimate | None) -> Iterator[PlanIssue]:
    pace, takes = proposal.request.pace, timedelta(seconds=estimate.run_seconds if estimate else 0)
    if pace.opens_at(proposal.now, takes) is None:
        text = f"A run takes about {wording.duration(takes)}, and no window is as long, so none could end within one."
        yield PlanIssue("window_too_short", "window", text)


def warnings(proposal: Proposal) -> Iterator[PlanIssue]:
    request, dag, dates = proposal.request, proposal.dag, len(proposal.dates_to_run)
    if request.mode == Mode.NATIVE and 0 < dag.max_active_runs < min(request.cap, dates):
        text = (
            f"The cap of {request.cap} is above the DAG's own max_active_runs of {dag.max_active_runs}. A native "
            f"backfill ignores that, so up to {min(request.cap, dates)} runs will be at work together."
        )
        yield PlanIssue("above_dag_limit", "max_active_runs", text, {"max_active_runs": str(dag.max_active_runs)})
    if request.pace.try_first >= dates:
        text = f"Its trial takes in all of its {wording.count(dates, 'date')}, so it will not stop to ask."
        yield PlanIssue("nothing_after_trial", "try_first", text)
    if request.mode == Mode.NATIVE and dag.is_custom_timetable and not dag.is_partitioned:
        text = (
            "This DAG has a timetable of its own, and Airflow asks that for the next scheduled run after the newest "
            "backfilled one. If it ignores catch-up, the scheduler will run every period from there until now. "
            "backfillwatch cannot tell whether it will."
        )
        yield PlanIssue("may_start_schedule", "dag", text)


def besides(proposal: Proposal) -> str:
    """What Airflow's scheduler will do because of the launch, besides running the plan."""
    dag, is_native = proposal.dag, proposal.request.mode == Mode.NATIVE
    found = []
    if is_native and dag.timetable is None:
        found.append("Its timetable is not known here, so whether the scheduler will start other runs cannot be told.")
    elif is_native and dag.catchup and dag.next_date and dag.next_date <= proposal.dates_to_run[-1]:
        found.append("Catch-up will go on from the last of these dates.")
    if dag.is_paused and (dag.next_interval_end or dag.next_date or proposal.now) < proposal.now:
        since = proposal.request.show(dag.next_date or proposal.now)
        runs = f"every period from {since}, since catch-up is on" if dag.catchup else "its latest period"
        found.append(f"Unpausing the DAG for it also runs {runs}.")
    return " ".join(found) or "The scheduler starts no other run of this DAG because of it."
