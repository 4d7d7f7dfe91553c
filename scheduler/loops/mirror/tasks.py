"""Mirrors the tasks of backfills' runs: those in flight or changed in each cycle, and the others in the background."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import F, Q, QuerySet

from backfills import findings
from backfills.detectors.work import ORDINARY_RUNS_COMPARED, Habits
from backfills.following import clears
from backfills.models import Backfill, BackfillRun, Deployment, TaskTry
from backfills.models.changes import assign
from backfills.progress import failures, stored_tasks
from backfills.progress.outcomes import LOST, UNSETTLED, Outcome
from backfills.progress.reruns import Rerun
from backfills.progress.status import ACTIVE, Status
from backfills.progress.stored_tasks import Column, Place
from backfills.progress.task_matrix import RunState
from backfills.progress.task_states import RunSpan, TaskCell, TaskState, cells_of
from backfills.records import FAILED, Origin, RunKey, TaskRecord, TryRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.airflow.reading import AirflowSnapshot, Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.polling_policy import polling_policy_for

MOST_BACKFILLS_PER_CYCLE = 100
_GREEN = (Outcome.SUCCESS, Outcome.MARKED_SUCCESS)
_NOT_IN_AIRFLOW = (*LOST, Outcome.WAITING, Outcome.SKIPPED)
_FIELDS = (
    *("pk", "backfill", "ordinal", "outcome", "queued_at", "start_date", "end_date", "tasks_due"),
    *("dag_run", "dag_run__dag__name", "dag_run__run_id", "dag_run__queued_at", "dag_run__bundle_version"),
    "stored_rerun",
)


class _Run(NamedTuple):
    pk: int
    backfill_pk: int
    ordinal: int
    outcome: str
    queued_at: datetime | None
    start_date: datetime | None
    end_date: datetime | None
    is_due: bool
    dag_run_pk: int
    dag_id: str
    run_id: str
    last_queued_at: datetime | None
    bundle_version: str
    stored_rerun: Any

    @property
    def key(self) -> RunKey:
        return self.dag_id, self.run_id

    @property
    def is_readable(self) -> bool:
        """Whether its tasks in Airflow are still this backfill's. The release loop may not have seen a clear yet."""
        has_moved_on = self.queued_at and self.last_queued_at and self.last_queued_at > self.queued_at
        return self.outcome not in _NOT_IN_AIRFLOW and not has_moved_on


