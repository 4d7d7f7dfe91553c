"""Gathers from Airflow what the planning rules need. It only reads."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from difflib import get_close_matches

from backfills import wording
from backfills.models import DagRun, Deployment
from backfills.planning import checks, mode_checks, offers, pace_checks, selection_checks, steps, task_checks
from backfills.planning.checks import Proposal
from backfills.planning.definition import Definition
from backfills.planning.facts import DagFacts, Draft, PlanIssue, Step
from backfills.planning.request import Blocked, Mode, Request
from backfills.progress import purged
from backfills.progress.versions import versions_of
from backfills.progress.wait_evidence import Pool
from scheduler.access import database_of
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.db.causes import DatabaseUnreadable
from scheduler.planner import estimating, rivals, tasks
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
        rival = rivals.find_open_backfill(deployment, client, dag.dag_id)
        # Whether it can run beside ordered ones depends on its dates.
        depends_on_dates = rival and rival.stored and rival.stored.is_ordered and request.mode == Mode.ORDERED
        if found := [*found, *(() if depends_on_dates else rivals.blockers(request, rival))]:
            raise Blocked(*found)
        dag = with_inferred_zone(request, dag, client, as_of)
        result.dag_zone, result.is_zone_inferred = dag.zone, dag.is_zone_inferred
        # Before the listing, whose blockers it may explain.
        if warning := zone_warning(request, dag, client, as_of):
            result.warnings.insert(0, warning)
        proposal = _propose(DateLister(request, dag, client, as_of, say), deployment, result)
        if depends_on_dates:
            rival = rivals.find_open_backfill(
                deployment, client, dag.dag_id, rivals.claimed_dates(request, proposal.runs)
            )
            if found := rivals.blockers(request, rival):
                raise Blocked(*found)
        result.warnings += rivals.warnings(request, rival)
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


def _propose(lister: DateLister, deployment: Deployment, result: Draft) -> Proposal:
    """Lists the dates into `result`, and gathers what the checks need."""
    request, dag, listing = lister.request, lister.dag, lister.listing()
    existing = (
        rivals.once_they_have_run(deployment, dag.dag_id, listing.existing) if request.queue else listing.existing
    )
    result.runs = steps.lay_out(listing.periods, existing, request.reprocess, is_reversed=request.is_reversed)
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
        pools = _pools(deployment, client)
        result.warnings += task_checks.warnings(proposal, pools)
        estimate = estimating.estimate_for(deployment, proposal, evidence, pools)
        result.seconds, result.stored_estimate = (estimate.likely, estimate.to_stored()) if estimate else (None, {})
        result.blockers += pace_checks.blockers(proposal, estimate)
        result.warnings += pace_checks.warnings(proposal)
        result.besides = pace_checks.besides(proposal)
        _note_code(proposal, result)
        if mirrored := deployment.dags.filter(name=dag.dag_id).first():
            created = [run.period for run in proposal.runs if run.step == Step.CREATE]
            result.warnings += purged.warnings(mirrored, created, proposal.existing, proposal.range_field, request)
    elif dag.past_dependent_tasks and request.reprocess == "none":
        # Airflow insists. The checks have made sure that no failed run is in the range.
        result.reprocess = "failed"


def _note_code(proposal: Proposal, result: Draft) -> None:
    """Says which version of the DAG the re-runs will use, and warns if that is an old one by default."""
    request, dag = proposal.request, proposal.dag
    before = {(run.bundle_version, "") for run in proposal.existing_to_rerun}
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
