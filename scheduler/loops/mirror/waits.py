"""Works out, in each cycle, what every unfinished backfill is waiting for, and whether that needs a person."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from django.db.models import F

from backfills import findings
from backfills.date_names import DateNames
from backfills.detectors import blocked
from backfills.detectors.facts import BlockedFacts
from backfills.detectors.fault import Fault, Kind
from backfills.models import Backfill, BackfillRun, DagRun, Deployment, Finding
from backfills.planning.definition import Definition
from backfills.progress import waiting
from backfills.progress.outcomes import LOST, Outcome
from backfills.progress.reasons import Reason
from backfills.progress.status import ACTIVE, MOVING
from backfills.progress.stored_evidence import stored_evidence_of
from backfills.progress.wait_evidence import (
    MOST_UPSTREAM_RUNS,
    AirflowHealth,
    Predecessor,
    WaitEvidence,
    pauses_for_failures,
)
from backfills.records import EventKind, EventRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among, AmongPairs
from scheduler.access import client_of
from scheduler.airflow import releases
from scheduler.airflow.gathering import MOST_RUNS_EXAMINED, Gatherer, Running
from scheduler.airflow.reading import Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.wait_inquiries import WaitInquiries


def explain_waits(deployment: Deployment, lease: Lease, database: Reader) -> bool:
    """Store what each unfinished backfill is waiting for. True if any of them can move by itself."""
    active = list(deployment.backfills.filter(status__in=ACTIVE, read_error="").select_related("dag", "deployment"))
    if not active:
        return False
    running, inquiries = _running_ordinals(active), WaitInquiries(deployment, active)
    on_record = {each.backfill_id: each for each in deployment.findings.unresolved().filter(kind=Kind.BLOCKED)}
    paused_at = _pauses_for_failures(deployment, {each.dag.name for each in active if each.dag.is_paused})
    evidence: dict[Backfill, WaitEvidence] = {}
    with database.snapshot() as airflow:
        now, reader = airflow.now(), airflow.wait_evidence()
        health = reader.health(now) if any(each.status in MOVING for each in active) else AirflowHealth()
        health = releases.as_it_schedules(health, deployment.airflow_version)
        moving = [each for each in active if each.status in MOVING]
        runs = {(each.dag.name, run.run_id) for each in moving for run in running[each.pk][:MOST_RUNS_EXAMINED]}
        reader.expect({each.dag.name for each in active}, runs)
        dates = _date_names([each for each in active if running[each.pk]], running)
        strangers: dict[Backfill, set[str]] = {}

        def examine(backfill: Backfill) -> None:
            ours, finding = running[backfill.pk], on_record.get(backfill.pk)
            known = replace(
                stored_evidence_of(backfill, [each.ordinal for each in ours], now, dates.get(backfill.pk)),
                machinery=health,
                definition=backfill.dag.definition,
                dag_limit_held_by=_others_at_the_dags_limit(backfill, len(ours)),
                paused_for_failures_at=paused_at.get(backfill.dag.name),
                blocked_by=BlockedFacts.from_stored(finding.facts).cause if finding else "",
                lacks_tasks=deployment.lacks_tasks,
                lacks_log=deployment.is_log_forbidden,
            )
            strangers[backfill] = reader.examined_at(backfill.dag.name).keys() - {each.run_id for each in ours}
            lookups = partial(_place, backfill), partial(_definition, deployment)
            gatherer = Gatherer(
                reader, now, *lookups, *inquiries.answers(backfill), unreleased=partial(_unreleased, deployment)
            )
            evidence[backfill] = _named(backfill, gatherer.gather(known, ours, with_tasks=backfill.status in MOVING))

        for each in active:
            setbacks.succeeds(deployment, setbacks.Part.TASKS, each.dag.name, partial(examine, each))
    behind = _behind(strangers)
    evidence = {each: replace(found, is_behind=each.pk in behind) for each, found in evidence.items()}
    reasons = {each: waiting.reason_of(found, now) for each, found in evidence.items()}
    if healthy := _healthy_after_all(deployment, reasons.values()):
        evidence = {
            each: replace(found, machinery=replace(health, healthy=healthy)) for each, found in evidence.items()
        }
        reasons = {each: waiting.reason_of(found, now) for each, found in evidence.items()}
    # A sentence must fit the counts beside it. Where the runs have moved on, summing them up writes the next one.
    in_step = [each for each in reasons if len(evidence[each].running) == each.counts.get(Outcome.RUNNING, 0)]
    waits = {each: _stored(reasons[each], each, now) for each in in_step}
    reworded = [each for each in in_step if waits[each] != each.stored_wait]
    # A finding on some run's tasks cannot be judged while no task can be read.
    unjudged = {pk for pk, finding in on_record.items() if deployment.lacks_tasks and finding.flagged_ordinals}
    judged = [each for each in in_step if not evidence[each].is_behind and each.pk not in unjudged]
    faults = {each: _verdict(reasons[each], waits[each], evidence[each], now) for each in judged}
    news = {each: fault for each, fault in faults.items() if fault != _fault_of(on_record.get(each.pk))}
    questions = inquiries.questions({each: (evidence[each], running[each.pk]) for each in in_step}, now)
    if reworded or news or questions:
        with lease.transaction():
            for backfill in reworded:
                as_seen = Backfill.objects.filter(pk=backfill.pk, status=backfill.status, moved_at=backfill.moved_at)
                as_seen.update(stored_wait=waits[backfill], revision=F("revision") + 1)
            changed = [each.pk for each, fault in news.items() if findings.review_block(each, fault, now)]
            inquiries.ask(questions)
            deployment.mark_backfills_changed(changed)
            deployment.mark_changed()
    return any(each.status in MOVING and not reason.is_blocked for each, reason in reasons.items())


def _healthy_after_all(deployment: Deployment, reasons: Collection[Reason]) -> set[str]:
    """The components that are silent by the database, and that Airflow's API still calls healthy."""
    silent = {each.cause.removeprefix("no_") for each in reasons} & {"scheduler", "triggerer"}
    if not (silent and deployment.api_url) or deployment.is_api_only:
        return set()
    with client_of(deployment) as client:
        return client.healthy_components()


