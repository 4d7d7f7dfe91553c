"""Which of a DAG's periods have run, how they ended and where their runs came from."""

from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from django.db.models import F

from backfills.models import BackfillRun, Dag, DagRun
from backfills.progress import purged
from backfills.progress.outcomes import Outcome, latest_marks, outcome_of_own
from backfills.records import EventKind

MOST_PERIODS = 50_000


class Origin(StrEnum):
    SCHEDULED = "scheduled"
    CATCH_UP = "catch-up"
    BACKFILL = "backfill"
    MANUAL = "manual"
    CLEARED = "cleared"
    ASSET = "asset"

    @property
    def letter(self) -> str:
        return "R" if self == Origin.CLEARED else self.value[0].upper()


class Absence(StrEnum):
    """Why a period has no run."""

    GAP = "gap"
    AHEAD = "ahead"
    UNSEEN = "unseen"
    PURGED = "purged"
    MAYBE_PURGED = "maybe_purged"
    BEFORE_LIVE = "before_live"

    @property
    def label(self) -> str:
        return {
            "gap": "gap",
            "ahead": "not reached by the scheduler",
            "unseen": "older than the mirror",
            "purged": "succeeded, since purged",
            "maybe_purged": "never run, or purged",
            "before_live": "before it went live",
        }[self.value]


class Covered(NamedTuple):
    date: datetime
    state: Outcome | Absence
    origin: Origin | None = None
    run_id: str = ""
    partition_key: str = ""
    has_date: bool = True
    """Whether that is a logical date. A list of dates can name no other."""


def expected_dates(dag: Dag, first: datetime, last: datetime, now: datetime) -> list[datetime] | None:
    """The logical dates that the schedule gives, within the DAG's own range. None where we cannot tell."""
    definition = dag.definition
    timetable = definition.timetable
    if timetable is None or timetable.roughly_count(first, min(last, now)) > MOST_PERIODS:
        return None
    start, end = timetable.tick_of(first), timetable.tick_of(last)
    start, end = max(start, definition.start_date or start), min(end, definition.end_date or end)
    if not timetable.cron:
        scheduled = dag.runs.filter(run_type="scheduled").order_by("-logical_date").values_list("logical_date")
        anchor = dag.next_date or next((row[0] for row in scheduled[:1]), None) or definition.start_date
        start = timetable.aligned(start, anchor) if anchor else start
    return [interval.start for interval in timetable.intervals(start, end, now)]


def coverage(dag: Dag, first: datetime, last: datetime, now: datetime) -> list[Covered]:
    """Its periods, its partitions, and each run that has neither, in the order of their dates."""
    expected = expected_dates(dag, first, last, now) or []
    events = [event.as_record() for event in dag.deployment.events.filter(dag_id=dag.name).exclude(run_id="")]
    marks, cleared = latest_marks(events), {event.run_id for event in events if event.kind == EventKind.CLEARED}
    ours = BackfillRun.objects.filter(backfill__dag=dag, backfill__is_ordered=True).exclude(queued_at=None)
    released = dict(ours.filter(logical_date__range=(first, last)).order_by("pk").values_list("run_id", "queued_at"))

    results, history_start = purged.last_results(dag, first, last), purged.history_start(dag)
    live_since = went_live(dag)
    found: dict[datetime | str | int, Covered] = {
        date: Covered(date, _absence(dag, date, history_start, live_since, was_seen=date in results))
        for date in expected
    }
    found |= {date: Covered(date, Absence.PURGED) for date, has_succeeded in results.items() if has_succeeded}
    dated = dag.runs.filter(logical_date__range=(first, last), removed_at=None)
    # Oldest first, since a partition can have several runs and the latest counts.
    undated = dag.runs.filter(logical_date=None, run_after__range=(first, last), removed_at=None)
    for run in (*dated, *undated.order_by(F("queued_at").asc(nulls_first=True), "pk")):
        if run.queued_at and released.get(run.run_id) == run.queued_at:
            origin = Origin.BACKFILL
        else:
            origin = _origin(run, run.run_id in cleared, expected)
        outcome = outcome_of_own(run.as_record(dag.name), marks.get(run.run_id))
        identity = run.logical_date or run.partition_key
        found[identity or run.pk] = Covered(
            run.logical_date or run.run_after,
            outcome,
            origin,
            run.run_id,
            run.partition_key,
            has_date=bool(run.logical_date),
        )
    return sorted(found.values(), key=lambda period: period.date)


