"""Asks Airflow how the dates of linked DAGs stand. It only reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from backfills.linking.spreading import Edge, Standing
from backfills.linking.stale_dates import passed_on
from backfills.models import Deployment
from backfills.planning.dates import Span
from backfills.planning.facts import DagFacts
from backfills.planning.request import Mode, Request
from backfills.planning.selection import Selection, matching
from backfills.planning.task_graph import TaskGraph
from backfills.records import FAILED, SKIPPED, SUCCESS, UNFINISHED, UPSTREAM_FAILED
from scheduler.airflow.api.client import Client
from scheduler.planner import rivals, tasks
from scheduler.planner.drafting import dag_facts
from scheduler.planner.periods import DateLister
from scheduler.run_history import Run, RunHistory

# Of more green inputs than this, only the colour is looked at.
MOST_INPUTS_EXAMINED = 1000


def member_request(root: Request, dag: DagFacts, dates: Sequence[Span], task_ids: Sequence[str] = ()) -> Request:
    """The request for these dates of one DAG of a chain. It runs as the root does, but for its conf and its tasks."""
    is_root = dag.dag_id == root.dag_id
    return replace(
        root,
        dag_id=dag.dag_id,
        mode=Mode.ORDERED,
        first=dates[0].first,
        last=dates[-1].last,
        dates=list(dates),
        zone=dag.zone or root.zone,
        reprocess="completed",
        conf=root.conf if is_root else {},
        overruled=root.overruled if is_root else (),
        selection=Selection(task_ids),
        left_out=(),
        typed={},
        is_member=True,
    )


class AirflowPipeline:
    """The `Pipeline` of one deployment, for one plan."""

    def __init__(
        self, request: Request, deployment: Deployment, client: Client, history: RunHistory, as_of: datetime
    ) -> None:
        self.request, self.deployment, self.client, self.history, self.as_of = (
            request,
            deployment,
            client,
            history,
            as_of,
        )
        self._facts: dict[str, DagFacts] = {}
        self._runs: dict[tuple[str, tuple[Span, ...]], dict[datetime, Run]] = {}

    def facts(self, dag_id: str) -> DagFacts:
        if dag_id not in self._facts:
            self._facts[dag_id] = dag_facts(self.deployment, self.client, dag_id)
        return self._facts[dag_id]

    def graph(self, dag_id: str) -> TaskGraph:
        return self.facts(dag_id).graph

    def readers(self, edge: Edge, spans: Sequence[Span], *, to_run: bool) -> Mapping[datetime, Standing]:
        dag, runs = self.facts(edge.downstream), self._runs_in(edge.downstream, spans)
        readers = edge.strand.readers(dag.graph, tasks.marks_of(self.deployment, dag.dag_id))
        onward = edge.strand.onward(dag.graph) or set()
        before = dag.graph.ancestors(onward) - onward
        unsure = [run.run_id for run in runs.values() if run.state != SUCCESS]
        states = self.history.tasks(dag.dag_id, unsure) if unsure else {}

        def standing(run: Run | None) -> Standing:
            if run is None or run.state == SUCCESS:
                return Standing.DONE if run else Standing.MISSING
            ours = {each.state for each in states.get(run.run_id, ()) if readers is None or each.task_id in readers}
            if run.state in UNFINISHED:
                return Standing.DONE if ours - {""} else Standing.AT_WORK
            if any(each.task_id in before and each.state == FAILED for each in states.get(run.run_id, ())):
                return Standing.UNREADY
            return Standing.DONE if SUCCESS in ours else Standing.FAILED

        if not to_run or not dag.is_periodic:
            return {date: standing(run) for date, run in runs.items()}
        # The scheduler has yet to come to the dates from its next one on.
        dates = (at for at in self._due(dag, spans, runs) if at in runs or not (dag.next_date and at >= dag.next_date))
        return {date: standing(runs.get(date)) for date in dates}

    def inputs(self, edge: Edge, spans: Sequence[Span]) -> Mapping[datetime, Standing]:
        dag, runs = self.facts(edge.upstream), self._runs_in(edge.upstream, spans)
        awaited = matching(dag.graph, edge.strand.upstream_tasks)
        ended = sorted(
            (run for run in runs.values() if run.state not in UNFINISHED), key=lambda run: run.state == SUCCESS
        )
        examined = [run.run_id for run in ended[:MOST_INPUTS_EXAMINED]]
        states = self.history.tasks(dag.dag_id, examined) if awaited and examined else {}
        mirrored = self.deployment.dags.get(name=dag.dag_id)
        stale = {each.logical_date for each in passed_on(mirrored, edge.strand, spans[0].first, spans[-1].last)}

        def standing(date: datetime) -> Standing:
            if (run := runs.get(date)) is None or run.state in UNFINISHED:
                return Standing.AT_WORK if run else Standing.MISSING
            ours = {each.state for each in states.get(run.run_id, ()) if each.task_id in awaited}
            if {each.state for each in states.get(run.run_id, ())} == {SKIPPED}:
                return Standing.MISSING  # Its run was only marked.
            is_done = ours == {SUCCESS} or (run.state == SUCCESS and not ours & {FAILED, UPSTREAM_FAILED})
            return Standing.FAILED if not is_done else Standing.STALE if date in stale else Standing.DONE

        return {date: standing(date) for date in (self._due(dag, spans, runs) if dag.is_periodic else runs)}

    def _runs_in(self, dag_id: str, spans: Sequence[Span]) -> dict[datetime, Run]:
        if (key := (dag_id, tuple(spans))) not in self._runs:
            self._runs[key] = found = self.history.runs(dag_id, spans)
            if self.request.queue:
                foreseen = rivals.once_they_have_run(self.deployment, dag_id, found.values())
                self._runs[key] = {run.logical_date: run for run in foreseen if run.logical_date}
        return self._runs[key]

    def _due(self, dag: DagFacts, spans: Sequence[Span], runs: Mapping[datetime, Run]) -> list[datetime]:
        """The dates of a DAG's schedule in these spans. One before its start or after its end must have a run."""
        if dag.is_stale or dag.is_partitioned or not (past := [each for each in spans if each.first <= self.as_of]):
            return []
        listed, _ = DateLister(
            member_request(self.request, dag, sorted(past)), dag, self.client, self.as_of
        ).named_dates()
        # Airflow's own list leaves out the dates that are in flight.
        in_flight = (date for date, run in runs.items() if run.state in UNFINISHED and run.run_type != "manual")
        inside = (date for date in listed if date in runs or (dag.start_date or date) <= date <= (dag.end_date or date))
        return sorted({*inside, *in_flight})
