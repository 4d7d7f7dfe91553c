"""Opens a clear for runs that a person has cleared together, or adds them to the one that they continue."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta

from django.db.models import F, Q, QuerySet
from django.db.models.functions import Coalesce

from backfills.alerts.raising import connected_at
from backfills.following import clears
from backfills.following.catchups import date_of
from backfills.following.clears import Cleared
from backfills.following.state import FEWEST_RUNS
from backfills.models import Backfill, BackfillRun, Dag, Deployment, LogEvent
from backfills.models.changes import assign
from backfills.progress import stored_tasks
from backfills.progress.outcomes import LOST, UNSETTLED, Outcome
from backfills.progress.status import Status
from backfills.records import UNFINISHED, EventKind, Origin, RunRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.airflow.reading import Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import ordinals
from scheduler.loops.mirror.following import placing

# A clear that has acted is looked at again until it is this old, since the API's pages may each show part of it.
FRESH_FOR = timedelta(seconds=10)
RUNS_WITH_EARLY_TASKS = 25


def is_worth_a_look(event: LogEvent, now: datetime) -> bool:
    """Whether a clear that is still due is looked for outside a survey. One that has not acted soon seldom does."""
    return not event.at + clears.NAMED_ACTS_WITHIN < now <= clears.acts_until(event.as_record())


def examine(deployment: Deployment, due: Sequence[LogEvent], lease: Lease, reader: Reader, now: datetime) -> None:
    """Looks at what these logged clears of one DAG have done. One stays due for as long as it may yet act."""
    dag = deployment.dags.filter(name=due[0].dag_id).first()
    since = min(each.at for each in due) - (FEWEST_RUNS - 1) * clears.LONGEST_GAP
    logged = deployment.events.filter(dag_id=due[0].dag_id, kind=EventKind.CLEARED, at__gte=since)
    events = [each.as_record() for each in logged]
    named = {each.run_id for each in events if not each.is_ours}
    last = dag.backfills.of_origin(Origin.CLEAR).last() if dag else None
    may_matter = "" in named or len(named) >= FEWEST_RUNS or (last and _last_cleared_at(last) >= since)
    if not (dag and may_matter):
        with lease.transaction():
            _settle(due)
        return
    with reader.snapshot() as airflow:
        runs = airflow.runs_queued_since(dag.name, min(each.at for each in events))
    cleared = clears.attribute(runs, events, knows_clears=not deployment.is_api_only)
    acted = {each.event for each in cleared}
    with lease.transaction():
        _follow(dag, [each for each in cleared if not each.event.is_ours], now)
        ends = (
            (each, each.at + FRESH_FOR if each.as_record() in acted else clears.acts_until(each.as_record()))
            for each in due
        )
        _settle([each for each, end in ends if end < now])


def _settle(events: Collection[LogEvent]) -> None:
    LogEvent.objects.filter(Among("id", [each.pk for each in events])).update(review_due=False)


def _last_cleared_at(backfill: Backfill) -> datetime:
    return backfill.following.last_cleared_at or backfill.created_at


def _follow(dag: Dag, cleared: Sequence[Cleared], now: datetime) -> None:
    natives = {each.airflow_id: each for each in dag.backfills.in_airflow()}

    def is_inside_a_native(each: Cleared) -> bool:
        number = each.run.airflow_backfill_id
        return number is not None and (number not in natives or _was_open(natives[number], each.event.at))

    cleared = [each for each in cleared if not is_inside_a_native(each)]
    pks = placing.mirror_runs(dag.deployment, [each.run for each in cleared], now)
    for burst in clears.bursts(_outside_open_backfills(dag, cleared, pks)):
        if backfill := _continued_by(dag, burst):
            _add(backfill, burst, pks, now)
            continue
        # Those of a cancelled backfill never start, which that backfill's own finding tells.
        holders = (natives.get(each.run.airflow_backfill_id) for each in burst)
        starting = sum(not (holder and holder.holds_runs) for holder in holders)
        is_over = burst[-1].event.at < connected_at(dag.deployment_id) and not any(
            each.run.state in UNFINISHED for each in burst
        )
        if len(burst) >= FEWEST_RUNS and starting and not is_over:
            _add(placing.open_backfill(dag, Origin.CLEAR, burst[0].event.at, burst[0].event.user), burst, pks, now)


def _was_open(backfill: Backfill, at: datetime) -> bool:
    return backfill.completed_at is None or backfill.completed_at > at


def _outside_open_backfills(dag: Dag, cleared: Sequence[Cleared], pks: Mapping[str, int]) -> list[Cleared]:
    """Leaves out the runs of an ordered backfill, a catch-up or a clear that was open when they were cleared."""
    if not (left := list(cleared)):
        return []
    is_recent = Q(completed_at=None) | Q(completed_at__gt=left[0].event.at)
    for backfill in dag.backfills.filter(is_recent, airflow_id=None):
        own = backfill.runs.exclude(outcome__in=[Outcome.SKIPPED, *LOST])
        # An ordered backfill holds a date before it has a run for it.
        held = {key for place in bulk.select(own, "logical_date", "dag_run") for key in place} - {None}
        inside = [each for each in left if held & {each.run.logical_date, pks[each.run.run_id]}]
        others = own.exclude(pk__in=own.filter(Among("dag_run", [pks[each.run.run_id] for each in inside])))
        times = {at for at in {each.event.at for each in inside} if _was_at_work(backfill, others, at)}
        taken = {each.run.run_id for each in inside if each.event.at in times}
        left = [each for each in left if each.run.run_id not in taken]
    return left


def _was_at_work(backfill: Backfill, others: QuerySet[BackfillRun], at: datetime) -> bool:
    """`others` are its runs that were not cleared. They tell if it had ended unseen, as while we were down."""
    if backfill.completed_at or backfill.is_ordered or at <= _last_cleared_at(backfill):
        return _was_open(backfill, at)
    return not others.exists() or others.filter(Q(outcome__in=UNSETTLED) | Q(end_date__gt=at)).exists()


def _continued_by(dag: Dag, burst: Sequence[Cleared]) -> Backfill | None:
    """The clear that the same person began just before. One that has ended goes on only run by run."""
    first = burst[0].event
    last = dag.backfills.of_origin(Origin.CLEAR).filter(created_by=first.user, created_at__lte=first.at).last()
    if last is None or first.at - _last_cleared_at(last) > clears.LONGEST_GAP:
        return None
    goes_on = _was_open(last, first.at) or (last.following.is_one_by_one and clears.is_one_by_one(burst))
    # New dates can change its ordinals, by which an action under way names its runs.
    is_in_use = last.actions.filter(finished_at=None).exists()
    is_again = last.runs.filter(Among("run_id", [each.run.run_id for each in burst])).exists()
    return last if goes_on and not (is_in_use or is_again) else None


def _add(backfill: Backfill, burst: Sequence[Cleared], pks: Mapping[str, int], now: datetime) -> None:
    _take_over(backfill.dag, {pks[each.run.run_id]: each.event.at for each in burst}, now)
    last, runs = placing.last_ordinal(backfill), sorted((each.run for each in burst), key=date_of)
    places: list[tuple[BackfillRun, RunRecord]] = [
        # Their tasks tell which were cleared, even before any has started.
        (BackfillRun(backfill=backfill, ordinal=n, tasks_due=n - last <= RUNS_WITH_EARLY_TASKS), run)
        for n, run in enumerate(runs, start=last + 1)
    ]
    placing.link(backfill, places, pks, now)
    placing.save([backfill_run for backfill_run, _ in places])
    if last:
        if date_of(runs[0]) < backfill.to_date:
            _sort_by_date(backfill)
        backfill.save(update_fields=assign(backfill, {"completed_at": None, "status": Status.QUEUED.value}))
    is_one_by_one = clears.is_one_by_one(burst) and (not last or backfill.following.is_one_by_one)
    last_cleared_at = max(burst[-1].event.at, _last_cleared_at(backfill))
    placing.finish(backfill, last_cleared_at=last_cleared_at, is_one_by_one=is_one_by_one)
    backfill.save(update_fields=assign(backfill, placing.cap_of(backfill)))


def _take_over(dag: Dag, cleared_at: Mapping[int, datetime], now: datetime) -> None:
    """Earlier catch-ups and clears keep how these runs ended for them."""
    held = BackfillRun.objects.filter(Among("dag_run", cleared_at), backfill__in=dag.backfills.followed())
    earlier = list(held.exclude(outcome__in=LOST))
    for backfill_run in earlier:
        backfill_run.hand_over(cleared_at[backfill_run.dag_run_id or 0], now)
    ordinals.save_observed(earlier)
    placing.sum_again(dag.deployment, {each.backfill_id for each in earlier})
    dag.deployment.mark_backfills_changed({each.backfill_id for each in earlier})


def _sort_by_date(backfill: Backfill) -> None:
    in_order = backfill.runs.order_by(Coalesce("logical_date", "dag_run__run_after"), "ordinal")
    pks = list(in_order.values_list("pk", flat=True))
    backfill.runs.update(ordinal=F("ordinal") + len(pks))  # Or two would share an ordinal on the way.
    bulk.update(BackfillRun, ["ordinal"], list(enumerate(pks, start=1)))
    stored_tasks.forget(backfill)
