"""Judges logged state mismatches by what became of their tasks, many at a time."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from backfills import findings
from backfills.detectors import state_mismatch
from backfills.detectors.facts import MismatchFacts
from backfills.detectors.fault import Kind, Severity
from backfills.models import BackfillRun, DagRun, Deployment, Finding, LogEvent
from backfills.records import EventKind, EventRecord
from backfills.storage import bulk
from backfills.storage.bulk import Among, AmongPairs
from scheduler.leases import Lease
from scheduler.loops.mirror import store
from scheduler.loops.mirror.tries import stored_tries

MISMATCHES_PER_CYCLE = 2000


class _Holder(NamedTuple):
    """A run of ours that a mismatch may be about, and a backfill that has held it, if any."""

    run_pk: int | None = None
    is_removed: bool = False
    tries_due: bool = False
    backfill_pk: int | None = None
    ordinal: int | None = None


def reread_unsettled(deployment: Deployment, after: int = 0, most: int | None = None) -> int:
    """Have the tries of runs with an unsettled mismatch read again. Returns the finding to go on `after`.

    A task can be set by hand, which settles its mismatch, without any change to its run.
    """
    unsettled = deployment.findings.unresolved().filter(kind=Kind.STATE_MISMATCH).exclude(severity=Severity.INFO)
    rows = list(unsettled.filter(pk__gt=after).order_by("pk").values_list("pk", "dag", "facts")[:most])
    runs = {(dag_pk, MismatchFacts.from_stored(facts).run_id) for _, dag_pk, facts in rows}
    DagRun.objects.filter(AmongPairs(("dag", "run_id"), runs), removed_at=None).update(tries_due=True)
    return int(rows[-1][0]) if len(rows) == most else 0


def review_mismatches(deployment: Deployment, lease: Lease, now: datetime, horizon: datetime) -> bool:
    """Judge the logged mismatches that are due, and return True if more are waiting.

    One waits until we know its run's tries and which backfill held that run.
    """
    unread = deployment.backfills.filter(read_due=True, read_error="").values("dag__name")
    waiting = (
        deployment.events.filter(review_due=True, kind=EventKind.MISMATCH)
        .exclude(dag_id__in=unread)
        .order_by("-airflow_id")
    )
    events = {
        pk: EventRecord._make(row)
        for pk, *row in waiting.values_list("pk", *EventRecord._fields)[:MISMATCHES_PER_CYCLE]
    }
    if not events:
        return False
    with lease.transaction():
        dags = store.dag_pks(deployment, {event.dag_id for event in events.values()})
        holder_of = _Holders({(dags[event.dag_id], event.run_id) for event in events.values()})
        holders = {pk: holder_of(dags[event.dag_id], event) for pk, event in events.items()}
        ready = [pk for pk, holder in holders.items() if holder.is_removed or not holder.tries_due]
        LogEvent.objects.filter(Among("id", ready)).update(review_due=False)
        cases = [(events[pk], holders[pk]) for pk in ready if holders[pk].backfill_pk or events[pk].at >= horizon]
        _judge(deployment, dags, cases, now)
    return len(events) == MISMATCHES_PER_CYCLE and bool(ready)


class _Holders:
    """Tells which of our runs a mismatch is about, and which backfill held that run at the time."""

    def __init__(self, runs: Collection[tuple[int, str]]) -> None:
        self._held: dict[tuple[int, str], list[tuple[datetime, _Holder]]] = defaultdict(list)
        named = DagRun.objects.filter(AmongPairs(("dag", "run_id"), runs))
        ours = {}
        for is_removed in (False, True):  # Each has an index of its own.
            rows = named.filter(removed_at__isnull=not is_removed)
            for pk, dag, run_id, tries_due in bulk.select(rows, "pk", "dag", "run_id", "tries_due"):
                ours[pk] = (dag, run_id), _Holder(run_pk=pk, is_removed=is_removed, tries_due=tries_due)
        self._present = {key: holder for key, holder in ours.values() if not holder.is_removed}
        backfill_runs = BackfillRun.objects.filter(Among("dag_run", ours))
        for pk, backfill, ordinal, since in bulk.select(
            backfill_runs, "dag_run", "backfill", "ordinal", "backfill__created_at"
        ):
            key, holder = ours[pk]
            self._held[key].append((since, holder._replace(backfill_pk=backfill, ordinal=ordinal)))

    def __call__(self, dag_pk: int, event: EventRecord) -> _Holder:
        key = (dag_pk, event.run_id)
        return state_mismatch.owner_at(event.at, self._held[key]) or self._present.get(key, _Holder())


def _judge(
    deployment: Deployment, dags: dict[str, int], cases: list[tuple[EventRecord, _Holder]], now: datetime
) -> None:
    if not cases:
        return
    keys = {(dags[event.dag_id], state_mismatch.key_of(event)) for event, _ in cases}
    rows = Finding.objects.select_for_update().filter(AmongPairs(("dag", "key"), keys), kind=Kind.STATE_MISMATCH)
    stored = {(each.dag_id, each.backfill_id, each.key): each for each in rows}
    tries = stored_tries({holder.run_pk for _, holder in cases if holder.run_pk and not holder.is_removed})
    # Of two rows about one try, the older comes last, and is the one that is told.
    verdicts = {}
    runs = {(event.dag_id, event.run_id) for event, _ in cases}
    silent = deployment.events.filter(AmongPairs(("dag_id", "run_id"), runs), kind=EventKind.HEARTBEAT_LOST)
    silences = defaultdict(list)
    for each in map(EventRecord._make, bulk.select(silent, *EventRecord._fields)):
        silences[each.run_id].append(each)
    for event, holder in cases:
        identity = (dags[event.dag_id], holder.backfill_pk, state_mismatch.key_of(event))
        finding = stored.get(identity)
        on_record = finding.as_fault() if finding else None
        event = state_mismatch.with_lost_heartbeat(event, silences.get(event.run_id, ()))
        if fault := state_mismatch.detect(event, tries.get(holder.run_pk or 0, ()), holder.ordinal, on_record):
            new = Finding(
                deployment=deployment, dag_id=identity[0], backfill_id=holder.backfill_pk, occurred_at=event.at
            )
            verdicts[identity] = (fault, finding or new)
    changed = findings.record_all(list(verdicts.values()), now)
    recovered = [each.pk for each in changed if MismatchFacts.from_stored(each.facts).outcome == "recovered"]
    for finding in Finding.objects.filter(Among("id", recovered), repairs__isnull=False).distinct():
        findings.note_repaired(finding, now)
    if changed:
        deployment.mark_changed()
        deployment.mark_backfills_changed({each.backfill_id for each in changed if each.backfill_id})
