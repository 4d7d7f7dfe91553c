"""Asks Airflow whether production waits for something that an ordered backfill would take."""

from collections import defaultdict
from datetime import datetime
from functools import cached_property

from backfills import wording
from backfills.models import Backfill, BackfillRun
from backfills.pacing.estimate import runs_served
from backfills.planning.facts import TaskFacts
from backfills.progress.outcomes import IN_FLIGHT
from backfills.records import QUEUED, TaskRecord
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.tasks import Tasks


class Yielding:
    def __init__(self, backfill: Backfill, client: Client) -> None:
        self.backfill, self.client, self.dag_id = backfill, client, backfill.dag.name

    @cached_property
    def _tasks(self) -> list[TaskFacts]:
        chosen = self.backfill.task_ids
        return [task for task in self.client.tasks(self.dag_id) if chosen is None or task.task_id in chosen]

    @cached_property
    def most_at_once(self) -> int | None:
        return runs_served(self._tasks, self.client.pools() or {})

    def cause(self, now: datetime) -> str:
        """What it must yield to, to end a sentence. Empty if there is nothing."""
        return self._schedule(now) or self._pools()

    def _schedule(self, now: datetime) -> str:
        waiting = [run for run in self.client.runs(self.dag_id, states=[QUEUED]) if run.run_type == "scheduled"]
        ours = self._ours({run.run_id for run in waiting})
        if any((self.dag_id, run.run_id) not in ours for run in waiting):
            return f"a scheduled run of {self.dag_id}, which is waiting to start"
        due_at = self.client.next_run_due_at(self.dag_id)
        return f"a scheduled run of {self.dag_id}, which is due" if due_at and due_at <= now else ""

    def _pools(self) -> str:
        waiting = Tasks(self.client).scheduled_in({task.pool for task in self._tasks})
        ours = self._ours({run_id for (_, run_id), _ in waiting})
        paused = (
            set(self.backfill.deployment.dags.filter(is_paused=True).values_list("name", flat=True)) if waiting else ()
        )
        by_pool: dict[str, list[tuple[str, TaskRecord]]] = defaultdict(list)
        for (dag_id, run_id), task in waiting:
            if (dag_id, run_id) not in ours and not run_id.startswith("backfill__") and dag_id not in paused:
                by_pool[task.pool].append((dag_id, task))
        pools = (self.client.pools() or {}) if by_pool else {}
        for name, tasks in sorted(by_pool.items()):
            # Every task is scheduled for a moment. It waits only if the pool has no room for it and one of ours.
            pool = pools.get(name)
            if pool is None or 0 <= pool.slots <= pool.taken + sum(task.pool_slots for _, task in tasks):
                dags = wording.names(sorted({dag_id for dag_id, _ in tasks}), 3)
                return f"ordinary tasks of {dags}, which wait for pool {name}"
        return ""

    def _ours(self, run_ids: set[str]) -> set[tuple[str, str]]:
        """Those that some backfill has in flight. A run that was cleared keeps the id and the type that it had."""
        in_flight = BackfillRun.objects.filter(backfill__deployment=self.backfill.deployment_id, outcome__in=IN_FLIGHT)
        return {
            (dag_id, run_id)
            for field in ("run_id", "dag_run__run_id")
            for dag_id, run_id in in_flight.filter(**{f"{field}__in": run_ids}).values_list(
                "backfill__dag__name", field
            )
        }
