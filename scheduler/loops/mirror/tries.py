"""Mirrors task tries, a bounded number of runs at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q

from backfills.models import Backfill, BackfillRun, DagRun, Deployment, TaskTry
from backfills.progress import outlines
from backfills.records import FAILED, RUNNING, EventKind, RunKey, RunRecord, RunTasks, TryRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.airflow.reading import AirflowSnapshot, Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks, store
from scheduler.loops.mirror.polling_policy import polling_policy_for

_TRY_FIELDS = TryRecord._fields[1:]


class FinishedTries:
    """The tries of finished runs, read with their ordinals. Left for later, each run would be written twice."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._tries: dict[RunKey, list[TryRecord]] = {}
        self.versions: dict[RunKey, str] = {}

    def read_runs(self, airflow: AirflowSnapshot, runs: Iterable[RunRecord | None]) -> None:
        keys = {(run.dag_id, run.run_id) for run in runs if run and run.start_date and run.end_date}
        if not keys:
            return
        mismatches = self._deployment.events.filter(Among("dag_id", {key[0] for key in keys}), kind=EventKind.MISMATCH)
        keys -= set(bulk.select(mismatches, "dag_id", "run_id"))
        found = airflow.tasks_of(keys)
        self._tries = {key: tasks.tries for key, tasks in found.items() if tasks.tries}
        self.versions = {key: tasks.versions for key, tasks in found.items()}

    def store(self, runs: store.StoredRuns) -> None:
        _insert({runs.ids[key]: found for key, found in self._tries.items() if runs.ids.get(key) in runs.new_ids})


class _Run(NamedTuple):
    pk: int
    dag_id: str
    run_id: str
    versions: str
    is_due: bool
    has_mismatch: bool
    is_in_a_backfill: bool

    @property
    def key(self) -> RunKey:
        return self.dag_id, self.run_id


def mirror_tries(deployment: Deployment, lease: Lease, database: Reader, *, of_running_runs: bool = True) -> bool:
    """Read and store the tries of some runs that changed, and of running runs. True if more are waiting."""
    policy = polling_policy_for(deployment)
    runs = _runs_to_read(deployment, policy.runs_with_tries_per_cycle, of_running_runs)
    wanted = [run for run in runs if run.has_mismatch or run.is_in_a_backfill]
    read: dict[_Run, RunTasks] = {}
    if wanted:
        with database.snapshot() as airflow:

            def fetch(part: list[_Run]) -> None:
                found = airflow.tasks_of([run.key for run in part if run.has_mismatch], every_task=True)
                found |= airflow.tasks_of([run.key for run in part if not run.has_mismatch])
                read.update({run: found[run.key] for run in part})

            for dag_id, part in policy.parts(wanted, lambda run: run.dag_id):
                setbacks.succeeds(deployment, setbacks.Part.TASKS, dag_id, partial(fetch, part))

    unread = set(wanted) - read.keys()
    done = [run.pk for run in runs if run.is_due and run not in unread]
    ours = stored_tries([run.pk for run in read])
    read = {run: found._replace(tries=_with_notes(found.tries, ours[run.pk])) for run, found in read.items()}
    changed = [run for run, theirs in read.items() if set(theirs.tries) != ours[run.pk]]
    versioned = [(text, run.pk) for run, (_, text) in read.items() if text and text != run.versions]
    if done or changed or versioned:
        with lease.transaction():
            bulk.update(DagRun, ["dag_versions"], versioned)
            _replace({run.pk: read[run].tries for run in changed})
            BackfillRun.objects.filter(Among("dag_run", [run.pk for run in changed])).exclude(start_date=None).update(
                tasks_due=True
            )
            store.review_mismatches_of(deployment, [run.key for run in changed if run.has_mismatch])
            _tell_backfills(deployment, {*(run.pk for run in changed), *(pk for _, pk in versioned)})
            DagRun.objects.filter(Among("id", done)).update(tries_due=False)
    return len(done) == policy.runs_with_tries_per_cycle


