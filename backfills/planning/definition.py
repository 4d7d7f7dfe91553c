"""What the mirror keeps of a DAG's definition, so that pages need not ask Airflow."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime, tzinfo
from functools import cached_property
from typing import Any

from backfills.planning.facts import Param
from backfills.planning.task_graph import TaskGraph, TaskShape
from backfills.planning.timetable import Timetable, zone_of


@dataclass(frozen=True)
class Definition:
    """The parts of a DAG's definition that planning and the wait sentences need."""

    timetable_class: str = ""
    timetable: Timetable | None = None
    catchup: bool = False
    start_date: datetime | None = None
    end_date: datetime | None = None
    past_dependent_tasks: list[str] = field(default_factory=list)
    param_defaults: dict[str, Any] = field(default_factory=dict)
    zone_name: str | int | None = None
    tasks: list[dict[str, Any]] = field(default_factory=list)
    """Each `TaskShape` as JSON. Most readers of a definition need none of them; the others use `graph`."""
    run_timeout_seconds: float | None = None
    max_active_tasks: int | None = None
    most_failed_runs: int = 0
    """Airflow pauses the DAG after so many failed runs in a row. 0 means never."""
    params: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of each `Param`, with its place among them as `position`: PostgreSQL keeps no order of keys."""
    version_number: int | None = None
    link_ends: list[list[Any]] = field(default_factory=list)
    """The fields of each `End`."""
    tags: list[str] = field(default_factory=list)

    @cached_property
    def graph(self) -> TaskGraph:
        return TaskGraph(map(TaskShape.from_json, self.tasks))

    @property
    def described_params(self) -> dict[str, Param]:
        """Its params, in the DAG's own order."""
        in_order = sorted(self.params.items(), key=lambda item: item[1].get("position", 0))
        return {
            name: Param(each.get("default"), each.get("schema") or {}, each.get("description") or "")
            for name, each in in_order
        }

    @property
    def zone(self) -> tzinfo | None:
        """The DAG's time zone, where it is known."""
        if self.zone_name is not None:
            return zone_of(self.zone_name)
        return self.timetable.zone if self.timetable and self.timetable.cron else None

    def to_json(self) -> dict[str, Any]:
        """The value for `Dag.stored_definition`."""
        dates = {"start_date": self.start_date, "end_date": self.end_date}
        return asdict(self) | {name: at and at.isoformat() for name, at in dates.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Definition":
        """Read a stored definition. Unknown keys are ignored, and missing ones take their defaults."""
        values = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        for name in ("start_date", "end_date"):
            values[name] = datetime.fromisoformat(values[name]) if values.get(name) else None
        values["timetable"] = timetable_from_json(values["timetable"]) if values.get("timetable") else None
        return cls(**values)


def timetable_from_json(stored: dict[str, Any]) -> Timetable:
    """Read a stored timetable. Unknown keys are ignored, and missing ones take their defaults."""
    return Timetable(**{each.name: stored[each.name] for each in fields(Timetable) if each.name in stored})


def params_to_json(params: Mapping[str, Param]) -> dict[str, dict[str, Any]]:
    """The value for `Definition.params`."""
    return {name: param._asdict() | {"position": position} for position, (name, param) in enumerate(params.items())}
