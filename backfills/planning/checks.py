"""Blockers and warnings that hold for every mode. Airflow 3.0 accepts several of these requests."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from backfills import wording
from backfills.planning import conf
from backfills.planning.facts import DagFacts, ExistingRun, Period, PlanIssue, PlannedRun, Step
from backfills.planning.mode_choice import RISKY_NATIVE_RUNS as RISKY_NATIVE_RUNS
from backfills.planning.request import Mode, Request
from backfills.planning.timetable import from_summary
from backfills.records import SUCCESS

MOST_RUNS = 200_000
# Without a grace, the risk is the share of the scheduler's 30-second round that creation takes.
RISKY_WITHOUT_GRACE = 500
# `offers.complete_native_offers` adds what else must change with the mode.
USE_NATIVE = {"mode": "native"}


@dataclass(frozen=True)
class Proposal:
    request: Request
    dag: DagFacts
    runs: Sequence[PlannedRun]
    existing: Sequence[ExistingRun]
    now: datetime
    downstream_dags: Sequence[str] = ()
    paused_backfill_run_ids: frozenset[str] = frozenset()
    """Runs that a cancelled or paused native backfill holds."""
    schedule: Sequence[Period] = ()
    """For a list: every period from its first date to its last."""
    anchor: datetime | None = None
    """For a timedelta schedule: a logical date on the DAG's own beat."""
    can_be_ordered: bool = False
    emitting_tasks: Sequence[str] = ()
    """Those of its tasks that emit asset events."""

    @cached_property
    def dates_to_run(self) -> list[datetime]:
        return sorted(run.period.date for run in self.runs if run.step != Step.SKIP)

    def reruns(self) -> list[PlannedRun]:
        return [run for run in self.runs if run.step == Step.RERUN]

    @cached_property
    def existing_to_rerun(self) -> list[ExistingRun]:
        """The runs that Airflow has for `reruns`."""
        run_ids = {run.existing_run_id for run in self.reruns()}
        return [run for run in self.existing if run.run_id in run_ids]

    def describe(self, dates: Sequence[datetime]) -> str:
        return self.request.describe(dates)

    @property
    def range_field(self) -> str:
        return "dates" if self.request.dates else "from_date"


def dag_blockers(request: Request, dag: DagFacts) -> Iterator[PlanIssue]:
    """What rules the request out before any date is listed."""
    name = dag.dag_id
    if dag.is_stale:
        text = f"DAG {name} is stale: Airflow no longer finds it in its file. Restore the file or fix its import."
        yield PlanIssue("stale_dag", "dag", text)
    elif not dag.is_periodic:
        text = (
            f"DAG {name} has no periodic schedule ({dag.schedule or 'none'}), so it has no dates to backfill. "
            "Give it a schedule, or trigger it in Airflow."
        )
        yield PlanIssue("unscheduled_dag", "dag", text)
    run_type = "manual" if request.mode == Mode.ORDERED else "backfill"
    if dag.allowed_run_types is not None and run_type not in dag.allowed_run_types:
        way_out = "Use a native backfill, or add" if request.mode == Mode.ORDERED else "Add"
        text = (
            f"DAG {name} does not allow {run_type} runs, only {', '.join(dag.allowed_run_types)}. "
            f"{way_out} {run_type} to its allowed_run_types."
        )
        offer = USE_NATIVE if request.mode == Mode.ORDERED and dag.allows("backfill") else None
        yield PlanIssue(f"{run_type}_not_allowed", "dag", text, offer)
    if dag.past_dependent_tasks:
        tasks = f"Task {wording.names(dag.past_dependent_tasks)} has depends_on_past"
        if request.is_reversed:
            text = f"{tasks}, so its dates cannot run in reverse. Choose forward."
            yield PlanIssue("past_in_reverse", "direction", text, {"direction": "forward"})
        if request.reprocess == "none" and request.mode != Mode.MARK_SUCCESS:
            text = f"{tasks}, so reprocess cannot be none: a failed date would hold up the rest. Choose failed."
            yield PlanIssue("past_without_reprocess", "reprocess", text, {"reprocess": "failed"})
    for text in conf.violations(request.conf, dag.params):
        yield PlanIssue("bad_conf", "conf", text)
    if request.run_on_latest is not None and not dag.can_run_on_latest:
        text = "Airflow 3.0 cannot choose the DAG version of a re-run. Leave that option at its default."
        yield PlanIssue("no_run_on_latest", "run_on_latest", text, {"run_on_latest": ""})


