"""A person's controls of an ordered backfill. They change only our own rows, under the release loop's lease."""

from collections.abc import Callable
from datetime import datetime

from backfills import actions, admission, wording
from backfills.models import Action, Backfill, BackfillRun, Chain
from backfills.models.action import ActionKind, ActionState
from backfills.models.action_json import StartFrom
from backfills.models.alert import ENDED, TRIED
from backfills.pacing.pace import Pace
from backfills.progress.outcomes import FAILURES, IN_FLIGHT, Outcome

_RUN_FIELDS = [*BackfillRun.OBSERVED_FIELDS, *BackfillRun.RELEASE_FIELDS]
_BACKFILL_FIELDS = [
    "is_paused",
    "is_cancelled",
    "max_active_runs",
    "stop_after_failures",
    "halt_reason",
    "completed_at",
    "run_on_latest",
    "stored_pace",
    "stops_running",
]


def apply(action: Action, backfill: Backfill, now: datetime) -> None:
    """Carries out a control, or fails it if it no longer makes sense."""
    kind = ActionKind(action.kind)
    if refusal := actions.refusal(backfill, kind):
        action.finish(ActionState.FAILED, refusal)
    else:
        action.finish(ActionState.DONE, _COMMANDS[kind](action, backfill, now))
        backfill.save(update_fields=_BACKFILL_FIELDS)
    action.store()


def _pause(action: Action, backfill: Backfill, now: datetime) -> str:
    backfill.is_paused = True
    return "Paused. Runs already released go on."


def _resume(action: Action, backfill: Backfill, now: datetime) -> str:
    backfill.is_paused = False
    return "Resumed."


def _set_cap(action: Action, backfill: Backfill, now: datetime) -> str:
    cap = action.typed_arguments.cap
    assert cap is not None
    backfill.stop_after_failures = backfill.failure_limit  # The default follows the cap at launch, and only then.
    before, backfill.max_active_runs = backfill.max_active_runs, cap
    action.typed_memory.cap_before = before
    return f"Max active runs is now {backfill.max_active_runs}; it was {before}."


def _set_stop_rule(action: Action, backfill: Backfill, now: datetime) -> str:
    limit = action.typed_arguments.stop_after_failures
    assert limit is not None
    before, backfill.stop_after_failures = backfill.failure_limit, limit
    still = " It stays stopped until you retry or skip." if backfill.halt_reason else ""
    new, old = map(wording.stop_rule, (backfill.failure_limit, before))
    return f"It now {new}; the rule was that it {old}.{still}"


def _set_pace(action: Action, backfill: Backfill, now: datetime) -> str:
    asked = action.typed_arguments
    pace = backfill.pace.model_copy(update={name: getattr(asked.pace, name) for name in asked.pace_fields})
    _take_pace(backfill, pace)
    news = " ".join(pace.sentences()) or "It now releases its dates at any time."
    if "stop_rate" in asked.pace_fields:
        return f"{news} Going by their number, it {wording.stop_rule(backfill.failure_limit)}, as before."
    return news


def _continue(action: Action, backfill: Backfill, now: datetime) -> str:
    _take_pace(backfill, backfill.pace.model_copy(update={"try_first": 0}))
    return "Carrying on with the other dates."


def _take_pace(backfill: Backfill, pace: Pace) -> None:
    if pace.try_first != backfill.pace.try_first:
        backfill.alerts.filter(kind=ENDED, detail=TRIED).delete()  # So that another trial is told of too.
    backfill.stored_pace = pace.to_stored()


def _stop(action: Action, backfill: Backfill, now: datetime) -> str:
    in_flight = list(backfill.runs.filter(outcome__in=IN_FLIGHT).values_list("ordinal", flat=True))
    cancelled, backfill.stops_running = _cancel_unreleased(backfill, now), True
    return (
        f"{cancelled}. Stopping {backfill.dates_of(in_flight)}." if in_flight else f"{cancelled}. No run was at work."
    )


def _cancel(action: Action, backfill: Backfill, now: datetime) -> str:
    return f"{_cancel_unreleased(backfill, now)}; nothing in Airflow was touched."


def _cancel_unreleased(backfill: Backfill, now: datetime) -> str:
    """Cancels the backfill and its waiting dates. Returns the start of a sentence that says so."""
    backfill.is_cancelled, backfill.halt_reason = True, ""
    unreleased = list(backfill.runs.filter(outcome=Outcome.WAITING).exclude(stage=BackfillRun.Stage.SENDING))
    for backfill_run in unreleased:
        _move(backfill_run, Outcome.CANCELLED, now)
    return f"Cancelled. {wording.count(len(unreleased), 'date')} will not be released"


