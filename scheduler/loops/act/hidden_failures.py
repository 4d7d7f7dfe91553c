"""Repairs a hidden failure: runs each of its dates again, from the tasks that failed."""

from functools import partial
from typing import Any

from backfills import repairs, wording
from backfills.errors import PlainError
from backfills.models import Backfill, BackfillRun, Finding
from backfills.records import FAILED, SUCCESS, UNFINISHED
from scheduler.airflow import releases
from scheduler.airflow.api import client
from scheduler.airflow.api.client import Call
from scheduler.airflow.api.tasks import Tasks
from scheduler.loops.act import controls, once, room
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
    return f"{sent} The finding resolves when they have ended.{job.idle_note()}" if memory.rerun else sent


def _clear(job: Job, backfill_run: BackfillRun) -> bool:
    """Clears the tasks that Airflow has as failed now. False if the run is no longer the one that we judged."""
    backfill = job.backfill
    run = job.client.run(job.dag_id, backfill_run.dag_run.run_id) if backfill_run.dag_run else None
    if once.clear_has_landed(job, str(run and run.queued_at)):
        return True
    if not (run and run.state == SUCCESS and run.queued_at == backfill_run.queued_at):
        return False
    tasks = Tasks(job.client).task_states([(job.dag_id, run.run_id)]).get((job.dag_id, run.run_id), ())
    if not (chosen := repairs.to_clear([(task.task_id, task.map_index) for task in tasks if task.state == FAILED])):
        return False
    if reason := repairs.why_it_would_not_start(job.action.dag, run.run_id):
        raise PlainError(reason)
    if backfill.is_ordered:
        _wait_for_a_place(job)
    elif controls.holds_runs(controls.current(job)):
        raise PlainError("The backfill is now cancelled or paused, so a cleared run would not start.")
    call = clear_call(backfill, run.run_id, chosen)
    if others := sorted({dag_id for dag_id, _ in job.client.runs_cleared_by(call) - {(job.dag_id, run.run_id)}}):
        raise PlainError(f"Airflow would also clear other runs, of {wording.names(others)}. Clear the tasks there.")
    once.clear(job, run.run_id, str(run.queued_at), partial(job.client.clear_tasks, call))
    return True


def clear_call(backfill: Backfill, run_id: str, task_ids: list[Any]) -> Call:
    """A clear keeps the run's old code unless told otherwise, and the cause has been mended in the new."""
    options = {"run_on_latest_version": True} if runs_on_latest(backfill) else {}
    return client.clear_tasks_call(backfill.dag.name, run_id, {"task_ids": task_ids, **options})


def runs_on_latest(backfill: Backfill) -> bool:
    return releases.numbers(backfill.deployment.airflow_version) >= (3, 1) and backfill.run_on_latest is not False


def _wait_for_a_place(job: Job) -> None:
    """Airflow does not know an ordered backfill's cap or order, so its runs are cleared one after the other."""
    unfinished = [run.run_id for run in job.client.runs(job.dag_id, states=UNFINISHED)]
    if earlier := job.backfill.runs.filter(run_id__in=unfinished).first():
        raise RetryLater(f"Waiting for {job.backfill.dates_of([earlier.ordinal])} to end.{job.idle_note()}")
