"""Whether runs may be started on a DAG now. An ordered backfill has its DAG to itself, or a date could run twice."""

from backfills.detectors.fault import Kind
from backfills.models import Action, Backfill, Dag
from backfills.models.action import ActionKind
from backfills.planning.request import Mode
from backfills.progress.outcomes import Outcome

_STARTING = (ActionKind.LAUNCH, ActionKind.MARK_SUCCESS, ActionKind.RETRY, ActionKind.REPAIR)


def refusal(dag: Dag, *, is_ordered: bool, own: Backfill | None = None, run_id: str = "") -> str:
    """Why no run may be started now, if that is so. Callers that then store an action hold the deployment's lock.

    `is_ordered` says whether our loop would release the runs, and `own` whose runs they are. With a `run_id` only
    that one run would start, which concerns only an ordered backfill that has yet to release it.
    """
    if run_id:
        rival = _open_ordered(dag, own)
        return _is_open(rival) if rival and rival.runs.filter(outcome=Outcome.WAITING, run_id=run_id).exists() else ""
    return open_rival(dag, is_ordered=is_ordered, own=own) or rival_action(dag, is_ordered=is_ordered, own=own)


def open_rival(dag: Dag, *, is_ordered: bool, own: Backfill | None = None) -> str:
    """The refusal for a backfill that is open. Airflow itself keeps two native ones apart."""
    if is_ordered and own and not own.completed_at:
        return ""  # It has the DAG already.
    return _is_open(dag.open_backfill(but_for=own) if is_ordered else _open_ordered(dag, own))


def rival_action(dag: Dag, *, is_ordered: bool, own: Backfill | None = None) -> str:
    """The refusal for an action whose runs may not show yet."""
    if is_ordered and own and not own.completed_at:
        return ""
    unfinished = dag.actions.filter(finished_at=None, kind__in=_STARTING).select_related("backfill", "finding")
    for action in unfinished.exclude(backfill=own, kind=ActionKind.RETRY) if own else unfinished:
        if is_ordered or _opens_ordered(action):
            return f"Another {action.kind_label.lower()} of {dag.name} is under way. Wait for it; see Activity."
    return ""


def _open_ordered(dag: Dag, own: Backfill | None) -> Backfill | None:
    found = dag.backfills.filter(is_ordered=True, completed_at=None).first()
    return None if found == own else found


def _is_open(rival: Backfill | None) -> str:
    return f"Backfill {rival.number} of this DAG is still open. Wait for it to end." if rival else ""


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
