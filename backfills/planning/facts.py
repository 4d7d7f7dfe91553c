"""What planning knows of a DAG, and what it concludes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from backfills.planning.selection import ChosenTasks, Role
from backfills.planning.task_graph import DEFAULT_POOL, TaskGraph, TaskShape, groups_by_prefix, is_idle
from backfills.planning.timetable import Timetable

ALL_TASKS = "*"


class Param(NamedTuple):
    default: Any
    schema: dict[str, Any]
    description: str = ""


class TaskFacts(NamedTuple):
    task_id: str
    start_date: datetime | None = None
    end_date: datetime | None = None
    depends_on_past: bool = False
    is_latest_only: bool = False
    is_teardown: bool = False
    downstream: Sequence[str] = ()
    waits_for_downstream: bool = False
    pool: str = DEFAULT_POOL
    pool_slots: int = 1
    trigger_rule: str = "all_success"
    triggers_a_dag: bool = False
    operator: str = ""
    """The name of its class."""

    def is_due_on(self, date: datetime) -> bool:
        """Whether a date lies in its own range. Outside that, only a backfill's run has the task."""
        return (self.start_date or date) <= date <= (self.end_date or date)

    @property
    def shape(self) -> TaskShape:
        return TaskShape(
            task_id=self.task_id,
            downstream=self.downstream,
            groups=groups_by_prefix(self.task_id),
            is_latest_only=self.is_latest_only,
            is_teardown=self.is_teardown,
            waits_for_downstream=self.waits_for_downstream,
            is_idle=is_idle(self.operator),
        )


@dataclass(frozen=True)
class DagFacts:
    dag_id: str
    airflow_version: tuple[int, ...]
    schedule: str = ""
    timetable: Timetable | None = None
    """None where we cannot work out its dates ourselves."""
    is_custom_timetable: bool = False
    is_periodic: bool = True
    is_partitioned: bool = False
    is_paused: bool = False
    is_stale: bool = False
    catchup: bool = False
    max_active_runs: int = 16
    start_date: datetime | None = None
    end_date: datetime | None = None
    next_date: datetime | None = None
    """The logical date of the run that the scheduler will create next."""
    next_interval_end: datetime | None = None
    allowed_run_types: Sequence[str] | None = None
    params: Mapping[str, Param] = field(default_factory=dict)
    tasks: Sequence[TaskFacts] = ()
    zone: tzinfo | None = None
    is_zone_inferred: bool = False
    """If so, `zone` only fits the dates of one request."""
    is_draining: bool = False
    """Airflow will pause it as soon as none of its runs is unfinished."""
    run_timeout_seconds: float | None = None
    max_active_tasks: int | None = None
    most_failed_runs: int = 0
    version_number: int | None = None
    bundle_version: str = ""
    shapes: Sequence[TaskShape] = ()
    """Its tasks as its serialized form has them, where that can be read."""

    @cached_property
    def graph(self) -> TaskGraph:
        return TaskGraph(self.shapes or (task.shape for task in self.tasks))

    def only(self, roles: Mapping[str, Role]) -> "DagFacts":
        """The same DAG with just the tasks that run. With no roles, that is all of them."""
        return replace(self, tasks=[each for each in self.tasks if roles.get(each.task_id, Role.CHOSEN).runs])

    def with_setups(self, task_ids: Collection[str]) -> "DagFacts":
        """The same DAG, with these tasks known to be setups."""
        shapes = self.graph.shapes.values()
        return replace(
            self, shapes=[each._replace(is_setup=each.is_setup or each.task_id in task_ids) for each in shapes]
        )

    def allows(self, run_type: str) -> bool:
        return self.allowed_run_types is None or run_type in self.allowed_run_types

    @property
    def reads_bounds_as_wall_time(self) -> bool:
        """Whether Airflow ignores the offset of a backfill's bounds, and reads them in the timetable's zone."""
        return self.is_partitioned and self.airflow_version >= (3, 3)

    @property
    def can_run_on_latest(self) -> bool:
        return self.airflow_version >= (3, 1)

    @property
    def holds_teardowns(self) -> bool:
        """Whether a teardown waits for every task since its setup, and not only for its parents."""
        return self.airflow_version >= (3, 2)

    @property
    def clears_bring_setups(self) -> bool:
        """Whether a clear of tasks takes their setups and teardowns unasked."""
        return not (3, 1) <= self.airflow_version < (3, 3)

    @property
    def can_clear_only_new(self) -> bool:
        """Whether a run that is pinned to a bundle version can be given new tasks with none of its own cleared."""
        return self.airflow_version >= (3, 3)

    @property
    def can_spare_running_tasks(self) -> bool:
        """Whether a clear can be told to fail rather than kill a task."""
        return self.airflow_version >= (3, 2)

    @property
    def reprocess_replaces_conf(self) -> bool:
        return self.airflow_version >= (3, 3)

    @property
    def spares_new_backfills(self) -> bool:
        """Whether the scheduler waits 2 minutes before closing a backfill that has no runs yet."""
        return self.airflow_version >= (3, 3)

    @property
    def past_dependent_tasks(self) -> list[str]:
        return [task.task_id for task in self.tasks if task.depends_on_past]