def went_live(dag: Dag) -> datetime | None:
    """With catch-up off, the first date that its scheduler is known to have come to. It owes none before that."""
    if dag.definition.catchup:
        return None
    scheduled = dag.runs.filter(run_type="scheduled").exclude(logical_date=None).order_by("logical_date")
    return scheduled.values_list("logical_date", flat=True).first() or dag.next_date


def _absence(
    dag: Dag, date: datetime, history_start: datetime | None, live_since: datetime | None, *, was_seen: bool
) -> Absence:
    if dag.next_date and date >= dag.next_date:
        return Absence.AHEAD
    horizon = dag.deployment.history_starts_at
    if horizon and date < horizon:
        return Absence.UNSEEN
    if live_since and date < live_since and not was_seen:
        return Absence.BEFORE_LIVE
    return Absence.MAYBE_PURGED if history_start and date < history_start and not was_seen else Absence.GAP


def first_stretch(periods: Sequence[Covered], absence: Absence) -> list[datetime]:
    """The first dates with that absence that one range can fill. A range creates a run wherever there is none."""
    runless = (period for period in periods if isinstance(period.state, Absence))
    stretches = (group for state, group in groupby(runless, lambda period: period.state) if state == absence)
    return [period.date for period in next(stretches, ())]


def _origin(run: DagRun, has_logged_clear: bool, dates: Sequence[datetime]) -> Origin:
    # A reprocessing backfill clears runs too, so for its runs only the log can tell.
    if run.clear_number and (has_logged_clear or run.run_type != "backfill"):
        return Origin.CLEARED
    if run.run_type != "scheduled":
        return {"backfill": Origin.BACKFILL, "asset_triggered": Origin.ASSET}.get(run.run_type, Origin.MANUAL)
    if run.logical_date is None:
        return Origin.SCHEDULED  # A partition's date does not tell when its run was due.
    # Created only when the period after it was due as well.
    index = bisect_right(dates, run.logical_date)
    pair = dates[max(min(index, len(dates) - 1) - 1, 0) :][:2]
    period = pair[1] - pair[0] if len(pair) == 2 else timedelta(days=1)
    return Origin.CATCH_UP if run.queued_at and run.queued_at - run.run_after >= period else Origin.SCHEDULED


class Backlog(NamedTuple):
    first: datetime
    runs: int | None
    is_exact: bool = True
    last: datetime | None = None
    """The logical date of the last run, if it is exact."""


def catchup_backlog(dag: Dag, now: datetime) -> Backlog | None:
    """What unpausing would create. Catch-up passes over dates that have a run."""
    definition = dag.definition
    if not (dag.is_paused and definition.catchup and dag.next_date) or dag.is_stale:
        return None
    end = min(now, definition.end_date or now)
    if dag.next_date > end:
        return None
    dates = expected_dates(dag, dag.next_date, now, now)
    if dates is None:
        if not _may_be_due(dag, dag.next_date, now):
            return None
        return Backlog(
            dag.next_date,
            definition.timetable.roughly_count(dag.next_date, end) if definition.timetable else None,
            False,
        )
    runs = dag.runs.filter(logical_date__gte=dag.next_date, removed_at=None)
    missing = sorted(set(dates) - set(runs.values_list("logical_date", flat=True)))
    return Backlog(missing[0], len(missing), last=missing[-1]) if missing else None


def _may_be_due(dag: Dag, next_date: datetime, now: datetime) -> bool:
    """Without a timetable, the newest run shows how long after its logical date a run is due."""
    runs = dag.runs.filter(run_type__in=("scheduled", "backfill"), logical_date__isnull=False, removed_at=None)
    newest = runs.order_by("logical_date").last()
    if newest is None or newest.logical_date is None:
        return True
    return newest.logical_date < next_date <= now - (newest.run_after - newest.logical_date)
