"""Blockers and warnings on which tasks run: those of a task selection, and of tasks marked "never re-run"."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from backfills import wording
from backfills.planning import selection
from backfills.planning.checks import Proposal
from backfills.planning.facts import DagFacts, ExistingRun, PlanIssue, Step
from backfills.planning.request import Mode, Request
from backfills.planning.selection import ChosenTasks, Role
from backfills.progress import reruns
from backfills.records import SKIPPED, SUCCESS, UNFINISHED, Successes, TaskRecord

EMPTY_RUNS_PER_PAUSE = 50
# The trigger rules under which a task runs although a parent was skipped. The second kind needs another that ran.
_BEARS_SKIPS = ("all_done", "always", "none_failed")
_BEARS_SOME_SKIPS = (
    *("none_failed_min_one_success", "all_done_min_one_success"),
    *("one_success", "one_done", "all_done_setup_success"),
)


@dataclass(frozen=True)
class TaskEvidence:
    """How the tasks of a proposal's runs stand. Of a large one, only some runs are examined."""

    proposal: Proposal
    roles: Mapping[str, Role]
    """Empty if it has no selection."""
    marks: Mapping[str, str]
    """The reason of each task that is marked "never re-run" and would run, overruled or not."""
    examined: Sequence[ExistingRun] = ()
    tasks: Mapping[str, Sequence[TaskRecord]] = field(default_factory=dict)
    """By run id. It may have other runs of the DAG too, for their times."""
    successes: Mapping[str, Successes] = field(default_factory=dict)
    unasked_clears: str = ""
    """What a trial has shown Airflow to clear besides, if anything."""

    @cached_property
    def to_run(self) -> list[str]:
        graph = self.proposal.dag.graph
        return [each for each in graph.in_order(graph.shapes) if not self.roles or self.roles[each].runs]

    @cached_property
    def had_succeeded(self) -> dict[str, list[datetime]]:
        """For each marked task, the dates on which it had."""
        return self.dates_by_task(lambda run: {task_id for task_id, _ in self.successes.get(run.run_id, ())})

    @cached_property
    def spared(self) -> dict[str, list[datetime]]:
        overruled = self.proposal.request.overruled
        return {task_id: dates for task_id, dates in self.had_succeeded.items() if task_id not in overruled}

    @cached_property
    def always_spared(self) -> list[str]:
        return [task_id for task_id, dates in self.spared.items() if len(dates) == len(self.proposal.dates_to_run)]

    @cached_property
    def dates_without_a_run(self) -> list[datetime]:
        """Those that need an empty one."""
        runs = self.proposal.runs if self.roles and not self.proposal.request.is_member else ()
        return [run.period.date for run in runs if run.step == Step.CREATE]

    def dates_by_task(self, tasks_in: Callable[[ExistingRun], Iterable[str]]) -> dict[str, list[datetime]]:
        found = defaultdict(list)
        for run in self.examined:
            for task_id in tasks_in(run):
                found[task_id].append(run.logical_date or run.partition_date or self.proposal.now)
        return {task_id: found[task_id] for task_id in self.proposal.dag.graph.in_order(found)}

    def of(self, run: ExistingRun) -> Sequence[TaskRecord]:
        return self.tasks.get(run.run_id, ())

    def tell(self, dates_by_task: Mapping[str, Collection[datetime]]) -> tuple[str, str]:
        """The tasks, and all their dates, as a sentence names them."""
        return wording.names(list(dates_by_task)), self.proposal.describe(list(set().union(*dates_by_task.values())))

    @property
    def chosen(self) -> ChosenTasks:
        spared = {task_id: len(dates) for task_id, dates in self.spared.items()}
        following = self.proposal.dag.graph.descendants(
            {each for each, role in self.roles.items() if role == Role.CHOSEN}
        )
        return ChosenTasks(
            roles=list(self.roles.items()),
            spared=spared,
            always_spared=self.always_spared,
            left_behind=[each for each, role in self.roles.items() if role == Role.KEPT and each in following],
        )


