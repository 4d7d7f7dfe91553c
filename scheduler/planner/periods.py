"""Lists a request's dates. Airflow's dry run has the last word; our own timetable adds what it leaves out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from backfills import wording
from backfills.planning import checks, steps
from backfills.planning.facts import DagFacts, ExistingRun, Period, PlanIssue
from backfills.planning.mode_checks import uncertain_intervals
from backfills.planning.request import Blocked, Mode, Request
from backfills.planning.timetable import Timetable, from_summary
from backfills.records import UNFINISHED
from scheduler.airflow.api.client import Client, CreateBackfill
from scheduler.airflow.api.rest import ApiError

# An ordered backfill's own dates are compared with Airflow's this far: three years of a daily schedule.
DATES_COMPARED = 1100
# No zone's clock is further from UTC.
WIDEST_OFFSET = timedelta(hours=14)
# Entries of a list with more periods than this between them are listed apart. It is a page of Airflow's runs.
LONGEST_GAP = 100
STRETCHES_COMPARED = 20


class Listing(NamedTuple):
    periods: Sequence[Period]
    existing: Sequence[ExistingRun]
    range_end: datetime
    range_start: datetime | None = None
    schedule: Sequence[Period] = ()
    """For a list: every period of each of its stretches, and then one that stands for those that follow it."""


def dry_run(client: Client, request: Request, first: datetime, last: datetime, zone: tzinfo = UTC) -> Sequence[Period]:
    """Ask Airflow for a range's dates. Every date but those in flight. Raises Blocked if Airflow refuses."""
    try:
        return client.dry_run(CreateBackfill(request.dag_id, first, last, "completed", conf=request.conf, zone=zone))
    except ApiError as error:
        if error.status not in (400, 422):
            raise
        field = "conf" if "param" in str(error) else "dag"
        raise Blocked(PlanIssue("refused_by_airflow", field, str(error))) from None


