"""Typed records of what surrounds an unfinished backfill: the evidence for why it waits."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from backfills.date_names import DateNames
from backfills.following.state import Following
from backfills.planning.definition import Definition
from backfills.planning.task_graph import TaskGraph
from backfills.progress.reasons import Hold
from backfills.records import (
    QUEUED,
    RUNNING,
    SCHEDULED,
    SKIPPED,
    SUCCESS,
    TASK_ENDINGS,
    UNFINISHED,
    EventKind,
    EventRecord,
    TaskRecord,
)

MOST_UPSTREAM_RUNS = 100
# From Airflow 3.3 on, the last two count towards a task's own limits too.
BUSY = (QUEUED, RUNNING, "deferred", "awaiting_input")


class Pool(NamedTuple):
    slots: int
    taken: int

    def is_smaller_than(self, slots: int) -> bool:
        """A pool of -1 slots has no limit."""
        return 0 <= self.slots < slots


@dataclass(frozen=True)
class AirflowHealth:
    """The state of one Airflow's shared parts: schedulers, triggerers and pools."""

    heartbeats: Mapping[str, datetime] | None = None
    """Of the live "scheduler" and "triggerer". None if we may not read them; likewise `pools`."""
    pools: Mapping[str, Pool] | None = None
    ordinary_queued: int | None = 0
    """Runs of no backfill that could start now. None through the API, where counting them costs too much."""
    ordinary_being_served: int = 0
    backfills_being_served: int = 0
    """Running runs of native backfills that a scheduler has just looked at."""
    healthy: Collection[str] = ()
    """The components that Airflow's API calls healthy. Its thresholds for their heartbeats are its own settings."""


class BusyTasks(NamedTuple):
    """How many instances of one task are in one of the `BUSY` states, in all runs of its DAG."""

    dag_id: str
    task_id: str
    state: str
    queue: str
    instances: int


class OpenTask(NamedTuple):
    task_id: str
    state: str
    """Empty until the scheduler finds that its dependencies are met."""
    pool: str = ""
    pool_slots: int = 1
    is_sensor: bool = False
    try_number: int = 0
    since: datetime | None = None
    """When it was last scheduled or queued. For one with no state, when the run's last task ended."""
    queue: str = ""
    map_index: int = -1
    instances: int = 1
    has_started: bool = False
    needs_answer: bool = False
    """It is one of Airflow's human-in-the-loop tasks."""
    is_external: bool = False
    """It is a sensor for another DAG."""
    awaited_dag: str = ""


def open_tasks_of(tasks: Iterable[TaskRecord]) -> list[OpenTask]:
    """Those of one run's tasks that have not ended, with one entry for a mapped task's instances in one state."""
    records = sorted(tasks, key=lambda task: (task.task_id, task.state, task.map_index))
    last_end = max((task.end_date for task in records if task.end_date and task.state in TASK_ENDINGS), default=None)
    found: dict[tuple[str, str], OpenTask] = {}
    for task in (each for each in records if each.state not in TASK_ENDINGS):
        since = {"": last_end, SCHEDULED: task.scheduled_at}.get(task.state, task.queued_at)
        if first := found.get((task.task_id, task.state)):
            earliest = min(filter(None, (first.since, since)), default=None)
            found[task.task_id, task.state] = first._replace(since=earliest, instances=first.instances + task.instances)
            continue
        found[task.task_id, task.state] = OpenTask(
            task_id=task.task_id,
            state=task.state,
            pool=task.pool,
            pool_slots=task.pool_slots,
            is_sensor=task.is_sensor,
            try_number=task.try_number,
            since=since,
            queue=task.queue,
            map_index=task.map_index,
            instances=task.instances,
            has_started=task.start_date is not None,
            needs_answer=task.operator.startswith(("HITL", "Approval")) or task.state == "awaiting_input",
            is_external=task.is_sensor and "ExternalTask" in task.operator,
            awaited_dag=task.awaited_dag * task.is_sensor,
        )
    return list(found.values())


class Predecessor(NamedTuple):
    """The earlier run that a task with depends_on_past waits for."""

    task_id: str
    run_id: str
    run_state: str
    task_state: str
    ordinal: int | None = None
    date: datetime | None = None
    since: datetime | None = None
    """When that run ended, or else was queued."""
    lacks_task: bool = False
    is_of_backfill: bool = False
    held_task_id: str = ""
    """The task that waits, if that is not `task_id`: with wait_for_downstream, it waits for later ones too."""
    is_unreleased: bool = False
    """Our ordered backfill is to run it again, and has not released it yet."""
    through: str = ""
    """The id of the run that is waited for directly, if that in turn waits for this one."""

    @property
    def is_stuck(self) -> bool:
        """Whether nothing but a person would make its task succeed."""
        return self.lacks_task or self.run_state not in UNFINISHED or self.task_state in TASK_ENDINGS

    def unless_met(self, task_ids: Sequence[str], tasks: Iterable[TaskRecord]) -> "Predecessor | None":
        """Itself, with the first of these tasks that has not succeeded. `tasks` are those of its run."""
        records = list(tasks)
        if task_ids[0] not in {task.task_id for task in records}:
            return self._replace(task_id=task_ids[0], lacks_task=True)
        unmet = [task for task in records if task.task_id in task_ids and task.state not in (SUCCESS, SKIPPED)]
        unmet.sort(key=lambda task: (task.state not in TASK_ENDINGS, task_ids.index(task.task_id)))
        return self._replace(task_id=unmet[0].task_id, task_state=unmet[0].state) if unmet else None


