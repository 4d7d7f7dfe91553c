"""Mirrors task tries, a bounded number of runs at a time, and judges the mismatches that depend on them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import partial

from django.db.models import F

from backfills import findings
from backfills.detectors import state_mismatch
from backfills.detectors.facts import MismatchFacts
from backfills.detectors.fault import Kind, Severity
from backfills.models import Backfill, BackfillRun, DagRun, Deployment, LogEvent, TaskTry
from backfills.progress import outlines
from backfills.progress.status import Status
from backfills.records import RUNNING, EventKind, OrdinalRecord, TryRecord
from backfills.storage import bulk
from scheduler.airflow.reading import AirflowSnapshot, Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks, store
from scheduler.loops.mirror.polling_policy import polling_policy_for

MISMATCHES_PER_CYCLE = 200


class FirstTries:
    """The tries of a page of finished runs, read with it. Left for later, each run would be written twice."""

    def __init__(self, backfill: Backfill) -> None:
        self._backfill = backfill
        self._tries: list[TryRecord] = []
        self.versions: dict[str, str] = {}

    def read(self, airflow: AirflowSnapshot, places: Sequence[OrdinalRecord]) -> None:
        backfill, dag_id = self._backfill, self._backfill.dag.name
        if backfill.status != Status.READING:
            return
        mismatches = backfill.deployment.events.filter(kind=EventKind.MISMATCH, dag_id=dag_id)
        run_ids = {each.run.run_id for each in places if each.run and each.run.start_date and each.run.end_date}
        run_ids -= set(mismatches.values_list("run_id", flat=True))
        self._tries = airflow.tries(dag_id, run_ids)
        self.versions = dict.fromkeys(run_ids, "") | airflow.dag_versions(dag_id, run_ids)

    def store(self, runs: store.StoredRuns) -> None:
        rows = ((runs.ids.get((self._backfill.dag.name, each.run_id)), *each[1:]) for each in self._tries)
        bulk.insert(TaskTry, ("dag_run", *TryRecord._fields[1:]), [row for row in rows if row[0] in runs.new_ids])


def reread_unsettled(deployment: Deployment) -> None:
    """Have the tries of runs with an unsettled mismatch read again.

    A task can be set by hand, which settles its mismatch, without any change to its run.
    """
    unsettled = deployment.findings.unresolved().filter(kind=Kind.STATE_MISMATCH).exclude(severity=Severity.INFO)
    for dag_pk, facts in unsettled.order_by("-pk").values_list("dag", "facts")[:MISMATCHES_PER_CYCLE]:
        DagRun.objects.filter(dag=dag_pk, run_id=MismatchFacts.from_stored(facts).run_id, removed_at=None).update(
            tries_due=True
        )


def mirror_tries(deployment: Deployment, lease: Lease, database: Reader) -> bool:
    """Read and store the tries of running runs, and of some that changed. True if more are waiting."""
    most = polling_policy_for(deployment).runs_with_tries_per_cycle
    present = DagRun.objects.filter(dag__deployment=deployment, removed_at=None).select_related("dag")
    present = present.exclude(dag__name__in=setbacks.resting(deployment, setbacks.Part.TASKS))
    due = list(present.filter(tries_due=True).order_by("-pk")[:most])
    runs = {*due, *present.filter(state=RUNNING, dag__is_paused=False)}
    if not runs:
        return False
    mismatches = deployment.events.filter(kind=EventKind.MISMATCH, dag_id__in={run.dag.name for run in runs})
    mismatched = set(mismatches.values_list("dag_id", "run_id"))

    groups: dict[tuple[str, bool], list[DagRun]] = defaultdict(list)
    in_backfills = set(BackfillRun.objects.filter(dag_run__in=runs).values_list("dag_run", flat=True))
    for run in runs:
        has_mismatch = (run.dag.name, run.run_id) in mismatched
        # A backfill's run can be met before its ordinal is.
        if has_mismatch or run.airflow_backfill_id or run.pk in in_backfills:
            groups[run.dag.name, has_mismatch].append(run)
    read: dict[tuple[str, bool], list[TryRecord]] = {}
    versions: dict[DagRun, str] = {}
    with database.snapshot() as airflow:

        def fetch(dag_id: str, every_task: bool) -> None:
            run_ids = [run.run_id for run in groups[dag_id, every_task]]
            read[dag_id, every_task] = airflow.tries(dag_id, run_ids, every_task=every_task)
            found = airflow.dag_versions(dag_id, run_ids)
            versions.update({run: found.get(run.run_id, "") for run in groups[dag_id, every_task]})

        for key in groups:
            if not setbacks.succeeds(deployment, setbacks.Part.TASKS, key[0], partial(fetch, *key)):
                due = [run for run in due if run.dag.name != key[0]]

    with lease.transaction():
        versioned = _store_versions(versions)
        changed = [run for key, records in read.items() for run in _store_tries(groups[key], records)]
        for run in changed:
            if (run.dag.name, run.run_id) in mismatched:
                mismatches.filter(dag_id=run.dag.name, run_id=run.run_id).update(review_due=True)
        for backfill in deployment.backfills.filter(runs__dag_run__in=changed + versioned).distinct():
            backfill.mark_changed()
            if backfill.total > outlines.STORED_ABOVE:
                deployment.backfills.in_airflow().filter(pk=backfill.pk).update(sum_due=True)
        DagRun.objects.filter(pk__in=[run.pk for run in due]).update(tries_due=False)
    return len(due) == most


def _store_versions(versions: dict[DagRun, str]) -> list[DagRun]:
    """Store the runs' DAG versions. Returns the runs whose versions changed."""
    changed = [run for run, text in versions.items() if text and text != run.dag_versions]
    bulk.update(DagRun, ["dag_versions"], [(versions[run], run.pk) for run in changed])
    return changed


