"""Has a launch wait for its DAGs: in the queue, or only until Airflow has closed a backfill that has ended."""

from datetime import datetime

from backfills import admission
from backfills.models import Plan
from backfills.models.action import ActionState
from backfills.planning.request import Mode
from scheduler.loops.act.job import Job, RetryLater
from scheduler.planner.rivals import claimed_dates, find_open_backfill


def wait_for_turn(job: Job, plan: Plan) -> None:
    """Returns once the launch may plan again. A queued one then holds its DAG as any other does."""
    action, dates = job.action, _dates_by_dag(plan)
    for dag_id, its_dates in dates.items():
        rival = find_open_backfill(job.deployment, job.client, dag_id, its_dates)
        if rival and rival.is_closing:
            raise RetryLater(f"Backfill {rival.number} of {dag_id} has ended. Waiting for Airflow to close it.")
        if rival and plan.request.queue:
            action.is_queued = True
            raise RetryLater(f"Queued behind backfill {rival.number} of {dag_id}.")
    if not action.is_queued:
        return
    with job.lease.transaction():
        ahead = action.dag.actions.filter(is_queued=True, state=ActionState.WORKING, pk__lt=action.pk).order_by("pk")
        if first := ahead.first():
            raise RetryLater(f"Queued behind the launch of plan {first.plan_id}.")
        is_ordered = plan.request.mode == Mode.ORDERED
        for dag in job.deployment.dags.filter(name__in=dates):
            reason = admission.refusal(dag, is_ordered=is_ordered, dates=dates[dag.name], action=action, advises=False)
            if reason:
                raise RetryLater(f"Queued. {reason}")
        action.is_queued = False
        job.save("The DAG is free.")


def _dates_by_dag(plan: Plan) -> dict[str, list[datetime] | None]:
    """None for a native backfill, which can run beside no other."""
    if plan.request.mode != Mode.ORDERED:
        return {plan.request.dag_id: None}
    runs = {plan.request.dag_id: plan.runs} | {each.dag_id: each.runs for each in plan.reach.members}
    return {dag_id: claimed_dates(plan.request, each) for dag_id, each in runs.items()}
