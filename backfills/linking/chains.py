"""A chain as one: how it stands, when it will end, and its controls."""

import statistics
from collections import defaultdict
from collections.abc import Hashable
from datetime import datetime

from django.db import transaction
from django.utils import timezone

from backfills import actions
from backfills.errors import PlainError
from backfills.linking import inputs, waves
from backfills.models import Action, Backfill, Chain, TriggeredRun
from backfills.models.action import ActionKind, ActionState
from backfills.models.action_json import RerunOptions
from backfills.pacing.pace import Pace
from backfills.planning.mode_checks import usable_slots
from backfills.progress.forecast import HANDOVER_SECONDS, RECENT_RUNS
from backfills.progress.outcomes import FAILURES, IN_FLIGHT, UNSETTLED, Outcome
from backfills.progress.status import MOVING, Status
from backfills.records import FAILED
from backfills.storage import bulk

CONTROLS = (
    *(ActionKind.PAUSE, ActionKind.RESUME, ActionKind.CANCEL, ActionKind.STOP),
    *(ActionKind.RETRY, ActionKind.SKIP, ActionKind.CONTINUE, ActionKind.SET_PACE),
)


def status_of(chain: Chain) -> Status:
    """From its backfills, and from the runs that Airflow has triggered."""
    statuses, triggered = (
        {_counted_as(each) for each in chain.members},
        set(chain.triggered_runs.values_list("state", flat=True)),
    )
    is_following = not chain.is_cancelled and not triggered.isdisjoint(TriggeredRun.OPEN)
    if not (is_following or any(each.is_active for each in chain.members)):
        if chain.is_cancelled or Status.CANCELLED in statuses:
            return Status.CANCELLED
        if Status.FAILED in statuses or FAILED in triggered:
            return Status.FAILED
        return (
            Status.SUCCESS if statuses == {Status.SUCCESS} and TriggeredRun.UNTOLD not in triggered else Status.FINISHED
        )
    if chain.is_cancelled:
        return Status.CANCELLING
    if not (is_following or any(_can_move(each) for each in chain.members)):
        if Status.STOPPED in statuses or any(_is_stuck(each) for each in chain.members):
            return Status.STOPPED
        if Status.PAUSED in statuses:
            return Status.PAUSED
        if Status.WAITING in statuses:
            return Status.WAITING
    return Status.QUEUED if statuses == {Status.QUEUED} else Status.RUNNING


def _counted_as(backfill: Backfill) -> str:
    """One that was cancelled only once all its dates had been released has lost nothing by that."""
    if backfill.status != Status.CANCELLED or Outcome.CANCELLED in backfill.counts:
        return backfill.status
    if not backfill.counts.keys().isdisjoint(FAILURES):
        return Status.FAILED
    is_done = backfill.counts.keys() <= {Outcome.SUCCESS, Outcome.MARKED_SUCCESS, Outcome.SKIPPED}
    return Status.SUCCESS if is_done else Status.FINISHED


def _can_move(backfill: Backfill) -> bool:
    is_awaiting_input = backfill.hold and backfill.hold.cause in (inputs.AWAITING_INPUT, inputs.INPUT_FAILED)
    return backfill.status in MOVING and not (is_awaiting_input and backfill.counts.keys().isdisjoint(IN_FLIGHT))


def _is_stuck(backfill: Backfill) -> bool:
    return bool(backfill.is_active and backfill.hold and backfill.hold.stuck_since)


def likely_end(chain: Chain, now: datetime) -> datetime | None:
    """None if it waits for a person, or a DAG has no past run to go by."""
    needs, lanes = inputs.unmet().filter(waiter__backfill__chain=chain, waiter__outcome=Outcome.WAITING), []
    spent: dict[Hashable, float] = {}
    for backfill in (each for each in chain.members if each.is_active):
        seconds = _seconds_each(backfill)
        if (
            seconds is None
            or backfill.status not in (*MOVING, Status.WAITING)
            or (backfill.wait and backfill.wait.is_blocked)
        ):
            return None
        left = backfill.runs.filter(outcome__in=UNSETTLED).order_by("ordinal")
        started = left.filter(outcome__in=IN_FLIGHT).values_list("pk", "start_date")
        spent |= {pk: (now - (at or now)).total_seconds() for pk, at in started}
        slots = usable_slots(
            backfill.max_active_runs, backfill.dag.max_active_runs, use_all_slots=backfill.use_all_slots
        )
        at_once = 1 if backfill.dag.definition.past_dependent_tasks else slots
        lanes.append(waves.Lane(at_once, seconds + HANDOVER_SECONDS, list(left.values_list("pk", flat=True))))
    if not lanes or needs.exclude(input__outcome__in=UNSETTLED).exists():
        return None
    awaited: dict[Hashable, list[Hashable]] = defaultdict(list)
    for waiter, needed in bulk.select(needs, "waiter", "input"):
        awaited[waiter].append(needed)
    return chain.pace.end_of(now, waves.seconds_left(lanes, awaited, spent))


def _seconds_each(backfill: Backfill) -> float | None:
    own = backfill.runs.filter(outcome=Outcome.SUCCESS).order_by("-ordinal").values_list("queued_at", "end_date")
    seconds = [(end - start).total_seconds() for start, end in own[:RECENT_RUNS] if start and end]
    seconds = seconds or backfill.dag.run_seconds()
    return statistics.mean(seconds) if seconds else None


def takers(chain: Chain, kind: ActionKind) -> list[Backfill]:
    """The backfills for which a control makes sense."""
    return [each for each in chain.members if not actions.refusal(each, kind)]


def refusal(chain: Chain, kind: ActionKind) -> str:
    if kind == ActionKind.RETRY:
        # It is retried as a whole or not at all, or a date could be left waiting for good.
        owing = [each for each in chain.members if each.halt_reason or actions.retryable(each).exists()]
        reasons = (f"{each.dag.name}: {reason}" for each in owing if (reason := actions.refusal(each, kind)))
        return next(reasons, "") if owing else "No date of this chain has failed or was cancelled."
    if takers(chain, kind) or (kind == ActionKind.CANCEL and chain.is_active and not chain.is_cancelled):
        return ""
    open_ones = [each for each in chain.members if not each.completed_at]
    return actions.refusal((open_ones or [chain.root])[0], kind).replace("backfill", "chain")


@transaction.atomic
def control(
    chain: Chain, kind: ActionKind, *, user: str, options: RerunOptions | None = None, pace: Pace | None = None
) -> list[Action]:
    """Stores the action of each backfill that the control concerns, for all of them or for none."""
    chain.deployment.lock()
    chain = Chain.objects.get(pk=chain.pk)
    if reason := refusal(chain, kind):
        raise PlainError(reason)
    made = [
        actions.control(
            each, kind, user=user, options=options, pace=pace and (pace if each == chain.root else pace.of_a_reader)
        )
        for each in takers(chain, kind)
    ]
    if not made:
        done = {"state": ActionState.DONE.value, "finished_at": timezone.now(), "due_at": None}
        about = {"dag": chain.root.dag, "backfill": chain.root, "kind": kind.value, "created_by": user}
        message = "Cancelled. The runs that Airflow has triggered go on, and are no longer followed."
        made = [chain.deployment.actions.create(message=message, **about, **done)]
    is_cancelled = {ActionKind.CANCEL: True, ActionKind.STOP: True, ActionKind.RETRY: False}.get(
        kind, chain.is_cancelled
    )
    Chain.objects.filter(pk=chain.pk).update(is_cancelled=is_cancelled, due_at=timezone.now())
    chain.deployment.mark_changed()
    return made
