"""One look at an ordered backfill: take in commands, observe what is in flight, and release what may go."""

import json
from collections.abc import Collection
from typing import Any

from django.db.models import OuterRef, QuerySet, Subquery
from django.utils import timezone

from backfills.errors import PlainError
from backfills.linking import inputs
from backfills.models import BackfillRun
from backfills.models.action import ActionKind
from backfills.pacing import holds, sharing, stop_rules
from backfills.planning.facts import ExistingRun, Period, Step
from backfills.planning.steps import step_for
from backfills.progress.outcomes import FAILURES, IN_FLIGHT, UNSETTLED, Outcome, latest_marks, outcome_of_own
from backfills.progress.past_waits import MAKING_ROOM
from backfills.progress.summary import events_of
from backfills.records import FAILED, QUEUED, UNFINISHED, EventRecord, Instance
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.act import once
from scheduler.loops.clearing import Clear, StillAtWork, Unsafe
from scheduler.loops.release import commands, task_reruns
from scheduler.loops.release.state import ReleaseState
from scheduler.loops.release.task_reruns import TaskReruns
from scheduler.loops.release.yielding import Yielding

Stage = BackfillRun.Stage
FEW_IN_FLIGHT = 4
MOST_RELEASES_PER_LOOK = 50


class Releaser(ReleaseState):
    _task_reruns: TaskReruns | None = None

    def obey(self) -> None:
        """Carry out people's controls. That needs nothing of Airflow, so it works whatever ails the connection."""
        self.reload()
        for action in self.backfill.actions.filter(finished_at=None, plan=None, finding=None).order_by("pk"):
            with self.lease.transaction():
                commands.apply(action, self.backfill, self._now())
            self._note_change()
        if self.backfill.is_cancelled:
            self._set_hold(None)
            self._complete()

    def has_nothing_to_ask(self) -> bool:
        """Whether it is over, and none of its runs has moved since."""
        is_over = self.backfill.completed_at is not None
        return is_over and not (self._in_flight().exists() or self.backfill.runs.filter(recheck_due=True).exists())

    def is_at_rest(self) -> bool:
        """Whether it is held with nothing in flight, so that a look every few seconds will do."""
        return bool(self.backfill.stored_hold) and not (self._in_flight().exists() or self._being_sent())

    def advance(self, client: Client) -> None:
        if self._task_reruns is None or self._task_reruns.client is not client:
            self._task_reruns, self.yielding = TaskReruns(self.backfill, client), Yielding(self.backfill, client)
        self.client, self.tasks = client, self._task_reruns
        self._between_steps: dict[int, tuple[BackfillRun, ExistingRun, list[Instance]]] = {}
        self.obey()
        self.tasks.backfill = self.backfill
        self._observe()
        self._stop_what_runs()
        self._stop_on_failures()
        self._end_deadlock()
        try:
            self._release_what_may_go()
        except StillAtWork as work:
            self._set_wait(str(work))
        else:
            self._set_wait("")
        self._complete()

    def _release_what_may_go(self) -> None:
        if self._between_steps:
            self._send_next_step()
        busy: dict[int, StillAtWork] = {}
        for _ in range(MOST_RELEASES_PER_LOOK):
            backfill_run = self._next_to_release(busy)
            if backfill_run is None:
                break
            try:
                self._release(backfill_run)
            except StillAtWork as work:
                busy[backfill_run.pk] = work
                if not self.backfill.is_fed:
                    break  # Only where inputs set the order may a later date pass.
        if busy:
            raise next(iter(busy.values()))

    def _in_flight(self) -> QuerySet[BackfillRun]:
        return self.backfill.runs.filter(outcome__in=IN_FLIGHT)

    def _being_sent(self) -> BackfillRun | None:
        """Ordinals go out lowest first and one at a time, but a retry can put lower ones back before it."""
        return self.backfill.runs.filter(outcome=Outcome.WAITING, stage__gt="").first()

    def _observe(self) -> None:
        if backfill_run := self._being_sent():
            self._settle(backfill_run)
        rechecks = list(self.backfill.runs.filter(recheck_due=True)[:MOST_RELEASES_PER_LOOK])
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

    def _send_next_step(self) -> None:
        """Clear the tasks that were waiting for others of their date. A released date goes on to its end."""
        backfill_run, run, due = self._between_steps[min(self._between_steps)]
        for other in self._in_flight():
            # Each task goes through the dates in order, so none meets an earlier date's old success.
            is_behind = other.ordinal < backfill_run.ordinal and set(other.rerun.owed) & set(due)
            if is_behind or other.outcome == Outcome.QUEUED:
                return
        try:
            clear = self.tasks.next_clear(backfill_run, run, due)
            backfill_run.queued_before, backfill_run.sent_at = run.queued_at, timezone.now()
            backfill_run.note_rerun(sending=[each for each in due if each not in clear.later])
            self._save(backfill_run)
            assert clear.call is not None
            self.client.send(clear.call)
        except (Unsafe, ApiError) as error:
            if isinstance(error, ApiError) and error.had_no_effect:
                backfill_run.note_rerun(sending=[])
                self._save(backfill_run)
            if isinstance(error, ApiError) and (error.is_transient or error.status == 401):
                raise
            self._halt(f"Stopped: the later tasks of {self._date(backfill_run)} cannot be cleared", str(error))
            self._record(backfill_run, Outcome.FAILED, run)
        else:
            self._take_in(backfill_run, self.client.run(self.dag_id, backfill_run.run_id))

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

    def _settle(self, backfill_run: BackfillRun) -> None:
        """A release whose answer was lost: look at Airflow first."""
        run = self.client.run(self.dag_id, backfill_run.run_id)
        if run and (not backfill_run.is_rerun or run.queued_at != backfill_run.queued_before):
            if backfill_run.stage == Stage.IN_DOUBT:
                self._set_halt_reason("")
            self._see(backfill_run, run)
        elif run is None and backfill_run.is_rerun:
            self._record(backfill_run, Outcome.DELETED)
        elif run is None and not (self.backfill.is_cancelled or self.backfill.is_paused):
            self._send(backfill_run)  # Its run id makes a second trigger harmless.
        elif run is None and not self.backfill.is_cancelled:
            return
        elif (
            backfill_run.stage == Stage.SENDING
            and backfill_run.sent_at
            and timezone.now() - backfill_run.sent_at > once.CLEAR_SETTLES_IN
        ):
            self._record(backfill_run, Outcome.WAITING, stage=Stage.IN_DOUBT)
            if self.backfill.is_cancelled:
                self._record(backfill_run, Outcome.CANCELLED)
            else:
                self._halt(
                    f"Stopped: it is not known whether {self._date(backfill_run)} was cleared",
                    f"The answer to the clear of {backfill_run.run_id} was lost, and the run has not moved since.",
                )

    def _stop_on_failures(self) -> None:
        backfill = self.backfill
        if not (backfill.halt_reason or backfill.is_cancelled) and (halt := stop_rules.halt_for(backfill)):
            self._halt(*halt)

    def _stop_what_runs(self) -> None:
        """Marks each run in flight failed, once: Airflow keeps one open for its teardowns."""
        if self.backfill.completed_at or not (self.backfill.is_cancelled and self.backfill.stops_running):
            return  # What runs after its end is someone else's work.
        for backfill_run in (each for each in self._in_flight() if not each.rerun.is_stopped):
            self._between_steps.pop(backfill_run.ordinal, None)
            run = self.client.run(self.dag_id, backfill_run.run_id)
            if run and run.state in UNFINISHED:
                run = self.client.mark(self.dag_id, run.run_id, FAILED)
            backfill_run.note_rerun(is_stopped=True)
            self._save(backfill_run)
            self._take_in(backfill_run, run)

    def _next_to_release(self, but_for: Collection[int] = ()) -> BackfillRun | None:
        backfill, now = self.backfill, self._now()
        in_flight = list(self._in_flight().values_list("outcome", flat=True))
        # While one of ours is queued, a second scheduler could start the next one before it.
        is_busy = backfill.is_cancelled or self._being_sent() or self._between_steps or Outcome.QUEUED in in_flight
        slots, siblings = (0, []) if is_busy else sharing.share_of(backfill)
        shares_with = siblings if len(in_flight) >= slots else []
        if slots > 0 and backfill.pace.yield_to_schedule:
            slots = min(slots, self.yielding.most_at_once or slots)
        has_room = len(in_flight) < slots
        self._set_hold(holds.hold_of(backfill, now, lambda: self.yielding.cause(now) if has_room else "", shares_with))
        if is_busy or backfill.stored_hold:
            return None
        return inputs.next_date(backfill, but_for) if has_room else self._awaited_by_later_runs()

    def _awaited_by_later_runs(self) -> BackfillRun | None:
        """A retried date that the runs in flight wait for. It takes the place of one, which does no work meanwhile."""
        wait = self.backfill.wait
        if not (wait and wait.cause == MAKING_ROOM):
            return None
        first = self.backfill.runs.filter(outcome=Outcome.WAITING).order_by("ordinal").first()
        # One at a time: an earlier run in flight is at work, and may be such a date itself.
        is_next = first and first.sent_at and not self._in_flight().filter(ordinal__lt=first.ordinal).exists()
        return first if is_next else None

    def _end_deadlock(self) -> None:
        """With the DAG's own max_active_runs taken by runs that wait for it, a retried date cannot start."""
        backfill, wait = self.backfill, self.backfill.wait
        if not (wait and wait.cause in ("deadlock", MAKING_ROOM) and backfill.actions.filter(kind=ActionKind.RETRY)):
            return
        in_flight = list(self._in_flight().order_by("ordinal"))
        running = [each for each in in_flight if each.outcome == Outcome.RUNNING]
        if 0 < (backfill.dag.max_active_runs or 0) <= len(running) and in_flight[0].outcome == Outcome.QUEUED:
            self._take_in(running[-1], self.client.mark(self.dag_id, running[-1].run_id, QUEUED))
            self.sum_up()  # That replaces the wait, which is not to be acted on twice.

    def _release(self, backfill_run: BackfillRun) -> None:
        run = self.client.run(self.dag_id, backfill_run.run_id) if backfill_run.is_rerun else None
        chosen = backfill_run.rerun.chosen(self.backfill.task_ids)
        if run is None and backfill_run.is_rerun and (chosen or backfill_run.interval_end is None):
            self._record(backfill_run, Outcome.DELETED)  # A new run would have every task, or a guessed interval.
        elif run is None:
            if backfill_run.is_rerun:
                backfill_run.is_rerun, backfill_run.run_id = False, self.backfill.run_id_for(backfill_run.logical_date)
            backfill_run.stored_rerun = {"only": only} if (only := backfill_run.rerun.only) else None
            self._send(backfill_run)
        elif (chosen or self.backfill.chain_id) and run.state in UNFINISHED and not backfill_run.sent_at:
            # Whoever started it may not be running the chosen tasks, or on new inputs, so it cannot be passed over.
            raise StillAtWork(f"The run of {self._date(backfill_run)} is at work. Waiting for it to end.")
        elif not self._is_due(backfill_run, run):
            self._pass_over(backfill_run, run)
        elif self._is_held(backfill_run):
            self._halt(
                f"Stopped: a cancelled native backfill holds the run of {self._date(backfill_run)}",
                "Cleared, it would stay queued for ever. Skip it, and re-run it with a native backfill.",
            )
            self._record(backfill_run, Outcome.CANCELLED)
        else:
            self._rerun(backfill_run, run)

    def _is_due(self, backfill_run: BackfillRun, run: ExistingRun) -> bool:
        """Once we have tried a date, a retry of it is for its failure only."""
        if backfill_run.sent_at and run.state not in UNFINISHED:
            has_failed = self.tasks.outcome(backfill_run, run) in (*FAILURES, Outcome.CANCELLED)
            return has_failed or bool(backfill_run.rerun.owed)
        reprocess = FAILED if backfill_run.rerun.is_empty else self.backfill.reprocess
        if self.backfill.chain_id and not backfill_run.sent_at:
            # Other dates count on this one. One that is not the root's own is there because its input is new.
            is_built_on_new_input = backfill_run.rerun.only or backfill_run.needs.exists()
            reprocess = "completed" if is_built_on_new_input or reprocess == "completed" else FAILED
        return step_for(run.state, reprocess) != Step.SKIP

    def _rerun(self, backfill_run: BackfillRun, run: ExistingRun) -> None:
        try:
            clear = self.tasks.first_clear(backfill_run, run)
        except Unsafe as error:
            backfill_run.note_rerun(is_refused=True)
            self._save(backfill_run)
            self._halt(f"Stopped: {self._date(backfill_run)} cannot be run as asked", str(error))
            return
        if clear.call is None:
            backfill_run.skip_reason = "never re-run"
            self._record(backfill_run, Outcome.SKIPPED)
            return
        backfill_run.queued_before = run.queued_at
        # Before the clear, so that the mirror knows whose it is when it sees the run move.
        mirrored = self.backfill.dag.runs.filter(run_id=backfill_run.run_id, removed_at=None).first()
        self.backfill.runs.filter(pk=backfill_run.pk).update(dag_run=mirrored)
        self._send(backfill_run, clear)
        if not self.backfill.halt_reason:
            self.client.sign(self.dag_id, run, "Cleared")

    def _pass_over(self, backfill_run: BackfillRun, run: ExistingRun) -> None:
        if backfill_run.sent_at:
            self._see(backfill_run, run)  # Someone retried it before we did.
        else:
            backfill_run.skip_reason = "in flight" if run.state in UNFINISHED else "already exists"
            self._record(backfill_run, Outcome.SKIPPED)

    def _is_held(self, backfill_run: BackfillRun) -> bool:
        paused = self.backfill.dag.backfills.holding_runs()
        runs = self.backfill.dag.runs.filter(run_id=backfill_run.run_id, removed_at=None)
        return runs.filter(airflow_backfill_id__in=paused.values("airflow_id")).exists()

    def _send(self, backfill_run: BackfillRun, clear: Clear | None = None) -> None:
        if refusal := self.backfill.deployment.write_refusal:
            raise PlainError(refusal)
        # A trigger that is being repeated may have landed the first time, whatever this one's fate.
        is_repeat, sent_before = bool(backfill_run.stage), backfill_run.sent_at
        backfill_run.sent_at, rerun_before = timezone.now(), backfill_run.stored_rerun
        if clear:
            task_reruns.note_sending(backfill_run, clear)
        self._record(backfill_run, Outcome.WAITING, stage=Stage.SENDING)
        try:
            run = self._clear(backfill_run, clear) if clear else self._trigger(backfill_run)
        except ApiError as error:
            if error.had_no_effect and not (is_repeat and error.is_transient):
                backfill_run.sent_at, backfill_run.stored_rerun = sent_before, rerun_before
                self._record(backfill_run, Outcome.CANCELLED if self.backfill.is_cancelled else Outcome.WAITING)
            if error.is_transient or error.status == 401:
                raise
            self._halt(f"Stopped: Airflow refused to release {self._date(backfill_run)}", str(error))
        else:
            if clear and clear.tasks:
                self._settle(backfill_run)
            elif run or not self.backfill.chain_id:
                self._record(backfill_run, outcome_of_own(run) if run else Outcome.SKIPPED, run)
            else:
                self._adopt(backfill_run)

    def _adopt(self, backfill_run: BackfillRun) -> None:
        """A chain's date that could not be released is never skipped, since others count on it.

        If someone else has given it a run meanwhile, it waits for that one and runs it again.
        """
        date = backfill_run.logical_date
        others = [] if backfill_run.is_rerun else self.client.runs(self.dag_id, date, date)
        if others:
            backfill_run.is_rerun, backfill_run.run_id = True, others[0].run_id
        backfill_run.sent_at, backfill_run.skip_reason = None, ""
        self._record(backfill_run, Outcome.WAITING if others else Outcome.CANCELLED)

    def _trigger(self, backfill_run: BackfillRun) -> ExistingRun | None:
        assert backfill_run.logical_date is not None
        period = Period(backfill_run.logical_date, "", backfill_run.interval_end)
        try:
            return self.client.trigger(self.dag_id, backfill_run.run_id, period, json.loads(self.backfill.conf))
        except ApiError as error:
            if error.status != 409:
                raise
        run = self.client.run(self.dag_id, backfill_run.run_id)
        if run is None:
            backfill_run.skip_reason = "another run"
        return run

    def _clear(self, backfill_run: BackfillRun, clear: Clear) -> ExistingRun | None:
        """Airflow's answer has the run only if that was cleared as a whole."""
        assert clear.call is not None
        if clear.tasks:
            self.client.send(clear.call)
            return None
        run = self.client.send_for_run(clear.call)
        if run.queued_at == backfill_run.queued_before:
            backfill_run.skip_reason = "no task to clear"
            return None
        return run

    def _complete(self) -> None:
        backfill = self.backfill
        if backfill.completed_at is None and not backfill.runs.filter(outcome__in=UNSETTLED).exists():
            backfill.completed_at, backfill.halt_reason = self._now(), ""
            self.lease.update(completed_at=backfill.completed_at, halt_reason="")
            self._note_change()
