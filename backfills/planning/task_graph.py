"""A DAG's tasks, and which of them follows which."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

DEFAULT_POOL = "default_pool"


class TaskShape(NamedTuple):
    """What a DAG's definition says of one task. The API gives no limits, no `awaited_dag` and no `is_setup`."""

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
    is_setup: bool = False
    is_idle: bool = False
    """It only waits or joins branches, and so reads and writes no data."""

    def to_json(self) -> dict[str, Any]:
        """Only what differs from the defaults, since a deployment has tens of thousands."""
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in self._asdict().items()}
        differing = {name: value for name, value in values.items() if value != self._field_defaults.get(name)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in differing.items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: stored[name] for name in cls._fields if name in stored})


def is_idle(operator: str) -> bool:
    """Tells by the name of a task's class."""
    return any(name in operator for name in ("Sensor", "EmptyOperator", "ExternalTaskMarker"))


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
        return _reached(task_ids, lambda task_id: self[task_id].downstream)

    def ancestors(self, task_ids: Iterable[str]) -> set[str]:
        """Every task that is upstream of one of these."""
        return _reached(task_ids, self.parents)

    def parents(self, task_id: str) -> set[str]:
        return self._parents.get(task_id, set())

    @cached_property
    def _parents(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for shape in self.shapes.values():
            for child in shape.downstream:
                found[child].add(shape.task_id)
        return found

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The tasks of each group, with those of the groups within it."""
        found = defaultdict(list)
        for shape in self.shapes.values():
            for group in shape.groups:
                found[group].append(shape.task_id)
        return dict(found)

    @cached_property
    def _served(self) -> dict[str, set[str]]:
        """For each setup, the tasks between it and its teardowns, or all that follow it if it has none."""
        found = {}
        for setup in (shape.task_id for shape in self.shapes.values() if shape.is_setup):
            after, teardowns = self.descendants([setup]), self._teardowns(setup)
            within = after & self.ancestors(teardowns) if teardowns else after
            found[setup] = {each for each in within if not (self[each].is_setup or self[each].is_teardown)}
        return found

    def _teardowns(self, setup: str) -> set[str]:
        return {child for child in self[setup].downstream if self[child].is_teardown}

    def setups_and_teardowns(self, task_ids: Collection[str]) -> set[str]:
        """Those that Airflow brings along when these tasks are cleared."""
        setups = {each for each, served in self._served.items() if each in task_ids or not served.isdisjoint(task_ids)}
        return setups.union(*map(self._teardowns, setups))

    def too_early(self, task_ids: Collection[str]) -> set[str]:
        """The tasks among these that, were all cleared at once, would not wait for an upstream one among them.

        Airflow looks only at a task's parents and setups, so a kept task in between lets it start at once.
        """
        chosen, early = set(task_ids), set[str]()
        before: dict[str, set[str]] = defaultdict(set)
        awaited: dict[str, set[str]] = defaultdict(set)
        for task_id in self.in_order(self.shapes):
            parents = self.parents(task_id)
            before[task_id] = (parents & chosen).union(*(before[each] for each in parents))
            if task_id in chosen:
                direct = chosen & (parents | {setup for setup, served in self._served.items() if task_id in served})
                awaited[task_id] = direct.union(*(awaited[each] for each in direct))
                if before[task_id] - awaited[task_id] or before[task_id] & early:
                    early.add(task_id)
        return early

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


def _reached(task_ids: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found: set[str] = set()
    ahead = list(task_ids)
    while ahead:
        new = set(neighbours(ahead.pop())) - found
        found |= new
        ahead += new
    return found
