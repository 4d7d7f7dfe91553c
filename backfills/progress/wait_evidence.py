"""Typed records of what surrounds an unfinished backfill: the evidence for why it waits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from backfills.date_names import DateNames


class Pool(NamedTuple):
    slots: int
    taken: int


@dataclass(frozen=True)
class AirflowHealth:
    """The state of one Airflow's shared parts: schedulers, triggerers and pools."""

    heartbeats: Mapping[str, datetime] | None = None
    """Of the live "scheduler" and "triggerer". None if we may not read them; likewise `pools`."""
    pools: Mapping[str, Pool] | None = None
    ordinary_queued: int | None = 0
    """Runs of no backfill that could start now. None through the API, where counting them costs too much."""
    ordinary_being_served: int = 0


class OpenTask(NamedTuple):
    task_id: str
    state: str
    """Empty until the scheduler finds that its dependencies are met."""
    pool: str = ""
    pool_slots: int = 1
    is_sensor: bool = False
    try_number: int = 0


class Predecessor(NamedTuple):
    """The earlier run that a task with depends_on_past waits for."""

    task_id: str
    run_id: str
    run_state: str
    task_state: str
    ordinal: int | None = None


@dataclass(frozen=True)
class RunAtWork:
    ordinal: int
    examined_at: datetime
    """When a scheduler last looked at it."""
    tasks: Sequence[OpenTask] = ()
    predecessor: Predecessor | None = None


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
    """Other runs that fill the DAG's own max_active_runs, which an ordered backfill shares."""
    quiet_since: datetime | None = None
    machinery: AirflowHealth = field(default_factory=AirflowHealth)
    dates: DateNames = field(default_factory=DateNames)
    is_behind: bool = False
    """Airflow has news of its runs that we have not taken in, or has not been asked yet."""
