"""Follows a running run's wait down to the task that holds it up, and to what that task waits for."""

from collections.abc import Iterator
from datetime import datetime

from backfills import wording
from backfills.progress import past_waits, sensor_waits
from backfills.progress.reasons import PATIENCE, SETTLES_IN, Reason, later, most_pressing
from backfills.progress.wait_evidence import BUSY, OpenTask, RunAtWork, WaitEvidence
from backfills.records import QUEUED, RUNNING, SCHEDULED

_AT_WORK = (RUNNING, "restarting")
_ON_THEIR_WAY = (SCHEDULED, QUEUED)
_IN_SLOTS = (QUEUED, RUNNING)


def reason_of(run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Reason | None:
    """What holds one running run up. None if it is at work, and nothing lies ahead that a person must clear."""
    of_tasks = [(task, _reason_of_task(task, run, evidence, now)) for task in run.tasks]
    reasons = [*(reason for _, reason in of_tasks if reason), *past_waits.reasons(run, evidence)]
    plain = (each for each in reasons if each.cause in ("pool_full", past_waits.MAKING_ROOM))
    if first := most_pressing(reasons, evidence.blocked_by) or next(plain, None):
        return first
    if any(task.state in (*_AT_WORK, *_ON_THEIR_WAY) and reason is None for task, reason in of_tasks):
        return None
    # A limit is reached by the run's other tasks, so what those wait for says more.
    return min(reasons, key=lambda reason: reason.cause == "task_limit", default=None) or _unexplained(
        run, evidence, now
    )


def lingers(task: OpenTask, run: RunAtWork, now: datetime) -> bool:
    """Whether a task has been in its state for longer than a working Airflow leaves one there."""
    moments = list(filter(None, (task.since, run.started_at if task.since or not task.state else None)))
    return bool(moments) and now > later(*moments)


def unexplained_tasks(run: RunAtWork, evidence: WaitEvidence, now: datetime) -> list[OpenTask]:
    """The tasks of which only Airflow can say why they do not start."""
    reason = reason_of(run, evidence, now)
    if reason is None or reason.cause not in ("dependency", "no_slot", "not_scheduled"):
        return []
    scheduled = [task for task in run.tasks if task.state == SCHEDULED]
    return scheduled or run.next_tasks(evidence.definition.graph)


def _reason_of_task(task: OpenTask, run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Reason | None:
    subject = evidence.subject(task.task_id, run)
    if task.state == SCHEDULED and (reason := next(_pool(task, run, evidence, now), None)):
        return reason
    if task.needs_answer and task.state in ("deferred", "awaiting_input"):
        alarm_at = later(task.since or now, by=PATIENCE)
        sentence = f"{subject} waits for a person's answer."
        return Reason("needs_answer", sentence, "Answer it in Airflow.", True, alarm_at, [run.ordinal], True)
    if task.state == "up_for_retry":
        sentence = f"{subject} failed on try {task.try_number}, and waits for its retry."
        return Reason("retry", sentence, "Its log says why it failed.", is_blocked=False)
    if task.state == QUEUED and (reason := _no_worker(task, run, evidence, now)):
        return reason
    if task.state == SCHEDULED and (lingers(task, run, now) or evidence.blocked_by == "no_slot"):
        return next(_limits(task, run, evidence, now), None) or _no_slot(task, run, evidence, now)
    return sensor_waits.reason_of(task, run, evidence, now)


def _pool(task: OpenTask, run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Iterator[Reason]:
    pools, name = evidence.machinery.pools, task.pool
    if pools is None or not name:
        return
    subject, needs = evidence.subject(task.task_id, run), wording.count(task.pool_slots, "slot")
    pool, alarm_at = pools.get(name), later(task.since or now)
    if pool is None:
        sentence = f"{subject} names pool {name}, which does not exist."
        remedy = f"Create pool {name} in Airflow, with at least {needs}."
        yield Reason("pool_missing", sentence, remedy, True, alarm_at, [run.ordinal])
    elif pool.is_smaller_than(task.pool_slots):
        sentence = f"{subject} needs {needs} of pool {name}, which has {pool.slots} in all."
        yield Reason("pool_too_small", sentence, f"Give pool {name} at least {needs}.", True, alarm_at, [run.ordinal])
    elif pool.is_smaller_than(pool.taken + task.pool_slots):
        taken = f"{pool.taken} of {wording.count(pool.slots, 'slot')} taken"
        sentence = f"Pool {name} is full ({taken}), and {wording.lower_first(subject)} waits for it."
        yield Reason("pool_full", sentence, f"Give pool {name} more slots.", is_blocked=False)


def _limits(task: OpenTask, run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Iterator[Reason]:
    shape, busy = evidence.definition.graph[task.task_id], evidence.busy or ()
    in_the_run = [each for each in run.tasks if each.state in _IN_SLOTS]
    in_the_dag = [each for each in busy if each.dag_id == evidence.dag_id and each.task_id == task.task_id]
    of_the_task = [each for each in run.tasks if each.task_id == task.task_id and each.state in BUSY]
    for name, limit, holders in (
        ("the DAG's max_active_tasks", evidence.definition.max_active_tasks, in_the_run),
        ("its max_active_tis_per_dagrun", shape.most_per_run, of_the_task),
        ("its max_active_tis_per_dag", shape.most_per_dag, in_the_dag),
    ):
        if limit is not None and sum(each.instances for each in holders) >= limit:
            sentence = f"{evidence.subject(task.task_id, run)} is held back by {name} of {limit}."
            alarm_at = None if limit > 0 else later(task.since or now)
            yield Reason(
                "task_limit", sentence, "Raise that limit in the DAG's file.", limit < 1, alarm_at, [run.ordinal]
            )


def _no_slot(task: OpenTask, run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Reason:
    """The scheduler's last test is for a free slot in the executor, and Airflow stores nothing of that."""
    subject, since = evidence.subject(task.task_id, run), task.since or now
    if unmet := run.unmet.get(task.task_id):
        return _in_airflows_words(subject, unmet[0])
    sentence = f"{subject} has been scheduled since {wording.moment(since)}"
    unchecked = " Its pool could not be checked." * (evidence.machinery.pools is None)
    busy = evidence.busy or ()
    if any(
        (each.dag_id, each.task_id) == (evidence.dag_id, task.task_id) and each.state not in _IN_SLOTS for each in busy
    ):
        sentence += ". Most likely its deferred instances have reached a limit of its own."
        return Reason("no_slot", sentence, unchecked.strip(), is_blocked=False)
    if others := sum(each.instances for each in busy if each.state in _IN_SLOTS):
        sentence += f". Most likely the executor is full, with {wording.count(others, 'task')} queued or running."
        return Reason("no_slot", sentence, f"To go faster, raise Airflow's parallelism.{unchecked}", is_blocked=False)
    remedy = f"Look in the scheduler's log for its executor and its pool.{unchecked}"
    sentence += ", and is not queued although no other task is at work."
    return Reason(
        "no_slot", sentence, remedy, True, later(since, by=PATIENCE), [run.ordinal], is_inferred=True, must_last=True
    )


def _no_worker(task: OpenTask, run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Reason | None:
    # Airflow queues such a task again every ten minutes, which does not end the wait.
    if not (lingers(task, run, now) or evidence.blocked_by == "no_worker"):
        return None
    since, queue = task.since or now, f"queue {task.queue}" if task.queue else "its queue"
    sentence = f"No worker has taken {wording.lower_first(evidence.subject(task.task_id, run))}"
    sentence += f", which was queued at {wording.moment(since)}"
    at_work = sum(each.instances for each in evidence.busy or () if (each.state, each.queue) == (RUNNING, task.queue))
    if at_work:
        sentence += f". The workers of {queue} are busy with {wording.count(at_work, 'task')}."
        return Reason("workers_busy", sentence, "To go faster, add workers.", is_blocked=False)
    sentence += f", and nothing runs on {queue}."
    if any(each.state == RUNNING for each in evidence.busy or ()):
        sentence += " Its workers could also be full with the tasks of other queues."
    remedy = f"Start a worker for {queue}, or find out why its pod does not start."
    return Reason(
        "no_worker", sentence, remedy, True, later(since, by=PATIENCE), [run.ordinal], is_inferred=True, must_last=True
    )


def _unexplained(run: RunAtWork, evidence: WaitEvidence, now: datetime) -> Reason | None:
    """For a run with nothing at work, whose tasks have no state."""
    if run.date and run.date > now:
        sentence = f"The logical date of {evidence.dates.briefly([run.ordinal])} has not come yet."
        return Reason("future_date", sentence, is_blocked=False)
    task = next(iter(run.next_tasks(evidence.definition.graph)), None)
    if task is None or not lingers(task, run, now):
        return None
    subject = evidence.subject(task.task_id, run)
    if unmet := run.unmet.get(task.task_id):
        return _in_airflows_words(subject, unmet[0])
    if now - run.examined_at > SETTLES_IN:
        sentence = f"{subject} is next, but no scheduler has looked at its run since {wording.moment(run.examined_at)}."
        return Reason("not_examined", sentence, "Look in the scheduler's log.")
    sentence = f"{subject} is next, and nothing that Airflow stores says why it is not scheduled."
    asked = "Airflow's API names no unmet dependency. " * (task.task_id in run.unmet)
    return Reason("not_scheduled", sentence, f"{asked}Look at the task in Airflow, and in the scheduler's log.")


def _in_airflows_words(subject: str, words: str) -> Reason:
    return Reason(
        "dependency", f"{subject} is held back. Airflow says: {words.rstrip('.')}.", "See to that in Airflow."
    )
