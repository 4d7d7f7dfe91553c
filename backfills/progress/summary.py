"""Sums a stored backfill up: its ordinals as records, then its status, counts and pace."""

import sys
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta

from django.db.models import Q

from backfills import findings
from backfills.alerts import raising
from backfills.detectors.facts import StrandedFacts
from backfills.models import Backfill, LogEvent
from backfills.models.action import ActionKind
from backfills.models.action_json import ActionMemory
from backfills.models.changes import assign
from backfills.planning.mode_checks import usable_slots
from backfills.progress import forecast, outlines
from backfills.progress.blind_spots import blind_spots
from backfills.progress.outcomes import LOST, UNSETTLED, Outcome
from backfills.progress.status import ACTIVE, Status, status_of
from backfills.progress.stored_evidence import stored_evidence_of
from backfills.progress.waiting import why
from backfills.records import (
    QUEUED,
    RUNNING,
    BackfillSnapshot,
    EventKind,
    EventRecord,
    OrderedState,
    OrdinalRecord,
    QueueDigest,
    RunRecord,
)
from backfills.storage import bulk

CLOCK_ALLOWANCE = timedelta(seconds=30)


def events_of(backfill: Backfill) -> list[EventRecord]:
    """What people did to the backfill, or to any run of its DAG, since it was created."""
    rows = LogEvent.objects.filter(
        Q(dag_id=backfill.dag.name) | Q(dag_id="", airflow_backfill_id=backfill.airflow_id),
        deployment_id=backfill.deployment_id,
        at__gte=backfill.created_at,
    ).exclude(kind=EventKind.MISMATCH)
    return [EventRecord._make(row) for row in rows.order_by("at").values_list(*EventRecord._fields)]


Row = tuple[str, str, datetime | None, datetime | None, OrdinalRecord]
_OBSERVED = ("outcome", "kept_outcome", "start_date", "end_date")
_EARNED = (Outcome.SUCCESS, Outcome.FAILED)
_PLACE = ("ordinal", "logical_date", "partition_key", "skip_reason")


def _native(backfill: Backfill) -> Iterator[Row]:
    """Builds records by position, which is faster: the mirror sums up to 200,000 ordinals in a cycle."""
    run_fields = (f"dag_run__{name}" for name in RunRecord._fields if name != "dag_id")
    rows = bulk.select(backfill.runs.order_by("ordinal"), *_OBSERVED, "dag_run__removed_at", *_PLACE, *run_fields)
    dag_id = backfill.dag.name
    for outcome, kept, start, end, removed_at, ordinal, date, key, reason, number, run_id, state, kind, *rest in rows:
        run = None
        if number is not None and removed_at is None:
            # Equal values are kept once: there may be 200,000 of each.
            values = (date if value == date else value for value in rest)
            run = RunRecord(number, dag_id, run_id, sys.intern(state), sys.intern(kind), *values)
            if (start, end) == (run.start_date, run.end_date):
                start, end = run.start_date, run.end_date
        yield outcome, kept, start, end, OrdinalRecord(ordinal, date, key, reason, run)


def _ordered(backfill: Backfill) -> Iterator[Row]:
    """From what the release loop saw. The mirror's copy of a run may be older, or newer."""
    rows = bulk.select(backfill.runs.order_by("ordinal"), *_OBSERVED, "run_id", "queued_at", *_PLACE)
    for outcome, kept, start, end, run_id, queued_at, ordinal, date, key, reason in rows:
        run = None
        if queued_at and outcome not in LOST:
            state = outcome.removeprefix("marked_")
            run = RunRecord(
                airflow_id=0,
                dag_id=backfill.dag.name,
                run_id=run_id,
                state=state,
                run_type="manual",
                airflow_backfill_id=0,
                logical_date=date,
                partition_key="",
                run_after=queued_at,
                queued_at=queued_at,
                start_date=start,
                end_date=end,
                clear_number=0,
                was_scheduled=start is not None,
            )
        record = OrdinalRecord(ordinal=ordinal, logical_date=date, partition_key=key, skip_reason=reason, run=run)
        yield outcome, kept, start, end, record


def launcher_of(backfill: Backfill) -> str:
    """Who had us create this native backfill, if anyone did."""
    if backfill.is_ordered:
        return ""
    # An older action may know its id from before a reset of Airflow's database.
    earliest = backfill.created_at - backfill.deployment.clock_offset - CLOCK_ALLOWANCE
    for action in backfill.dag.actions.exclude(finished_at__lt=earliest).only("dag", "created_by", "memory"):
        if backfill.airflow_id in action.typed_memory.backfill_ids:
            return action.created_by
    return ""