class Awaited(NamedTuple):
    """The logical dates of another DAG that a sensor waits for, by its own log."""

    dag_id: str
    dates: Sequence[datetime]


class UpstreamRun(NamedTuple):
    run_id: str
    date: datetime
    state: str
    end_date: datetime | None


class Upstream(NamedTuple):
    """A DAG that a sensor waits for."""

    dag_id: str
    exists: bool = True
    is_paused: bool = False
    next_date: datetime | None = None
    """The logical date of its next scheduled run. None if it will have none."""
    runs: Sequence[UpstreamRun] = ()
    """At most `MOST_UPSTREAM_RUNS`: the unfinished ones, then those that ended last."""
    dates: Sequence[datetime] = ()
    """Those that the sensor waits for. Empty if they are not known."""
    tasks: Sequence[OpenTask] = ()
    """The open tasks of its first awaited run that is running."""

    @property
    def is_cut_short(self) -> bool:
        return len(self.runs) >= MOST_UPSTREAM_RUNS


def pauses_for_failures(events: Iterable[EventRecord]) -> dict[str, datetime]:
    """When Airflow paused each DAG for its failures, unless a person has paused or unpaused it since."""
    toggles = (event for event in events if event.kind in (EventKind.DAG_PAUSED, EventKind.DAG_RESUMED))
    latest = {event.dag_id: event for event in sorted(toggles, key=lambda event: event.at)}
    return {dag_id: event.at for dag_id, event in latest.items() if event.is_pause_for_failures}


class Crowd(NamedTuple):
    """One DAG's running ordinary runs, which all wait through depends_on_past for an earlier run."""

    dag_id: str
    size: int
    predecessor: Predecessor


@dataclass(frozen=True)
class RunAtWork:
    ordinal: int
    examined_at: datetime
    """When a scheduler last looked at it."""
    tasks: Sequence[OpenTask] = ()
    predecessor: Predecessor | None = None
    started_at: datetime | None = None
    date: datetime | None = None
    upstreams: Mapping[str, Upstream] = field(default_factory=dict)
    """What its waiting sensors wait for, by task id."""
    unmet: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Airflow's own reasons for not starting a task, by task id, where it has been asked."""

    def next_tasks(self, graph: TaskGraph) -> list[OpenTask]:
        """Its tasks that have no state, although all of their upstream tasks have ended."""
        behind = {child for task in self.tasks for child in graph[task.task_id].downstream}
        return [task for task in self.tasks if not task.state and task.task_id not in behind]


@dataclass(frozen=True)
class WaitEvidence:
    """All that is known of why one unfinished backfill waits."""

    status: str
    cap: int
    not_started: int
    running: Sequence[RunAtWork] = ()
    is_paused: bool = False
    is_ordered: bool = False
    halt_reason: str = ""
    release_error: str = ""
    dag_is_paused: bool = False
    dag_is_stale: bool = False
    import_error: str | None = None
    """None if the DAG's file imports."""
    dag_limit_held_by: int = 0
    """Other runs that fill the DAG's own max_active_runs, if its own runs count against that."""
    quiet_since: datetime | None = None
    machinery: AirflowHealth = field(default_factory=AirflowHealth)
    dates: DateNames = field(default_factory=DateNames)
    is_behind: bool = False
    """Airflow has news of its runs that we have not taken in, or has not been asked yet."""
    dag_id: str = ""
    dag_limit: int | None = None
    definition: Definition = field(default_factory=Definition)
    paused_for_failures_at: datetime | None = None
    """When Airflow itself paused the DAG, if no person has paused or unpaused it since."""
    busy: Sequence[BusyTasks] | None = None
    """Read only once a task has been scheduled or queued for long."""
    crowds: Sequence[Crowd] = ()
    """Read only once the scheduler no longer gets to this backfill."""
    blocked_by: str = ""
    """The cause of its open `blocked` finding."""
    lacks_tasks: bool = False
    lacks_log: bool = False
    release_wait: str = ""
    """What is at work on the date that an ordered backfill is to clear next."""
    hold: Hold | None = None
    following: Following | None = None
    """Set for a catch-up or a clear."""

    @property
    def has_ordinary_runs(self) -> bool:
        """Whether Airflow's scheduler takes its runs for no backfill's, and so serves them first."""
        return self.is_ordered or (self.following is not None and not self.following.is_under_native)

    def subject(self, task_id: str, run: RunAtWork) -> str:
        """How a sentence on one task begins."""
        return f"Task {task_id} of {self.dates.briefly([run.ordinal])}"
