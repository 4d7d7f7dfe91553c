"""A one-off look at an Airflow database: the mirror's reader and detectors, with nothing stored."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from backfills import detectors
from backfills.detectors import state_mismatch
from backfills.detectors.needs import without_the_log
from backfills.records import UNFINISHED, BackfillRecord, BackfillSnapshot, EventKind, EventRecord
from scheduler.airflow.db.reader import Database, Snapshot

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

        found = []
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
            found += [
                fault.as_json(finding_id=None, dag_id=backfill.dag_id, backfill_id=number)
                for fault in detectors.detect(whole, now)
            ]
        return found + _mismatches(airflow, [] if gaps.lacks_tasks else mismatches, backfills, since=now - history)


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
