"""A large backfill's outline is stored each time it is summed up, so that its page costs no more than a small one's."""

from collections.abc import Mapping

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


def _work_out(backfill: Backfill) -> Outline:
    runs = backfill.runs.filter(ordinal__lte=backfill.total)
    letters = [NO_ORDINAL] * backfill.total
    for ordinal, outcome in bulk.select(runs, "ordinal", "outcome"):
        letters[ordinal - 1] = LETTERS[outcome]
    first, last = runs.filter(start_date__isnull=False).aggregate(Min("ordinal"), Max("ordinal")).values()
    ran = runs.filter(outcome__in=[Outcome.SUCCESS, Outcome.FAILED, Outcome.RUNNING], dag_run__dag_versions__gt="")
    versions = ran.values_list("dag_run__dag_versions").annotate(
        n=Count("*"), first=Min("ordinal"), last=Max("ordinal")
    )
    return Outline(
        backfill=backfill,
        letters="".join(letters),
        first_started=first,
        last_started=last,
        versions=[list(row) for row in versions.order_by("first")],
        retries=list(failures.retries(backfill)) if backfill.total else [0, 0],
    )