def _store_tries(runs: list[DagRun], records: list[TryRecord]) -> list[DagRun]:
    """Store the runs' tries. Returns the runs whose tries changed."""
    theirs, ours = defaultdict(set), _stored_tries(runs)
    for record in records:
        theirs[record.run_id].add(record)
    changed = [run for run in runs if theirs[run.run_id] != ours[run.run_id]]
    TaskTry.objects.filter(dag_run__in=changed).delete()
    TaskTry.objects.bulk_create(
        TaskTry(dag_run=run, **{name: getattr(record, name) for name in TryRecord._fields[1:]})
        for run in changed
        for record in theirs[run.run_id]
    )
    return changed


def _stored_tries(runs: list[DagRun]) -> dict[str, set[TryRecord]]:
    found = defaultdict(set)
    for row in TaskTry.objects.filter(dag_run__in=runs).values(*TryRecord._fields[1:], run_id=F("dag_run__run_id")):
        found[row["run_id"]].add(TryRecord(**row))
    return found


def review_mismatches(deployment: Deployment, lease: Lease, now: datetime, horizon: datetime) -> bool:
    """Judge the logged mismatches that are due, and return True if more are waiting.

    One waits until we know its run's tries and which backfill held that run.
    """
    unread = deployment.backfills.filter(read_due=True, read_error="").values("dag__name")
    waiting = deployment.events.filter(review_due=True).exclude(dag_id__in=unread)
    events = list(waiting.order_by("-airflow_id")[:MISMATCHES_PER_CYCLE])
    if events:
        with lease.transaction():
            for event in events:
                _review(deployment, event, now, horizon)
    return len(events) == MISMATCHES_PER_CYCLE


def _review(deployment: Deployment, event: LogEvent, now: datetime, horizon: datetime) -> None:
    dag = store.dags_named(deployment, [event.dag_id])[event.dag_id]
    runs = dag.runs.filter(run_id=event.run_id)
    backfill_runs = BackfillRun.objects.filter(dag_run__in=runs).select_related("backfill", "dag_run")
    backfill_run = state_mismatch.owner_at(
        event.at, ((backfill_run.backfill.created_at, backfill_run) for backfill_run in backfill_runs)
    )
    run = backfill_run.dag_run if backfill_run else runs.filter(removed_at=None).first()
    if run and run.tries_due and run.removed_at is None:
        return
    LogEvent.objects.filter(pk=event.pk).update(review_due=False)
    if backfill_run is None and event.at < horizon:
        return

    backfill, record = backfill_run.backfill if backfill_run else None, event.as_record()
    finding = (
        dag.findings.select_for_update()
        .filter(backfill=backfill, kind=Kind.STATE_MISMATCH, key=state_mismatch.key_of(record))
        .first()
    )
    tries = _stored_tries([run])[run.run_id] if run and not run.removed_at else set()
    fault = state_mismatch.detect(
        record, tries, backfill_run.ordinal if backfill_run else None, finding.as_fault() if finding else None
    )
    if fault and findings.record(fault, finding, dag=dag, backfill=backfill, now=now):
        if finding and MismatchFacts.from_stored(fault.facts).outcome == "recovered" and finding.repairs.exists():
            findings.note_repaired(finding, now)
        (backfill or deployment).mark_changed()
