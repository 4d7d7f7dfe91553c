"""A task selection: as it was typed, and as the tasks of one DAG that it comes to."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import NamedTuple

from backfills import wording
from backfills.errors import PlainError
from backfills.planning.task_graph import TaskGraph
from backfills.storage.stored_json import StoredJson

MOST_NAMES = 2000
LONGEST_NAME = 250


class Role(StrEnum):
    """Why a task runs, or does not."""

    CHOSEN = "chosen"
    DOWNSTREAM = "downstream"
    SETUP = "setup"
    TEARDOWN = "teardown"
    EXCEPTED = "excepted"
    KEPT = "kept"

    @property
    def runs(self) -> bool:
        return self not in (Role.EXCEPTED, Role.KEPT)

    @property
    def label(self) -> str:
        reasons = {Role.CHOSEN: "runs", Role.EXCEPTED: "left out", Role.KEPT: "kept as it is"}
        return reasons.get(self) or f"runs as {'a ' * (self != Role.DOWNSTREAM)}{self.value}"


class Selection(NamedTuple):
    """Each name is a task's id, a group's, or a glob of either. With no `tasks`, it starts from all."""

    tasks: Sequence[str] = ()
    with_downstream: bool = False
    exceptions: Sequence[str] = ()

    @property
    def is_partial(self) -> bool:
        return bool(self.tasks or self.exceptions)

    def roles(self, graph: TaskGraph) -> dict[str, Role]:
        """Every task of the DAG, in dependency order."""
        named = matching(graph, self.tasks) if self.tasks else set(graph.shapes)
        excepted = matching(graph, self.exceptions)
        work = (named | graph.descendants(named) if self.with_downstream else named) - excepted
        brought = graph.setups_and_teardowns(work)

        def role(task_id: str) -> Role:
            if task_id in excepted or task_id not in work | brought:
                return Role.EXCEPTED if task_id in excepted else Role.KEPT
            if task_id in work:
                return Role.CHOSEN if task_id in named else Role.DOWNSTREAM
            return Role.SETUP if graph[task_id].is_setup else Role.TEARDOWN

        return {task_id: role(task_id) for task_id in graph.in_order(graph.shapes)}


class ChosenTasks(StoredJson):
    """What a plan does with each task."""

    roles: list[tuple[str, Role]] = []
    """In dependency order. It is empty if the plan has no selection."""
    spared: dict[str, int] = {}
    """For each task marked "never re-run", on how many dates it is left out."""
    always_spared: list[str] = []
    """Those of them that so run on no date."""
    left_behind: list[str] = []
    """The tasks that follow a chosen one, and neither run nor were left out by name."""

    @property
    def note(self) -> str:
        text = f"What follows the chosen tasks keeps its old output: {wording.names(self.left_behind)}."
        return text if self.left_behind else ""

    @property
    def chosen(self) -> list[str]:
        return [task_id for task_id, role in self.roles if role.runs]

    @property
    def to_run(self) -> list[str]:
        return [task_id for task_id in self.chosen if task_id not in self.always_spared]

    @property
    def not_to_run(self) -> list[str]:
        return [task_id for task_id, role in self.roles if not role.runs or task_id in self.always_spared]


def parse_names(text: str) -> list[str]:
    """Names of tasks, which can hold no space, comma, semicolon or quote, with any of those between them."""
    names = list(dict.fromkeys(re.findall(r"""[^\s,;"'“”‘’`\u200b\ufeff\0]+""", text)))
    if len(names) > MOST_NAMES:
        raise PlainError(f"That is {len(names):,} names; the limit is {MOST_NAMES:,}. Use groups or globs.")
    if long := next((name for name in names if len(name) > LONGEST_NAME), None):
        raise PlainError(f"A task's id has at most {LONGEST_NAME} characters, and {long[:20]}… has {len(long):,}.")
    return names


def matching(graph: TaskGraph, names: Collection[str]) -> set[str]:
    """The tasks that these names stand for."""
    members = graph.groups | {task_id: [task_id] for task_id in graph.shapes}
    globs = [name for name in names if name not in members]
    found = (each for each in members if each in names or any(fnmatchcase(each, glob) for glob in globs))
    return {task_id for each in found for task_id in members[each]}


def near_names(graph: TaskGraph, name: str) -> list[str]:
    """The tasks and groups that a name which matches none may have meant, likeliest first."""
    known, stem = sorted({*graph.shapes, *graph.groups}), name.strip("*?.").lower()
    by_last_part = [each for each in known if each.lower().rpartition(".")[2] == stem]
    by_lower = {each.lower(): each for each in known}
    close = [by_lower[each] for each in get_close_matches(stem, by_lower)]
    return list(dict.fromkeys([*by_last_part, *close, *(each for each in known if stem and stem in each.lower())]))[:3]


def unknown(graph: TaskGraph, dag_id: str, name: str) -> str:
    """A sentence for a name that matches nothing."""
    near, is_glob = near_names(graph, name), any(character in name for character in "*?[")
    fault = f"No task or group of {dag_id} matches {name}." if is_glob else f"{dag_id} has no task or group {name}."
    if near:
        return f"{fault} Did you mean {' or '.join(near)}?"
    return f"{fault} Its tasks are {wording.names(graph.in_order(graph.shapes), 10) or 'not known'}."


def not_marked(dag_id: str, task_ids: Sequence[str]) -> str:
    return f"{dag_id} has no task {wording.names(task_ids)} marked “never re-run”, so there is nothing to overrule."
