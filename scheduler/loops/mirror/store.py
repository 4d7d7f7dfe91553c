"""Writes what was read, and only what differs. Callers hold the mirror's lease and a transaction."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import F, Max, Model

from backfills import findings
from backfills.alerts.raising import connected_at
from backfills.detectors import state_mismatch
from backfills.linking import stale_dates
from backfills.models import Backfill, Dag, DagRun, Deployment, LogEvent
from backfills.models.changes import assign
from backfills.progress.status import Status
from backfills.records import UNFINISHED, BackfillRecord, DagRecord, EventKind, EventRecord, RunRecord
from backfills.records import RunKey as RunKey
from backfills.storage import bulk
from backfills.storage.batches import batched
from backfills.storage.bulk import Among, AmongPairs
from scheduler.loops.mirror.polling_policy import polling_policy_for

# A clear from this long before a deployment was connected may still be under way.
LONGEST_CLEAR = timedelta(days=3)
_DAG_FIELDS = DagRecord._fields[1:]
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


def dag_pks(deployment: Deployment, names: Collection[str]) -> dict[str, int]:
    """The same, but only the rows' ids."""
    found = _known_dags(deployment, names)
    missing = [name for name in names if name not in found]
    return found | {name: dag.pk for name, dag in dags_named(deployment, missing).items()}


def _known_dags(deployment: Deployment, names: Collection[str]) -> dict[str, int]:
    return dict(bulk.select(deployment.dags.filter(Among("name", names)), "name", "pk")) if names else {}


def store_dags(deployment: Deployment, records: list[DagRecord], asked: Collection[str] | None) -> list[Dag]:
    """Store DAGs, and return those that changed. `asked` names those that were looked for; None means all."""
    theirs = {record.dag_id: record for record in records}
    rows = deployment.dags.all() if asked is None else deployment.dags.filter(Among("name", {*asked, *theirs}))
    ours = {row[1]: (row[0], DagRecord._make(row[1:])) for row in bulk.select(rows, "pk", "name", *_DAG_FIELDS)}
    for name, record in theirs.items():
        if record.tags is None:
            theirs[name] = record._replace(tags=ours[name][1].tags if name in ours else "")
    changed = {
        name: (*record[1:], pk)
        for name, (pk, stored) in ours.items()
        if (record := theirs.get(name) or stored._replace(is_stale=True)) != stored
    }
    new = {name: (deployment.pk, *record) for name, record in theirs.items() if name not in ours}
    bulk.update(Dag, _DAG_FIELDS, [(bool(paused), *rest) for paused, *rest in changed.values()])
    bulk.insert(Dag, ("deployment", "name", *_DAG_FIELDS), list(new.values()))
    if not (changed or new):
        return []
    return list(deployment.dags.filter(Among("name", {*changed, *new})).defer("stored_definition"))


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
    _add_backfills(deployment, [record for identity, record in theirs.items() if identity not in ours])
    for identity, backfill in ours.items():
        if identity in theirs and (fields := copy_fields(theirs[identity], backfill)):
            only_resumed = fields == ["is_paused"] and not backfill.is_paused
            needs_read = not only_resumed or polling_policy_for(deployment).rereads_when_resumed
            due = {"read_due": True, "read_upto": 0} if needs_read else {"sum_due": True}
            backfill.save(update_fields=[*fields, *assign(backfill, due)])
            backfill.mark_changed()


def _add_backfills(deployment: Deployment, records: list[BackfillRecord]) -> None:
    if not records:
        return
    dags = dag_pks(deployment, {record.dag_id for record in records})
    # One may have been gone for a while, during a restore of Airflow's database.
    earlier = deployment.backfills.filter(Among("airflow_id", [record.airflow_id for record in records]))
    returning = {row[:2]: row[2] for row in bulk.select(earlier, "airflow_id", "created_at", "pk")}
    unread = {"status": Status.READING.value, "removed_at": None, "read_due": True, "read_upto": 0, "due_at": None}
    new = {}
    for record in records:
        values = {**_fields(record), **unread, "dag_id": dags[record.dag_id]}
        if pk := returning.get((record.airflow_id, record.created_at)):
            Backfill.objects.filter(pk=pk).update(**values, revision=F("revision") + 1)
        else:
            new[record.airflow_id] = Backfill(deployment=deployment, **values)
    Backfill.objects.bulk_create(new.values())
    deployment.mark_changed()


def _remove(backfill: Backfill, now: datetime) -> None:
    """Freeze a backfill that has left Airflow: its DAG was deleted, or the database reset."""
    backfill.dag.runs.filter(airflow_backfill_id=backfill.airflow_id, removed_at=None).update(removed_at=now)
    backfill.removed_at, backfill.read_due, backfill.read_error = now, False, ""
    backfill.status, backfill.ended_at = Status.REMOVED.value, backfill.ended_at or now
    backfill.save(update_fields=["removed_at", "read_due", "read_error", "status", "ended_at"])
    findings.resolve_conditions(backfill, now)
    backfill.mark_changed()


def toggles_by_dag(deployment: Deployment, dags: list[DagRecord], events: list[EventRecord]) -> list[EventRecord]:
    """For each DAG that a request about many has just paused or unpaused, that event with the DAG's id.

    Such a request names a pattern and filters, so its DAGs are told by their change. Call it before storing them.
    """
    latest = {event.kind == EventKind.DAG_PAUSED: event for event in events if event.toggles_many_dags}
    if not latest:
        return []
    was_paused = dict(bulk.select(deployment.dags.all(), "name", "is_paused"))
    named = {event.dag_id for event in events if event.kind in (EventKind.DAG_PAUSED, EventKind.DAG_RESUMED)}
    changed = (dag for dag in dags if dag.is_paused != was_paused.get(dag.dag_id, dag.is_paused))
    return [
        latest[dag.is_paused]._replace(dag_id=dag.dag_id)
        for dag in changed
        if dag.is_paused in latest and dag.dag_id not in named
    ]


