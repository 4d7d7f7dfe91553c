"""Finds the runs that a clear of many has run again. Airflow's log names none, and the mirror can miss a short one."""

from datetime import timedelta

from backfills.linking import stale_dates
from backfills.models import Deployment, LinkWatch
from backfills.records import EventKind
from backfills.storage.bulk import Among
from scheduler.leases import Lease
from scheduler.run_history import history_of

# A run's end is stamped some time before it is committed.
OVERLAP = timedelta(seconds=15)
# The longer ago the clear, the less often its DAG is asked about.
PAUSE_PER_SECOND, SHORTEST_PAUSE = 0.1, timedelta(seconds=4)


def look_for_reruns(deployment: Deployment, lease: Lease) -> bool:
    now, links = deployment.airflow_now(), deployment.links.filter(is_off=False)
    linked = {name: pk for end in ("upstream", "downstream") for name, pk in links.values_list(f"{end}__name", end)}
    clears = deployment.events.filter(kind=EventKind.CLEARED, run_id="", at__gt=now - stale_dates.LONGEST_RERUN)
    cleared = list(clears.filter(Among("dag_id", ["", *linked])).order_by("at").values_list("dag_id", "at"))
    if not (linked and cleared):
        return False
    watch = LinkWatch.objects.get(deployment=deployment)
    if watch.looked_at and now - watch.looked_at < max((now - cleared[-1][1]) * PAUSE_PER_SECOND, SHORTEST_PAUSE):
        return False
    # The mirror may have told of a clear only after the last look.
    unseen = [at for _, at in cleared if not watch.last_clear_at or at > watch.last_clear_at]
    since = min([*unseen, watch.looked_at or now]) - OVERLAP
    names = {name for name, _ in cleared}
    with history_of(deployment) as history:
        # A row that names no DAG may be about any.
        wanted = linked if "" in names else names
        dates = [(linked[name], run.logical_date) for name in wanted for run in history.ended_since(name, since)]
    with lease.transaction():
        stale_dates.queue(dates)
        lease.update(looked_at=now, last_clear_at=cleared[-1][1])
    return False
