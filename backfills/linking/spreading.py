"""Follows a plan's dates along the links: what must run in other DAGs, what it needs, and what it leaves stale."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple, Protocol

from backfills import wording
from backfills.linking.date_rules import DateRule
from backfills.linking.reach import Triggered
from backfills.linking.strands import Strand, overlap
from backfills.planning import checks, steps
from backfills.planning.dates import Span
from backfills.planning.facts import PlanIssue
from backfills.planning.request import MOST_CHAINED_DAGS, Blocked, Request
from backfills.planning.task_graph import TaskGraph

Tasks = frozenset[str] | None
"""Some of a DAG's tasks. None stands for all of them."""
Work = dict[str, dict[datetime, Tasks]]
"""By DAG and date, the tasks that run."""


class Edge(NamedTuple):
    """One strand of a link."""

    upstream: str
    downstream: str
    strand: Strand

    def __str__(self) -> str:
        return f"{self.upstream} → {self.downstream}"


class Standing(StrEnum):
    """How a date of a DAG stands, to one strand."""

    MISSING = "missing"
    FAILED = "failed"
    UNREADY = "unready"
    """To a reader: a task has failed that those from the link onward need."""
    STALE = "stale"
    DONE = "done"
    AT_WORK = "at work"
    """To a reader: its run is going, and has yet to read. To a writer: its run is going."""


class Pipeline(Protocol):
    """What spreading asks about the DAGs."""

    def graph(self, dag_id: str) -> TaskGraph: ...

    def readers(self, edge: Edge, spans: Sequence[Span], *, to_run: bool) -> Mapping[datetime, Standing]:
        """The downstream dates in these spans: those that have a run or, with `to_run`, those that we could run."""

    def inputs(self, edge: Edge, spans: Sequence[Span]) -> Mapping[datetime, Standing]:
        """The upstream dates in these spans that have come due."""


