"""Writes what was read, and only what differs. Callers hold the mirror's lease and a transaction."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Max, Model, Q

from backfills import findings
from backfills.detectors import state_mismatch
from backfills.models import Backfill, Dag, DagRun, Deployment, LogEvent
from backfills.models.changes import assign
from backfills.progress.status import Status
from backfills.records import UNFINISHED, BackfillRecord, DagRecord, EventKind, EventRecord, RunRecord
from backfills.storage import bulk
from backfills.storage.batches import batched
from backfills.storage.bulk import Among
from scheduler.loops.mirror.polling_policy import polling_policy_for

RunKey = tuple[str, str]
_RUN_FIELDS = tuple(name for name in RunRecord._fields if name != "dag_id")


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
    """Store DAGs, and return those that changed. `asked` names those that were looked for; None means all."""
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
    """Add, update and remove backfills to match Airflow's.

    `stored` are the backfills that were looked for. A new or changed one becomes due for a whole read.
    """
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
                    "read_upto": 0,
                    "due_at": None,
                },
            )
            backfill.mark_changed()
        elif fields := copy_fields(record, backfill):
            only_resumed = fields == ["is_paused"] and not backfill.is_paused
            needs_read = not only_resumed or polling_policy_for(deployment).rereads_when_resumed
            due = {"read_due": True, "read_upto": 0} if needs_read else {"sum_due": True}
            backfill.save(update_fields=[*fields, *assign(backfill, due)])
            backfill.mark_changed()


def _remove(backfill: Backfill, now: datetime) -> None:
    """Freeze a backfill that has left Airflow: its DAG was deleted, or the database reset."""
    backfill.dag.runs.filter(airflow_backfill_id=backfill.airflow_id, removed_at=None).update(removed_at=now)
    backfill.removed_at, backfill.read_due, backfill.read_error = now, False, ""
    backfill.status, backfill.ended_at = Status.REMOVED.value, backfill.ended_at or now
    backfill.save(update_fields=["removed_at", "read_due", "read_error", "status", "ended_at"])
    findings.resolve_conditions(backfill, now)
    backfill.mark_changed()


def store_events(deployment: Deployment, records: list[EventRecord]) -> list[EventRecord]:
    """Store log events, and return those that are new."""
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
    """The ids of our rows for the runs that `store_runs` was given."""

    ids: dict[RunKey, int]
    new_ids: set[int]
    changed_ids: set[int]
    """Rows that were there before and have changed, or left Airflow."""


def store_runs(
    deployment: Deployment,
    seen: Mapping[RunKey, RunRecord | None],
    now: datetime,
    *,
    horizon: datetime | None = None,
    versions: Mapping[str, str] | None = None,
) -> StoredRuns:
    """Add, update and remove runs to match Airflow's.

    `seen` has None for a run gone from Airflow. Past `horizon`, only backfills' runs are added.
    `versions` has the DAG versions, by run id, of the runs whose tries the caller has read and will store.
    """
    ours = _our_runs(deployment, seen)
    ids, changed, gone, unknown = {}, [], {}, []
    for key, record in seen.items():
        pk, stored = ours.get(key, (0, None))
        # The API gives no id, and its records have 0.
        if stored and (record is None or 0 != record.airflow_id != stored.airflow_id != 0):
            gone[pk], stored = key, None
        if record and stored:
            ids[key] = pk
            if record != stored:
                changed.append((*_columns(record), True, pk))
        elif record and (horizon is None or _is_worth_keeping(record, horizon)):
            unknown.append(record)

    if gone:
        DagRun.objects.filter(Among("id", gone)).update(removed_at=now)
        mismatches = deployment.events.filter(kind=EventKind.MISMATCH, dag_id__in={key[0] for key in gone.values()})
        mismatches.filter(Among("run_id", {key[1] for key in gone.values()})).update(review_due=True)
    bulk.update(DagRun, (*_RUN_FIELDS, "tries_due"), changed)
    added = _add_runs(deployment, unknown, versions or {})
    return StoredRuns(ids=ids | added, new_ids=set(added.values()), changed_ids={*gone, *(row[-1] for row in changed)})


def _columns(record: RunRecord) -> tuple[Any, ...]:
    return record[:1] + record[2:]


def _add_runs(deployment: Deployment, records: list[RunRecord], versions: Mapping[str, str]) -> dict[RunKey, int]:
    if not records:
        return {}
    dag_ids = {name: dag.pk for name, dag in dags_named(deployment, {record.dag_id for record in records}).items()}
    newest_id = DagRun.objects.aggregate(newest=Max("pk"))["newest"] or 0
    rows = [
        (
            *_columns(run),
            dag_ids[run.dag_id],
            versions.get(run.run_id, ""),
            bool(run.airflow_backfill_id and run.start_date) and run.run_id not in versions,
        )
        for run in records
    ]
    bulk.insert(DagRun, (*_RUN_FIELDS, "dag", "dag_versions", "tries_due"), rows)
    # Other deployments' mirrors may be adding rows too.
    names = {pk: name for name, pk in dag_ids.items()}
    added = bulk.select(DagRun.objects.filter(pk__gt=newest_id), "pk", "dag", "run_id")
    return {(names[dag], run_id): pk for pk, dag, run_id in added if dag in names}


def _our_runs(deployment: Deployment, seen: Mapping[RunKey, RunRecord | None]) -> dict[RunKey, tuple[int, RunRecord]]:
    names = dict(deployment.dags.filter(Among("name", {key[0] for key in seen})).values_list("pk", "name"))
    found = {}

    def take(*conditions: Q | Among) -> None:
        rows = bulk.select(DagRun.objects.filter(*conditions, removed_at=None), "pk", "dag", *_RUN_FIELDS)
        for pk, dag, airflow_id, *rest in rows:
            if dag in names:  # By position, since a full read meets hundreds of thousands.
                found[names[dag], rest[0]] = (pk, RunRecord(airflow_id, names[dag], *rest))

    if len(names) > 1:  # A sweep meets many DAGs, and this spares it a query for each.
        take(Among("airflow_id", [record.airflow_id for record in seen.values() if record and record.airflow_id]))
    run_ids = defaultdict(list)
    for dag_id, run_id in seen.keys() - found.keys():
        run_ids[dag_id].append(run_id)
    for pk, name in names.items():
        if name in run_ids:
            take(Q(dag=pk), Among("run_id", run_ids[name]))
    return found


def _is_worth_keeping(run: RunRecord, horizon: datetime) -> bool:
    times = (run.run_after, run.queued_at, run.start_date, run.end_date)
    is_recent = any(time and time >= horizon for time in times)
    return is_recent or run.state in UNFINISHED or run.airflow_backfill_id is not None