class ExistingRun(NamedTuple):
    """A run as Airflow's API describes it."""

    run_id: str
    state: str
    run_type: str
    logical_date: datetime | None
    partition_key: str
    queued_at: datetime | None
    start_date: datetime | None
    end_date: datetime | None
    conf: dict[str, Any]
    partition_date: datetime | None = None
    """Given from Airflow 3.3 on."""
    bundle_version: str = ""
    """Such as the commit that it runs on. It is empty if its bundle has no versions."""
    note: str = ""


class Period(NamedTuple):
    """One date of a backfill. A partitioned DAG has a key, and `date` is the partition's."""

    date: datetime
    partition_key: str = ""
    interval_end: datetime | None = None

    @property
    def identity(self) -> datetime | str:
        return self.partition_key or self.date

    @property
    def ds(self) -> str | None:
        """What its tasks get as `ds`: the logical date's day in UTC, whatever the DAG's zone. A partition has none."""
        return None if self.partition_key else self.date.astimezone(UTC).date().isoformat()


class Step(StrEnum):
    RERUN = "rerun"
    CREATE = "create"
    SKIP = "skip"


class PlannedRun(NamedTuple):
    period: Period
    step: Step
    existing_state: str = ""
    existing_run_id: str = ""
    only: str = ""
    """The ids of this date's own tasks, or ALL_TASKS, where those are not the plan's."""

    def to_row(self) -> list[Any]:
        (date, key, end), step, *rest, only = self
        return [date.isoformat(), key, end and end.isoformat(), step.value, *rest, *filter(None, [only])]

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> "PlannedRun":
        date, key, end, step, *rest = row
        return cls(Period(datetime.fromisoformat(date), key, end and datetime.fromisoformat(end)), Step(step), *rest)

    def as_json(self, ordinal: int) -> dict[str, Any]:
        return {
            "ordinal": ordinal,
            "logical_date": None if self.period.partition_key else self.period.date.isoformat(),
            "ds": self.period.ds,
            "partition_key": self.period.partition_key or None,
            "step": self.step.value,
            "reason": self.skip_reason or None,
        }

    @property
    def existing_outcome(self) -> str:
        return {"success": "succeeded"}.get(self.existing_state, self.existing_state)

    @property
    def label(self) -> str:
        if self.step == Step.CREATE:
            return "create"
        state = self.existing_outcome
        return f"re-run (had {state})" if self.step == Step.RERUN else f"skip (already {state})"

    @property
    def skip_reason(self) -> str:
        """Why the date is skipped, if it is. In Airflow's own words."""
        if self.step != Step.SKIP:
            return ""
        return "already exists" if self.existing_state in ("success", "failed") else "in flight"


class PlanIssue(NamedTuple):
    """A blocker or a warning, with the field that it belongs beside."""

    code: str
    field: str
    text: str
    offer: Mapping[str, str] | None = None
    """Field values that would settle it."""
    backfill_pk: int | None = None
    retry_ordinals: Sequence[int] = ()
    """Retrying these ordinals of that backfill would run what the request asks for."""
    label: str = ""
    """What to call the offer, where its values would not say."""

    @property
    def offer_label(self) -> str:
        if self.label:
            return self.label
        offer = dict(self.offer or {})
        if "to_date" in offer:
            offer["from_date"] += f" to {offer.pop('to_date')}"
        return f"Use {', '.join(filter(None, offer.values())) or 'the default'}"

    def as_json(self) -> dict[str, Any]:
        return {"code": self.code, "field": self.field, "message": self.text, "offer": self.offer}


@dataclass
class Draft:
    """The outcome of planning."""

    runs: list[PlannedRun] = field(default_factory=list)
    blockers: list[PlanIssue] = field(default_factory=list)
    warnings: list[PlanIssue] = field(default_factory=list)
    range_end: datetime | None = None
    """What to send Airflow as the end, so that no date that has come due since is added."""
    reprocess: str = "none"
    task_count: int = 0
    seconds: float | None = None
    range_start: datetime | None = None
    """What to send Airflow as the start, where it reads the bounds as wall time."""
    dag_zone: tzinfo | None = None
    is_zone_inferred: bool = False
    can_be_ordered: bool = False
    tasks: ChosenTasks = field(default_factory=ChosenTasks)
    code: str = ""
    """A sentence on the version of the DAG that re-runs will use."""
    stored_estimate: dict[str, Any] = field(default_factory=dict)
    """An `Estimate`, as JSON."""
    besides: str = ""
    """A sentence on what its launch makes Airflow's scheduler do besides."""
    stored_reach: dict[str, Any] = field(default_factory=dict)
    """A `Reach`, as JSON."""

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(run.step.value for run in self.runs))
