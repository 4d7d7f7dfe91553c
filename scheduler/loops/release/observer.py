"""Finds out from Airflow how the released runs of an ordered backfill stand."""

from typing import Any

from django.db.models import OuterRef, QuerySet, Subquery
from django.utils import timezone

from backfills.models import BackfillRun
from backfills.planning.facts import ExistingRun
from backfills.progress.outcomes import IN_FLIGHT, Outcome, latest_marks
from backfills.progress.summary import events_of
from backfills.records import UNFINISHED, EventRecord, Instance
from scheduler.airflow.api.client import Client
from scheduler.loops.act import once
from scheduler.loops.release import task_reruns
from scheduler.loops.release.state import ReleaseState
from scheduler.loops.release.task_reruns import TaskReruns

FEW_IN_FLIGHT = 4
MOST_RECHECKS_PER_LOOK = 50


class Observer(ReleaseState):
    """Records the outcomes of runs. It writes nothing to Airflow."""

    client: Client
    tasks: TaskReruns
    _between_steps: dict[int, tuple[BackfillRun, ExistingRun, list[Instance]]]
    """By ordinal, the dates that this look found ready for their next clear, with the tasks that are due."""

    def _in_flight(self) -> QuerySet[BackfillRun]:
        return self.backfill.runs.filter(outcome__in=IN_FLIGHT)

    def _observe(self) -> None:
        """Ask Airflow how the runs in flight stand, and those that the mirror saw change."""
        rechecks = list(self.backfill.runs.filter(recheck_due=True)[:MOST_RECHECKS_PER_LOOK])
        mirrored = self._as_mirrored(rechecks)
        backfill_runs = list(
            {*self._in_flight(), *(backfill_run for backfill_run in rechecks if backfill_run.queued_at)}
        )
        listed = self.client.runs(self.dag_id, states=UNFINISHED) if len(backfill_runs) > FEW_IN_FLIGHT else []
        unfinished = {run.run_id: run for run in listed}
        for backfill_run in backfill_runs:
            self._take_in(
                backfill_run, unfinished.get(backfill_run.run_id) or self.client.run(self.dag_id, backfill_run.run_id)
            )
        if rechecks:
            # Only after the look, which a crash may cut short. What the mirror saw change during it is asked again.
            with self.lease.transaction():
                unchanged = [row[0] for row in mirrored & self._as_mirrored(rechecks)]
                self.backfill.runs.filter(pk__in=unchanged).update(recheck_due=False)

    def _as_mirrored(self, backfill_runs: list[BackfillRun]) -> set[tuple[Any, ...]]:
        """Each one's id, with all that the mirror knows of how its run stands."""
        events = self.backfill.deployment.events.filter(dag_id=self.dag_id, run_id=OuterRef("run_id"))
        rows = self.backfill.runs.filter(pk__in=[backfill_run.pk for backfill_run in backfill_runs])
        rows = rows.annotate(last_event=Subquery(events.order_by("-pk").values("pk")[:1]))
        of_run = (f"dag_run__{name}" for name in ("state", "queued_at", "start_date", "end_date", "removed_at"))
        return set(rows.values_list("pk", "last_event", *of_run))

    def _take_in(self, backfill_run: BackfillRun, run: ExistingRun | None) -> None:
        if run is None:
            self._record(backfill_run, Outcome.DELETED)
        elif backfill_run.queued_at and (run.queued_at is None or run.queued_at < backfill_run.queued_at):
            return  # From before our clear: a cache or a replica is behind.
        elif run.queued_at != backfill_run.queued_at and self._is_taken_over(backfill_run, run):
            self._record(backfill_run, Outcome.TAKEN_OVER)
        else:
            mark = None if run.state in UNFINISHED else latest_marks(events_of(self.backfill)).get(run.run_id)
            self._see(backfill_run, run, mark)

    def _see(self, backfill_run: BackfillRun, run: ExistingRun, mark: EventRecord | None = None) -> None:
        """Record how a run of ours stands. Between two clears of one date, that date is still running."""
        task_reruns.note_landing(backfill_run, run)
        self.tasks.write_off(backfill_run, run)
        outcome = self.tasks.outcome(backfill_run, run, mark)
        if backfill_run.rerun.sending:
            # As the answer to this clear was lost, it is a person who sends it again, with a retry.
            is_late = backfill_run.sent_at and timezone.now() - backfill_run.sent_at > once.CLEAR_SETTLES_IN
            outcome = Outcome.FAILED if is_late else Outcome.RUNNING
        elif due := self.tasks.due_next(backfill_run, run, outcome):
            self._between_steps[backfill_run.ordinal], outcome = (backfill_run, run, due), Outcome.RUNNING
        elif backfill_run.rerun.owed and outcome == Outcome.SUCCESS:
            outcome = Outcome.FAILED  # Someone has mended the step that failed. A retry does the rest.
        self._record(backfill_run, outcome, run._replace(end_date=None) if outcome == Outcome.RUNNING else run)

    def _is_taken_over(self, backfill_run: BackfillRun, run: ExistingRun) -> bool:
        """Whether it was a later backfill that queued the run again, rather than a person."""
        later = self.backfill.dag.backfills.requested().filter(created_at__gt=self.backfill.created_at)
        theirs = BackfillRun.objects.filter(backfill__in=later, logical_date=backfill_run.logical_date)
        if backfill_run.outcome == Outcome.TAKEN_OVER or theirs.exclude(queued_at=None, sent_at=None).exists():
            return True
        if run.run_type != "backfill" or not (backfill_run.queued_at and run.queued_at and backfill_run.logical_date):
            return False
        # The mirror sees a run change before it has read the ordinals of the backfill that took it.
        tick = self.backfill.dag.tick_of(backfill_run.logical_date)
        return any(
            each.reprocess != "none"
            and each.first <= tick <= each.last
            and backfill_run.queued_at < each.created_at <= run.queued_at
            for each in self.client.backfills(self.dag_id)
        )
