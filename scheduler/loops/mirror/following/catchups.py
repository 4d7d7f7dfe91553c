"""Opens a catch-up for a DAG that is behind, and keeps its dates in step with what Airflow's scheduler creates."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from itertools import islice, takewhile

from backfills.alerts.raising import connected_at
from backfills.following import catchups, clears
from backfills.following.catchups import Slot, date_of, is_scheduled
from backfills.following.state import MOST_WAITING
from backfills.models import Backfill, BackfillRun, Dag, Deployment
from backfills.models.backfill_run import history_entry
from backfills.planning.definition import timetable_from_json
from backfills.planning.timetable import Interval, Timetable
from backfills.progress.outcomes import Outcome
from backfills.progress.status import ACTIVE
from backfills.records import UNFINISHED, DagRecord, EventKind, Origin, RunRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.airflow.reading import AirflowSnapshot, Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import store
from scheduler.loops.mirror.following import placing

SOONEST_LATE = timedelta(seconds=2)
FIRST_LOOK_BACK, LONGEST_LOOK_BACK = timedelta(hours=1), timedelta(days=36_500)


def note_late_runs(deployment: Deployment, new_runs: Collection[RunRecord]) -> bool:
    """Marks the DAGs that these runs may show to be catching up. True if there are any. It costs nothing otherwise."""
    if not (late := [run for run in new_runs if catchups.lateness(run) >= SOONEST_LATE]):
        return False
    since = connected_at(deployment.pk)
    late = [run for run in late if run.state in UNFINISHED or (run.queued_at and run.queued_at >= since)]
    if not late:
        return False
    rows = deployment.dags.filter(Among("name", {run.dag_id for run in late}))
    dags = {name: (pk, schedule) for name, pk, schedule in bulk.select(rows, "name", "pk", "schedule")}
    dates = {
        dags[run.dag_id][0]: run.logical_date
        for run in sorted(late, key=catchups.lateness)
        if catchups.may_be_catching_up(run, dags[run.dag_id][1])
    }
    bulk.update(Dag, ["late_date"], [(date, pk) for pk, date in dates.items()])
    return bool(dates)


def examine(dag: Dag, lease: Lease, reader: Reader, now: datetime) -> None:
    """Opens a catch-up if the DAG's late run is part of one that we do not have."""
    under_way = dag.backfills.of_origin(Origin.CATCHUP).filter(completed_at=None)
    runs: list[RunRecord] = []
    if not dag.is_stale and all(each.following.is_level for each in under_way):
        with reader.snapshot() as airflow:
            record, runs = _read_catch_up(dag, airflow)
    with lease.transaction():
        Dag.objects.filter(pk=dag.pk, late_date=dag.late_date).update(late_date=None)
        if runs and record:
            # Its row may be from before it was unpaused, which is how most catch-ups begin.
            if store.store_dags(dag.deployment, [record], [dag.name]):
                dag.backfills.mirrored().filter(status__in=ACTIVE).update(sum_due=True)
            dag.is_paused = record.is_paused
            began_at = min(run.queued_at or now for run in runs if is_scheduled(run))
            CatchUp(placing.open_backfill(dag, Origin.CATCHUP, began_at), now).take_in(record, runs)


