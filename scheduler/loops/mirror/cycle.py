"""One cycle of the mirror. No call to Airflow is made inside one of our transactions."""

import time
from collections.abc import Sequence
from datetime import timedelta

from django.db.models import Count, F, Q, QuerySet, Sum
from django.utils import timezone

from backfills import wording
from backfills.detectors.fault import Kind
from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.detectors.stalled import SHORTEST_STALL
from backfills.models import Backfill, BackfillRun, DagRun, Deployment
from backfills.models.changes import assign
from backfills.progress.status import ACTIVE, Status
from backfills.progress.summary import LARGE, Summary, summaries_of
from backfills.progress.tally import summary_or_tally
from backfills.records import EventKind, EventRecord
from backfills.storage.batches import batched
from backfills.storage.bulk import Among
from scheduler.leases import INTERRUPTIONS, Lease
from scheduler.loops.mirror import definitions, mismatches, ordinals, repeats, setbacks, store, tries, waits
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.following import catchups
from scheduler.loops.mirror.following.follower import Follower
from scheduler.loops.mirror.full_read import FullRead
from scheduler.loops.mirror.polling_policy import polling_policy_for
from scheduler.loops.mirror.source import Changes, Source
from scheduler.loops.mirror.tasks import TaskMirror

SUM_BUDGET_SECONDS = 1.5
SUMMED_TOGETHER = 50
STALLED_JUDGED_PER_SURVEY = 10
SWEEP_REST = 500
# A survey reads every DAG, so with thousands of them it comes less often.
DAGS_SURVEYED_A_SECOND, LONGEST_SURVEY_SECONDS = 100, 60
# With more unfinished backfills than this, their tasks and waits are read this often unless a run moves.
MANY_ACTIVE, EXAMINE_EVERY_SECONDS = 20, 10


