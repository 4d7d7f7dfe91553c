"""Asks Airflow for the evidence on one backfill's wait, and for no more than its state calls for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from backfills.planning.definition import Definition
from backfills.progress import sensor_waits, task_waits, waiting
from backfills.progress.wait_evidence import (
    Awaited,
    Crowd,
    OpenTask,
    Predecessor,
    RunAtWork,
    Upstream,
    UpstreamRun,
    WaitEvidence,
)
from backfills.records import QUEUED, RUNNING, SCHEDULED
from scheduler.airflow.reading import WaitEvidenceReader

MOST_RUNS_EXAMINED = 50
MOST_SENSORS_FOLLOWED = 3
MOST_PREDECESSORS_FOLLOWED = 5
MOST_CROWDS = 5


class Running(NamedTuple):
    ordinal: int
    date: datetime | None
    run_id: str
    started_at: datetime | None


@dataclass(frozen=True)
class Gatherer:
    """Adds Airflow's evidence to what is known of one backfill."""

    reader: WaitEvidenceReader
    now: datetime
    place: Callable[[Predecessor], Predecessor]
    """Adds the ordinal that a run of the same DAG has in this backfill, if it has one."""
    definition_of: Callable[[str], Definition]
    awaited: Mapping[tuple[str, str], Awaited] = field(default_factory=dict)
    """By run id and task id, what sensors' logs have said. Likewise `unmet`, of Airflow's own reasons."""
    unmet: Mapping[tuple[str, str], Sequence[str]] = field(default_factory=dict)
    unreleased: Callable[[str, datetime, datetime], Sequence[datetime]] = lambda *_: ()
    """A DAG's dates, from one to another, that an ordered backfill has yet to release."""

    def gather(self, known: WaitEvidence, running: Sequence[Running], *, with_tasks: bool) -> WaitEvidence:
        dag_id = known.dag_id
        examined = self.reader.examined_at(dag_id)
        tasks = self.reader.open_tasks(dag_id, [run.run_id for run in running[:MOST_RUNS_EXAMINED] if with_tasks])
        runs = {
            run.run_id: RunAtWork(
                ordinal=run.ordinal,
                examined_at=examined.get(run.run_id, self.now),
                tasks=tasks.get(run.run_id, ()),
                started_at=run.started_at,
                date=run.date,
                unmet={task_id: words for (run_id, task_id), words in self.unmet.items() if run_id == run.run_id},
            )
            for run in running
        }
        followed = sensors_to_follow(known, runs)
        at_work = [
            replace(
                run,
                predecessor=self._predecessor(known, run, runs),
                upstreams={
                    task.task_id: upstream
                    for its_run_id, task in followed
                    if its_run_id == run_id and (upstream := self._upstream(known, run_id, run, task))
                },
            )
            for run_id, run in runs.items()
        ]
        found = replace(known, running=at_work, import_error=self.reader.import_error(dag_id))
        lingering = (task.state for run in at_work for task in run.tasks if task_waits.lingers(task, run, self.now))
        if known.blocked_by in ("no_worker", "no_slot") or {SCHEDULED, QUEUED}.intersection(lingering):
            found = replace(found, busy=self.reader.busy_tasks())
        if with_tasks and found.machinery.ordinary_being_served and waiting.is_passed_over(found, self.now):
            found = replace(found, crowds=self._crowds(dag_id))
        return found

    def _predecessor(self, known: WaitEvidence, run: RunAtWork, runs: Mapping[str, RunAtWork]) -> Predecessor | None:
        # Airflow waives depends_on_past for a native backfill's first ordinal.
        if not (run.tasks and run.date and (known.is_ordered or known.following or run.ordinal > 1)):
            return None
        definition, found = known.definition, []
        for task in run.next_tasks(definition.graph) if definition.past_dependent_tasks else ():
            if task.task_id in definition.past_dependent_tasks:
                shape = definition.graph[task.task_id]
                task_ids = [task.task_id, *(shape.downstream if shape.waits_for_downstream else ())]
                before = _among_ours(run, task_ids, runs) or self._follow(known.dag_id, run.date, task_ids, definition)
                if before:
                    found.append(before._replace(held_task_id=task.task_id * (before.task_id != task.task_id)))
        return max(found, key=lambda before: before.is_stuck, default=None)

    def _follow(self, dag_id: str, date: datetime, task_ids: list[str], definition: Definition) -> Predecessor | None:
        """The run before this date or, if that is no run of ours and is itself held up for good, what holds it."""
        first = self.reader.predecessor(dag_id, date, task_ids, catchup=definition.catchup)
        if first is None:
            return None
        first = before = self.place(first)
        for _ in range(MOST_PREDECESSORS_FOLLOWED):
            if before.ordinal or before.is_stuck or before.task_state or not before.date:
                break
            earlier = self.reader.predecessor(dag_id, before.date, task_ids, catchup=definition.catchup)
            if earlier is None:
                break
            before = self.place(earlier)._replace(through=first.run_id)
        return before if before.is_stuck or before.ordinal else first

    def _upstream(self, known: WaitEvidence, run_id: str, run: RunAtWork, task: OpenTask) -> Upstream | None:
        dag_id, dates = self.awaited.get((run_id, task.task_id)) or (_awaited_dag(known, task), ())
        if not dag_id or not run.date:
            return None
        reach = sensor_waits.WIDEST_OFFSET
        span = (min(dates), max(dates)) if dates else (run.date - reach, run.date + reach)
        upstream = self.reader.upstream(dag_id, *span)
        if upstream.is_cut_short:  # A date that is not listed may have a run after all.
            only_own = None if dates else self.reader.upstream(dag_id, run.date, run.date)
            upstream = upstream._replace(runs=[*upstream.runs, *(only_own.runs if only_own else ())])
            dates = [each.date for each in upstream.runs if each.date in dates]
        coming = {date: UpstreamRun("", date, QUEUED, None) for date in self.unreleased(dag_id, *span)}
        upstream = upstream._replace(runs=[*coming.values(), *(run for run in upstream.runs if run.date not in coming)])
        awaited = [each.run_id for each in upstream.runs if each.state == RUNNING and each.date in dates][:1]
        tasks = self.reader.open_tasks(dag_id, awaited) if task.state == RUNNING else {}
        return upstream._replace(dates=dates, tasks=[each for found in tasks.values() for each in found])

    def _crowds(self, own_dag_id: str) -> list[Crowd]:
        largest = sorted(self.reader.ordinary_runs().items(), key=lambda each: -len(each[1]))[:MOST_CROWDS]
        found = []
        for dag_id, dates in largest:
            definition = self.definition_of(dag_id)
            held = definition.past_dependent_tasks
            if held and (before := self.reader.predecessor(dag_id, dates[0], held, catchup=definition.catchup)):
                found.append(Crowd(dag_id, len(dates), self.place(before) if dag_id == own_dag_id else before))
        return found


def sensors_to_follow(known: WaitEvidence, runs: Mapping[str, RunAtWork]) -> list[tuple[str, OpenTask]]:
    """The first few sensors that wait for another DAG, each with its run's id."""
    sensors = ((run_id, task) for run_id, run in runs.items() for task in run.tasks if sensor_waits.is_waiting(task))
    return [each for each in sensors if each[1].is_external or _awaited_dag(known, each[1])][:MOST_SENSORS_FOLLOWED]


def _awaited_dag(known: WaitEvidence, task: OpenTask) -> str:
    return task.awaited_dag or known.definition.graph[task.task_id].awaited_dag


def _among_ours(run: RunAtWork, task_ids: list[str], runs: Mapping[str, RunAtWork]) -> Predecessor | None:
    """The usual case, which needs no question: the date before is running too, and has not ended the task."""
    for run_id, earlier in runs.items():
        if earlier.ordinal == run.ordinal - 1 and earlier.date and run.date and earlier.date < run.date:
            for task in earlier.tasks:
                if task.task_id in task_ids:
                    return Predecessor(task.task_id, run_id, RUNNING, task.state, earlier.ordinal, earlier.date)
    return None
