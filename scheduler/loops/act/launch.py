"""Launches a plan: exactly that plan, or none."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from backfills import actions, wording
from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.errors import PlainError
from backfills.linking.reach import Member, Reach
from backfills.models import Backfill, Plan
from backfills.models.action_json import LAUNCH_CREATION
from backfills.planning.facts import Draft, PlannedRun, Step
from backfills.planning.request import Mode
from scheduler import planner
from scheduler.airflow.api.client import CreateBackfill
from scheduler.loops.act import empty_runs, once, queueing
from scheduler.loops.act.job import Job, NeedsAnswer, RetryLater
from scheduler.loops.act.storing import store_ordered as store_ordered

CREATION = LAUNCH_CREATION
REPLACED = "plan_replaced"
# Warnings that tell of no change in what will run. A plan that an earlier release made lacks them.
NO_NEWS = {"left_out", "history_may_be_purged", "triggers_dags", "old_code"}
NO_NEWS |= {"unknown_rule", "links_unread", "downstream_busy", "beyond_trigger", "trigger_paused"}
NO_NEWS |= {"above_dag_limit", "may_start_schedule"}
# How long the mirror gets to show the runs, once Airflow has finished with the request.
MIRROR_ALLOWANCE = timedelta(minutes=1)


def launch(job: Job) -> str:
    """Starts the plan's backfill, native or ordered."""
    plan = plan_of(job)
    if ending := pass_on(job, plan):
        return ending
    if plan.request.mode == Mode.ORDERED:
        return _launch_ordered(job, plan)
    if not once.has_sent(job, CREATION):
        require_unchanged(job, plan)
    backfill = create_native(job, plan)
    skipped = backfill.total - plan.runs_to_do
    rest = f" It skips {skipped:,} of them." * (skipped > 0)
    return f"Backfill {backfill.number} has the {wording.count(backfill.total, 'date')} that were planned.{rest}"


def pass_on(job: Job, plan: Plan) -> str:
    """Launches the plan that has replaced a queued one, if a person has just agreed to that."""
    if job.typed_memory.consent != REPLACED:
        return ""
    action = actions.launch(plan.replacement, user=job.action.created_by, accepts_risk=True)
    return f"Plan {plan.replacement.pk} is being launched in its place, as action {action.pk}."


def plan_of(job: Job) -> Plan:
    assert job.action.plan is not None
    return job.action.plan


def require_unchanged(job: Job, plan: Plan) -> None:
    """Plan again. If that gives anything else, offer it as a new plan instead of launching."""
    queueing.wait_for_turn(job, plan)
    job.action.message = "Checking that Airflow has not changed since the plan was made."
    job.save()
    request = plan.request
    draft = planner.draft(request, job.deployment, job.client, plan.created_at)
    if any(each.code == "queued" for each in draft.warnings):
        job.action.is_queued = True
        raise RetryLater("Queued again, since another backfill has just begun.")
    seen = {warning.code for warning in plan.warning_remarks} | NO_NEWS
    news = [each.text for each in (*draft.blockers, *(w for w in draft.warnings if w.code not in seen))]
    changes = [] if draft.blockers else list(_changes(plan, draft))
    if not (news := changes + news):
        return
    with job.lease.transaction():
        replacement, _ = Plan.objects.update_or_create(
            replaces=plan,
            defaults={
                "deployment": job.deployment,
                "typed": plan.typed,
                "stored_request": plan.stored_request,
                "created_by": plan.created_by,
                "created_at": plan.created_at,
                **Plan.fields_of(draft),
            },
        )
    if request.queue and not draft.blockers:
        job.action.is_queued = True  # So that it holds nothing up while it asks.
        told = " ".join(filter(None, dict.fromkeys([news[0], replacement.risk])))
        question = f"The DAG is free, but the plan is no longer the same. {told} Launch plan {replacement.pk} instead?"
        raise NeedsAnswer(question, code=REPLACED)
    # A warning can be new because we check more than the release that made the plan did.
    cause = "Airflow has changed" if draft.blockers or changes else "There is a new warning"
    raise PlainError(f"{cause} since this plan was made, so nothing was launched. {news[0]}")