def list_warnings(request: Request) -> Iterator[PlanIssue]:
    if request.left_out:
        yield PlanIssue("left_out", "dates", "\n".join(request.left_out))


def too_many_runs(number: int) -> PlanIssue:
    text = f"The range holds about {number:,} runs; the limit is {MOST_RUNS:,}. Split it into shorter ranges."
    return PlanIssue("too_many_runs", "to_date", text)


def blockers(proposal: Proposal) -> Iterator[PlanIssue]:
    request, runs = proposal.request, proposal.runs
    if not runs:
        last = request.last.replace(second=0, microsecond=0)
        text = (
            f"The schedule ({proposal.dag.schedule}) has no finished period from {request.show(request.first)} "
            f"to {request.show(last)}. Widen the range, or check the time zone."
        )
        yield PlanIssue("no_ticks", proposal.range_field, text)
    elif not proposal.dates_to_run:
        states = {run.existing_state for run in runs}
        reprocess = "failed" if "failed" in states else "completed" if SUCCESS in states else ""
        way_out = f"Set reprocess to {reprocess} to run them again." if reprocess else "Wait for them to end."
        if request.mode == Mode.MARK_SUCCESS and reprocess == "completed":
            reprocess, way_out = "", "None of them needs marking."
        text = (
            f"Nothing is left to run: {proposal.describe([run.period.date for run in runs])} "
            f"already {'has a run' if len(runs) == 1 else 'have runs'} ({', '.join(sorted(states))}). {way_out}"
        )
        yield PlanIssue("nothing_to_run", "reprocess", text, {"reprocess": reprocess} if reprocess else None)


def warnings(proposal: Proposal) -> Iterator[PlanIssue]:
    request, dag = proposal.request, proposal.dag
    will_run = request.mode != Mode.MARK_SUCCESS
    if dag.is_paused and will_run:
        yield PlanIssue("dag_paused", "dag", f"DAG {dag.dag_id} is paused. No run starts until it is unpaused.")
    if request.mode != Mode.ORDERED:
        if outside := outside_dates(proposal.dates_to_run, dag.start_date, dag.end_date):
            bounds = describe_bounds(request, dag.start_date, dag.end_date)
            text = f"The plan has {proposal.describe(outside)} outside the DAG's own range, which {bounds}."
            yield PlanIssue("outside_dag_dates", proposal.range_field, text)
        if len(proposal.runs) > (RISKY_NATIVE_RUNS if dag.spares_new_backfills else RISKY_WITHOUT_GRACE):
            cause = (
                "may take Airflow over 2 minutes, and then it closes"
                if dag.spares_new_backfills
                else "takes a while, during which Airflow before 3.3 may close"
            )
            verb, fate = ("Creating", "start") if will_run else ("Preparing", "get marked")
            text = (
                f"{verb} {len(proposal.runs):,} runs {cause} the backfill early: the runs still {fate}, but it "
                "can no longer be paused or cancelled."
            )
            yield PlanIssue(
                "early_closing_risk", "mode", text, {"mode": "ordered"} if proposal.can_be_ordered else None
            )
    yield from _misaligned(proposal)
    if request.mode == Mode.NATIVE and (lost := catchup_loss(proposal)):
        yield lost
    overwritten = [run.period.date for run in proposal.reruns() if run.existing_state == SUCCESS]
    if overwritten and not request.selection.tasks:
        text = f"Successful runs will be overwritten on {proposal.describe(overwritten)}."
        yield PlanIssue("overwrites_success", "reprocess", text)
    if will_run:
        yield from _conf_warnings(proposal)
        yield from _side_effects(proposal)


def _side_effects(proposal: Proposal) -> Iterator[PlanIssue]:
    is_partial, triggered = proposal.request.selection.is_partial, wording.names(proposal.downstream_dags)
    source = f"On each date, {wording.names(proposal.emitting_tasks)}" if is_partial else "Each run"
    if triggered:
        yield PlanIssue("triggers_downstream", "dag", f"{source} emits asset events, which can trigger {triggered}.")
    elif is_partial and proposal.emitting_tasks:
        yield PlanIssue("emits_asset_events", "tasks", f"{source} emits asset events. No DAG is scheduled on them.")
    if proposal.reruns() and (triggers := [task.task_id for task in proposal.dag.tasks if task.triggers_a_dag]):
        text = f"Task {wording.names(triggers)} triggers another DAG, and does so again on each date that is re-run."
        yield PlanIssue("triggers_dags", "tasks", text)


