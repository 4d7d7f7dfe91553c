"""The form's list of a DAG's tasks, and what the answers so far come to."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from django.utils import timezone

from backfills import wording
from backfills.planning import selection
from backfills.planning.mode_choice import KnownDag, choose
from backfills.planning.request import AUTOMATIC, Mode, Request, read_request
from backfills.planning.task_graph import TaskGraph

# Each ticked box is a field, and Django takes 1,000 in a form. The tasks of a larger DAG are chosen by pattern.
MOST_ROWS = 900
DEEPEST_INDENT = 2


class Row(NamedTuple):
    name: str
    depth: int
    is_group: bool
    is_chosen: bool
    is_excepted: bool


class Picker:
    def __init__(self, typed: Mapping[str, str], dag: KnownDag) -> None:
        self._dag_id, self._graph = typed.get("dag", "").strip(), dag.definition.graph
        self.request: Request = read_request(typed, timezone.now(), dag)[0]
        self._advice = choose(self.request, dag, only_if_needed=False)
        self._spared = set(dag.never_rerun) - set(self.request.overruled)
        self._is_automatic = typed.get("mode", "") in ("", AUTOMATIC)
        chosen, listed = self.request.selection, list(_listed(self._graph))
        self.rows = [
            Row(name, min(depth, DEEPEST_INDENT), is_group, name in chosen.tasks, name in chosen.exceptions)
            for name, depth, is_group in (listed if len(listed) <= MOST_ROWS else ())
        ]
        self._roles = chosen.roles(self._graph) if chosen.is_partial else {}

    def patterns(self, typed: Mapping[str, str]) -> dict[str, str]:
        """The text of each field of names, less those that a ticked box shows."""
        boxes, chosen = {row.name for row in self.rows}, self.request.selection
        names = {"tasks": chosen.tasks, "except_tasks": chosen.exceptions}
        return {
            field: " ".join(name for name in each if name not in boxes) if each else typed.get(field, "")
            for field, each in names.items()
        }

    @property
    def labels(self) -> str:
        """What happens to each task, as JSON for the page's script."""
        labels = {task_id: (role.runs, role.label) for task_id, role in self._roles.items()}
        for task_id in (each for each in self._spared if labels.get(each, (True,))[0]):
            labels[task_id] = (False, "only where it never succeeded")
        return json.dumps(labels)

    @property
    def result(self) -> str:
        chosen, graph = self.request.selection, self._graph
        if not chosen.is_partial:
            return "Every task is chosen."
        if not graph.shapes:
            return "The DAG's tasks are not known here yet. The plan will list those that run."
        if unknown := [name for name in (*chosen.tasks, *chosen.exceptions) if not selection.matching(graph, [name])]:
            return selection.unknown(graph, self._dag_id, unknown[0])
        to_run = [task_id for task_id, role in self._roles.items() if role.runs and task_id not in self._spared]
        if not to_run:
            return "No task runs again."
        return f"{len(to_run):,} of {wording.count(len(graph.shapes), 'task')} will run: {wording.names(to_run, 8)}."

    @property
    def mode_sentence(self) -> str:
        mode, reason = self.request.mode, self._advice.reason
        advised = Mode.ORDERED if self._advice.is_ordered else Mode.NATIVE
        if mode == Mode.MARK_SUCCESS:
            return "No task will run: the dates are marked successful."
        kind = f"It will be {'an ordered' if mode == Mode.ORDERED else 'a native'} backfill"
        if self._is_automatic or mode == advised:
            return f"{kind}, because {reason}."
        return f"{kind}, as you chose. The automatic choice is {advised}, because {reason}."


def _listed(graph: TaskGraph, task_ids: Sequence[str] | None = None, depth: int = 0) -> Iterator[tuple[str, int, bool]]:
    """Tasks in dependency order, with each group gathered at its first."""
    members: dict[tuple[str, bool], list[str]] = {}
    for task_id in graph.in_order(graph.shapes) if task_ids is None else task_ids:
        groups = graph[task_id].groups
        members.setdefault((groups[depth], True) if depth < len(groups) else (task_id, False), []).append(task_id)
    for (name, is_group), within in members.items():
        yield name, depth, is_group
        if is_group:
            yield from _listed(graph, within, depth + 1)
