"""Learns a DAG's time zone from dry runs, and compares a request's zone with it.

The API's own `timezone` field is of no use: it holds Airflow's default zone, whatever the DAG's is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo

from croniter import croniter

from backfills.planning import zones
from backfills.planning.facts import DagFacts, Period, PlanIssue
from backfills.planning.request import Request
from backfills.planning.timetable import Timetable, from_summary
from scheduler.airflow.api.client import Client
from scheduler.planner.periods import WIDEST_OFFSET, DateLister, dry_run

# Often enough to meet summer time, through one year.
SAMPLE_EVERY = timedelta(days=60)
MOST_SAMPLES = 6
# A dry run leaves out a date that is in flight or has not ended, so earlier ones are tried in its place.
TICKS_TRIED = 3
DATES_KEPT_PER_SAMPLE = 24


def with_inferred_zone(request: Request, dag: DagFacts, client: Client, now: datetime) -> DagFacts:
    """The DAG with a zone in which its cron expression gives Airflow's dates, if they single one out."""
    rough = from_summary(dag.schedule)
    if dag.zone or rough is None or not rough.cron:
        return dag

    def ask(first: datetime, last: datetime) -> Sequence[Period]:
        return dry_run(client, request, first, last)

    infer = _from_partitions if dag.reads_bounds_as_wall_time else _from_ticks
    zone = infer(rough, _moments(request, now), ask, request.zone)
    return replace(dag, zone=zone, is_zone_inferred=zone is not None)


def _moments(request: Request, now: datetime) -> list[datetime]:
    """Where to look: just outside each end of the range, and in between."""
    first, last = request.first - timedelta(days=1), min(request.last + timedelta(days=1), now)
    return [*(at for step in range(MOST_SAMPLES) if (at := first + step * SAMPLE_EVERY) < last), last]


def _samples(
    cron: str, moments: Sequence[datetime], ask: Callable[[datetime], Sequence[Period]]
) -> Iterator[tuple[datetime, Sequence[Period]]]:
    """For each moment, a wall time before it at which the schedule ticks, and Airflow's answer about that."""
    for moment in moments:
        ticks = croniter(cron, moment)
        for _ in range(TICKS_TRIED):
            wall = ticks.get_prev(datetime)
            if listed := ask(wall):
                yield wall, listed
                break


def _from_partitions(
    rough: Timetable, moments: Sequence[datetime], ask: Callable[[datetime, datetime], Sequence[Period]], asked: tzinfo
) -> tzinfo | None:
    """Airflow takes a bound as wall time and answers with the instant, which gives the offset away."""
    pairs = [(wall, listed[0].date) for wall, listed in _samples(rough.cron, moments, lambda wall: ask(wall, wall))]

    def fits(zone: tzinfo) -> bool:
        return all(
            any(wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) == instant for fold in (0, 1))
            for wall, instant in pairs
        )

    return zones.zone_that_fits([instant for _, instant in pairs], fits, asked)


def _from_ticks(
    rough: Timetable, moments: Sequence[datetime], ask: Callable[[datetime, datetime], Sequence[Period]], asked: tzinfo
) -> tzinfo | None:
    if rough.cron.split()[1:5] == ["*"] * 4:  # It ticks alike in every zone.
        return None
    samples = _samples(rough.cron, moments, lambda wall: ask(wall - WIDEST_OFFSET, wall + WIDEST_OFFSET))
    dates = sorted({each.date for _, listed in samples for each in listed[:: len(listed) // DATES_KEPT_PER_SAMPLE + 1]})
    # A trigger timetable with an interval has logical dates that are not its ticks, and would mimic another zone.
    if not (dates and ask(dates[0], dates[0])):
        return None
    return zones.zone_that_fits(dates, lambda zone: all(map(rough.in_zone(zone).ticks_at, dates)), asked)


def zone_warning(request: Request, dag: DagFacts, client: Client, now: datetime) -> PlanIssue | None:
    """Warns if the request names other dates than it would in the DAG's own zone."""
    if dag.zone is None:
        return zones.unknown_zone(request, dag, now)
    in_own_zone = request.read_in(dag.zone, now)
    if in_own_zone and in_own_zone.spans == request.spans:
        return None
    planned, is_whole = DateLister(request, dag, client, now).named_dates()
    own, is_own_whole = DateLister(in_own_zone, dag, client, now).named_dates() if in_own_zone else ([], False)
    if (planned, is_whole) == (own, is_own_whole) or not (planned or own):
        return None
    return zones.other_zone(request, dag, planned, own if is_own_whole else [])