def _retry(action: Action, backfill: Backfill, now: datetime) -> str:
    chosen = action.typed_arguments.ordinals
    backfill_runs = [
        backfill_run for backfill_run in actions.retryable(backfill) if chosen is None or backfill_run.ordinal in chosen
    ]
    for backfill_run in _refused(backfill):
        _take_options(action, backfill_run)
        backfill_run.save(update_fields=_RUN_FIELDS)
    for backfill_run in backfill_runs:
        _take_options(action, backfill_run)
        if backfill_run.outcome == Outcome.DELETED:
            backfill_run.is_rerun, backfill_run.run_id = False, backfill.run_id_for(backfill_run.logical_date)
            BackfillRun.objects.filter(pk=backfill_run.pk).update(dag_run=None)
        elif backfill_run.outcome in FAILURES:
            backfill_run.is_rerun = True
        elif backfill_run.stage:
            backfill_run.sent_at = None  # As far as anyone knows it was never cleared.
        backfill_run.is_excused = False
        _move(backfill_run, Outcome.WAITING, now)
    if backfill_runs:
        backfill.is_cancelled, backfill.stops_running, backfill.completed_at = False, False, None
        Chain.objects.filter(backfills=backfill).update(is_cancelled=False)
    if (on_latest := action.typed_arguments.run_on_latest) is not None:
        backfill.run_on_latest = on_latest  # The dates still to come would otherwise meet the same fault.
    backfill.halt_reason = ""
    news = (
        f"{wording.count(len(backfill_runs), 'date')} will be released again, in order."
        if backfill_runs
        else "Carrying on."
    )
    return f"{news} {admission.idle_note(backfill.dag, backfill)}".rstrip()


def _take_options(action: Action, backfill_run: BackfillRun) -> None:
    options = action.typed_arguments
    # A date that has not been run yet has no failure of ours to start from.
    has_run = backfill_run.rerun.from_failed if backfill_run.stage else backfill_run.sent_at is not None
    backfill_run.note_rerun(
        from_failed=has_run and options.start_from == StartFrom.FAILED_TASKS,
        overruled=options.overruled,
        retried_by=action.created_by,
        sending=[],
        is_refused=False,
        is_stopped=False,
    )


def _refused(backfill: Backfill) -> list[BackfillRun]:
    return list(backfill.runs.filter(outcome=Outcome.WAITING, stored_rerun__is_refused=True))


def _skip(action: Action, backfill: Backfill, now: datetime) -> str:
    backfill.halt_reason = ""
    for backfill_run in _refused(backfill):
        # Not "skipped", or the backfill could end green with that date's work undone.
        backfill_run.note_rerun(is_refused=False)
        _move(backfill_run, Outcome.CANCELLED, now)
    for backfill_run in backfill.runs.filter(stage=BackfillRun.Stage.IN_DOUBT):
        if backfill.chain_id:
            backfill_run.sent_at = None  # Others count on it, so it must stay open to a retry.
        else:
            backfill_run.skip_reason = "passed over"
        _move(backfill_run, Outcome.CANCELLED if backfill.chain_id else Outcome.SKIPPED, now)
    backfill.runs.filter(outcome__in=[*FAILURES, Outcome.DELETED]).update(is_excused=True)
    return "Carrying on. Failed dates stay failed, and can be retried later."


def _move(backfill_run: BackfillRun, outcome: Outcome, now: datetime) -> None:
    backfill_run.observe(outcome, None, now)
    backfill_run.stage = ""
    backfill_run.save(update_fields=_RUN_FIELDS)


_COMMANDS: dict[ActionKind, Callable[[Action, Backfill, datetime], str]] = {
    ActionKind.PAUSE: _pause,
    ActionKind.RESUME: _resume,
    ActionKind.SET_CAP: _set_cap,
    ActionKind.SET_STOP_RULE: _set_stop_rule,
    ActionKind.SET_PACE: _set_pace,
    ActionKind.CONTINUE: _continue,
    ActionKind.CANCEL: _cancel,
    ActionKind.STOP: _stop,
    ActionKind.RETRY: _retry,
    ActionKind.SKIP: _skip,
}