def name_blockers(request: Request, dag: DagFacts, marked: Collection[str]) -> Iterator[PlanIssue]:
    """What is wrong with the names in a request, whatever its dates."""
    graph, chosen = dag.graph, request.selection
    is_known = True
    for name_field, names in (("tasks", chosen.tasks), ("except_tasks", chosen.exceptions)):
        for name in (each for each in names if not selection.matching(graph, [each])):
            is_known, near = False, selection.near_names(graph, name)[:1]
            mended = " ".join(near[0] if each == name else each for each in names) if near else ""
            offer, label = ({name_field: mended}, f"Use {near[0]}") if near else (None, "")
            yield PlanIssue("unknown_task", name_field, selection.unknown(graph, dag.dag_id, name), offer, label=label)
    if is_known and chosen.is_partial and not any(role.runs for role in chosen.roles(graph).values()):
        yield PlanIssue("no_tasks", "except_tasks", "Every chosen task is also left out, so nothing would run.")
    if request.reprocess != "none" and (lost := [task_id for task_id in marked if task_id not in graph.shapes]):
        text = (
            f"{wording.names(lost)} is marked “never re-run”, but {dag.dag_id} has no such task, so the mark protects "
            "nothing. On the DAG's page, mark the task that was meant, and take this mark away."
        )
        yield PlanIssue("lost_mark", "dag", text)
    if unmarked := [task_id for task_id in request.overruled if task_id not in marked]:
        text = selection.not_marked(dag.dag_id, unmarked)
        yield PlanIssue("not_marked", "overrule_never_rerun", text, {"overrule_never_rerun": ""}, label="Drop that")