def _read_catch_up(dag: Dag, airflow: AirflowSnapshot) -> tuple[DagRecord | None, list[RunRecord]]:
    """The DAG, and its runs since it fell behind. It has none if they are no catch-up."""
    record, date = next(iter(airflow.dags([dag.name])), None), dag.late_date
    assert date is not None
    if record is None or not _has_catchup_on(dag, airflow):
        return None, []
    later = sorted(_runs_past(dag, record, airflow, date), key=date_of)
    scheduled = [run for run in later if is_scheduled(run)]
    if not scheduled or catchups.is_out_of_turn(scheduled[0], scheduled[1:]) or not _is_new(dag, scheduled[0]):
        return record, []
    earlier = _lead_up(dag, airflow, scheduled[0])
    timetable = _timetable(dag, record.schedule, [*earlier, *scheduled[1:]])
    coming = list(islice(_periods_after(dag, timetable, date_of(scheduled[-1]), record.next_date, scheduled[-1]), 2))
    dues = [*(run.run_after for run in scheduled[1:]), *(period.end for period in coming)]
    # Without the log, the API's cleared runs look like late ones. Only a schedule that is still behind tells.
    is_blind = dag.deployment.is_api_only and dag.deployment.is_log_forbidden
    is_proved = not is_blind or bool(coming and catchups.was_behind(scheduled[-1], coming[0].end))
    return record, [*earlier[:-1], *later] if is_proved and catchups.is_catch_up(earlier, dues) else []


def _has_catchup_on(dag: Dag, airflow: AirflowSnapshot) -> bool:
    """It may have been switched on since the definition was mirrored."""
    definition = dag.definition if dag.definition.catchup else airflow.definitions([dag.name]).get(dag.name)
    return definition is not None and definition.catchup


def _is_new(dag: Dag, late: RunRecord) -> bool:
    """Whether the scheduler created a run late, rather than that a person cleared it, and no catch-up has it."""
    if not (late.queued_at and catchups.lateness(late)):
        return False
    if dag.deployment.is_api_only:
        span = (late.queued_at - clears.RANGE_ACTS_WITHIN, late.queued_at)
        logged = dag.deployment.events.filter(dag_id=dag.name, kind=EventKind.CLEARED, at__range=span)
        if clears.attribute([late], [each.as_record() for each in logged], knows_clears=False):
            return False
    return not _followed(dag, [late])


def _followed(dag: Dag, runs: Collection[RunRecord]) -> set[str]:
    """The ids of those among these runs that are in a catch-up or a clear as they now are."""
    rows = BackfillRun.objects.filter(
        Among("run_id", [run.run_id for run in runs]), backfill__in=dag.backfills.followed()
    )
    placed = set(bulk.select(rows, "run_id", "queued_at"))
    return {run.run_id for run in runs if (run.run_id, run.queued_at) in placed}


def _lead_up(dag: Dag, airflow: AirflowSnapshot, late: RunRecord) -> list[RunRecord]:
    """A late run, after those that led up to it. Looks further back for as long as all that it finds are such."""
    reach = max(FIRST_LOOK_BACK, catchups.lateness(late))
    while True:
        listed = airflow.dated_runs(dag.name, date_of(late) - reach, date_of(late) - timedelta.resolution)
        scheduled = [*sorted(filter(is_scheduled, listed), key=date_of), late]
        found = catchups.lead_up(scheduled)
        is_at_start = date_of(found[0]) - (date_of(late) - reach) > catchups.lateness(late)
        if len(found) < len(scheduled) or is_at_start or reach > LONGEST_LOOK_BACK:
            break
        reach *= 4
    placed = _followed(dag, found)
    return list(takewhile(lambda run: run.run_id not in placed, reversed(found)))[::-1]


def _runs_past(dag: Dag, record: DagRecord, airflow: AirflowSnapshot, first: datetime) -> list[RunRecord]:
    """The runs from a date on, as far as the scheduler has got. Ask for `record` first, so that it is no newer."""
    mirrored = dag.runs.filter(run_type="scheduled", logical_date__gte=first, removed_at=None)
    newest = mirrored.order_by("-logical_date").values_list("logical_date", flat=True).first()
    return airflow.dated_runs(dag.name, first, max(record.next_date or airflow.now(), newest or first))


def _exact_timetable(dag: Dag, schedule: str) -> Timetable | None:
    timetable = dag.definition.timetable
    return timetable if timetable and catchups.describes(timetable, schedule) else None


