"""What we ask of Airflow's REST API, in our own words."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from backfills.planning.facts import DagFacts, ExistingRun, Param, Period, TaskFacts
from backfills.planning.task_graph import DEFAULT_POOL
from backfills.progress.wait_evidence import Pool
from backfills.records import Instance, RunKey
from scheduler.airflow import events, releases
from scheduler.airflow.api import logs
from scheduler.airflow.api.calls import (
    Call,
    clear_call,
    clear_task_call,
    dag_path,
    instance_path,
    mark_call,
    run_path,
    task_path,
    trigger_call,
)
from scheduler.airflow.api.release import region_query
from scheduler.airflow.api.rest import Api, ApiError

# Airflow lists and creates runs one by one, within the request.
DRY_RUN_TIMEOUT_SECONDS = 900
CREATE_TIMEOUT_SECONDS = 3 * 3600
HEALTH_TIMEOUT_SECONDS = 3
LONGEST_NOTE = 1000
_SIGNED = " through backfillwatch."
_DURATION = TypeAdapter(timedelta)
_NOT_PERIODIC = (None, "", "None", "@once", "@continuous", "Asset", "Partitioned Asset")


class CreateBackfill(NamedTuple):
    """A request for a native backfill."""

    dag_id: str
    first: datetime
    last: datetime
    reprocess: str
    cap: int = 1
    is_reversed: bool = False
    conf: dict[str, Any] | None = None
    run_on_latest: bool | None = None
    zone: tzinfo = UTC
    """The bounds are written in it, for a timetable that reads their wall time and ignores their offset."""

    def body(self) -> dict[str, Any]:
        body = {
            "dag_id": self.dag_id,
            "from_date": self.first.astimezone(self.zone).isoformat(),
            "to_date": self.last.astimezone(self.zone).isoformat(),
            "reprocess_behavior": self.reprocess,
            "max_active_runs": self.cap,
            "run_backwards": self.is_reversed,
        }
        # Left out unless set: an empty conf would replace a re-run's own, and 3.0 lacks the other field.
        optional = {"dag_run_conf": self.conf or None, "run_on_latest_version": self.run_on_latest}
        return body | {name: value for name, value in optional.items() if value is not None}


class NativeBackfill(NamedTuple):
    """A backfill as Airflow's API describes it."""

    airflow_id: int
    first: datetime
    last: datetime
    reprocess: str
    cap: int
    is_paused: bool
    created_at: datetime
    is_closed: bool


