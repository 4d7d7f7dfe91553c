"""What an ordered backfill clears on a date where not every task is to run, and how it judges that date."""

from backfills import never_rerun
from backfills.models import Backfill, BackfillRun
from backfills.planning.facts import ExistingRun
from backfills.progress import reruns
from backfills.progress.outcomes import UNSETTLED, Outcome, outcome_of_own
from backfills.records import FAILED, UNFINISHED, UPSTREAM_FAILED, EventRecord, Instance
from scheduler.airflow.api.client import Client
from scheduler.loops.clearing import Clear, Clearer, Unsafe, Wish


class TaskReruns:
    """It only reads Airflow, and saves nothing."""

    def __init__(self, backfill: Backfill, client: Client) -> None:
        self.backfill, self.client, self.definition = backfill, client, backfill.dag.definition
        self._clearer = Clearer(client, backfill.dag.name, in_steps=True)

    def first_clear(self, backfill_run: BackfillRun, run: ExistingRun) -> Clear:
        """The clear that releases a date. It has no call if every task that was to run is spared."""
        clear = self._clearer.work_out(run, self._wish(backfill_run))
        if clear.call is None and backfill_run.rerun.from_failed:
            raise Unsafe("No task of its run has failed that may run again. Retry it from the first task, or skip it.")
        if clear.call is None and not clear.spared:
            raise Unsafe("Its run has none of the chosen tasks, and this Airflow will not add them to it.")
        return clear

    def write_off(self, backfill_run: BackfillRun, run: ExistingRun) -> None:
        """Drops from what an ended run is owed the tasks that someone else has had run, or has marked since."""
        rerun = backfill_run.rerun
        if not rerun.owed or rerun.sending or run.state in UNFINISHED:
            return
        successes = self._clearer.successes_of(run, {task_id for task_id, _ in rerun.owed})
        done = reruns.already_done(successes, self._wish(backfill_run).marks)
        fresh = {each for each, end in successes.items() if end and run.queued_at and end > run.queued_at}
        spared = [each for each in rerun.owed if each not in fresh and any(reruns.is_among(n, [each]) for n in done)]
        owed = [
            each for each in rerun.owed if each not in spared and not any(reruns.is_among(n, [each]) for n in fresh)
        ]
        backfill_run.note_rerun(owed=owed, spared=[*rerun.spared, *spared])

    def due_next(self, backfill_run: BackfillRun, run: ExistingRun, outcome: Outcome) -> list[Instance]:
        """The owed tasks that may follow a step of ours which has ended so. After a failure or a stop, teardowns."""
        rerun = backfill_run.rerun
        if backfill_run.outcome not in UNSETTLED or run.queued_at != rerun.queued_at:
            return []
        if outcome == Outcome.FAILED or (rerun.is_stopped and run.state not in UNFINISHED):
            return [each for each in rerun.owed if self.definition.graph[each[0]].is_teardown]
        return rerun.owed if outcome == Outcome.SUCCESS else []

    def next_clear(self, backfill_run: BackfillRun, run: ExistingRun, due: list[Instance]) -> Clear:
        tasks, spared = self._clearer.tasks_of(run), backfill_run.rerun.spared
        return self._clearer.next_step(run, due, self._wish(backfill_run), tasks, spared)

    def outcome(self, backfill_run: BackfillRun, run: ExistingRun, mark: EventRecord | None = None) -> Outcome:
        """That of the tasks which have been sent to run. Airflow's colour also reflects those that were kept."""
        outcome, rerun = outcome_of_own(run, mark), backfill_run.rerun
        chosen, aside = rerun.chosen(self.backfill.task_ids), [*rerun.spared, *rerun.owed]
        # In a chain, other dates are built on this one, so a green run's hidden failure must hold them.
        goes_by_colour = chosen is None and not aside and not (self.backfill.chain_id and outcome == Outcome.SUCCESS)
        if outcome not in (Outcome.SUCCESS, Outcome.FAILED) or goes_by_colour:
            return outcome
        tasks, ours, has_kept_failure = self._clearer.tasks_of(run), [], False
        for task in tasks:
            is_chosen = chosen is None or task.task_id in chosen
            if is_chosen and not reruns.is_among((task.task_id, task.map_index), aside):
                ours.append(task)
            else:
                has_kept_failure |= task.state in (FAILED, UPSTREAM_FAILED)
        undone = reruns.undone(ours, run, self.definition.run_timeout_seconds, may_be_marked=not has_kept_failure)
        passed_over = chosen and reruns.skipped_for_nothing(
            tasks, {each.task_id for each in ours}, self.definition.graph
        )
        return Outcome.FAILED if undone or passed_over or not ours else Outcome.SUCCESS

    def _wish(self, backfill_run: BackfillRun) -> Wish:
        backfill, rerun = self.backfill, backfill_run.rerun
        return Wish(
            task_ids=rerun.chosen(backfill.task_ids),
            marks=never_rerun.marks(backfill.dag, backfill, rerun.overruled),
            run_on_latest=backfill.run_on_latest,
            from_failed=rerun.from_failed,
            start=rerun.owed if rerun.from_failed else (),
        )


def note_sending(backfill_run: BackfillRun, clear: Clear) -> None:
    """Notes a date's first clear. It owes all of its tasks until that is known to have landed."""
    if clear.tasks or backfill_run.stored_rerun:
        owed, sending = sorted({*clear.tasks, *clear.later}), sorted(clear.tasks)
        backfill_run.note_rerun(owed=owed, sending=sending, spared=sorted(clear.spared), is_refused=False)


def note_landing(backfill_run: BackfillRun, run: ExistingRun) -> None:
    rerun = backfill_run.rerun
    if rerun.sending and run.queued_at != backfill_run.queued_before:
        backfill_run.note_rerun(
            owed=[each for each in rerun.owed if each not in rerun.sending], sending=[], queued_at=run.queued_at
        )
