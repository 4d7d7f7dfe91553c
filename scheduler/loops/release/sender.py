"""Triggers or clears one date of an ordered backfill, and never twice on a guess."""

import json

from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import BackfillRun
from backfills.planning.facts import ExistingRun, Period, Step
from backfills.planning.steps import step_for
from backfills.progress.outcomes import FAILURES, Outcome, outcome_of_own
from backfills.records import FAILED, UNFINISHED
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.act import once
from scheduler.loops.clearing import Clear, StillAtWork, Unsafe
from scheduler.loops.release import task_reruns
from scheduler.loops.release.observer import Observer

Stage = BackfillRun.Stage


class Sender(Observer):
    """Stores the intent, calls Airflow, and stores the outcome."""

    def _being_sent(self) -> BackfillRun | None:
        """Ordinals go out lowest first and one at a time, but a retry can put lower ones back before it."""
        return self.backfill.runs.filter(outcome=Outcome.WAITING, stage__gt="").first()

    def _release(self, backfill_run: BackfillRun) -> None:
        run = self.client.run(self.dag_id, backfill_run.run_id) if backfill_run.is_rerun else None
        chosen = backfill_run.rerun.chosen(self.backfill.task_ids)
        if run is None and backfill_run.is_rerun and (chosen or backfill_run.interval_end is None):
            self._record(backfill_run, Outcome.DELETED)  # A new run would have every task, or a guessed interval.
        elif run is None:
            if backfill_run.is_rerun:
                backfill_run.is_rerun, backfill_run.run_id = False, self.backfill.run_id_for(backfill_run.logical_date)
            kept = backfill_run.rerun.model_dump(include={"only", "retried_by"}, exclude_defaults=True)
            backfill_run.stored_rerun = kept or None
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
        self._act_for(backfill_run)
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

    def _act_for(self, backfill_run: BackfillRun) -> None:
        """Have the next writes name the person at whose wish this date runs."""
        self.client.api.person = backfill_run.rerun.retried_by or self.backfill.created_by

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
            self._act_for(backfill_run)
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
