"""Accepts a person's wish to change Airflow, as an Action. The loops carry it out."""

from collections.abc import Collection, Mapping
from datetime import datetime, tzinfo
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet, Value
from django.db.models.functions import Greatest
from django.utils import timezone

from backfills import admission, never_rerun
from backfills.errors import PlainError
from backfills.models import Action, Backfill, BackfillRun, Dag, Deployment, Plan
from backfills.models.action import ActionKind, ActionState
from backfills.models.action_json import ControlArguments, RerunOptions
from backfills.models.plan import PlanState
from backfills.pacing.pace import Pace, read_pace
from backfills.planning.facts import PlanIssue
from backfills.planning.request import FIELDS, Blocked, Mode, parse_request
from backfills.planning.stored_request import StoredRequest
from backfills.progress.outcomes import RETRYABLE
from backfills.progress.status import Status
from backfills.rights import Role, rights_of
from backfills.storage.bulk import Among

NOT_ALLOWED = "not_allowed"
_OF_OUR_LOOP = (ActionKind.SKIP, ActionKind.SET_CAP, ActionKind.SET_STOP_RULE, ActionKind.SET_PACE, ActionKind.CONTINUE)


def require_rights(user: object, deployment: Deployment, typed: Mapping[str, str]) -> None:
    """Refuses to plan for a DAG that a person may not operate. The refusal does not tell whether there is one."""
    if rights_of(user).holds_everywhere(Role.OPERATOR):
        return
    name = typed.get("dag", "").replace("\0", "").strip()
    if not deployment.dags.operable_by(user).filter(name=name).exists():
        text = f"{deployment.name} has no DAG of that name that you may operate." if name else "Choose a DAG."
        raise Blocked(PlanIssue(NOT_ALLOWED, "dag", text))


def request_plan(deployment: Deployment, typed: Mapping[str, str], *, user: str) -> Plan:
    """Stores a request for the plan loop to work out. One that is wrong on its face raises Blocked instead."""
    if deployment.write_refusal:
        raise Blocked(PlanIssue("no_writes", "deployment", deployment.write_refusal))
    now = deployment.airflow_now()
    known = never_rerun.known_dag(deployment.dags.named(typed.get("dag", "")))
    request = StoredRequest.of(parse_request(typed, now, known)).to_stored()
    # Exports pad their cells with NUL, which PostgreSQL cannot store.
    fields = {name: typed[name].replace("\0", "") for name in FIELDS if typed.get(name)}
    return Plan.objects.create(
        deployment=deployment, typed=fields, stored_request=request, created_by=user, created_at=now
    )


def launch(plan: Plan, *, user: str, accepts_risk: bool = False) -> Action:
    """Stores the action that launches a plan. However often it is asked for, a plan has one launch."""
    if existing := Action.objects.filter(plan=plan).first():
        return existing
    _require_writes(plan.deployment)
    if plan.state != PlanState.READY:
        raise PlainError("This plan cannot be launched: it has blockers, or is still being built.")
    if plan.risk and not accepts_risk:
        raise PlainError(f"Confirm that you accept this risk: {plan.risk}")
    request = plan.request
    dag, _ = plan.deployment.dags.get_or_create(name=request.dag_id)
    kind = ActionKind.MARK_SUCCESS if request.mode == Mode.MARK_SUCCESS else ActionKind.LAUNCH
    try:
        with transaction.atomic():
            plan.deployment.lock()
            if existing := Action.objects.filter(plan=plan).first():
                return existing
            # Open backfills are looked for in Airflow itself, when the launch plans again.
            if not request.queue and (reason := admission.rival_action(dag, is_ordered=request.mode == Mode.ORDERED)):
                raise PlainError(reason)
            plan.deployment.mark_changed()
            action = Action(deployment=plan.deployment, dag=dag, plan=plan, kind=kind.value, created_by=user)
            action.is_queued = request.queue
            action.add_overruling(request.overruled)
            for earlier in Action.objects.filter(plan__replacement=plan, state=ActionState.ASKING):
                earlier.finish(ActionState.DONE, f"{user} launched plan {plan.pk} in its place.")
                earlier.store()
            action.save()
            return action
    except IntegrityError:
        if existing := Action.objects.filter(plan=plan).first():
            return existing
        raise PlainError(f"Another launch of {dag.name} is under way. Wait for it; see Activity.") from None


