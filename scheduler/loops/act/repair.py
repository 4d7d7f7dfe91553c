"""Carries out a finding's repair. Each checks its facts in Airflow again before it writes."""

from django.utils import timezone

from backfills import findings, repairs, wording
from backfills.detectors.facts import BlockedFacts, MismatchFacts, OutOfOrderFacts, StrandedFacts
from backfills.detectors.fault import Kind
from backfills.errors import PlainError
from backfills.models import Backfill, Finding, Plan
from backfills.models.action import ActionKind, ActionState
from backfills.planning.facts import Step
from backfills.planning.request import parse_request
from backfills.planning.stored_request import StoredRequest
from backfills.progress.outcomes import Outcome
from backfills.progress.status import Status
from backfills.records import FAILED, QUEUED, SUCCESS
from scheduler import planner
from scheduler.loops.act import controls, hidden_failures, launch, once, rerunning, retry, room
from scheduler.loops.act.job import Job, RetryLater


def repair(job: Job) -> str:
    finding = job.action.finding
    assert finding is not None
    handlers = {
        Kind.STRANDED_RUNS: _stranded,
        Kind.STATE_MISMATCH: _lost_task,
        Kind.OUT_OF_ORDER: _out_of_order,
        Kind.HIDDEN_FAILURE: hidden_failures.repair,
        Kind.BLOCKED: _deadlock,
    }
    return handlers[Kind(finding.kind)](job, finding)


def _stranded(job: Job, finding: Finding) -> str:
    if job.typed_memory.left is None:
        native, ordinals = controls.current(job), set(StrandedFacts.from_stored(job.action.arguments).ordinals)
        if not (native.is_closed and controls.holds_runs(native)):
            raise PlainError("The backfill can start its runs again, so they are not stranded.")
        ours = job.backfill.runs.filter(outcome__in=repairs.STILL_STRANDED).select_related("dag_run")
        backfill_runs = [backfill_run for backfill_run in ours.order_by("ordinal") if backfill_run.ordinal in ordinals]
        for backfill_run in backfill_runs:
            run = backfill_run.dag_run and job.client.run(job.dag_id, backfill_run.dag_run.run_id)
            # With another queued_at, someone else has been at it since the mirror last looked.
            if run and run.state == QUEUED and run.queued_at == backfill_run.queued_at:
                job.before_write()
                if job.client.mark(job.dag_id, run.run_id, FAILED).state != FAILED:
                    raise PlainError(
                        f"Airflow would not fail {run.run_id}, as happens with teardown tasks. "
                        "Delete the stranded runs in Airflow, then backfill their dates."
                    )
        job.typed_memory.left = [backfill_run.ordinal for backfill_run in backfill_runs]
        job.save(f"Marked {wording.count(len(backfill_runs), 'run')} failed.")
    return retry.rerun_what_is_left(job)


def _lost_task(job: Job, finding: Finding) -> str:
    facts = MismatchFacts.from_stored(job.action.arguments)
    task = (job.dag_id, facts.run_id, facts.task_id, facts.map_index, facts.region)
    state, marker = job.client.task_state(*task)
    if job.typed_memory.first_cleared is None and not once.clear_has_landed(job, marker):
        if state not in (FAILED, "upstream_failed"):
            raise PlainError(f"The task is now {state or 'waiting or gone'}, so it was not cleared.")
        holder = repairs.holder_of(finding)
        if holder and controls.holds_runs(job.client.backfill(holder.as_record().airflow_id)):
            raise PlainError(f"Backfill {holder.number} is now cancelled or paused, so the task was not cleared.")
        run = job.client.run(job.dag_id, facts.run_id)
        wish = rerunning.wish_of(job, start=[(facts.task_id, facts.map_index)], try_id=job.client.try_id(*task))
        if not (run and rerunning.clear(job, run, wish, f"task {facts.task_id}", marker)):
            raise PlainError(f"Nothing was cleared.{rerunning.spared_note(job)}")
    cleared = f"Cleared task {facts.task_id} and its downstream.{rerunning.spared_note(job)}"
    if finding.backfill and facts.ordinals:
        job.typed_memory.first_cleared = facts.ordinals[0]
        job.save()
        cleared += room.make_room(job, finding.backfill, facts.ordinals[0])
    return f"{cleared} The finding resolves when it has succeeded.{job.idle_note()}"


