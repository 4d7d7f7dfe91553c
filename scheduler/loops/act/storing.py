"""Stores a launched plan as an ordered backfill, or as a chain of them, for the release loop to take up."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from django.utils import timezone

from backfills import admission
from backfills.errors import PlainError
from backfills.linking import waves
from backfills.models import Backfill, BackfillRun, Chain, Dag, Need, Plan
from backfills.planning.facts import PlannedRun, Step
from backfills.planning.request import Request
from backfills.planning.selection import ChosenTasks
from backfills.progress.outcomes import Outcome
from backfills.progress.summary import Summary
from backfills.storage import bulk
from scheduler.loops.act import empty_runs
from scheduler.loops.act.job import Job


def store_ordered(job: Job, plan: Plan) -> Backfill:
    """Returns the backfill of the plan's own DAG. The caller holds a transaction."""
    now, root, reach = job.deployment.airflow_now(), job.dag_id, plan.reach
    members = {each.dag_id: each for each in reach.members}
    for_members = replace(
        plan.request, reprocess="completed", conf={}, is_member=True, pace=plan.request.pace.of_a_reader
    )
    stored = {}
    for dag_id in reach.order or [root]:
        if dag_id == root:
            stored[dag_id] = _store(job, job.action.dag, plan.request, plan.runs, plan.tasks, now)
            continue
        dag = job.deployment.dags.get(name=dag_id)
        stored[dag_id] = _store(job, dag, for_members, members[dag_id].runs, members[dag_id].tasks, now)
    if plan.estimate:
        stored[root].useful_cap = plan.estimate.useful_cap
        stored[root].save(update_fields=["useful_cap"])
    if reach.order:
        _chain(plan, stored, stored[root])
    for backfill in stored.values():
        Summary(backfill).save(now)
    return stored[root]


def _store(
    job: Job, dag: Dag, request: Request, runs: Sequence[PlannedRun], tasks: ChosenTasks, now: datetime
) -> Backfill:
    dates, to_run = [run.period.date for run in runs], [run.period.date for run in runs if run.step != Step.SKIP]
    # The root's own action has kept others off its DAG, and Airflow has been asked about native backfills.
    if request.is_member:
        reason = admission.refusal(dag, is_ordered=True, dates=to_run)
    else:
        reason = admission.open_rival(dag, is_ordered=False) and admission.open_rival(
            dag, is_ordered=True, dates=to_run
        )
    if reason:
        raise PlainError(f"{dag.name} has become busy, so nothing was launched. {reason}")
    backfill = Backfill.objects.create(
        deployment=job.deployment,
        dag=dag,
        is_ordered=True,
        from_date=min(dates),
        to_date=max(dates),
        max_active_runs=request.cap,
        reprocess=request.reprocess,
        conf=json.dumps(request.conf),
        stop_after_failures=request.failure_limit,
        use_all_slots=request.use_all_slots,
        run_on_latest=request.run_on_latest,
        task_ids=tasks.chosen or None,
        stored_pace=request.pace.to_stored(),
        created_by=job.action.created_by,
        created_at=now,
        read_due=False,
        due_at=timezone.now(),
    )
    backfill_runs = []
    for ordinal, run in enumerate(runs, start=1):
        is_rerun = run.step == Step.RERUN
        backfill_run = BackfillRun(
            backfill=backfill,
            ordinal=ordinal,
            logical_date=run.period.date,
            interval_end=run.period.interval_end,
            skip_reason=run.skip_reason,
            is_rerun=is_rerun,
            run_id=run.existing_run_id if is_rerun else backfill.run_id_for(run.period.date),
        )
        if run.only:
            backfill_run.note_rerun(only=run.only)
        elif backfill.task_ids and run.step == Step.CREATE:
            assert job.action.plan is not None
            backfill_run.is_rerun, backfill_run.run_id = True, empty_runs.run_id_for(job.action.plan, run.period)
            backfill_run.note_rerun(is_empty=True)
        backfill_run.observe(Outcome.SKIPPED if run.step == Step.SKIP else Outcome.WAITING, None, now)
        backfill_runs.append(backfill_run)
    BackfillRun.objects.bulk_create(backfill_runs, batch_size=1000)
    return backfill


def _chain(plan: Plan, stored: dict[str, Backfill], root: Backfill) -> None:
    triggers = [each.to_stored() for each in plan.reach.triggered]
    chain = Chain.objects.create(deployment=root.deployment, root=root, stored_triggers=triggers)
    pks = {
        dag_id: dict(bulk.select(backfill.runs.filter(outcome=Outcome.WAITING), "logical_date", "pk"))
        for dag_id, backfill in stored.items()
    }
    needs = waves.needs_of(plan.reach.feeds, {dag_id: list(dates) for dag_id, dates in pks.items()})
    rows = [(pks[dag_id][date], pks[other][at]) for (dag_id, date), inputs in needs.items() for other, at in inputs]
    bulk.insert(Need, ("waiter", "input"), rows)
    fed = {dag_id for dag_id, _ in needs}
    for dag_id, backfill in stored.items():
        backfill.chain, backfill.is_fed = chain, dag_id in fed
        backfill.save(update_fields=["chain", "is_fed"])
