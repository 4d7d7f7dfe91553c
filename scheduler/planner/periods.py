"""Lists a request's dates. Airflow's dry run has the last word; our own timetable adds what it leaves out."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from backfills import wording
from backfills.planning import checks, steps
from backfills.planning.facts import DagFacts, ExistingRun, Period, Remark
from backfills.planning.mode_checks import uncertain_intervals
from backfills.planning.request import Blocked, Mode, Request
from backfills.planning.timetable import Timetable, from_summary
from backfills.records import UNFINISHED
from scheduler.airflow.client import BackfillOrder, Client
from scheduler.airflow.rest import ApiError

# An ordered backfill's own dates are compared with Airflow's this far: three years of a daily schedule.
DATES_COMPARED = 1100


class Listing(NamedTuple):
    periods: Sequence[Period]
    existing: Sequence[ExistingRun]
    range_end: datetime


class Lister:
    def __init__(
        self, request: Request, dag: DagFacts, client: Client, now: datetime, say: Callable[[str], None]
    ) -> None:
        self.request, self.dag, self.client, self.now, self.say = request, dag, client, now, say
        self.first, self.last = request.first, min(request.last, now)
        if request.dates and dag.timetable:
            # A list names logical dates, where a range names ticks.
            self.first, self.last = map(dag.timetable.tick_of, (self.first, self.last))

    def listing(self) -> Listing:
        rough = self.dag.timetable or from_summary(self.dag.schedule)
        if rough and (number := rough.roughly_count(self.first, self.last)) > checks.MOST_RUNS:
            raise Blocked(checks.too_many_runs(number))
        if self.request.mode == Mode.ORDERED:
            return self._ordered(rough)
        periods, existing = self._from_airflow()
        return Listing(periods, existing, self._range_end(periods))

    def _dry_run(self, first: datetime, last: datetime) -> Sequence[Period]:
        """Every date but those in flight."""
        try:
            return self.client.dry_run(BackfillOrder(self.dag.dag_id, first, last, "completed", conf=self.request.conf))
        except ApiError as error:
            if error.status not in (400, 422):
                raise
            field = "conf" if "param" in str(error) else "dag"
            raise Blocked(Remark("refused_by_airflow", field, str(error))) from None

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
        known = {period.identity for period in listed}
        in_flight = [
            Period(run.logical_date)
            for run in existing
            if run.state in UNFINISHED
            and run.run_type != "manual"
            and run.logical_date
            and run.logical_date not in known
        ]
        return sorted([*listed, *in_flight], key=lambda period: period.date), existing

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

    def _ordered(self, rough: Timetable | None) -> Listing:
        if self.dag.is_partitioned:
            raise Blocked(uncertain_intervals("this DAG's runs have partitions instead"))
        if self.dag.is_custom_timetable or rough is None:
            raise Blocked(uncertain_intervals("this DAG has a timetable that backfillwatch cannot work out"))
        if self.request.dates and not rough.cron and (anchor := checks.schedule_anchor(self.dag, self._existing([]))):
            self.first = rough.aligned(self.first, anchor)
        periods, existing = self._verified(self.dag.timetable) if self.dag.timetable else self._inferred()
        if self.request.dates:
            periods, unmatched = steps.pick(periods, self.request.dates)
            if unmatched:
                shown = wording.names([self.request.show(span.first) for span in unmatched])
                text = (
                    f"The schedule ({self.dag.schedule}) has no finished period at {shown}. Remove them from the list."
                )
                raise Blocked(Remark("no_ticks", "dates", text))
        return Listing(periods, existing, self.last)

    def _verified(self, timetable: Timetable) -> tuple[Sequence[Period], Sequence[ExistingRun]]:
        self.say("Working out the dates")
        periods = self._own(timetable)
        existing = self._existing(periods)
        # The dry run refuses a DAG that allows manual runs only.
        if periods and "backfill" in (self.dag.allowed_run_types or ["backfill"]):
            sample = periods[:DATES_COMPARED]
            if not _agree(sample, self._dry_run(self.first, timetable.tick_of(sample[-1].date)), existing):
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
        reach = date + max(4 * width, timedelta(days=4))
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