def _runs_to_read(deployment: Deployment, most_due: int, with_running: bool) -> list[_Run]:
    """The newest runs whose tries are due, and the running ones whose tries we keep."""
    present = DagRun.objects.filter(dag__deployment=deployment, removed_at=None)
    present = present.exclude(dag__name__in=setbacks.resting(deployment, setbacks.Part.TASKS))
    mismatches = deployment.events.filter(
        dag_id=OuterRef("dag__name"), run_id=OuterRef("run_id"), kind=EventKind.MISMATCH
    )
    # A backfill's run can be met before its ordinal is.
    has_backfill = Q(airflow_backfill_id__isnull=False) | Q(Exists(BackfillRun.objects.filter(dag_run=OuterRef("pk"))))
    rows = present.annotate(has_mismatch=Exists(mismatches), has_backfill=has_backfill)
    names = ("pk", "dag__name", "run_id", "dag_versions", "tries_due", "has_mismatch", "has_backfill")
    due = rows.filter(tries_due=True).order_by("-pk").values_list(*names)[:most_due]
    is_kept = Q(has_mismatch=True) | Q(has_backfill=True)
    running = (
        rows.filter(is_kept, state=RUNNING, dag__is_paused=False, tries_due=False).values_list(*names)
        if with_running
        else ()
    )
    return [_Run._make(row) for row in (*due, *running)]


def stored_tries(run_pks: Collection[int]) -> dict[int, set[TryRecord]]:
    """The tries that we hold of each of these runs."""
    found = defaultdict(set)
    if run_pks:
        rows = TaskTry.objects.filter(Among("dag_run", run_pks), is_kept=False)
        for pk, *fields in bulk.select(rows, "dag_run", "dag_run__run_id", *_TRY_FIELDS):
            found[pk].add(TryRecord._make(fields))
    return found


def _with_notes(tries: list[TryRecord], stored: Collection[TryRecord]) -> list[TryRecord]:
    """Airflow keeps no note with an earlier try, so those keep what they had."""
    notes = {each.identity: each.note for each in stored if each.note}
    return [each if each.is_current else each._replace(note=notes.get(each.identity, each.note)) for each in tries]


def _replace(tries: Mapping[int, list[TryRecord]]) -> None:
    """Store these runs' tries in place of ours. A row keeps its error line, even if Airflow has overwritten the try."""
    theirs = {(pk, *each.identity[1:]): each for pk, found in tries.items() for each in found}
    rows = TaskTry.objects.filter(Among("dag_run", tries))
    names = ("dag_run", "task_id", "map_index", "try_number", "region", "pk", "error", "note", "state")
    changed, kept, gone = [], list[int](), list[int]()
    for *key, pk, error, note, state in rows.values_list(*names):
        if each := theirs.pop(tuple(key), None):
            changed.append((*each._replace(note=each.note or note * (not each.is_current))[1:], False, pk))
        else:
            (kept if error or note or state == FAILED else gone).append(pk)
    bulk.update(TaskTry, (*_TRY_FIELDS, "is_kept"), changed)
    TaskTry.objects.filter(Among("id", kept)).update(is_kept=True, is_current=False)
    TaskTry.objects.filter(Among("id", gone)).delete()
    bulk.insert(TaskTry, ("dag_run", *_TRY_FIELDS), [(key[0], *each[1:]) for key, each in theirs.items()])


def _insert(tries: Mapping[int, list[TryRecord]]) -> None:
    bulk.insert(TaskTry, ("dag_run", *_TRY_FIELDS), [(pk, *each[1:]) for pk, found in tries.items() for each in found])


def _tell_backfills(deployment: Deployment, run_pks: Collection[int]) -> None:
    if not run_pks:
        return
    backfills = Backfill.objects.filter(pk__in=BackfillRun.objects.filter(Among("dag_run", run_pks)).values("backfill"))
    counts = dict(backfills.values_list("pk", "counts"))
    deployment.mark_backfills_changed(counts)
    outlined = [pk for pk, by_outcome in counts.items() if sum(by_outcome.values()) > outlines.STORED_ABOVE]
    deployment.backfills.mirrored().filter(pk__in=outlined).update(sum_due=True)
