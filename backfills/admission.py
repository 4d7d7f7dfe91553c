"""Whether runs may be started on a DAG now. No two backfills may be free to run one date, or it could run twice."""

from collections.abc import Collection
from datetime import datetime

from backfills.detectors.fault import Kind
from backfills.models import Action, Backfill, Dag
from backfills.models.action import ActionKind
from backfills.planning.request import Mode
from backfills.progress.outcomes import Outcome
from backfills.storage import bulk

_STARTING = (ActionKind.LAUNCH, ActionKind.MARK_SUCCESS, ActionKind.RETRY, ActionKind.REPAIR)
Dates = Collection[datetime] | None


def refusal(
    dag: Dag,
    *,
    is_ordered: bool,
    own: Backfill | None = None,
    run_id: str = "",
    dates: Dates = None,
    action: Action | None = None,
    advises: bool = True,
) -> str:
    """Why no run may be started now, if that is so. Callers that then store an action hold the deployment's lock.

    `is_ordered` says whether our loop would release the runs, `own` whose runs they are, and `action` who asks. An
    ordered backfill that is not stored yet gives its `dates`. With a `run_id` only that one run would start, which
    concerns only an ordered backfill that has yet to release it. `advises` adds what a person is to do about it.
    """
    if run_id:
        others = (each for each in rivals(dag, own=own) if each.is_ordered)
        holders = (each for each in others if each.runs.filter(outcome=Outcome.WAITING, run_id=run_id).exists())
        return _is_open(next(holders, None), advises)
    is_busy = open_rival(dag, is_ordered=is_ordered, own=own, dates=dates, advises=advises)
    return is_busy or rival_action(dag, is_ordered=is_ordered, own=own, action=action, advises=advises)


def rivals(dag: Dag, *, own: Backfill | None = None, dates: Dates = None) -> list[Backfill]:
    """The DAG's other open backfills, newest first, less the ordered ones that can run beside these ordered dates."""
    found = list(dag.open_backfills(but_for=own))
    if dates is None or not found or dag.definition.past_dependent_tasks:
        return found
    wanted = set(dates)
    return [each for each in found if not (each.is_ordered and wanted.isdisjoint(_dates_of(each)))]


def _dates_of(backfill: Backfill) -> set[datetime]:
    """Also those that have ended, since a retry can run them again."""
    return {date for (date,) in bulk.select(backfill.runs.exclude(outcome=Outcome.SKIPPED), "logical_date")}


def open_rival(
    dag: Dag, *, is_ordered: bool, own: Backfill | None = None, dates: Dates = None, advises: bool = True
) -> str:
    """The refusal for a backfill that is open. Airflow itself keeps two native ones apart."""
    if is_ordered and own and not own.completed_at:
        return ""  # It has its dates already.
    if is_ordered and own and dates is None and dag.open_backfills(but_for=own).exists():
        dates = _dates_of(own)
    found = rivals(dag, own=own, dates=dates if is_ordered else None)
    # A native one whose runs have all ended only waits for Airflow to close it.
    at_work = (each for each in found if each.is_ordered or (is_ordered and (each.remaining or not each.total)))
    return _is_open(next(at_work, None), advises)


def rival_action(
    dag: Dag, *, is_ordered: bool, own: Backfill | None = None, action: Action | None = None, advises: bool = True
) -> str:
    """The refusal for an action whose runs may not show yet."""
    if is_ordered and own and not own.completed_at:
        return ""
    unfinished = dag.actions.filter(finished_at=None, kind__in=_STARTING, is_queued=False)
    unfinished = unfinished.exclude(pk=action.pk if action else 0).select_related("backfill", "finding")
    for other in unfinished.exclude(backfill=own, kind=ActionKind.RETRY) if own else unfinished:
        if is_ordered or _opens_ordered(other) or (action and other.plan_id):
            advice = " Wait for it; see Activity." * advises
            return f"Another {other.kind_label.lower()} of {dag.name} is under way.{advice}"
    return ""


def _is_open(rival: Backfill | None, advises: bool) -> str:
    advice = " Wait for it to end." * advises
    return f"Backfill {rival.number} of this DAG is still open.{advice}" if rival else ""


def _opens_ordered(action: Action) -> bool:
    if action.finding:
        return action.finding.kind == Kind.OUT_OF_ORDER
    if action.backfill:
        return action.backfill.is_ordered
    return action.plan is not None and action.plan.request.mode == Mode.ORDERED


def idle_note(dag: Dag, backfill: Backfill | None = None) -> str:
    """A sentence on what a person must still do before admitted runs start. Empty if there is nothing."""
    if dag.is_paused:
        also = " and the backfill is resumed" * _is_paused(backfill)
        return f"DAG {dag.name} is paused, so nothing runs until it is unpaused in Airflow{also}."
    if dag.is_stale and not dag.is_unread:
        return f"DAG {dag.name} is stale, so nothing runs until Airflow finds it in a file again."
    return "The backfill is paused, so nothing runs until it is resumed." * _is_paused(backfill)


def _is_paused(backfill: Backfill | None) -> bool:
    """A cancelled native backfill is paused too, but its dates are re-run by new ones."""
    return backfill is not None and backfill.is_paused and not backfill.is_paused_for_good