def store_events(deployment: Deployment, records: list[EventRecord]) -> list[EventRecord]:
    """Store log events, and return those that are new."""
    if not records:
        return []
    stored = deployment.events.filter(Among("airflow_id", {record.airflow_id for record in records}))
    known = set(bulk.select(stored, "airflow_id", "at", "dag_id"))
    new = [record for record in records if (record.airflow_id, record.at, record.dag_id) not in known]
    clears = {each for each in new if each.kind == EventKind.CLEARED and each.dag_id and not each.is_ours}
    since = connected_at(deployment.pk) - LONGEST_CLEAR if clears else None

    def is_due(event: EventRecord) -> bool:
        if event.kind == EventKind.MISMATCH:
            return state_mismatch.is_fault(event)
        return since is not None and event in clears and event.at >= since

    rows = [(*each, deployment.pk, is_due(each)) for each in new]
    bulk.insert(LogEvent, (*EventRecord._fields, "deployment", "review_due"), rows)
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
    versions: Mapping[RunKey, str] | Mapping[str, str] | None = None,
) -> StoredRuns:
    """Add, update and remove runs to match Airflow's.

    `seen` has None for a run gone from Airflow. Past `horizon`, only backfills' runs are added.
    `versions` has the DAG versions, by key or by run id, of the runs whose tries the caller has read and will store.
    """
    dags = _known_dags(deployment, {key[0] for key in seen})
    ours = _our_runs(dags, seen)
    ids, changed, gone, unknown, news = {}, [], {}, [], []
    for key, record in seen.items():
        pk, stored = ours.get(key, (0, None))
        # The API gives no id, and its records have 0.
        if stored and (record is None or 0 != record.airflow_id != stored.airflow_id != 0):
            news.append(stored._replace(end_date=now))
            gone[pk], stored = key, None
        if record and stored:
            ids[key] = pk
            if record != stored:
                changed.append((*_columns(record), True, pk))
                news.append(record)
        elif record and (horizon is None or _is_worth_keeping(record, horizon)):
            unknown.append(record)

    if gone:
        DagRun.objects.filter(Among("id", gone)).update(removed_at=now)
        review_mismatches_of(deployment, gone.values())
    bulk.update(DagRun, (*_RUN_FIELDS, "tries_due"), changed)
    dags |= dag_pks(deployment, {record.dag_id for record in unknown} - dags.keys())
    added = _add_runs(dags, unknown, versions or {})
    stale_dates.note_runs(deployment, [*news, *unknown])
    return StoredRuns(ids=ids | added, new_ids=set(added.values()), changed_ids={*gone, *(row[-1] for row in changed)})


def review_mismatches_of(deployment: Deployment, runs: Collection[RunKey]) -> None:
    """Have the mismatches of these runs judged again."""
    deployment.events.filter(AmongPairs(("dag_id", "run_id"), list(runs)), kind=EventKind.MISMATCH).update(
        review_due=True
    )


def _columns(record: RunRecord) -> tuple[Any, ...]:
    return record[:1] + record[2:]


def _add_runs(dags: Mapping[str, int], records: list[RunRecord], versions: Mapping[Any, str]) -> dict[RunKey, int]:
    if not records:
        return {}
    newest_id = DagRun.objects.aggregate(newest=Max("pk"))["newest"] or 0
    rows = []
    # Most indexes begin with the DAG, and rows that come in their order are far cheaper to add.
    for run in sorted(records, key=lambda run: dags[run.dag_id]):
        version = versions.get((run.dag_id, run.run_id), versions.get(run.run_id))
        tries_due = bool(run.airflow_backfill_id and run.start_date) and version is None
        rows.append((*_columns(run), dags[run.dag_id], version or "", tries_due))
    bulk.insert(DagRun, (*_RUN_FIELDS, "dag", "dag_versions", "tries_due"), rows)
    # Other deployments' mirrors may be adding rows too.
    names = {pk: name for name, pk in dags.items()}
    added = bulk.select(DagRun.objects.filter(pk__gt=newest_id), "pk", "dag", "run_id")
    return {(names[dag], run_id): pk for pk, dag, run_id in added if dag in names}


def _our_runs(dags: Mapping[str, int], keys: Collection[RunKey]) -> dict[RunKey, tuple[int, RunRecord]]:
    names = {pk: name for name, pk in dags.items()}
    pairs = [(dags[dag_id], run_id) for dag_id, run_id in keys if dag_id in dags]
    rows = DagRun.objects.filter(AmongPairs(("dag", "run_id"), pairs), removed_at=None)
    # By position, since a full read meets hundreds of thousands.
    return {
        (names[dag], rest[0]): (pk, RunRecord(airflow_id, names[dag], *rest))
        for pk, dag, airflow_id, *rest in bulk.select(rows, "pk", "dag", *_RUN_FIELDS)
    }


def _is_worth_keeping(run: RunRecord, horizon: datetime) -> bool:
    times = (run.run_after, run.queued_at, run.start_date, run.end_date)
    is_recent = any(time and time >= horizon for time in times)
    return is_recent or run.state in UNFINISHED or run.airflow_backfill_id is not None
