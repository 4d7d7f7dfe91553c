"""One cycle of the mirror. No call to Airflow is made inside one of our transactions."""

import time
from functools import partial

from django.db.models import Count, F, Q, Sum
from django.utils import timezone

from backfills import wording
from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.detectors.stalled import SHORTEST_STALL
from backfills.models import Backfill, DagRun, Deployment
from backfills.models.changes import assign
from backfills.planning.definition import Definition
from backfills.progress.status import ACTIVE, Status
from backfills.progress.summary import Summary
from backfills.records import EventKind, EventRecord
from backfills.storage.bulk import Among
from scheduler.leases import INTERRUPTIONS, Lease
from scheduler.loops.mirror import ordinals, setbacks, store, tries, waits
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.full_read import FullRead
from scheduler.loops.mirror.polling_policy import polling_policy_for
from scheduler.loops.mirror.source import Changes, Source

SUM_BUDGET_SECONDS = 1.5
# Summing up reads every ordinal. A large backfill then rests for a multiple of the time that it took.
LARGE, SUM_REST = 20_000, 2
SWEEP_REST = 500
DEFINITIONS_PER_CYCLE = 100


class MirrorCycle:
    """Reads what has changed from a `Source`, stores it, and brings summaries, findings and waits up to date."""

    def __init__(self, deployment: Deployment, lease: Lease, source: Source, *, hurry: bool) -> None:
        """Set up a cycle. `hurry` lifts the limit on how often a backfill is read whole or summed up."""
        self.deployment, self.lease, self.source, self.hurry = deployment, lease, source, hurry
        self.present = deployment.backfills.in_airflow().select_related("dag")
        self.policy = polling_policy_for(deployment)
        self.has_backlog = False
        self.is_busy = False
        self.failed_ids: set[int] = set()
        """The backfills that could not be read or summed up, other than by a refusal."""

    def run(self, *, survey: bool) -> None:
        """Run the cycle. `survey` forces the periodic look at every DAG and every backfill's own row."""
        cursor = Cursor.from_stored(self.deployment.cursor)
        survey = survey or abs(time.time() - cursor.surveyed_at) >= self.policy.survey_every_seconds
        started = timezone.now()
        setbacks.forget_rested(self.deployment)
        changes = self.source.read_changes(cursor, survey=survey)
        self.deployment.cursor = changes.cursor.to_stored()
        self.now, self.has_backlog = changes.now, changes.has_backlog
        if changes.is_survey:
            changes.cursor.surveyed_at = time.time()

        with self.lease.transaction():
            if touched := self._store(changes):
                self.present.filter(Among("id", touched), sum_due=False).update(sum_due=True)
            if changes.unexplained_ids:
                self.present.filter(airflow_id__in=changes.unexplained_ids, read_due=False).ask_for_read()
            if changes.is_survey:
                tries.reread_unsettled(self.deployment)
            self.lease.update(
                cursor=changes.cursor.to_stored(),
                mirrored_at=started,
                clock_offset=changes.now - started,
                history_starts_at=changes.history_starts_at,
                airflow_version=self.source.release or self.deployment.airflow_version,
            )
            if self.deployment.mirrored_at is None:
                self.deployment.mark_changed()

        # Outcomes and findings depend on the log, so nothing is concluded until all of it is here.
        if changes.has_all_events:
            self._sum_up(changes)
            if changes.is_survey:
                self._sweep_backfills()
            reads = FullRead(self.deployment, self.lease, self.source)
            self.has_backlog |= reads.read_due(hurry=self.hurry)
            self.failed_ids |= reads.failed_ids
        if changes.has_all_events and not self.source.gaps.lacks_tasks:
            self.has_backlog |= tries.mirror_tries(self.deployment, self.lease, self.source)
            self.has_backlog |= tries.review_mismatches(self.deployment, self.lease, self.now, changes.horizon)
        if changes.definitions_due or self.hurry:
            self.has_backlog |= self._read_definitions()
        can_move = waits.explain_waits(self.deployment, self.lease, self.source)
        awaits_sums = self.present.filter(sum_due=True, read_due=False).exists()
        self.has_backlog |= awaits_sums and self.hurry
        self.is_busy = self.has_backlog or awaits_sums or can_move
        self._note_progress(changes.cursor)
        setbacks.store(self.deployment, self.lease, self.source.gaps.note)

    def _note_progress(self, cursor: Cursor) -> None:
        """Say on the deployment how far a first read has got, if it takes more than one cycle."""
        parts = []
        being_read = self.present.filter(status=Status.READING, read_error="")
        unread = being_read.aggregate(backfills=Count("*"), runs=Sum("read_upto"))
        if unread["backfills"] and (unread["runs"] or self.has_backlog or self.deployment.reading_note):
            begun = f" ({wording.count(unread['runs'], 'run')} so far)" if unread["runs"] else ""
            parts.append(f"{unread['backfills']:,} of {wording.count(self.present.count(), 'backfill')}{begun}")
        if cursor.is_first_sweep and cursor.swept_run_id:
            parts.append(f"runs outside backfills ({cursor.swept_run_id / max(cursor.newest_run_id, 1):.0%} done)")
        if (note := " and ".join(parts)) != self.deployment.reading_note:
            self.lease.update(reading_note=note, revision=F("revision") + 1)

    def _read_definitions(self) -> bool:
        """Read and store the DAG definitions that changed. True if more have than one cycle reads."""
        ours = dict(self.deployment.dags.values_list("name", "defined_at"))
        read: dict[str, Definition | None] = {}
        with self.source.snapshot() as airflow:
            times = airflow.definition_times()
            changed = [name for name in ours if name in times and times[name] != ours[name]]

            def fetch(name: str) -> None:
                read[name] = airflow.definition(name)

            for name in changed[:DEFINITIONS_PER_CYCLE]:
                setbacks.succeeds(self.deployment, setbacks.Part.DETAILS, name, partial(fetch, name))
        if read:
            with self.lease.transaction():
                for name, definition in read.items():
                    stored = definition.to_json() if definition else {}
                    self.deployment.dags.filter(name=name).update(stored_definition=stored, defined_at=times[name])
                self.deployment.mark_changed()
        return len(changed) > DEFINITIONS_PER_CYCLE

    def _store(self, changes: Changes) -> set[int]:
        """Store what was read. Returns the ids of the backfills whose summary may have changed."""
        deployment = self.deployment
        changed_dags = store.store_dags(deployment, changes.dags, changes.dag_names)
        store.store_backfills(deployment, changes.stored, changes.backfills, self.now)
        if changes.starts_afresh:
            self.present.ask_for_read()
        touched = ordinals.retire_runs(deployment, changes.replaced_runs, self.now)
        runs = store.store_runs(deployment, changes.runs, self.now, horizon=changes.horizon)
        events = store.store_events(deployment, changes.events)

        named = {runs.ids[key] for event in events if (key := (event.dag_id, event.run_id)) in runs.ids}
        if named:
            DagRun.objects.filter(Among("id", named)).update(tries_due=True)
        self._reread_after_blanket_actions(events)
        linked = ordinals.link_ordered_runs(deployment, runs.ids)
        if runs.new_ids or runs.changed_ids:
            deployment.mark_changed()
        touched |= ordinals.follow_runs(linked | runs.changed_ids | named, self.now)
        resumed = {event.dag_id for event in events if event.kind == EventKind.DAG_RESUMED}
        if changed_dags:
            deployment.mark_changed()
        if stirred := resumed | {dag.name for dag in changed_dags}:
            active = self.present.filter(status__in=ACTIVE).values_list("pk", "dag__name")
            touched |= {pk for pk, dag_id in active if dag_id in stirred}
        return touched

    def _reread_after_blanket_actions(self, events: list[EventRecord]) -> None:
        """An action logged with no run id may have changed any run of its DAG or backfill."""
        blanket = [event for event in events if not event.run_id]
        dag_ids = {event.dag_id for event in blanket if event.dag_id and event.kind == EventKind.CLEARED}
        cancelled = {event.airflow_backfill_id for event in blanket if event.kind == EventKind.CANCELLED}
        if dag_ids or cancelled:
            self.present.filter(Q(dag__name__in=dag_ids) | Q(airflow_id__in=cancelled)).ask_for_read()

    def _sum_up(self, changes: Changes) -> None:
        """Sum up what changed, unless Airflow's queue shows that a change was missed."""
        # What an empty or a quiet backfill means depends on its age.
        ids = {b.pk for b in changes.empty if b.created_at > self.now - LONGEST_CREATION or b.status == Status.CREATING}
        ids |= {b.pk for b in changes.stored if not changes.agrees(b, b.queue_digest)}
        wanted = Q(sum_due=True) | Q(pk__in=ids)
        if changes.is_survey:
            wanted |= Q(status__in=[Status.RUNNING, Status.QUEUED], moved_at__lt=self.now - SHORTEST_STALL)
        deadline = time.monotonic() + SUM_BUDGET_SECONDS
        longest_rested = F("sum_not_before").asc(nulls_first=True)
        for backfill in self.present.filter(wanted, read_due=False).order_by("-sum_due", longest_rested):
            if time.monotonic() > deadline:
                return
            if self.hurry or not backfill.sum_not_before or backfill.sum_not_before < timezone.now():
                self._sum_up_or_rest(backfill, changes)

    def _sum_up_or_rest(self, backfill: Backfill, changes: Changes) -> None:
        started = timezone.now()
        try:
            self._sum_up_one(backfill, changes)
        except INTERRUPTIONS:
            raise
        except Exception as error:
            setbacks.rest_backfill(backfill, self.lease, error, timezone.now() - started)
            self.failed_ids.add(backfill.pk)

    def _sum_up_one(self, backfill: Backfill, changes: Changes) -> None:
        started = timezone.now()
        # Only the mirror writes these runs, so they can be read without holding our database up.
        summary = Summary(backfill)
        with self.lease.transaction():
            if not changes.agrees(backfill, summary.queue_digest):
                self.present.filter(pk=backfill.pk).ask_for_read()
                return
            summary.save(self.now)
            took = timezone.now() - started
            rest_until = timezone.now() + SUM_REST * took if backfill.total > LARGE else None
            changed = assign(backfill, {"sum_due": False, "sum_not_before": rest_until, "read_error": ""})
            backfill.save(update_fields=changed)
            if "read_error" in changed:
                backfill.mark_changed()

    def _sweep_backfills(self) -> None:
        """Catches what leaves no trace in the queue or the log, such as `airflow db clean`."""
        for backfill in self.present.filter(read_due=False).order_by("read_at")[: self.policy.swept_per_survey]:
            if not backfill.was_read_within(max(self.policy.shortest_sweep_rest, SWEEP_REST * backfill.read_took)):
                self.present.filter(pk=backfill.pk).ask_for_read()