def blockers(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    if evidence.proposal.request.mode == Mode.NATIVE:
        yield from _native_blockers(evidence)
        return
    if evidence.unasked_clears:
        yield PlanIssue("clears_more", "tasks", evidence.unasked_clears)
    yield from _left_out_would_run(evidence)
    yield from _new_tasks_cannot_run(evidence)
    yield from _no_safe_empty_run(evidence)
    if evidence.spared and evidence.always_spared == evidence.to_run:
        text = (
            f"Nothing is left to run: {wording.names(evidence.to_run)} is marked “never re-run”, and has succeeded on "
            "every date. Overrule that to run it again."
        )
        yield PlanIssue("nothing_to_run", "overrule_never_rerun", text)


def _native_blockers(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    proposal = evidence.proposal
    heeded = [task_id for task_id in evidence.marks if task_id not in proposal.request.overruled]
    if evidence.spared:
        which, dates = evidence.tell(evidence.spared)
        fact = f"Task {which} is marked “never re-run”, and has succeeded on {dates}."
    elif heeded and len(evidence.examined) < len(proposal.reruns()):
        fact = f"Task {wording.names(heeded)} is marked “never re-run”, and too many runs are re-run to look at each."
    else:
        return
    way_out = "An ordered one leaves it out there. Or overrule" if proposal.can_be_ordered else "To go on, overrule"
    text = f"{fact} A native backfill would run it again. {way_out} the mark."
    yield PlanIssue("reruns_marked_task", "mode", text, {"mode": "ordered"} if proposal.can_be_ordered else None)


def _left_out_would_run(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    request, dag, to_run = evidence.proposal.request, evidence.proposal.dag, set(evidence.to_run)

    def pending(run: ExistingRun) -> set[str]:
        if run.state in UNFINISHED:
            return set()  # It is cleared only once it has ended.
        done = {each for each, _ in evidence.successes.get(run.run_id, ()) if each not in request.overruled}
        return {each for each, _ in reruns.unfinished(evidence.of(run)) if each in done or each not in to_run}

    if stray := evidence.dates_by_task(pending):
        which, dates = evidence.tell(stray)
        text = (
            f"Task {which} is to be left out, but has no final state on {dates}, so Airflow would run it. "
            "Mark it successful or skipped there first."
        )
        yield PlanIssue("left_out_would_run", "tasks", text)
    if stray := evidence.dates_by_task(
        lambda run: set(reruns.lacking(run, evidence.of(run), dag.tasks, request.run_on_latest)) - to_run
    ):
        which, dates = evidence.tell(stray)
        can_pin = dag.can_run_on_latest and all(run.bundle_version for run in evidence.examined)
        text = (
            f"Task {which} is newer than the runs of {dates}. Airflow would add it to them and run it, although it is "
            f"not chosen. Choose it too, {'keep the runs on their own version, ' * can_pin}or leave those dates out."
        )
        offer = {"run_on_latest": "no"} if can_pin else None
        yield PlanIssue("new_task_would_run", "tasks", text, offer, label="Keep their own version")


def _new_tasks_cannot_run(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    request, dag, to_run = evidence.proposal.request, evidence.proposal.dag, set(evidence.to_run)
    early = dag.graph.too_early(to_run) if evidence.roles else set()
    if found := evidence.dates_by_task(
        lambda run: early.intersection(reruns.lacking(run, evidence.of(run), dag.tasks, request.run_on_latest))
    ):
        text = reruns.starts_too_early(list(found), f"the runs of {evidence.tell(found)[1]}")
        yield PlanIssue("new_task_starts_early", "tasks", text)
    if not (request.run_on_latest and dag.can_clear_only_new) and (
        found := evidence.dates_by_task(
            lambda run: to_run if run.bundle_version and to_run.isdisjoint(t.task_id for t in evidence.of(run)) else ()
        )
    ):
        which, dates = evidence.tell(found)
        way_out = "Run them on the latest." if dag.can_clear_only_new else "Choose a task that they have as well."
        text = f"Task {which} is absent from the runs of {dates}, which stay on their own version. {way_out}"
        offer = {"run_on_latest": "yes"} if dag.can_clear_only_new else None
        yield PlanIssue("all_absent", "tasks", text, offer, label="Use the latest version")


def _no_safe_empty_run(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    proposal, dag, to_run = evidence.proposal, evidence.proposal.dag, set(evidence.to_run)
    # Such as the empty runs of an earlier plan, or those that a person marked.
    never_ran = [
        run.logical_date
        for run in evidence.examined
        if run.logical_date and {(task.state, task.try_number) for task in evidence.of(run)} == {(SKIPPED, 0)}
    ]
    if not (evidence.roles and (dates := [*evidence.dates_without_a_run, *never_ran])):
        return
    fact = f"No task has ever run on {proposal.describe(dates)}"
    rules = {task.task_id: task.trigger_rule for task in dag.tasks}
    for task_id in evidence.to_run:
        parents, rule = dag.graph.parents(task_id), rules.get(task_id, "")
        skipped = dag.graph.in_order(parents - to_run)
        if skipped and not (rule in _BEARS_SKIPS or (rule in _BEARS_SOME_SKIPS and parents & to_run)):
            text = (
                f"{fact}. There, {wording.names(skipped)} can be left out only as skipped, and with its trigger "
                f"rule, {rule}, {task_id} would then be skipped too. Let {wording.names(skipped)} run as well, or "
                "leave those dates out."
            )
            yield PlanIssue("skip_would_spread", "tasks", text)
            return
    if dag.is_draining and evidence.dates_without_a_run:
        text = f"{fact}. Making a run with only some tasks takes pausing the DAG, which would end its draining."
        yield PlanIssue("dag_draining", "dag", text)


def warnings(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    proposal = evidence.proposal
    for task_id, dates in evidence.had_succeeded.items():
        fact = f"Task {task_id} is marked “never re-run” ({evidence.marks[task_id]})"
        if task_id in proposal.request.overruled:
            text = f"{fact}, and you overrule that: it runs again on {proposal.describe(dates)}. This is recorded."
            yield PlanIssue("overrules_never_rerun", "overrule_never_rerun", text)
        else:
            rest = " It runs on the other dates." * (len(dates) < len(proposal.dates_to_run))
            text = f"{fact}, so it is left out where it has succeeded: on {proposal.describe(dates)}.{rest}"
            yield PlanIssue("never_rerun", "tasks", text)
    if proposal.request.mode == Mode.ORDERED:
        yield from _around_kept_tasks(evidence)
    if evidence.roles:
        yield from _doubtful_inputs(evidence)
        yield from _absent(evidence)
    if evidence.dates_without_a_run:
        text = (
            f"There is no run on {proposal.describe(evidence.dates_without_a_run)}. The launch gives each an empty "
            f"one, which shows as failed in Airflow until its turn comes. DAG {proposal.dag.dag_id} is paused "
            f"meanwhile, for some seconds{f' per {EMPTY_RUNS_PER_PAUSE} dates' * _is_long(evidence)}."
        )
        yield PlanIssue("makes_empty_runs", proposal.range_field, text)
    if (evidence.roles or evidence.marks) and len(evidence.examined) < len(proposal.reruns()):
        text = (
            f"What is said here of tasks rests on {len(evidence.examined):,} of the {len(proposal.reruns()):,} runs. "
            "Each is checked again before it is cleared."
        )
        yield PlanIssue("partly_examined", proposal.range_field, text)


def _is_long(evidence: TaskEvidence) -> bool:
    return len(evidence.dates_without_a_run) > EMPTY_RUNS_PER_PAUSE


def _around_kept_tasks(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    """What follows from a kept task that lies between two which run."""
    dag, to_run = evidence.proposal.dag, set(evidence.to_run) - evidence.spared.keys()
    graph, setups = dag.graph, {each for each in to_run if dag.graph[each].is_setup}
    teardowns = {each for each in to_run if graph[each].is_teardown and graph.parents(each) & setups}
    if later := graph.in_order(graph.too_early(to_run - setups - teardowns)):
        again = f" Airflow runs {wording.names(graph.in_order(setups | teardowns))} with each step." * bool(setups)
        text = (
            f"Task {wording.names(later)} follows a kept task, and would start at once. So each date is cleared in "
            f"steps, and Airflow ends its run after each.{again}"
        )
        yield PlanIssue("cleared_in_steps", "tasks", text)
    if not dag.holds_teardowns and (early := graph.in_order(graph.too_early(to_run) & teardowns)):
        text = (
            f"Teardown {wording.names(early)} will not wait for the chosen tasks: before 3.2, Airflow looks only at "
            "the kept task just before it. Choose the tasks in between too."
        )
        yield PlanIssue("starts_early", "tasks", text)


def _doubtful_inputs(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    graph, to_run = evidence.proposal.dag.graph, set(evidence.to_run)
    inputs = set().union(*(graph.parents(each) for each in to_run if not graph[each].is_teardown)) - to_run

    def lacking(run: ExistingRun) -> set[str]:
        states = [(task.task_id, task.state) for task in evidence.of(run) if task.task_id in inputs]
        # Of a mapped task, some instances may have had nothing to do.
        succeeded = {task_id for task_id, state in states if state == SUCCESS}
        failed = {task_id for task_id, state in states if state not in (SUCCESS, SKIPPED, reruns.REMOVED)}
        return inputs - (succeeded - failed)

    found = evidence.dates_by_task(lacking)
    for task_id in graph.in_order(inputs) if evidence.dates_without_a_run else ():
        found[task_id] = [*found.get(task_id, ()), *evidence.dates_without_a_run]
    if found:
        which, dates = evidence.tell(found)
        text = (
            f"Upstream task {which} has not succeeded on {dates}, and is not chosen. What follows it will not run "
            "there, or will run without its output."
        )
        yield PlanIssue("upstream_not_succeeded", "tasks", text)


def _absent(evidence: TaskEvidence) -> Iterator[PlanIssue]:
    request, dag = evidence.proposal.request, evidence.proposal.dag

    def absent(run: ExistingRun) -> set[str]:
        return set(evidence.to_run) - {task.task_id for task in evidence.of(run) if task.state != reruns.REMOVED}

    if found := evidence.dates_by_task(absent):
        which, dates = evidence.tell(found)
        is_added = request.run_on_latest or not (dag.can_run_on_latest and dag.bundle_version)
        fate = "Airflow adds it to them, and it runs" if is_added else "On their own version it does not run there"
        offer = None if is_added else {"run_on_latest": "yes"}
        text = f"Task {which} is absent from the runs of {dates}, which are older than it. {fate}."
        yield PlanIssue("task_absent", "tasks", text, offer, label="Use the latest version")
