"""Warnings on what is known beforehand to keep a DAG's tasks from doing their work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from backfills import wording
from backfills.planning.checks import Proposal
from backfills.planning.facts import PlanIssue
from backfills.planning.request import Mode
from backfills.planning.task_graph import TaskGraph
from backfills.progress.wait_evidence import Pool


def warnings(proposal: Proposal, pools: Mapping[str, Pool] | None) -> Iterator[PlanIssue]:
    """`pools` is None if they may not be read."""
    yield from _pools(proposal, pools) if pools is not None else ()
    yield from _latest_only(proposal)
    dag, at_once = proposal.dag, len(proposal.dates_to_run)
    if 0 < dag.most_failed_runs <= at_once:
        text = (
            f"If the DAG's last {wording.count(dag.most_failed_runs, 'run')} by date have all failed, Airflow pauses "
            "it, with its schedule and this backfill: that is its max_consecutive_failed_dag_runs."
        )
        yield PlanIssue("pauses_after_failures", "dag", text)


def _pools(proposal: Proposal, pools: Mapping[str, Pool]) -> Iterator[PlanIssue]:
    users = defaultdict(list)
    for task in proposal.dag.tasks:
        users[task.pool].append(task)
    for name, tasks in sorted(users.items()):
        widest = max(tasks, key=lambda task: task.pool_slots)
        needs = wording.count(widest.pool_slots, "slot")
        if name not in pools:
            text = (
                f"Pool {name} does not exist, so task {wording.names([task.task_id for task in tasks])} would wait for "
                f"ever. Create it in Airflow, with at least {needs}."
            )
            yield PlanIssue("pool_missing", "dag", text)
        elif pools[name].is_smaller_than(widest.pool_slots):
            text = (
                f"Task {widest.task_id} needs {needs} of pool {name}, which has {pools[name].slots} in all, "
                f"so it would wait for ever. Give the pool at least {needs}."
            )
            yield PlanIssue("pool_too_small", "dag", text)


def _latest_only(proposal: Proposal) -> Iterator[PlanIssue]:
    """LatestOnlyOperator lets manual runs through. A run that an ordered backfill clears keeps the type that it had."""
    tasks, is_native = proposal.dag.tasks, proposal.request.mode == Mode.NATIVE
    graph, gates = TaskGraph(task.shape for task in tasks), [task.task_id for task in tasks if task.is_latest_only]
    manual = {run.run_id for run in proposal.existing if run.run_type == "manual"} if gates else set()
    kept = [run.period.date for run in proposal.reruns() if run.existing_run_id not in manual] if gates else []
    if not (guarded := graph.in_order(graph.descendants(gates))) or not (is_native or kept):
        return
    skips = f"LatestOnlyOperator {wording.names(gates)} will skip {wording.names(guarded)}"
    if is_native:
        text = f"{skips} on every date but the latest, and the runs will be green all the same."
        way_out = " An ordered backfill would run them." if proposal.can_be_ordered and not kept else ""
        yield PlanIssue("latest_only_skips", "mode", text + way_out)
    else:
        text = f"{skips} on {proposal.describe(kept)}, whose runs exist and are not manual. Delete those runs first."
        yield PlanIssue("latest_only_skips", "reprocess", text)
