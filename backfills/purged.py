"""What we know, and cannot know, of dates whose runs have left Airflow, as they do in `airflow db clean`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime

from django.db.models import Max

from backfills import wording
from backfills.models import BackfillRun, Dag, DagRun
from backfills.outcomes import Outcome
from backfills.planning.facts import ExistingRun, Remark
from backfills.records import SUCCESS, UNFINISHED


def last_results(dag: Dag, first: datetime, last: datetime) -> dict[datetime, bool]:
    """Whether each date had succeeded when we last saw it. Look up only dates for which Airflow has no run."""
    places = BackfillRun.objects.filter(backfill__dag=dag, outcome=Outcome.DELETED, logical_date__range=(first, last))
    kept = places.exclude(kept_outcome="").order_by("pk").values_list("logical_date", "kept_outcome")
    results = {date: outcome in (Outcome.SUCCESS, Outcome.MARKED_SUCCESS) for date, outcome in kept}
    # Also rows without `removed_at`: the mirror may not have noticed the purge yet.
    runs = dag.runs.filter(logical_date__range=(first, last)).exclude(state__in=UNFINISHED)
    results |= {date: state == SUCCESS for date, state in runs.order_by("pk").values_list("logical_date", "state")}
    return {date: result for date, result in results.items() if date}


def history_start(dag: Dag, also: Iterable[ExistingRun] = ()) -> datetime | None:
    """The logical date before which runs may have been purged unseen. `also` has runs that the mirror may lack.

    A purge goes by when runs started. So an old date that was run after the first surviving scheduled run says
    nothing about its neighbours. A purge spares one run, so a DAG that has none has simply not run.
    """
    dated = dag.runs.exclude(logical_date=None)
    surviving = dated.filter(removed_at=None)
    started = surviving.exclude(start_date=None)
    runs: list[DagRun | ExistingRun] = [run for run in also if run.logical_date]
    runs += started.filter(run_type="scheduled").order_by("start_date")[:1]
    if since := min((run.start_date for run in runs if run.start_date and run.run_type == "scheduled"), default=None):
        runs = [run for run in runs if run.start_date and run.start_date <= since]
        surviving = started.filter(start_date__lte=since)
    runs += surviving.order_by("logical_date")[:1]
    oldest = min((run.logical_date for run in runs if run.logical_date), default=None)
    return oldest or dated.aggregate(newest=Max("logical_date"))["newest"]


def warnings(
    dag: Dag,
    dates: Collection[datetime],
    existing: Sequence[ExistingRun],
    field: str,
    show: Callable[[datetime], str],
) -> list[Remark]:
    """For a plan that creates runs on `dates`. Airflow cannot tell a purged date from one that never ran."""
    if not dates:
        return []

    def describe(some: Sequence[datetime]) -> str:
        ends = " to ".join(dict.fromkeys(map(show, (min(some), max(some)))))
        return f"{wording.count(len(some), 'date')} ({ends})"

    found, results = [], last_results(dag, min(dates), max(dates))
    if again := [date for date in dates if results.get(date)]:
        verb, them = ("was", "it") if len(again) == 1 else ("were", "them")
        text = f"{describe(again)} succeeded before and {verb} purged from Airflow: this loads {them} again."
        found.append(Remark("purged_successes", field, text))
    start, begun = history_start(dag, existing), dag.definition.start_date or min(dates)
    if start and (unknown := [date for date in dates if begun <= date < start and date not in results]):
        text = (
            f"History before {show(start)} may have been purged from Airflow, so {describe(unknown)} "
            "may have run already."
        )
        found.append(Remark("history_may_be_purged", field, text))
    return found
