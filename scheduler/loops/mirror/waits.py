"""Works out, in each cycle, what every unfinished backfill is waiting for."""

from dataclasses import replace
from datetime import datetime
from functools import partial

from django.db.models import F

from backfills.models import Backfill, Deployment
from backfills.progress import waiting
from backfills.progress.outcomes import Outcome
from backfills.progress.status import ACTIVE, MOVING
from backfills.progress.stored_evidence import stored_evidence_of
from backfills.progress.wait_evidence import AirflowHealth, RunAtWork, WaitEvidence
from backfills.storage.bulk import Among
from scheduler.airflow.reading import Reader, WaitEvidenceReader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks

MOST_RUNS_EXAMINED = 50


def explain_waits(deployment: Deployment, lease: Lease, database: Reader) -> bool:
    """Store what each unfinished backfill is waiting for. True if any of them can move by itself."""
    active = list(deployment.backfills.filter(status__in=ACTIVE, read_error="").select_related("dag"))
    if not active:
        return False
    with database.snapshot() as airflow:
        now, reader = airflow.now(), airflow.wait_evidence()
        health = reader.health(now) if any(each.status in MOVING for each in active) else AirflowHealth()
        evidence: dict[Backfill, WaitEvidence] = {}

        def examine(backfill: Backfill) -> None:
            evidence[backfill] = _evidence_of(backfill, reader, health, now)

        for each in active:
            setbacks.succeeds(deployment, setbacks.Part.TASKS, each.dag.name, partial(examine, each))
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


def _evidence_of(backfill: Backfill, reader: WaitEvidenceReader, health: AirflowHealth, now: datetime) -> WaitEvidence:
    dag = backfill.dag
    examined = reader.examined_at(dag.name)
    rows = backfill.runs.filter(outcome=Outcome.RUNNING).order_by("ordinal")
    backfill_runs = [
        (ordinal, date, own_id or mirrored_id or "")
        for ordinal, date, own_id, mirrored_id in rows.values_list(
            "ordinal", "logical_date", "run_id", "dag_run__run_id"
        )
    ]
    tasks = reader.open_tasks(
        dag.name, [run_id for *_, run_id in backfill_runs[:MOST_RUNS_EXAMINED] if backfill.status in MOVING]
    )
    definition, running = dag.definition, []
    for ordinal, date, run_id in backfill_runs:
        held = [
            t.task_id for t in tasks.get(run_id, ()) if not t.state and t.task_id in definition.past_dependent_tasks
        ]
        before = None
        # Airflow waives depends_on_past for a native backfill's first ordinal.
        if held and date and (backfill.is_ordered or ordinal > 1):
            before = reader.predecessor(dag.name, date, held, catchup=definition.catchup)
        if before:
            backfill_run = backfill.runs.filter(dag_run__dag=dag, dag_run__run_id=before.run_id).first()
            before = before._replace(ordinal=backfill_run.ordinal if backfill_run else None)
        running.append(
            RunAtWork(
                ordinal=ordinal, examined_at=examined.get(run_id, now), tasks=tasks.get(run_id, ()), predecessor=before
            )
        )

    others = 0
    if backfill.is_ordered:
        sharing = dag.runs.filter(state="running", airflow_backfill_id=None, removed_at=None)
        others = sharing.exclude(places__backfill=backfill).count()
    ordinals = [run.ordinal for run in running]
    own = stored_evidence_of(backfill, ordinals, now)
    earlier = [run.predecessor.ordinal for run in running if run.predecessor and run.predecessor.ordinal]
    return replace(
        own,
        running=running,
        import_error=reader.import_error(dag.name),
        dag_limit_held_by=others if others + len(running) >= (dag.max_active_runs or 1) else 0,
        machinery=health,
        dates=backfill.date_names([*ordinals, *earlier]) if earlier else own.dates,
        is_behind=_is_behind(backfill, examined.keys() - {run_id for *_, run_id in backfill_runs}),
    )


def _is_behind(backfill: Backfill, other_running_ids: set[str]) -> bool:
    """Whether a read is due, or Airflow is running a run that we still hold as queued."""
    if backfill.read_due or backfill.sum_due:
        return True
    if not other_running_ids:
        return False
    started = backfill.dag.runs.filter(Among("run_id", other_running_ids), removed_at=None)
    return started.filter(places__backfill=backfill, places__outcome=Outcome.QUEUED).exists()
