"""Runs the failed and cancelled dates of a native backfill, a catch-up or a clear again."""

import json
from datetime import datetime

from backfills import actions, admission, never_rerun, repairs, wording
from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.errors import PlainError
from backfills.models import Backfill, BackfillRun
from backfills.models.action_json import StartFrom, stretch_creation
from backfills.planning.facts import ExistingRun
from backfills.progress import reruns
from backfills.records import FAILED, QUEUED
from scheduler.airflow.api.client import CreateBackfill, NativeBackfill
from scheduler.airflow.api.tasks import Tasks
from scheduler.loops.act import controls, once, rerunning, room
from scheduler.loops.act.job import Job, RetryLater
from scheduler.planner.rivals import find_open_backfill


def retry(job: Job) -> str:
    """Runs the chosen dates again, or all that can be retried."""
    if job.typed_memory.left is None:
        chosen = job.action.typed_arguments.ordinals
        everything = actions.retryable(job.backfill).order_by("ordinal").values_list("ordinal", flat=True)
        job.typed_memory.left = chosen or list(everything)
        job.save()
    return rerun_what_is_left(job)


def rerun_what_is_left(job: Job) -> str:
    """Works through the ordinals that the action's memory has as `left`."""
    asked = job.typed_memory.asked
    if asked is None:
        job.typed_memory.rerun = 0
        job.typed_memory.asked = asked = len(_left(job))
    while _left(job):
        native = controls.current(job) if job.backfill.is_native else None
        may_clear = not (native and controls.holds_runs(native))
        if may_clear and (rival := admission.open_rival(job.action.dag, is_ordered=False)):
            raise RetryLater(rival)
        if job.typed_memory.clearing is not None or may_clear:
            _clear_next(job, may_clear=may_clear)
        elif native and native.is_closed:
            _rerun_next_stretch(job)
        else:
            raise RetryLater("The backfill is paused. Its runs are cleared once it is resumed.")
    done, first = job.typed_memory.rerun, job.typed_memory.first_cleared
    made_room = room.make_room(job, job.backfill, first) if first else ""
    faultless = job.typed_memory.without_failure
    passed = asked - done - faultless
    ending = f" {passed:,} had changed since, and were left alone." if passed else ""
    ending += f" {faultless:,} had no task to start from, and were left alone." if faultless else ""
    ending += rerunning.spared_note(job)
    return f"Sent {wording.count(done, 'run')} to run again.{ending}{made_room}{job.idle_note() if done else ''}"


def _left(job: Job) -> list[int]:
    return job.typed_memory.left or []


def _clear_next(job: Job, *, may_clear: bool) -> None:
    backfill_run = job.backfill.runs.select_related("dag_run").get(ordinal=_left(job)[0])
    date = job.backfill.dates_of([backfill_run.ordinal])
    run = job.client.run(job.dag_id, backfill_run.dag_run.run_id) if backfill_run.dag_run else None
    was_cleared = once.clear_has_landed(job, str(run and run.queued_at))
    if not was_cleared and not may_clear:
        job.typed_memory.clearing = None  # The stretch's dry run shows it if the clear lands after all.
        return
    # With another queued_at it is a later attempt, perhaps another backfill's, that has failed.
    is_native, owner = job.backfill.is_native, backfill_run.dag_run and backfill_run.dag_run.airflow_backfill_id
    is_ours = owner == job.backfill.airflow_id or not is_native
    if not was_cleared and run and is_ours and run.state == FAILED and run.queued_at == backfill_run.queued_at:
        if not is_native and (reason := repairs.why_it_would_not_start(job.action.dag, run.run_id)):
            raise PlainError(reason)
        wish = rerunning.wish_of(job, from_failed=job.action.typed_arguments.start_from == StartFrom.FAILED_TASKS)
        was_cleared = rerunning.clear(job, run, wish, run.run_id, str(run.queued_at))
        job.typed_memory.without_failure += not was_cleared
    if (
        was_cleared
        and run
        and is_native
        and (native := controls.current(job)).is_closed
        and controls.holds_runs(native)
    ):
        # Cancelled just before our clear, which would leave the run queued for ever.
        if (cleared := job.client.run(job.dag_id, run.run_id)) and cleared.state == QUEUED:
            job.client.mark(job.dag_id, run.run_id, FAILED)
        job.save(f"The backfill was cancelled while {date} was being cleared.")
        return
    job.typed_memory.left = _left(job)[1:]
    job.typed_memory.rerun += was_cleared
    if was_cleared and job.typed_memory.first_cleared is None:
        job.typed_memory.first_cleared = backfill_run.ordinal
    job.save(f"Cleared {date}." if was_cleared else f"Left {date} alone.")


def _rerun_next_stretch(job: Job) -> None:
    """A cancelled backfill never starts a cleared run, so each unbroken stretch gets a backfill of its own."""
    stretch = job.typed_memory.stretch
    if stretch is None:
        job.typed_memory.stretch = None  # Stored as null, which lets a person stop it from now on.
    if not (stretch and once.has_sent(job, stretch_creation(*stretch))):
        _wait_for_turn(job)
        if not _choose_stretch(job):
            return
    memory = job.typed_memory
    assert memory.stretch is not None and memory.range is not None
    first, last = memory.stretch
    native = once.create_backfill(job, stretch_creation(first, last), _order(job, *memory.range))
    _require_runs(job, native, first, last)
    step = f"Re-running {job.backfill.dates_of(range(first, last + 1))} in {job.name_of(native)}."
    memory.forget_creation(stretch_creation(first, last))
    memory.left = [ordinal for ordinal in _left(job) if ordinal > last]
    memory.rerun += last - first + 1
    memory.stretch, memory.previous = None, native.airflow_id
    job.save(step)


