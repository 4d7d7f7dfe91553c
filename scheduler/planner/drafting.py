"""Gathers from Airflow what the planning rules need. It only reads."""

import math
import re
import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from difflib import get_close_matches
from typing import NamedTuple

from backfills import wording
from backfills.models import Backfill, DagRun, Deployment
from backfills.planning import checks, mode_checks, offers, selection_checks, steps, task_checks
from backfills.planning.checks import Proposal
from backfills.planning.definition import Definition
from backfills.planning.facts import DagFacts, Draft, PlanIssue, Step
from backfills.planning.request import Blocked, Mode, Request
from backfills.planning.selection_checks import TaskEvidence
from backfills.progress import purged
from backfills.progress.forecast import HANDOVER_SECONDS
from backfills.progress.status import Status
from backfills.progress.versions import versions_of
from backfills.progress.wait_evidence import Pool
from scheduler.access import database_of
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.db.causes import DatabaseUnreadable
from scheduler.planner import tasks
from scheduler.planner.periods import DateLister
from scheduler.planner.retries import with_retry
from scheduler.planner.zones import with_inferred_zone, zone_warning


def draft(
    request: Request,
    deployment: Deployment,
    client: Client,
    as_of: datetime,
    say: Callable[[str], None] = lambda text: None,
) -> Draft:
    """Works out a request's runs, blockers and warnings, for its own DAG.

    Periods that end after `as_of` are left out, and `say` is told each stage.
    """
    result, dag, proposal = Draft(warnings=list(checks.list_warnings(request))), None, None
    try:
        say("Reading the DAG")
        dag = dag_facts(deployment, client, request.dag_id)
        marked = tasks.marks_of(deployment, dag.dag_id)
        found = [] if dag.is_stale else list(selection_checks.name_blockers(request, dag, marked))
        chosen = dag.only(request.selection.roles(dag.graph)) if request.selection.is_partial else dag
        found += [*checks.dag_blockers(request, chosen), *mode_checks.dag_blockers(request, chosen)]
        if found := [*found, *open_backfill(deployment, client, dag.dag_id)]:
            raise Blocked(*found)
        dag = with_inferred_zone(request, dag, client, as_of)
        result.dag_zone, result.is_zone_inferred = dag.zone, dag.is_zone_inferred
        # Before the listing, whose blockers it may explain.
        if warning := zone_warning(request, dag, client, as_of):
            result.warnings.insert(0, warning)
        proposal = _propose(DateLister(request, dag, client, as_of, say), deployment, result)
        _check(proposal, deployment, client, result)
    except Blocked as blocked:
        result.blockers = blocked.blockers
    if dag:
        offers.complete_native_offers(result, request, dag, proposal)
    return result


def dag_facts(deployment: Deployment, client: Client, dag_id: str) -> DagFacts:
    # Airflow reads "~" as every DAG, and dots alone would climb out of the path.
    dag = client.dag(dag_id) if re.fullmatch(r"[\w.-]*\w[\w.-]*", dag_id) else None
    if dag is None:
        raise Blocked(_unknown_dag(deployment, client, dag_id))
    if dag.is_stale:
        return dag
    definition = _definition(deployment, dag_id)
    timetable = definition.timetable if definition else None
    return replace(
        dag,
        tasks=client.tasks(dag_id),
        timetable=timetable,
        is_custom_timetable=bool(definition and not timetable),
        zone=definition.zone if definition else None,
        shapes=list(definition.graph.shapes.values()) if definition else (),
    )


def _definition(deployment: Deployment, dag_id: str) -> Definition | None:
    if deployment.is_api_only:
        return None
    try:
        with database_of(deployment) as database, database.snapshot() as airflow:
            return airflow.definition(dag_id)
    except DatabaseUnreadable:
        mirrored = deployment.dags.filter(name=dag_id).exclude(stored_definition={}).first()
        return mirrored.definition if mirrored else None


