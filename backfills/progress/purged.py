"""What we know, and cannot know, of dates whose runs have left Airflow, as they do in `airflow db clean`."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from django.db.models import Max, Q

from backfills.models import BackfillRun, Dag, DagRun
from backfills.planning.facts import ExistingRun, Period, PlanIssue
from backfills.planning.request import Request
from backfills.progress.outcomes import Outcome
from backfills.records import SUCCESS, UNFINISHED
from backfills.storage.batches import batched


def last_results(dag: Dag, first: datetime, last: datetime) -> dict[datetime, bool]:
    """Whether each date had succeeded when we last saw it. Look up only dates for which Airflow has no run."""
    return _last_results(dag, "logical_date", Q(logical_date__range=(first, last)))


def _last_results(dag: Dag, identity: str, among: Q) -> dict[Any, bool]:
    """`identity` is the field that tells one date or partition from another."""
    backfill_runs = BackfillRun.objects.filter(among, backfill__dag=dag, outcome=Outcome.DELETED)
    kept = backfill_runs.exclude(kept_outcome="").order_by("pk").values_list(identity, "kept_outcome")
    results = {key: outcome in (Outcome.SUCCESS, Outcome.MARKED_SUCCESS) for key, outcome in kept}
    # Also rows without `removed_at`: the mirror may not have noticed the purge yet.
    runs = dag.runs.filter(among).exclude(state__in=UNFINISHED)
    return results | {key: state == SUCCESS for key, state in runs.order_by("pk").values_list(identity, "state")}


def history_start(dag: Dag, also: Iterable[ExistingRun] = ()) -> datetime | None:
    """The logical date before which runs may have been purged unseen. `also` has runs that the mirror may lack.

    A purge goes by when runs started. So an old date that was run after the first surviving scheduled run says
    nothing about its neighbours. A purge spares one run, so a DAG that has none has simply not run. Only `also`
    tells the dates of partitions.
    """
    dated = dag.runs.exclude(logical_date=None)
    surviving = dated.filter(removed_at=None)
    started = surviving.exclude(start_date=None)
    runs: list[DagRun | ExistingRun] = [
        run._replace(logical_date=date) for run in also if (date := run.logical_date or run.partition_date)
    ]
    runs += started.filter(run_type="scheduled").order_by("start_date")[:1]
    if since := min((run.start_date for run in runs if run.start_date and run.run_type == "scheduled"), default=None):
        runs = [run for run in runs if run.start_date and run.start_date <= since]
        surviving = started.filter(start_date__lte=since)
    runs += surviving.order_by("logical_date")[:1]
    oldest = min((run.logical_date for run in runs if run.logical_date), default=None)
    return oldest or dated.aggregate(newest=Max("logical_date"))["newest"]


def warnings(
    dag: Dag, periods: Sequence[Period], existing: Sequence[ExistingRun], field: str, request: Request
) -> list[PlanIssue]:
    """Warns of dates that may be loaded twice.

    For a plan that creates runs for `periods`. Airflow cannot tell a purged date from one that never ran.
    """
    if not periods:
        return []
    found, dates = [], [period.date for period in periods]
    if periods[0].partition_key:
        results = _last_results(dag, "partition_key", ~Q(partition_key=""))
    elif request.dates:
        results = {}
        for batch in batched(dates):
            results |= _last_results(dag, "logical_date", Q(logical_date__in=batch))
    else:
        results = last_results(dag, min(dates), max(dates))
    if again := [period.date for period in periods if results.get(period.identity)]:
        verb, them = ("was", "it") if len(again) == 1 else ("were", "them")
        text = f"{request.describe(again)} succeeded before and {verb} purged from Airflow: this loads {them} again."
        found.append(PlanIssue("purged_successes", field, text))
    start, begun = history_start(dag, existing), dag.definition.start_date or min(dates)
    unseen = (period.date for period in periods if period.identity not in results)
    if start and (unknown := [date for date in unseen if begun <= date < start]):
        text = (
            f"History before {request.show(start)} may have been purged from Airflow, so {request.describe(unknown)} "
            "may have run already."
        )
        found.append(PlanIssue("history_may_be_purged", field, text))
    return found
