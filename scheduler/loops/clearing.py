"""Works out the clear that runs some of a run's tasks again, and no other. Retries, repairs and releases all use it."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from backfills import wording
from backfills.errors import PlainError
from backfills.planning.facts import DagFacts, ExistingRun
from backfills.progress import reruns
from backfills.progress.reruns import Marks
from backfills.records import QUEUED, UNFINISHED, Instance, Successes, TaskRecord
from scheduler.airflow.api import calls, setups
from scheduler.airflow.api.calls import Call
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.tasks import Tasks

# A DAG's tasks are asked for again after this long, since one may have been added.
DAG_KEPT_SECONDS = 5


class Unsafe(PlainError):
    """Airflow would run a task that is to be left out."""


class StillAtWork(PlainError):
    """A task is running, and a clear would kill it."""


@dataclass(frozen=True)
class Wish:
    """What is to run again."""

    task_ids: Collection[str] | None = None
    """No task outside these may run. None allows all."""
    marks: Marks = field(default_factory=dict)
    run_on_latest: bool | None = None
    from_failed: bool = False
    start: Collection[Instance] = ()
    """Tasks to start from, with those that failed if `from_failed`. With neither, it is all of them."""
    try_id: str = ""
    """Names the one task of `start`, if that is a pass of a loop."""

    def allows(self, task_id: str) -> bool:
        return self.task_ids is None or task_id in self.task_ids


@dataclass(frozen=True)
class Clear:
    call: Call | None = None
    """None if there is nothing to clear."""
    tasks: Collection[Instance] = ()
    """What the call clears, unless that is the whole run."""
    later: Collection[Instance] = ()
    """To be cleared once those have ended."""
    spared: Collection[Instance] = ()
    """Left out, as marked "never re-run"."""

    @property
    def spared_ids(self) -> list[str]:
        return sorted({task_id for task_id, _ in self.spared})


class Clearer:
    """Asks Airflow how a run's tasks stand, and changes nothing."""

    def __init__(self, client: Client, dag_id: str, *, in_steps: bool = False) -> None:
        """With `in_steps`, a task that would start too early is left for a later clear."""
        self.client, self.dag_id, self.in_steps = client, dag_id, in_steps
        self._dag: tuple[float, DagFacts] | None = None

    @property
    def dag(self) -> DagFacts:
        if self._dag is None or time.monotonic() - self._dag[0] > DAG_KEPT_SECONDS:
            if (dag := self.client.dag(self.dag_id)) is None:
                raise PlainError(f"Airflow no longer has DAG {self.dag_id}.")
            dag = setups.with_setups(self.client, replace(dag, tasks=self.client.tasks(self.dag_id)))
            self._dag = time.monotonic(), dag
        return self._dag[1]

    def tasks_of(self, run: ExistingRun) -> Sequence[TaskRecord]:
        key = (self.dag_id, run.run_id)
        return Tasks(self.client).task_states([key]).get(key, ())

    def successes_of(self, run: ExistingRun, task_ids: Collection[str]) -> Successes:
        key = (self.dag_id, run.run_id)
        return Tasks(self.client).successes([key], task_ids).get(key, {})

    def work_out(self, run: ExistingRun, wish: Wish) -> Clear:
        """The clear for a wish. Raises Unsafe or StillAtWork if there is none that does only what is wished."""
        whole_run = Clear(calls.clear_call(self.dag_id, run.run_id, run_on_latest=wish.run_on_latest))
        is_from_the_top = not (wish.from_failed or wish.start)
        if is_from_the_top and wish.task_ids is None and not wish.marks:
            return whole_run
        tasks = self.tasks_of(run)
        done = reruns.already_done(self.successes_of(run, wish.marks), wish.marks)
        if is_from_the_top:
            call, found = None, {(each.task_id, each.map_index) for each in tasks if each.state != reruns.REMOVED}
        else:
            call, found = self._with_downstream(run, tasks, wish)
        allowed = {instance for instance in found if wish.allows(instance[0])}
        wanted, spared = allowed - done, reruns.whole_tasks(allowed & done, tasks)
        if is_from_the_top and wish.task_ids is None and not spared:
            return whole_run
        if wanted:
            clear = self.next_step(run, reruns.whole_tasks(wanted, tasks), wish, tasks, done)
            # Airflow's own idea of downstream is finer than ids and indexes can say, as within a loop.
            is_as_asked = call and wanted == found and not clear.later
            return replace(clear, call=self._sparing(call) if call and is_as_asked else clear.call, spared=spared)
        return replace(self._only_new(run, tasks, wish, done) if is_from_the_top else Clear(), spared=spared)

    def next_step(
        self,
        run: ExistingRun,
        owed: Collection[Instance],
        wish: Wish,
        tasks: Sequence[TaskRecord],
        done: Collection[Instance],
    ) -> Clear:
        """The clear of those among `owed` that can go now. None of `done` may run."""
        now, later = self._split(run, owed) if self.in_steps else (set(owed), set())
        self._require_safe(run, tasks, owed, wish, done)
        named = setups.to_name(self.dag, now)
        if reruns.is_pinned(run, wish.run_on_latest):
            named |= setups.of_older_version(self.client, self.dag, run.run_id, tasks, named)
        call = calls.clear_tasks_call(self.dag_id, run.run_id, named, run_on_latest=wish.run_on_latest)
        cleared = self._dry_run(run, call)
        # Setups and teardowns come along, and 3.0 takes every index of a mapped task.
        if extra := sorted({each[0] for each in cleared if _is_barred(each, wish, done)}):
            raise Unsafe(f"Airflow would clear {wording.names(extra)} too, which is to be left out.")
        going = cleared | reruns.unfinished(tasks)
        return Clear(self._sparing(call), now, later - going)

    def _split(self, run: ExistingRun, owed: Collection[Instance]) -> tuple[set[Instance], set[Instance]]:
        """What to clear now, and what would then start too early."""
        graph, left = self.dag.graph, set(owed)
        if early := graph.too_early({task_id for task_id, _ in left}):
            # The setups of the later tasks come along with those, so they need no step of their own.
            named = setups.to_name(self.dag, [(task_id, -1) for task_id in early])
            cleared = self._dry_run(run, calls.clear_tasks_call(self.dag_id, run.run_id, named))
            brought = {task_id for task_id, _ in cleared} - early
            left = {each for each in left if each[0] not in brought} or left
            early = graph.too_early({task_id for task_id, _ in left})
        later = {each for each in left if each[0] in early}
        return left - later, later

    def _with_downstream(
        self, run: ExistingRun, tasks: Sequence[TaskRecord], wish: Wish
    ) -> tuple[Call | None, set[Instance]]:
        """The call that clears where the wish starts and all that follows, if one does, and what that comes to."""
        start = set(wish.start)
        if wish.from_failed:
            ours = [task for task in tasks if wish.allows(task.task_id)]
            start |= reruns.undone(ours, run, self.dag.run_timeout_seconds)
        if not start:
            return None, set()
        call = calls.clear_tasks_call(
            self.dag_id, run.run_id, start, downstream=True, try_id=wish.try_id, run_on_latest=wish.run_on_latest
        )
        found = self._dry_run(run, call)
        # From one index of a mapped task, 3.2 leaves the setups out even so.
        forgotten = {task_id for task_id, _ in setups.to_name(self.dag, found) - found}
        added = {(task.task_id, task.map_index) for task in tasks if task.task_id in forgotten} - found
        return None if added else call, found | added

    def _only_new(self, run: ExistingRun, tasks: Sequence[TaskRecord], wish: Wish, done: Collection[Instance]) -> Clear:
        """For a run from before the chosen tasks were added to the DAG, which so has none to clear."""
        new = [(each, -1) for each in reruns.lacking(run, tasks, self.dag.tasks, wish.run_on_latest)]
        if not any(wish.allows(task_id) for task_id, _ in new):
            return Clear()
        self._require_safe(run, tasks, (), wish, done)
        if not run.bundle_version:
            return Clear(calls.mark_call(self.dag_id, run.run_id, QUEUED), new)
        can_move = wish.run_on_latest and self.dag.can_clear_only_new
        return Clear(calls.add_new_tasks_call(self.dag_id, run.run_id), new) if can_move else Clear()

    def _require_safe(
        self,
        run: ExistingRun,
        tasks: Sequence[TaskRecord],
        owed: Collection[Instance],
        wish: Wish,
        done: Collection[Instance],
    ) -> None:
        has_ended = run.state not in UNFINISHED
        at_work = ((task.task_id, task.map_index) for task in tasks if task.state in reruns.AT_WORK)
        if busy := sorted({each[0] for each in at_work if has_ended or reruns.is_among(each, owed)}):
            raise StillAtWork(f"Task {wording.names(busy)} is still at work in {run.run_id}. Waiting for it to end.")
        pending = reruns.unfinished(tasks) if has_ended else set()
        if stray := sorted({each[0] for each in pending if _is_barred(each, wish, done)}):
            raise Unsafe(
                f"Task {wording.names(stray)} is to be left out, but has no final state in {run.run_id}, so Airflow "
                "would run it. Mark it successful or skipped there first."
            )
        new = reruns.lacking(run, tasks, self.dag.tasks, wish.run_on_latest) if wish.task_ids is not None else ()
        if stray := [task_id for task_id in new if not wish.allows(task_id)]:
            raise Unsafe(
                f"Task {wording.names(stray)} has been added to the DAG since {run.run_id} ran. Airflow would add it "
                "to that run and run it, although it was not chosen."
            )
        if new and (early := sorted(self.dag.graph.too_early({*new, *(each for each, _ in owed)}).intersection(new))):
            raise Unsafe(reruns.starts_too_early(early, run.run_id))

    def _dry_run(self, run: ExistingRun, call: Call) -> set[Instance]:
        cleared = self.client.cleared_by(call)
        ours = cleared.pop((self.dag_id, run.run_id), set())
        if others := sorted({dag_id for dag_id, _ in cleared}):
            raise Unsafe(f"Airflow would also clear other runs, of {wording.names(others)}. Clear the tasks there.")
        return ours

    def _sparing(self, call: Call) -> Call:
        return calls.sparing_running_tasks(call) if self.dag.can_spare_running_tasks else call


def _is_barred(instance: Instance, wish: Wish, done: Collection[Instance]) -> bool:
    return reruns.is_among(instance, done) or not wish.allows(instance[0])
