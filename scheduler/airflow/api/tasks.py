"""Task instances and the evidence for waits, through the API. Answers are kept for one cycle."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any

from backfills import wording
from backfills.progress.wait_evidence import AirflowHealth, OpenTask, Pool, Predecessor
from backfills.records import RUNNING, SUCCESS, EventRecord, RunKey, RunTasks, TryRecord
from backfills.storage.batches import batched
from scheduler.airflow.api import rows
from scheduler.airflow.api.client import Client, dag_path, instance_path, optional_time, required_time
from scheduler.airflow.api.release import last_try_begun, region_of
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.db.wait_evidence import RECENTLY

_DONE = (SUCCESS, "skipped")
_ENDED = (*_DONE, "failed", "upstream_failed", "removed")


class Tasks:
    """Reads task tries, and the evidence for why a backfill waits, through the API."""

    def __init__(self, client: Client) -> None:
        self._client, self._api = client, client.api
        self._instances: dict[tuple[str, str], list[Any]] = {}
        self.running_rows: list[Any] = []
        self.dag_rows: dict[str, Any] = {}

    def _of(self, dag_id: str, run_ids: Collection[str]) -> list[Any]:
        for batch in batched([each for each in run_ids if (dag_id, each) not in self._instances], 50):
            self._instances |= {(dag_id, run_id): [] for run_id in batch}
            body, offset, total = {"dag_ids": [dag_id], "dag_run_ids": batch, "page_limit": 100, "order_by": "id"}, 0, 1
            while offset < total:
                page = self._api.call(
                    "POST", "/dags/~/dagRuns/~/taskInstances/list", json=body | {"page_offset": offset}, is_read=True
                )
                for row in page["task_instances"]:
                    self._instances[dag_id, row["dag_run_id"]].append(row)
                offset, total = (
                    offset + len(page["task_instances"]),
                    page["total_entries"] if page["task_instances"] else 0,
                )
        return [row for run_id in run_ids for row in self._instances[dag_id, run_id]]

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
            if every_task or current.try_number > 1 or current.state not in ("", *_DONE):
                found[current.identity] = current
        return list(found.values())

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
        try:
            pools = {
                row["name"]: Pool(slots=row["slots"], taken=row["occupied_slots"])
                for row in self._api.pages("/pools", "pools")
            }
        except ApiError as error:
            if error.status != 403:
                raise
            pools = None
        ordinary = (row for row in self.running_rows if row["run_type"] != "backfill")
        examined = filter(None, (optional_time(row["last_scheduling_decision"]) for row in ordinary))
        return AirflowHealth(
            heartbeats=heartbeats,
            pools=pools,
            ordinary_queued=None,
            ordinary_being_served=sum(1 for at in examined if now - at < RECENTLY),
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
        found = defaultdict(list)
        for row in self._of(dag_id, run_ids):
            if row["state"] not in _ENDED:
                task = OpenTask(
                    task_id=row["task_id"],
                    state=row["state"] or "",
                    pool=row["pool"],
                    pool_slots=row["pool_slots"],
                    is_sensor="Sensor" in (row["operator"] or ""),
                    try_number=last_try_begun(row),
                )
                found[row["dag_run_id"]].append(task)
        return found

    def predecessor(
        self, dag_id: str, date: datetime, task_ids: Collection[str], *, catchup: bool
    ) -> Predecessor | None:
        query = {"logical_date_lte": date.isoformat(), "order_by": "-logical_date", "limit": 2}
        types = {"run_type": ["scheduled", "backfill"]} if catchup else {}
        listed = self._api.call("GET", f"{dag_path(dag_id)}/dagRuns", params=query | types)["dag_runs"]
        previous = next((row for row in listed if required_time(row["logical_date"]) < date), None)
        for row in self._of(dag_id, [previous["dag_run_id"]]) if previous else ():
            if previous and row["task_id"] in task_ids and row["state"] not in _DONE:
                return Predecessor(
                    task_id=row["task_id"],
                    run_id=row["dag_run_id"],
                    run_state=previous["state"] or RUNNING,
                    task_state=row["state"] or "",
                )
        return None
