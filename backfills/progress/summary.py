"""Sums a stored backfill up: its ordinals as records, then its status, counts and pace."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from django.utils import timezone

from backfills import findings
from backfills.alerts import raising
from backfills.detectors.facts import StrandedFacts
from backfills.following.state import FEWEST_RUNS_FOR_MAIL, MOST_WAITING
from backfills.models import Backfill
from backfills.models.action import ActionKind
from backfills.models.action_json import ActionMemory
from backfills.models.changes import assign
from backfills.planning.mode_checks import usable_slots
from backfills.progress import forecast, outlines
from backfills.progress.blind_spots import blind_spots, inapplicable
from backfills.progress.forecast import Forecast
from backfills.progress.outcomes import IN_FLIGHT, UNSETTLED, Outcome
from backfills.progress.status import ACTIVE, Status, status_of
from backfills.progress.stored_evidence import stored_evidence_of
from backfills.progress.stored_rows import Circumstances, Row, circumstances_of, events_by_backfill, rows_of
from backfills.progress.waiting import why
from backfills.records import (
    QUEUED,
    RUNNING,
    BackfillSnapshot,
    EventKind,
    EventRecord,
    OrderedState,
    Origin,
    QueueDigest,
)
from backfills.storage import bulk

_FORESEEN = (Status.RUNNING, Status.QUEUED, Status.WAITING)
_EARNED = (Outcome.SUCCESS, Outcome.FAILED)
# A pass over more ordinals than this is followed by a rest, of a multiple of the time that it took.
LARGE, REST, LONGEST_REST = 5000, 50, timedelta(minutes=5)


def events_of(backfill: Backfill) -> list[EventRecord]:
    """What people did to the backfill, or to any run of its DAG, since it was created."""
    return events_by_backfill([backfill])[backfill.pk]


def summaries_of(backfills: Sequence[Backfill]) -> list["Summary"]:
    """The summaries of some mirrored backfills of one deployment, read together."""
    if not backfills:
        return []
    rows, circumstances = defaultdict(list), circumstances_of(backfills)
    for pk, row in rows_of(backfills):
        rows[pk].append(row)
    return [Summary(each, rows[each.pk], circumstances[each.pk]) for each in backfills]


class Summary:
    """One pass over a backfill's stored ordinals."""

    def __init__(
        self, backfill: Backfill, rows: Iterable[Row] | None = None, circumstances: Circumstances | None = None
    ) -> None:
        """Make the pass. What is not given is read."""
        self.backfill, self._started = backfill, timezone.now()
        events, self.steps, self._launcher = circumstances or circumstances_of([backfill])[backfill.pk]
        rows = (row for _, row in rows_of([backfill])) if rows is None else rows
        self.counts: Counter[str] = Counter()
        self.kept_counts: Counter[str] = Counter()
        self.ends: list[datetime] = []
        self.spans: list[tuple[datetime, datetime]] = []
        self.running: list[int] = []
        ordinals, queued_ids = [], []
        for outcome, kept, start, end, ordinal in rows:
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
        repairs = (StrandedFacts.from_stored(facts) for kind, _, facts, _ in self.steps if kind == ActionKind.REPAIR)
        is_moving = not backfill.is_paused_for_good and any(self.counts[each] for each in UNSETTLED)
        self.whole = BackfillSnapshot(
            backfill=backfill.as_record(),
            dag=backfill.dag.as_record(),
            ordinals=ordinals,
            events=events,
            ordered=self._ordered_state() if backfill.is_ordered else None,
            history=backfill.dag.run_seconds() if is_moving else (),
            unjudged=frozenset(blind_spots(backfill)) | inapplicable(backfill),
            expectation=backfill.expectation,
            zone=backfill.dag.zone,
            following=backfill.following if backfill.is_followed else None,
            repeats=backfill.stored_repeats or {},
            under_repair=frozenset(n for facts in repairs if facts.will_start is not None for n in facts.ordinals),
        )
        self.queue_digest = QueueDigest(len(queued_ids), sum(queued_ids))

    def _ordered_state(self) -> OrderedState:
        backfill = self.backfill
        earlier_caps = (ActionMemory.from_stored(memory).cap_before for *_, memory in self.steps)
        highest_cap = max([backfill.max_active_runs, *earlier_caps])
        # A retried date may run beside the one that waits for it, which then does no work.
        retries = sum(kind == ActionKind.RETRY for kind, *_ in self.steps)
        highest_cap += retries if retries and backfill.dag.definition.past_dependent_tasks else 0
        steered_at = max((at for _, at, *_ in self.steps if at), default=None)
        return OrderedState(
            halt_reason=backfill.halt_reason,
            is_cancelled=backfill.is_cancelled,
            highest_cap=highest_cap,
            steered_at=steered_at,
            is_held=bool(backfill.stored_hold) and not any(self.counts[each] for each in IN_FLIGHT),
            is_resting=bool(backfill.hold and backfill.hold.is_rest),
        )

    def _forecast(self, now: datetime) -> Forecast | None:
        backfill, cap = self.backfill, self.backfill.max_active_runs
        if backfill.is_fed:
            return None  # Its inputs set its pace. Its chain has the end time.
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
        cap, pace = min(cap, backfill.useful_cap or cap), backfill.pace
        if pace.try_first and not running and 0 < len(spans) <= max(pace.try_first, cap):
            # So few runs show how long one takes, but not the pace of many together.
            own = [(end - start).total_seconds() for start, end in spans]
            found = forecast.forecast([], [], not_started, cap, own * forecast.FEWEST_RUNS, now)
        else:
            found = forecast.forecast(spans, running, not_started, cap, self.whole.history, now)
        if found and not_started and (pace.start_at or pace.window):
            run_seconds = cap * 3600 / found.runs_per_hour
            earliest, likely, latest = (pace.end_of(now, (at - now).total_seconds(), run_seconds) for at in found[1:4])
            found = found._replace(earliest=earliest, likely=likely, latest=latest)
        return found

    def _outlook(self, status: Status, now: datetime) -> dict[str, object]:
        """The fields that say when it will end."""
        backfill, found = self.backfill, self._forecast(now) if status in _FORESEEN else None
        fields: dict[str, object] = {}
        if backfill.origin == Origin.CATCHUP:
            following, period = backfill.following, None
            is_endless = following.next_due or not (following.timetable or backfill.dag.definition.end_date)
            if not following.is_level and is_endless and self.counts.total() > 1:
                period = (backfill.to_date - backfill.from_date).total_seconds() / (self.counts.total() - 1)
            per_run = 3600 / found.runs_per_hour if found else 0
            is_foreseen = following.timetable and self.counts[Outcome.WAITING] < MOST_WAITING
            if found and not following.is_level:
                found = forecast.with_arrivals(found, period, now) if is_foreseen else None
            is_losing = period is not None and per_run >= period
            pace = {"seconds_per_run": per_run, "seconds_per_period": period}
            fields["stored_following"] = backfill.following_with(**pace if is_losing else dict.fromkeys(pace))
        stored = found and [value.isoformat() if isinstance(value, datetime) else value for value in found]
        return fields | {"stored_forecast": stored}

    def save(self, now: datetime) -> None:
        """Store the sums, review the findings, and tell open pages. Only for a backfill known to be whole."""
        if self.store(now):
            self.backfill.mark_changed()

    def store(self, now: datetime) -> bool:
        """The same, for a caller that tells the pages of many backfills at once. True if anything changed."""
        backfill, ordinals = self.backfill, self.whole.ordinals
        first, last = (ordinals[0].logical_date, ordinals[-1].logical_date) if ordinals else (None, None)
        status = status_of(self.whole, self.kept_counts, now)
        ended_at = max(self.ends, default=backfill.completed_at or backfill.created_at)
        is_first_read = backfill.status == Status.READING
        if not backfill.is_followed or len(ordinals) >= FEWEST_RUNS_FOR_MAIL:
            raising.status_found(backfill, status, ended_at)
        sums = {
            "is_reversed": bool(first and last and first > last),
            "moved_at": self.whole.moved_at(),
            "ended_at": None if status in ACTIVE else ended_at,
            "launched_by": backfill.launched_by or self._launcher,
        }
        if backfill.is_followed and status not in ACTIVE:
            sums["completed_at"] = backfill.completed_at or ended_at
        changed = self._assign(status, sums, now)
        rest = min(REST * (timezone.now() - self._started), LONGEST_REST) if backfill.total > LARGE else timedelta()
        backfill.sum_not_before, backfill.review_due = timezone.now() + rest, False
        bulk.save([backfill], [*changed, "sum_not_before", "review_due"])
        has_news = findings.review_backfill(backfill, self.whole, now)
        if has_news and is_first_read:
            # Faults of different months are no storm for being found together.
            backfill.findings.filter(occurred_at=None).update(occurred_at=backfill.completed_at or backfill.moved_at)
        return has_news | outlines.refresh(backfill) or bool(changed)

    def _assign(self, status: Status, sums: dict[str, object], now: datetime) -> list[str]:
        """Set these sums and those that follow from the counts, without saving. Returns the fields that changed."""
        backfill = self.backfill
        counted = {
            "status": status.value,
            "counts": dict(self.counts),
            **self._outlook(status, now),
            "queued_id_sum": self.queue_digest.id_sum,
        }
        changed = assign(backfill, counted | sums)
        if status in ACTIVE and (
            backfill.release_error
            or backfill.release_wait
            or backfill.stored_hold
            or "stored_following" in changed
            or {"status", "counts", "moved_at"} & set(changed)
        ):
            # The old sentence speaks of the old counts. The mirror refines this one with Airflow's evidence.
            evidence = stored_evidence_of(backfill, self.running, now)
            changed += assign(backfill, {"stored_wait": why(evidence, now)._asdict()})
        return changed
