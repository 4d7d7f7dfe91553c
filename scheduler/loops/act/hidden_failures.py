"""Repairs a hidden failure: runs each of its dates again, from the tasks that failed."""

from backfills import repairs, wording
from backfills.errors import PlainError
from backfills.models import Backfill, BackfillRun, Finding
from backfills.models.action_json import RerunOptions
from backfills.records import SUCCESS, UNFINISHED
from scheduler.loops.act import controls, once, rerunning, room
from scheduler.loops.act.job import Job, RetryLater


def repair(job: Job, finding: Finding) -> str:
    memory, backfill = job.typed_memory, job.backfill
    if memory.left is None:
        memory.left = list(repairs.hidden_failures(finding))
        memory.asked = len(memory.left)
        job.save()
    while left := job.typed_memory.left:
        was_cleared = _clear(job, backfill.runs.select_related("dag_run").get(ordinal=left[0]))
        memory = job.typed_memory
        memory.left, memory.rerun = left[1:], memory.rerun + was_cleared
        memory.first_cleared = memory.first_cleared or left[0] * was_cleared
        job.save(f"{'Cleared' if was_cleared else 'Left alone'}: {backfill.dates_of(left[:1])}.")
    memory = job.typed_memory
    made_room = room.make_room(job, backfill, memory.first_cleared) if memory.first_cleared else ""
    passed = (memory.asked or 0) - memory.rerun
    ending = f" {passed:,} had changed since, and were left alone." if passed else ""
    sent = f"Sent {wording.count(memory.rerun, 'run')} to run again from the failed tasks.{ending}{made_room}"
    sent += rerunning.spared_note(job)
    return f"{sent} The finding resolves when they have ended.{job.idle_note()}" if memory.rerun else sent


def _clear(job: Job, backfill_run: BackfillRun) -> bool:
    """Clears the tasks that Airflow has as failed now. False if the run is no longer the one that we judged."""
    backfill = job.backfill
    run = job.client.run(job.dag_id, backfill_run.dag_run.run_id) if backfill_run.dag_run else None
    if once.clear_has_landed(job, str(run and run.queued_at)):
        return True
    if not (run and run.state == SUCCESS and run.queued_at == backfill_run.queued_at):
        return False
    if reason := repairs.why_it_would_not_start(job.action.dag, run.run_id):
        raise PlainError(reason)
    if backfill.is_ordered:
        _wait_for_a_place(job)
    elif backfill.is_native and controls.holds_runs(controls.current(job)):
        raise PlainError("The backfill is now cancelled or paused, so a cleared run would not start.")
    on_latest = runs_on_latest(backfill, job.action.typed_arguments)
    wish = rerunning.wish_of(job, from_failed=True, run_on_latest=on_latest)
    return rerunning.clear(job, run, wish, run.run_id, str(run.queued_at))


def runs_on_latest(backfill: Backfill, options: RerunOptions) -> bool | None:
    """A clear keeps the run's old code unless told otherwise, and the cause has been mended in the new."""
    if options.run_on_latest is None and backfill.deployment.can_choose_version:
        return backfill.run_on_latest is not False
    return options.run_on_latest


def _wait_for_a_place(job: Job) -> None:
    """Airflow does not know an ordered backfill's cap or order, so its runs are cleared one after the other."""
    unfinished = [run.run_id for run in job.client.runs(job.dag_id, states=UNFINISHED)]
    if earlier := job.backfill.runs.filter(run_id__in=unfinished).first():
        raise RetryLater(f"Waiting for {job.backfill.dates_of([earlier.ordinal])} to end.{job.idle_note()}")
