"""One cycle of the mirror. No call to Airflow is made inside one of our transactions."""

import time
from dataclasses import asdict
from datetime import datetime, timedelta

from django.db.models import F, Q
from django.utils import timezone

from backfills.batches import batched
from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.detectors.stalled import SHORTEST_STALL
from backfills.models import Backfill, DagRun, Deployment
from backfills.records import EventKind, EventRecord
from backfills.status import ACTIVE, MOVING, Status
from backfills.summary import Summary
from scheduler.access import Reader
from scheduler.airflow.api_reader import ApiReader
from scheduler.leases import Lease
from scheduler.loops.mirror import ordinals, store, tries, waits
from scheduler.loops.mirror.api_look import ApiLook
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.look import Look
from scheduler.loops.mirror.manners import manners_for

WHOLE_READ_BUDGET_SECONDS = 1.5
# Between whole reads a backfill rests for a multiple of the time that the last one took.
WHOLE_READ_REST = 3
SWEEP_REST = 500
ORDINALS_PER_COMMIT = 500
DEFINITIONS_PER_CYCLE = 100


class Cycle:
    def __init__(self, deployment: Deployment, lease: Lease, database: Reader, *, hurry: bool) -> None:
        """`hurry` lifts the limit on how often a backfill is read whole."""
        self.deployment, self.lease, self.database, self.hurry = deployment, lease, database, hurry
        self.present = deployment.backfills.filter(is_ordered=False, removed_at=None).select_related("dag")
        self.manners = manners_for(deployment)
        self.has_backlog = False
        self.is_busy = False

    def run(self, *, survey: bool) -> None:
        """`survey` forces the periodic look at every DAG and every backfill's own row."""
        cursor = Cursor(**self.deployment.cursor)
        survey = survey or abs(time.time() - cursor.surveyed_at) >= self.manners.survey_every_seconds
        started = timezone.now()
        with self.database.snapshot() as airflow:
            look: Look | ApiLook
            if isinstance(airflow, ApiReader):
                look = ApiLook(self.deployment, airflow, cursor, survey=survey)
            else:
                look = Look(self.deployment, airflow, cursor, survey=survey)
        self.deployment.cursor = asdict(look.cursor)
        self.now, self.has_backlog = look.now, look.has_backlog
        if look.is_survey:
            look.cursor.surveyed_at = time.time()

        with self.lease.transaction():
            touched = self._store(look)
            self._sum_up(touched, look)
            if look.is_survey:
                self._sweep_backfills()
                tries.reread_unsettled(self.deployment)
            self.lease.update(
                cursor=asdict(look.cursor),
                mirrored_at=started,
                clock_offset=look.now - started,
                history_starts_at=look.history_starts_at,
                airflow_version=self.database.release or self.deployment.airflow_version,
            )
            if self.deployment.mirrored_at is None:
                self.deployment.touch()

        # Outcomes and findings depend on the log, so nothing is concluded until all of it is here.
        if look.has_all_events:
            self._read_due_backfills()
            self.has_backlog |= tries.mirror_tries(self.deployment, self.lease, self.database)
            self.has_backlog |= tries.review_mismatches(self.deployment, self.lease, self.now, look.horizon)
        if look.is_survey or self.hurry or isinstance(look, ApiLook):
            self.has_backlog |= self._read_definitions()
        waits.explain_waits(self.deployment, self.lease, self.database)
        self.is_busy = self.has_backlog or self.deployment.backfills.filter(status__in=MOVING).exists()

    def _read_definitions(self) -> bool:
        """True if more have changed than one cycle reads."""
        ours = dict(self.deployment.dags.values_list("name", "defined_at"))
        with self.database.snapshot() as airflow:
            times = airflow.definition_times()
            changed = [name for name in ours if name in times and times[name] != ours[name]]
            read = {name: airflow.definition(name) for name in changed[:DEFINITIONS_PER_CYCLE]}
        if read:
            with self.lease.transaction():
                for name, definition in read.items():
                    stored = definition.to_json() if definition else {}
                    self.deployment.dags.filter(name=name).update(stored_definition=stored, defined_at=times[name])
                self.deployment.touch()
        return len(changed) > len(read)

    def _store(self, look: Look | ApiLook) -> set[int]:
        """Returns the ids of the backfills whose summary may have changed."""
        deployment = self.deployment
        changed_dags = store.store_dags(deployment, look.dags, look.dag_names)
        store.store_backfills(deployment, look.stored, look.backfills, self.now)
        if look.starts_afresh:
            self.present.update(read_due=True)
        runs = store.store_runs(deployment, look.runs, self.now, look.horizon)
        events = store.store_events(deployment, look.events)

        named = {runs.by_key[key].pk for event in events if (key := (event.dag_id, event.run_id)) in runs.by_key}
        for batch in batched(named):
            DagRun.objects.filter(pk__in=batch).update(tries_due=True)
        self._reread_after_blanket_actions(events)
        linked = ordinals.link_ordered_runs(deployment, runs.by_key)
        if runs.has_news:
            deployment.touch()
        touched = ordinals.follow_runs(linked | runs.changed_ids | named, self.now)
        resumed = {event.dag_id for event in events if event.kind == EventKind.DAG_RESUMED}
        touched |= {b.pk for b in look.stored if b.dag.name in resumed and b.status in ACTIVE}
        if changed_dags:
            deployment.touch()
            changed_ids = {dag.pk for dag in changed_dags}
            touched |= {b.pk for b in look.stored if b.dag_id in changed_ids and b.status in ACTIVE}
        return touched

    def _reread_after_blanket_actions(self, events: list[EventRecord]) -> None:
        """An action logged with no run id may have changed any run of its DAG or backfill."""
        blanket = [event for event in events if not event.run_id]
        dag_ids = {event.dag_id for event in blanket if event.dag_id and event.kind == EventKind.CLEARED}
        cancelled = {event.airflow_backfill_id for event in blanket if event.kind == EventKind.CANCELLED}
        if dag_ids or cancelled:
            self.present.filter(Q(dag__name__in=dag_ids) | Q(airflow_id__in=cancelled)).update(read_due=True)

    def _sum_up(self, touched: set[int], look: Look | ApiLook) -> None:
        """Sum up what changed, unless Airflow's queue shows that a change was missed."""
        if look.unexplained_ids:
            self.present.filter(airflow_id__in=look.unexplained_ids).update(read_due=True)
        # What an empty backfill means depends on its age.
        touched |= {b.pk for b in look.empty if b.created_at > self.now - LONGEST_CREATION}
        touched |= {b.pk for b in look.empty if b.status == Status.CREATING}
        touched |= {b.pk for b in look.stored if not look.agrees(b, b.queue_digest)}
        if look.is_survey:
            is_quiet = Q(status__in=[Status.RUNNING, Status.QUEUED], moved_at__lt=self.now - SHORTEST_STALL)
            touched |= set(self.present.filter(is_quiet).values_list("pk", flat=True))
        for batch in batched(touched):
            for backfill in self.present.filter(pk__in=batch, read_due=False):
                summary = Summary(backfill)
                if look.has_all_events and look.agrees(backfill, summary.queue_digest):
                    summary.save(self.now)
                else:
                    self.present.filter(pk=backfill.pk).update(read_due=True)

    def _sweep_backfills(self) -> None:
        """Catches what leaves no trace in the queue or the log, such as `airflow db clean`."""
        for backfill in self.present.filter(read_due=False).order_by("read_at")[: self.manners.swept_per_survey]:
            if not _was_read_within(backfill, max(self.manners.shortest_sweep_rest, SWEEP_REST * backfill.read_took)):
                self.present.filter(pk=backfill.pk).update(read_due=True)

    def _read_due_backfills(self) -> None:
        deadline = time.monotonic() + WHOLE_READ_BUDGET_SECONDS
        live_first = F("completed_at").desc(nulls_first=True)
        for backfill in self.present.filter(read_due=True).order_by(live_first, "-airflow_id"):
            if time.monotonic() > deadline:
                self.has_backlog = True
                return
            if self.hurry or not _was_read_within(backfill, WHOLE_READ_REST * backfill.read_took):
                started = timezone.now()
                try:
                    self._read_whole(backfill, started)
                except Exception:
                    # Let it rest, so that one backfill that cannot be read does not starve the others.
                    took = max(timezone.now() - started, timedelta(seconds=10))
                    self.present.filter(pk=backfill.pk).update(read_at=timezone.now(), read_took=took)
                    raise

    def _read_whole(self, backfill: Backfill, started: datetime) -> None:
        with self.database.snapshot() as airflow:
            now = airflow.now()
            record = next(iter(airflow.backfills([backfill.as_record().airflow_id])), None)
            if record is None or record.created_at != backfill.created_at:
                return  # It has left Airflow, which the next survey records.
            places = airflow.ordinals_of(record)
            backfill.order_source = airflow.order_source(record.airflow_id).value
            if backfill.stored_expectation is None:
                expected = airflow.expectation(record)
                backfill.stored_expectation = (
                    {"timetable": asdict(expected.timetable), "runs": expected.runs} if expected else {}
                )

        others: set[int] = set()
        for batch in batched(places, ORDINALS_PER_COMMIT):
            with self.lease.transaction():
                affected = ordinals.store_ordinals(backfill, batch, now)
                # If we die before the end, they are summed up by a read of their own.
                others |= set(self.present.filter(pk__in=affected, read_due=False).values_list("pk", flat=True))
                self.present.filter(pk__in=affected).update(read_due=True)
        with self.lease.transaction():
            backfill.runs.filter(ordinal__gt=places[-1].ordinal if places else 0).delete()
            fields = store.copy_fields(record, backfill)
            backfill.read_due, backfill.read_at = False, timezone.now()
            backfill.read_took = backfill.read_at - started
            backfill.save(
                update_fields=[*fields, "read_due", "read_at", "read_took", "stored_expectation", "order_source"]
            )
            if fields:
                backfill.touch()
            Summary(backfill).save(now)
            for other in self.present.filter(pk__in=others):
                Summary(other).save(now)
            self.present.filter(pk__in=others).update(read_due=False)


def _was_read_within(backfill: Backfill, span: timedelta) -> bool:
    return backfill.read_at is not None and timezone.now() - backfill.read_at < span