class MirrorCycle:
    """Reads what has changed from a `Source`, stores it, and brings summaries, findings and waits up to date."""

    def __init__(self, deployment: Deployment, lease: Lease, source: Source, *, hurry: bool) -> None:
        """Set up a cycle. `hurry` lifts the limit on how often a backfill is read whole or summed up."""
        self.deployment, self.lease, self.source, self.hurry = deployment, lease, source, hurry
        self.present = deployment.backfills.in_airflow().select_related("dag")
        self.mirrored = deployment.backfills.mirrored().select_related("dag")
        self.policy = polling_policy_for(deployment)
        self.has_backlog = False
        self.is_busy = False
        self.has_news = False
        """Some backfill has changed."""
        self.failed_ids: set[int] = set()
        """The backfills that could not be read or summed up, other than by a refusal."""
        self._has_late_runs = False

    def run(self, *, survey: bool) -> None:
        """Run the cycle. `survey` forces the periodic look at every DAG and every backfill's own row."""
        cursor = Cursor.from_stored(self.deployment.cursor)
        is_thorough = survey
        survey_every = max(
            self.policy.survey_every_seconds, min(cursor.dag_count / DAGS_SURVEYED_A_SECOND, LONGEST_SURVEY_SECONDS)
        )
        survey = survey or abs(time.time() - cursor.surveyed_at) >= survey_every
        started, began = timezone.now(), time.monotonic()
        setbacks.forget_rested(self.deployment)
        changes = self.source.read_changes(cursor, survey=survey)
        self.deployment.cursor = changes.cursor.to_stored()
        self.now, self.has_backlog = changes.now, changes.has_backlog
        cursor = changes.cursor
        as_of = started - timedelta(seconds=cursor.replica_lag_seconds)
        cursor.are_definitions_owed |= is_thorough
        if changes.is_survey:
            cursor.surveyed_at, cursor.dag_count = time.time(), len(changes.dags)

        follower = Follower(self.deployment, self.lease, self.source, self.now, is_survey=changes.is_survey)
        with self.lease.transaction():
            touched = self._store(changes)
            examines = bool(touched) or self._is_time_to_examine(changes)
            cursor.examined_at = time.time() if examines else cursor.examined_at
            if touched:
                self.mirrored.filter(Among("id", touched), sum_due=False).update(sum_due=True)
            if changes.unexplained_ids:
                self.present.filter(airflow_id__in=changes.unexplained_ids, read_due=False).ask_for_read()
            if changes.is_survey:
                turn = () if is_thorough else (cursor.reread_finding, self.policy.mismatches_reread_per_survey)
                cursor.reread_finding = mismatches.reread_unsettled(self.deployment, *turn)
            self.lease.update(
                cursor=cursor.to_stored(),
                mirrored_at=as_of,
                clock_offset=changes.now - as_of,
                history_starts_at=changes.history_starts_at,
                airflow_version=self.source.release or self.deployment.airflow_version,
            )
            if self.deployment.mirrored_at is None:
                self.deployment.mark_changed()

        # Outcomes and findings depend on the log, so nothing is concluded until all of it is here.
        if changes.has_all_events:
            self.has_backlog |= follower.run()
            self._sum_up(changes)
            if changes.is_survey:
                self._sweep_backfills()
            reads = FullRead(self.deployment, self.lease, self.source)
            self.has_backlog |= reads.read_due(hurry=self.hurry, spent_seconds=time.monotonic() - began)
            self.failed_ids |= reads.failed_ids
        if changes.has_all_events and not self.source.gaps.lacks_tasks:
            self.has_backlog |= tries.mirror_tries(self.deployment, self.lease, self.source, of_running_runs=examines)
            self.has_backlog |= mismatches.review_mismatches(self.deployment, self.lease, self.now, changes.horizon)
        if changes.definitions_due:
            self.has_backlog |= definitions.mirror_definitions(
                self.deployment, self.lease, self.source, cursor, self.now
            )
            self.lease.update(cursor=cursor.to_stored())
        has_definitions = changes.definitions_due and not cursor.are_definitions_owed
        self.has_backlog |= follower.sift_late_dags(has_new_ones=self._has_late_runs, has_definitions=has_definitions)
        if changes.has_all_events and not self.source.gaps.lacks_tasks:
            self.has_backlog |= repeats.mirror_repeats(self.deployment, self.lease, self.source)
            # Runs come first: finished backfills get their tasks once nothing else is left over.
            tasks = TaskMirror(self.deployment, self.lease, self.source, self.now)
            self.has_backlog |= tasks.run(of_running_runs=examines, in_background=not self.has_backlog)
        can_move = waits.explain_waits(self.deployment, self.lease, self.source) if examines else True
        awaits_sums = self.mirrored.filter(sum_due=True, read_due=False).exists()
        self.has_backlog |= awaits_sums and self.hurry
        self.is_busy = self.has_backlog or awaits_sums or can_move
        self.has_news |= self.has_backlog or awaits_sums or bool(touched)
        self._note_progress(cursor)
        setbacks.store(self.deployment, self.lease, self.source.gaps.note)

    def _is_time_to_examine(self, changes: Changes) -> bool:
        is_rested = abs(time.time() - changes.cursor.examined_at) >= EXAMINE_EVERY_SECONDS
        return changes.is_survey or is_rested or sum(each.is_active for each in changes.stored) <= MANY_ACTIVE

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

    def _store(self, changes: Changes) -> set[int]:
        """Store what was read. Returns the ids of the backfills whose summary may have changed."""
        deployment = self.deployment
        logged = [*changes.events, *store.toggles_by_dag(deployment, changes.dags, changes.events)]
        changed_dags = store.store_dags(deployment, changes.dags, changes.dag_names)
        store.store_backfills(deployment, changes.stored, changes.backfills, self.now)
        if changes.starts_afresh:
            self.present.ask_for_read()
            deployment.backfills.filter(wants_tasks=False).update(wants_tasks=None)
        touched = ordinals.retire_runs(deployment, changes.replaced_runs, self.now)
        runs = store.store_runs(deployment, changes.runs, self.now, horizon=changes.horizon)
        new_runs = [run for key, run in changes.runs.items() if run and runs.ids.get(key) in runs.new_ids]
        self._has_late_runs = catchups.note_late_runs(deployment, new_runs)
        events = store.store_events(deployment, logged)

        named = {runs.ids[key] for event in events if (key := (event.dag_id, event.run_id)) in runs.ids}
        # An edit of a task changes no run, and is logged before it acts, so it counts each time that it is read.
        edits = ((event.dag_id, event.run_id) for event in changes.events if event.kind == EventKind.TASK_EDITED)
        stirred_runs = named | {runs.ids[key] for key in edits if key in runs.ids}
        DagRun.objects.filter(Among("id", stirred_runs)).update(tries_due=True)
        BackfillRun.objects.filter(Among("dag_run", stirred_runs)).exclude(start_date=None).update(tasks_due=True)
        self._reread_after_blanket_actions(events)
        linked = ordinals.link_ordered_runs(deployment, runs.ids)
        if runs.new_ids or runs.changed_ids:
            deployment.mark_changed()
        touched |= ordinals.follow_runs(linked | runs.changed_ids | named, self.now)
        resumed = {event.dag_id for event in events if event.kind == EventKind.DAG_RESUMED}
        if changed_dags:
            deployment.mark_changed()
        if stirred := resumed | {dag.name for dag in changed_dags}:
            active = self.mirrored.filter(status__in=ACTIVE).values_list("pk", "dag__name")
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
        summable = self.mirrored.filter(read_due=False).order_by(F("sum_not_before").asc(nulls_first=True))
        is_rested = Q() if self.hurry else Q(sum_not_before=None) | Q(sum_not_before__lte=timezone.now())
        due = list(summable.filter(Q(sum_due=True) | Q(pk__in=ids) | (Q(review_due=True) & is_rested)))
        if changes.is_survey:
            due += self._quiet(summable.filter(is_rested).exclude(pk__in=[each.pk for each in due]))
        deadline = time.monotonic() + SUM_BUDGET_SECONDS
        small = batched([each for each in due if 0 < each.total <= LARGE / SUMMED_TOGETHER], SUMMED_TOGETHER)
        for backfills in (*small, *([each] for each in due if not 0 < each.total <= LARGE / SUMMED_TOGETHER)):
            if time.monotonic() > deadline:
                return
            self._sum_up_or_rest(backfills, changes)

    def _quiet(self, backfills: QuerySet[Backfill]) -> list[Backfill]:
        """Those that may have stalled, and in turn some that are known to have."""
        quiet = backfills.filter(status__in=[Status.RUNNING, Status.QUEUED], moved_at__lt=self.now - SHORTEST_STALL)
        is_known = Q(pk__in=self.deployment.findings.unresolved().filter(kind=Kind.STALLED).values("backfill"))
        return [*quiet.exclude(is_known), *quiet.filter(is_known)[: None if self.hurry else STALLED_JUDGED_PER_SURVEY]]

    def _sum_up_or_rest(self, backfills: Sequence[Backfill], changes: Changes) -> None:
        started = timezone.now()
        try:
            # Only the mirror writes these runs, so they can be read without holding our database up.
            if len(backfills) > 1:
                summaries = summaries_of(backfills)
            else:
                summaries = [Summary(backfills[0]) if self.hurry else summary_or_tally(backfills[0], self.now)]
            with self.lease.transaction():
                for summary in summaries:
                    self._save(summary, changes)
        except INTERRUPTIONS:
            raise
        except Exception as error:
            if len(backfills) > 1:
                for backfill in self.mirrored.filter(pk__in=[each.pk for each in backfills]):
                    self._sum_up_or_rest([backfill], changes)
                return
            setbacks.rest_backfill(backfills[0], self.lease, error, timezone.now() - started)
            self.failed_ids.add(backfills[0].pk)

    def _save(self, summary: Summary, changes: Changes) -> None:
        backfill = summary.backfill
        if backfill.is_native and not changes.agrees(backfill, summary.queue_digest):
            self.present.filter(pk=backfill.pk).ask_for_read()
            return
        summary.save(self.now)
        changed = assign(backfill, {"sum_due": False, "read_error": ""})
        backfill.save(update_fields=changed)
        if "read_error" in changed:
            backfill.mark_changed()

    def _sweep_backfills(self) -> None:
        """Catches what leaves no trace in the queue or the log, such as `airflow db clean`."""
        oldest = self.present.filter(read_due=False).order_by("read_at")[: self.policy.swept_per_survey]
        rest = self.policy.shortest_sweep_rest
        rested = [each.pk for each in oldest if not each.was_read_within(max(rest, SWEEP_REST * each.read_took))]
        self.present.filter(pk__in=rested).ask_for_read()
