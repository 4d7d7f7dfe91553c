"""Shows a repair's calls before a person confirms them. The code that makes each call also builds it here."""

from collections.abc import Iterator
from dataclasses import replace

from backfills import actions, admission, never_rerun, repairs, wording
from backfills.detectors.facts import BlockedFacts, MismatchFacts, UndoneFacts
from backfills.detectors.fault import Kind
from backfills.errors import PlainError
from backfills.models import Finding
from backfills.models.action_json import RerunOptions
from backfills.records import FAILED, QUEUED
from backfills.repairs import MOST_CALLS_SHOWN, Repair
from backfills.storage.bulk import Among
from scheduler.airflow.api import calls as airflow_calls
from scheduler.airflow.api import client
from scheduler.loops.act import hidden_failures, retry

MOST_TASKS_NAMED = 20


def preview(finding: Finding, options: RerunOptions | None = None) -> Repair:
    """Returns the calls that a repair would make, or why there is none. It asks nothing of Airflow."""
    if reason := repairs.full_refusal(finding):
        return Repair(refusal=reason)
    try:
        options = RerunOptions.from_stored(actions.stored_options(finding.dag, options))
    except PlainError as error:
        return Repair(refusal=str(error))
    repair = _PREVIEWS[Kind(finding.kind)](finding, options)
    repair = replace(repair, notes=[*repair.notes, *_left_out(finding, options)])
    if note := admission.idle_note(finding.dag):
        repair = replace(repair, notes=[note, *repair.notes])
    if (more := len(repair.calls) - MOST_CALLS_SHOWN) > 0:
        half = MOST_CALLS_SHOWN // 2
        return replace(repair, calls=[*repair.calls[:half], f"… {more:,} more like these …", *repair.calls[-half:]])
    return repair


def _left_out(finding: Finding, options: RerunOptions) -> Iterator[str]:
    if finding.kind == Kind.BLOCKED:
        return
    if finding.backfill and finding.backfill.task_ids:
        yield f"The calls are narrowed to the backfill's own tasks: {wording.names(finding.backfill.task_ids)}."
    if marked := wording.names(list(never_rerun.marks(finding.dag, overruled=options.overruled))):
        how = "it stops and asks first" if finding.kind == Kind.STRANDED_RUNS else "the calls are narrowed to spare it"
        yield f"Task {marked} is marked “never re-run”. Where it had succeeded, {how}."


def _stranded(finding: Finding, options: RerunOptions) -> Repair:
    backfill, dag, runs = finding.backfill, finding.dag, repairs.stranded_runs(finding)
    assert backfill is not None
    calls = [airflow_calls.mark_call(dag.name, run.run_id, FAILED) for run in runs.values()]
    for ends in wording.stretches(runs):
        first, last = sorted(dag.tick_of(runs[ordinal].logical_date) for ordinal in ends)
        calls.append(client.create_backfill_call(retry.stretch_order(backfill, first, last, options.run_on_latest)))
    notes = [
        f"The runs of {backfill.dates_of(runs)} are marked failed, then re-run with the same conf.",
        "No other date is touched.",
        "Each unbroken stretch gets a backfill of its own, in turn, and its first date skips depends_on_past.",
    ]
    return Repair(calls=[str(call) for call in calls], notes=notes)


def _lost_task(finding: Finding, options: RerunOptions) -> Repair:
    facts = MismatchFacts.from_stored(finding.facts)
    try_id = "the id of its latest try in that pass of the loop" if facts.region else ""
    task, on_latest = (facts.task_id, facts.map_index), options.run_on_latest
    call = airflow_calls.clear_tasks_call(
        finding.dag.name, facts.run_id, [task], downstream=True, try_id=try_id, run_on_latest=on_latest
    )
    note = f"Task {facts.task_id} and all that is downstream of it run again, in that one run."
    return Repair(calls=[str(call)], notes=[note])


def _out_of_order(finding: Finding, options: RerunOptions) -> Repair:
    assert finding.backfill is not None
    dag, backfill_runs = finding.dag, repairs.runs_to_reorder(finding)
    dates = list(backfill_runs.values_list("logical_date", flat=True))
    runs = dag.runs.filter(logical_date__in=backfill_runs.values("logical_date"), removed_at=None)
    run_ids = dict(runs.values_list("logical_date", "run_id"))
    # A trigger's body names the ordered backfill, which does not exist yet.
    trigger = airflow_calls.trigger_call(dag.name, None)
    calls = [
        str(airflow_calls.clear_call(dag.name, run_ids[date], run_on_latest=options.run_on_latest))
        if date in run_ids
        else f"{trigger} for {date}"
        for date in dates
    ]
    first = finding.backfill.dates_of([repairs.first_bypassed(finding)])
    notes = [
        f"An ordered backfill re-runs {wording.count(len(dates), 'date')}, from {first} on, with the same cap.",
        "Each call is made only once the run before has started. Successful runs are overwritten.",
    ]
    return Repair(calls=calls, notes=notes)


def _hidden_failure(finding: Finding, options: RerunOptions) -> Repair:
    backfill, failed = finding.backfill, repairs.hidden_failures(finding)
    assert backfill is not None
    run_ids = dict(backfill.runs.filter(Among("ordinal", failed)).values_list("ordinal", "dag_run__run_id"))
    on_latest = hidden_failures.runs_on_latest(backfill, options)
    calls = [
        airflow_calls.clear_tasks_call(
            finding.dag.name, run_ids[ordinal], tasks, downstream=True, run_on_latest=on_latest
        )
        for ordinal, tasks in failed.items()
    ]
    graph, task_ids = finding.dag.definition.graph, UndoneFacts.from_stored(finding.facts).task_ids
    notes = [f"On {backfill.dates_of(failed)}, the failed tasks and all that is downstream of them run again."]
    if on_latest and finding.dag.bundle_version:
        notes.append("They run on the DAG's latest version.")
    if later := graph.in_order(graph.descendants(task_ids) - set(task_ids)):
        notes.append(f"Downstream of {wording.names(task_ids)}: {wording.names(later, MOST_TASKS_NAMED)}.")
    notes.append(
        "Upstream tasks do not run again. If a later task has removed what they made, backfill the dates instead."
    )
    return Repair(calls=[str(call) for call in calls], notes=notes)


def _deadlock(finding: Finding, options: RerunOptions) -> Repair:
    backfill, ordinals = finding.backfill, BlockedFacts.from_stored(finding.facts).ordinals
    assert backfill is not None
    first, holder = (backfill.dates_of([ordinal]) for ordinal in (min(ordinals), max(ordinals)))
    run_id = backfill.runs.values_list("dag_run__run_id", flat=True).get(ordinal=max(ordinals))
    note = f"{holder} goes back into the queue, so that {first} takes its place. None of its tasks is changed."
    return Repair(calls=[str(airflow_calls.mark_call(finding.dag.name, run_id, QUEUED))], notes=[note])


_PREVIEWS = {
    Kind.STRANDED_RUNS: _stranded,
    Kind.STATE_MISMATCH: _lost_task,
    Kind.OUT_OF_ORDER: _out_of_order,
    Kind.HIDDEN_FAILURE: _hidden_failure,
    Kind.BLOCKED: _deadlock,
}
