"""Gathers from Airflow what planning needs to know of tasks. It only reads."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from backfills import wording
from backfills.models import Deployment, NeverRerun
from backfills.planning import selection
from backfills.planning.checks import Proposal
from backfills.planning.facts import DagFacts, ExistingRun
from backfills.planning.request import Mode
from backfills.planning.selection_checks import TaskEvidence
from backfills.records import SUCCESS, RunKey, Successes, TaskRecord
from scheduler.access import database_of
from scheduler.airflow.api.client import Client, clear_tasks_call
from scheduler.airflow.api.tasks import Tasks
from scheduler.airflow.db.causes import DatabaseUnreadable
from scheduler.airflow.reading import AirflowSnapshot

# A plan examines as many runs as have this many tasks in all.
MOST_TASKS_BY_DATABASE, MOST_TASKS_BY_API = 200_000, 10_000
RUNS_FOR_TIMES = 10


def marks_of(deployment: Deployment, dag_id: str) -> dict[str, str]:
    """The reason of each task that is marked "never re-run"."""
    rows = NeverRerun.objects.filter(dag__deployment=deployment, dag__name=dag_id)
    return dict(rows.values_list("task_id", "reason"))


def evidence_for(proposal: Proposal, deployment: Deployment, client: Client) -> TaskEvidence:
    """It reads no task unless the request has a selection, or re-runs a DAG that has marked ones."""
    request, rerun_ids = proposal.request, {run.existing_run_id for run in proposal.reruns()}
    runs = sorted((run for run in proposal.existing if run.run_id in rerun_ids), key=lambda run: run.run_id)
    roles = {}
    if request.selection.is_partial:
        if runs and not proposal.dag.shapes:
            proposal = replace(proposal, dag=_with_setups(proposal, client, runs[-1]))
        roles = request.selection.roles(proposal.dag.graph)
    known = marks_of(deployment, proposal.dag.dag_id) if request.mode != Mode.MARK_SUCCESS else {}
    marks = {task_id: why for task_id, why in known.items() if not roles or (task_id in roles and roles[task_id].runs)}
    evidence = TaskEvidence(proposal, roles, marks)
    if not (roles or (marks and runs)):
        return evidence
    others = _latest_successes(deployment, proposal.dag.dag_id) if roles else []
    with suppress(DatabaseUnreadable):
        if not (deployment.is_api_only or deployment.lacks_tasks):
            with database_of(deployment) as database, database.snapshot() as airflow:
                evidence = _read(evidence, airflow, _spread(runs, proposal.dag, MOST_TASKS_BY_DATABASE), others)
    if not evidence.tasks:
        evidence = _read(evidence, Tasks(client), _spread(runs, proposal.dag, MOST_TASKS_BY_API), others)
    return replace(evidence, unasked_clears=_trial(evidence, client, runs[-1])) if roles and runs else evidence


def _spread(runs: Sequence[ExistingRun], dag: DagFacts, most_tasks: int) -> Sequence[ExistingRun]:
    return runs[:: max(math.ceil(len(runs) * len(dag.tasks) / most_tasks), 1)]


def _latest_successes(deployment: Deployment, dag_id: str) -> list[str]:
    dag = deployment.dags.filter(name=dag_id).first()
    runs = dag.runs.filter(state=SUCCESS, start_date__isnull=False, removed_at=None) if dag else None
    return (
        list(runs.order_by("-start_date").values_list("run_id", flat=True)[:RUNS_FOR_TIMES]) if runs is not None else []
    )


def _read(
    evidence: TaskEvidence, reader: AirflowSnapshot | Tasks, runs: Sequence[ExistingRun], others: Collection[str]
) -> TaskEvidence:
    dag_id = evidence.proposal.dag.dag_id
    keys = [(dag_id, run.run_id) for run in runs]
    tasks: Mapping[RunKey, Sequence[TaskRecord]] = reader.task_states({*keys, *((dag_id, each) for each in others)})
    successes: Mapping[RunKey, Successes] = reader.successes(keys, list(evidence.marks)) if evidence.marks else {}
    return replace(
        evidence,
        examined=runs,
        tasks={run_id: each for (_, run_id), each in tasks.items()},
        successes={run_id: each for (_, run_id), each in successes.items()},
    )


def _with_setups(proposal: Proposal, client: Client, run: ExistingRun) -> DagFacts:
    """The API does not say which tasks are setups. They are the upstream ones that a dry run brings along."""
    dag, chosen = proposal.dag, proposal.request.selection
    graph, setups = dag.graph, set[str]()
    to_run = {task_id for task_id, role in chosen.roles(graph).items() if role.runs}
    excepted = selection.matching(graph, chosen.exceptions)
    for task_id in to_run:
        if graph.parents(task_id) - to_run and graph.ancestors([task_id]) - to_run - excepted:
            cleared = client.cleared_by(clear_tasks_call(dag.dag_id, run.run_id, [(task_id, -1)], downstream=True))
            setups |= graph.ancestors([task_id]) & {each for each, _ in cleared.get((dag.dag_id, run.run_id), ())}
    shapes = [each._replace(is_setup=each.task_id in setups and not each.is_teardown) for each in graph.shapes.values()]
    return replace(dag, shapes=shapes)


def _trial(evidence: TaskEvidence, client: Client, run: ExistingRun) -> str:
    """Tries the clear on one run, as a dry run. Says what it would take besides, if anything."""
    dag_id = evidence.proposal.dag.dag_id
    cleared = client.cleared_by(clear_tasks_call(dag_id, run.run_id, [(each, -1) for each in evidence.to_run]))
    extra = sorted({task_id for task_id, _ in cleared.pop((dag_id, run.run_id), ())} - set(evidence.to_run))
    if cleared:
        others = wording.names(sorted({other for other, _ in cleared}))
        return f"This Airflow follows ExternalTaskMarker, and would clear runs of {others} too. Leave the marker out."
    return f"This Airflow clears {wording.names(extra)} with the chosen tasks, so it cannot be left out." * bool(extra)