def _unknown_dag(deployment: Deployment, client: Client, dag_id: str) -> PlanIssue:
    if not client.has_dags():
        return PlanIssue("unknown_dag", "dag", "Airflow's API lists no DAGs: it has none, or its user may see none.")
    known = deployment.dags.filter(is_stale=False).exclude(name=dag_id).values_list("name", flat=True)
    close = get_close_matches(dag_id, list(known), n=1)
    hint = f"Did you mean {close[0]}?" if close else "Check the spelling, and that Airflow has parsed its file."
    return PlanIssue("unknown_dag", "dag", f"Airflow has no DAG {dag_id}. {hint}", {"dag": close[0]} if close else None)


class OpenBackfill(NamedTuple):
    """The backfill that keeps a DAG from having another."""

    number: str
    stored: Backfill | None
    """None until the mirror has met it."""


def find_open_backfill(deployment: Deployment, client: Client, dag_id: str) -> OpenBackfill | None:
    """Finds the DAG's open backfill: Airflow knows of native ones, and we of ordered ones and those closed early."""
    mirrored = deployment.backfills.filter(dag__name=dag_id, removed_at=None)
    ours = (dag := deployment.dags.filter(name=dag_id).first()) and dag.open_backfill()
    if native := next((each for each in client.backfills(dag_id) if not each.is_closed), None):
        stored = mirrored.filter(airflow_id=native.airflow_id).first()
        return OpenBackfill(number=f"#{native.airflow_id}", stored=stored)
    if ours and (ours.is_ordered or ours.completed_at):
        return OpenBackfill(number=ours.number, stored=ours)
    return None


def open_backfill(deployment: Deployment, client: Client, dag_id: str) -> list[PlanIssue]:
    """Returns the blocker for a DAG that has an open backfill, or an empty list."""
    found = find_open_backfill(deployment, client, dag_id)
    if found is None:
        return []
    ours = found.stored
    if ours and ours.total and not ours.remaining:
        way_out = "Its runs have ended, and Airflow closes it within 30 seconds."
    elif ours and ours.status == Status.EMPTY:
        way_out = "It has no runs, and a running scheduler closes it within 3 minutes."
    else:
        way_out = "Wait for it to end" + ("." if ours and ours.completed_at else ", or cancel it.")
    text = f"Backfill {found.number} of {dag_id} is still open, and a DAG can have only one. {way_out}"
    return [PlanIssue("open_backfill", "dag", text, backfill_pk=ours.pk if ours else None)]


def _propose(lister: DateLister, deployment: Deployment, result: Draft) -> Proposal:
    """Lists the dates into `result`, and gathers what the checks need."""
    request, dag, listing = lister.request, lister.dag, lister.listing()
    result.runs = steps.lay_out(listing.periods, listing.existing, request.reprocess, is_reversed=request.is_reversed)
    if request.is_chain and request.reprocess == "completed":
        # A date that is in flight runs again too, since it may have read old data.
        result.runs = [run._replace(step=Step.RERUN) if run.step == Step.SKIP else run for run in result.runs]
    result.range_start, result.range_end = listing.range_start, listing.range_end
    result.reprocess, result.task_count = request.reprocess, len(dag.tasks)
    lister.say(f"Checking {wording.count(len(result.runs), 'date')}")
    return Proposal(
        request=request,
        dag=dag,
        runs=result.runs,
        existing=listing.existing,
        now=lister.now,
        paused_backfill_run_ids=paused_backfill_run_ids(deployment, dag.dag_id),
        schedule=listing.schedule,
        anchor=None if request.dates else lister.anchor(listing.existing),
    )


