"""A large backfill's outline is stored each time it is summed up, so that its page costs no more than a small one's."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from django.db.models import Count, Max, Min

from backfills.models import Backfill, Outline
from backfills.progress import failures
from backfills.progress.outcomes import Outcome
from backfills.storage import bulk

STORED_ABOVE = 2000
# These letters are stored, so none may change its meaning.
LETTERS: Mapping[str, str] = {
    Outcome.FAILED: "f",
    Outcome.MARKED_FAILED: "F",
    Outcome.UNKNOWN: "u",
    Outcome.RUNNING: "r",
    Outcome.QUEUED: "q",
    Outcome.WAITING: "w",
    Outcome.CANCELLED: "c",
    Outcome.DELETED: "d",
    Outcome.TAKEN_OVER: "t",
    Outcome.MARKED_SUCCESS: "S",
    Outcome.SUCCESS: "s",
    Outcome.SKIPPED: "k",
}
NO_ORDINAL = " "


class Spread(NamedTuple):
    """How many ordinals have one outcome, and where they lie."""

    size: int
    first: int
    last: int


def spreads_of(backfill: Backfill) -> dict[str, Spread]:
    rows = backfill.runs.values_list("outcome").annotate(Count("ordinal"), Min("ordinal"), Max("ordinal"))
    return {outcome: Spread(*spread) for outcome, *spread in rows}


def outline_of(backfill: Backfill) -> Outline:
    stored = Outline.objects.filter(backfill=backfill).first() if backfill.total > STORED_ABOVE else None
    if stored:
        stored.backfill = backfill
    return stored or _work_out(backfill)


def refresh(backfill: Backfill) -> bool:
    """Store a large backfill's outline. True if the stored outline changed."""
    if backfill.total <= STORED_ABOVE:
        return False
    new, old = _work_out(backfill), Outline.objects.filter(backfill=backfill).first()
    if old and all(getattr(old, f.attname) == getattr(new, f.attname) for f in Outline._meta.concrete_fields):
        return False
    new.save()
    return True


def refresh_letters(backfill: Backfill, spreads: Mapping[str, Spread], last_started: int) -> bool:
    """Bring only a stored outline's letters up to date, and the end of its chart. True if they changed."""
    letters = _letters(backfill, spreads)
    outdated = Outline.objects.filter(backfill=backfill).exclude(letters=letters)
    return bool(outdated.update(letters=letters, last_started=last_started or None))


def _letters(backfill: Backfill, spreads: Mapping[str, Spread]) -> str:
    """Reads no ordinal of an outcome that lies in one stretch, nor, if none is missing, of the commonest other."""
    last = max((spread.last for spread in spreads.values()), default=0)
    scattered = sorted(
        (spread.size, name) for name, spread in spreads.items() if spread.last - spread.first >= spread.size
    )
    is_complete = sum(spread.size for spread in spreads.values()) == last
    letters = [LETTERS[scattered.pop()[1]] if scattered and is_complete else NO_ORDINAL] * max(last, backfill.total)
    for outcome, (size, first, end) in spreads.items():
        if end - first < size:
            letters[first - 1 : end] = LETTERS[outcome] * size
    others = backfill.runs.filter(outcome__in=[outcome for _, outcome in scattered])
    for ordinal, outcome in bulk.select(others, "ordinal", "outcome"):
        letters[ordinal - 1] = LETTERS[outcome]
    return "".join(letters[: min(last, backfill.total)]).ljust(backfill.total, NO_ORDINAL)


def _work_out(backfill: Backfill) -> Outline:
    runs = backfill.runs.filter(ordinal__lte=backfill.total)
    first, last = runs.filter(start_date__isnull=False).aggregate(Min("ordinal"), Max("ordinal")).values()
    ran = runs.filter(outcome__in=[Outcome.SUCCESS, Outcome.FAILED, Outcome.RUNNING], dag_run__dag_versions__gt="")
    versions = ran.values_list("dag_run__dag_versions").annotate(
        n=Count("*"), first=Min("ordinal"), last=Max("ordinal")
    )
    return Outline(
        backfill=backfill,
        letters=_letters(backfill, spreads_of(backfill)),
        first_started=first,
        last_started=last,
        versions=_own_versions(backfill, versions.order_by("first")),
        retries=list(failures.retries(backfill)) if backfill.total else [0, 0],
    )


def _own_versions(backfill: Backfill, rows: Iterable[tuple[str, int, int, int]]) -> list[list[Any]]:
    """The tasks that a selection keeps have run on older versions than its own, which is the last of a run's."""
    if backfill.task_ids is None:
        return [list(row) for row in rows]
    found: dict[str, list[Any]] = {}
    for numbers, runs, first, last in rows:
        own = numbers.rpartition(", ")[2]
        _, before, start, end = found.get(own, (own, 0, first, last))
        found[own] = [own, before + runs, min(start, first), max(end, last)]
    return list(found.values())