class Spread:
    """The work of a request across DAGs. Making one raises Blocked if its chain cannot be run."""

    def __init__(
        self, request: Request, own: Mapping[datetime, Tasks], edges: Sequence[Edge], pipeline: Pipeline
    ) -> None:
        self.request, self.root, self.pipeline = request, request.dag_id, pipeline
        self._triggering = [edge for edge in edges if edge.strand.is_triggered]
        self._dated = [edge for edge in edges if not edge.strand.is_triggered]
        self._left_out: set[str] = set()
        self._spread(own)
        while clashing := self.after_triggers() & self.work.keys():
            if stuck := clashing & {self.root, *self._left_out}:
                raise Blocked(self._runs_twice(min(stuck)))
            self._left_out |= clashing
            self._spread(own)
        self.feeds = [edge for edge in self._dated if {edge.upstream, edge.downstream} <= self.work.keys()]
        self.order = _in_order(self.work, self.feeds)
        for edge in self.feeds:
            _require_rule(edge)

    def _spread(self, own: Mapping[datetime, Tasks]) -> None:
        self.work: Work = {self.root: dict(own)}
        self.at_work: dict[str, set[datetime]] = defaultdict(set)
        """The dates that are left to their runs, which have yet to read."""
        self.reasons: dict[str, Edge] = {}
        """The link by which each DAG came in."""
        # Only what was asked for makes new runs downstream. Missing inputs would lead on through all of history.
        self._asked: dict[str, set[datetime]] = defaultdict(set, {self.root: set(own)})
        self.wanted = self._downstream_wanted()
        self._follow(self.work, self.wanted, to_run=True)
        while self.request.with_missing_upstream and self._add_needs():
            # Around a cycle, needs would lead back through all of history.
            _in_order(self.work, [each for each in self._dated if set(each[:2]) <= self.work.keys()])
            self.wanted = self._downstream_wanted()
            self._follow(self.work, self.wanted, to_run=True)
        self.triggered = self._triggered()

    def after_triggers(self) -> set[str]:
        """The DAGs that Airflow triggers, and those that read them, whose inputs would be rebuilt at times not ours."""
        started = {each.dag_id for each in self.triggered}
        return started | _reached(started, [edge[:2] for edge in self._dated])

    def beyond_triggers(self) -> list[Edge]:
        """The links on which DAGs read one that Airflow triggers."""
        started = {each.dag_id for each in self.triggered}
        return [edge for edge in self._dated if edge.upstream in started and edge.downstream not in started]

    def _runs_twice(self, dag_id: str) -> PlanIssue:
        own = [each for each in self.triggered if each.dag_id == dag_id]
        cause, fate = (own or self.triggered)[0], "run twice" if own else "be built while its inputs are"
        text = (
            f"Link {cause.source} → {cause.dag_id}: {cause.text} So {dag_id} would {fate}. "
            f"Backfill {cause.source} by itself first."
        )
        return PlanIssue("runs_twice", "with_dags", text)

    def _downstream_wanted(self) -> set[str]:
        """The DAGs to take along. With one that is named come those between."""
        edges = [edge for edge in self._dated if edge.downstream not in self._left_out]
        wanted = _reached(self.work, [(edge.upstream, edge.downstream) for edge in edges])
        if not self.request.with_downstream:
            named = set(self.request.with_dags)
            wanted &= named | _reached(named, [(edge.downstream, edge.upstream) for edge in edges])
        chain = wanted | self.work.keys()
        if len(chain) > MOST_CHAINED_DAGS:
            text = f"This chain has {len(chain):,} DAGs; the limit is {MOST_CHAINED_DAGS}. Name those to include."
            raise Blocked(PlanIssue("too_many_dags", "with_dags", text))
        _in_order(chain, [edge for edge in edges if edge.upstream in chain and edge.downstream in wanted])
        return wanted

    def _follow(self, work: Work, into: Collection[str], *, to_run: bool) -> None:
        """Adds to `work` the dates of these DAGs that read what it writes."""
        for dag_id in _upstream_first(list(work), self._dated):
            for edge in (each for each in self._dated if each.upstream == dag_id and each.downstream in into):
                if written := self._written(edge, work):
                    rule = _require_rule(edge) if to_run else edge.strand.rule
                    if rule and (to_run or len(work) < 2 * MOST_CHAINED_DAGS):
                        self._add_readers(edge, rule, written, work, to_run=to_run)

    def _written(self, edge: Edge, work: Work) -> list[datetime]:
        if not (dates := work.get(edge.upstream)):
            return []
        writers = edge.strand.writers(self.pipeline.graph(edge.upstream))
        writing = {tasks for tasks in set(dates.values()) if overlap(tasks, writers)}
        return sorted(date for date, tasks in dates.items() if tasks in writing)

    def _add_readers(self, edge: Edge, rule: DateRule, written: list[datetime], work: Work, *, to_run: bool) -> None:
        spans = [rule.readers_span(each) for each in steps.few_stretches(Span(date, date) for date in written)]
        onward = edge.strand.onward(self.pipeline.graph(edge.downstream))
        tasks, asked = None if onward is None else frozenset(onward), self._asked[edge.upstream]
        for date, standing in self.pipeline.readers(edge, spans, to_run=to_run).items():
            if not (inputs := rule.inputs(date, written)):
                continue
            is_asked = not asked.isdisjoint(inputs)
            if standing == Standing.AT_WORK:
                self.at_work[edge.downstream].add(date)
            elif standing == Standing.DONE or (to_run and (is_asked or standing != Standing.MISSING)):
                is_whole = standing in (Standing.MISSING, Standing.UNREADY)
                self._add(work, edge, edge.downstream, date, None if is_whole else tasks)
                self._asked[edge.downstream].update([date] * (is_asked and to_run))
        if to_run:
            self._refuse_too_many()

    def _add(self, work: Work, edge: Edge, dag_id: str, date: datetime, tasks: Tasks) -> None:
        dates = work.setdefault(dag_id, {})
        before = dates.get(date, tasks)
        dates[date] = None if before is None or tasks is None else tasks if before is tasks else before | tasks
        self.reasons.setdefault(dag_id, edge)

    def _refuse_too_many(self) -> None:
        if (runs := sum(map(len, self.work.values()))) > checks.MOST_RUNS:
            text = f"This chain has over {runs - 1:,} runs; the limit is {checks.MOST_RUNS:,}. Split its range."
            raise Blocked(PlanIssue("too_many_runs", "with_dags", text))

    def _add_needs(self) -> bool:
        found = list(self.needs())
        for edge, dates in found:
            _require_rule(edge)
            for date in dates:
                self._add(self.work, edge, edge.upstream, date, self._to_mend(edge.upstream, dates[date]))
        self._refuse_too_many()
        return bool(found)

    def _to_mend(self, dag_id: str, standing: Standing) -> Tasks:
        """A stale input runs from its own links onward, and any other as a whole."""
        graph = self.pipeline.graph(dag_id)
        parts = [edge.strand.onward(graph) for edge in self._dated if edge.downstream == dag_id]
        if standing != Standing.STALE or not parts or None in parts:
            return None
        return frozenset().union(*filter(None, parts))

    def needs(self) -> Iterator[tuple[Edge, dict[datetime, Standing]]]:
        """For each strand, the inputs of the work that are missing, failed or stale. With no rule, they are unknown."""
        for edge in (each for each in self._dated if each.downstream in self.work):
            graph, rule = self.pipeline.graph(edge.downstream), edge.strand.rule
            onward, dates = edge.strand.onward(graph), self.work[edge.downstream]
            reading = [date for date, tasks in dates.items() if overlap(tasks, onward)]
            if reading and rule is None:
                yield edge, {}
            elif reading and rule:
                spans = [rule.inputs_span(each) for each in steps.few_stretches(Span(at, at) for at in reading)]
                standings, planned = self.pipeline.inputs(edge, spans), self.work.get(edge.upstream, {})
                fine = (Standing.DONE, Standing.AT_WORK)
                bad = sorted(date for date, each in standings.items() if each not in fine and date not in planned)
                if bad and (read := {each for date in reading for each in rule.inputs(date, bad)}):
                    yield edge, {date: standings[date] for date in sorted(read)}

    def stale(self) -> tuple[dict[str, list[datetime]], list[Edge]]:
        """The dates that the work leaves built from old data, and the strands beyond which that cannot be told."""
        after = {dag_id: dict(dates) for dag_id, dates in self.work.items()}
        others = {edge.downstream for edge in self._dated} - {each.dag_id for each in self.triggered}
        self._follow(after, others, to_run=False)
        left = {dag_id: sorted(dates.keys() - self.work.get(dag_id, {})) for dag_id, dates in after.items()}
        blind = [e for e in self._dated if e.strand.rule is None and e.downstream in others and self._written(e, after)]
        return {dag_id: dates for dag_id, dates in left.items() if dates}, blind

    def linked_dags(self) -> set[str]:
        """Those to which links lead from the work, whatever its dates."""
        return {*self.work, *_reached(self.work, [edge[:2] for edge in (*self._dated, *self._triggering)])}

    def _triggered(self) -> list[Triggered]:
        """What the work triggers, and what that triggers in turn."""
        first = [edge for edge in self._triggering if self._written(edge, self.work)]
        pairs = [(edge.upstream, edge.downstream) for edge in self._triggering]
        started = {edge.downstream for edge in first}
        started |= _reached(started, pairs)
        edges = [*first, *(edge for edge in self._triggering if edge.upstream in started and edge not in first)]
        return [
            Triggered(dag_id=e.downstream, source=e.upstream, task_id=e.strand.upstream_tasks[0], asset=e.strand.asset)
            for e in edges
        ]