def retryable(backfill: Backfill) -> QuerySet[BackfillRun]:
    """The runs of a backfill that a retry may take on."""
    has_failed = Q(outcome__in=RETRYABLE)
    if backfill.is_followed:
        return backfill.runs.filter(has_failed).exclude(dag_run=None)
    if not backfill.is_ordered:
        return backfill.runs.filter(has_failed)
    # A run made in the place of a deleted one would have every task, and needs its data interval.
    is_deleted = BackfillRun.DELETED_UNFINISHED & Q(interval_end__isnull=False) if backfill.task_ids is None else Q()
    return backfill.runs.filter(has_failed | Q(stage=BackfillRun.Stage.IN_DOUBT) | is_deleted)


def stored_options(dag: Dag, options: RerunOptions | None) -> dict[str, Any]:
    """The options of a retry or a repair, checked, as arguments of its action."""
    if options is None:
        return {}
    never_rerun.require_marked(dag, options.overruled)
    if not dag.deployment.can_choose_version:
        if options.run_on_latest is False:
            raise PlainError("Airflow 3.0 always re-runs on the DAG's latest version.")
        options = options.model_copy(update={"run_on_latest": None})
    return options.model_dump(mode="json", exclude_defaults=True)


def refusal(backfill: Backfill, kind: ActionKind) -> str:
    """Why this control makes no sense for the backfill as last seen, if it does not."""
    # Holding an ordered backfill back changes nothing in Airflow.
    only_holds_back = backfill.is_ordered and kind in (ActionKind.PAUSE, ActionKind.CANCEL)
    if backfill.deployment.write_refusal and not only_holds_back:
        return backfill.deployment.write_refusal
    if backfill.removed_at:
        return "This backfill is no longer in Airflow."
    if kind == ActionKind.RETRY:
        return _retry_refusal(backfill)
    if backfill.is_followed:
        return _followed_refusal(backfill, kind)
    if kind in _OF_OUR_LOOP and not backfill.is_ordered:
        return "Only an ordered backfill can do that."
    if kind == ActionKind.STOP and backfill.status == Status.CANCELLING:
        return "Its runs are being stopped already." * backfill.stops_running
    if backfill.completed_at or backfill.is_cancelled:
        return "This backfill is closed, and can no longer be changed."
    if kind == ActionKind.CONTINUE and not backfill.pace.try_first:
        return "This backfill is not trying some dates first, so there is nothing to continue."
    if kind in (ActionKind.CANCEL, ActionKind.STOP) and backfill.status == Status.EMPTY:
        return "It may still be being created, and cancelling it then would strand every run."
    if kind == ActionKind.SKIP and not backfill.halt_reason:
        return "This backfill has not stopped."
    if kind == ActionKind.PAUSE and backfill.is_paused:
        return "This backfill is already paused."
    if kind == ActionKind.RESUME and not backfill.is_paused:
        return "This backfill is not paused."
    return ""


def _followed_refusal(backfill: Backfill, kind: ActionKind) -> str:
    """Airflow knows no backfill here, so all that can hold its runs back is a pause of their DAG."""
    noun, dag = backfill.origin.label.lower(), backfill.dag
    if kind not in (ActionKind.PAUSE, ActionKind.RESUME):
        return f"Airflow runs a {noun} by itself, and has no such control for it. Its DAG can be paused."
    if not backfill.is_active:
        return f"This {noun} has ended."
    if dag.is_paused == (kind == ActionKind.PAUSE):
        return f"DAG {dag.name} is {'already' if dag.is_paused else 'not'} paused."
    return ""


def _retry_refusal(backfill: Backfill) -> str:
    if not backfill.is_ordered and backfill.is_paused and not backfill.completed_at:
        return "Resume the backfill first: if Airflow closed it while paused, cleared runs would never start."
    if backfill.holds_runs and not backfill.completed_at:
        return "Cancel the backfill first: its cap lets no run start."
    if not (backfill.halt_reason or retryable(backfill).exists()):
        return "No run has failed or was cancelled."
    return admission.refusal(backfill.dag, is_ordered=backfill.is_ordered, own=backfill)


