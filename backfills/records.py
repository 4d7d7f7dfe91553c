"""Typed records: what a reader says about Airflow, and all that a detector may look at."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from backfills.date_names import DateNames
from backfills.following.state import Following
from backfills.planning.timetable import Timetable

QUEUED, RUNNING, SUCCESS, FAILED = "queued", "running", "success", "failed"
UNFINISHED = (QUEUED, RUNNING)
SKIPPED, UPSTREAM_FAILED, SCHEDULED = "skipped", "upstream_failed", "scheduled"
TASK_ENDINGS = (SUCCESS, SKIPPED, FAILED, UPSTREAM_FAILED, "removed")
RUNS_IN_HISTORY = 50

RunKey = tuple[str, str]
"""A DAG's id and a run's."""
Instance = tuple[str, int]
"""A task's id and a map index, which is -1 unless the task is mapped."""
Successes = dict[Instance, datetime | None]
"""The tasks of a run that have succeeded in any try, and when each last did so."""


class Origin(StrEnum):
    """Who runs a backfill's dates. Catch-ups and clears are Airflow's own doing, which we only follow."""

    NATIVE = "native"
    ORDERED = "ordered"
    CATCHUP = "catchup"
    CLEAR = "clear"

    @property
    def label(self) -> str:
        return "Catch-up" if self == Origin.CATCHUP else self.value.capitalize()


class DagRecord(NamedTuple):
    dag_id: str
    is_paused: bool
    is_stale: bool
    max_active_runs: int | None
    schedule: str
    next_date: datetime | None = None
    bundle_version: str = ""
    """Such as the latest commit. It is empty if its bundle has no versions."""
    owners: str = ""
    """One to a line. Likewise the tags, which are None from a reader that gives them with the definition."""
    tags: str | None = None


def as_lines(names: Iterable[str]) -> str:
    """The form in which a DAG's owners and tags are kept."""
    return "\n".join(sorted({" ".join(name.split()) for name in names} - {""}))


def own_run_id(owner: str, created_at: datetime, logical_date: datetime | None) -> str:
    """The id of a run that we trigger for a backfill or a plan.

    Fixed, so that a repeated trigger is refused. The time tells installations that share an Airflow apart.
    """
    return f"backfillwatch_{owner}_{int(created_at.timestamp()):x}__{logical_date:%Y-%m-%dT%H:%M:%S%z}"


class BackfillRecord(NamedTuple):
    airflow_id: int
    """0 unless it is native, since Airflow knows no other as a backfill."""
    dag_id: str
    from_date: datetime
    to_date: datetime
    is_paused: bool
    max_active_runs: int
    reprocess: str
    conf: str
    """JSON text."""
    created_by: str
    created_at: datetime
    completed_at: datetime | None


class RunRecord(NamedTuple):
    """A DAG run. States and types stay text, since a newer Airflow may add to them."""

    airflow_id: int
    dag_id: str
    run_id: str
    state: str
    run_type: str
    airflow_backfill_id: int | None
    logical_date: datetime | None
    partition_key: str
    run_after: datetime
    """For a partition that has a date, that date."""
    queued_at: datetime | None
    start_date: datetime | None
    end_date: datetime | None
    clear_number: int
    was_scheduled: bool
    """Whether a scheduler has looked at the run's tasks since it was created or cleared."""
    rerun_conf: str = ""
    """JSON text, read only for a backfill's runs that have been cleared."""
    bundle_version: str = ""


class OrdinalRecord(NamedTuple):
    """One ordinal of a backfill. `run` is None where the date was skipped or its run deleted."""

    ordinal: int
    logical_date: datetime | None
    partition_key: str
    skip_reason: str
    run: RunRecord | None


class TryRecord(NamedTuple):
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    state: str
    start_date: datetime | None
    end_date: datetime | None
    is_current: bool
    region: str = ""
    """Tells the passes of a loop apart. It is empty outside loops, and means something only to Airflow."""
    note: str = ""
    """What a person wrote on it in Airflow."""

    @property
    def identity(self) -> tuple[str, str, int, int, str]:
        return self.run_id, self.task_id, self.map_index, self.try_number, self.region


class TaskRecord(NamedTuple):
    """The instances of one task, in one run, that are in one state. Only a mapped task has more than one."""

    task_id: str
    state: str
    """Empty until the scheduler finds that its dependencies are met."""
    instances: int = 1
    try_number: int = 0
    map_index: int = -1
    """The lowest."""
    operator: str = ""
    pool: str = ""
    queue: str = ""
    pool_slots: int = 1
    scheduled_at: datetime | None = None
    queued_at: datetime | None = None
    start_date: datetime | None = None
    end_date: datetime | None = None
    """A clear leaves the times of the last try in place."""
    seconds: float = 0
    """From start to end, summed over the instances. Likewise the next two."""
    queued_seconds: float = 0
    scheduled_seconds: float = 0
    awaited_dag: str = ""
    """The DAG that it waits for, as rendered. Only the API gives it."""

    @property
    def is_sensor(self) -> bool:
        return "Sensor" in self.operator


class RunTasks(NamedTuple):
    """What we keep of one run's tasks."""

    tries: list[TryRecord]
    versions: str
    """The DAG versions that they have run on, such as "1, 2"."""


