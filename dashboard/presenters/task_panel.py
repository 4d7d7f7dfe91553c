"""One task on one date, for the panel beside the matrix: its tries, their times and the end of a log."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.db.models import Case, When
from django.utils import timezone

from backfills.models import Backfill, BackfillRun, Inquiry, TaskTry
from backfills.progress import failures, inquiries
from backfills.progress.inquiries import Question
from backfills.progress.outcomes import Outcome
from backfills.progress.task_states import TaskCell, TaskState, TimeSpent
from backfills.progress.time_spent import LABELS
from backfills.records import FAILED
from scheduler.airflow.api import links

MOST_TRIES = 50
LOG_READ_AGAIN_AFTER = timedelta(seconds=30)


class Try(NamedTuple):
    pk: int
    """0 for one that went well, of which only the cell is stored."""
    question: Question
    state: str
    start_date: datetime | None
    end_date: datetime | None
    cause: str = ""
    note: str = ""

    @property
    def took(self) -> timedelta | None:
        return self.end_date - self.start_date if self.start_date and self.end_date else None


@dataclass(frozen=True)
class TaskPanel:
    task_id: str
    date: str
    ordinal: int
    state: TaskState
    cell: TaskCell
    waits: list[tuple[str, timedelta]]
    tries: list[Try]
    shown: Try | None
    """The try whose log is shown."""
    log: Inquiry | None
    airflow_link: str


def task_panel_of(backfill: Backfill, ordinal: int, task_id: str, try_pk: int | None) -> TaskPanel | None:
    """None if that task has not been read on that date. Opening it asks for the log."""
    run = backfill.runs.select_related("dag_run").filter(ordinal=ordinal).first()
    column = backfill.task_columns.filter(ordinal=ordinal).first()
    if not (run and column and (cell := column.cells.get(task_id))):
        return None
    tries = _tries(backfill, run, task_id, cell)
    latest = [each for each in tries if each.question.map_index == cell.map_index]
    shown = next((each for each in tries if each.pk == try_pk), latest[-1] if latest else None)
    is_there = run.dag_run is not None and run.dag_run.removed_at is None and bool(backfill.deployment.api_url)
    spent = TimeSpent(*cell.spent)._asdict()
    return TaskPanel(
        task_id=task_id,
        date=backfill.dates_of([ordinal]),
        ordinal=ordinal,
        state=TaskState(cell.state),
        cell=cell,
        waits=[(LABELS[name], timedelta(milliseconds=time)) for name, time in spent.items() if time >= 1000],
        tries=tries,
        shown=shown,
        log=_log(backfill, run, shown) if shown else None,
        airflow_link=links.task_page(backfill.deployment.api_url, backfill.dag.name, run.dag_run.run_id, task_id)
        if is_there and run.dag_run
        else "",
    )


def _tries(backfill: Backfill, run: BackfillRun, task_id: str, cell: TaskCell) -> list[Try]:
    rows = TaskTry.objects.filter(dag_run=run.dag_run_id, task_id=task_id).exclude(try_number=0, note="")
    if run.outcome == Outcome.TAKEN_OVER:
        rows = rows.filter(try_number__lte=cell.try_number)
    # A mapped task can have thousands, of which those that failed matter.
    worst_first = rows.order_by(Case(When(state=FAILED, then=0), default=1), "map_index", "-try_number")
    cause_of, found, notes = failures.Causes(backfill), [], {""}
    for each in sorted(worst_first[:MOST_TRIES], key=lambda each: (each.region, each.map_index, each.try_number)):
        question = Question(Inquiry.Topic.LOG, task_id, each.map_index, each.try_number, each.region)
        key = (run.dag_run.run_id if run.dag_run else "", task_id, each.map_index, each.region, each.try_number)
        cause = cause_of(key, each.error) if each.state in (FAILED, "up_for_retry") else ""
        # Airflow carries a note on to the next try.
        note = "" if each.note in notes else each.note
        notes.add(each.note)
        found.append(Try(each.pk, question, each.state or "waiting", each.start_date, each.end_date, cause, note))
    question = Question(Inquiry.Topic.LOG, task_id, cell.map_index, cell.try_number)
    is_listed = any(each.question[:4] == question[:4] for each in found)
    if cell.try_number and cell.started and not is_listed:
        start, end = (datetime.fromtimestamp(each, UTC) if each else None for each in (cell.started, cell.ended))
        found.append(Try(0, question, TaskState(cell.state).label, start, end))
    return found


def _log(backfill: Backfill, run: BackfillRun, shown: Try) -> Inquiry | None:
    if run.dag_run is None or not shown.question.try_number:
        return None
    stored = backfill.inquiries.filter(dag_run=run.dag_run, **shown.question._asdict()).first()
    if run.dag_run.removed_at or not backfill.deployment.has_usable_api:
        return stored
    ended = shown.end_date and shown.end_date - backfill.deployment.clock_offset
    is_complete = ended and stored and stored.answered_at and stored.answered_at > ended and not stored.answer.problem
    if is_complete and stored and not stored.is_due:
        return stored
    return inquiries.ask(
        backfill, run.dag_run, shown.question, unless_answered_since=timezone.now() - LOG_READ_AGAIN_AFTER
    )
