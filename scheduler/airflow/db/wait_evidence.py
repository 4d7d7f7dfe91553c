"""Reads the evidence for why a backfill waits. Each query keeps to what is unfinished."""

from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import Connection, and_, case, func, literal, null, or_, select

from backfills.progress.wait_evidence import AirflowHealth, OpenTask, Pool, Predecessor
from backfills.records import QUEUED, RUNNING, RunKey
from scheduler.airflow.db.schema import Schema, dag, dag_run, import_error, in_state, job, slot_pool, task_instance
from scheduler.airflow.db.statements import Statements

_COMPONENTS = {"SchedulerJob": "scheduler", "TriggererJob": "triggerer"}
_SETTLED = ("success", "skipped")
_OPEN = ("scheduled", QUEUED, RUNNING, "deferred", "up_for_retry", "up_for_reschedule")
RECENTLY = timedelta(seconds=20)


class DatabaseWaitEvidence:
    """Reads the evidence for why a backfill waits from Airflow's database."""

    def __init__(self, connection: Connection, schema: Schema) -> None:
        self._connection, self._schema, self._ask = connection, schema, Statements(connection)
        self._import_errors: dict[str, str | None] = {}
        self._examined: dict[str, dict[str, datetime]] = {}
        self._open_tasks: dict[RunKey, list[OpenTask]] = {}

    def expect(self, dag_ids: Collection[str], runs: Collection[RunKey]) -> None:
        self._read_import_errors(dag_ids)
        self._read_examined(dag_ids)
        self._read_open_tasks(runs)

    def health(self, now: datetime) -> AirflowHealth:
        startable, served = self._ordinary_runs(now)
        return AirflowHealth(
            heartbeats=self._heartbeats(), pools=self._pools(), ordinary_queued=startable, ordinary_being_served=served
        )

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

    def _ordinary_runs(self, now: datetime) -> tuple[int, int]:
        """How many could start, and so fill the scheduler's batch first, and how many it is serving."""
        run, is_running = dag_run.c, dag_run.c.state == RUNNING
        by_dag = (
            select(
                func.max(case((~dag.c.is_paused & ~dag.c.is_stale, dag.c.max_active_runs))).label("room"),
                func.count(case((is_running, 1))).label("running"),
                func.count(case((~is_running & (run.run_after <= now), 1))).label("due"),
                func.count(case((is_running & (run.last_scheduling_decision > now - RECENTLY), 1))).label("served"),
            )
            .select_from(dag_run.outerjoin(dag, dag.c.dag_id == run.dag_id))
            .where(or_(in_state(QUEUED), in_state(RUNNING)), run.backfill_id.is_(None))
            .group_by(run.dag_id)
            .subquery()
        ).c
        sums = select(func.sum(case((by_dag.running < by_dag.room, by_dag.due))), func.sum(by_dag.served))
        ((startable, served),) = self._ask.rows(sums)
        return int(startable or 0), int(served or 0)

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
        self._read_open_tasks([(dag_id, run_id) for run_id in run_ids])
        return {run_id: tasks for run_id in run_ids if (tasks := self._open_tasks.get((dag_id, run_id)))}

    def _read_open_tasks(self, keys: Collection[RunKey]) -> None:
        if not (self._schema.has_tasks and (wanted := set(keys) - self._open_tasks.keys())):
            return
        self._open_tasks |= {key: [] for key in wanted}
        task = task_instance.c
        query = select(*task["dag_id", "run_id", "task_id", "state", "pool", "pool_slots", "try_number"])
        query = query.add_columns(self._schema.optional(task_instance, "operator").label("operator"))
        query = query.where(or_(task.state.is_(None), task.state.in_(_OPEN)), self._schema.is_live_task)
        for row in self._ask.rows_of_runs(query.distinct().order_by(task.task_id), wanted):
            self._open_tasks[row.dag_id, row.run_id].append(
                OpenTask(
                    task_id=row.task_id,
                    state=row.state or "",
                    pool=row.pool,
                    pool_slots=row.pool_slots,
                    is_sensor="Sensor" in (row.operator or ""),
                    try_number=row.try_number - (row.state == "up_for_retry" and self._schema.has_row_per_try),
                )
            )

    def predecessor(
        self, dag_id: str, date: datetime, task_ids: Collection[str], *, catchup: bool
    ) -> Predecessor | None:
        """The run before `date`, if one of these tasks has not succeeded in it."""
        query = select(dag_run.c.run_id, dag_run.c.state).where(
            dag_run.c.dag_id == dag_id, dag_run.c.logical_date < date
        )
        if catchup:
            query = query.where(dag_run.c.run_type != "manual")
        previous = self._connection.execute(query.order_by(dag_run.c.logical_date.desc()).limit(1)).first()
        if previous is None:
            return None
        task = task_instance.c
        unsettled = and_(or_(task.state.is_(None), task.state.not_in(_SETTLED)), self._schema.is_live_task)
        query = select(task.task_id, task.state).where(task.dag_id == dag_id, task.run_id == previous.run_id, unsettled)
        row = self._connection.execute(query.where(task.task_id.in_(task_ids)).order_by(task.task_id).limit(1)).first()
        return (
            Predecessor(
                task_id=row.task_id, run_id=previous.run_id, run_state=previous.state, task_state=row.state or ""
            )
            if row
            else None
        )