class EventKind(StrEnum):
    MISMATCH = "mismatch"
    CLEARED = "cleared"
    MARKED = "marked"
    DELETED = "deleted"
    PAUSED = "paused"
    RESUMED = "resumed"
    CANCELLED = "cancelled"
    DAG_PAUSED = "dag_paused"
    DAG_RESUMED = "dag_resumed"
    TASK_EDITED = "task_edited"
    HEARTBEAT_LOST = "heartbeat_lost"
    STUCK_IN_QUEUE = "stuck_in_queue"


class EventRecord(NamedTuple):
    """A row of Airflow's log. Refused requests are logged too, so a row proves no effect."""

    airflow_id: int
    at: datetime
    kind: str
    dag_id: str = ""
    run_id: str = ""
    task_id: str = ""
    map_index: int = -1
    try_number: int = 0
    user: str = ""
    airflow_backfill_id: int | None = None
    state: str = ""
    """The state that a run was marked with, or that a mismatched task was in. See also `is_pause_for_failures`."""
    executor_state: str = ""
    deferred_at: datetime | None = None
    region: str = ""
    """That of a mismatched try."""
    executor_reason: str = ""
    """Why the executor says that a mismatched try failed, if it does."""
    is_ours: bool = False
    """It is a clear that backfillwatch sent."""
    first_date: datetime | None = None
    """The bounds of the logical dates of a clear that names no run, where its request has them."""
    last_date: datetime | None = None

    def may_cover(self, run: RunRecord) -> bool:
        """Whether a clear that names no run can have been about this one. One not yet due then did not exist."""
        date = run.logical_date or run.run_after
        return run.run_after <= self.at and (self.first_date or date) <= date <= (self.last_date or date)

    @property
    def toggles_many_dags(self) -> bool:
        """Whether it pauses or unpauses all the DAGs that match a pattern, and so names none."""
        return self.kind in (EventKind.DAG_PAUSED, EventKind.DAG_RESUMED) and not self.dag_id

    @property
    def is_pause_for_failures(self) -> bool:
        """Whether the scheduler paused the DAG, having reached its max_consecutive_failed_dag_runs."""
        return self.kind == EventKind.DAG_PAUSED and self.state == FAILED


class QueueDigest(NamedTuple):
    """A cheap stand-in for the set of a backfill's queued runs."""

    size: int = 0
    id_sum: int = 0


class OrderSource(StrEnum):
    """Where a backfill's ordinals come from. Before 3.4, only the database has Airflow's own."""

    AIRFLOW = "airflow"
    PLAN = "plan"
    EVIDENCE = "evidence"
    UNKNOWN = "unknown"


class OrderedState(NamedTuple):
    halt_reason: str
    is_cancelled: bool
    highest_cap: int
    steered_at: datetime | None
    """When a person last used a control."""
    is_held: bool = False
    """It has nothing in flight, and none of its waiting dates may be released yet."""
    is_resting: bool = False
    """Its hold is one that was asked for: a start, a window or a trial."""


class Expectation(NamedTuple):
    """The timetable in force when a backfill was created, and how many runs it certainly gives."""

    timetable: Timetable
    runs: int


@dataclass(frozen=True)
class BackfillSnapshot:
    """A backfill with every ordinal as of one moment, and the logged user actions on its DAG."""

    backfill: BackfillRecord
    dag: DagRecord | None
    ordinals: Sequence[OrdinalRecord]
    events: Sequence[EventRecord] = field(default_factory=tuple)
    ordered: OrderedState | None = None
    history: Sequence[float] = ()
    """The seconds that recent successful runs of its DAG took."""
    expectation: Expectation | None = None
    under_repair: frozenset[int] = frozenset()
    unjudged: frozenset[str] = frozenset()
    """Kinds of finding for which the evidence is too weak."""
    zone: tzinfo = UTC
    """That of its DAG's schedule, where it is known."""
    repeats: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each task marked "never re-run", the ordinals on whose dates it had succeeded before."""
    following: Following | None = None
    """Set for a catch-up or a clear."""

    @cached_property
    def dates(self) -> DateNames:
        zone = self.expectation.timetable.zone if self.expectation and not self.expectation.timetable.listed else None
        dates = {each.ordinal: each.partition_key or each.logical_date or "" for each in self.ordinals}
        return DateNames(dates, zone or self.zone)

    def own_runs(self) -> list[tuple[int, RunRecord]]:
        """Ordinal and run, leaving out the runs that a later backfill has taken over."""
        return self._own_runs

    @cached_property
    def _own_runs(self) -> list[tuple[int, RunRecord]]:
        return [
            (each.ordinal, each.run)
            for each in self.ordinals
            if each.run and each.run.airflow_backfill_id == self.backfill.airflow_id
        ]

    def moved_at(self) -> datetime:
        """When a run was last queued, started or ended, or a person let the backfill go on."""
        times = [at for _, run in self.own_runs() for at in (run.queued_at, run.start_date, run.end_date)]
        times += [
            event.at
            for event in self.events
            if event.kind in (EventKind.RESUMED, EventKind.DAG_RESUMED)
            and event.airflow_backfill_id in (None, self.backfill.airflow_id)
        ]
        times.append(self.ordered.steered_at if self.ordered else None)
        return max([self.backfill.created_at, *filter(None, times)])