class TaskMirror:
    """One cycle's share of the work."""

    def __init__(self, deployment: Deployment, lease: Lease, reader: Reader, now: datetime) -> None:
        self.deployment, self.lease, self.reader, self.now = deployment, lease, reader, now
        self.policy = polling_policy_for(deployment)
        self.backfills = deployment.backfills.filter(removed_at=None).select_related("dag", "deployment")
        resting = setbacks.resting(deployment, setbacks.Part.TASKS)
        self.readable = self.backfills.exclude(dag__name__in=resting).exclude(is_ordered=False, read_due=True)
        self._swept: dict[Backfill, int | None] = {}

    def run(self, *, of_running_runs: bool, in_background: bool) -> bool:
        """Read and store some runs' tasks, and review their backfills. True if more are waiting."""
        most = self.policy.runs_with_tasks_per_cycle
        ours = BackfillRun.objects.filter(backfill__deployment=self.deployment)
        runs = _runs(ours.filter(tasks_due=True, backfill__in=self.readable.values("pk")), most)
        has_more = len(runs) == most
        if of_running_runs:
            moving = self.readable.filter(status__in=ACTIVE, dag__is_paused=False).values("pk")
            runs += _runs(BackfillRun.objects.filter(backfill__in=moving, outcome=Outcome.RUNNING, tasks_due=False))
        if not has_more:
            swept, has_more = self._sweep(most, in_background=in_background)
            runs += swept
        if not (runs or self._swept):
            return has_more
        backfills = self.backfills.in_bulk({run.backfill_pk for run in runs} | {each.pk for each in self._swept})
        tasks, unread = self._read(runs, backfills)
        self._store([run for run in runs if run.dag_id not in unread], tasks, backfills, unread)
        return has_more and not unread

    def _sweep(self, room: int, *, in_background: bool) -> tuple[list[_Run], bool]:
        """The next runs of the backfills whose tasks have not all been read once, and whether there are more."""
        owed = self.readable.filter(tasks_read_upto__isnull=False).exclude(status=Status.READING)
        is_urgent = Q(status__in=ACTIVE) | Q(wants_tasks=True)
        wanted = owed.filter(is_urgent | Q(wants_tasks=None) if in_background else is_urgent)
        if self.deployment.is_api_only:  # The rules need the DAG's graph, which comes within a few cycles.
            refused = setbacks.resting(self.deployment, setbacks.Part.DETAILS)
            wanted = wanted.filter(Q(dag__defined_at__isnull=False) | Q(dag__name__in=refused))
        order = (F("ended_at").desc(nulls_first=True), "-pk")
        due = list(wanted.order_by(*order).defer("dag__stored_definition")[:MOST_BACKFILLS_PER_CYCLE])
        if in_background and any(each.wants_tasks is None for each in due):
            self._choose()
            return self._sweep(room, in_background=in_background)
        begun = BackfillRun.objects.filter(start_date__isnull=False).exclude(outcome__in=_NOT_IN_AIRFLOW)
        small = []
        for backfill in due:
            if backfill.tasks_read_upto or backfill.total > room:
                break
            small.append(backfill)
            room -= backfill.total
        runs = _runs(begun.filter(Among("backfill", [each.pk for each in small])), is_ready=False)
        self._swept = dict.fromkeys(small)
        if room and (large := next(iter(due[len(small) :]), None)):
            later = begun.filter(backfill=large, ordinal__gt=large.tasks_read_upto).order_by("ordinal")
            page = _runs(later, room, is_ready=False)
            self._swept[large] = page[-1].ordinal if len(page) == room else None
            runs += page
        is_done = len(self._swept) == len(due) < MOST_BACKFILLS_PER_CYCLE and not any(self._swept.values())
        return runs, not is_done

    def _choose(self) -> None:
        """Decide which backfills get their tasks unasked: the unfinished, and the latest that fit the setting."""
        room, chosen, passed = settings.BACKFILLWATCH_TASK_RUNS, list[int](), list[int]()
        rows = self.backfills.exclude(status=Status.READING).order_by(F("ended_at").desc(nulls_first=True), "-pk")
        for pk, status, counts, wants_tasks in rows.values_list("pk", "status", "counts", "wants_tasks"):
            size = 0 if status in ACTIVE else sum(counts.values())
            fits = size <= room
            room -= size * fits
            if wants_tasks is None:
                (chosen if fits else passed).append(pk)
        with self.lease.transaction():
            Backfill.objects.filter(Among("id", chosen)).update(wants_tasks=True)
            Backfill.objects.filter(Among("id", passed), wants_tasks=None).update(wants_tasks=False)

    def _read(
        self, runs: list[_Run], backfills: dict[int, Backfill]
    ) -> tuple[dict[RunKey, Sequence[TaskRecord]], set[str]]:
        """The tasks of these runs, and the DAGs of which they could not be read."""
        tasks: dict[RunKey, Sequence[TaskRecord]] = {}
        unread: set[str] = set()
        if not (readable := [run for run in runs if run.is_readable]):
            return tasks, unread
        with self.reader.snapshot() as airflow:

            def fetch(part: list[_Run]) -> None:
                tasks.update(airflow.task_states({run.key for run in part}))
                skipping = (run for run in part if any(task.state == "skipped" for task in tasks.get(run.key, ())))
                for pk in {run.backfill_pk for run in skipping if run.outcome in _GREEN}:
                    _learn_habits(backfills[pk], airflow)

            for dag_id, part in self.policy.parts(readable, lambda run: run.dag_id):
                if not setbacks.succeeds(self.deployment, setbacks.Part.TASKS, dag_id, partial(fetch, part)):
                    unread |= {run.dag_id for run in part}
        return tasks, unread

    def _store(
        self,
        runs: list[_Run],
        tasks: dict[RunKey, Sequence[TaskRecord]],
        backfills: dict[int, Backfill],
        unread: set[str],
    ) -> None:
        columns = _columns(runs, tasks, backfills)
        update = stored_tasks.Update(columns)
        states: dict[int, set[str]] = defaultdict(set)
        for (pk, _), column in columns.items():
            states[pk].update(cell.state for cell in (column.cells or {}).values())
        swept = {each.pk: upto for each, upto in self._swept.items() if each.dag.name not in unread}
        done = [run for run in runs if run.is_due]
        if not (update.changed_backfills or swept or done):
            return
        with self.lease.transaction():
            update.save()
            _note_done(done)
            _note_cleared_tasks(runs, tasks, backfills)
            # A sweep in parts may have met its failures in an earlier one.
            suspects = {pk for pk, upto in swept.items() if backfills[pk].tasks_read_upto}
            suspects |= {pk for pk, found in states.items() if found & {TaskState.FAILED, TaskState.SKIPPED}}
            suspects |= {pk for pk, backfill in backfills.items() if backfill.caveat}
            for pk, upto in swept.items():
                backfills[pk].tasks_read_upto = upto
            bulk.save([backfills[pk] for pk in swept], ["tasks_read_upto"])
            bulk.save([backfills[pk] for pk in suspects if backfills[pk].stored_habits], ["stored_habits"])
            for pk in suspects & {*swept, *(run.backfill_pk for run in done)}:
                if backfills[pk].tasks_read_upto is None:
                    findings.review_work(backfills[pk], self.now, is_first_read=pk in swept)
            troubled = {TaskState.FAILED, TaskState.RETRYING, TaskState.RETRIED}
            for pk in update.changed_backfills:
                if states[pk] & troubled:
                    failures.ask_for_recent_errors(backfills[pk], self.now)
            self.deployment.mark_backfills_changed(
                {*update.changed_backfills, *swept, *(run.backfill_pk for run in done)}
            )


