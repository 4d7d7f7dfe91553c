"""Works out, in each cycle, what every unfinished backfill is waiting for."""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from django.db.models import F

from backfills.date_names import DateNames
from backfills.models import Backfill, BackfillRun, DagRun, Deployment
from backfills.progress import waiting
from backfills.progress.outcomes import Outcome
from backfills.progress.status import ACTIVE, MOVING
from backfills.progress.stored_evidence import stored_evidence_of
from backfills.progress.wait_evidence import AirflowHealth, Predecessor, RunAtWork, WaitEvidence
from backfills.storage import bulk
from backfills.storage.bulk import Among, AmongPairs
from scheduler.airflow import releases
from scheduler.airflow.reading import Reader, WaitEvidenceReader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks

MOST_RUNS_EXAMINED = 50


class _Running(NamedTuple):
    ordinal: int
    date: datetime | None
    run_id: str


def explain_waits(deployment: Deployment, lease: Lease, database: Reader) -> bool:
    """Store what each unfinished backfill is waiting for. True if any of them can move by itself."""
    active = list(deployment.backfills.filter(status__in=ACTIVE, read_error="").select_related("dag"))
    if not active:
        return False
    running = _running_ordinals(active)
    evidence: dict[Backfill, WaitEvidence] = {}
    with database.snapshot() as airflow:
        now, reader = airflow.now(), airflow.wait_evidence()
        health = reader.health(now) if any(each.status in MOVING for each in active) else AirflowHealth()
        if not releases.examines_ordinary_runs_first(deployment.airflow_version):
            health = replace(health, ordinary_being_served=0)
        runs = {(each.dag.name, run_id) for each in active for run_id in _examined(each, running[each.pk])}
        reader.expect({each.dag.name for each in active}, runs)
        dates = _date_names([each for each in active if running[each.pk]], running)
        strangers: dict[Backfill, set[str]] = {}

        def examine(backfill: Backfill) -> None:
            ours = running[backfill.pk]
            stored = stored_evidence_of(backfill, [each.ordinal for each in ours], now, dates.get(backfill.pk))
            strangers[backfill] = reader.examined_at(backfill.dag.name).keys() - {each.run_id for each in ours}
            evidence[backfill] = _with_airflows(replace(stored, machinery=health), backfill, ours, reader, now)

        for each in active:
            setbacks.succeeds(deployment, setbacks.Part.TASKS, each.dag.name, partial(examine, each))
    behind = _behind(strangers)
    evidence = {each: replace(found, is_behind=each.pk in behind) for each, found in evidence.items()}
    waits = {each: waiting.why(found, now)._asdict() for each, found in evidence.items()}
    # A sentence must fit the counts beside it. Where the runs have moved on, summing them up writes the next one.
    in_step = (each for each in waits if len(evidence[each].running) == each.counts.get(Outcome.RUNNING, 0))
    if changed := [backfill for backfill in in_step if waits[backfill] != backfill.stored_wait]:
        with lease.transaction():
            for backfill in changed:
                as_seen = Backfill.objects.filter(pk=backfill.pk, status=backfill.status, moved_at=backfill.moved_at)
                as_seen.update(stored_wait=waits[backfill], revision=F("revision") + 1)
            deployment.mark_changed()
    return any(each.status in MOVING and not wait["is_blocked"] for each, wait in waits.items())


def _running_ordinals(backfills: list[Backfill]) -> dict[int, list[_Running]]:
    rows = BackfillRun.objects.filter(Among("backfill", [each.pk for each in backfills]), outcome=Outcome.RUNNING)
    found = defaultdict(list)
    for pk, ordinal, date, own_id, mirrored_id in sorted(
        bulk.select(rows, "backfill", "ordinal", "logical_date", "run_id", "dag_run__run_id")
    ):
        found[pk].append(_Running(ordinal=ordinal, date=date, run_id=own_id or mirrored_id or ""))
    return found


def _examined(backfill: Backfill, running: list[_Running]) -> list[str]:
    """The ids of the runs whose tasks are looked at."""
    return [each.run_id for each in running[:MOST_RUNS_EXAMINED] if backfill.status in MOVING]


def _date_names(backfills: list[Backfill], running: dict[int, list[_Running]]) -> dict[int, DateNames]:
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


def _with_airflows(
    stored: WaitEvidence, backfill: Backfill, running: list[_Running], reader: WaitEvidenceReader, now: datetime
) -> WaitEvidence:
    """Add Airflow's evidence to our own."""
    dag, at_work = backfill.dag, []
    examined, tasks = reader.examined_at(dag.name), reader.open_tasks(dag.name, _examined(backfill, running))
    for run in running:
        its_tasks = tasks.get(run.run_id, ())
        at_work.append(
            RunAtWork(
                ordinal=run.ordinal,
                examined_at=examined.get(run.run_id, now),
                tasks=its_tasks,
                predecessor=_predecessor(backfill, run, [each.task_id for each in its_tasks if not each.state], reader),
            )
        )
    others = 0
    if backfill.is_ordered:
        sharing = dag.runs.filter(state="running", airflow_backfill_id=None, removed_at=None)
        others = sharing.exclude(places__backfill=backfill).count()
    earlier = [run.predecessor.ordinal for run in at_work if run.predecessor and run.predecessor.ordinal]
    return replace(
        stored,
        running=at_work,
        import_error=reader.import_error(dag.name),
        dag_limit_held_by=others if others + len(running) >= (dag.max_active_runs or 1) else 0,
        dates=backfill.date_names([*(run.ordinal for run in running), *earlier]) if earlier else stored.dates,
    )


def _predecessor(
    backfill: Backfill, run: _Running, unstarted: list[str], reader: WaitEvidenceReader
) -> Predecessor | None:
    # Airflow waives depends_on_past for a native backfill's first ordinal.
    if not (unstarted and run.date and (backfill.is_ordered or run.ordinal > 1)):
        return None
    dag, definition = backfill.dag, backfill.dag.definition
    held = [task_id for task_id in unstarted if task_id in definition.past_dependent_tasks]
    if not (held and (before := reader.predecessor(dag.name, run.date, held, catchup=definition.catchup))):
        return None
    backfill_run = backfill.runs.filter(dag_run__dag=dag, dag_run__run_id=before.run_id).first()
    return before._replace(ordinal=backfill_run.ordinal if backfill_run else None)


def _behind(strangers: dict[Backfill, set[str]]) -> set[int]:
    """The backfills that are due for a read, or of which Airflow is running a run that we still hold as queued.

    `strangers` are the ids of the running runs of each one's DAG that we do not hold as its running runs.
    """
    pairs = {(backfill.dag_id, run_id) for backfill, run_ids in strangers.items() for run_id in run_ids}
    started = DagRun.objects.filter(AmongPairs(("dag", "run_id"), pairs), removed_at=None)
    held = BackfillRun.objects.filter(dag_run__in=started, outcome=Outcome.QUEUED).values_list("backfill", flat=True)
    return {*held, *(each.pk for each in strangers if each.read_due or each.sum_due)}
