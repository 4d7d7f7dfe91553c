"""Which waiting dates of a chain have their inputs, and what the others wait for."""

from collections.abc import Collection
from datetime import datetime

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from backfills import wording
from backfills.models import Backfill, BackfillRun, Need
from backfills.progress.outcomes import IN_FLIGHT, UNSETTLED, Outcome
from backfills.progress.reasons import Hold
from backfills.records import SUCCESS

AWAITING_INPUT, INPUT_FAILED = "awaiting_input", "input_failed"
MOST_NAMED = 2000
_SUCCESSES = (Outcome.SUCCESS, Outcome.MARKED_SUCCESS)
IS_MET = (
    Q(input__outcome__in=_SUCCESSES)
    # Nothing of it was to run again, or someone else has run it with success since the plan.
    | Q(input__outcome=Outcome.SKIPPED, input__skip_reason__in=["never re-run", "already exists"])
    | Q(input__outcome=Outcome.DELETED, input__kept_outcome__in=_SUCCESSES)
    | Q(input__outcome=Outcome.TAKEN_OVER, input__dag_run__state=SUCCESS)
)


def unmet() -> QuerySet[Need]:
    return Need.objects.exclude(IS_MET)


def broken() -> QuerySet[Need]:
    """The needs that waiting will not meet."""
    return unmet().exclude(input__outcome__in=UNSETTLED)


def next_date(backfill: Backfill, but_for: Collection[int] = ()) -> BackfillRun | None:
    """The first waiting date whose inputs have all succeeded."""
    waiting = _candidates(backfill).exclude(pk__in=but_for)
    return (waiting.exclude(Exists(unmet().filter(waiter=OuterRef("pk")))) if backfill.is_fed else waiting).first()


def _candidates(backfill: Backfill) -> QuerySet[BackfillRun]:
    waiting = backfill.runs.filter(outcome=Outcome.WAITING).order_by("ordinal")
    if backfill.is_fed and backfill.dag.definition.past_dependent_tasks:
        # A date that passed a held one would be built on its old success.
        return waiting.filter(pk__in=list(waiting.values_list("pk", flat=True)[:1]))
    return waiting


def wanting(backfill: Backfill, now: datetime) -> Hold | None:
    """The hold of a backfill none of whose waiting dates has its inputs."""
    if not backfill.is_fed or next_date(backfill):
        return None
    waiting = _candidates(backfill)
    first = waiting.exclude(Exists(broken().filter(waiter=OuterRef("pk")))).first()
    if first:
        inputs = unmet().filter(waiter=first)
        sentence = f"{backfill.dates_of([first.ordinal])} waits for {_inputs(inputs)}."
        return Hold(cause=AWAITING_INPUT, sentence=sentence, ordinals=[first.ordinal])
    if not waiting.exists():
        return None
    held, before = broken().filter(waiter__backfill=backfill, waiter__outcome=Outcome.WAITING), backfill.hold
    is_at_work = backfill.runs.filter(outcome__in=IN_FLIGHT).exists()
    return Hold(
        cause=INPUT_FAILED,
        sentence=held_sentence(backfill),
        remedy="Retry the chain once the cause is mended, or cancel it.",
        stuck_since=None if is_at_work else (before and before.stuck_since) or now,
        ordinals=sorted(set(held.values_list("waiter__ordinal", flat=True)[:MOST_NAMED])),
    )


def held_sentence(backfill: Backfill) -> str:
    """Which of its dates are held by inputs that did not succeed. Empty if none is."""
    held = broken().filter(waiter__backfill=backfill, waiter__outcome=Outcome.WAITING)
    if not (ordinals := set(held.values_list("waiter__ordinal", flat=True)[:MOST_NAMED])):
        return ""
    return f"{backfill.dag.name} is held on {backfill.dates_of(ordinals)}, because {_inputs(held)} did not succeed."


def _inputs(needs: QuerySet[Need]) -> str:
    rows = set(needs.values_list("input__backfill", "input__ordinal")[:MOST_NAMED])
    backfills = Backfill.objects.filter(pk__in={pk for pk, _ in rows}).select_related("dag").order_by("pk")
    return wording.names(
        [f"{each.dag.name} on {each.dates_of([n for pk, n in rows if pk == each.pk])}" for each in backfills]
    )


def wake_readers(backfill_run: BackfillRun) -> None:
    """Has the release loop look at once at the backfills that wait for a date which has ended."""
    readers = Backfill.objects.filter(pk__in=backfill_run.needed_by.values("waiter__backfill"), completed_at=None)
    readers.update(due_at=timezone.now())
