"""Writes what was read, and only what differs. Callers hold the mirror's lease and a transaction."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Model

from backfills import findings
from backfills.batches import batched
from backfills.detectors import state_mismatch
from backfills.models import Backfill, Dag, DagRun, Deployment, LogEvent
from backfills.models.changes import assign
from backfills.records import UNFINISHED, BackfillRecord, DagRecord, EventKind, EventRecord, RunRecord
from backfills.status import Status


def copy_fields(record: NamedTuple, row: Model) -> list[str]:
    """Copy a record onto its row, without saving. Returns the names of the fields that changed."""
    return assign(row, _fields(record))


def _fields(record: NamedTuple) -> dict[str, Any]:
    return {name: value for name, value in record._asdict().items() if name != "dag_id"}


def dags_named(deployment: Deployment, names: Collection[str]) -> dict[str, Dag]:
    """Our rows for these DAGs. Runs can outlive their DAG's row in Airflow, so any missing are made."""
    found = {dag.name: dag for batch in batched(names) for dag in deployment.dags.filter(name__in=batch)}
    missing = [Dag(deployment=deployment, name=name) for name in names if name not in found]
    return found | {dag.name: dag for dag in Dag.objects.bulk_create(missing)}


def store_dags(deployment: Deployment, records: list[DagRecord], asked: Collection[str] | None) -> list[Dag]:
    """`asked` names the DAGs that were looked for; None means all. Returns those that changed."""
    theirs = {record.dag_id: record for record in records}
    names = deployment.dags.values_list("name", flat=True) if asked is None else asked
    changed = []
    for name, dag in dags_named(deployment, {*names, *theirs}).items():
        if fields := copy_fields(theirs.get(name) or dag.as_record()._replace(is_stale=True), dag):
            dag.save(update_fields=fields)
            changed.append(dag)
    return changed


def store_backfills(
    deployment: Deployment, stored: Iterable[Backfill], records: list[BackfillRecord], now: datetime
) -> None:
    """`stored` are the backfills that were looked for. A new or changed one becomes due for a whole read."""
    ours = {(backfill.as_record().airflow_id, backfill.created_at): backfill for backfill in stored}
    theirs = {(record.airflow_id, record.created_at): record for record in records}
    for identity in ours.keys() - theirs.keys():
        _remove(ours[identity], now)
    dags = dags_named(deployment, {theirs[identity].dag_id for identity in theirs.keys() - ours.keys()})
    for identity, record in theirs.items():
        if (backfill := ours.get(identity)) is None:
            # It may be one that was gone for a while, during a restore of Airflow's database.
            backfill, _ = deployment.backfills.update_or_create(
                airflow_id=record.airflow_id,
                created_at=record.created_at,
                defaults={
                    **_fields(record),
                    "dag": dags[record.dag_id],
                    "status": Status.READING.value,
                    "removed_at": None,
                    "read_due": True,
                    "due_at": None,
                },
            )
            backfill.touch()
        elif fields := copy_fields(record, backfill):
            backfill.read_due = True
            backfill.save(update_fields=[*fields, "read_due"])
            backfill.touch()


def _remove(backfill: Backfill, now: datetime) -> None:
    """Freeze a backfill that has left Airflow: its DAG was deleted, or the database reset."""
    backfill.dag.runs.filter(airflow_backfill_id=backfill.airflow_id, removed_at=None).update(removed_at=now)
    backfill.removed_at, backfill.read_due = now, False
    backfill.status, backfill.ended_at = Status.REMOVED.value, backfill.ended_at or now
    backfill.save(update_fields=["removed_at", "read_due", "status", "ended_at"])
    findings.resolve_conditions(backfill, now)
    backfill.touch()


def store_events(deployment: Deployment, records: list[EventRecord]) -> list[EventRecord]:
    """Returns those that are new."""
    known = {
        identity
        for batch in batched(record.airflow_id for record in records)
        for identity in deployment.events.filter(airflow_id__in=batch).values_list("airflow_id", "at")
    }
    new = [record for record in records if (record.airflow_id, record.at) not in known]
    LogEvent.objects.bulk_create(
        LogEvent(
            deployment=deployment,
            review_due=record.kind == EventKind.MISMATCH and state_mismatch.is_fault(record),
            **record._asdict(),
        )
        for record in new
    )
    return new


class StoredRuns(NamedTuple):
    by_key: dict[tuple[str, str], DagRun]
    changed_ids: set[int]
    """Rows that were there before and have changed, or left Airflow."""
    has_news: bool


def store_runs(
    deployment: Deployment,
    seen: Mapping[tuple[str, str], RunRecord | None],
    now: datetime,
    horizon: datetime | None = None,
) -> StoredRuns:
    """`seen` has None for a run gone from Airflow. Past `horizon`, only backfills' runs are added."""
    ours = _our_runs(deployment, seen)
    changed_ids, unknown = set(), []
    for key, record in seen.items():
        run = ours.get(key)
        # The API gives no id, and its records have 0.
        if run and (record is None or 0 != record.airflow_id != run.airflow_id != 0):
            run.removed_at = now
            run.save(update_fields=["removed_at"])
            changed_ids.add(ours.pop(key).pk)
            deployment.events.filter(kind=EventKind.MISMATCH, dag_id=key[0], run_id=key[1]).update(review_due=True)
            run = None
        if record is None:
            continue
        if run is None:
            if horizon is None or _is_worth_keeping(record, horizon):
                unknown.append(record)
        elif fields := copy_fields(record, run):
            run.tries_due = True
            run.save(update_fields=[*fields, "tries_due"])
            changed_ids.add(run.pk)

    dags = dags_named(deployment, {record.dag_id for record in unknown})
    new = {
        (record.dag_id, record.run_id): DagRun(
            dag=dags[record.dag_id],
            tries_due=bool(record.airflow_backfill_id and record.start_date),
            **_fields(record),
        )
        for record in unknown
    }
    DagRun.objects.bulk_create(new.values())
    return StoredRuns(ours | new, changed_ids, bool(new or changed_ids))


def _our_runs(deployment: Deployment, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], DagRun]:
    by_dag = defaultdict(list)
    for dag_id, run_id in keys:
        by_dag[dag_id].append(run_id)
    present = DagRun.objects.filter(dag__deployment=deployment, removed_at=None)
    return {
        (dag_id, run.run_id): run
        for dag_id, run_ids in by_dag.items()
        for batch in batched(run_ids)
        for run in present.filter(dag__name=dag_id, run_id__in=batch)
    }


def _is_worth_keeping(run: RunRecord, horizon: datetime) -> bool:
    times = (run.run_after, run.queued_at, run.start_date, run.end_date)
    is_recent = any(time and time >= horizon for time in times)
    return is_recent or run.state in UNFINISHED or run.airflow_backfill_id is not None
