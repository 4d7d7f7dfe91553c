"""Gathers what a plan's estimate needs: the times of past tasks and runs, and the pace of earlier backfills."""

from collections.abc import Iterator, Mapping, Sequence

from backfills.errors import PlainError
from backfills.models import Dag, Deployment
from backfills.pacing import estimate
from backfills.pacing.estimate import EarlierPace, Estimate, Workload
from backfills.planning.checks import Proposal
from backfills.planning.mode_checks import usable_slots
from backfills.planning.request import Mode
from backfills.planning.selection_checks import TaskEvidence
from backfills.progress import forecast
from backfills.progress.outcomes import Outcome
from backfills.progress.wait_evidence import Pool
from backfills.records import Origin, TaskRecord
from scheduler.planner.tasks import latest_successes
from scheduler.run_history import history_of

BACKFILLS_COMPARED = 5
# Fewer runs than this say more of how a backfill starts than of its pace.
FEWEST_RUNS = 20


def estimate_for(
    deployment: Deployment, proposal: Proposal, evidence: TaskEvidence, pools: Mapping[str, Pool] | None
) -> Estimate | None:
    """None if a chosen task, or with no selection the DAG, has never succeeded."""
    request, dag = proposal.request, proposal.dag
    mirrored = deployment.dags.filter(name=dag.dag_id).first()
    to_run = set(evidence.to_run) - set(evidence.always_spared)
    past = list(evidence.tasks.values()) if evidence.roles else _past_tasks(deployment, dag.dag_id)
    costs = {task_id: cost for task_id, cost in estimate.costs_of(past).items() if task_id in to_run}
    if evidence.roles and costs.keys() != to_run:
        return None
    is_ordered, most = request.mode == Mode.ORDERED, dag.max_active_runs
    load = Workload(
        dag=dag,
        dates=len(proposal.dates_to_run),
        costs=costs,
        run_seconds=mirrored.run_seconds() if mirrored else [],
        pools=pools or {},
        most_at_once=usable_slots(most, most, use_all_slots=request.use_all_slots) if is_ordered and most > 0 else None,
        earlier=list(_earlier(mirrored)) if mirrored and not evidence.roles else (),
        yields=request.pace.yield_to_schedule,
    )
    return estimate.estimate_of(load, request.cap)


def _past_tasks(deployment: Deployment, dag_id: str) -> list[Sequence[TaskRecord]]:
    """Empty where they cannot be read, since whole runs then do for the estimate."""
    if not (run_ids := latest_successes(deployment, dag_id)):
        return []
    try:
        with history_of(deployment) as history:
            return list(history.tasks(dag_id, run_ids).values())
    except PlainError:
        return []


def _earlier(dag: Dag) -> Iterator[EarlierPace]:
    """Native ones only: the pace of an ordered one may have been our own doing."""
    backfills = dag.backfills.of_origin(Origin.NATIVE).filter(completed_at__isnull=False, max_active_runs__gt=1)
    for backfill in backfills.order_by("-created_at")[:BACKFILLS_COMPARED]:
        rows = backfill.runs.filter(outcome=Outcome.SUCCESS).order_by("ordinal").values_list("start_date", "end_date")
        spans = [(start, end) for start, end in rows[:1000] if start and end]
        if len(spans) >= FEWEST_RUNS:
            cap = min(backfill.max_active_runs, len(spans))
            yield EarlierPace(backfill.number, cap, forecast.busy_seconds(spans) / len(spans))
