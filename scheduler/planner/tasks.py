"""Gathers from Airflow what planning needs to know of tasks. It only reads."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from backfills import wording
from backfills.models import Deployment, NeverRerun
from backfills.planning.checks import Proposal
from backfills.planning.facts import DagFacts, ExistingRun
from backfills.planning.request import Mode
from backfills.planning.selection import Role
from backfills.planning.selection_checks import TaskEvidence
from backfills.records import SUCCESS, RunKey, Successes, TaskRecord
from scheduler.access import database_of
from scheduler.airflow.api import setups
from scheduler.airflow.api.calls import clear_tasks_call
from scheduler.airflow.api.client import Client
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
    request, runs = proposal.request, sorted(proposal.existing_to_rerun, key=lambda run: run.run_id)
    roles: dict[str, Role] = {}
    if request.selection.is_partial:
        proposal = replace(proposal, dag=setups.with_setups(client, proposal.dag))
        roles = request.selection.roles(proposal.dag.graph)
    evidence = TaskEvidence(proposal, roles, {})
    if roles and runs:
        evidence = _tried(evidence, client, runs[-1])
    # Read anew, since a task may have been marked in the minutes that listing the dates can take.
    known = marks_of(deployment, proposal.dag.dag_id) if request.mode != Mode.MARK_SUCCESS else {}
    marks = {task_id: why for task_id, why in known.items() if task_id in evidence.to_run}
    evidence = replace(evidence, marks=marks)
    if not (roles or (marks and runs)):
        return evidence
    others = latest_successes(deployment, proposal.dag.dag_id) if roles else []
    with suppress(DatabaseUnreadable):
        if not (deployment.is_api_only or deployment.lacks_tasks):
            with database_of(deployment) as database, database.snapshot() as airflow:
                evidence = _read(evidence, airflow, _spread(runs, proposal.dag, MOST_TASKS_BY_DATABASE), others)
    if not evidence.tasks:
        evidence = _read(evidence, Tasks(client), _spread(runs, proposal.dag, MOST_TASKS_BY_API), others)
    return evidence


def _spread(runs: Sequence[ExistingRun], dag: DagFacts, most_tasks: int) -> Sequence[ExistingRun]:
    return runs[:: max(math.ceil(len(runs) * len(dag.tasks) / most_tasks), 1)]


def latest_successes(deployment: Deployment, dag_id: str) -> list[str]:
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


def _tried(evidence: TaskEvidence, client: Client, run: ExistingRun) -> TaskEvidence:
    """Tries the clear on one run, as a dry run. That shows the setups, which the API does not list."""
    dag = evidence.proposal.dag
    named = setups.to_name(dag, [(each, -1) for each in evidence.to_run])
    cleared = client.cleared_by(clear_tasks_call(dag.dag_id, run.run_id, named))
    brought = {each for each, _ in cleared.pop((dag.dag_id, run.run_id), ())} & evidence.roles.keys() - {
        *evidence.to_run
    }
    if cleared:
        others = wording.names(sorted({other for other, _ in cleared}))
        text = f"This Airflow follows ExternalTaskMarker, and would clear runs of {others} too. Leave the marker out."
        return replace(evidence, unasked_clears=text)
    if excepted := sorted(each for each in brought if evidence.roles[each] == Role.EXCEPTED):
        text = f"Airflow clears setups and teardowns with their tasks, so {wording.names(excepted)} cannot be left out."
        return replace(evidence, unasked_clears=text)
    roles = {each: Role.TEARDOWN if dag.graph[each].is_teardown else Role.SETUP for each in brought}
    proposal = replace(evidence.proposal, dag=dag.with_setups({each for each in roles if roles[each] == Role.SETUP}))
    return replace(evidence, proposal=proposal, roles={**evidence.roles, **roles})
