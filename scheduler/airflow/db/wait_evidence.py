"""Reads the evidence for why a backfill waits. Each query keeps to what is unfinished."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import Connection, and_, case, func, literal, or_, select

from backfills.progress.wait_evidence import AirflowHealth, OpenTask, Pool, Predecessor
from backfills.records import QUEUED, RUNNING
from backfills.storage.batches import batched
from scheduler.airflow.db.schema import Schema, dag, dag_run, import_error, in_state, job, slot_pool, task_instance

_COMPONENTS = {"SchedulerJob": "scheduler", "TriggererJob": "triggerer"}
_SETTLED = ("success", "skipped")
_OPEN = ("scheduled", QUEUED, RUNNING, "deferred", "up_for_retry", "up_for_reschedule")
RECENTLY = timedelta(seconds=20)


class DatabaseWaitEvidence:
    """Reads the evidence for why a backfill waits from Airflow's database."""

    def __init__(self, connection: Connection, schema: Schema) -> None:
        self._connection, self._schema = connection, schema

    def health(self, now: datetime) -> AirflowHealth:
        ordinary = dag_run.c.backfill_id.is_(None)
        served = select(func.count()).where(
            in_state(RUNNING), ordinary, dag_run.c.last_scheduling_decision > now - RECENTLY
        )
        return AirflowHealth(
            heartbeats=self._heartbeats(),
            pools=self._pools(),
            ordinary_queued=self._startable(now),
            ordinary_being_served=self._connection.scalar(served) or 0,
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

    def _startable(self, now: datetime) -> int:
        """Queued ordinary runs of DAGs that have room: these fill the scheduler's batch first."""
        is_due = and_(dag_run.c.state == QUEUED, dag_run.c.run_after <= now)
        query = (
            select(
                dag.c.max_active_runs, func.count(case((dag_run.c.state == RUNNING, 1))), func.count(case((is_due, 1)))
            )
            .select_from(dag_run.join(dag, dag.c.dag_id == dag_run.c.dag_id))
            .where(or_(in_state(QUEUED), in_state(RUNNING)), dag_run.c.backfill_id.is_(None))
            .where(~dag.c.is_paused, ~dag.c.is_stale)
            .group_by(dag.c.dag_id, dag.c.max_active_runs)
        )
        return sum(queued for limit, running, queued in self._connection.execute(query) if running < (limit or 0))

    def import_error(self, dag_id: str) -> str | None:
        """The last line of a DAG's import error. It is empty if we may not read it, and None if the DAG imports."""
        has_errors = self._schema.optional(dag, "has_import_errors")
        if not self._connection.scalar(select(has_errors).where(dag.c.dag_id == dag_id)):
            return None
        if not (self._schema.can_read(import_error) and self._schema.can_read(dag)):
            return ""
        same_name = import_error.c.filename == dag.c.relative_fileloc
        if self._schema.stores_whole_path_of_import_errors:
            same_name = import_error.c.filename.endswith(literal("/").concat(dag.c.relative_fileloc))
        same_file = and_(same_name, import_error.c.bundle_name == dag.c.bundle_name)
        trace = self._connection.scalar(select(import_error.c.stacktrace).where(same_file, dag.c.dag_id == dag_id))
        return str(trace or "").strip().rpartition("\n")[2].rstrip(".")[:200]

    def examined_at(self, dag_id: str) -> dict[str, datetime]:
        """When a scheduler last looked at each running run of a DAG."""
        columns = dag_run.c["run_id", "last_scheduling_decision", "start_date", "run_after"]
        rows = self._connection.execute(select(*columns).where(in_state(RUNNING), dag_run.c.dag_id == dag_id))
        return {run_id: max(filter(None, times)) for run_id, *times in rows}

    def open_tasks(self, dag_id: str, run_ids: Collection[str]) -> dict[str, list[OpenTask]]:
        task, found = task_instance.c, defaultdict(list)
        query = select(*task["run_id", "task_id", "state", "pool", "pool_slots", "operator", "try_number"])
        query = query.where(task.dag_id == dag_id, or_(task.state.is_(None), task.state.in_(_OPEN))).distinct()
        query = query.where(self._schema.is_live_task)
        for batch in batched(run_ids if self._schema.has_tasks else ()):
            rows = self._connection.execute(query.where(task.run_id.in_(batch)).order_by(task.task_id))
            for run_id, task_id, state, pool, slots, operator, try_number in rows:
                is_sensor = "Sensor" in (operator or "")
                found[run_id].append(
                    OpenTask(
                        task_id=task_id,
                        state=state or "",
                        pool=pool,
                        pool_slots=slots,
                        is_sensor=is_sensor,
                        try_number=try_number - (state == "up_for_retry" and self._schema.has_row_per_try),
                    )
                )
        return found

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
