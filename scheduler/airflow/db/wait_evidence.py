"""Reads the evidence for why a backfill waits. Each query keeps to what is unfinished."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import Connection, and_, case, func, literal, null, or_, select

from backfills.progress.wait_evidence import (
    BUSY,
    MOST_UPSTREAM_RUNS,
    AirflowHealth,
    BusyTasks,
    OpenTask,
    Pool,
    Predecessor,
    Upstream,
    UpstreamRun,
    open_tasks_of,
)
from backfills.records import QUEUED, RUNNING, RunKey, TaskRecord
from scheduler.airflow.db import tasks
from scheduler.airflow.db.schema import Schema, dag, dag_run, import_error, in_state, job, slot_pool, task_instance
from scheduler.airflow.db.statements import Statements

_COMPONENTS = {"SchedulerJob": "scheduler", "TriggererJob": "triggerer"}
RECENTLY = timedelta(seconds=20)


class DatabaseWaitEvidence:
    """Reads the evidence for why a backfill waits from Airflow's database."""

    def __init__(self, connection: Connection, schema: Schema) -> None:
        self._connection, self._schema, self._ask = connection, schema, Statements(connection)
        self._import_errors: dict[str, str | None] = {}
        self._examined: dict[str, dict[str, datetime]] = {}
        self._tasks: dict[RunKey, list[TaskRecord]] = {}
        self._busy: list[BusyTasks] | None = None
        self._ordinary: dict[str, list[datetime]] | None = None

    def expect(self, dag_ids: Collection[str], runs: Collection[RunKey]) -> None:
        self._read_import_errors(dag_ids)
        self._read_examined(dag_ids)
        self._read_tasks(runs)

    def health(self, now: datetime) -> AirflowHealth:
        queued, served, of_backfills = self._competing_runs(now)
        return AirflowHealth(self._heartbeats(), self._pools(), queued, served, of_backfills)

    machinery = health  # Its released name.

    def _heartbeats(self) -> dict[str, datetime] | None:
        if not self._schema.can_read(job):
            return None
        query = select(job.c.job_type, func.max(job.c.latest_heartbeat))
        query = query.where(job.c.job_type.in_(_COMPONENTS), job.c.state == RUNNING).group_by(job.c.job_type)
        return {_COMPONENTS[kind]: time for kind, time in self._connection.execute(query) if time}

    def _pools(self) -> dict[str, Pool] | None:
        if not (self._schema.has_tasks and self._schema.can_read(slot_pool)):
            return None
        task = task_instance.c
        holds_a_slot = or_(task.state != "deferred", slot_pool.c.include_deferred)
        is_at_work = and_(task.state.in_((QUEUED, RUNNING, "deferred")), self._schema.is_live_task)
        holders = and_(task.pool == slot_pool.c.pool, is_at_work, holds_a_slot)
        query = (
            select(slot_pool.c.pool, slot_pool.c.slots, func.coalesce(func.sum(task.pool_slots), 0))
            .select_from(slot_pool.outerjoin(task_instance, holders))
            .group_by(slot_pool.c.pool, slot_pool.c.slots)
        )
        return {
            name: Pool(slots=slots or 0, taken=int(taken)) for name, slots, taken in self._connection.execute(query)
        }

    def _competing_runs(self, now: datetime) -> list[int]:
        """How many ordinary runs could start, how many the scheduler is serving, and how many runs of backfills."""
        run, is_running = dag_run.c, dag_run.c.state == RUNNING
        is_recent = run.last_scheduling_decision > now - RECENTLY
        by_dag = (
            select(
                func.max(case((~dag.c.is_paused & ~dag.c.is_stale, dag.c.max_active_runs))).label("room"),
                func.count(case((is_running, 1))).label("running"),
                func.count(case((~is_running & (run.run_after <= now), 1))).label("due"),
                func.count(case((is_running & is_recent, 1))).label("served"),
            )
            .select_from(dag_run.outerjoin(dag, dag.c.dag_id == run.dag_id))
            .where(or_(in_state(QUEUED), in_state(RUNNING)), run.backfill_id.is_(None))
            .group_by(run.dag_id)
            .subquery()
        ).c
        sums = select(func.sum(case((by_dag.running < by_dag.room, by_dag.due))), func.sum(by_dag.served))
        of_backfills = select(func.count()).where(in_state(RUNNING), run.backfill_id.is_not(None), is_recent)
        return [int(each or 0) for each in self._ask.rows(sums.add_columns(of_backfills.scalar_subquery()))[0]]

    def import_error(self, dag_id: str) -> str | None:
        """The last line of a DAG's import error. It is empty if we may not read it, and None if the DAG imports."""
        self._read_import_errors([dag_id])
        return self._import_errors[dag_id]

    def _read_import_errors(self, dag_ids: Collection[str]) -> None:
        if not (wanted := set(dag_ids) - self._import_errors.keys()):
            return
        self._import_errors |= dict.fromkeys(wanted)
        query = select(dag.c.dag_id, null())
        if self._schema.can_read(import_error) and self._schema.can_read(dag):
            same_name = import_error.c.filename == dag.c.relative_fileloc
            if self._schema.stores_whole_path_of_import_errors:
                same_name = import_error.c.filename.endswith(literal("/").concat(dag.c.relative_fileloc))
            same_file = and_(same_name, import_error.c.bundle_name == dag.c.bundle_name)
            query = select(dag.c.dag_id, import_error.c.stacktrace).select_from(dag.outerjoin(import_error, same_file))
        query = query.where(self._schema.optional(dag, "has_import_errors"))
        for dag_id, trace in self._ask.rows_in(query, dag.c.dag_id, wanted):
            self._import_errors[dag_id] = str(trace or "").strip().rpartition("\n")[2].rstrip(".")[:200]

    def examined_at(self, dag_id: str) -> dict[str, datetime]:
        """When a scheduler last looked at each running run of a DAG."""
        self._read_examined([dag_id])
        return self._examined[dag_id]

    def _read_examined(self, dag_ids: Collection[str]) -> None:
        if not (wanted := set(dag_ids) - self._examined.keys()):
            return
        self._examined |= {dag_id: {} for dag_id in wanted}
        query = select(*dag_run.c["dag_id", "run_id", "last_scheduling_decision", "start_date", "run_after"])
        for dag_id, run_id, *times in self._ask.rows_in(query.where(in_state(RUNNING)), dag_run.c.dag_id, wanted):
            self._examined[dag_id][run_id] = max(filter(None, times))

    def open_tasks(self, dag_id: str, run_ids: Collection[str]) -> dict[str, list[OpenTask]]:
        self._read_tasks([(dag_id, run_id) for run_id in run_ids])
        found = {run_id: open_tasks_of(self._tasks.get((dag_id, run_id), ())) for run_id in run_ids}
        return {run_id: each for run_id, each in found.items() if each}

    def _read_tasks(self, keys: Collection[RunKey]) -> None:
        if not (self._schema.has_tasks and (wanted := set(keys) - self._tasks.keys())):
            return
        found = tasks.read(self._ask, self._schema, wanted)
        self._tasks |= {key: found.get(key, []) for key in wanted}

    def predecessor(
        self, dag_id: str, date: datetime, task_ids: Collection[str], *, catchup: bool
    ) -> Predecessor | None:
        run = dag_run.c
        query = select(*run["run_id", "state", "logical_date", "end_date", "queued_at", "backfill_id"])
        query = query.where(run.dag_id == dag_id, run.logical_date < date)
        if catchup:
            query = query.where(run.run_type != "manual")
        row = self._connection.execute(query.order_by(run.logical_date.desc()).limit(1)).first()
        if row is None:
            return None
        self._read_tasks([(dag_id, row.run_id)])
        before = Predecessor(
            task_id="",
            run_id=row.run_id,
            run_state=row.state,
            task_state="",
            date=row.logical_date,
            since=row.end_date or row.queued_at,
            is_of_backfill=row.backfill_id is not None,
        )
        return before.unless_met(list(task_ids), self._tasks.get((dag_id, row.run_id), ()))

    def busy_tasks(self) -> list[BusyTasks]:
        if self._busy is None:
            task, queue = task_instance.c, self._schema.optional(task_instance, "queue")
            query = select(*task["dag_id", "task_id", "state"], func.coalesce(func.max(queue), ""), func.count())
            query = query.where(task.state.in_(BUSY), self._schema.is_live_task)
            self._busy = list(map(BusyTasks._make, self._ask.rows(query.group_by(*task["dag_id", "task_id", "state"]))))
        return self._busy

    def ordinary_runs(self) -> dict[str, list[datetime]]:
        if self._ordinary is None:
            run, self._ordinary = dag_run.c, defaultdict(list)
            query = select(run.dag_id, run.logical_date).join_from(dag_run, dag, dag.c.dag_id == run.dag_id)
            query = query.where(in_state(RUNNING), run.backfill_id.is_(None), run.logical_date.is_not(None))
            for dag_id, date in self._ask.rows(query.where(~dag.c.is_paused).order_by(run.logical_date)):
                self._ordinary[dag_id].append(date)
        return self._ordinary

    def upstream(self, dag_id: str, first: datetime, last: datetime) -> Upstream:
        query = select(dag.c.is_paused, dag.c.is_stale, self._schema.optional(dag, "next_dagrun"))
        row = self._connection.execute(query.where(dag.c.dag_id == dag_id)).first()
        run = dag_run.c
        runs = select(*run["run_id", "logical_date", "state", "end_date"])
        runs = runs.where(run.dag_id == dag_id, run.logical_date.between(first, last))
        runs = runs.order_by(run.end_date.is_not(None), run.end_date.desc()).limit(MOST_UPSTREAM_RUNS)
        is_paused, is_stale, next_date = row or (False, True, None)
        return Upstream(
            dag_id=dag_id,
            exists=not is_stale,
            is_paused=bool(is_paused),
            next_date=next_date,
            runs=list(map(UpstreamRun._make, self._ask.rows(runs))),
        )
