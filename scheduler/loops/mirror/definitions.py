"""Mirrors the DAG definitions that have changed."""

from datetime import datetime, timedelta
from functools import partial

from backfills.linking import links
from backfills.models import Dag, Deployment
from backfills.planning.definition import Definition
from backfills.records import as_lines
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.airflow.reading import AirflowSnapshot, Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.polling_policy import polling_policy_for

DEFINITIONS_PER_CYCLE = 1000
# Airflow rewrites a version that has never run in place, which shows only in the definition's own row.
CHECKED_IN_TURN = 100
# A DAG processor stamps a version by its own clock, and some time before it commits.
OVERLAP = timedelta(minutes=1)


def mirror_definitions(deployment: Deployment, lease: Lease, source: Reader, cursor: Cursor, now: datetime) -> bool:
    """Read and store the definitions that changed, and move `cursor` on. True if more have than one cycle reads."""
    read: dict[str, Definition | None] = {}
    with source.snapshot() as airflow:
        times = _times(deployment, airflow, cursor)
        ours = bulk.select(deployment.dags.filter(Among("name", times)), "name", "pk", "defined_at")
        changed = {name: pk for name, pk, defined_at in ours if defined_at != times[name]}

        def fetch(names: list[str]) -> None:
            read.update(airflow.definitions(names))

        for dag_id, names in polling_policy_for(deployment).parts(list(changed)[:DEFINITIONS_PER_CYCLE], str):
            setbacks.succeeds(deployment, setbacks.Part.DETAILS, dag_id, partial(fetch, names))
    if read:
        rows = [(each.to_json() if each else {}, times[name], changed[name]) for name, each in read.items()]
        with lease.transaction():
            # Tasks that were judged without the DAG's graph are judged again.
            first = Among("dag", [pk for *_, pk in rows])
            deployment.backfills.filter(first, dag__defined_at=None, tasks_read_upto=None).update(tasks_read_upto=0)
            bulk.update(Dag, ("stored_definition", "defined_at"), rows)
            if not deployment.is_api_only:
                bulk.update(
                    Dag, ["tags"], [(as_lines(each.tags), changed[name]) for name, each in read.items() if each]
                )
            deployment.dags.filter(Among("name", read), wants_definition=True).update(wants_definition=False)
            links.store_ends(deployment, {changed[name]: each for name, each in read.items() if each})
            deployment.mark_changed()
    cursor.are_definitions_owed, cursor.defined_until = len(changed) > DEFINITIONS_PER_CYCLE, now
    return cursor.are_definitions_owed


def _times(deployment: Deployment, airflow: AirflowSnapshot, cursor: Cursor) -> dict[str, datetime]:
    if cursor.are_definitions_owed or cursor.defined_until is None:
        return airflow.definition_times()
    later = deployment.dags.filter(name__gt=cursor.redefined_dag).order_by("name")
    names = list(later.values_list("name", flat=True)[:CHECKED_IN_TURN])
    cursor.redefined_dag = names[-1] if len(names) == CHECKED_IN_TURN else ""
    return airflow.some_definition_times(names, cursor.defined_until - OVERLAP)