def _runs(rows: QuerySet[BackfillRun], most: int | None = None, *, is_ready: bool = True) -> list[_Run]:
    """With `is_ready`, only those whose tries have been read, since a cell tells of retries."""
    rows = rows.filter(dag_run__isnull=False)
    if is_ready:
        rows = rows.filter(Q(dag_run__tries_due=False) | Q(dag_run__removed_at__isnull=False))
    return list(map(_Run._make, rows.values_list(*_FIELDS)[:most]))


def _note_done(runs: Sequence[_Run]) -> None:
    """The release loop may have changed a run meanwhile, which then stays due."""
    rows = BackfillRun.objects.select_for_update().filter(Among("id", [run.pk for run in runs]))
    as_read = {(run.pk, run.outcome, run.queued_at, run.end_date) for run in runs}
    unchanged = [row[0] for row in rows.values_list("pk", "outcome", "queued_at", "end_date") if row in as_read]
    BackfillRun.objects.filter(Among("id", unchanged)).update(tasks_due=False)


def _note_cleared_tasks(
    runs: Sequence[_Run], tasks: dict[RunKey, Sequence[TaskRecord]], backfills: dict[int, Backfill]
) -> None:
    """Stores which tasks a clear took in. Its request would not tell: Airflow adds those downstream, and more."""
    found: dict[Backfill, tuple[set[str], set[str]]] = {}
    for run in runs:
        if (backfill := backfills[run.backfill_pk]).origin == Origin.CLEAR and (records := tasks.get(run.key)):
            known = backfill.following
            cleared, left = found.setdefault(backfill, (set(known.cleared_tasks), set(known.left_tasks)))
            left_here = clears.left_alone(records, backfill.dag.definition.graph, backfill.created_at)
            cleared |= {task.task_id for task in records} - left_here
            left |= left_here
    for backfill, (cleared, left) in found.items():
        in_order = backfill.dag.definition.graph.in_order(cleared)
        changed = assign(
            backfill, {"stored_following": backfill.following_with(cleared_tasks=in_order, left_tasks=sorted(left))}
        )
        backfill.save(update_fields=changed + assign(backfill, {"task_ids": backfill.following.task_ids}))