class Client:
    def __init__(self, api: Api) -> None:
        self.api = api

    def dag(self, dag_id: str) -> DagFacts | None:
        """Reads a DAG's facts, but not its tasks, which few callers need. None if Airflow has no such DAG."""
        details = self.find(f"{dag_path(dag_id)}/details")
        if details is None:
            # The details of a DAG whose file is gone may be gone too.
            details = self.find(dag_path(dag_id))
            if details is None:
                return None
        version = self.api.call("GET", "/version")["version"]
        schedule, timeout = details.get("timetable_summary"), details.get("dag_run_timeout")
        return DagFacts(
            dag_id=dag_id,
            airflow_version=releases.numbers(version),
            schedule="" if schedule in (None, "None") else schedule,
            is_periodic=details.get("timetable_periodic", schedule not in _NOT_PERIODIC),
            is_partitioned=bool(details.get("timetable_partitioned")),
            is_paused=bool(details["is_paused"]),
            is_draining=details.get("scheduling_state") == "draining",
            is_stale=bool(details["is_stale"]),
            catchup=bool(details.get("catchup")),
            max_active_runs=details.get("max_active_runs") or 0,
            start_date=optional_time(details.get("start_date")),
            end_date=optional_time(details.get("end_date")),
            next_date=optional_time(details.get("next_dagrun_logical_date")),
            next_interval_end=optional_time(details.get("next_dagrun_data_interval_end")),
            allowed_run_types=details.get("allowed_run_types"),
            params={name: _param(param) for name, param in (details.get("params") or {}).items()},
            run_timeout_seconds=_DURATION.validate_python(timeout).total_seconds() if timeout else None,
            max_active_tasks=details.get("max_active_tasks"),
            most_failed_runs=details.get("max_consecutive_failed_dag_runs") or 0,
            version_number=(details.get("latest_dag_version") or {}).get("version_number"),
            bundle_version=details.get("bundle_version") or "",
        )

    def has_dags(self) -> bool:
        return bool(self.api.call("GET", "/dags", params={"limit": 1})["dags"])

    def require_access_to_runs(self) -> None:
        """Raises ApiError unless this user may list the runs of all DAGs."""
        self.api.call("GET", "/dags/~/dagRuns", params={"limit": 1})

    def healthy_components(self) -> set[str]:
        """Which of its scheduler and triggerer Airflow calls healthy. Empty if it does not say so at once."""
        with suppress(ApiError):
            return healthy_components(self.api.get_open("/monitor/health", timeout=HEALTH_TIMEOUT_SECONDS))
        return set()

    def tasks(self, dag_id: str) -> list[TaskFacts]:
        return [
            TaskFacts(
                task_id=task["task_id"],
                start_date=optional_time(task.get("start_date")),
                end_date=optional_time(task.get("end_date")),
                depends_on_past=bool(task.get("depends_on_past")),
                is_latest_only="LatestOnly" in str(task.get("class_ref")),
                is_teardown=task.get("trigger_rule") == "all_done_setup_success",
                downstream=sorted(task.get("downstream_task_ids") or ()),
                waits_for_downstream=bool(task.get("wait_for_downstream")),
                pool=task.get("pool") or DEFAULT_POOL,
                pool_slots=int(task.get("pool_slots") or 1),
                trigger_rule=task.get("trigger_rule") or "all_success",
                triggers_a_dag="TriggerDagRun" in str(task.get("class_ref")),
                operator=(task.get("class_ref") or {}).get("class_name") or "",
            )
            for task in self.api.call("GET", f"{dag_path(dag_id)}/tasks")["tasks"]
        ]

    def pools(self) -> dict[str, Pool] | None:
        """Every pool by name. None if this user may not read them all."""
        try:
            rows = list(self.api.pages("/pools", "pools"))
        except ApiError as error:
            if error.status != 403:
                raise
            return None
        pools = {row["name"]: Pool(slots=row["slots"], taken=row["occupied_slots"]) for row in rows}
        # Airflow always has that one, so a list without it shows only the pools that this user may see.
        return pools if DEFAULT_POOL in pools else None

    def downstream_dags(self, dag_id: str) -> list[str]:
        """The DAGs scheduled on assets that this one produces."""
        return sorted(set().union(*self.asset_consumers(dag_id).values()))

    def asset_consumers(self, dag_id: str) -> dict[str, set[str]]:
        """For each task of a DAG that produces an asset, the DAGs scheduled on what it produces."""
        found: dict[str, set[str]] = {}
        for asset in self.api.pages("/assets", "assets", dag_ids=dag_id):
            consumers = {each["dag_id"] for each in asset.get("scheduled_dags", asset.get("consuming_dags", ()))}
            for task in (each for each in asset["producing_tasks"] if each["dag_id"] == dag_id):
                found.setdefault(task.get("task_id", ""), set()).update(consumers)
        return found

    def is_dag_paused(self, dag_id: str) -> bool:
        return bool(self.api.call("GET", dag_path(dag_id))["is_paused"])

    def next_run_due_at(self, dag_id: str) -> datetime | None:
        """When the scheduler is to create the DAG's next run. None if it is paused, or has no next run."""
        dag = self.api.call("GET", dag_path(dag_id))
        return None if dag["is_paused"] else optional_time(dag.get("next_dagrun_run_after"))

    def set_dag_paused(self, dag_id: str, paused: bool) -> None:
        self.api.call("PATCH", dag_path(dag_id), params={"update_mask": "is_paused"}, json={"is_paused": paused})

    def dry_run(self, order: CreateBackfill) -> list[Period]:
        """The dates that would run, oldest first. Skipped ones are not listed."""
        body = order._replace(is_reversed=False, run_on_latest=None).body()
        answer = self.api.call(
            "POST", "/backfills/dry_run", json=body, is_read=True, is_long=True, timeout=DRY_RUN_TIMEOUT_SECONDS
        )
        return [
            Period(required_time(row.get("logical_date") or row["partition_date"]), row.get("partition_key") or "")
            for row in answer["backfills"]
        ]

    def backfills(self, dag_id: str) -> list[NativeBackfill]:
        return [_backfill(row) for row in self.api.pages("/backfills", "backfills", dag_id=dag_id, order_by="id")]

    def backfill(self, backfill_id: int) -> NativeBackfill:
        return _backfill(self.api.call("GET", f"/backfills/{backfill_id}", exists=True))

    def create_backfill(self, order: CreateBackfill) -> NativeBackfill:
        return _backfill(self._send(create_backfill_call(order), timeout=CREATE_TIMEOUT_SECONDS))

    def control_backfill(self, backfill_id: int, verb: str) -> None:
        """Pauses, resumes or cancels a native backfill. `verb` is pause, resume or cancel."""
        path = f"/backfills/{backfill_id}/{'unpause' if verb == 'resume' else verb}"
        self.api.call("PUT", path, exists=True, timeout=300)

    def runs(
        self,
        dag_id: str,
        first: datetime | None = None,
        last: datetime | None = None,
        states: Sequence[str] = (),
        ended_since: datetime | None = None,
    ) -> list[ExistingRun]:
        """Lists a DAG's runs, with logical dates from `first` to `last`, where those are given."""
        bounds = {"logical_date_gte": first, "logical_date_lte": last, "end_date_gte": ended_since}
        query = {name: _text(at) for name, at in bounds.items() if at} | {
            "state": list(states),
            "order_by": "id",
        }
        rows = self.api.pages(f"{dag_path(dag_id)}/dagRuns", "dag_runs", identity="dag_run_id", **query)
        return [_run(row) for row in rows]

    def scheduled_date_near(self, dag_id: str, moment: datetime) -> datetime | None:
        """The logical date of the last scheduled run up to `moment`, or else of the first one after it."""
        for bound, order in (("logical_date_lte", "-logical_date"), ("logical_date_gte", "logical_date")):
            query = {bound: _text(moment), "run_type": "scheduled", "order_by": order, "limit": 1}
            for row in self.api.call("GET", f"{dag_path(dag_id)}/dagRuns", params=query)["dag_runs"]:
                return _run(row).logical_date
        return None

    def run(self, dag_id: str, run_id: str) -> ExistingRun | None:
        row = self.find(run_path(dag_id, run_id))
        return _run(row) if row else None

    def trigger(self, dag_id: str, run_id: str, period: Period, conf: dict[str, Any]) -> ExistingRun:
        """Creates a run for a period. Left to itself, Airflow would give it the period before its logical date."""
        start, end = _text(period.date), _text(period.interval_end or period.date)
        body = {"dag_run_id": run_id, "logical_date": start, "run_after": end, "conf": conf}
        body |= {"data_interval_start": start, "data_interval_end": end} | self._note("Triggered")
        return _run(self._send(trigger_call(dag_id, body)))

    def clear(self, dag_id: str, run_id: str, *, run_on_latest: bool | None = None) -> ExistingRun:
        return _run(self._send(clear_call(dag_id, run_id, run_on_latest=run_on_latest)))

    def mark(self, dag_id: str, run_id: str, state: str) -> ExistingRun:
        return _run(self._send(mark_call(dag_id, run_id, state)))

    def sign(self, dag_id: str, run: ExistingRun, what: str) -> None:
        """Adds to a run's note who had this done to it. The deed is done, so a failure here is let pass."""
        if note := self._note(what, run.note):
            with suppress(ApiError):
                self.api.call("PATCH", run_path(dag_id, run.run_id), params={"update_mask": "note"}, json=note)

    def _note(self, what: str, before: str = "") -> dict[str, str]:
        """What a person wrote is never cut. Our own earlier line makes way."""
        kept = [line for line in before.splitlines() if not line.endswith(_SIGNED)]
        note = "\n".join([*kept, f"{what} by {self.api.person}{_SIGNED}"])
        return {"note": note} if self.api.person and len(note) <= LONGEST_NOTE else {}

    def task_state(self, dag_id: str, run_id: str, task_id: str, map_index: int, region: str = "") -> tuple[str, str]:
        """A task's state, and a marker that any clear of it changes."""
        row = self.find(instance_path(dag_id, run_id, task_id, map_index, region)) or {}
        return row.get("state") or "", repr([row.get(name) for name in ("state", "try_number", "max_tries")])

    def clear_task(self, dag_id: str, run_id: str, task_id: str, map_index: int, region: str = "") -> None:
        """Clears a task in one run, with all that is downstream of it."""
        try_id = self.try_id(dag_id, run_id, task_id, map_index, region)
        self._send(clear_task_call(dag_id, run_id, task_id, map_index, try_id))

    def try_id(self, dag_id: str, run_id: str, task_id: str, map_index: int, region: str) -> str:
        """The id of a task's latest try in one pass of a loop. It is empty outside loops, where no call needs it."""
        return self.api.call("GET", instance_path(dag_id, run_id, task_id, map_index, region))["id"] if region else ""

    def skip_task(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> None:
        self._send(Call("PATCH", instance_path(dag_id, run_id, task_id, map_index, ""), {"new_state": "skipped"}))

    def send(self, call: Call) -> None:
        self._send(call)

    def send_for_run(self, call: Call) -> ExistingRun:
        """Sends a call that Airflow answers with the run."""
        return _run(self._send(call))

    def cleared_by(self, call: Call) -> dict[RunKey, set[Instance]]:
        """What a `clear_tasks_call` would clear. Some releases follow markers into other DAGs."""
        answer = self.api.call(call.method, call.path, json={**(call.body or {}), "dry_run": True}, is_read=True)
        found: dict[RunKey, set[Instance]] = {}
        for row in answer["task_instances"]:
            found.setdefault((row["dag_id"], row["dag_run_id"]), set()).add((row["task_id"], row["map_index"]))
        return found

    def error_line(
        self, dag_id: str, run_id: str, task_id: str, map_index: int, try_number: int, region: str = ""
    ) -> str:
        lines = self.log(dag_id, run_id, task_id, map_index, try_number, region)
        return logs.GONE if lines is None else logs.error_line(lines)

    def log(
        self, dag_id: str, run_id: str, task_id: str, map_index: int, try_number: int, region: str = ""
    ) -> list[str] | None:
        """The last lines of a try's log, each as JSON. None if Airflow has no such log."""
        path = f"{task_path(dag_id, run_id, task_id)}/logs/{try_number}"
        try:
            return self.api.lines(path, map_index=map_index, **region_query(region))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def unmet_dependencies(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> list[str]:
        """Airflow's own reasons for not starting a task, less the one that only repeats its state."""
        answer = self.find(instance_path(dag_id, run_id, task_id, map_index, "", "/dependencies")) or {}
        reasons = (each["reason"] for each in answer.get("dependencies", ()) if each["name"] != "Task Instance State")
        return [reason[: logs.LONGEST_LINE].replace("\0", "") for reason in reasons]

    def find(self, path: str) -> Any:
        """Gets a path. None if Airflow has nothing there."""
        try:
            return self.api.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def _send(self, call: Call, **options: Any) -> Any:
        if call.is_clear:
            options["params"] = events.SIGNATURE
        return self.api.call(call.method, call.path, json=call.body, **options)


def healthy_components(health: Any) -> set[str]:
    """The components that an answer of the health route calls healthy, by Airflow's own thresholds."""
    parts = health.items() if isinstance(health, dict) else ()
    return {name for name, part in parts if isinstance(part, dict) and part.get("status") == "healthy"}


def create_backfill_call(order: CreateBackfill) -> Call:
    return Call(method="POST", path="/backfills", body=order.body())


def _text(at: datetime) -> str:
    return at.astimezone(UTC).isoformat()


def required_time(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def optional_time(text: str | None) -> datetime | None:
    return required_time(text) if text else None


def _param(row: Any) -> Param:
    is_described = isinstance(row, dict) and "schema" in row
    return (
        Param(row.get("value"), row["schema"] or {}, row.get("description") or "") if is_described else Param(row, {})
    )


def _backfill(row: Any) -> NativeBackfill:
    return NativeBackfill(
        airflow_id=row["id"],
        first=required_time(row["from_date"]),
        last=required_time(row["to_date"]),
        reprocess=row["reprocess_behavior"],
        cap=row["max_active_runs"],
        is_paused=bool(row["is_paused"]),
        created_at=required_time(row["created_at"]),
        is_closed=row["completed_at"] is not None,
    )


def _run(row: Any) -> ExistingRun:
    return ExistingRun(
        run_id=row["dag_run_id"],
        state=row["state"],
        run_type=row["run_type"],
        logical_date=optional_time(row["logical_date"]),
        partition_key=row.get("partition_key") or "",
        queued_at=optional_time(row["queued_at"]),
        start_date=optional_time(row["start_date"]),
        end_date=optional_time(row["end_date"]),
        conf=row.get("conf") or {},
        partition_date=optional_time(row.get("partition_date")),
        bundle_version=row.get("bundle_version") or "",
        note=row.get("note") or "",
    )