def _require_runs(job: Job, native: NativeBackfill, first: int, last: int) -> None:
    """A backfill adopted after a lost answer may be an empty one, whose creator died."""
    date = job.backfill.runs.get(ordinal=last).logical_date
    if any(run.queued_at and run.queued_at >= native.created_at for run in job.client.runs(job.dag_id, date, date)):
        return
    name = stretch_creation(first, last)
    if once.has_ended(job, name) or job.time_since(name) > LONGEST_CREATION:
        raise PlainError(f"Airflow created {job.name_of(native)} without its runs. Retry once it has closed.")
    raise RetryLater(f"Waiting for the runs of {job.name_of(native)} to appear.")


def _wait_for_turn(job: Job) -> None:
    if (previous_id := job.typed_memory.previous) is not None:
        previous = job.client.backfill(previous_id)
        if previous.is_closed and previous.is_paused:
            raise PlainError(f"Someone cancelled {job.name_of(previous)}, so the later stretches were not started.")
    if rival := find_open_backfill(job.deployment, job.client, job.dag_id):
        left = wording.count(len(_left(job)), "more date")
        raise RetryLater(
            f"{left.capitalize()} to go. Backfill {rival.number} of {job.dag_id} is still open.{job.idle_note()}"
        )


def _choose_stretch(job: Job) -> bool:
    """The next stretch whose runs are all still failed, if Airflow's dry run of it names just those."""
    first, last = wording.stretches(_left(job))[0]
    backfill_runs = list(
        job.backfill.runs.filter(ordinal__range=(first, last)).select_related("dag_run").order_by("ordinal")
    )
    dates = [backfill_run.logical_date for backfill_run in backfill_runs if backfill_run.logical_date]
    if len(dates) < len(backfill_runs):
        raise PlainError("Partitions of a cancelled backfill cannot be retried here. Start a new backfill for them.")
    failed = {run.logical_date: run for run in job.client.runs(job.dag_id, min(dates), max(dates), states=[FAILED])}
    if changed := {backfill_run.ordinal for backfill_run in backfill_runs if backfill_run.logical_date not in failed}:
        job.typed_memory.left = [ordinal for ordinal in _left(job) if ordinal not in changed]
        job.save(f"Left {job.backfill.dates_of(changed)} alone: no longer failed.")
        return False

    bounds = _ticks(job, backfill_runs)
    listed = [period.date for period in job.client.dry_run(_order(job, *bounds))]
    if listed != sorted(dates):
        raise PlainError(
            f"A backfill of {job.backfill.dates_of(range(first, last + 1))} would now run other dates than those, "
            "so it was not started. Has the DAG's schedule changed?"
        )
    if job.action.typed_arguments.start_from == StartFrom.FAILED_TASKS and not job.typed_memory.accepts_whole_runs:
        job.require_consent(
            "The backfill was cancelled, so its dates can be retried only as whole runs. Start from the first task?",
            code="whole_runs",
        )
        job.typed_memory.accepts_whole_runs = True
    _ask_about_marked_tasks(job, {each.ordinal: failed[each.logical_date] for each in backfill_runs})
    job.typed_memory.stretch, job.typed_memory.range = (first, last), bounds
    return True


def _ask_about_marked_tasks(job: Job, runs: dict[int, ExistingRun]) -> None:
    """A native backfill cannot leave a task out, so it takes a person's word to run a marked one again."""
    marks = never_rerun.marks(job.action.dag, job.backfill, job.action.typed_arguments.overruled)
    keys = {(job.dag_id, run.run_id): ordinal for ordinal, run in runs.items()}
    found = Tasks(job.client).successes(keys, marks) if marks else {}
    done = {keys[key]: reruns.already_done(successes, marks) for key, successes in found.items()}
    if task_ids := sorted({task_id for instances in done.values() for task_id, _ in instances}):
        which = f"{wording.names(task_ids)} on {job.backfill.dates_of([n for n, each in done.items() if each])}"
        job.require_consent(
            "The backfill was cancelled, so only a new one of whole runs can retry its dates. That would run "
            f"{which} again, although it is marked “never re-run” and had succeeded. Go on?",
            code=f"rerun_marked:{min(runs)}",
        )
        job.save(f"With that, “never re-run” is overruled for {which}.")


def _ticks(job: Job, backfill_runs: list[BackfillRun]) -> tuple[str, str]:
    dates = sorted(backfill_run.logical_date for backfill_run in backfill_runs if backfill_run.logical_date)
    return job.action.dag.tick_of(dates[0]).isoformat(), job.action.dag.tick_of(dates[-1]).isoformat()


def _order(job: Job, first: str, last: str) -> CreateBackfill:
    on_latest = job.action.typed_arguments.run_on_latest
    return stretch_order(job.backfill, datetime.fromisoformat(first), datetime.fromisoformat(last), on_latest)


def stretch_order(
    backfill: Backfill, first: datetime, last: datetime, run_on_latest: bool | None = None
) -> CreateBackfill:
    """The request that re-runs a backfill's failed dates from one tick to another, with its own settings."""
    return CreateBackfill(
        dag_id=backfill.dag.name,
        first=first,
        last=last,
        reprocess="failed",
        cap=max(backfill.max_active_runs, 1),
        is_reversed=backfill.is_reversed,
        conf=json.loads(backfill.conf or "null"),
        run_on_latest=run_on_latest,
    )