def _fault_of(finding: Finding | None) -> Fault | None:
    return finding.as_fault() if finding else None


def _running_ordinals(backfills: list[Backfill]) -> dict[int, list[Running]]:
    rows = BackfillRun.objects.filter(Among("backfill", [each.pk for each in backfills]), outcome=Outcome.RUNNING)
    found = defaultdict(list)
    for pk, ordinal, date, own_id, mirrored_id, started_at in sorted(
        bulk.select(rows, "backfill", "ordinal", "logical_date", "run_id", "dag_run__run_id", "start_date")
    ):
        found[pk].append(Running(ordinal, date, own_id or mirrored_id or "", started_at))
    return found


def _pauses_for_failures(deployment: Deployment, dag_ids: Collection[str]) -> dict[str, datetime]:
    toggles = deployment.events.filter(Among("dag_id", dag_ids), kind__in=[EventKind.DAG_PAUSED, EventKind.DAG_RESUMED])
    return pauses_for_failures(map(EventRecord._make, bulk.select(toggles.filter(run_id=""), *EventRecord._fields)))


def _date_names(backfills: list[Backfill], running: dict[int, list[Running]]) -> dict[int, DateNames]:
    wanted = {
        (each.pk, ordinal)
        for each in backfills
        for ordinal in (1, 2, each.total, *(run.ordinal for run in running[each.pk]))
    }
    rows = BackfillRun.objects.filter(AmongPairs(("backfill", "ordinal"), wanted))
    dates: dict[int, dict[int, datetime | str]] = defaultdict(dict)
    for pk, ordinal, key, date in bulk.select(rows, "backfill", "ordinal", "partition_key", "logical_date"):
        dates[pk][ordinal] = key or date or ""
    return {each.pk: DateNames(dates[each.pk], each.dag.zone) for each in backfills}


def _others_at_the_dags_limit(backfill: Backfill, running: int) -> int:
    if not backfill.shares_dag_limit:
        return 0
    sharing = backfill.dag.runs.filter(state="running", airflow_backfill_id=None, removed_at=None)
    others = sharing.exclude(places__backfill=backfill).count()
    return others if others + running >= (backfill.dag.max_active_runs or 1) else 0


def _place(backfill: Backfill, before: Predecessor) -> Predecessor:
    ours = backfill.runs.exclude(outcome__in=[Outcome.SKIPPED, *LOST])
    found = ours.filter(dag_run__dag=backfill.dag, dag_run__run_id=before.run_id, dag_run__removed_at=None).first()
    if found is None:
        return before
    # Airflow does not know of an ordered retry until it is released.
    return before._replace(ordinal=found.ordinal, is_unreleased=found.outcome == Outcome.WAITING)


def _definition(deployment: Deployment, dag_id: str) -> Definition:
    dag = deployment.dags.filter(name=dag_id).first()
    return dag.definition if dag else Definition()


def _unreleased(deployment: Deployment, dag_id: str, first: datetime, last: datetime) -> list[datetime]:
    ordered = deployment.backfills.filter(dag__name=dag_id, is_ordered=True, completed_at=None)
    rows = BackfillRun.objects.filter(backfill__in=ordered, outcome=Outcome.WAITING, logical_date__range=(first, last))
    return list(filter(None, rows.values_list("logical_date", flat=True)[:MOST_UPSTREAM_RUNS]))


def _stored(reason: Reason, backfill: Backfill, now: datetime) -> dict[str, Any]:
    """The value for `stored_wait`. It says since when a reason that must last has been seen."""
    before = backfill.stored_wait or {}
    seen_at = before.get("seen_at") if before.get("cause") == reason.cause else None
    return reason.wait._asdict() | ({"seen_at": seen_at or now.isoformat()} if reason.must_last else {})


def _verdict(reason: Reason, stored: dict[str, Any], evidence: WaitEvidence, now: datetime) -> Fault | None:
    seen_at = datetime.fromisoformat(stored["seen_at"]) if "seen_at" in stored else None
    return blocked.detect(reason, now, evidence.blocked_by, seen_at)


def _named(backfill: Backfill, evidence: WaitEvidence) -> WaitEvidence:
    """Adds the dates of the earlier runs that are waited for."""
    holders = [*(run.predecessor for run in evidence.running), *(crowd.predecessor for crowd in evidence.crowds)]
    earlier = {each.ordinal for each in holders if each and each.ordinal} - evidence.dates.dates.keys()
    return replace(evidence, dates=backfill.date_names([*evidence.dates.dates, *earlier])) if earlier else evidence


def _behind(strangers: dict[Backfill, set[str]]) -> set[int]:
    """The backfills that are due for a read, or of which Airflow is running a run that we still hold as queued.

    `strangers` are the ids of the running runs of each one's DAG that we do not hold as its running runs.
    """
    pairs = {(backfill.dag_id, run_id) for backfill, run_ids in strangers.items() for run_id in run_ids}
    started = DagRun.objects.filter(AmongPairs(("dag", "run_id"), pairs), removed_at=None)
    held = BackfillRun.objects.filter(dag_run__in=started, outcome=Outcome.QUEUED).values_list("backfill", flat=True)
    return {*held, *(each.pk for each in strangers if each.read_due or each.sum_due)}