def control(
    backfill: Backfill,
    kind: ActionKind,
    *,
    user: str,
    ordinals: Collection[int] | None = None,
    cap: int | None = None,
    stop_after_failures: int | None = None,
    options: RerunOptions | None = None,
    pace: Pace | None = None,
) -> Action:
    """Stores the action for a control of a backfill. Asked for again while it is under way, it gives the same one."""
    chosen = None if ordinals is None else sorted(ordinals)
    new = [name for name, value in pace or () if value != getattr(backfill.pace, name)]
    given = ControlArguments(
        cap=cap, stop_after_failures=stop_after_failures, ordinals=chosen, pace=pace, pace_fields=new
    )
    arguments = given.model_dump(mode="json", exclude_defaults=True) | stored_options(backfill.dag, options)
    unfinished = backfill.actions.filter(finished_at=None, kind=kind)
    if existing := unfinished.first():
        if existing.arguments == arguments:
            return existing
        raise PlainError(f"{kind.label} is already under way for this backfill. Wait for it; see Activity.")
    try:
        with transaction.atomic():
            backfill.deployment.lock()
            _require_fit(backfill, kind, ordinals)
            backfill.mark_changed()
            action = Action(
                deployment=backfill.deployment,
                backfill=backfill,
                dag=backfill.dag,
                kind=kind.value,
                arguments=arguments,
                created_by=user,
                # The release loop, which alone writes an ordered backfill, takes its actions up.
                due_at=None if backfill.is_ordered else timezone.now(),
            )
            action.add_overruling(action.typed_arguments.overruled)
            action.save()
            return action
    except IntegrityError:
        return backfill.actions.filter(kind=kind).latest("pk")


def changed_pace(before: Pace, typed: Mapping[str, str], zone: tzinfo, now: datetime) -> Pace:
    """A pace with these fields typed anew. Raises Blocked with each one's fault."""
    unchanged = before.as_typed(zone)  # Such as a start that has passed by now.
    pace, faults = read_pace(
        {name: text for name, text in typed.items() if text != unchanged.get(name)}, zone, now, before
    )
    if faults:
        raise Blocked(*(PlanIssue(f"bad_{name}", name, text) for name, text in faults.items()))
    return pace


def _require_fit(backfill: Backfill, kind: ActionKind, ordinals: Collection[int] | None) -> None:
    if reason := refusal(backfill, kind):
        raise PlainError(reason)
    if ordinals is not None:
        if not ordinals:
            raise PlainError("No run is selected.")
        if unfit := set(ordinals) - set(retryable(backfill).values_list("ordinal", flat=True)):
            raise PlainError(f"Only failed and cancelled runs can be retried, not {backfill.dates_of(unfit)}.")


@transaction.atomic
def answer(action_id: int, *, user: str, go_on: bool, after_step: str | None = None) -> None:
    """Settle an action that has stopped to ask, or leave off a long one.

    `after_step` is the time of the last step that the person saw, so that a yes sent twice answers one question.
    """
    Deployment.objects.get(actions=action_id).lock()
    action = Action.objects.select_for_update().get(pk=action_id)
    is_same_question = after_step in (None, action.steps[-1]["at"] if action.steps else "")
    if go_on and action.state == ActionState.ASKING and is_same_question:
        action.add_step(f"{user} chose to go on.")
        memory = action.typed_memory
        memory.consent, memory.question = memory.question, None
        action.state, action.message, action.due_at = ActionState.WORKING.value, "", timezone.now()
    elif not go_on and action.can_be_stopped:
        action.add_step(action.message)
        action.typed_memory.stopped_by = user
        action.finish(ActionState.FAILED, f"{user} stopped it. What it had done by then stays as it is.")
        Action.objects.filter(pk=action.pk).update(lease_token=None, leased_until=None)
    action.store()


def _require_writes(deployment: Deployment) -> None:
    if deployment.write_refusal:
        raise PlainError(deployment.write_refusal)


@transaction.atomic
def dismiss(backfill_ids: Collection[int], *, user: str, undo: bool = False) -> None:
    """Take backfills that ended with failures off "Needs attention" until they end anew. Airflow is not touched."""
    backfills = Backfill.objects.filter(Among("id", backfill_ids), status=Status.FAILED)
    for deployment in Deployment.objects.filter(pk__in=backfills.values("deployment")):
        ours = backfills.filter(deployment=deployment)
        deployment.mark_backfills_changed(list(ours.values_list("pk", flat=True)))
        at = Greatest(Value(deployment.airflow_now()), "ended_at")
        ours.update(dismissed_at=None if undo else at, dismissed_by="" if undo else user)
