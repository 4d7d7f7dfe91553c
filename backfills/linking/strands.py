"""One way in which a DAG depends on another, and the tasks that this comes to at each end."""

from collections.abc import Collection
from enum import StrEnum

from backfills import wording
from backfills.linking.date_rules import DateRule
from backfills.planning.selection import matching
from backfills.planning.task_graph import TaskGraph
from backfills.storage.stored_json import StoredJson


class StrandKind(StrEnum):
    SENSOR = "sensor"
    MARKER = "marker"
    DECLARED = "declared"
    TRIGGER = "trigger"
    ASSET = "asset"


class Strand(StoredJson):
    """A link has one for each sensor, marker, trigger or asset. With no tasks at an end, that is the whole run."""

    kind: StrandKind = StrandKind.DECLARED
    upstream_tasks: list[str] = []
    downstream_tasks: list[str] = []
    rule: DateRule | None = None
    how: str = ""
    """How the rule is known, or why it is not."""
    asset: str = ""

    @property
    def is_triggered(self) -> bool:
        """Whether Airflow itself runs the downstream DAG."""
        return self.kind in (StrandKind.TRIGGER, StrandKind.ASSET)

    @property
    def text(self) -> str:
        """Its tasks and its rule, as a sentence."""
        written = wording.names(self.upstream_tasks) or "the whole run"
        if self.is_triggered:
            return f"Airflow runs it after {written}."
        return (
            f"{wording.names(self.downstream_tasks) or 'Each run'} reads {written}: {self.rule or 'dates not known'}."
        )

    def writers(self, graph: TaskGraph) -> set[str] | None:
        """The upstream tasks whose running changes what is read. None if that may be any."""
        named = matching(graph, self.upstream_tasks)
        if self.is_triggered:
            return named or set(self.upstream_tasks)
        found = named | graph.ancestors(named) if named else set(graph.shapes)
        return {each for each in found if not graph[each].is_idle} or found or None

    def onward(self, graph: TaskGraph) -> set[str] | None:
        """The downstream tasks from the link onward. None if that is all of them."""
        named = matching(graph, self.downstream_tasks)
        found = named | graph.descendants(named)
        return found if found and found != graph.shapes.keys() else None

    def readers(self, graph: TaskGraph, never_rerun: Collection[str]) -> set[str] | None:
        """The first downstream tasks that do work with what is read. None if the DAG's tasks are not known."""
        onward = self.onward(graph) or set(graph.shapes)
        working = {each for each in onward if not (graph[each].is_idle or graph[each].is_setup or each in never_rerun)}
        return working - graph.descendants(working) or onward.difference(never_rerun) or None


def overlap(some: Collection[str] | None, others: Collection[str] | None) -> bool:
    """Whether two sets of one DAG's tasks share any. None stands for all of them."""
    return some is None or others is None or not set(some).isdisjoint(others)
