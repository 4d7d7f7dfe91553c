"""One look at an ordered backfill: take in commands, observe what is in flight, and release what may go."""

from collections.abc import Collection

from backfills.linking import inputs
from backfills.models import BackfillRun
from backfills.models.action import ActionKind, ActionState
from backfills.pacing import holds, sharing, stop_rules
from backfills.progress.outcomes import UNSETTLED, Outcome
from backfills.progress.past_waits import MAKING_ROOM
from backfills.records import FAILED, QUEUED, UNFINISHED
from scheduler.airflow.api.client import Client
from scheduler.loops.clearing import StillAtWork
from scheduler.loops.release import commands
from scheduler.loops.release.sender import Sender
from scheduler.loops.release.task_reruns import TaskReruns
from scheduler.loops.release.yielding import Yielding

MOST_RELEASES_PER_LOOK = 50


class Releaser(Sender):
    """Decides which date goes next, and when the backfill stops or ends."""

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
        self._between_steps = {}
        self.obey()
        self.tasks.backfill = self.backfill
        if backfill_run := self._being_sent():
            self._settle(backfill_run)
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
                stop = self.backfill.actions.filter(kind=ActionKind.STOP, state=ActionState.DONE).order_by("pk").last()
                self.client.api.person = (stop or self.backfill).created_by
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
            self._act_for(in_flight[0])
            self._take_in(running[-1], self.client.mark(self.dag_id, running[-1].run_id, QUEUED))
            self.sum_up()  # That replaces the wait, which is not to be acted on twice.

    def _complete(self) -> None:
        backfill = self.backfill
        if backfill.completed_at is None and not backfill.runs.filter(outcome__in=UNSETTLED).exists():
            backfill.completed_at, backfill.halt_reason = self._now(), ""
            self.lease.update(completed_at=backfill.completed_at, halt_reason="")
            self._note_change()