def _deadlock(job: Job, finding: Finding) -> str:
    first = min(BlockedFacts.from_stored(job.action.arguments).ordinals)
    if not (made_room := room.make_room(job, job.backfill, first)):
        raise PlainError("The runs no longer wait for each other, so nothing was changed.")
    return f"{job.backfill.dates_of([first])} can start now.{made_room}"


def _out_of_order(job: Job, finding: Finding) -> str:
    rerun = Backfill.objects.get(pk=job.typed_memory.ordered or _start_ordered_rerun(job, finding))
    if rerun.halt_reason:
        raise RetryLater(f"Backfill {rerun.number}, which re-runs the dates, has stopped. Decide on its page.")
    if rerun.is_active:
        raise RetryLater(f"Backfill {rerun.number} is to re-run the dates in order.{job.idle_note(rerun)}")
    if rerun.status != Status.SUCCESS:
        raise PlainError(
            f"Backfill {rerun.number} did not succeed, so the finding stays open. "
            "If a retry there mends that, acknowledge the finding."
        )
    if skipped := list(rerun.runs.filter(outcome=Outcome.SKIPPED).values_list("ordinal", flat=True)):
        raise PlainError(f"{rerun.dates_of(skipped)} could not be re-run in turn, so the finding stays open.")
    if rerun.runs.filter(outcome=Outcome.SUCCESS).exclude(dag_run__state=SUCCESS).exists():
        raise RetryLater("Waiting for the mirror to see the re-runs.")
    with job.lease.transaction():
        findings.note_repaired(finding, job.deployment.airflow_now())
    return f"Backfill {rerun.number} has re-run {wording.count(rerun.total, 'date')} in order."


def _start_ordered_rerun(job: Job, finding: Finding) -> int:
    """Stores the ordered backfill that re-runs the dates, and returns its id."""
    if not job.backfill.is_ordered and controls.current(job).is_paused:
        raise PlainError("The backfill is now paused, so its runs cannot be cleared.")
    typed, now = repairs.ordered_rerun(finding, job.action.typed_arguments), job.deployment.airflow_now()
    request = parse_request(typed, now)
    draft = planner.draft(request, job.deployment, job.client, now)
    if draft.blockers:
        raise PlainError(draft.blockers[0].text)
    if draft.tasks.roles and draft.counts.get(Step.CREATE):
        raise PlainError("Some of its runs have been deleted. Use “Run again” on the backfill instead.")
    first = min(OutOfOrderFacts.from_stored(job.action.arguments).bypassed_ordinals)
    backfill_runs = job.backfill.runs.filter(ordinal__gte=first).order_by("ordinal")
    if [run.period.date for run in draft.runs] != list(backfill_runs.values_list("logical_date", flat=True)):
        raise PlainError("The DAG's schedule now gives other dates than the backfill had, so nothing was re-run.")
    with job.lease.transaction():
        plan = job.deployment.plans.create(
            typed=typed,
            stored_request=StoredRequest.of(request).to_stored(),
            created_by=job.action.created_by,
            created_at=now,
            **Plan.fields_of(draft),
        )
        rerun = launch.store_ordered(job, plan)
        # A plan has one launch. Without this one on record, anyone could launch it again.
        job.deployment.actions.create(
            dag=job.action.dag,
            backfill=rerun,
            plan=plan,
            kind=ActionKind.LAUNCH.value,
            created_by=job.action.created_by,
            state=ActionState.DONE.value,
            message=f"Launched by the repair of finding {finding.pk}.",
            finished_at=timezone.now(),
            due_at=None,
        )
        job.typed_memory.ordered = rerun.pk
        job.save(f"Started backfill {rerun.number}.")
    return rerun.pk