def _check(proposal: Proposal, deployment: Deployment, client: Client, result: Draft) -> None:
    """Adds the blockers, the warnings and the estimate to `result`."""
    request, dag = proposal.request, proposal.dag
    result.blockers = list(checks.blockers(proposal))
    if result.blockers:
        return
    result.can_be_ordered = offers.can_be_ordered(proposal)
    evidence = tasks.evidence_for(replace(proposal, can_be_ordered=result.can_be_ordered), deployment, client)
    result.tasks, result.task_count = evidence.chosen, len(evidence.to_run)
    # The other checks concern only the tasks that run.
    proposal = replace(evidence.proposal, dag=evidence.proposal.dag.only(evidence.roles))
    try:
        consumers = client.asset_consumers(dag.dag_id)
    except ApiError as error:
        if error.status != 403:
            raise
        text = "The API user may not read assets, so DAGs that this one would trigger are not known."
        result.warnings.append(PlanIssue("downstream_unknown", "dag", text))
    else:
        emitting = {each: dags for each, dags in consumers.items() if not evidence.roles or each in evidence.to_run}
        triggered = sorted(set().union(*emitting.values()))
        proposal = replace(proposal, downstream_dags=triggered, emitting_tasks=sorted(emitting))
    result.blockers = [with_retry(issue, deployment, proposal) for issue in mode_checks.blockers(proposal)]
    result.blockers += selection_checks.blockers(evidence)
    result.warnings += [*selection_checks.warnings(evidence), *checks.warnings(proposal)]
    result.warnings += mode_checks.warnings(proposal)
    if request.mode != Mode.MARK_SUCCESS:
        result.warnings += task_checks.warnings(proposal, _pools(deployment, client))
        result.at_once = _at_once(proposal)
        result.seconds = _estimate(deployment, proposal, evidence)
        _note_code(proposal, result)
        if mirrored := deployment.dags.filter(name=dag.dag_id).first():
            created = [run.period for run in proposal.runs if run.step == Step.CREATE]
            result.warnings += purged.warnings(mirrored, created, proposal.existing, proposal.range_field, request)
    elif dag.past_dependent_tasks and request.reprocess == "none":
        # Airflow insists. The checks have made sure that no failed run is in the range.
        result.reprocess = "failed"


def _note_code(proposal: Proposal, result: Draft) -> None:
    """Says which version of the DAG the re-runs will use, and warns if that is an old one by default."""
    request, dag, rerun_ids = proposal.request, proposal.dag, {run.existing_run_id for run in proposal.reruns()}
    before = {(run.bundle_version, "") for run in proposal.existing if run.run_id in rerun_ids}
    versions, on_latest = versions_of(before, dag.bundle_version, dag.version_number), request.run_on_latest
    # A backfill of Airflow's defaults to the latest, and a clear to the run's own.
    if on_latest is None and (request.mode == Mode.NATIVE or not dag.can_run_on_latest):
        on_latest = True
    result.code = versions.sentence(on_latest)
    if on_latest is None and versions.before and not versions.is_unchanged:
        text = f"Re-runs stay on {versions.before_text} by default, so a fix in {versions.latest_text} would not run."
        offer = {"run_on_latest": "yes"}
        result.warnings.append(PlanIssue("old_code", "run_on_latest", text, offer, label="Use the latest version"))


def _pools(deployment: Deployment, client: Client) -> Mapping[str, Pool] | None:
    """Airflow's pools. Some roles may not read them through the API."""
    if (pools := client.pools()) is None and not deployment.is_api_only:
        with suppress(DatabaseUnreadable), database_of(deployment) as database, database.snapshot() as airflow:
            return airflow.wait_evidence().health(airflow.now()).pools
    return pools


def paused_backfill_run_ids(deployment: Deployment, dag_id: str) -> frozenset[str]:
    paused = deployment.backfills.holding_runs().filter(dag__name=dag_id)
    runs = DagRun.objects.filter(dag__deployment=deployment, dag__name=dag_id, removed_at=None)
    held = runs.filter(airflow_backfill_id__in=paused.values("airflow_id"))
    return frozenset(held.values_list("run_id", flat=True))


def _estimate(deployment: Deployment, proposal: Proposal, evidence: TaskEvidence) -> float | None:
    mirrored = deployment.dags.filter(name=proposal.dag.dag_id).first()
    seconds = mirrored.run_seconds() if mirrored else []
    if evidence.roles:
        seconds = [] if (of_chosen := selection_checks.seconds_per_run(evidence)) is None else [of_chosen]
    if not seconds:
        return None
    return math.ceil(len(proposal.dates_to_run) / _at_once(proposal)) * (statistics.mean(seconds) + HANDOVER_SECONDS)


def _at_once(proposal: Proposal) -> int:
    request, dag = proposal.request, proposal.dag
    cap = 1 if dag.past_dependent_tasks else request.cap
    if request.mode != Mode.ORDERED:
        return cap
    return mode_checks.usable_slots(cap, dag.max_active_runs, use_all_slots=request.use_all_slots)