def unknown_rule(edge: Edge) -> str:
    return (
        f"It is not known which dates of {edge.upstream} a date of {edge.downstream} reads. {edge.strand.how} "
        f"Declare the rule of link {edge} on the page of {edge.downstream}, or switch it off."
    )


def _require_rule(edge: Edge) -> DateRule:
    if edge.strand.rule is None:
        raise Blocked(PlanIssue("unknown_rule", "with_dags", unknown_rule(edge)))
    return edge.strand.rule


def _in_order(dag_ids: Iterable[str], edges: Iterable[Edge]) -> list[str]:
    sorter = TopologicalSorter[str](dict.fromkeys(sorted(dag_ids), ()))
    for edge in edges:
        sorter.add(edge.downstream, edge.upstream)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        links = wording.names([f"{one} → {other}" for one, other in pairwise(error.args[1])], 10)
        text = f"These links form a cycle, so no DAG can go first: {links}. Switch one off, or leave those DAGs out."
        raise Blocked(PlanIssue("cycle", "with_dags", text)) from None


def _upstream_first(starts: Sequence[str], edges: Sequence[Edge]) -> list[str]:
    """These DAGs and all that follow them. Where links form a cycle, it is cut before the DAG that was met first."""
    pairs = list(dict.fromkeys((edge.upstream, edge.downstream) for edge in edges))
    met = list(dict.fromkeys(starts))
    for dag_id in met:
        met += [after for before, after in pairs if before == dag_id and after not in met]
    pairs = [pair for pair in pairs if pair[0] in met]
    while True:
        sorter = TopologicalSorter[str]({dag_id: [one for one, other in pairs if other == dag_id] for dag_id in met})
        try:
            return list(sorter.static_order())
        except CycleError as error:
            pairs.remove(min(pairwise(error.args[1]), key=lambda pair: met.index(pair[1])))


def _reached(starts: Iterable[str], pairs: Sequence[tuple[str, str]]) -> set[str]:
    found: set[str] = set()
    ahead = set(starts)
    while ahead := {after for before, after in pairs if before in ahead} - found:
        found |= ahead
    return found