def _changes(plan: Plan, draft: Draft) -> Iterator[str]:
    if draft.tasks.chosen != plan.tasks.chosen:
        yield "The DAG's tasks are different now."
    if _essence(draft.runs) != _essence(plan.runs):
        steps = "mark" if plan.request.mode == Mode.MARK_SUCCESS else "create, re-run"
        yield f"The dates to {steps} or skip are different now."
    reach = Reach.from_stored(draft.stored_reach)
    planned, now = ({member.dag_id: member for member in each.members} for each in (plan.reach, reach))
    for dag_id in sorted(planned.keys() | now.keys()):
        one, other = (members.get(dag_id, Member()) for members in (planned, now))
        if (_essence(one.runs), one.tasks.chosen) != (_essence(other.runs), other.tasks.chosen):
            yield f"What is to run in {dag_id} is different now."
    if plan.reach.feeds != reach.feeds:
        yield "The links between its DAGs are different now."


def _essence(runs: list[PlannedRun]) -> list[object]:
    return [(run.period, run.step, run.only) for run in runs]


def native_order(plan: Plan) -> CreateBackfill:
    """The request that creates a plan's native backfill."""
    request = plan.request
    assert plan.range_end is not None
    return CreateBackfill(
        dag_id=request.dag_id,
        first=plan.range_start or request.first,
        last=plan.range_end,
        reprocess=plan.reprocess,
        cap=request.cap,
        is_reversed=request.is_reversed,
        conf=request.conf,
        run_on_latest=request.run_on_latest,
        zone=plan.zone if plan.range_start else UTC,
    )


def create_native(job: Job, plan: Plan) -> Backfill:
    """Creates a plan's native backfill. Returns only once the mirror has it, with the runs of the plan."""
    native = once.create_backfill(job, CREATION, native_order(plan))
    backfill = job.mirrored(native)
    if backfill and job.action.backfill is None:
        job.action.backfill = backfill
        job.save()
    unread = f" They cannot be read: {backfill.read_error}" if backfill and backfill.read_error else ""
    waiting = RetryLater(f"Waiting for the runs of {job.name_of(native)} to appear.{unread}")
    if backfill is None or backfill.read_due or job.deployment.is_stale:
        job.reset_clock("a difference")
        raise waiting
    if not (difference := _difference(plan, backfill)):
        return backfill
    # On SQLite the runs appear one by one, so a difference counts only once no more can come.
    patience = MIRROR_ALLOWANCE if once.has_ended(job, CREATION) else LONGEST_CREATION
    if backfill.total < len(plan.rows) and job.time_since("a difference") < patience:
        raise waiting
    raise PlainError(f"Airflow created {job.name_of(native)}, but {difference}. Look at it before going on.")


def _difference(plan: Plan, backfill: Backfill) -> str:
    planned = [(run.period.identity, run.step == Step.SKIP) for run in plan.runs]
    rows = backfill.runs.order_by("ordinal").values_list("partition_key", "logical_date", "skip_reason")
    made = [(key or date, bool(reason)) for key, date, reason in rows]
    # Skipped dates that the plan could not know of do no harm.
    unplanned = {date for date, skipped in made if not skipped} ^ {date for date, skipped in planned if not skipped}
    if not unplanned:
        return ""
    names = sorted(wording.moment(each) if isinstance(each, datetime) else str(each) for each in unplanned)
    return f"it differs from the plan on {wording.count(len(names), 'date')}: {wording.names(names, 3)}"


def _launch_ordered(job: Job, plan: Plan) -> str:
    if job.action.backfill is None:
        if not empty_runs.has_begun(job):
            require_unchanged(job, plan)
        empty_runs.make(job, plan)
        with job.lease.transaction():
            job.action.backfill = store_ordered(job, plan)
            job.action.store()
    if chain := job.backfill.chain:
        runs = wording.count(plan.runs_in_all, "run")
        return f"Chain {chain.pk} is releasing {runs} of {wording.count(len(chain.members), 'DAG')}."
    return f"Backfill {job.backfill.number} is releasing {wording.count(plan.runs_to_do, 'run')}."
