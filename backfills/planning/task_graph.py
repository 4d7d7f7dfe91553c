"""A DAG's tasks, and which of them follows which."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

DEFAULT_POOL = "default_pool"


class TaskShape(NamedTuple):
    """What a DAG's definition says of one task. The API gives no limits and no `awaited_dag`."""

    task_id: str
    downstream: Sequence[str] = ()
    groups: Sequence[str] = ()
    """The ids of the task groups that hold it, outermost first."""
    is_latest_only: bool = False
    is_teardown: bool = False
    waits_for_downstream: bool = False
    most_per_dag: int | None = None
    """Its max_active_tis_per_dag."""
    most_per_run: int | None = None
    """Its max_active_tis_per_dagrun."""
    awaited_dag: str = ""
    """The DAG that it waits for, if it is an ExternalTaskSensor."""

    def to_json(self) -> dict[str, Any]:
        """Only what differs from the defaults, since a deployment has tens of thousands."""
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in self._asdict().items()}
        differing = {name: value for name, value in values.items() if value != self._field_defaults.get(name)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in differing.items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: stored[name] for name in cls._fields if name in stored})


def groups_by_prefix(task_id: str) -> list[str]:
    """The groups that a task's id names. Airflow puts a group's id and a dot before the ids of its tasks."""
    return [task_id[:position] for position, character in enumerate(task_id) if character == "."]


class TaskGraph:
    """Answers questions on the order of tasks. A task that it does not know has no neighbours."""

    def __init__(self, shapes: Iterable[TaskShape] = ()) -> None:
        self.shapes = {shape.task_id: shape for shape in shapes}

    def __getitem__(self, task_id: str) -> TaskShape:
        return self.shapes.get(task_id) or TaskShape(task_id, groups=groups_by_prefix(task_id))

    def descendants(self, task_ids: Iterable[str]) -> set[str]:
        """Every task that is downstream of one of these."""
        found: set[str] = set()
        ahead = list(task_ids)
        while ahead:
            new = set(self[ahead.pop()].downstream) - found
            found |= new
            ahead += new
        return found

    def in_order(self, task_ids: Iterable[str]) -> list[str]:
        """These tasks, each after its upstream ones and otherwise by id. Unknown ones come last."""
        waiting_for = Counter(child for shape in self.shapes.values() for child in shape.downstream)
        ready, rank = sorted(self.shapes.keys() - waiting_for.keys()), dict[str, int]()
        while ready:
            task_id = heapq.heappop(ready)
            rank[task_id] = len(rank)
            for child in self[task_id].downstream:
                waiting_for[child] -= 1
                if not waiting_for[child]:
                    heapq.heappush(ready, child)
        return sorted(task_ids, key=lambda task_id: (rank.get(task_id, len(rank)), task_id))