def _timetable(dag: Dag, schedule: str, scheduled: Sequence[RunRecord]) -> Timetable | None:
    return _exact_timetable(dag, schedule) or catchups.fitted(schedule, scheduled)


def _periods_after(
    dag: Dag, timetable: Timetable | None, last: datetime, next_date: datetime | None, run: RunRecord | None
) -> Iterator[Interval]:
    """The periods after a date that Airflow has yet to create.

    Without a timetable only the next is known, and is taken to be due as long after its date as `run` was.
    """
    if next_date and timetable:
        tolerance = catchups.tolerance_for(dag.schedule)
        first = max(last, next_date) - tolerance * bool(timetable.cron)
        end = dag.definition.end_date
        # A fitted timetable keeps the offset of its first runs, so an end date on a tick may be an hour off it.
        if end and timetable.cron and not _exact_timetable(dag, dag.schedule) and timetable.ticks_at(end + tolerance):
            end += tolerance
        periods = catchups.periods_from(timetable, first, end)
        yield from (each for each in periods if each.start > last + tolerance)
    elif next_date and next_date > last:
        yield Interval(next_date, next_date + (run.run_after - date_of(run) if run else timedelta()))


def _basis(dag: Dag, schedule: str) -> str:
    timetable = _exact_timetable(dag, schedule)
    return json.dumps([schedule, timetable and asdict(timetable), str(dag.definition.end_date)])


