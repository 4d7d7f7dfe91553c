"""A one-off look at an Airflow database: the mirror's reader and detectors, with nothing stored."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import Any

from backfills import detectors
from backfills.detectors import blocked, state_mismatch
from backfills.detectors.fault import Fault
from backfills.detectors.needs import without_the_log
from backfills.detectors.work import ORDINARY_RUNS_COMPARED, Habits, Work
from backfills.planning.definition import Definition
from backfills.progress import waiting
from backfills.progress.outcomes import Outcome, latest_marks, outcome_of
from backfills.progress.status import ACTIVE, MOVING, status_of
from backfills.progress.task_matrix import RunState, matrix_of
from backfills.progress.task_states import RunSpan, TaskState, cells_of
from backfills.progress.wait_evidence import AirflowHealth, Predecessor, WaitEvidence, pauses_for_failures
from backfills.records import RUNNING, SUCCESS, UNFINISHED, BackfillRecord, BackfillSnapshot, EventKind, EventRecord
from backfills.storage.batches import batched
from scheduler.airflow import releases
from scheduler.airflow.db.reader import Database, Snapshot
from scheduler.airflow.gathering import Gatherer, Running

EVENT_PAGE = 5000


def check(database: Database, *, history: timedelta, now: datetime | None = None) -> list[dict[str, Any]]:
    """Run the detectors over a database, and return the findings as JSON.

    Mismatches outside any backfill count only within `history`.
    """
    gaps = database.gaps
    with database.snapshot() as airflow:
        now = now or airflow.now()
        dags = {dag.dag_id: dag for dag in airflow.dags()}
        backfills = {backfill.airflow_id: backfill for backfill in airflow.backfills()}
        mismatches, actions = [], defaultdict(list)
        for event in _all_events(airflow):
            if event.kind == EventKind.MISMATCH:
                mismatches.append(event)
            else:
                actions[event.dag_id or event.airflow_backfill_id].append(event)

        found, tasks = [], _TaskCheck(airflow, database.release, now)
        for number, backfill in backfills.items():
            events = actions[backfill.dag_id] + actions[number]
            ordinals = airflow.ordinals(number)
            is_unfinished = any(each.run and each.run.state in UNFINISHED for each in ordinals)
            unjudged = without_the_log(by_api=False, may_strand=not backfill.is_paused) if gaps.lacks_log else {}
            whole = BackfillSnapshot(
                backfill=backfill,
                dag=dags.get(backfill.dag_id),
                ordinals=ordinals,
                events=events,
                history=airflow.run_seconds(backfill.dag_id) if is_unfinished else (),
                expectation=airflow.expectation(backfill),
                unjudged=frozenset(unjudged),
            )
            faults = [*detectors.detect(whole, now), *tasks.undone(whole), *filter(None, [tasks.block(whole)])]
            found += [fault.as_json(finding_id=None, dag_id=backfill.dag_id, backfill_id=number) for fault in faults]
        mismatches = [state_mismatch.with_lost_heartbeat(each, actions[each.dag_id]) for each in mismatches]
        return found + _mismatches(airflow, [] if gaps.lacks_tasks else mismatches, backfills, since=now - history)


class _TaskCheck:
    """Judges backfills by their tasks."""

    def __init__(self, airflow: Snapshot, release: str, now: datetime) -> None:
        self._airflow, self._release, self._now = airflow, release, now
        self._reader = airflow.wait_evidence()
        self._definition = cache(lambda dag_id: airflow.definition(dag_id) or Definition())

    def undone(self, whole: BackfillSnapshot) -> list[Fault]:
        airflow, dag_id, runs = self._airflow, whole.backfill.dag_id, {}
        for batch in batched([(ordinal, run.run_id) for ordinal, run in whole.own_runs() if run.state == SUCCESS]):
            tasks = airflow.task_states([(dag_id, run_id) for _, run_id in batch])
            for ordinal, run_id in batch:
                cells = cells_of(tasks.get((dag_id, run_id), ()), RunSpan())
                runs[ordinal] = RunState.GREEN, {task_id: cell.state for task_id, cell in cells.items()}
        matrix = matrix_of(runs)
        if not matrix.having(TaskState.FAILED, TaskState.SKIPPED):
            return []
        ordinary = [(dag_id, run_id) for run_id in airflow.scheduled_successes(dag_id, ORDINARY_RUNS_COMPARED)]
        habits = Habits.of(airflow.task_states(ordinary).values())
        graph = self._definition(dag_id).graph
        return detectors.detect_undone(Work(matrix, graph, lambda _: whole.dates, habits, size=len(whole.ordinals)))

    def block(self, whole: BackfillSnapshot) -> Fault | None:
        backfill, dag, marks = whole.backfill, whole.dag, latest_marks(whole.events)
        if not any(run.state in UNFINISHED for _, run in whole.own_runs()):
            return None
        counts = Counter[str](
            outcome_of(
                run, backfill_id=backfill.airflow_id, skip_reason=reason, mark=marks.get(run.run_id if run else "")
            )
            for *_, reason, run in whole.ordinals
        )
        if (status := status_of(whole, counts, self._now)) not in ACTIVE:
            return None
        known = WaitEvidence(
            status=status,
            cap=backfill.max_active_runs,
            not_started=counts[Outcome.QUEUED],
            is_paused=backfill.is_paused,
            dag_is_paused=bool(dag and dag.is_paused),
            dag_is_stale=bool(dag and dag.is_stale),
            quiet_since=whole.moved_at(),
            machinery=self._health,
            dates=whole.dates,
            dag_id=backfill.dag_id,
            definition=self._definition(backfill.dag_id),
            paused_for_failures_at=pauses_for_failures(whole.events).get(backfill.dag_id),
        )
        ordinals = {run.run_id: ordinal for ordinal, run in whole.own_runs()}

        def place(before: Predecessor) -> Predecessor:
            return before._replace(ordinal=ordinals.get(before.run_id))

        gatherer = Gatherer(self._reader, self._now, place, self._definition)
        evidence = gatherer.gather(known, _running(whole), with_tasks=status in MOVING)
        reason = waiting.reason_of(evidence, self._now)
        # One look cannot tell that from the moment between a task's end and the next one's turn.
        return None if reason.cause == "no_slot" else blocked.detect(reason, self._now)

    @cached_property
    def _health(self) -> AirflowHealth:
        return releases.as_it_schedules(self._reader.health(self._now), self._release)


def _running(whole: BackfillSnapshot) -> Sequence[Running]:
    runs = ((ordinal, run) for ordinal, run in whole.own_runs() if run.state == RUNNING)
    return [Running(ordinal, run.logical_date, run.run_id, run.start_date) for ordinal, run in runs]


def _all_events(airflow: Snapshot) -> Iterator[EventRecord]:
    after: int | None = 0
    while after is not None:
        page, after = airflow.events(after, EVENT_PAGE)
        yield from page


def _mismatches(
    airflow: Snapshot, events: list[EventRecord], backfills: dict[int, BackfillRecord], since: datetime
) -> list[dict[str, Any]]:
    found: dict[tuple[Any, ...], dict[str, Any]] = {}
    for event in filter(state_mismatch.is_fault, events):
        holders = airflow.backfills_of(event.dag_id, event.run_id)
        owner = state_mismatch.owner_at(event.at, ((backfills[h[0]].created_at, h) for h in holders))
        if owner is None and event.at < since:
            continue
        backfill_id, ordinal = owner or (None, None)
        tries = airflow.tries(event.dag_id, [event.run_id], every_task=True)
        if fault := state_mismatch.detect(event, tries, ordinal):
            as_json = fault.as_json(finding_id=None, dag_id=event.dag_id, backfill_id=backfill_id)
            found[event.dag_id, backfill_id, fault.key] = as_json
    return list(found.values())
