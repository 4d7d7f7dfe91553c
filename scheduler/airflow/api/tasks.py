"""Task instances and the evidence for waits, through the API. Answers are kept for one cycle."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import islice
from math import inf
from typing import Any

from backfills import wording
from backfills.progress.wait_evidence import (
    MOST_UPSTREAM_RUNS,
    AirflowHealth,
    BusyTasks,
    OpenTask,
    Predecessor,
    Upstream,
    UpstreamRun,
    open_tasks_of,
)
from backfills.records import (
    QUEUED,
    RUNNING,
    SCHEDULED,
    SKIPPED,
    SUCCESS,
    UNFINISHED,
    EventRecord,
    RunKey,
    RunTasks,
    Successes,
    TaskRecord,
    TryRecord,
)
from backfills.storage.batches import batched
from scheduler.airflow.api import rows
from scheduler.airflow.api.calls import dag_path, instance_path
from scheduler.airflow.api.client import Client, healthy_components, optional_time, required_time
from scheduler.airflow.api.release import region_of
from scheduler.airflow.db.wait_evidence import RECENTLY

# This route, unlike the others, is not held to 100 rows.
TASKS_PER_PAGE = 500
MOST_BUSY_TASKS = 2000


class Tasks:
    """Reads task tries, and the evidence for why a backfill waits, through the API."""

    def __init__(self, client: Client) -> None:
        self._client, self._api = client, client.api
        self._instances: dict[tuple[str, str], list[Any]] = {}
        self.running_rows: list[Any] = []
        self.dag_rows: dict[str, Any] = {}
        self._busy: list[BusyTasks] | None = None

    def _of(self, dag_id: str, run_ids: Collection[str]) -> list[Any]:
        for batch in batched([each for each in run_ids if (dag_id, each) not in self._instances], 50):
            found: dict[RunKey, list[Any]] = {(dag_id, run_id): [] for run_id in batch}
            for row in self._listed({"dag_ids": [dag_id], "dag_run_ids": batch}):
                found[dag_id, row["dag_run_id"]].append(row)
            self._instances |= found
        return [row for run_id in run_ids for row in self._instances[dag_id, run_id]]

    def _listed(self, filters: dict[str, Any]) -> Iterator[Any]:
        offset, total = 0, 1
        while offset < total:
            body = filters | {"page_limit": TASKS_PER_PAGE, "page_offset": offset, "order_by": "id"}
            page = self._api.call("POST", "/dags/~/dagRuns/~/taskInstances/list", json=body, is_read=True)
            yield from page["task_instances"]
            offset += len(page["task_instances"])
            total = page["total_entries"] if page["task_instances"] else 0

    def task_states(self, keys: Collection[RunKey]) -> dict[RunKey, list[TaskRecord]]:
        found = defaultdict(list)
        for dag_id in {dag_id for dag_id, _ in keys}:
            for row in self._of(dag_id, [run_id for its_dag, run_id in keys if its_dag == dag_id]):
                found[dag_id, row["dag_run_id"]].append(rows.task(row))
        return found

    def tasks_of(self, keys: Collection[RunKey], *, every_task: bool = False) -> dict[RunKey, RunTasks]:
        by_dag, found = defaultdict(list), {}
        for dag_id, run_id in keys:
            by_dag[dag_id].append(run_id)
        for dag_id, run_ids in by_dag.items():
            versions = self.dag_versions(dag_id, run_ids)
            for run_id in run_ids:
                tries = self.tries(dag_id, [run_id], every_task=every_task)
                found[dag_id, run_id] = RunTasks(tries=tries, versions=versions.get(run_id, ""))
        return found

    def tries(self, dag_id: str, run_ids: Collection[str], *, every_task: bool = False) -> list[TryRecord]:
        found: dict[tuple[Any, ...], TryRecord] = {}
        for row in self._of(dag_id, run_ids):
            current = rows.task_try(row, is_current=True)
            if current.try_number > 1:
                earlier = (rows.task_try(each, is_current=False) for each in self._all_tries(dag_id, row))
                found |= {each.identity: each for each in earlier}
            if every_task or current.try_number > 1 or current.note or current.state not in ("", SUCCESS, SKIPPED):
                found[current.identity] = current
        return list(found.values())

    def successes(self, keys: Collection[RunKey], task_ids: Collection[str]) -> dict[RunKey, Successes]:
        found: dict[RunKey, Successes] = defaultdict(dict)
        for dag_id in {dag_id for dag_id, _ in keys}:
            for row in self._of(dag_id, [run_id for its_dag, run_id in keys if its_dag == dag_id]):
                if row["task_id"] not in task_ids:
                    continue
                tries = [row] if row["state"] == SUCCESS or not row["try_number"] else self._all_tries(dag_id, row)
                if ends := [optional_time(each["end_date"]) for each in tries if each["state"] == SUCCESS]:
                    last = max(filter(None, ends), default=None)
                    found[dag_id, row["dag_run_id"]][row["task_id"], row["map_index"]] = last
        return found

    def _all_tries(self, dag_id: str, task: Any) -> list[Any]:
        path = instance_path(dag_id, task["dag_run_id"], task["task_id"], task["map_index"], region_of(task), "/tries")
        return list((self._client.find(path) or {}).get("task_instances", ()))

    def region(self, event: EventRecord, try_id: str) -> str:
        """The region of the try that a log row names."""
        for row in self._of(event.dag_id, [event.run_id]):
            is_candidate = region_of(row) and (row["task_id"], row["map_index"]) == (event.task_id, event.map_index)
            if is_candidate and row["try_number"] >= event.try_number:
                tries = [row] if row["try_number"] == event.try_number else self._all_tries(event.dag_id, row)
                if any(each["id"] == try_id for each in tries):
                    return region_of(row)
        return ""

    def dag_versions(self, dag_id: str, run_ids: Collection[str]) -> dict[str, str]:
        found = defaultdict(set)
        for row in self._of(dag_id, run_ids):
            if row["start_date"] and row.get("dag_version"):
                found[row["dag_run_id"]].add(row["dag_version"]["version_number"])
        return {run_id: wording.names([str(each) for each in sorted(numbers)]) for run_id, numbers in found.items()}

    def expect(self, dag_ids: Collection[str], runs: Collection[RunKey]) -> None:
        """Each DAG is asked about by itself, so that one that is refused holds up no other."""

    def health(self, now: datetime) -> AirflowHealth:
        health, heartbeats = self._api.call("GET", "/monitor/health"), {}
        for name in ("scheduler", "triggerer"):
            if last := optional_time((health.get(name) or {}).get(f"latest_{name}_heartbeat")):
                heartbeats[name] = last
        served = Counter(
            row["run_type"] == "backfill"
            for row in self.running_rows
            if (at := optional_time(row["last_scheduling_decision"])) and now - at < RECENTLY
        )
        return AirflowHealth(
            heartbeats=heartbeats,
            pools=self._client.pools(),
            ordinary_queued=None,
            ordinary_being_served=served[False],
            backfills_being_served=served[True],
            healthy=healthy_components(health),
        )

    machinery = health  # Its released name.

    def import_error(self, dag_id: str) -> str | None:
        return "" if self.dag_rows.get(dag_id, {}).get("has_import_errors") else None

    def examined_at(self, dag_id: str) -> dict[str, datetime]:
        running = (row for row in self.running_rows if row["dag_id"] == dag_id and row["start_date"])
        return {
            row["dag_run_id"]: max(
                required_time(row[name]) for name in ("start_date", "last_scheduling_decision") if row[name]
            )
            for row in running
        }

    def open_tasks(self, dag_id: str, run_ids: Collection[str]) -> dict[str, list[OpenTask]]:
        found = self.task_states([(dag_id, run_id) for run_id in run_ids])
        return {run_id: each for (_, run_id), tasks in found.items() if (each := open_tasks_of(tasks))}

    def predecessor(
        self, dag_id: str, date: datetime, task_ids: Collection[str], *, catchup: bool
    ) -> Predecessor | None:
        query = {"logical_date_lte": date.isoformat(), "order_by": "-logical_date", "limit": 2}
        types = {"run_type": ["scheduled", "backfill"]} if catchup else {}
        listed = self._api.call("GET", f"{dag_path(dag_id)}/dagRuns", params=query | types)["dag_runs"]
        row = next((row for row in listed if row["logical_date"] and required_time(row["logical_date"]) < date), None)
        if row is None:
            return None
        before = Predecessor(
            task_id="",
            run_id=row["dag_run_id"],
            run_state=row["state"] or RUNNING,
            task_state="",
            date=required_time(row["logical_date"]),
            since=optional_time(row["end_date"] or row["queued_at"]),
            is_of_backfill=row["run_type"] == "backfill",
        )
        return before.unless_met(list(task_ids), map(rows.task, self._of(dag_id, [before.run_id])))

    def busy_tasks(self) -> list[BusyTasks]:
        if self._busy is None:
            # Older releases refuse a state that they do not know.
            found = islice(self._listed({"state": [QUEUED, RUNNING, "deferred"]}), MOST_BUSY_TASKS)
            counts = Counter((row["dag_id"], row["task_id"], row["state"], row["queue"] or "") for row in found)
            self._busy = [BusyTasks(*key, instances) for key, instances in counts.items()]
        return self._busy

    def scheduled_in(self, pools: Collection[str]) -> list[tuple[RunKey, TaskRecord]]:
        """The tasks of all DAGs that are ready to run in these pools, and have no slot yet."""
        found = islice(self._listed({"state": [SCHEDULED], "pool": sorted(pools)}), MOST_BUSY_TASKS)
        return [((row["dag_id"], row["dag_run_id"]), rows.task(row)) for row in found]

    def ordinary_runs(self) -> dict[str, list[datetime]]:
        found: dict[str, list[datetime]] = defaultdict(list)
        for row in self.running_rows:
            is_paused = self.dag_rows.get(row["dag_id"], {}).get("is_paused")
            if row["run_type"] != "backfill" and row["logical_date"] and not is_paused:
                insort(found[row["dag_id"]], required_time(row["logical_date"]))
        return found

    def upstream(self, dag_id: str, first: datetime, last: datetime) -> Upstream:
        if dag_id not in self.dag_rows and (row := self._client.find(dag_path(dag_id))):
            self.dag_rows[dag_id] = row
        if dag_id not in self.dag_rows:
            return Upstream(dag_id, exists=False)
        dag = rows.dag(self.dag_rows[dag_id])
        query = {"logical_date_gte": first.isoformat(), "logical_date_lte": last.isoformat()}
        query |= {"order_by": "-end_date", "limit": str(MOST_UPSTREAM_RUNS)}
        page = self._api.call("GET", f"{dag_path(dag_id)}/dagRuns", params=query)
        listed = page["dag_runs"]
        if page["total_entries"] > len(listed):  # Some kinds of database put the unfinished ones last.
            unfinished = query | {"state": UNFINISHED}
            listed = [*self._api.call("GET", f"{dag_path(dag_id)}/dagRuns", params=unfinished)["dag_runs"], *listed]
        runs = {
            UpstreamRun(
                row["dag_run_id"], required_time(row["logical_date"]), row["state"], optional_time(row["end_date"])
            )
            for row in listed
            if row["logical_date"]
        }
        in_order = sorted(runs, key=lambda run: -run.end_date.timestamp() if run.end_date else -inf)
        return Upstream(dag_id, not dag.is_stale, dag.is_paused, dag.next_date, in_order[:MOST_UPSTREAM_RUNS])