class CatchUp:
    """An open catch-up, for one cycle."""

    def __init__(self, backfill: Backfill, now: datetime) -> None:
        self.backfill, self.dag, self.now = backfill, backfill.dag, now
        self._waiting = backfill.runs.filter(outcome=Outcome.WAITING).order_by("ordinal")

    def follow(self, lease: Lease, reader: Reader, *, is_survey: bool) -> None:
        """Takes in the runs that Airflow has created, and adds the dates that have fallen due."""
        following, dag = self.backfill.following, self.dag
        if following.is_level or (dag.is_paused and not is_survey):
            return
        first = self._last_placed_date() + timedelta.resolution
        # At its max_active_runs, Airflow 3.0 creates a run without moving the next date on.
        has_new_run = dag.runs.filter(run_type="scheduled", logical_date__gte=first, removed_at=None).exists()
        has_moved = (dag.next_date, _basis(dag, dag.schedule)) != (following.next_date, following.basis)
        may_be_deleted = dag.is_stale and is_survey
        if has_new_run or has_moved or may_be_deleted:
            with reader.snapshot() as airflow:
                record = next(iter(airflow.dags([dag.name])), None)
                runs = _runs_past(dag, record, airflow, first) if record else []
            with lease.transaction():
                self.take_in(record or dag.as_record()._replace(next_date=None), runs)
        elif following.next_due and following.next_due <= self.now:
            with lease.transaction():
                self._add_due_dates(is_level=False)

    def take_in(self, record: DagRecord, runs: Sequence[RunRecord]) -> None:
        """Stores what has become of the dates that the scheduler has got past. `runs` follow those already placed."""
        backfill, following, basis = self.backfill, self.backfill.following, _basis(self.dag, record.schedule)
        runs = sorted(runs, key=date_of)
        scheduled, before = [run for run in runs if is_scheduled(run)], self._last_run()
        # Dates that no schedule will reach any more were not run, so they must not vanish.
        is_abandoned = basis != following.basis and record.next_date is None
        if basis != following.basis:
            if not is_abandoned:
                self._waiting.delete()
            timetable = _timetable(self.dag, record.schedule, scheduled or ([before] if before else []))
            backfill.stored_following = backfill.following_with(basis=basis, timetable=timetable and asdict(timetable))
        is_exact = _exact_timetable(self.dag, record.schedule) is not None
        tolerance = timedelta() if is_exact else catchups.tolerance_for(record.schedule)
        reached = record.next_date - tolerance - timedelta.resolution if record.next_date else catchups.NEVER
        reached = max([reached, *(date_of(run) + tolerance for run in scheduled[-1:])])
        passed = list(self._waiting.filter(logical_date__lte=reached))
        dates = [each.logical_date for each in passed if each.logical_date]
        slots, is_level = catchups.match(dates, [run for run in runs if date_of(run) <= reached], before, tolerance)
        if not (is_exact or is_abandoned or catchups.is_evenly_spaced(record.schedule)):
            slots = [slot for slot in slots if slot.run]  # A date without a run may have been wrongly foreseen.
        elif not is_abandoned and (end := self.dag.definition.end_date):
            slots = [slot for slot in slots if slot.run or slot.date <= end]
        if is_level or len(slots) != len(passed):
            self._waiting.delete()
            last = placing.last_ordinal(backfill)
            passed = [BackfillRun(backfill=backfill, ordinal=last + n) for n in range(1, len(slots) + 1)]
        self._place(list(zip(passed, slots, strict=True)))
        backfill.stored_following = backfill.following_with(next_date=record.next_date)
        backfill.save(update_fields=["stored_following"])
        self._add_due_dates(is_level=is_level)

    def _place(self, places: Sequence[tuple[BackfillRun, Slot]]) -> None:
        own = []
        for backfill_run, (date, run) in places:
            if run and is_scheduled(run):
                own.append((backfill_run, run))
            else:
                backfill_run.logical_date, backfill_run.skip_reason = date, "another run" if run else ""
                backfill_run.observe(Outcome.SKIPPED if run else Outcome.CANCELLED, None, self.now)
        pks = placing.mirror_runs(self.backfill.deployment, [run for _, run in own], self.now)
        placing.link(self.backfill, own, pks, self.now)
        placing.save([backfill_run for backfill_run, _ in places])

    def _add_due_dates(self, *, is_level: bool) -> None:
        """Adds the periods that have fallen due, unless the DAG had got level before the first of them did."""
        backfill, following, run = self.backfill, self.backfill.following, self._last_run()
        timetable = timetable_from_json(following.timetable) if following.timetable else None
        ordinal, last = backfill.runs.order_by("-ordinal").values_list("ordinal", "logical_date")[0]
        assert last is not None
        waiting, due, next_due = self._waiting.count(), list[Interval](), None
        for period in () if is_level else _periods_after(self.dag, timetable, last, following.next_date, run):
            is_behind = waiting or due or (run and catchups.was_behind(run, period.end))
            if not is_behind or waiting + len(due) >= MOST_WAITING:
                break
            if period.end > self.now:
                next_due = period.end
                break
            due.append(period)
        history = bulk.JsonText(json.dumps([history_entry(Outcome.WAITING, self.now)]))
        rows = [(backfill.pk, n, each.start, Outcome.WAITING.value, history) for n, each in enumerate(due, ordinal + 1)]
        bulk.insert(BackfillRun, ("backfill", "ordinal", "logical_date", "outcome", "history"), rows)
        # While Airflow 3.0 keeps the next date on the last run, nothing tells what follows it.
        is_undecided = not (is_level or timetable) and following.next_date is not None and following.next_date <= last
        placing.finish(backfill, is_level=not (waiting or due or is_undecided), next_due=next_due)

    def _last_placed_date(self) -> datetime:
        first_waiting = self._waiting.values_list("ordinal", flat=True).first()
        last = self.backfill.runs.get(
            ordinal=first_waiting - 1 if first_waiting else placing.last_ordinal(self.backfill)
        )
        assert last.logical_date is not None
        return last.logical_date

    def _last_run(self) -> RunRecord | None:
        """The last of its runs that Airflow has created, unless that has been deleted."""
        last = self.backfill.runs.exclude(dag_run=None).select_related("dag_run").order_by("-ordinal").first()
        run = last.dag_run if last else None
        return run.as_record(self.dag.name) if run and not run.removed_at else None
