"""One true sentence on what an unfinished backfill is waiting for, with the remedy."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from backfills import wording
from backfills.progress.halt import Halt
from backfills.progress.status import MOVING, Status
from backfills.progress.wait_evidence import RunAtWork, WaitEvidence
from backfills.records import FAILED, QUEUED, RUNNING

# Airflow's own default for calling a scheduler or triggerer unhealthy.
HEARTBEAT_ALLOWANCE = timedelta(seconds=30)
# A working scheduler starts a run, and looks at each running one, well within this.
HANDOVER_ALLOWANCE = timedelta(seconds=20)
# The scheduler takes 20 runs a loop by default, ordinary ones first (apache/airflow#58554).
SCHEDULER_BATCH = 20


class Wait(NamedTuple):
    """What a backfill is waiting for: a code, a sentence and the remedy."""

    cause: str
    sentence: str
    remedy: str = ""
    is_blocked: bool = True
    """False where it goes on by itself, so that an end time still means something."""


def why(standing: WaitEvidence, now: datetime) -> Wait:
    """Returns the first cause that explains what a backfill is waiting for."""
    # Runs of which we have old news may have moved on, so they are not called blocked.
    of_runs = (wait for wait in _runs(standing, now) if not (wait.is_blocked and standing.is_behind))
    causes = (*_own_state(standing), *_dag_and_scheduler(standing, now), *of_runs)
    return causes[0] if causes else _no_cause(standing, now)


def _own_state(evidence: WaitEvidence) -> Iterator[Wait]:
    if evidence.status == Status.READING:
        yield Wait("reading", "Its runs are still being read from Airflow.", is_blocked=False)
    if evidence.status == Status.CREATING:
        yield Wait("creating", "Airflow is still creating its runs.", "Do not cancel it yet.", is_blocked=False)
    if evidence.status == Status.STRANDED:
        how = "while paused" if evidence.is_paused else f"with a cap of {evidence.cap}"
        sentence = f"It was closed {how}, so Airflow will never start its queued runs."
        yield Wait("stranded", sentence, "Use the repair on its finding.")
    if evidence.halt_reason:
        yield Wait("stopped", f"{Halt.from_stored(evidence.halt_reason).summary}.", "Retry, skip or cancel.")
    if evidence.release_error and evidence.status == Status.CANCELLING:
        sentence = f"It is cancelled, but its last runs cannot be followed to their end. {evidence.release_error}"
        yield Wait("cannot_release", sentence, "Check the connection.")
    if evidence.release_error:
        yield Wait("cannot_release", f"Its runs cannot be released. {evidence.release_error}", "Check the connection.")
    if evidence.is_paused and evidence.not_started:
        yield Wait("backfill_paused", "The backfill is paused.", "Resume it.")
    if evidence.cap < 1 and evidence.not_started:
        sentence = f"Its max active runs is {evidence.cap}, so no run can start."
        yield Wait("cap_of_zero", sentence, "Cancel it, then retry its runs.")


def _dag_and_scheduler(evidence: WaitEvidence, now: datetime) -> Iterator[Wait]:
    if evidence.import_error is not None:
        sentence = f"The DAG's file fails to import{f': {evidence.import_error}' if evidence.import_error else ''}."
        yield Wait("import_error", sentence, "Fix the file. The backfill goes on once Airflow has parsed it.")
    if evidence.dag_is_stale:
        sentence = "The DAG is stale: Airflow no longer finds it in any file."
        yield Wait("dag_stale", sentence, "Restore the DAG's file, or cancel the backfill.")
    if evidence.dag_is_paused:
        yield Wait("dag_paused", "The DAG is paused.", "Unpause it in Airflow.")
    if silence := _silence(evidence, "scheduler", now):
        yield Wait("no_scheduler", f"No scheduler {silence}.", "Start or restart Airflow's scheduler.")


def _silence(evidence: WaitEvidence, component: str, now: datetime) -> str:
    heartbeats = evidence.machinery.heartbeats
    if heartbeats is None:
        return ""
    if component not in heartbeats:
        return "is running"
    last = heartbeats[component]
    return f"has sent a heartbeat since {wording.moment(last)}" if now - last > HEARTBEAT_ALLOWANCE else ""


def _runs(evidence: WaitEvidence, now: datetime) -> Iterator[Wait]:
    running, health = evidence.running, evidence.machinery
    waits = [_run_wait(run, evidence, now) for run in running]
    yield from sorted((wait for wait in waits if wait and wait.is_blocked), key=lambda wait: wait.cause != "deadlock")

    ordinary = "Airflow serves ordinary runs first"
    remedy = "Wait for them, or raise the scheduler's max_dagruns_per_loop_to_schedule."
    is_ignored = bool(running) and all(now - run.examined_at > HANDOVER_ALLOWANCE for run in running)
    has_room = evidence.not_started and len(running) < evidence.cap
    if not evidence.is_ordered and is_ignored and health.ordinary_being_served >= SCHEDULER_BATCH / 2:
        sentence = f"{ordinary}, and {health.ordinary_being_served:,} are running: it does not get to this backfill."
        yield Wait("behind_ordinary_runs", sentence, remedy)
    if not evidence.is_ordered and has_room and (health.ordinary_queued or 0) >= SCHEDULER_BATCH:
        yield Wait("behind_ordinary_runs", f"{ordinary}, and {health.ordinary_queued:,} are queued.", remedy)
    if has_room and evidence.dag_limit_held_by:
        others = wording.count(evidence.dag_limit_held_by, "other run")
        yield Wait(
            "dag_limit", f"The DAG's own max_active_runs is taken up by {others}.", "Wait for them to end.", False
        )

    if waits and all(waits):
        yield from filter(None, waits)
    names = evidence.dates.briefly(run.ordinal for run in running)
    verb = "is" if len(running) == 1 else "are"
    if running and not evidence.not_started:
        yield Wait("finishing", f"Nothing is left to start; {names} {verb} running.", is_blocked=False)
    elif running and not has_room:
        remedy = "To go faster, raise the cap." if evidence.is_ordered else ""
        yield Wait("at_cap", f"It is at its cap of {evidence.cap}: {names} {verb} running.", remedy, False)


def _run_wait(run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Wait | None:
    """What holds one running run up, if it is not simply at work."""
    pools, date = evidence.machinery.pools or {}, evidence.dates.briefly([run.ordinal])
    for task in run.tasks:
        if task.state == "deferred" and (silence := _silence(evidence, "triggerer", now)):
            sentence = f"Task {task.task_id} of {date} is deferred, and no triggerer {silence}."
            return Wait("no_triggerer", sentence, "Start or restart Airflow's triggerer.")
        pool = pools.get(task.pool)
        if task.state == "scheduled" and pool and 0 <= pool.slots < pool.taken + task.pool_slots:
            sentence = (
                f"Pool {task.pool} is full ({pool.taken} of {wording.count(pool.slots, 'slot')} taken), "
                f"and task {task.task_id} of {date} waits for it."
            )
            return Wait("pool_full", sentence, f"Give pool {task.pool} more slots.", is_blocked=pool.taken == 0)
    if any(task.state in (RUNNING, QUEUED, "scheduled") and not task.is_sensor for task in run.tasks):
        return None
    for task in run.tasks:
        subject = f"Task {task.task_id} of {date}"
        if task.state == "up_for_retry":
            sentence = f"{subject} failed on try {task.try_number}, and waits for its retry."
            return Wait("retry", sentence, "Its log says why it failed.", is_blocked=False)
        if task.state == "up_for_reschedule" or (task.is_sensor and task.state == RUNNING):
            return Wait("sensor", f"{subject} is a sensor, and is still waiting.", "Check what it waits for.", False)
        if task.state == "deferred":
            return Wait(
                "deferred", f"{subject} is deferred, and waits for its trigger.", "Check what it waits for.", False
            )
    return _behind_predecessor(run, evidence)


def _behind_predecessor(run: RunAtWork, evidence: WaitEvidence) -> Wait | None:
    before = run.predecessor
    if before is None:
        return None
    date = evidence.dates.briefly([run.ordinal])
    name = f"run {before.run_id}" if before.ordinal is None else evidence.dates.briefly([before.ordinal])
    waits = f"Task {before.task_id} of {date} has depends_on_past, and waits for {name}"
    is_full = len(evidence.running) >= evidence.cap and all(each.predecessor for each in evidence.running)
    if before.run_state == QUEUED and before.ordinal is not None and is_full:
        room = "the only place" if evidence.cap == 1 else "a place"
        sentence = f"Deadlock: {waits[0].lower()}{waits[1:]}, which cannot start while {date} holds {room}."
        return Wait("deadlock", sentence, f"In Airflow, mark the run of {date} queued.")
    if before.run_state in (QUEUED, RUNNING) and before.task_state not in (FAILED, "upstream_failed"):
        return Wait("depends_on_past", f"{waits}, which is {before.run_state}.", is_blocked=False)
    state = before.task_state.replace("_", " ") or "never ran"
    return Wait("depends_on_past", f"{waits}, where it {state}.", f"Retry {name}, or mark that task successful.")


def _no_cause(evidence: WaitEvidence, now: datetime) -> Wait:
    """Names only what can keep a run from starting. With room under the cap, no task of another run can."""
    if evidence.status in MOVING and evidence.quiet_since and now - evidence.quiet_since < HANDOVER_ALLOWANCE:
        return Wait("moving", "It is starting its next run.", is_blocked=False)
    if evidence.status not in MOVING or evidence.is_behind:
        return Wait("reading", "It has just changed, and is being read again.", is_blocked=False)
    health, unchecked = evidence.machinery, []
    checked = ["the backfill and its DAG are not paused", "the DAG imports", "it is below its cap"]
    if health.heartbeats is None:
        unchecked.append("whether a scheduler is alive, for lack of a grant on the table job")
    else:
        checked.append("a scheduler is alive")
    if evidence.is_ordered:
        checked.append("other runs do not fill the DAG's max_active_runs")
    elif health.ordinary_queued is None:
        unchecked.append("whether ordinary runs are queued ahead of it, which is not read through the API")
    else:
        checked.append("no crowd of ordinary runs is queued")
    remedy = f"Checked: {'; '.join(checked)}. Look in the scheduler's log."
    if unchecked:
        remedy += f" Not checked: {'; '.join(unchecked)}."
    return Wait("unknown", "No cause is known for its next run not starting.", remedy)
