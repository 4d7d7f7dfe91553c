"""Reads Airflow through its REST API alone, into the records that the database reader gives."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache
from itertools import islice
from time import sleep
from typing import Any, Self
from urllib.parse import urlencode

from backfills.planning.definition import Definition, params_to_json
from backfills.records import (
    RUNNING,
    SUCCESS,
    BackfillRecord,
    DagRecord,
    EventKind,
    EventRecord,
    Expectation,
    OrderSource,
    OrdinalRecord,
    RunRecord,
)
from scheduler.airflow import events
from scheduler.airflow.api import inference, layouts, linking, rows
from scheduler.airflow.api.calls import dag_path, run_path
from scheduler.airflow.api.client import Client, optional_time, required_time
from scheduler.airflow.api.layout_finder import LayoutFinder
from scheduler.airflow.api.layouts import Layout, key_of
from scheduler.airflow.api.memory import Memory as Memory
from scheduler.airflow.api.release import ApiRelease
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.api.tasks import Tasks
from scheduler.airflow.reading import Gaps, OrdinalPage

# Longer than a scheduler takes between stamping a run and committing it.
CUT_MARGIN = timedelta(seconds=2)
LONGEST_WAIT_FOR_THE_CUT = timedelta(seconds=10)
EVENTS_PER_CYCLE = 500
# After these, a DAG's backfills are listed.
CHANGES_OF_BACKFILLS = (*events.CREATIONS, "delete_dag", "cli_dag_delete")


class ApiReader:
    """Reads Airflow through its API. It lives for one cycle, and shows Airflow as of that cycle's start."""

    def __init__(self, client: Client, memory: Memory) -> None:
        self._client, self._api, self._memory = client, client.api, memory
        self._tasks = Tasks(client)
        self.tries, self.dag_versions = self._tasks.tries, self._tasks.dag_versions
        self.tasks_of, self.task_states = self._tasks.tasks_of, self._tasks.task_states
        self.successes = self._tasks.successes
        self._listed: dict[str, list[BackfillRecord]] = {}
        self._new_events: list[EventRecord] = []
        self._layouts: dict[int, Layout] = {}
        self._halted_at: dict[int, datetime | None] = {}
        self.definitions_wanted: set[str] = set()
        self.replaced: set[tuple[str, str]] = set()
        """The DAG and run ids of stored runs that are gone, and whose id another run now has."""
        self._release: ApiRelease | None = None
        self.gaps = Gaps()
        self._cut = self._api.now() - CUT_MARGIN

    @contextmanager
    def snapshot(self) -> Iterator[Self]:
        yield self

    def now(self) -> datetime:
        return self._api.now()

    @property
    def release(self) -> str:
        return self._release.name if self._release else ""

    def read_release(self) -> ApiRelease:
        """Ask for Airflow's release, unless this cycle has."""
        self._release = self._release or ApiRelease(self._api.call("GET", "/version")["version"])
        return self._release

    def wait_evidence(self) -> Tasks:
        return self._tasks

    surroundings = wait_evidence  # Its released name.

    def dags(self, dag_ids: Collection[str] | None = None) -> list[DagRecord]:
        if dag_ids is None:
            found = list(self._api.pages("/dags", "dags", identity="dag_id", exclude_stale=False, order_by="dag_id"))
        else:
            found = list(filter(None, (self._client.find(dag_path(dag_id)) for dag_id in dag_ids)))
        self._tasks.dag_rows |= {row["dag_id"]: row for row in found}
        return [rows.dag(row) for row in found]

    def definition_times(self) -> dict[str, datetime]:
        return dict.fromkeys(self.definitions_wanted, self._cut)

    def some_definition_times(self, dag_ids: Collection[str], since: datetime) -> dict[str, datetime]:
        return self.definition_times()

    def definitions(self, dag_ids: Collection[str]) -> dict[str, Definition | None]:
        return {dag_id: self.definition(dag_id) for dag_id in dag_ids}

    def definition(self, dag_id: str) -> Definition | None:
        """A DAG's current definition. It has no timetable: the API tells neither its class nor its time zone."""
        dag = self._client.dag(dag_id)
        if dag is None or dag.is_stale:
            return None
        tasks = self._client.tasks(dag_id)
        return Definition(
            catchup=dag.catchup,
            start_date=dag.start_date,
            end_date=dag.end_date,
            past_dependent_tasks=[task.task_id for task in tasks if task.depends_on_past],
            param_defaults={name: param.default for name, param in dag.params.items() if param.default is not None},
            tasks=[task.shape.to_json() for task in tasks],
            run_timeout_seconds=dag.run_timeout_seconds,
            max_active_tasks=dag.max_active_tasks,
            most_failed_runs=dag.most_failed_runs,
            params=params_to_json(dag.params),
            version_number=dag.version_number,
            link_ends=[list(each) for each in linking.ends_of(self._client, dag_id, tasks)],
        )

    def expectations(self, records: Sequence[BackfillRecord]) -> list[Expectation | None]:
        return [self.expectation(record) for record in records]

    def expectation(self, record: BackfillRecord) -> Expectation | None:
        """The runs that we planned, where Airflow created fewer. It is known once the ordinals have been read."""
        return self._layouts[record.airflow_id].expectation

    def backfills(self, ids: Collection[int]) -> list[BackfillRecord]:
        found = (self._client.find(f"/backfills/{number}") or self._listed_after_all(number) for number in ids)
        return self._records(list(filter(None, found)))

    def _listed_after_all(self, number: int) -> Any:
        """A stored backfill's row in its DAG's list. Airflow may answer 404 for a forbidden id, but not for a list."""
        dag_id = self._memory.dag_of(number) if hasattr(self._memory, "dag_of") else None  # It was released without.
        return next((row for row in self._backfill_rows(dag_id) if row["id"] == number), None) if dag_id else None

    def _backfill_rows(self, dag_id: str) -> Iterator[Any]:
        return self._api.pages("/backfills", "backfills", identity="id", dag_id=dag_id, order_by="id")

    def _records(self, found: list[Any]) -> list[BackfillRecord]:
        self._halted_at |= {
            row["id"]: optional_time(row["completed_at"] or (row.get("updated_at") if row["is_paused"] else None))
            for row in found
        }
        return [rows.backfill(row) for row in found]

    def visible_backfills(self, ids: Collection[int]) -> tuple[list[BackfillRecord], set[int]]:
        """The backfills with these ids, and the ids that this user may not see."""
        found, forbidden = [], set()
        for number in ids:
            try:
                found += self._records(list(filter(None, [self._client.find(f"/backfills/{number}")])))
            except ApiError as error:
                if error.status != 403:
                    raise
                forbidden.add(number)
        return found, forbidden

    def backfills_of(self, dag_id: str, *, afresh: bool = False) -> list[BackfillRecord]:
        if afresh or dag_id not in self._listed:
            self._listed[dag_id] = [rows.backfill(row) for row in self._backfill_rows(dag_id)]
        return self._listed[dag_id]

    @property
    def listed_backfills(self) -> dict[str, list[BackfillRecord]]:
        return self._listed

    def events(self, after: datetime | None) -> tuple[list[EventRecord], set[str], datetime | None]:
        """Events, the DAGs that may have gained or lost a backfill, and the time to go on from if there are more."""
        names = [*events.KINDS, *CHANGES_OF_BACKFILLS]
        query = {"included_events": names, "order_by": "event_log_id"} | ({"after": after.isoformat()} if after else {})
        page = list(
            islice(self._api.pages("/eventLogs", "event_logs", identity="event_log_id", **query), EVENTS_PER_CYCLE)
        )
        self._new_events = [
            self._with_its_try(record, row.get("task_instance_id"))
            for row in page
            if row["event"] in events.KINDS
            for record in rows.event_records(row)
        ]
        requested = {row["dag_id"] for row in page if row["event"] in CHANGES_OF_BACKFILLS and row["dag_id"]}
        more_after = required_time(page[-1]["when"]) - timedelta.resolution if len(page) == EVENTS_PER_CYCLE else None
        return self._new_events, requested, more_after

    def _with_its_try(self, event: EventRecord, try_id: str | None) -> EventRecord:
        """Add a mismatched try's deferral and region. The log names the try by its id from 3.4 on."""
        if event.kind != EventKind.MISMATCH:
            return event
        same_try = {name: getattr(event, name) for name in ("dag_id", "task_id", "run_id", "map_index", "try_number")}
        deferrals = self._api.call("GET", "/eventLogs", params={"event": "deferred", **same_try})["event_logs"]
        times = [
            required_time(row["when"])
            for row in deferrals
            if row["event_log_id"] < event.airflow_id and row.get("task_instance_id") == try_id
        ]
        try:
            region = self._tasks.region(event, try_id) if try_id else ""
        except ApiError as error:
            if error.is_general:
                raise
            region = ""  # The read of its tries will meet the same error, and name it.
        return event._replace(deferred_at=max(times, default=None), region=region)

    def running_runs(self) -> list[RunRecord]:
        """The running runs of all DAGs. Like every run read here, they still need `attribute`."""
        self._tasks.running_rows = list(self._runs("~", state=RUNNING))
        return [rows.run(row, self._cut) for row in self._tasks.running_rows]

    def run(self, dag_id: str, run_id: str) -> RunRecord | None:
        row = self._client.find(run_path(dag_id, run_id))
        return rows.run(row, self._cut) if row else None

    def latest_runs(self, dag_id: str) -> list[RunRecord]:
        page = self._client.find(f"{dag_path(dag_id)}/dagRuns?order_by=-id&limit=100") or {"dag_runs": []}
        return [rows.run(row, self._cut) for row in page["dag_runs"]]

    def scheduled_successes(self, dag_id: str, most: int) -> list[str]:
        query = urlencode({"run_type": "scheduled", "state": SUCCESS, "order_by": "-logical_date", "limit": most})
        page = self._client.find(f"{dag_path(dag_id)}/dagRuns?{query}") or {"dag_runs": []}
        return [row["dag_run_id"] for row in page["dag_runs"]]

    def first_start(self, dag_id: str) -> datetime | None:
        """When the earliest of a DAG's surviving runs started."""
        # Only an upper bound in the past leaves out those that have not started.
        query = urlencode({"order_by": "start_date", "start_date_lte": self._cut.isoformat(), "limit": 1})
        page = self._client.find(f"{dag_path(dag_id)}/dagRuns?{query}") or {"dag_runs": []}
        return next((optional_time(row["start_date"]) for row in page["dag_runs"]), None)

    def runs_until(self, dag_id: str, until: datetime | None) -> dict[str, RunRecord]:
        """A DAG's runs by run id: those with logical dates up to `until`, or all."""
        return {run.run_id: run for run in self.runs_within(dag_id, logical_date_lte=until)}

    def dated_runs(self, dag_id: str, first: datetime, last: datetime) -> list[RunRecord]:
        return self.attribute(dag_id, self.runs_within(dag_id, logical_date_gte=first, logical_date_lte=last))

    def runs_queued_since(self, dag_id: str, since: datetime) -> list[RunRecord]:
        changed = self.runs_within(dag_id, updated_at_gte=since)  # There is no filter on queued_at.
        return self.attribute(dag_id, [run for run in changed if run.queued_at and run.queued_at >= since])

    def runs_within(self, dag_id: str, **bounds: datetime | None) -> list[RunRecord]:
        """A DAG's runs within the bounds that are given, by the names of the API's filters."""
        try:
            listed = self._runs(dag_id, **{name: at.isoformat() for name, at in bounds.items() if at})
            return [rows.run(row, self._cut) for row in listed]
        except ApiError as error:
            if error.status != 404:
                raise
            return []

    def count_queued(self, dag_id: str) -> int:
        page = self._client.find(f"{dag_path(dag_id)}/dagRuns?state=queued&run_type=backfill&limit=1")
        return int(page["total_entries"]) if page else 0

    def _runs(self, dag_id: str, **query: Any) -> Iterator[Any]:
        path = f"{dag_path(dag_id)}/dagRuns"
        return self._api.pages(path, "dag_runs", identity=("dag_id", "dag_run_id"), order_by="id", **query)

    def attribute(self, dag_id: str, runs: Sequence[RunRecord]) -> list[RunRecord]:
        """Adds the backfill that each run belongs to, and whether it has been cleared."""
        held = self._memory.held(dag_id, [run.run_id for run in runs])
        theirs = [run for run in runs if run.run_type == "backfill"]
        # Listed after the runs were read, so that no run is of a backfill that we have not heard of.
        has_news = any(run.run_id not in held or held[run.run_id].queued_at != run.queued_at for run in theirs)
        backfills = self.backfills_of(dag_id, afresh=True) if has_news else self._memory.backfills(dag_id)
        logged = [*self._memory.events(dag_id), *(event for event in self._new_events if event.dag_id == dag_id)]
        confs = {backfill.airflow_id: json.loads(backfill.conf or "null") for backfill in backfills}
        skipped = cache(self._memory.skipped)
        found = []
        for run in runs:
            by_hand = inference.was_requeued_by_hand(run, logged, backfills)
            if (was := held.get(run.run_id)) and was.queued_at != run.queued_at:
                maker = None if by_hand else inference.maker_anew(run, backfills, was)
                has_lost_its_backfill = run.run_type == "backfill" and was.backfill_id not in (None, *confs)
                if has_lost_its_backfill or (maker and key_of(run) not in skipped(maker)):
                    self.replaced.add((dag_id, run.run_id))
                    del held[run.run_id]
            number = inference.owner(run, backfills, held.get(run.run_id), by_hand=by_hand)
            # A run that its backfill created has that backfill's conf, so one with another is a re-run.
            is_rerun = by_hand or bool(number and confs.get(number) and confs[number] != json.loads(run.rerun_conf))
            conf = run.rerun_conf if is_rerun and number else ""
            found.append(run._replace(airflow_backfill_id=number, clear_number=int(is_rerun), rerun_conf=conf))
        return found

    def order_source(self, backfill_id: int) -> OrderSource:
        return self._layouts[backfill_id].source

    def take_replaced(self) -> set[tuple[str, str]]:
        """Hand over the replaced runs found so far, and forget them."""
        replaced, self.replaced = self.replaced, set()
        return replaced

    def ordinal_pages(self, backfills: Sequence[BackfillRecord], *, after: int, size: int) -> list[OrdinalPage]:
        """All of the first backfill's ordinals, whatever page is asked for: inferring them takes all its runs."""
        ordinals = self.ordinals_of(backfills[0])
        return [
            OrdinalPage(ordinals=ordinals, after=0, is_last=True, may_renumber=True, replaced_runs=self.take_replaced())
        ]

    def ordinals_of(self, backfill: BackfillRecord) -> list[OrdinalRecord]:
        number, dag_id = backfill.airflow_id, backfill.dag_id
        if backfill.from_date > backfill.to_date:
            self._layouts[number] = Layout()
            return []
        self._move_cut_past(self._halted_at.get(number))
        # Before the runs, so that none of theirs is too new for that list.
        links = self._links(number) if self.read_release().lists_ordinals else None
        dag = self._tasks.dag_rows.get(dag_id) or self._client.find(dag_path(dag_id)) or {}
        bounds = {"run_after_gte": backfill.from_date.isoformat(), "logical_date_lte": backfill.to_date.isoformat()}
        listed = self._runs(dag_id, **{} if dag.get("timetable_partitioned") else bounds)
        runs = self.attribute(dag_id, [rows.run(row, self._cut) for row in listed])
        if links is not None:
            return self._linked(backfill, links, runs)
        own = [run for run in runs if run.airflow_backfill_id == number]
        finder = LayoutFinder(self._api, self._memory, self._cut)
        layout = self._layouts[number] = finder.find(backfill, dag, runs, own)
        known = self._listed.get(dag_id) or self._memory.backfills(dag_id)
        makers = {each.airflow_id for each in known if each.reprocess == "none"}
        return inference.ordinals(layout.slots, {key_of(run): run for run in (*runs, *own)}, number, makers)

    def _links(self, backfill_id: int) -> list[Any] | None:
        """Airflow's own ordinals, or None if a role or a gateway keeps that route from us."""
        path = f"/backfills/{backfill_id}/dag_runs"
        try:
            return list(self._api.pages(path, "backfill_dag_runs", identity="id", order_by="sort_ordinal"))
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return None

    def _linked(self, backfill: BackfillRecord, links: list[Any], listed: list[RunRecord]) -> list[OrdinalRecord]:
        """Airflow's own ordinals. Its list of them has no times, so those come from the runs."""
        number, dag_id = backfill.airflow_id, backfill.dag_id
        runs = {run.run_id: run for run in listed}
        if unlisted := {link["dag_run_id"] for link in links} - {None, *runs}:
            found = list(filter(None, (self.run(dag_id, run_id) for run_id in unlisted)))
            runs |= {run.run_id: run for run in self.attribute(dag_id, found)}
        planned = self._memory.plan(backfill)
        self._layouts[number] = Layout(source=OrderSource.AIRFLOW, expectation=layouts.expected(planned, len(links)))
        return [rows.ordinal(link, runs.get(link["dag_run_id"])) for link in links]

    def _move_cut_past(self, halted_at: datetime | None) -> None:
        """A run taken back to before its backfill was closed or paused would seem to be stuck in the queue."""
        if halted_at and halted_at > self._cut:
            wait = min(halted_at + CUT_MARGIN - self.now(), LONGEST_WAIT_FOR_THE_CUT)
            sleep(max(wait.total_seconds(), 0))
            self._cut = self.now() - CUT_MARGIN
