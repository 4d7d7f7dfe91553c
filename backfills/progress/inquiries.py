"""Hands questions for Airflow's API to the errors loop, so that no page and no cycle waits for an answer."""

from datetime import datetime
from typing import NamedTuple

from django.utils import timezone

from backfills.models import Backfill, DagRun, ErrorSearch, Inquiry


class Question(NamedTuple):
    """The fields of an `Inquiry` that say what is asked, within a run."""

    topic: str
    task_id: str
    map_index: int
    try_number: int
    region: str = ""


def ask(backfill: Backfill, run: DagRun, question: Question, *, unless_answered_since: datetime) -> Inquiry:
    """The inquiry for this question, which is made due if it has no answer that is recent enough."""
    inquiry, _ = Inquiry.objects.get_or_create(backfill=backfill, dag_run=run, **question._asdict())
    if not inquiry.is_due and inquiry.answered_at and inquiry.answered_at < unless_answered_since:
        inquiry.is_due = True
        inquiry.save(update_fields=["is_due"])
    if inquiry.is_due:
        wake(backfill)
    return inquiry


def wake(backfill: Backfill) -> ErrorSearch:
    """Have the errors loop take a backfill up. One that Airflow refused waits until someone asks again."""
    search, _ = ErrorSearch.objects.get_or_create(backfill=backfill)
    if search.due_at is None:
        ErrorSearch.objects.filter(pk=search.pk, due_at=None).update(due_at=timezone.now() + ErrorSearch.AFTER_FAILURE)
    return search
