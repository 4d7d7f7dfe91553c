"""What a sensor or a deferred task waits for, and whether that will ever come."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from backfills import wording
from backfills.date_names import DateNames
from backfills.progress.reasons import SETTLES_IN, Reason, later
from backfills.progress.wait_evidence import OpenTask, RunAtWork, Upstream, UpstreamRun, WaitEvidence
from backfills.records import FAILED, QUEUED, RUNNING, SCHEDULED, SUCCESS, UNFINISHED

# Where a sensor's dates are not known, they are taken to lie this close to its run's own.
WIDEST_OFFSET = timedelta(days=31)
# A sensor that does not reschedule has looked again by then.
LONGEST_POKE_INTERVAL = timedelta(minutes=10)
_WAITING = ("up_for_reschedule", "deferred")


def is_waiting(task: OpenTask) -> bool:
    """Whether it waits for something outside the DAG. A sensor that reschedules passes through the queue to look."""
    is_looking = task.state == RUNNING or (task.state in (SCHEDULED, QUEUED) and task.has_started)
    return task.state in _WAITING or (task.is_sensor and is_looking)


def reason_of(task: OpenTask, run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Reason | None:
    if not is_waiting(task):
        return None
    subject, upstream = evidence.subject(task.task_id, run), run.upstreams.get(task.task_id)
    cause = "deferred" if task.state == "deferred" else "sensor"
    if upstream is None:
        how = "is deferred, and waits for its trigger" if cause == "deferred" else "is a sensor, and is still waiting"
        return Reason(cause, f"{subject} {how}.", "Check what it waits for.", is_blocked=False)
    # One that is up for reschedule has looked in vain. Any other may be about to succeed.
    alarm_at = later((run.started_at if task.state == "up_for_reschedule" else task.since) or now)
    for reason in _dead_ends(subject, upstream, task, run, evidence, now):
        if now >= alarm_at or evidence.blocked_by == reason.cause:
            return replace(reason, alarm_at=alarm_at, ordinals=[run.ordinal])
    unfinished = next((each for each in _awaited_runs(upstream) if each.state in UNFINISHED), None)
    sentence = f"{subject} is a sensor, and waits for {upstream.dag_id}"
    if upstream.dates:
        sentence += f" on {_named(list(upstream.dates), evidence)}"
    if upstream.is_paused:
        return Reason(cause, f"{sentence}, which is paused.", f"Unpause {upstream.dag_id} in Airflow.")
    return Reason(cause, f"{sentence}{f', which is {unfinished.state}' if unfinished else ''}.", is_blocked=False)


def _dead_ends(
    subject: str, upstream: Upstream, task: OpenTask, run: RunAtWork, evidence: WaitEvidence, now: datetime
) -> Iterator[Reason]:
    name = upstream.dag_id
    waits = f"{subject} waits for {name}"
    if not upstream.exists and not upstream.runs:
        yield Reason(
            "upstream_missing", f"{waits}, which Airflow does not have.", "Restore that DAG, or mend the sensor."
        )
    if pool := _pool_held_by_sensors(upstream, evidence):
        sentence = f"Deadlock: {wording.lower_first(waits)}, which needs pool {pool}, and the sensors hold its slots."
        yield Reason("pool_deadlock", sentence, f"Give pool {pool} more slots, or let the sensor reschedule.")
    looked_at = (task.since or now) - SETTLES_IN
    if task.state != "up_for_reschedule":
        looked_at = max(looked_at, now - LONGEST_POKE_INTERVAL)
    if not upstream.dates and not _is_still(upstream, run, looked_at):
        return
    dates = upstream.dates or list(filter(None, [run.date]))
    caveat = "" if upstream.dates else " The sensor's offset is not known, so it may wait for another date."
    unless = "" if upstream.dates else ", or for the date that the sensor's offset gives"
    guessed, by_date = not upstream.dates, {each.date: each for each in upstream.runs}
    if absent := [date for date in dates if date not in by_date and not _is_coming(upstream, date)]:
        named = _named(absent, evidence)
        sentence = f"{waits}, which has no run for {named}, and will not schedule one.{caveat}"
        yield Reason("upstream_missing", sentence, f"Backfill {name} for {named}{unless}.", is_inferred=guessed)
    ended = [each for each in upstream.runs if each.date in dates and (each.end_date or now) < looked_at]
    if failed := [each.date for each in ended if each.state == FAILED]:
        named = _named(failed, evidence)
        sentence = f"{waits}, whose run of {named} failed.{caveat}"
        yield Reason("upstream_failed", sentence, f"Run {name} again for {named}.", is_inferred=guessed)
    if not guessed and len(ended) == len(dates):
        named = _named(list(dates), evidence)
        sentence = f"{waits}, whose run of {named} has ended without what it waits for."
        remedy = f"Look whether the awaited task was skipped or failed, and run it again for {named}."
        yield Reason("upstream_failed", sentence, remedy, is_inferred=True)
    if guessed and any(each.state == SUCCESS for each in ended):
        sentence = f"{waits} on a date that is not known, and that DAG has no run under way or coming near this one."
        remedy = f"Find the date from the sensor's offset, and backfill {name} for it."
        yield Reason("upstream_missing", sentence, remedy, is_inferred=True)


def _awaited_runs(upstream: Upstream) -> list[UpstreamRun]:
    return [each for each in upstream.runs if each.date in upstream.dates]


def _is_still(upstream: Upstream, run: RunAtWork, looked_at: datetime) -> bool:
    """Whether no date that a sensor of this run could wait for is under way, is coming, or has ended unseen."""
    has_moved = any(each.state in UNFINISHED or (each.end_date or looked_at) > looked_at for each in upstream.runs)
    return run.date is not None and not has_moved and not _is_coming(upstream, run.date + WIDEST_OFFSET)


def _is_coming(upstream: Upstream, date: datetime) -> bool:
    """The schedule goes on from `next_date`, and never looks behind it."""
    return upstream.exists and upstream.next_date is not None and upstream.next_date <= date


def _pool_held_by_sensors(upstream: Upstream, evidence: WaitEvidence) -> str:
    """The pool that the awaited run needs, if this backfill's sensors for that DAG leave it no room."""
    sensors = [task for run in evidence.running for task in run.tasks if task.is_sensor and task.state == RUNNING]
    watching = {
        task_id for run in evidence.running for task_id, each in run.upstreams.items() if each.dag_id == upstream.dag_id
    }
    for task in upstream.tasks:
        pool = (evidence.machinery.pools or {}).get(task.pool)
        held = sum(
            each.pool_slots * each.instances for each in sensors if each.pool == task.pool and each.task_id in watching
        )
        if task.state == SCHEDULED and pool and held and pool.is_smaller_than(held + task.pool_slots):
            return task.pool
    return ""


def _named(dates: list[datetime], evidence: WaitEvidence) -> str:
    by_number = dict(enumerate(sorted(dates), start=1))
    return DateNames(by_number, evidence.dates.zone).of(by_number)