class DateLister:
    def __init__(
        self,
        request: Request,
        dag: DagFacts,
        client: Client,
        now: datetime,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.request, self.dag, self.client, self.now, self.say = request, dag, client, now, say
        self.first, self.last = request.first, min(request.last, now)
        if request.dates and dag.timetable:
            # A list names logical dates, where a range names ticks.
            self.first, self.last = map(dag.timetable.tick_of, (self.first, self.last))
        self.rough = dag.timetable or from_summary(dag.schedule)

    def listing(self) -> Listing:
        self._refuse_too_many()
        if self.request.mode == Mode.ORDERED:
            try:
                return self._ordered()
            except Blocked as blocked:
                if blocked.blockers[0].code != "uncertain_intervals" or not (listing := self._only_reruns()):
                    raise
                return listing
        if self.dag.reads_bounds_as_wall_time:
            return self._partitions()
        periods, existing = self._from_airflow()
        return Listing(periods, existing, self._range_end(periods))

    def named_dates(self) -> tuple[list[datetime], bool]:
        """The dates that the request names, without their runs, and whether each entry of its list names one."""
        self._refuse_too_many()
        timetable = self.dag.timetable or (self.rough and self.dag.zone and self.rough.in_zone(self.dag.zone))
        periods: list[Period] = []
        for each in self._stretches():
            periods += each._own(timetable) if timetable else each._dry_run(each.first, each.last)
        periods, unmatched = steps.pick(periods, self.request.dates) if self.request.dates else (periods, [])
        return [period.date for period in periods], not unmatched

    def anchor(self, existing: Sequence[ExistingRun]) -> datetime | None:
        """A logical date on the DAG's own beat, if its schedule is a timedelta."""
        if self.rough is None or self.rough.cron:
            return None
        nearby = partial(self.client.scheduled_date_near, self.dag.dag_id, self.first)
        return checks.schedule_anchor(self.dag, existing, self.last, nearby)

    def _start_a_list_on_the_beat(self) -> None:
        if self.request.dates and self.rough and not self.rough.cron and (anchor := self.anchor(self._existing([]))):
            self.first = self.rough.aligned(self.first, anchor)

    def _refuse_too_many(self) -> None:
        if self.rough is None or self.rough.roughly_count(self.first, self.last) <= checks.MOST_RUNS:
            return
        spans = steps.joined(self.request.spans)
        number = sum(self.rough.roughly_count(span.first, min(span.last, self.now)) for span in spans)
        if number > checks.MOST_RUNS:
            raise Blocked(checks.too_many_runs(number))

    def _stretches(self) -> list["DateLister"]:
        """A lister for each stretch of a list, so that the time between far entries costs nothing."""
        rough, spans = self.rough, steps.joined(self.request.dates)
        if not (spans and rough and rough.roughly_count(self.first, self.last) > DATES_COMPARED):
            self._start_a_list_on_the_beat()
            return [self]
        longest_gap = min(LONGEST_GAP, checks.MOST_RUNS // len(spans))
        groups = [[spans[0]]]
        for earlier, later in pairwise(spans):
            if rough.roughly_count(earlier.last, later.first) > longest_gap:
                groups.append([])
            groups[-1].append(later)
        requests = (replace(self.request, first=each[0].first, last=each[-1].last, dates=each) for each in groups)
        first, *others = (DateLister(each, self.dag, self.client, self.now) for each in requests)
        first._start_a_list_on_the_beat()
        for each in others if not rough.cron else ():
            each.first += (first.first - each.first) % timedelta(seconds=rough.delta_seconds)
        return [first, *others]

    def _dry_run(self, first: datetime, last: datetime) -> Sequence[Period]:
        """Every date from the one instant to the other, but those in flight."""
        if first > last:
            return []
        if not self.dag.reads_bounds_as_wall_time:
            return dry_run(self.client, self.request, first, last)
        around = dry_run(self.client, self.request, first - WIDEST_OFFSET, last + WIDEST_OFFSET)
        return [period for period in around if first <= period.date <= last]

    def _partitions(self) -> Listing:
        """Lists partitions, with bounds that Airflow has shown to select just those."""
        periods, existing = self._from_airflow()
        if not periods:
            return Listing(periods, existing, self.last)
        first, last, zone = periods[0].date, periods[-1].date, self.dag.zone or self.request.zone
        busy = {run.partition_date for run in existing if run.state in UNFINISHED}
        selected = {period.date for period in dry_run(self.client, self.request, first, last, zone)}
        if (selected ^ {period.date for period in periods}) - busy:
            way_out = (
                "An end of the range may be in an hour that a clock change repeats. Move it out of that hour."
                if self.dag.zone
                else "That zone is not known here. Set the request's time zone to it."
            )
            text = (
                "Airflow reads the ends of a range as wall time in the timetable's zone, and would take other "
                f"partitions than {periods[0].partition_key} to {periods[-1].partition_key}. {way_out}"
            )
            raise Blocked(PlanIssue("partition_bounds", "from_date" if self.dag.zone else "zone", text))
        return Listing(periods, existing, last, first)

    def _existing(self, periods: Sequence[Period]) -> Sequence[ExistingRun]:
        self.say("Reading the runs that exist")
        if self.dag.is_partitioned:
            return self.client.runs(self.dag.dag_id)
        return self.client.runs(self.dag.dag_id, min([self.first, *(p.date for p in periods[:1])]), self.last)

    def _own(self, timetable: Timetable) -> Sequence[Period]:
        return [Period(start, "", end) for start, end in timetable.intervals(self.first, self.last, self.now)]

    def _from_airflow(self) -> tuple[Sequence[Period], Sequence[ExistingRun]]:
        self.say("Asking Airflow for the dates")
        listed = self._dry_run(self.first, self.last)
        if len(listed) > checks.MOST_RUNS:
            raise Blocked(checks.too_many_runs(len(listed)))
        own = self._own(self.dag.timetable) if self.dag.timetable else []
        existing = self._existing(own or listed)
        if self.dag.timetable and _agree(own, listed, existing):
            return own, existing
        # A date in flight is not listed. We take it for one of the schedule's unless a person triggered it.
        periods = {period.date: period for period in listed}
        for run in existing:
            if run.state not in UNFINISHED or run.run_type == "manual":
                continue
            if run.logical_date:
                periods.setdefault(run.logical_date, Period(run.logical_date))
            elif run.partition_date and self.first <= run.partition_date <= self.last:
                periods.setdefault(run.partition_date, Period(run.partition_date, run.partition_key))
        return sorted(periods.values(), key=lambda period: period.date), existing

    def _range_end(self, periods: Sequence[Period]) -> datetime:
        """The last planned date, unless a range that ends there would leave that date out."""
        if not periods:
            return self.last
        if self.dag.timetable and periods[-1].interval_end:
            return self.dag.timetable.tick_of(periods[-1].date)
        return periods[-1].date if self._range_selects_by_date(periods[-1]) else self.last

    def _range_selects_by_date(self, period: Period) -> bool:
        """Not so for a trigger timetable with an interval, whose logical dates come before its ticks."""
        return [each.identity for each in self._dry_run(period.date, period.date)] == [period.identity]

    def _ordered(self) -> Listing:
        if self.dag.is_partitioned:
            raise Blocked(uncertain_intervals("this DAG's runs have partitions instead"))
        if self.dag.is_custom_timetable or self.rough is None:
            raise Blocked(uncertain_intervals("this DAG has a timetable that backfillwatch cannot work out"))
        periods: list[Period] = []
        existing: list[ExistingRun] = []
        schedule: list[Period] = []
        for number, each in enumerate(stretches := self._stretches()):
            if len(stretches) > 1 and number % STRETCHES_COMPARED == 0:
                self.say(f"Working out the dates: {number:,} of {len(stretches):,} stretches")
            to_compare = DATES_COMPARED - len(periods) if number < STRETCHES_COMPARED else 0
            found, runs = each._verified(self.dag.timetable, to_compare) if self.dag.timetable else each._inferred()
            periods += found
            existing += runs
            schedule += [*found, Period(each.last + timedelta.resolution)]
        if self.request.dates:
            periods, unmatched = steps.pick(periods, self.request.dates)
            if unmatched:
                shown = wording.names([self.request.show(span.first) for span in unmatched])
                text = (
                    f"The schedule ({self.dag.schedule}) has no finished period at {shown}. Remove them from the list."
                )
                raise Blocked(PlanIssue("no_ticks", "dates", text))
        return Listing(periods, existing, self.last, schedule=schedule)

    def _only_reruns(self) -> Listing | None:
        """Airflow's own dates, if each has a run. Nothing is triggered then, so no data interval is needed."""
        if self.dag.is_partitioned:
            return None
        periods: list[Period] = []
        existing: list[ExistingRun] = []
        for each in self._stretches():
            found, runs = each._from_airflow()
            periods += [period._replace(interval_end=None) for period in found]
            existing += runs
        periods, unmatched = steps.pick(periods, self.request.dates) if self.request.dates else (periods, [])
        have_runs = {period.date for period in periods} <= {run.logical_date for run in existing}
        return (
            Listing(periods, existing, self.last, schedule=periods) if periods and have_runs and not unmatched else None
        )

    def _verified(self, timetable: Timetable, to_compare: int) -> tuple[Sequence[Period], Sequence[ExistingRun]]:
        self.say("Working out the dates")
        periods = self._own(timetable)
        existing = self._existing(periods)
        # The dry run refuses a DAG that allows manual runs only.
        sample = periods[: max(to_compare, 0)] if self.dag.allows("backfill") else []
        if sample and not _agree(sample, self._dry_run(self.first, timetable.tick_of(sample[-1].date)), existing):
            raise Blocked(uncertain_intervals("Airflow's dates for this timetable differ from ours"))
        return periods, existing

    def _inferred(self) -> tuple[Sequence[Period], Sequence[ExistingRun]]:
        """Without the serialized DAG, the next scheduled run is the one sample of an interval."""
        start, end = self.dag.next_date, self.dag.next_interval_end
        if start is None or end is None:
            raise Blocked(uncertain_intervals("without its serialized form, a DAG with no next run shows none"))
        periods, existing = self._from_airflow()
        busy = {run.logical_date for run in existing if run.state in UNFINISHED}
        sample = next((period for period in periods if period.date not in busy), None)
        if start == end or sample is None or not self._range_selects_by_date(sample):
            return [Period(period.date, "", period.date + (end - start)) for period in periods], existing
        self._refuse_manual_runs_in_flight(existing)
        dates = [*(period.date for period in periods), self._date_after(periods[-1].date, end - start)]
        return [Period(date, "", following) for date, following in pairwise(dates)], existing

    def _refuse_manual_runs_in_flight(self, runs: Sequence[ExistingRun]) -> None:
        if any(run.state in UNFINISHED and run.run_type == "manual" for run in runs):
            raise Blocked(uncertain_intervals("a manual run in flight may hide one of the schedule's dates"))

    def _date_after(self, date: datetime, width: timedelta) -> datetime:
        # Periods vary, as months do, or weekdays around a weekend.
        for reach in sorted({date + 4 * width, date + max(4 * width, timedelta(days=4))}):
            later = [period.date for period in self._dry_run(date, reach)]
            # Not listed are a date in flight, and the next scheduled one, whose period has not ended.
            in_flight = self.client.runs(self.dag.dag_id, date, reach, states=UNFINISHED)
            self._refuse_manual_runs_in_flight(in_flight)
            later += [run.logical_date for run in in_flight if run.logical_date]
            later += [self.dag.next_date] if self.dag.next_date and self.dag.next_date <= reach else []
            if found := min((each for each in later if each > date), default=None):
                return found
        raise Blocked(uncertain_intervals("the end of the last period is not known"))


def _agree(own: Sequence[Period], listed: Sequence[Period], existing: Sequence[ExistingRun]) -> bool:
    """Whether Airflow listed our dates and no others. It may leave out one that has a run, if in flight."""
    ours, theirs = {period.date for period in own}, {period.date for period in listed}
    return theirs <= ours and ours - theirs <= {run.logical_date for run in existing}