def _learn_habits(backfill: Backfill, airflow: AirflowSnapshot) -> None:
    if backfill.stored_habits is None:
        run_ids = airflow.scheduled_successes(backfill.dag.name, ORDINARY_RUNS_COMPARED)
        tasks = airflow.task_states([(backfill.dag.name, run_id) for run_id in run_ids])
        backfill.stored_habits = Habits.of(tasks.values()).to_stored()


def _columns(
    runs: list[_Run], tasks: dict[RunKey, Sequence[TaskRecord]], backfills: dict[int, Backfill]
) -> dict[Place, Column]:
    timeouts = {pk: backfill.dag.definition.run_timeout_seconds for pk, backfill in backfills.items()}
    failed_tries, found = _failed_tries(runs), {}
    for run in runs:
        if run.outcome in LOST:
            state = RunState.SUPERSEDED if run.outcome == Outcome.TAKEN_OVER else RunState.OTHER
            found[run.backfill_pk, run.ordinal] = Column(state, cells=None)
        elif run.is_readable and (records := tasks.get(run.key)):
            span = RunSpan(run.outcome == Outcome.FAILED, run.start_date, run.end_date, timeouts[run.backfill_pk])
            since = run.start_date or backfills[run.backfill_pk].created_at
            retried = [each for each in failed_tries[run.dag_run_pk] if each.start_date and each.start_date >= since]
            took = run.end_date - run.start_date if run.start_date and run.end_date else None
            state = RunState.UNFINISHED if run.outcome in UNSETTLED else RunState.OTHER
            found[run.backfill_pk, run.ordinal] = Column(
                run=RunState.GREEN if run.outcome in _GREEN else state,
                cells=_cells(run, backfills[run.backfill_pk], records, span, retried),
                seconds=round(took.total_seconds()) if took is not None and run.outcome == Outcome.SUCCESS else None,
                bundle_version=run.bundle_version,
            )
    return found


def _cells(
    run: _Run, backfill: Backfill, tasks: Sequence[TaskRecord], span: RunSpan, retried: Sequence[TryRecord]
) -> dict[str, TaskCell]:
    """Those of the backfill's own tasks. One that it has spared or has yet to clear still shows an earlier result."""
    rerun = Rerun.from_stored(run.stored_rerun) if run.stored_rerun else None
    if backfill.origin == Origin.CLEAR:
        # An old failure stays in sight: it is why the run fails again, or is still to be mended.
        left = clears.left_alone(tasks, backfill.dag.definition.graph, backfill.created_at)
        tasks = [task for task in tasks if task.task_id not in left or task.state == FAILED]
    elif (chosen := rerun.chosen(backfill.task_ids) if rerun else backfill.task_ids) is not None:
        tasks = [task for task in tasks if task.task_id in chosen]
    cells = cells_of(tasks, span, retried)
    if rerun:
        owed = {task_id for task_id, _ in rerun.owed}
        kept = {task_id for task_id, map_index in rerun.spared if map_index < 0}
        cells |= {task_id: TaskCell(TaskState.NOT_STARTED.value) for task_id in owed & cells.keys()}
        cells |= {task_id: TaskCell(TaskState.KEPT.value) for task_id in kept & cells.keys()}
    return cells


def _failed_tries(runs: list[_Run]) -> dict[int, list[TryRecord]]:
    """By the id of its run, each try that failed and has been followed by another."""
    rows = TaskTry.objects.filter(Among("dag_run", [run.dag_run_pk for run in runs]), is_current=False, is_kept=False)
    names = ("dag_run", "task_id", "map_index", "try_number", "state", "start_date", "end_date")
    found = defaultdict(list)
    for pk, *fields in bulk.select(rows.filter(state__in=[FAILED, "up_for_retry"]), *names):
        found[pk].append(TryRecord._make(("", *fields, False, "", "")))
    return found