def outside_dates(dates: Sequence[datetime], start: datetime | None, end: datetime | None) -> list[datetime]:
    return [date for date in dates if (start and date < start) or (end and date > end)]


def describe_bounds(request: Request, start: datetime | None, end: datetime | None) -> str:
    return " and ".join(f"{verb} {request.show(at)}" for verb, at in (("starts", start), ("ends", end)) if at)


def catchup_loss(proposal: Proposal) -> PlanIssue | None:
    """Warns if catch-up would lose dates to this backfill.

    Catch-up goes on from the newest scheduled or backfilled date, and never looks behind it.
    """
    dag, request = proposal.dag, proposal.request
    first = min(run.period.date for run in proposal.runs)
    if not (dag.catchup and dag.next_date and dag.next_date < first):
        return None
    start = dag.timetable.tick_of(dag.next_date) if dag.timetable else dag.next_date
    text = (
        f"Catch-up has only reached {request.show(dag.next_date)}. This backfill would move it past "
        f"{request.show(first)}, and the dates in between would never run. Start from {request.show(start)}, "
        "or let catch-up get there first."
    )
    return PlanIssue("catchup_loses_dates", "from_date", text, {"from_date": request.show(start)})


def _misaligned(proposal: Proposal) -> Iterator[PlanIssue]:
    request, timetable = proposal.request, proposal.dag.timetable or from_summary(proposal.dag.schedule)
    if request.dates or timetable is None or timetable.cron or proposal.anchor is None:
        return
    every, first = timedelta(seconds=timetable.delta_seconds), min(run.period.date for run in proposal.runs)
    if not (shift := (proposal.anchor - first) % every):
        return
    start = request.first + shift
    text = f"A schedule of every {every} counts from the backfill's start, so these dates fall between the DAG's own."
    if not any(timetable.intervals(start, start, proposal.now)):
        yield PlanIssue("misaligned", "from_date", f"{text} The next of those has not come due yet.")
        return
    offer = {"from_date": request.show(start)} | ({"to_date": request.show(start)} if start > request.last else {})
    yield PlanIssue("misaligned", "from_date", f"{text} Start at {request.show(start)} to match them.", offer)


def schedule_anchor(
    dag: DagFacts,
    existing: Sequence[ExistingRun],
    last: datetime | None = None,
    scheduled_nearby: Callable[[], datetime | None] = lambda: None,
) -> datetime | None:
    """A logical date on a timedelta schedule's own beat, for a range that holds `existing` and ends at `last`.

    A backfill's runs are the weakest evidence, since they count from wherever it started.
    """
    dates = [(run, run.logical_date) for run in existing if run.logical_date]
    # A reprocessing backfill changes a run's type, but not its id.
    if scheduled := [
        date for run, date in dates if run.run_type == "scheduled" or run.run_id.startswith("scheduled__")
    ]:
        return min(scheduled)
    if dag.next_date and last and dag.next_date <= last:
        return dag.next_date
    window = timedelta(seconds=dag.timetable.window_seconds or 0) if dag.timetable else timedelta()
    first_date = dag.start_date and dag.start_date - window
    backfilled = min((date for run, date in dates if run.run_type == "backfill"), default=None)
    return scheduled_nearby() or (first_date if dag.catchup else None) or backfilled or dag.next_date or first_date


def _conf_warnings(proposal: Proposal) -> Iterator[PlanIssue]:
    request, dag = proposal.request, proposal.dag
    if dag.params and (unknown := sorted(request.conf.keys() - dag.params.keys())):
        text = f"The DAG has no param {wording.names(unknown)}. Its params are {wording.names(list(dag.params))}."
        yield PlanIssue("unknown_params", "conf", text)
    if not request.conf or (request.mode == Mode.NATIVE and dag.reprocess_replaces_conf):
        return
    defaults, old = conf.defaults(dag.params), {run.run_id: run.conf for run in proposal.existing}
    wanted = defaults | request.conf
    if kept := [run.period.date for run in proposal.reruns() if defaults | old.get(run.existing_run_id, {}) != wanted]:
        why = (
            "an ordered backfill re-runs by clearing, which cannot change conf"
            if request.mode == Mode.ORDERED
            else f"Airflow {'.'.join(map(str, dag.airflow_version))} ignores a backfill's conf on re-runs"
        )
        yield PlanIssue("conf_ignored", "conf", f"The old conf stays on {proposal.describe(kept)}: {why}.")
