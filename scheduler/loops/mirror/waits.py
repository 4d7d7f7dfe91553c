"""Works out, in each cycle, what every unfinished backfill is waiting for."""

from datetime import datetime

from django.db.models import F

from backfills import waiting
from backfills.models import Backfill, Deployment
from backfills.outcomes import Outcome
from backfills.planning.mode_checks import usable_slots
from backfills.status import ACTIVE, MOVING
from backfills.surroundings import Machinery, RunAtWork, Standing
from scheduler.access import Reader
from scheduler.airflow.api_reader.tasks import Tasks
from scheduler.airflow.surroundings import Surroundings
from scheduler.leases import Lease

MOST_RUNS_EXAMINED = 50


def explain_waits(deployment: Deployment, lease: Lease, database: Reader) -> bool:
    """True if any of them can move by itself."""
    active = list(deployment.backfills.filter(status__in=ACTIVE).select_related("dag"))
    if not active:
        return False
    with database.snapshot() as airflow:
        now, around = airflow.now(), airflow.surroundings()
        machinery = around.machinery(now) if any(each.status in MOVING for each in active) else Machinery()
        waits = {each: waiting.why(_standing(each, around, machinery, now), now)._asdict() for each in active}
    if changed := [backfill for backfill, wait in waits.items() if wait != backfill.stored_wait]:
        with lease.transaction():
            for backfill in changed:
                Backfill.objects.filter(pk=backfill.pk).update(stored_wait=waits[backfill], revision=F("revision") + 1)
            deployment.touch()
    return any(each.status in MOVING and not wait["is_blocked"] for each, wait in waits.items())


def _standing(backfill: Backfill, around: Surroundings | Tasks, machinery: Machinery, now: datetime) -> Standing:
    dag, counts = backfill.dag, backfill.counts
    examined = around.examined_at(dag.name)
    rows = backfill.runs.filter(outcome=Outcome.RUNNING).order_by("ordinal")
    places = [
        (ordinal, date, own_id or mirrored_id or "")
        for ordinal, date, own_id, mirrored_id in rows.values_list(
            "ordinal", "logical_date", "run_id", "dag_run__run_id"
        )
    ]
    tasks = around.open_tasks(
        dag.name, [run_id for *_, run_id in places[:MOST_RUNS_EXAMINED] if backfill.status in MOVING]
    )
    definition, running = dag.definition, []
    for ordinal, date, run_id in places:
        held = [
            t.task_id for t in tasks.get(run_id, ()) if not t.state and t.task_id in definition.past_dependent_tasks
        ]
        before = None
        # Airflow waives depends_on_past for a native backfill's first ordinal.
        if held and date and (backfill.is_ordered or ordinal > 1):
            before = around.predecessor(dag.name, date, held, catchup=definition.catchup)
        if before:
            place = backfill.runs.filter(dag_run__dag=dag, dag_run__run_id=before.run_id).first()
            before = before._replace(ordinal=place.ordinal if place else None)
        running.append(RunAtWork(ordinal, examined.get(run_id, now), tasks.get(run_id, ()), before))

    cap, others = backfill.max_active_runs, 0
    if backfill.is_ordered:
        cap = usable_slots(cap, dag.max_active_runs, use_all_slots=backfill.use_all_slots)
        sharing = dag.runs.filter(state="running", airflow_backfill_id=None, removed_at=None)
        others = sharing.exclude(places__backfill=backfill).count()
    return Standing(
        status=backfill.status,
        cap=cap,
        not_started=counts.get(Outcome.QUEUED, 0) + counts.get(Outcome.WAITING, 0),
        running=running,
        is_paused=backfill.is_paused,
        is_ordered=backfill.is_ordered,
        halt_reason=backfill.halt_reason,
        release_error=backfill.release_error,
        dag_is_paused=dag.is_paused,
        dag_is_stale=dag.is_stale,
        import_error=around.import_error(dag.name),
        dag_limit_held_by=others if others + len(running) >= (dag.max_active_runs or 1) else 0,
        quiet_since=backfill.moved_at,
        machinery=machinery,
    )
