"""One true sentence on what an unfinished backfill is waiting for, with the remedy."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain

from backfills import wording
from backfills.progress import past_waits, task_waits
from backfills.progress.halt import Halt
from backfills.progress.reasons import PATIENCE, Reason, later, most_pressing
from backfills.progress.reasons import Wait as Wait
from backfills.progress.status import MOVING, Status
from backfills.progress.wait_evidence import WaitEvidence

# Airflow's own default for calling a scheduler or triggerer unhealthy.
HEARTBEAT_ALLOWANCE = timedelta(seconds=30)
# A working scheduler starts a run, and looks at each running one, well within this.
HANDOVER_ALLOWANCE = timedelta(seconds=20)
# The scheduler takes 20 runs a loop by default, ordinary ones first (apache/airflow#58554).
SCHEDULER_BATCH = 20


def why(standing: WaitEvidence, now: datetime) -> Wait:
    """Returns the first cause that explains what a backfill is waiting for."""
    return reason_of(standing, now).wait


def reason_of(evidence: WaitEvidence, now: datetime) -> Reason:
    """The same, with whether it needs a person."""
    if reason := next(chain(_own_state(evidence, now), _dag_and_scheduler(evidence, now)), None):
        return reason
    reason = next(_runs(evidence, now), None)
    if evidence.hold and reason and reason.cause == evidence.hold.cause:
        return reason
    # Runs of which we have old news may have moved on, so they are not called blocked.
    return reason if reason and not (reason.is_blocked and evidence.is_behind) else _no_cause(evidence, now)


def is_passed_over(evidence: WaitEvidence, now: datetime) -> bool:
    """Whether no scheduler gets to any of its running runs."""
    return bool(evidence.running) and all(now - run.examined_at > HANDOVER_ALLOWANCE for run in evidence.running)


def _own_state(evidence: WaitEvidence, now: datetime) -> Iterator[Reason]:
    if evidence.status == Status.READING:
        yield Reason("reading", "Its runs are still being read from Airflow.", is_blocked=False)
    if evidence.status == Status.CREATING:
        yield Reason("creating", "Airflow is still creating its runs.", "Do not cancel it yet.", is_blocked=False)
    if evidence.status == Status.STRANDED and evidence.following:
        holder = f"backfill {evidence.following.stranded_by}"
        sentence = f"Its queued runs belong to {holder}, which was cancelled, so Airflow will never start them."
        yield Reason("stranded", sentence, f"Use the repair on the page of {holder}.")
    if evidence.status == Status.STRANDED:
        how = "while paused" if evidence.is_paused else f"with a cap of {evidence.cap}"
        sentence = f"It was closed {how}, so Airflow will never start its queued runs."
        yield Reason("stranded", sentence, "Use the repair on its finding.")
    if evidence.halt_reason:
        yield Reason("stopped", f"{Halt.from_stored(evidence.halt_reason).summary}.", "Retry, skip or cancel.")
    if evidence.release_error and evidence.status == Status.CANCELLING:
        sentence = f"It is cancelled, but its last runs cannot be followed to their end. {evidence.release_error}"
        yield Reason("cannot_release", sentence, "Check the connection.")
    if evidence.release_error:
        yield Reason(
            "cannot_release", f"Its runs cannot be released. {evidence.release_error}", "Check the connection."
        )
    if evidence.is_paused and evidence.not_started:
        yield Reason("backfill_paused", "The backfill is paused.", "Resume it.")
    if evidence.release_wait and not evidence.running:
        yield Reason("date_at_work", evidence.release_wait, "Clearing it now would kill that work.")
    if evidence.hold and evidence.status == Status.WAITING:
        yield evidence.hold.reason
    if evidence.cap < 1 and evidence.not_started:
        sentence = f"Its max active runs is {evidence.cap}, so no run can start."
        remedy = "Raise the DAG's max_active_runs." if evidence.following else "Cancel it, then retry its runs."
        yield Reason("cap_of_zero", sentence, remedy, alarm_at=later(evidence.quiet_since or now))


def _dag_and_scheduler(evidence: WaitEvidence, now: datetime) -> Iterator[Reason]:
    # A deployment of DAG files often breaks one for a moment, and a person's pause is no finding.
    alarm_at = None if evidence.dag_is_paused else later(evidence.quiet_since or now, by=PATIENCE)
    if evidence.import_error is not None:
        sentence = f"The DAG's file fails to import{f': {evidence.import_error}' if evidence.import_error else ''}."
        remedy = "Fix the file. The backfill goes on once Airflow has parsed it."
        yield Reason("import_error", sentence, remedy, alarm_at=alarm_at, must_last=True)
    if evidence.dag_is_stale:
        sentence = "The DAG is stale: Airflow no longer finds it in any file."
        way_out = "delete the DAG in Airflow" if evidence.following else "cancel the backfill"
        remedy = f"Restore the DAG's file, or {way_out}."
        yield Reason("dag_stale", sentence, remedy, alarm_at=alarm_at, must_last=True)
    if evidence.dag_is_paused:
        yield _paused_dag(evidence)
    yield from _silence(evidence, "scheduler", "No scheduler", now)


def _paused_dag(evidence: WaitEvidence) -> Reason:
    limit = evidence.definition.most_failed_runs
    failures = f"{wording.count(limit, 'failed run') if limit else 'too many failed runs'} in a row"
    if paused_at := evidence.paused_for_failures_at:
        sentence = (
            f"Airflow, not a person, paused the DAG after {failures}. That is its max_consecutive_failed_dag_runs, "
            f"and since {wording.moment(paused_at)} its schedule is paused too."
        )
        remedy = "Fix the failing task first, or Airflow will pause it again. Then unpause the DAG in Airflow."
        return Reason("paused_by_airflow", sentence, remedy, alarm_at=paused_at)
    doubt = f" Without the event log, it is not known whether Airflow paused it after {failures}."
    remedy = "Unpause it here or in Airflow." if evidence.following else "Unpause it in Airflow."
    return Reason("dag_paused", "The DAG is paused.", f"{remedy}{doubt * bool(limit and evidence.lacks_log)}")


def _silence(evidence: WaitEvidence, component: str, opening: str, now: datetime) -> Iterator[Reason]:
    heartbeats = evidence.machinery.heartbeats
    last = heartbeats.get(component) if heartbeats else None
    if heartbeats is None or component in evidence.machinery.healthy or (last and now - last <= HEARTBEAT_ALLOWANCE):
        return
    sentence = f"{opening} {f'has sent a heartbeat since {wording.moment(last)}' if last else 'is running'}."
    alarm_at = later(last or evidence.quiet_since or now, by=PATIENCE)
    yield Reason(
        f"no_{component}", sentence, f"Start or restart Airflow's {component}.", alarm_at=alarm_at, must_last=not last
    )


def _runs(evidence: WaitEvidence, now: datetime) -> Iterator[Reason]:
    running = evidence.running
    for run in running:
        for task in (each for each in run.tasks if each.state == "deferred"):
            opening = f"{evidence.subject(task.task_id, run)} is deferred, and no triggerer"
            yield from _silence(evidence, "triggerer", opening, now)
    of_runs = [task_waits.reason_of(run, evidence, now) for run in running]
    reasons = sorted(filter(None, of_runs), key=lambda each: not each.is_blocked)
    # The release loop acts on that one, so no other may hide it.
    yield from (each for each in reasons if each.cause == past_waits.MAKING_ROOM)
    yield from filter(None, [most_pressing(reasons, evidence.blocked_by)])
    hold = evidence.hold if evidence.not_started else None
    has_room = bool(evidence.not_started) and len(running) < evidence.cap and not hold
    yield from _behind_others(evidence, now, has_room=has_room)
    yield from (each for each in reasons if each.is_blocked)
    yield from _falling_behind(evidence)
    # With room under the cap, a run that waits beside one at work does not explain why no other starts.
    yield from (each for each in reasons if all(of_runs) or not has_room)

    yield from [hold.reason] if hold else ()
    names = evidence.dates.briefly(run.ordinal for run in running)
    verb = "is" if len(running) == 1 else "are"
    doubt = "Their tasks cannot be read, so they may be held up. " * evidence.lacks_tasks
    if running and not evidence.not_started:
        yield Reason("finishing", f"Nothing is left to start; {names} {verb} running.", doubt.strip(), False)
    elif running and not has_room:
        remedy = f"{doubt}{'To go faster, raise the cap.' * evidence.is_ordered}".strip()
        limit = "the DAG's max_active_runs" if evidence.following and evidence.has_ordinary_runs else "its cap"
        yield Reason("at_cap", f"It is at {limit} of {evidence.cap}: {names} {verb} running.", remedy, False)


def _falling_behind(evidence: WaitEvidence) -> Iterator[Reason]:
    following = evidence.following
    if following and following.seconds_per_run and following.seconds_per_period:
        run, period = (
            wording.duration(timedelta(seconds=each))
            for each in (following.seconds_per_run, following.seconds_per_period)
        )
        sentence = (
            f"It falls behind faster than it catches up: a run ends every {run}, and a period falls due every {period}."
        )
        remedy = "Raise the DAG's max_active_runs, make its runs quicker, or skip the backlog on the DAG's page."
        yield Reason("falling_behind", sentence, remedy)


def _behind_others(evidence: WaitEvidence, now: datetime, *, has_room: bool) -> Iterator[Reason]:
    health, ordinary = evidence.machinery, "Airflow serves ordinary runs first"
    remedy = "Wait for them, or raise the scheduler's max_dagruns_per_loop_to_schedule."
    if not evidence.has_ordinary_runs and is_passed_over(evidence, now):
        yield from filter(None, [past_waits.behind_crowds(evidence, SCHEDULER_BATCH)])
        if (served := health.ordinary_being_served) >= SCHEDULER_BATCH / 2:
            sentence = f"{ordinary}, and {served:,} are running: it does not get to this backfill."
            yield Reason("behind_ordinary_runs", sentence, remedy)
        if (served := health.backfills_being_served) >= SCHEDULER_BATCH / 2:
            sentence = f"Airflow serves the lowest ordinals first, and {served:,} runs of other backfills come before."
            yield Reason("behind_other_backfills", sentence, remedy)
    if not evidence.has_ordinary_runs and has_room and (health.ordinary_queued or 0) >= SCHEDULER_BATCH:
        yield Reason("behind_ordinary_runs", f"{ordinary}, and {health.ordinary_queued:,} are queued.", remedy)
    if has_room and evidence.dag_limit_held_by:
        sentence = (
            f"The DAG's own max_active_runs is taken up by {wording.count(evidence.dag_limit_held_by, 'other run')}."
        )
        yield Reason("dag_limit", sentence, "Wait for them to end.", is_blocked=False)


def _no_cause(evidence: WaitEvidence, now: datetime) -> Reason:
    """Names only what can keep a run from starting. With room under the cap, no task of another run can."""
    if evidence.status in MOVING and evidence.quiet_since and now - evidence.quiet_since < HANDOVER_ALLOWANCE:
        return Reason("moving", "It is starting its next run.", is_blocked=False)
    if evidence.status not in MOVING or evidence.is_behind:
        return Reason("reading", "It has just changed, and is being read again.", is_blocked=False)
    health, unchecked = evidence.machinery, []
    checked = ["the backfill and its DAG are not paused", "the DAG imports", "it is below its cap"]
    if health.heartbeats is None:
        unchecked.append("whether a scheduler is alive, for lack of a grant on the table job")
    else:
        checked.append("a scheduler is alive")
    if evidence.has_ordinary_runs:
        checked.append("other runs do not fill the DAG's max_active_runs")
    elif health.ordinary_queued is None:
        unchecked.append("whether ordinary runs are queued ahead of it, which is not read through the API")
    else:
        checked.append("no crowd of ordinary runs is queued")
    remedy = f"Checked: {'; '.join(checked)}. Look in the scheduler's log."
    if unchecked:
        remedy += f" Not checked: {'; '.join(unchecked)}."
    return Reason("unknown", "No cause is known for its next run not starting.", remedy)