class Summary:
    """One pass over a backfill's stored ordinals."""

    def __init__(self, backfill: Backfill) -> None:
        self.backfill = backfill
        self.counts: Counter[str] = Counter()
        self.kept_counts: Counter[str] = Counter()
        self.ends: list[datetime] = []
        self.spans: list[tuple[datetime, datetime]] = []
        self.running: list[int] = []
        ordinals, queued_ids = [], []
        for outcome, kept, start, end, ordinal in _ordered(backfill) if backfill.is_ordered else _native(backfill):
            run = ordinal.run
            if run and run.state == QUEUED and run.airflow_backfill_id == (backfill.airflow_id or 0):
                queued_ids.append(run.airflow_id)
            if run and outcome == Outcome.TAKEN_OVER:
                # A run that an ordered backfill cleared still names this one in Airflow.
                ordinal = ordinal._replace(run=run._replace(airflow_backfill_id=None))
            elif outcome == Outcome.RUNNING:
                self.running.append(ordinal.ordinal)
            ordinals.append(ordinal)
            self.counts[outcome] += 1
            self.kept_counts[kept or outcome] += 1
            if end:
                self.ends.append(end)
            if start and end and outcome in _EARNED:
                self.spans.append((start, end))
        self.steps = list(backfill.actions.filter(plan=None).values_list("kind", "finished_at", "arguments", "memory"))
        repairs = (StrandedFacts.from_stored(facts) for kind, _, facts, _ in self.steps if kind == ActionKind.REPAIR)
        self.whole = BackfillSnapshot(
            backfill=backfill.as_record(),
            dag=backfill.dag.as_record(),
            ordinals=ordinals,
            events=events_of(backfill),
            ordered=self._ordered_state() if backfill.is_ordered else None,
            history=backfill.dag.run_seconds() if any(self.counts[each] for each in UNSETTLED) else (),
            unjudged=frozenset(blind_spots(backfill)),
            expectation=backfill.expectation,
            zone=backfill.dag.zone,
            under_repair=frozenset(n for facts in repairs if facts.will_start is not None for n in facts.ordinals),
        )
        self.queue_digest = QueueDigest(len(queued_ids), sum(queued_ids))

    def _ordered_state(self) -> OrderedState:
        backfill = self.backfill
        earlier_caps = (ActionMemory.from_stored(memory).cap_before for *_, memory in self.steps)
        highest_cap = max([backfill.max_active_runs, *earlier_caps])
        steered_at = max((at for _, at, *_ in self.steps if at), default=None)
        return OrderedState(
            halt_reason=backfill.halt_reason,
            is_cancelled=backfill.is_cancelled,
            highest_cap=highest_cap,
            steered_at=steered_at,
        )

    def _forecast(self, now: datetime) -> list[object] | None:
        backfill, cap = self.backfill, self.backfill.max_active_runs
        if backfill.is_ordered:
            cap = usable_slots(cap, backfill.dag.max_active_runs, use_all_slots=backfill.use_all_slots)
        # A run that sat through a pause of its DAG, or ran under another cap, says nothing about the pace.
        pauses = [event.at for event in self.whole.events if event.kind == EventKind.DAG_PAUSED]
        since = max(
            (at for kind, at, *_ in self.steps if at and kind == ActionKind.SET_CAP), default=backfill.created_at
        )
        spans = [
            (start, end) for start, end in self.spans if end > since and not any(start < at < end for at in pauses)
        ]
        running = [run.start_date for _, run in self.whole.own_runs() if run.state == RUNNING and run.start_date]
        not_started = self.counts[Outcome.QUEUED] + self.counts[Outcome.WAITING]
        found = forecast.forecast(spans, running, not_started, cap, self.whole.history, now)
        return [value.isoformat() if isinstance(value, datetime) else value for value in found] if found else None

    def save(self, now: datetime) -> None:
        """Store the sums and review the findings. Only for a backfill known to be whole."""
        backfill, ordinals = self.backfill, self.whole.ordinals
        first, last = (ordinals[0].logical_date, ordinals[-1].logical_date) if ordinals else (None, None)
        status = status_of(self.whole, self.kept_counts, now)
        ended_at = max(self.ends, default=backfill.completed_at or backfill.created_at)
        sums = {
            "status": status.value,
            "counts": dict(self.counts),
            "is_reversed": bool(first and last and first > last),
            "stored_forecast": self._forecast(now) if status in (Status.RUNNING, Status.QUEUED) else None,
            "moved_at": self.whole.moved_at(),
            "queued_id_sum": self.queue_digest.id_sum,
            "ended_at": None if status in ACTIVE else ended_at,
            "launched_by": backfill.launched_by or launcher_of(backfill),
        }
        raising.status_found(backfill, status, ended_at)
        changed = assign(backfill, sums)
        if status in ACTIVE and (backfill.release_error or {"status", "counts", "moved_at"} & set(changed)):
            # The old sentence speaks of the old counts. The mirror refines this one with Airflow's evidence.
            changed += assign(
                backfill, {"stored_wait": why(stored_evidence_of(backfill, self.running, now), now)._asdict()}
            )
        backfill.save(update_fields=changed)
        if findings.review_backfill(backfill, self.whole, now) | outlines.refresh(backfill) or changed:
            backfill.mark_changed()
