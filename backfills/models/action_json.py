"""Typed models of the JSON in an action: what it was asked for, and what it needs to carry on after a crash."""

from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict, PrivateAttr

from backfills.pacing.pace import Pace
from backfills.storage.stored_json import StoredJson

# The name of a launch's one creation. A retry has one for each stretch.
LAUNCH_CREATION = "creation"
_STRETCH_PREFIX = "stretch "


class StartFrom(StrEnum):
    FAILED_TASKS = "failed_tasks"
    FIRST_TASK = "first_task"


class RerunOptions(StoredJson):
    """How a retry or a repair is to run tasks again. They are stored among its other arguments."""

    start_from: StartFrom = StartFrom.FIRST_TASK
    run_on_latest: bool | None = None
    """None leaves it to the backfill, or else to Airflow."""
    overruled: list[str] = []
    """The tasks marked "never re-run" that are to run all the same."""


class ControlArguments(RerunOptions):
    """The arguments of a control. Those of a repair are its finding's facts, as they were when it was asked for."""

    cap: int | None = None
    stop_after_failures: int | None = None
    ordinals: list[int] | None = None
    """The runs to retry. None means all that can be."""
    pace: Pace | None = None
    pace_fields: list[str] = []
    """Those of `pace` that are new. The others may have changed since it was asked for."""


class Creation(StoredJson):
    """A request to create a native backfill, which has been sent and may or may not have landed."""

    model_config = ConfigDict(frozen=True)

    newest_before: int = 0
    """The highest id among the DAG's backfills just before it was sent."""
    id: int | None = None
    """Airflow's id of the backfill, once that is known."""
    has_ended: bool = False
    """Whether Airflow is known to have finished with the request."""


def stretch_creation(first: int, last: int) -> str:
    """Returns the name of the creation that re-runs these ordinals."""
    return f"{_STRETCH_PREFIX}{first}-{last}"


class ActionMemory(StoredJson):
    """A typed view of `Action.memory`. Assigning to a field changes that key of the JSON, and None removes it."""

    # Any action.
    question: str | None = None
    """The code of the question that it is asking, if the answer is needed as consent."""
    consent: str | None = None
    """The code of the question to which a person has just answered "go on"."""
    stopped_by: str | None = None
    if_it_fails: str | None = None
    """What to add to its last message if it fails now."""
    created: list[int] = []
    """Airflow's ids of the backfills that it has created."""
    clearing: str | None = None
    """While a clear is unanswered, a marker that the clear changes."""

    # Cancelling, and changing the cap.
    has_sent: bool = False
    cap_before: int = 0

    stopped: list[str] = []
    """The ids of the runs that "Stop now" has marked failed."""

    # Marking runs successful, and making empty ones.
    was_paused: bool | None = None
    """Whether the DAG was paused before it began."""
    is_safe_to_unpause: bool = False

    # Retrying, and repairing stranded runs.
    left: list[int] | None = None
    """The ordinals still to do, once they have been chosen."""
    asked: int | None = None
    """How many ordinals there were to do."""
    rerun: int = 0
    """How many of them have been sent to run again."""
    without_failure: int = 0
    """How many had no task to start from."""
    stretch: tuple[int, int] | None = None
    """The first and last ordinal of the stretch in hand. Between stretches it is stored as null."""
    range: tuple[str, str] | None = None
    """That stretch's bounds, as ISO times."""
    previous: int | None = None
    """Airflow's id of the backfill that re-runs the stretch before."""

    first_cleared: int | None = None
    """The lowest ordinal that it has cleared, which may need a place freed."""
    room_note: str | None = None
    """What to add to its last message, once it has freed one."""

    spared: dict[str, int] = {}
    """For each task marked "never re-run", on how many dates it has been left out."""

    accepts_whole_runs: bool = False
    """Whether a person has agreed that it starts from the first task after all."""
    accepts_early_start: bool = False
    """Whether a person has agreed that tasks behind one that is left out start at once."""

    # Launching a task selection on dates that have no run.
    emptied: int = 0
    """How many of those dates have been given an empty run."""

    # Repairing the order.
    ordered: int | None = None
    """Our id of the ordered backfill that re-runs the dates."""

    _stored: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def over(cls, stored: dict[str, Any]) -> Self:
        """Reads the JSON, and writes later assignments through to it."""
        view = cls.from_stored(stored)
        view._stored = stored
        return view

    if not TYPE_CHECKING:  # A type checker that saw this would allow a misspelt field.

        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name not in type(self).model_fields:
                return
            if value is None and name != "stretch":
                self._stored.pop(name, None)
            else:
                self._stored.update(self.model_dump(mode="json", include={name}))

    @property
    def works_in_stretches(self) -> bool:
        """Whether it has begun to re-run dates stretch by stretch."""
        return "stretch" in self.model_fields_set

    @property
    def backfill_ids(self) -> set[int]:
        """Airflow's ids of all the backfills that it created, also where an earlier release left `created` out."""
        noted = (creation.id for creation in self._creations)
        return {each for each in (*noted, *self.created, self.previous) if each is not None}

    @property
    def is_creating(self) -> bool:
        """Whether Airflow may have a backfill of its making whose id it does not know yet."""
        return any(each.id is None for each in self._creations)

    @property
    def _creations(self) -> list[Creation]:
        names = (name for name in self._stored if name == LAUNCH_CREATION or name.startswith(_STRETCH_PREFIX))
        return [creation for name in names if (creation := self.creation(name))]

    def creation(self, name: str) -> Creation | None:
        """Returns the creation of this name, if it has been sent."""
        return Creation.from_stored(self._stored[name]) if self._stored.get(name) else None

    def note_creation(self, name: str, creation: Creation) -> None:
        self._stored[name] = creation.to_stored()

    def forget_creation(self, name: str) -> None:
        self._stored.pop(name, None)

    def start_clock(self, name: str, now: datetime) -> datetime:
        """Starts the clock of this name unless it is running, and returns when it was started."""
        return datetime.fromisoformat(self._stored.setdefault(f"since {name}", now.isoformat()))

    def reset_clock(self, name: str) -> None:
        self._stored.pop(f"since {name}", None)
